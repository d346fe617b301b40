"""The TensorBoard events of a run: a file with two opening records, and then one for each line of metrics.jsonl."""

import math
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.runs.metrics_file import LoggedLines
from pipeline.system.imports import import_extra
from pipeline.system.portability import replace_path

_OPENING_RECORDS, _FRAMING_BYTES = 2, 16


class TensorBoardEvents:
    """Logs a run's metrics as TensorBoard events. It checks for the extra at once, and writes nothing before `open`."""

    def __init__(self) -> None:
        self._events, self._records = (
            import_extra(f"tensorboard.{name}", "viz", "log.tensorboard")
            for name in ("compat.proto.event_pb2", "summary.writer.record_writer")
        )

    def open(self, run_dir: Path, lines: LoggedLines) -> None:
        present = trim_events(run_dir, len(lines))
        (run_dir / "tensorboard").mkdir(exist_ok=True)
        self._file = next(iter(_files(run_dir)), _new_name(run_dir)).open("ab")
        self._writer = self._records.RecordWriter(self._file)
        if not self._file.tell():
            self._write(self._events.Event(file_version="brain.Event:2"))
            # On meeting this in a second file, a TensorBoard that is running forgets the first.
            self._write(self._events.Event(session_log={"status": "START"}))
        for line in lines.between(present):
            self.log(line)

    def log(self, line: Mapping[str, Any]) -> None:
        event = self._events.Event(step=line["env_step"])
        for name, value in line.items():
            if name != "env_step":
                event.summary.value.add(tag=name, simple_value=math.nan if value is None else value)
        self._write(event)

    def close(self, run_dir: Path | None) -> None:
        self._file.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
        self._file.flush()


def trim_events(run_dir: Path, lines: int) -> int:
    """Keep the whole records of this many lines at most, and return their number. It needs no extra."""
    if not (files := _files(run_dir)):
        return 0
    length, end, records = files[-1].stat().st_size, 0, 0
    with files[-1].open("rb") as events:
        while records < _OPENING_RECORDS + lines:
            events.seek(end)
            size = int.from_bytes(events.read(8), "little")
            if not size or end + size + _FRAMING_BYTES > length:
                break
            end, records = end + size + _FRAMING_BYTES, records + 1
    if end == length and records >= _OPENING_RECORDS:
        files.pop()
    elif records >= _OPENING_RECORDS:
        # Under a new name, because a TensorBoard that is running would go on reading beyond the cut.
        os.truncate(partial := shutil.copyfile(files[-1], files[-1].with_name(".partial")), end)
        replace_path(partial, _new_name(run_dir))
    for file in files:
        file.unlink()
    return max(0, records - _OPENING_RECORDS)


def _files(run_dir: Path) -> list[Path]:
    """List the event files that rlpipe has written, oldest first."""
    return sorted(run_dir.glob("tensorboard/events.out.tfevents.*.rlpipe"))


def _new_name(run_dir: Path) -> Path:
    number = max((int(file.name.split(".")[-2]) for file in _files(run_dir)), default=0) + 1
    return run_dir / "tensorboard" / f"events.out.tfevents.{number:06d}.rlpipe"
