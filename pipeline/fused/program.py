"""What has been found out about a step for some arguments and some Python state: a program, or why there is none."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pipeline.fused.arguments import Leaf
from pipeline.fused.capture.guards import Guards
from pipeline.fused.capture.recording import Recording
from pipeline.fused.capture.symbols import Evaluate
from pipeline.fused.entry import entry_of
from pipeline.fused.executable import Executable


class Refusal(NamedTuple):
    """While the guards and the conditions hold, the step runs eagerly."""

    guards: Guards
    conditions: Sequence[tuple[Evaluate, object]]
    reason: str
    pinned_at: str | None = None

    def holds(self, leaves: Sequence[Leaf]) -> bool:
        return not self.guards.are_broken() and all(evaluate(leaves) == value for evaluate, value in self.conditions)


class Program:
    """Its `entry` checks the guards and the conditions itself."""

    reason = None

    def __init__(self, args: Sequence[object], guards: Guards, recording: Recording, *, bfloat16: bool) -> None:
        self.guards, self.pinned_at = guards, recording.pinned_at
        with torch.inference_mode(False):  # Its buffers must be writable outside that mode too.
            self.executable = Executable(recording.statements, recording.returned, bfloat16=bfloat16)
            self.entry = entry_of(args, recording, guards.are_broken, self.executable.run)
