"""The running statistics of an env's wrappers: finding them, pooling them over envs, and loading them into others."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np

from pipeline.data.spaces import Space, is_supported, to_plain
from pipeline.envs.layers import WRAPPERS, AddedLayer, layers_of

_MOMENTS = ("mean", "var", "count")
_STATE_DICT = "state_dict"
_OBSERVATION_WRAPPERS = (gym.ObservationWrapper, gym.vector.VectorObservationWrapper)
_REWARD_WRAPPERS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)
_STOCK_FORMULAS = (gym.wrappers.NormalizeObservation.observation, gym.wrappers.vector.NormalizeObservation.observations)


class WrapperStatistics(TypedDict):
    wrapper: str  # The name of its class.
    state: dict[str, Any]  # By attribute, each mean, variance and count; and its state dict, if it has one.


class ObservationStep(TypedDict):
    """A wrapper that changes observations."""

    wrapper: str
    has_statistics: bool
    space: dict[str, Any] | None  # Of the observations that it is given, if it has statistics.
    epsilon: float | None  # Set if it computes what Gymnasium's `NormalizeObservation` does.


class EnvStatistics(TypedDict):
    """The statistics of a manager's envs, as plain data that a checkpoint can hold."""

    envs: list[list[WrapperStatistics]]  # For each env, or once for all of them. Innermost first.
    observation_steps: list[ObservationStep]  # From the first that has statistics, outward.


def read_statistics(env: object) -> list[WrapperStatistics]:
    return [
        WrapperStatistics(wrapper=type(layer).__name__, state=copy.deepcopy(state))
        for layer in layers_of(env)
        if (state := _state_of(layer))
    ]


def load_statistics(statistics: Sequence[WrapperStatistics], frozen: bool, env: object) -> list[WrapperStatistics]:
    """Give each of the env's wrappers the statistics of the one of its class, and return those that none took."""
    left = list(statistics)
    for layer in filter(has_statistics, layers_of(env)):
        at = next((at for at, each in enumerate(left) if _fits(layer, each)), None)
        if at is not None:
            _load_into(layer, copy.deepcopy(left.pop(at)["state"]), frozen)
    return left


def pooled(envs: Sequence[list[WrapperStatistics]]) -> list[WrapperStatistics]:
    """Return the statistics of all that these envs have seen. A state that holds no moments is the first env's."""
    alike = [each for each in envs if _names(each) == _names(envs[0])]
    return [
        WrapperStatistics(wrapper=same[0]["wrapper"], state=_pooled_state([each["state"] for each in same]))
        for same in zip(*alike, strict=True)
    ]


def has_statistics(layer: object) -> bool:
    return bool(_moments_of(layer)) or _shares_state_dict(layer)


def scales_rewards(layer: object) -> bool:
    """Tell whether this is a wrapper whose statistics concern rewards. Those are one number, not an array."""
    if not isinstance(layer, WRAPPERS) or isinstance(layer, _OBSERVATION_WRAPPERS) or not has_statistics(layer):
        return False
    return isinstance(layer, _REWARD_WRAPPERS) or any(np.ndim(each.mean) == 0 for each in _moments_of(layer).values())


def scales_observations(layer: object) -> bool:
    if not isinstance(layer, WRAPPERS) or isinstance(layer, _REWARD_WRAPPERS) or not has_statistics(layer):
        return False
    return not scales_rewards(layer) or any(np.ndim(each.mean) for each in _moments_of(layer).values())


def is_untrained_normalizer(layer: Any) -> bool:
    """Tell whether this computes what Gymnasium's `NormalizeObservation` does, and has seen no observation yet."""
    return _formula(layer) in _STOCK_FORMULAS and layer.update_running_mean and bool(layer.obs_rms.count < 1)


def lacks_observation_statistics(layer: object) -> bool:
    return scales_observations(layer) and any(np.all(each.count < 1) for each in _moments_of(layer).values())


def changes_observations(layer: object) -> bool:
    if not isinstance(layer, WRAPPERS) or isinstance(layer, AddedLayer):
        return False
    return isinstance(layer, _OBSERVATION_WRAPPERS) or scales_observations(layer) or _space(layer) != _space(layer.env)


def observation_steps(env: object) -> list[ObservationStep]:
    return [_as_step(layer) for layer in layers_of(env) if changes_observations(layer)]


def _as_step(layer: Any) -> ObservationStep:
    is_scaling, given = scales_observations(layer), _space(layer.env)
    return ObservationStep(
        wrapper=type(layer).__name__,
        has_statistics=is_scaling,
        space=to_plain(given) if is_scaling and is_supported(given) else None,
        epsilon=float(layer.epsilon) if _formula(layer) in _STOCK_FORMULAS else None,
    )


def _formula(layer: object) -> object:
    return getattr(type(layer), "observation", getattr(type(layer), "observations", None))


def _space(layer: Any) -> Space:
    space: Space = (
        layer.single_observation_space if isinstance(layer, gym.vector.VectorEnv) else layer.observation_space
    )
    return space


def _are_moments(fields: Mapping[str, object]) -> bool:
    return all(isinstance(fields.get(name), Number | np.ndarray) for name in _MOMENTS)


def _moments_of(layer: object) -> dict[str, Any]:
    """Find the moments that are statistics. Those of a bare env without the switch may be part of its task."""
    return moments_in(layer) if isinstance(layer, WRAPPERS) or _has_switch(layer) else {}


def moments_in(layer: object) -> dict[str, Any]:
    """Find the objects that have a `mean`, `var` and `count`, as Gymnasium's `RunningMeanStd` has, by their paths."""
    return {path: each for path, each in _candidates(layer) if _are_moments(getattr(each, "__dict__", {}))}


def _candidates(layer: object) -> Iterator[tuple[str, object]]:
    if isinstance(layer, WRAPPERS):
        yield "self", layer
    for name, value in getattr(layer, "__dict__", {}).items():
        if type(value) is dict and isinstance(layer, WRAPPERS):  # One for each part of a Dict observation.
            yield from ((f"{name}.{key}", each) for key, each in value.items())
        elif name != "env":
            yield name, value


def _shares_state_dict(layer: object) -> bool:
    """Tell whether a wrapper's state dict shapes what the policy sees or is paid. Another may hold a curriculum."""
    if not (hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")):
        return False
    is_conversion = isinstance(layer, _OBSERVATION_WRAPPERS + _REWARD_WRAPPERS)
    return is_conversion or (isinstance(layer, WRAPPERS) and _has_switch(layer))


def _has_switch(layer: object) -> bool:
    return hasattr(type(layer), "update_running_mean") or "update_running_mean" in getattr(layer, "__dict__", {})


def _state_of(layer: Any) -> dict[str, Any]:
    state = {path: {name: getattr(each, name) for name in _MOMENTS} for path, each in _moments_of(layer).items()}
    return ({_STATE_DICT: layer.state_dict()} if _shares_state_dict(layer) else {}) | state


def _fits(layer: object, saved: WrapperStatistics) -> bool:
    own, state = _moments_of(layer), saved["state"]
    return saved["wrapper"] == type(layer).__name__ and all(
        path in own and (np.size(own[path].mean) == 1 or np.shape(own[path].mean) == np.shape(state[path]["mean"]))
        for path in state.keys() - {_STATE_DICT}
    )


def _load_into(layer: Any, state: dict[str, Any], frozen: bool) -> None:
    if _STATE_DICT in state:
        layer.load_state_dict(state[_STATE_DICT])
    for path, moments in _moments_of(layer).items():
        vars(moments).update(state.get(path, {}))
        if frozen and not _has_switch(layer) and hasattr(moments, "update"):
            moments.update = _FrozenUpdate(moments)
    if frozen and _has_switch(layer):
        layer.update_running_mean = False


class _FrozenUpdate:
    """Stands in for `update`, and does nothing unless the moments are empty or cleared: those are one episode's."""

    def __init__(self, moments: Any) -> None:
        self._moments, self._count, present = moments, np.copy(moments.count), moments.update
        self._update: Callable[..., object] = present._update if isinstance(present, _FrozenUpdate) else present

    def __call__(self, *values: object, **options: object) -> object:
        if self._count.any() and np.all(self._moments.count >= self._count):
            return None
        self._moments.update = self._update
        return self._update(*values, **options)


def _names(statistics: list[WrapperStatistics]) -> list[str]:
    return [each["wrapper"] for each in statistics]


def _pooled_state(states: list[Any]) -> Any:
    first = states[0]
    if len(states) == 1 or not all(isinstance(each, dict) and each.keys() == first.keys() for each in states):
        return first
    if not _are_moments(first):
        return {key: _pooled_state([each[key] for each in states]) for key in first}
    if not (seen := [each for each in states if np.all(each["count"])]):
        return first
    if len({np.shape(each["mean"]) for each in seen}) > 1:
        return first
    counts = [np.float64(each["count"]) for each in seen]
    total = sum(counts)
    mean = sum(count * each["mean"] for count, each in zip(counts, seen, strict=True)) / total
    squares = [each["var"] + (each["mean"] - mean) ** 2 for each in seen]
    var = sum(count * square for count, square in zip(counts, squares, strict=True)) / total
    dtype = np.result_type(seen[0]["mean"], np.float32)
    # The count is one env's share, since each env that goes on from here gets a copy.
    return first | {"mean": np.asarray(mean, dtype)[()], "var": np.asarray(var, dtype)[()], "count": total / len(seen)}
