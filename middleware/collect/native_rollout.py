"""Collects a whole rollout in one native call, where the env and the policy are both compiled."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from middleware.collect.rollout import inferencer, rolloutor
from pipeline import Batch, OnlineRLContext
from pipeline.data import trees
from pipeline.data.trees import Columns, Tree
from pipeline.envs.batched.compiled.batch import CompiledBatch
from pipeline.envs.managers.batched import BatchedEnvManager
from pipeline.fused.scan import Scan
from pipeline.policies.protocol import ActsNatively, BegunRollout
from pipeline.system.jit import kernel
from pipeline.system.profiling import counts_as

if TYPE_CHECKING:
    from pipeline.fused.scan import NativeStep

_LEAST_WITHOUT_GIL = 1024  # Env steps. Getting the GIL back from another thread can take milliseconds.


class NativeRollout:
    """Does what an `inferencer` and a `rolloutor` would do in turn, with the same bits.

    Attributes:
        reason: Why the last call has left the collecting to those two, or None.
    """

    def __init__(self, infer: inferencer, record: rolloutor, policy: ActsNatively, manager: BatchedEnvManager) -> None:
        self._infer, self._record, self._policy, self._manager = infer, record, policy, manager
        self._plan: _Plan | None = None
        self.reason: str | None = None

    def collect(self, ctx: OnlineRLContext, steps: int) -> bool:
        """Take this many steps of each env, write the context's fields, and return whether that was possible."""
        manager, plan = self._manager, self._plan
        self._infer.begin(ctx)
        ready, env = manager.ready, manager.env
        assert isinstance(env, CompiledBatch)
        begun = self._policy.begin_rollout(ready.obs, steps, ctx.collect_kwargs)
        if isinstance(begun, str):
            self.reason = begun
            return False
        if plan is None or plan.step is not begun.step or plan.env is not env or plan.steps != steps:
            plan = self._plan = _Plan(begun, env, steps)
        self.reason = None
        columns = plan.run(ready.obs, begun)
        ids, next_id = self._record.number_episodes(ctx)
        flags = columns["terminated"], columns["truncated"], columns["done"]
        totals = plan.rewards, columns["reward"], manager.returns, manager.lengths, plan.returns, plan.lengths
        count = _tally(*flags, *totals, ids, next_id, columns["env_data_id"])
        columns["collect_train_iter"].fill(ctx.train_iter)
        first = columns["done"][-1].copy()
        manager.go_on_from(trees.map_leaves(np.ndarray.copy, env.outcome.obs), first)
        if count:
            ended = first.nonzero()[0].tolist()
            ctx.episode_returns += plan.returns[:count].tolist()
            ctx.episode_lengths += plan.lengths[:count].tolist()
            ctx.env_episode += count
            self._record.note_episodes(ctx, started=count - len(ended), ended=ended)
        ctx.env_step += steps * env.num_envs
        ctx.trajectories, ctx.trajectory_end_idx = Batch(plan.by_env()), [*plan.end_idx]
        ctx.inference_output = plan.last_outputs
        ctx.obs, ctx.action = plan.last_obs, plan.last_outputs["action"]
        return True


class _Plan:
    """The scan for one compiled step and one number of steps, and the columns [steps, envs, ...] that it fills."""

    def __init__(self, begun: BegunRollout, env: CompiledBatch, steps: int) -> None:
        self.step: NativeStep = begun.step
        self.env, self.steps, count, outcome = env, steps, env.num_envs, env.outcome
        self._scan, self.columns = Scan(), dict[str, Tree]()
        outputs: Columns = self.step.outputs  # type: ignore[assignment]
        for name, each in {"obs": outcome.obs, **outputs}.items():
            self.columns[name] = self._recorded(each)
        self._scan.copy(env.action, outputs["action"])
        self._env_action = len(self._scan)
        self._scan.call(env.address, env.table.ctypes.data)
        self.rewards = self._recorded(outcome.reward)
        for name, each in dict(
            next_obs=outcome.final_obs, terminated=outcome.terminated, truncated=outcome.truncated
        ).items():
            self.columns[name] = self._recorded(each)
        in_last_round = len(self._scan)
        self._drawn = [np.zeros((steps + 1, *each.shape[1:]), each.dtype) for each in begun.drawn]
        sources = [*(leaf for _, leaf in trees.leaves(outcome.obs)), *(each[1:] for each in self._drawn)]
        for place, source in zip(self.step.inputs, sources, strict=False):
            if place is not None:
                self._scan.copy(place, source)
        self._scan.call(self.step.function, self.step.argument)
        self._scan.finish((steps - 1) * len(self._scan) + in_last_round, holds_gil=steps * count < _LEAST_WITHOUT_GIL)

        kinds = dict(reward=np.float32, done=bool, env_data_id=np.int64, collect_train_iter=np.int64)
        self.columns |= {name: np.zeros((steps, count), kind) for name, kind in kinds.items()}
        self.returns, self.lengths = np.zeros(steps * count), np.zeros(steps * count, np.int64)
        self.end_idx = list(range(steps - 1, steps * count, steps))
        self.last_obs = trees.map_leaves(lambda leaf: leaf[-1], self.columns["obs"])
        self.last_outputs = trees.map_leaves(lambda leaf: leaf[-1], {name: self.columns[name] for name in outputs})
        self._of_lone_env = trees.map_leaves(lambda leaf: leaf[:, 0], self.columns) if count == 1 else None

    @counts_as("env")
    def run(self, obs: Tree, begun: BegunRollout) -> Columns:
        trees.assign(self.env.outcome.obs, ..., obs)
        for own, given in zip(self._drawn, begun.drawn):  # noqa: B905
            own[:-1] = given
        if (failure := self._scan.run()) is not None:
            if failure[1] == self._env_action:
                self.env.raise_failure()
            begun.raise_failure(self.env.outcome.obs, failure[0] + 1)
        return self.columns

    def by_env(self) -> Mapping[str, Any]:
        """Return a copy of the columns: env 0's rows in time order, then env 1's, and so on."""
        if self._of_lone_env is not None:
            return trees.map_leaves(np.ndarray.copy, self._of_lone_env)  # type: ignore[no-any-return]
        return trees.map_leaves(trees.by_second_axis, self.columns)  # type: ignore[no-any-return]

    def _recorded(self, source: Tree) -> Tree:
        column = trees.zeros_like_rows(source, self.steps, self.env.num_envs)
        for (_, target), (_, each) in zip(trees.leaves(column), trees.leaves(source), strict=True):
            self._scan.copy(target, each)
        return column


@kernel(
    "i8(b1[:,::1], b1[:,::1], b1[:,::1], f8[:,::1], f4[:,::1], "
    "f8[::1], i8[::1], f8[::1], i8[::1], i8[::1], i8, i8[:,::1])"
)
def _tally(
    terminated: np.ndarray,
    truncated: np.ndarray,
    done: np.ndarray,
    exact_rewards: np.ndarray,
    rewards: np.ndarray,
    returns: np.ndarray,
    lengths: np.ndarray,
    finished_returns: np.ndarray,
    finished_lengths: np.ndarray,
    episode_ids: np.ndarray,
    next_id: int,
    id_column: np.ndarray,
) -> int:
    """Total and number the episodes of a rollout, and return how many have ended."""
    count = 0
    for step in range(len(done)):
        for env in range(len(returns)):
            id_column[step, env], rewards[step, env] = episode_ids[env], exact_rewards[step, env]
            returns[env] += exact_rewards[step, env]
            lengths[env] += 1
            done[step, env] = terminated[step, env] or truncated[step, env]
            if done[step, env]:
                finished_returns[count], finished_lengths[count] = returns[env], lengths[env]
                returns[env] = lengths[env] = 0
                if step < len(done) - 1:
                    episode_ids[env] = next_id + count
                count += 1
    return count
