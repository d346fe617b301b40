"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from typing import Any

import numpy as np
from gymnasium import spaces

from middleware.transform.goal_functions import GoalFunction, Goals
from middleware.transform.next_obs import with_next_obs
from pipeline import Batch, ConfigError, OnlineRLContext, Role, UsageError, declare
from pipeline.config.validated import Config
from pipeline.data import trees
from pipeline.data.batch import to_arrays
from pipeline.data.placement import accelerator_of
from pipeline.data.spaces import allocate
from pipeline.data.trees import Columns
from pipeline.envs import EnvManager
from pipeline.kernel.declarations import Middleware
from pipeline.kernel.errors import log
from pipeline.system.seeding import make_rng

_GOALS = ("achieved_goal", "desired_goal")
_FUNCTIONS = _REWARD, _TERMINATED, _TRUNCATED = "compute_reward", "compute_terminated", "compute_truncated"


@declare(role=Role.COLLECTOR, reads=["episodes"], writes=["episodes"], hint="Add an EpisodeCollector before it.")
class hindsight_relabeler(Middleware):
    """Adds to `ctx.episodes` segments of each, relabelled with the goal that the segment's last step achieved.

    Observations are Dicts with `achieved_goal` and `desired_goal`. The env has `compute_reward(achieved_goal,
    desired_goal, info)`, and may have `compute_terminated` and `compute_truncated` likewise. Without
    `compute_terminated`, a goal is taken to end its episode for as long as all real steps that did not terminate have
    paid one and the same other reward.
    """

    def __init__(self, cfg: Config, env: EnvManager) -> None:
        space = env.observation_space
        if not (isinstance(space, spaces.Dict) and space.keys() >= set(_GOALS)):
            raise ConfigError(f"hindsight: this needs Dict observations with {' and '.join(_GOALS)}, not {space}.")
        self._goal_layout = trees.layout({"": allocate(space["achieved_goal"], 0)})
        settings = cfg.get("hindsight") or {}
        self._env, self._rng = env, make_rng(cfg.get("seed", 0), "hindsight")
        self._goals, self._longest = settings.get("goals", 8), settings.get("max_len")
        self._functions = {name: GoalFunction(env, name) for name in _FUNCTIONS}
        self._has_function: dict[str, bool] = {}
        self._usual_rewards: list[float] = []  # Two at most.

    def __call__(self, ctx: OnlineRLContext) -> None:
        episodes = [with_next_obs(ctx, each) for each in ctx.episodes]
        episodes = [each if accelerator_of(each) is None else each.to("cpu") for each in episodes]  # Like the new ones.
        segments = [segment for episode in episodes for segment in self._relabeled_segments(to_arrays(episode))]
        if not segments:
            return
        rows = trees.joined(segments)
        goals = Goals(rows["next_obs"]["achieved_goal"], rows["obs"]["desired_goal"], _infos(rows))
        rows["reward"] = self._functions[_REWARD](goals).astype(np.float32)
        if self._env_has(_TERMINATED):
            rows["terminated"] = self._functions[_TERMINATED](goals).astype(bool)
        else:
            rows["terminated"] |= self._inferred_terminations(episodes, rows, goals)
        is_end = rows["terminated"] | self._truncations(goals)
        start, batch = 0, Batch(rows)
        for segment in segments:
            stop = start + len(segment["reward"])
            ends = np.flatnonzero(is_end[start:stop])
            last = start + ends[0] if len(ends) else stop - 1
            rows["truncated"][last], rows["done"][last] = not rows["terminated"][last], True
            episodes.append(batch[start : last + 1])
            start = stop
        ctx.episodes = episodes

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": self._rng.bit_generator.state,
            "usual_rewards": self._usual_rewards,
            "functions": {name: function.state_dict() for name, function in self._functions.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state, self._usual_rewards = state["random"], state["usual_rewards"]
        for name, own in state.get("functions", {}).items():
            self._functions[name].load_state_dict(own)

    def _env_has(self, name: str) -> bool:
        if name not in self._has_function:
            self._has_function[name] = self._env.call("has_wrapper_attr", name)[0]
        return self._has_function[name]

    def _truncations(self, goals: Goals) -> np.ndarray | bool:
        try:
            return self._env_has(_TRUNCATED) and self._functions[_TRUNCATED](goals).astype(bool)
        except Exception as error:  # Many envs inherit it as a stub. Without it, segments only run on to their end.
            if self._env.closed:
                raise
            log.warning("hindsight: the env's compute_truncated is left out. %s", str(error).partition("\n")[0])
            self._has_function[_TRUNCATED] = False
            return False

    def _inferred_terminations(self, episodes: list[Batch], rows: Columns, goals: Goals) -> np.ndarray | bool:
        paid = [reward for each in episodes for reward in each.reward[~each.terminated].tolist()]
        self._usual_rewards = sorted({*self._usual_rewards, *paid})[:2]
        if len(self._usual_rewards) > 1:
            return False
        at_goal = self._functions[_REWARD](goals._replace(desired=goals.achieved)).astype(np.float32)
        return np.asarray((rows["reward"] == at_goal) & ~np.isin(at_goal, self._usual_rewards))

    def _relabeled_segments(self, episode: Columns) -> list[Columns]:
        goals = episode["obs"].get("achieved_goal") if isinstance(episode["obs"], dict) else None
        if goals is None or trees.layout({"": trees.take(goals, np.arange(0))}) != self._goal_layout:
            raise UsageError(
                "hindsight: the recorded goals are not the env's. Leave out frame_stack and previous_action_reward."
            )
        segments = []
        for last in self._rng.integers(len(episode["reward"]), size=self._goals).tolist():
            first = 0 if self._longest is None else max(0, last + 1 - self._longest)
            segment = trees.take(episode, np.arange(first, last + 1))
            goal = trees.take(segment["next_obs"]["achieved_goal"], np.full(last + 1 - first, -1))
            segment["obs"]["desired_goal"] = segment["next_obs"]["desired_goal"] = goal
            segments.append(segment)
        return segments


def _infos(rows: Columns) -> list[dict[str, Any]]:
    """Rebuild each row's info from the keys that `env.info_keys` has recorded."""
    recorded = {name.removeprefix("info_"): column for name, column in rows.items() if name.startswith("info_")}
    return [{key: column[row] for key, column in recorded.items()} for row in range(len(rows["reward"]))]
