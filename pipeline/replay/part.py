"""The base class of a buffer's parts: its storage, writer, sampler, unit and `Episodes`."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from pipeline.kernel.errors import UsageError


@dataclasses.dataclass(eq=False)
class BufferPart:
    """A part's dataclass fields are its settings. A buffer works with a copy, so one instance can be given to many."""

    kind: ClassVar[str]  # Its `type` in a config.

    def unused_copy(self) -> Self:
        return dataclasses.replace(self)

    def describe(self) -> dict[str, Any]:
        """Return the part's type and settings, as a config would give them."""
        return {"type": self.kind, **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)}}

    def _require_whole(self, minimum: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
                raise UsageError(f"{type(self).__name__}: {name} is a whole number from {minimum}, but got {value!r}.")
            setattr(self, name, int(value))

    def _require_choice(self, name: str, choices: Iterable[str]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise UsageError(f"{type(self).__name__}: {name} is one of {', '.join(choices)}, but got {value!r}.")
