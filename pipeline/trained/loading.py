"""Trained policies, loaded from a run directory."""

import copy
import inspect
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from easydict import EasyDict

from pipeline.config.validation import with_defaults
from pipeline.connectors import Connectors, NormalizeRewards
from pipeline.connectors.from_config import connectors_from
from pipeline.connectors.history import History
from pipeline.data import trees
from pipeline.data.batch import to_tensors
from pipeline.data.masks import check_allows_some, choice_sizes, flat_mask
from pipeline.data.spaces import (
    allocate,
    children,
    from_plain,
    is_composite,
    same_layout,
    split_rows,
    to_plain,
    write_row,
)
from pipeline.envs.manager import Ready
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.policies.acting import PolicyRunner
from pipeline.policies.base import Policy
from pipeline.policies.registry import make_policy
from pipeline.policies.stock import StockPolicy
from pipeline.runs.checkpoints.encoding import encode
from pipeline.runs.checkpoints.numbered import newest_whole
from pipeline.runs.directory import check_is_run
from pipeline.runs.json_files import read_json
from pipeline.trained.team import TrainedTeam

_ONLY_ENV = np.zeros(1, int)


class TrainedPolicy:
    """Acts on one raw observation at a time. `policy` is the batched policy underneath."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._actor = PolicyRunner(policy, "greedy", env_num=1)
        self._first = True
        self._last_state: trees.Tree = None
        self._last_kwargs: dict[str, Any] = {}
        self._history = History(policy.connectors.at_collection, 1) if policy.connectors.at_collection else None
        self._last: tuple[trees.Tree, trees.Tree] = None, None  # The latest observation, and the action taken there.

    def act(self, obs: Any, *, mask: Any = None, agent: Any = None, reward: float | None = None) -> Any:
        """The greedy action, ready for `env.step`. With a `mask`, the best action that it allows.

        `reward` is that of the step that led here, for a policy that is shown previous rewards.
        """
        if agent is not None and not self.policy.cfg.get("self_play"):
            raise UsageError("This policy was trained for a single agent: leave out agent=.")
        row = self._as_row(obs)
        kwargs = {} if mask is None else {"mask": self._checked_mask(mask)}
        seen = self._remembered(self._history, row, reward)
        output = self._actor.act(Ready(_ONLY_ENV, seen, np.array([self._first])), kwargs)
        self._first, self._last, self._last_state = False, (row, output["action"]), output.get("state")
        self._last_kwargs = kwargs
        return split_rows(self.policy.action_space, output["action"])[0]

    def value(self, obs: Any, *, mask: Any = None, reward: float | None = None) -> float:
        """The critic's estimate, in reward units, for the observation last acted on or for the one after it."""
        row, kwargs = self._as_row(obs), {} if mask is None else {"mask": self._checked_mask(mask)}
        if not self._first and trees.equal(row, self._last[0]):
            kwargs = kwargs or self._last_kwargs
            seen, state = row if self._history is None else self._history.latest(_ONLY_ENV), self._last_state
        else:
            seen = self._remembered(copy.deepcopy(self._history), row, reward)
            state = self._actor.state_for(Ready(_ONLY_ENV, seen, np.array([self._first])))
        kwargs = kwargs if "mask" in inspect.signature(self.policy.value).parameters else {}  # Only Q values need it.
        return float(self.policy.value(to_tensors(seen), *([] if state is None else [state]), **kwargs))

    def reset(self) -> None:
        """Start a new episode, for a policy with memory."""
        self._first = True

    def state_dict(self) -> dict[str, torch.Tensor]:
        statistics: dict[str, Any] = {}
        encode(self.policy.connectors.state_dict(), statistics, "connectors")
        return dict(self.policy.model.state_dict()) | {name: torch.as_tensor(each) for name, each in statistics.items()}

    def _remembered(self, history: History | None, row: trees.Tree, reward: float | None) -> trees.Tree:
        if history is None:
            return row
        if self._first:
            history.begin(_ONLY_ENV, row)
            return history.latest(_ONLY_ENV)
        if reward is None and any(
            getattr(each, "needs_reward", False) for each in self.policy.connectors.at_collection
        ):
            raise UsageError("This policy is shown previous rewards. Pass reward=, or call reset() for a new episode.")
        return history.advance(_ONLY_ENV, row, self._last[1], np.array([reward or 0], np.float32))

    def _as_row(self, obs: Any) -> trees.Tree:
        space = self.policy.observation_space
        if not _has_shape_of(space, obs):
            raise UsageError(f"Expected one observation from {space}, but got {obs!r}.")
        row = allocate(space, 1)
        write_row(space, row, 0, obs)
        return row

    def _checked_mask(self, mask: Any) -> np.ndarray:
        space = self.policy.action_space
        if not choice_sizes(space):
            raise UsageError(f"A mask has one flag for each Discrete action, but {space} has none. Leave it out.")
        return check_allows_some(flat_mask(space, mask)[None], choice_sizes(space))


def describe_policy(policy: StockPolicy) -> dict[str, Any]:
    """What `load_policy` needs besides the config and the weights."""
    return {
        "observation_space": to_plain(policy.observation_space),
        "action_space": to_plain(policy.action_space),
        "network_was_passed": policy.network_was_passed,
        "was_customized": policy.was_customized,
        "connectors": policy.connectors.describe(),
    }


def check_same_spaces(policy: StockPolicy, description: dict[str, Any]) -> None:
    observations, actions = from_plain(description["observation_space"]), from_plain(description["action_space"])
    if not same_layout(policy.observation_space, observations) or policy.action_space != actions:
        raise ConfigError(
            f"env.kwargs, env.wrappers: the env now has the spaces {policy.observation_space} and "
            f"{policy.action_space}, but the run was made with {observations} and {actions}. Leave them as they were."
        )


def load_policy(
    run_dir: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    *,
    connectors: Connectors | None = None,
    best: bool = False,
) -> Any:
    """The newest whole checkpoint's policy, or the `best` evaluated one, on the CPU. If the run passed a
    `model=`, or connector stages of your own, pass the like here."""
    path = Path(run_dir).expanduser()
    components = _components(path, best)
    description = components.get("policy_description")
    if description is None or description["was_customized"]:
        raise UsageError(
            f"{path} holds a policy that your code defined or changed, which rlpipe can't rebuild. Build it, "
            "and give its load_state_dict the result of pipeline.load_policy_state(run_dir)."
        )
    if description["network_was_passed"] and model is None:
        raise UsageError(
            f"{path} was trained with a network passed as model=. Pass one like it: load_policy(run_dir, model=...). "
            'To load without that, name it in the config as policy.model.network="module:Class".'
        )
    cfg = EasyDict({**with_defaults(read_json(path / "config.json")), "device": "cpu", "threads": None, "fused": False})
    spaces_of_run = from_plain(description["observation_space"]), from_plain(description["action_space"])
    if "modules" in cfg.policy:
        team = make_policy(cfg, *spaces_of_run, model, connectors=connectors)
        team.load_state_dict(components["policy"])
        return TrainedTeam(team, TrainedPolicy)
    cfg.policy.connectors = {}
    if connectors is not None:
        _add_reward_scale(connectors, description)
    policy = make_policy(cfg, *spaces_of_run, model, connectors=connectors or _rebuilt_connectors(path, description))
    stored, own = components["policy"].get("connectors", {}), policy.connectors.state_dict()
    # Learner stages that were left out do not change how it acts.
    policy.connectors.load_state_dict(
        {key: each for key, each in stored.items() if key in own or key[:8] != "learner."}
    )
    try:
        policy.model.load_state_dict(components["policy"]["model"])
    except RuntimeError as error:
        raise UsageError(f"The network does not fit the weights in {path}: {error}") from error
    return TrainedPolicy(policy)


def load_policy_state(run_dir: str | os.PathLike[str], *, best: bool = False) -> Any:
    """What the policy's `state_dict` returned at that checkpoint."""
    return _components(Path(run_dir).expanduser(), best)["policy"]


def _add_reward_scale(connectors: Connectors, description: dict[str, Any]) -> None:
    """Without it, `value` would not be in the env's reward units."""
    stored = [each for each in description.get("connectors", {}).get("learner", ()) if each]
    was_scaled = any(each["type"] == NormalizeRewards.kind for each in stored)
    if was_scaled and not any(isinstance(stage, NormalizeRewards) for stage in connectors.learner.stages):
        connectors.learner.prepend(NormalizeRewards())


def _rebuilt_connectors(path: Path, description: dict[str, Any]) -> Connectors:
    if (stages := description.get("connectors")) is None:
        return Connectors()
    if None in stages["env_to_model"] + stages["model_to_env"]:
        raise UsageError(
            f"{path} was trained with connector stages that your code defined, which rlpipe can't rebuild. Pass the "
            'like, as in load_policy(run_dir, connectors=...), or name them in the config as "module:name".'
        )
    return connectors_from(stages | {"learner": [each for each in stages["learner"] if each], "defaults": False})


def _components(path: Path, best: bool) -> dict[str, Any]:
    checkpoint = newest_whole(
        check_is_run(path) / ("best" if best else "checkpoints"), ["policy", "policy_description"]
    )
    if checkpoint is None and best:
        raise UsageError(f"{path} has no best checkpoint. That takes an interaction_evaluator, and eval.every above 0.")
    if checkpoint is None:
        raise UsageError(f"{path} has no checkpoint yet. CkptSaver writes them, at the latest when the run ends.")
    return checkpoint.components


def _has_shape_of(space: Any, obs: Any) -> bool:
    if not is_composite(space):
        return bool(np.shape(obs) == space.shape)
    try:
        return all(_has_shape_of(child, obs[key]) for key, child in children(space))
    except (LookupError, TypeError):
        return False
