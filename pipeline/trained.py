"""Trained policies, loaded from a run directory."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from easydict import EasyDict
from gymnasium import spaces

from pipeline import trees
from pipeline.acting import Actor
from pipeline.batch import to_tensors
from pipeline.config.validation import with_defaults
from pipeline.envs.factory import make_env_manager
from pipeline.envs.manager import Ready
from pipeline.envs.spaces import allocate, children, from_plain, is_composite, split_rows, to_plain, write_row
from pipeline.errors import UsageError
from pipeline.evaluation import evaluate
from pipeline.policies.base import Policy
from pipeline.policies.registry import make_policy
from pipeline.runs.checkpoints import list_checkpoints, load_checkpoint
from pipeline.runs.files import read_json
from pipeline.seeding import derive_seed


class TrainedPolicy:
    """Acts on one raw observation at a time. `policy` is the batched policy underneath."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._actor = Actor(policy, "greedy", env_num=1)
        self._first = True

    def act(self, obs: Any, *, mask: Any = None, agent: Any = None) -> Any:
        """The greedy action, ready for `env.step`. With a `mask`, the best Discrete action that it allows."""
        if agent is not None:
            raise UsageError("This policy was trained for a single agent: leave out agent=.")
        row = self._as_row(obs)
        kwargs = {} if mask is None else {"mask": self._checked_mask(mask)}
        output = self._actor.act(Ready(np.zeros(1, int), row, np.array([self._first])), kwargs)
        self._first = False
        return split_rows(self.policy.action_space, output["action"])[0]

    def value(self, obs: Any) -> float:
        """The critic's estimate, in reward units."""
        return float(self.policy.value(to_tensors(self._as_row(obs))))

    def reset(self) -> None:
        """Start a new episode, for a policy with memory."""
        self._first = True

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self.policy.model.state_dict())

    def _as_row(self, obs: Any) -> trees.Tree:
        space = self.policy.observation_space
        if not _has_shape_of(space, obs):
            raise UsageError(f"Expected one observation from {space}, but got {obs!r}.")
        row = allocate(space, 1)
        write_row(space, row, 0, obs)
        return row

    def _checked_mask(self, mask: Any) -> np.ndarray:
        space, allowed = self.policy.action_space, np.asarray(mask, bool)
        if not isinstance(space, spaces.Discrete) or allowed.shape != (space.n,):
            raise UsageError(f"A mask has one flag for each Discrete action. Got shape {allowed.shape} for {space}.")
        if not allowed.any():
            raise UsageError("The mask allows no action. At least one of its flags must be true.")
        return allowed[None]


def describe_policy(policy: Policy) -> dict[str, Any]:
    """What `load_policy` needs besides the config and the weights."""
    return {
        "observation_space": to_plain(policy.observation_space),
        "action_space": to_plain(policy.action_space),
        "network_was_passed": policy.network_was_passed,
        "was_customized": policy.was_customized,
    }


def load_policy(run_dir: str | os.PathLike[str], model: torch.nn.Module | None = None) -> TrainedPolicy:
    """The newest checkpoint's policy, on the CPU. If the run passed a `model=`, pass one like it here."""
    path = Path(run_dir).expanduser()
    components = _newest_components(path)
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
    policy = make_policy(cfg, *spaces_of_run, model)
    try:
        policy.model.load_state_dict(components["policy"]["model"])
    except RuntimeError as error:
        raise UsageError(f"The network does not fit the weights in {path}: {error}") from error
    return TrainedPolicy(policy)


def load_policy_state(run_dir: str | os.PathLike[str]) -> Any:
    """What the policy's `state_dict` returned at the newest checkpoint."""
    return _newest_components(Path(run_dir).expanduser())["policy"]


def score_run(run_dir: str | os.PathLike[str], episodes: int, seed: int) -> list[float]:
    """The greedy returns of the newest checkpoint, on the env that the run's config names."""
    policy = load_policy(run_dir).policy
    policy.cfg.eval.episodes = episodes
    if policy.cfg.eval.num_envs is None and policy.cfg.env.type in ("serial", "vector"):
        policy.cfg.eval.num_envs = 10
    with closing(make_env_manager(policy.cfg, evaluation=True)) as env:
        return evaluate(policy, env, episodes, derive_seed(seed, "scoring"))


def _newest_components(path: Path) -> dict[str, Any]:
    if not (path / "config.json").is_file():
        raise UsageError(f"{path} is not a run directory: it has no config.json. Pass the folder that a run wrote.")
    checkpoints = list_checkpoints(path / "checkpoints")
    if not checkpoints:
        raise UsageError(f"{path} has no checkpoint yet. CkptSaver writes them, at the latest when the run ends.")
    return load_checkpoint(checkpoints[-1])


def _has_shape_of(space: Any, obs: Any) -> bool:
    if not is_composite(space):
        return bool(np.shape(obs) == space.shape)
    try:
        return all(_has_shape_of(child, obs[key]) for key, child in children(space))
    except (LookupError, TypeError):
        return False
