"""Collects from a `BatchedEnv` that works on tensors, with every row staying on its device."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from middleware.collect.rollout import check_obs_kept, inferencer, recorded_outputs, rolloutor
from middleware.collect.tensor_steps import TensorSteps
from middleware.collect.transitions import TransitionList
from pipeline import Batch, OnlineRLContext
from pipeline.connectors.history import HistoryWrapper
from pipeline.data import trees
from pipeline.data.array_ops import cast
from pipeline.data.placement import placed, placeholders
from pipeline.data.trees import Columns, Tree
from pipeline.envs.managers.batched import BatchedEnvManager
from pipeline.envs.timestep import TensorReady
from pipeline.kernel.chain import Step
from pipeline.kernel.errors import log
from pipeline.policies import Policy
from pipeline.policies.acting import seen_by
from pipeline.policies.adapter import StandIn, adapt, resolve_policy


def why_not_on_device(policy: object, device: torch.device) -> str | None:
    """Say what about this policy needs each step on the host, if anything does."""
    acting = adapt(policy)
    own = torch.device(acting.device)
    if own.type != device.type and not isinstance(resolve_policy(policy), StandIn):
        log.warning(
            "The envs are on %s and the policy on %s, so each step is copied. Set device=%s.", device, own, device
        )
        return f"the policy is on {own}, and the envs are on {device}"
    if acting.transition_hook() is not None:
        return "the policy has a process_transition"
    return "the observations have an action mask" if acting.masks is not None and acting.masks.is_in_obs else None


class TensorRollout:
    """Does on tensors what an `inferencer` and a `rolloutor` do on arrays. The host reads once, in `deliver`.

    Attributes:
        reads_ends: Whether the policy has a `reset` of its own, for which the host must read each step's end flags.
    """

    def __init__(
        self,
        record: rolloutor,
        transitions: TransitionList,
        policy: object,
        manager: BatchedEnvManager,
        device: torch.device,
    ) -> None:
        self._recorder, self._transitions, self._policy = record, transitions, adapt(policy)
        self._env_num, self.device, self._steps = manager.env_num, device, TensorSteps(manager, device)
        own = resolve_policy(policy)
        self.reads_ends = not isinstance(own, StandIn) and getattr(own.reset, "__func__", 0) is not Policy.reset  # type: ignore[attr-defined]
        self._history = seen.history if isinstance(seen := seen_by(self._policy, manager), HistoryWrapper) else None
        self._rows: list[Columns] = []
        self._episode_ids: Tensor | None = None  # While there are steps whose totals have not been read.

    def in_place_of(self, steps: Sequence[Step]) -> list[Step]:
        """Return a collector's steps, with the forms for tensors of its inferencer and rolloutor."""
        return [self._form_of(getattr(step, "__self__", step)) or step for step in steps]

    def deliver(self, ctx: OnlineRLContext) -> None:
        """Write the context's fields from the steps since the last call."""
        self._settle(ctx)
        rows, self._rows = self._rows, []
        names = self._transitions.column_examples() if rows else {}
        ctx.trajectories = Batch(
            {name: self._by_env([row.get(name) for row in rows], like) for name, like in names.items()}
        )
        ctx.trajectory_end_idx = [len(rows) * (env + 1) - 1 for env in range(self._env_num)]

    def _form_of(self, step: object) -> Step | None:
        return (
            partial(self._infer, step) if type(step) is inferencer else self._record if step is self._recorder else None
        )

    def _infer(self, infer: inferencer, ctx: OnlineRLContext) -> None:
        infer.begin(ctx)
        if self._steps.was_interrupted:
            self._settle(ctx)
        self._seen = ready = self._steps.ready()
        if self._history is not None:
            obs = self._history.run_on_device(ready.first_on_device, ready.obs_on_device)
            self._seen = TensorReady(ready.env_id, obs, ready.first_on_device)
        infer.infer_on_device(ctx, self._seen)

    def _record(self, ctx: OnlineRLContext) -> None:
        check_obs_kept(ctx, None if self._steps.was_interrupted else self._seen.obs_on_device)
        ids = self._numbered(ctx, first := self._seen.first_on_device)
        outputs = trees.map_leaves(torch.clone, recorded_outputs(ctx, partial(placed, device=self.device)))
        row = {"obs": ctx.obs, **self._steps.step(ctx.action), "env_data_id": ids, **outputs}
        if self._history is not None:
            row["next_obs"] = self._history.run_on_device(first, row["next_obs"], (row["action"], row["reward"]))
        row["collect_train_iter"] = torch.full_like(ids, ctx.train_iter)
        for name, column in row.items():
            self._transitions.admit(name, placeholders(column), self._env_num)
        self._rows.append(row)
        ctx.env_step += self._env_num
        if self.reads_ends and len(ended := np.flatnonzero(placed(row["done"], None))):
            self._policy.reset(ended.tolist())

    def _numbered(self, ctx: OnlineRLContext, first: Tensor) -> Tensor:
        """Return the id of each env's episode. New episodes get theirs in the order of the envs."""
        if self._episode_ids is None:
            ctx.clock.start()
            self._ids_on_host, self._next_id = self._recorder.number_episodes(ctx)
            ids: Tensor = placed(self._ids_on_host.copy(), self.device)
            self._started = ids.new_zeros(())
        else:
            counts = first.cumsum(0) + self._started
            ids, self._started = torch.where(first, counts + (self._next_id - 1), self._episode_ids), counts[-1]
        self._episode_ids = ids
        return ids

    def _settle(self, ctx: OnlineRLContext) -> None:
        ids, self._episode_ids = self._episode_ids, None
        if ids is None or not self._steps.has_unread:
            return
        rows, self._rows = self._rows, []  # They are dropped if a step was invalid, in case that error is handled.
        totals = self._steps.read_totals({"ids": ids, "started": self._started})
        self._rows = rows
        if rows and self._steps.was_interrupted:
            last = self._rows[-1]
            last["truncated"], last["done"] = last["truncated"] | ~last["done"], torch.ones_like(last["done"])
        self._ids_on_host[:] = totals.further["ids"]
        self._recorder.note_episodes(ctx, started=int(totals.further["started"]), ended=totals.just_ended)
        ctx.episode_returns += totals.returns
        ctx.episode_lengths += totals.lengths
        ctx.env_episode += len(totals.returns)

    def _by_env(self, steps: list[Tree], like: Tree) -> Tree:
        """Join a column's steps into env 0's rows in time order, then env 1's, and so on. None stands for zeros."""
        if type(like) is dict:
            return {name: self._by_env([each and each[name] for each in steps], child) for name, child in like.items()}
        if any(each is None for each in steps):
            zeros = placed(like, self.device).new_zeros((self._env_num, *like.shape[1:]))
            steps = [zeros if each is None else each for each in steps]
        return cast(torch.stack(steps, dim=1).flatten(0, 1), like.dtype)
