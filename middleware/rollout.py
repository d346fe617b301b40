"""The two halves of one step: choosing actions, and carrying them out."""

from dataclasses import replace
from typing import Any

import numpy as np

from middleware.transitions import TransitionList
from pipeline import Batch, OnlineRLContext, Role, UsageError, current_task, declare
from pipeline.acting import Actor
from pipeline.batch import to_arrays, to_tensors
from pipeline.envs import EnvManager, Timestep
from pipeline.seeding import derive_seed
from pipeline.trees import Columns, Tree, map_leaves
from pipeline.wiring import Middleware

_NODE_SHIFT = 40  # Episode ids count up from node_id << 40.


@declare(role=Role.COLLECTOR, reads=["collect_kwargs"], writes=["obs", "action", "inference_output"])
class inferencer(Middleware):
    """Asks the policy for the actions of the envs that are ready. Seeds envs that have not started."""

    def __init__(self, seed: int, policy: Any, env: EnvManager) -> None:
        require_methods(policy, "collect")
        if env.closed:
            env.seed(derive_seed(seed, "envs"))
        self._env = env
        self._actor = Actor(policy, "collect", env.env_num)
        self._iteration: int | None = None

    def __call__(self, ctx: OnlineRLContext) -> None:
        if ctx.total_step != self._iteration:
            self._iteration = ctx.total_step
            self._actor.refresh()
        ready = self._env.ready
        ctx.obs = ready.obs
        ctx.inference_output = output = self._actor.act(ready, ctx.collect_kwargs)
        ctx.action = output["action"]

    def close(self) -> None:
        self._env.close()


@declare(
    role=Role.COLLECTOR,
    reads=["obs", "action", "inference_output"],
    writes=["env_step", "env_episode", "episode_returns", "episode_lengths"],
    hint="Add inferencer(seed, policy, env) before it.",
)
class rolloutor(Middleware):
    """Steps the envs with `ctx.action`, and records the step in `transitions`."""

    def __init__(self, policy: Any, env: EnvManager, transitions: TransitionList) -> None:
        require_methods(policy, "reset")
        if transitions.env_num != env.env_num:
            raise UsageError(f"The manager has {env.env_num} envs: pass TransitionList({env.env_num}).")
        self._policy = policy
        self._process_transition = getattr(policy, "process_transition", None)
        self._env = env
        self._transitions = transitions
        self._episode_ids = np.zeros(env.env_num, np.int64)
        self._has_stepped = False
        # What the steps have in common until an episode ends or the policy is updated.
        self._steady: Columns = {}
        self._steady_at_train_iter = -1

    def __call__(self, ctx: OnlineRLContext) -> None:
        if not self._has_stepped:
            ctx.clock.start()
            for env_id in range(self._env.env_num):
                self._number_episode(ctx, env_id)
        obs, action = self._env.ready.obs, ctx.action
        timestep = self._env.step(action if type(action) is np.ndarray else to_arrays(action))
        count = len(timestep.env_id)
        columns = {"obs": obs, "action": timestep.action, "reward": timestep.reward, "next_obs": timestep.obs}
        steady = self._steady
        if timestep.finished or ctx.train_iter != self._steady_at_train_iter or count < self._env.env_num:
            steady = self._renew_steady(ctx, timestep)
        if not self._has_stepped:
            self._has_stepped = True
            for name, column in (columns | steady).items():
                self._transitions.admit(name, np.full(count, column) if np.isscalar(column) else column, count)
        # The manager vouches for its columns. What a policy or a middleware supplies is checked in each step.
        if ctx.obs is not obs or len(ctx.inference_output) > 1 or self._process_transition is not None:
            for name, column in self._supplied(ctx, obs, timestep).items():
                if name in steady:
                    columns, steady = steady | columns, {}
                self._transitions.admit(name, column, count)
                columns[name] = column
        self._transitions.write(timestep.env_id, columns, steady)
        ctx.env_step += count
        if timestep.finished:
            self._end_episodes(ctx, timestep)

    def close(self) -> None:
        self._env.close()

    def _renew_steady(self, ctx: OnlineRLContext, timestep: Timestep) -> Columns:
        everyone = len(timestep.env_id) == self._env.env_num
        self._steady = {
            "terminated": timestep.terminated,
            "truncated": timestep.truncated,
            "done": timestep.done,
            "env_data_id": self._episode_ids.copy() if everyone else self._episode_ids[timestep.env_id],
            "collect_train_iter": ctx.train_iter,
        }
        self._steady_at_train_iter = ctx.train_iter if everyone and not timestep.finished else -1
        return self._steady

    def _supplied(self, ctx: OnlineRLContext, obs: Tree, timestep: Timestep) -> Columns:
        columns = {name: to_arrays(column) for name, column in ctx.inference_output.items() if name != "action"}
        if ctx.obs is not obs:
            columns["obs"] = obs = to_arrays(ctx.obs)
        if self._process_transition is not None:
            # Its own copy, because timestep.obs may be the array that the next step starts from.
            timestep = replace(timestep, obs=map_leaves(np.copy, timestep.obs))
            edits = self._process_transition(to_tensors(obs), Batch(ctx.inference_output), timestep)
            columns.update({} if edits is None else to_arrays(edits))
        return columns

    def _end_episodes(self, ctx: OnlineRLContext, timestep: Timestep) -> None:
        for episode in timestep.finished:
            ctx.episode_returns.append(episode.total_reward)
            ctx.episode_lengths.append(episode.length)
            self._number_episode(ctx, episode.env_id)
        ctx.env_episode += len(timestep.finished)
        self._policy.reset([episode.env_id for episode in timestep.finished])

    def _number_episode(self, ctx: OnlineRLContext, env_id: int) -> None:
        self._episode_ids[env_id] = (current_task().router.node_id << _NODE_SHIFT) + ctx.started_episodes
        ctx.started_episodes += 1


def require_methods(policy: Any, *names: str) -> None:
    for name in names:
        if not callable(getattr(policy, name, None)):
            raise UsageError(
                f"{type(policy).__name__} has no {name}() method. A policy needs collect(obs, **kwargs), "
                "reset(env_ids) and learn(batch); gae_estimator also needs value(obs), and CkptSaver state_dict()."
            )
