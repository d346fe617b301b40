"""How node 0 ended, for a launcher in another process."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from pipeline.kernel.errors import TrainingError, UsageError


@dataclass
class Outcome:
    value: Any = None
    error: Exception | None = None
    exit_code: Any = None

    @classmethod
    def of(cls, work: Callable[[], Any]) -> Self:
        try:
            return cls(work())
        except SystemExit as stop:
            return cls(exit_code=stop.code)
        except (UsageError, TrainingError) as error:
            kind = UsageError if isinstance(error, UsageError) else TrainingError
            return cls(error=kind(f"The learner (node 0) reports: {error}"))
        except Exception:
            return cls(error=TrainingError(f"The learner (node 0) failed:\n{traceback.format_exc().rstrip()}"))

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        if self.exit_code:
            raise SystemExit(self.exit_code)
        return self.value
