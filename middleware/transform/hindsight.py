"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from typing import Any

import numpy as np
from gymnasium import spaces

from middleware.transform.compact import with_next_obs
from pipeline import Batch, ConfigError, OnlineRLContext, Role, UsageError, declare
from pipeline.config.validated import Config
from pipeline.data import trees
from pipeline.data.batch import to_arrays
from pipeline.data.spaces import allocate
from pipeline.data.trees import Columns
from pipeline.envs import EnvManager, VectorEnvManager
from pipeline.envs.faults import EnvError
from pipeline.kernel.declarations import Middleware
from pipeline.system.seeding import make_rng

_GOALS = ("achieved_goal", "desired_goal")


@declare(role=Role.COLLECTOR, reads=["episodes"], writes=["episodes"], hint="Add an EpisodeCollector before it.")
class hindsight_relabeler(Middleware):
    """Adds to `ctx.episodes` pieces of each, as if the goal had been what the piece's last step achieved.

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
        pieces = [piece for episode in episodes for piece in self._pieces(to_arrays(episode))]
        if not pieces:
            return
        rows = trees.joined(pieces)
        question = rows["next_obs"]["achieved_goal"], rows["obs"]["desired_goal"], _infos(rows)
        rows["reward"] = self._ask("compute_reward", question).astype(np.float32)
        if self._can_end is None:
            self._can_end = self._env.call("has_wrapper_attr", "compute_terminated")[0]
        if self._can_end:
            rows["terminated"] = self._ask("compute_terminated", question).astype(bool)
        else:
            rows["terminated"] |= self._taken_to_end(episodes, rows, question)
        start, batch = 0, Batch(rows)
        for piece in pieces:
            stop = start + len(piece["reward"])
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

    def _taken_to_end(self, episodes: list[Batch], rows: Columns, question: tuple[Any, ...]) -> Any:
        paid = [reward for each in episodes for reward in each.reward[~each.terminated].tolist()]
        self._usual_rewards = sorted({*self._usual_rewards, *paid})[:2]
        if len(self._usual_rewards) > 1:
            return False
        achieved, _, infos = question
        at_goal = self._ask("compute_reward", (achieved, achieved, infos)).astype(np.float32)
        return (rows["reward"] == at_goal) & ~np.isin(at_goal, self._usual_rewards)

    def _pieces(self, episode: Columns) -> list[Columns]:
        goals = episode["obs"].get("achieved_goal") if isinstance(episode["obs"], dict) else None
        if goals is None or trees.layout({"": trees.take(goals, np.arange(0))}) != self._goal_layout:
            raise UsageError(
                "hindsight: the recorded goals are not the env's. Leave out frame_stack and previous_action_reward."
            )
        pieces = []
        for last in self._rng.integers(len(episode["reward"]), size=self._goals).tolist():
            first = 0 if self._longest is None else max(0, last + 1 - self._longest)
            piece = trees.take(episode, np.arange(first, last + 1))
            goal = trees.take(piece["next_obs"]["achieved_goal"], np.full(last + 1 - first, -1))
            piece["obs"]["desired_goal"] = piece["next_obs"]["desired_goal"] = goal
            pieces.append(piece)
        return pieces

    def _ask(self, method: str, question: tuple[Any, ...]) -> np.ndarray:
        env_ids = None if isinstance(self._env, VectorEnvManager) else self._env.ready.env_id[:1].tolist()
        try:
            answer, rows = np.asarray(self._env.call(method, *question, env_ids=env_ids)[0]), len(question[2])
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
    """As far as `env.info_keys` has recorded them."""
    recorded = {name.removeprefix("info_"): column for name, column in rows.items() if name.startswith("info_")}
    return [{key: column[row] for key, column in recorded.items()} for row in range(len(rows["reward"]))]
