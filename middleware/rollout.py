"""The two halves of one step: choosing actions, and carrying them out."""

from typing import Any

import numpy as np
import torch

from middleware.transitions import TransitionList
from pipeline import OnlineRLContext, Role, UsageError, current_task, declare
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
        self._actor = Actor(policy, policy.collect, env.env_num)

    def __call__(self, ctx: OnlineRLContext) -> None:
        ready = self._env.ready
        ctx.obs = obs = to_tensors(ready.obs)
        ctx.inference_output = output = self._actor(obs, ready, ctx.collect_kwargs)
        action = output["action"]
        ctx.action = action if type(action) is torch.Tensor else to_tensors(to_arrays(action))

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
        self._returns = np.zeros(env.env_num)
        self._lengths = np.zeros(env.env_num, np.int64)
        self._episode_ids = np.zeros(env.env_num, np.int64)
        self._train_iters = np.zeros(env.env_num, np.int64)
        self._train_iter = 0
        self._has_stepped = False

    def __call__(self, ctx: OnlineRLContext) -> None:
        env = self._env
        count = len(env.ready.env_id)
        if not self._has_stepped:
            self._has_stepped = True
            ctx.clock.start()
            self._begin_episodes(ctx, list(range(env.env_num)))
        if ctx.train_iter != self._train_iter:
            self._train_iters[:] = self._train_iter = ctx.train_iter
        action = conform(env.action_space, to_arrays(ctx.action), count)
        timestep = env.step(action)
        rows: Any = slice(None) if count == env.env_num else timestep.env_id
        self._returns[rows] += timestep.reward
        self._lengths[rows] += 1

        columns = {
            "obs": to_arrays(ctx.obs),
            "action": action,
            "reward": timestep.reward.astype(np.float32),
            "next_obs": timestep.obs,
            "terminated": timestep.terminated,
            "truncated": timestep.truncated,
            "done": timestep.done,
            "env_data_id": self._episode_ids[rows],
            "collect_train_iter": self._train_iters[rows],
        }
        for name, column in ctx.inference_output.items():
            if name not in columns:
                columns[name] = to_arrays(column)
        if self._process_transition is not None:
            edits = self._process_transition(ctx.obs, ctx.inference_output, timestep)
            columns.update({} if edits is None else to_arrays(edits))
        self._transitions.append(timestep.env_id, columns)
        ctx.env_step += count
        if b"\x01" in timestep.done.tobytes():  # A tenth of the cost of done.any().
            self._end_episodes(ctx, timestep)

    def close(self) -> None:
        self._env.close()

    def _end_episodes(self, ctx: OnlineRLContext, timestep: Timestep) -> None:
        ended = timestep.env_id[timestep.done].tolist()
        for env_id in ended:
            ctx.episode_returns.append(float(self._returns[env_id]))
            ctx.episode_lengths.append(int(self._lengths[env_id]))
        ctx.env_episode += len(ended)
        self._policy.reset(ended)
        self._begin_episodes(ctx, ended)

    def _begin_episodes(self, ctx: OnlineRLContext, env_ids: list[int]) -> None:
        for env_id in env_ids:
            self._returns[env_id] = self._lengths[env_id] = 0
            self._episode_ids[env_id] = (current_task().router.node_id << _NODE_SHIFT) + ctx.started_episodes
            ctx.started_episodes += 1


def require_methods(policy: Any, *names: str) -> None:
    for name in names:
        if not callable(getattr(policy, name, None)):
            raise UsageError(
                f"{type(policy).__name__} has no {name}() method. A policy needs collect(obs, **kwargs), "
                "reset(env_ids) and learn(batch); gae_estimator also needs value(obs), and CkptSaver state_dict()."
            )
