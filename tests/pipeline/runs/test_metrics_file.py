"""A long metrics.jsonl takes little memory."""

import json
import tracemalloc
from pathlib import Path

from pipeline.runs.loggers.tensorboard import TensorBoardEvents, trim_events
from pipeline.runs.metrics_file import LoggedLines


def test_tensorboard_is_filled_and_trimmed_without_holding_the_lines():
    with open("metrics.jsonl", "w") as file:
        file.writelines(json.dumps({"env_step": step, "x" * 2000: 1.0}) + "\n" for step in range(150))
        file.write("[damaged]\n")
    events, lines = TensorBoardEvents(), LoggedLines(Path())
    tracemalloc.start()
    try:
        events.open(Path(), lines)
        events.close(Path())
        assert (len(lines), trim_events(Path(), 2000), trim_events(Path(), 149)) == (151, 151, 149)
        assert tracemalloc.get_traced_memory()[1] < Path("metrics.jsonl").stat().st_size / 4
    finally:
        tracemalloc.stop()
