"""The task loop, and the parts that middleware work on.

Only the kernel is imported here, so that the command line and env workers start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.kernel.context import Context, OfflineRLContext, OnlineRLContext
from pipeline.kernel.errors import ConfigError, TrainingError, UsageError, WiringError
from pipeline.kernel.router import Role
from pipeline.kernel.task import Task, current_task, task
from pipeline.kernel.wiring import declare

if TYPE_CHECKING:
    from pipeline.config import load_config
    from pipeline.data.batch import Batch
    from pipeline.runs.resume.request import resume
    from pipeline.trained.loading import load_policy, load_policy_state

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ConfigError",
    "Context",
    "OfflineRLContext",
    "OnlineRLContext",
    "Role",
    "Task",
    "TrainingError",
    "UsageError",
    "WiringError",
    "current_task",
    "declare",
    "load_config",
    "load_policy",
    "load_policy_state",
    "resume",
    "task",
]

_LAZY = {
    "Batch": "pipeline.data.batch",
    "load_config": "pipeline.config",
    "load_policy": "pipeline.trained.loading",
    "load_policy_state": "pipeline.trained.loading",
    "resume": "pipeline.runs.resume.request",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
