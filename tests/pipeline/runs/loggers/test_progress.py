"""The progress display, in a terminal and elsewhere."""

import re

import pytest

from pipeline.kernel.invocation import Progress
from pipeline.runs.loggers.progress import Display, progress_text
from tests.support.helpers import trained


def test_a_status_gives_the_time_left_and_fits_its_width():
    status = Progress(2_000, 10_000, 100.0, 21.5, 30.0)
    assert progress_text(status) == "2,000/10,000  100 steps/s  1:20 left  return 21.5  eval 30.0"
    assert [progress_text(status, width) for width in (40, 20, 5)] == [
        "20% 100/s 1:20 ret 21.5 eval 30.0",
        "20% 100/s 1:20",
        "20%",
    ]
    assert progress_text(Progress(0, 7_400, 2.0)) == "0/7,400  2.0 steps/s  1:01:40 left"
    assert progress_text(status._replace(is_over=True)) == "2,000/10,000  100 steps/s  return 21.5  eval 30.0"


@pytest.mark.parametrize("columns", [30, 50, 80, 120])
def test_each_bar_takes_one_row_of_a_terminal(columns, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(columns)}.items():
        monkeypatch.setenv(name, value)
    display = Display()
    display.show({"seed 0": Progress(2_000, 10_000, 100.0, 21.5, 30.0), "seed 10": "starting"})
    rows = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", capsys.readouterr().err).splitlines()
    display.close()
    assert (len(rows), "1:20" in rows[0], max(map(len, rows)) < columns) == (2, True, True)


def test_plain_lines_have_the_time_left_and_no_escape_codes(monkeypatch, capsys):
    monkeypatch.setattr("pipeline.runs.loggers.progress._SECONDS_BETWEEN_LINES", 0)
    trained("ppo", {"log.progress": True, "eval.every": 500, "eval.episodes": 1})
    first = capsys.readouterr().err.splitlines()[0]
    assert re.fullmatch(r"256/512  [\d,.]+ steps/s  \d+:\d\d left  return [\d.]+  eval [\d.]+", first)
