"""Shows a policy's connectors what was collected, before anything learns from it."""

from typing import Any

from middleware.transform.reshape import collected
from pipeline import Batch
from pipeline.connectors import Connectors
from pipeline.policies.common.td_targets import as_single_steps


def connectors_of(policy: Any) -> Connectors | None:
    connectors = getattr(policy, "connectors", None)
    return connectors if isinstance(connectors, Connectors) else None


def update_statistics(ctx: Any, connectors: Connectors) -> None:
    """Once for each collection, whichever learner comes first."""
    updated = vars(ctx).setdefault("_updated_connectors", [])
    sample = as_single_steps(ctx.train_data)
    if isinstance(sample, Batch) and ctx.env_step < len(sample) and "terminated" in sample:
        connectors.update(sample)  # These rows were loaded, and few or none have been collected.
    if (connectors, ctx.env_step) not in updated and hasattr(ctx, "trajectories"):
        batch, end_idx = collected(ctx)
        if batch is not None and len(batch):
            updated.append((connectors, ctx.env_step))
            connectors.update(batch, end_idx)
