"""The two halves of one step: choosing actions, and carrying them out."""

from typing import Any

import numpy as np

from middleware.transitions import TransitionList
from pipeline import Batch, OnlineRLContext, Role, UsageError, current_task, declare
from pipeline.acting import Actor
from pipeline.batch import to_arrays, to_tensors
from pipeline.envs import EnvManager, Timestep
from pipeline.envs.spaces import conform
from pipeline.seeding import derive_seed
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
        ctx.inference_output = output = self._actor(ready, ctx.collect_kwargs)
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
        self._action_space = env.action_space
        self._returns = np.zeros(env.env_num)
        self._lengths = np.zeros(env.env_num, np.int64)  # Without the steps that all envs took together.
        self._joint_steps = 0
        self._episode_ids = np.zeros(env.env_num, np.int64)
        self._train_iters = np.zeros(env.env_num, np.int64)
        self._train_iter: int | None = None

    def __call__(self, ctx: OnlineRLContext) -> None:
        env = self._env
        count = len(env.ready.env_id)
        is_first_step = self._train_iter is None
        if ctx.train_iter != self._train_iter:
            self._train_iter = ctx.train_iter
            self._train_iters.fill(ctx.train_iter)
        if is_first_step:
            ctx.clock.start()
            self._begin_episodes(ctx, list(range(env.env_num)))
        action = conform(self._action_space, to_arrays(ctx.action), count)
        timestep = env.step(action)
        episode_ids, train_iters = self._episode_ids, self._train_iters
        if count == env.env_num:
            self._returns += timestep.reward
            self._joint_steps += 1
        else:
            self._returns[timestep.env_id] += timestep.reward
            self._lengths[timestep.env_id] += 1
            episode_ids, train_iters = episode_ids[timestep.env_id], train_iters[timestep.env_id]

        columns = {
            "obs": to_arrays(ctx.obs),
            "action": action,
            "reward": timestep.reward.astype(np.float32),
            "next_obs": timestep.obs,
            "env_data_id": episode_ids,
            "collect_train_iter": train_iters,
        }
        any_ended = b"\x01" in timestep.done.tobytes()  # A tenth of the cost of done.any().
        if any_ended or is_first_step:  # The first step allocates these columns, which are zero unless written.
            columns.update(terminated=timestep.terminated, truncated=timestep.truncated, done=timestep.done)
        for name, column in ctx.inference_output.items():
            if name != "action":
                columns[name] = to_arrays(column)
        if self._process_transition is not None:
            edits = self._process_transition(to_tensors(columns["obs"]), Batch(ctx.inference_output), timestep)
            columns.update({} if edits is None else to_arrays(edits))
        self._transitions.append(timestep.env_id, columns)
        ctx.env_step += count
        if any_ended:
            self._end_episodes(ctx, timestep)

    def close(self) -> None:
        self._env.close()

    def _end_episodes(self, ctx: OnlineRLContext, timestep: Timestep) -> None:
        ended = timestep.env_id[timestep.done].tolist()
        for env_id in ended:
            ctx.episode_returns.append(float(self._returns[env_id]))
            ctx.episode_lengths.append(int(self._lengths[env_id]) + self._joint_steps)
        ctx.env_episode += len(ended)
        self._policy.reset(ended)
        self._begin_episodes(ctx, ended)

    def _begin_episodes(self, ctx: OnlineRLContext, env_ids: list[int]) -> None:
        for env_id in env_ids:
            self._returns[env_id], self._lengths[env_id] = 0.0, -self._joint_steps
            self._episode_ids[env_id] = (current_task().router.node_id << _NODE_SHIFT) + ctx.started_episodes
            ctx.started_episodes += 1


def require_methods(policy: Any, *names: str) -> None:
    for name in names:
        if not callable(getattr(policy, name, None)):
            raise UsageError(
                f"{type(policy).__name__} has no {name}() method. A policy needs collect(obs, **kwargs), "
                "reset(env_ids) and learn(batch); gae_estimator also needs value(obs), and CkptSaver state_dict()."
            )
