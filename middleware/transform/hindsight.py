"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from typing import Any

import numpy as np
from gymnasium import spaces

from middleware.transform.next_obs import with_next_obs
from pipeline import Batch, ConfigError, OnlineRLContext, Role, UsageError, declare
from pipeline.config.validated import Config
from pipeline.data import trees
from pipeline.data.batch import to_arrays
from pipeline.data.spaces import allocate
from pipeline.data.trees import Columns, Tree
from pipeline.envs import EnvManager, VectorEnvManager
from pipeline.envs.faults import EnvError
from pipeline.kernel.declarations import Middleware
from pipeline.system.seeding import make_rng

_GoalArguments = tuple[Tree, Tree, list[dict[str, Any]]]  # The achieved goals, the desired ones, and the infos.
_GOALS = ("achieved_goal", "desired_goal")


@declare(role=Role.COLLECTOR, reads=["episodes"], writes=["episodes"], hint="Add an EpisodeCollector before it.")
class hindsight_relabeler(Middleware):
    """Adds to `ctx.episodes` segments of each, relabelled with the goal that the segment's last step achieved.

    Observations are Dicts with `achieved_goal` and `desired_goal`. The env has `compute_reward(achieved_goal,
    desired_goal, info)` for whole batches, and may have `compute_terminated` likewise. Without that, a goal is taken to
    end its episode for as long as all real steps that did not terminate have paid one and the same other reward.
    """

    def __init__(self, cfg: Config, env: EnvManager) -> None:
        space = env.observation_space
        if not (isinstance(space, spaces.Dict) and space.keys() >= set(_GOALS)):
            raise ConfigError(f"hindsight: this needs Dict observations with {' and '.join(_GOALS)}, not {space}.")
        self._goal_layout = trees.layout({"": allocate(space["achieved_goal"], 0)})
        settings = cfg.get("hindsight") or {}
        self._env, self._rng = env, make_rng(cfg.get("seed", 0), "hindsight")
        self._goals, self._longest = settings.get("goals", 8), settings.get("max_len")
        self._can_end: bool | None = None
        self._usual_rewards: list[float] = []  # Two at most.

    def __call__(self, ctx: OnlineRLContext) -> None:
        episodes = [with_next_obs(ctx, each) for each in ctx.episodes]
        segments = [segment for episode in episodes for segment in self._relabeled_segments(to_arrays(episode))]
        if not segments:
            return
        rows = trees.joined(segments)
        arguments = rows["next_obs"]["achieved_goal"], rows["obs"]["desired_goal"], _infos(rows)
        rows["reward"] = self._call_env("compute_reward", arguments).astype(np.float32)
        if self._can_end is None:
            self._can_end = self._env.call("has_wrapper_attr", "compute_terminated")[0]
        if self._can_end:
            rows["terminated"] = self._call_env("compute_terminated", arguments).astype(bool)
        else:
            rows["terminated"] |= self._inferred_terminations(episodes, rows, arguments)
        start, batch = 0, Batch(rows)
        for segment in segments:
            stop = start + len(segment["reward"])
            ends = np.flatnonzero(rows["terminated"][start:stop])
            last = start + ends[0] if len(ends) else stop - 1
            rows["truncated"][last], rows["done"][last] = not len(ends), True
            episodes.append(batch[start : last + 1])
            start = stop
        ctx.episodes = episodes

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._rng.bit_generator.state, "usual_rewards": self._usual_rewards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state, self._usual_rewards = state["random"], state["usual_rewards"]

    def _inferred_terminations(
        self, episodes: list[Batch], rows: Columns, arguments: _GoalArguments
    ) -> np.ndarray | bool:
        paid = [reward for each in episodes for reward in each.reward[~each.terminated].tolist()]
        self._usual_rewards = sorted({*self._usual_rewards, *paid})[:2]
        if len(self._usual_rewards) > 1:
            return False
        achieved, _, infos = arguments
        at_goal = self._call_env("compute_reward", (achieved, achieved, infos)).astype(np.float32)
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

    def _call_env(self, method: str, arguments: _GoalArguments) -> np.ndarray:
        env_ids = None if isinstance(self._env, VectorEnvManager) else self._env.ready.env_id[:1].tolist()
        try:
            answer, rows = np.asarray(self._env.call(method, *arguments, env_ids=env_ids)[0]), len(arguments[2])
        except EnvError as error:
            error.add_note(f"hindsight gives {method} goals with a row axis, and infos with the keys in env.info_keys.")
            raise
        if answer.shape == () and method == "compute_terminated":  # An env that never ends may just say False.
            return np.full(rows, answer)
        if answer.shape != (rows,):
            raise UsageError(
                f"hindsight: the env's {method} gave the shape {answer.shape} for {rows} rows. "
                "It must take goals with a row axis, and give one number for each row."
            )
        return answer


def _infos(rows: Columns) -> list[dict[str, Any]]:
    """Rebuild each row's info from the keys that `env.info_keys` has recorded."""
    recorded = {name.removeprefix("info_"): column for name, column in rows.items() if name.startswith("info_")}
    return [{key: column[row] for key, column in recorded.items()} for row in range(len(rows["reward"]))]
