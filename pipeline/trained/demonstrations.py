"""`rlpipe record`: plays a run's policy, and writes its episodes as a dataset."""

import os
from typing import Any, cast

import numpy as np

from pipeline.config.overrides import Overrides
from pipeline.data import trees
from pipeline.data.batch import Batch
from pipeline.data.masks import choice_sizes, flat_mask
from pipeline.data.trees import Columns, Tree
from pipeline.datasets.npz import checked_path, save_dataset
from pipeline.envs.infos import entry_of
from pipeline.envs.manager import EnvManager
from pipeline.envs.scores import scored_episodes
from pipeline.envs.statistics import scales_rewards
from pipeline.envs.timestep import Timestep
from pipeline.kernel.errors import UsageError, log
from pipeline.policies.acting import info_mask_key
from pipeline.policies.adapter import adapt
from pipeline.runs.output_files import replacing, writing
from pipeline.system.seeding import derive_seed
from pipeline.trained.evaluation import episode_shares, evaluate
from pipeline.trained.run_evaluation import first_env_seed, policy_and_env
from pipeline.trained.team import TrainedTeam


def record_demonstrations(
    run_dir: str | os.PathLike[str],
    file: str | os.PathLike[str],
    episodes: int,
    seed: int,
    *,
    sample: bool = False,
    best: bool = False,
    overrides: Overrides = (),
    trust: bool = False,
) -> tuple[list[float], int]:
    """Write this many whole episodes to a new .npz file, and return their returns and the number of steps."""
    _refuse_existing(file)
    with (
        replacing(file) as partial,
        policy_and_env(run_dir, episodes, seed, best=best, overrides=overrides, trust=trust) as (trained, env),
    ):
        if isinstance(trained, TrainedTeam):
            raise UsageError(f"{run_dir} holds a team, and a dataset holds one agent's steps. Record a single agent.")
        if scaling := env.find_wrappers(scales_rewards):
            log.warning(
                "The file gets the rewards as %s has scaled them, while the returns shown are unscaled. "
                "For unscaled rewards, pass env.wrappers without it.",
                " and ".join(scaling),
            )
        policy = trained.adapted
        for part in adapt(policy).checkpointed_objects() if sample else ():
            if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
                part.load_state_dict(_reseeded(part.state_dict(), seed))
        recorder = _Recorder(env, episode_shares(episodes, env.env_num), info_mask_key(adapt(policy)))
        returns = evaluate(policy, cast(EnvManager, recorder), episodes, first_env_seed(seed), sample=sample)
        rows = recorder.rows()
        with writing(file):
            save_dataset(partial, rows)
        _refuse_existing(file)
    return returns, len(rows)


class _Recorder:
    """Wraps an env manager, and keeps each env's share of whole episodes. Frame stacks go on top, and so stay out."""

    def __init__(self, env: EnvManager, shares: list[int], mask_key: str | None) -> None:
        self._env, self._shares, self._mask_key = env, shares, mask_key
        self._has_masks = False
        self._before: dict[int, Columns] = {}  # What each env's latest action was chosen from.
        self._steps: list[list[Columns]] = [[] for _ in shares]  # Of each env's present episode.
        self._episodes: list[list[Columns]] = [[] for _ in shares]
        self._is_between_lives = [False] * len(shares)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, actions: Tree) -> Timestep:
        ready = self._env.ready
        masks = self._env.ready_info(self._mask_key) if self._mask_key else [None] * len(ready.env_id)
        for row, env_id in enumerate(ready.env_id):
            if ready.first[row] and not self._is_between_lives[env_id]:
                self._steps[env_id] = []  # A fault may have cut an episode.
            self._before[env_id] = {"obs": trees.take(ready.obs, np.array([row]))}
            self._before[env_id] |= self._mask_column("action_mask", masks[row])
        step = self._env.step(actions)  # With `env.type=async`, other envs may answer than were just sent actions.
        after = {"action": step.action, "reward": step.reward, "next_obs": step.obs}
        after |= {"terminated": step.terminated, "truncated": step.truncated}
        scored = {episode.env_id for episode in scored_episodes(step)}
        for row, env_id in enumerate(step.env_id):
            self._is_between_lives[env_id] = bool(step.done[row]) and env_id not in scored
            if len(self._episodes[env_id]) == self._shares[env_id]:
                continue
            mask = entry_of(step.info[row], self._mask_key) if self._mask_key else None
            self._steps[env_id].append(
                self._before[env_id] | trees.take(after, np.array([row])) | self._mask_column("next_action_mask", mask)
            )
            if env_id in scored:
                self._episodes[env_id].append(trees.joined(self._steps[env_id]))
        return step

    def rows(self) -> Batch:
        columns = trees.joined([episode for of_env in self._episodes for episode in of_env])
        return Batch({name: each for name, each in columns.items() if self._has_masks or "mask" not in name})

    def _mask_column(self, name: str, mask: object) -> Columns:
        if not (self._mask_key and choice_sizes(self._env.action_space)):
            return {}
        self._has_masks |= mask is not None
        return {name: flat_mask(self._env.action_space, mask)[None].copy()}


def _reseeded(state: object, seed: int, name: str = "demonstrations") -> Any:
    """Seed every NumPy generator in a policy's state anew. Exploration would otherwise follow the run's own seed."""
    if isinstance(state, np.random.Generator):
        return np.random.Generator(type(state.bit_generator)(derive_seed(seed, name)))
    if type(state) is not dict:
        return state
    if state.get("bit_generator") == "PCG64":
        return np.random.PCG64(derive_seed(seed, name)).state
    return {key: _reseeded(child, seed, f"{name}.{key}") for key, child in state.items()}


def _refuse_existing(file: str | os.PathLike[str]) -> None:
    if os.path.lexists(checked_path(file)):
        raise UsageError(f"{file} exists already. Remove it, or pass another name.")
