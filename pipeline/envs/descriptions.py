"""Describes an env that was just built, so that a stored run can tell whether another env is the same one."""

import hashlib
from numbers import Real

import gymnasium as gym
import numpy as np

from pipeline.envs.layers import AddedLayer, layers_of

_NO_PART_OF_THE_TASK = (
    *(AddedLayer, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv),
    *(gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker),
    *(gym.wrappers.RecordEpisodeStatistics, gym.wrappers.vector.RecordEpisodeStatistics),
)
_NO_SETTINGS = ("render_mode", "num_envs", "closed", "_np_random_seed")
NATIVE_ID = "spec.id"  # Among the settings of a registered native vector env.

LayerDescription = tuple[str, dict[str, str]]  # Its class, and its attributes that are numbers, text or lists of those.


def describe(env: object) -> list[LayerDescription]:
    layers = [each for each in layers_of(env) if not isinstance(each, _NO_PART_OF_THE_TASK)]
    return [(type(layer).__name__, _settings_of(layer)) for layer in layers]


def first_difference(trained: list[LayerDescription], other: list[LayerDescription]) -> str | None:
    """Say how the env of training differs from the other one, if it does."""
    names, other_names = (" in ".join(name for name, _ in each) for each in (trained, other))
    if names != other_names:
        return f"{names}, not {other_names}"
    for (name, settings), (_, others) in zip(trained, other, strict=True):
        for key in sorted(settings.keys() | others.keys()):
            if settings.get(key) != others.get(key):
                return f"{name}.{key} was {settings.get(key)}, not {others.get(key)}"
    return None


def _settings_of(layer: object) -> dict[str, str]:
    attributes = getattr(layer, "__dict__", {}).items()
    if isinstance(layer, gym.vector.VectorEnv):  # Its arrays have a row for each env, and their number may differ.
        attributes = [(name, value) for name, value in attributes if not isinstance(value, np.ndarray)]
    texts = {name: _as_text(value) for name, value in attributes if name not in _NO_SETTINGS}
    if isinstance(layer, gym.vector.VectorEnv) and layer is layer.unwrapped and layer.spec is not None:
        texts[NATIVE_ID] = layer.spec.id
    return {name: text if len(text) <= 60 else _digest(text) for name, text in texts.items() if text is not None}


def _as_text(value: object, depth: int = 3) -> str | None:
    if isinstance(value, np.ndarray | np.generic) and value.size <= 1000:
        value = value.tolist()
    if isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, Real):
        return repr(float(value)).removesuffix(".0")
    if depth and isinstance(value, list | tuple | dict) and len(value) <= 1000:
        parts = [_as_text(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value)]
        return None if None in parts else f"[{', '.join(map(str, parts))}]"
    return None


def _digest(text: str) -> str:
    return f"{text[:40]}... ({hashlib.sha256(text.encode()).hexdigest()[:8]})"
