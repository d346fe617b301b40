"""Shows a policy's connectors what was collected, before anything learns from it."""

from typing import Any

from middleware.reshape import collected
from pipeline import Batch
from pipeline.connectors import Connectors
from pipeline.policies.targets import as_single_steps


def connectors_of(policy: Any) -> Connectors | None:
    connectors = getattr(policy, "connectors", None)
    return connectors if isinstance(connectors, Connectors) else None


def update_statistics(ctx: Any, connectors: Connectors) -> None:
    """Once an iteration, whichever learner comes first. A run that collects nothing shows its samples instead."""
    updated = vars(ctx).setdefault("_updated_connectors", [])
    if connectors in updated:
        return
    batch, end_idx = collected(ctx) if hasattr(ctx, "trajectories") else (None, [])
    if batch is None and ctx.env_step == 0 and isinstance(ctx.train_data, Batch):
        batch = as_single_steps(ctx.train_data)
    if batch is not None and len(batch):
        updated.append(connectors)
        connectors.update(batch, end_idx)
