"""Progress on stderr: a bar for each run in a terminal or a notebook, and plain lines anywhere else."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.kernel.invocation import Progress

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.1, 10.0
_SECONDS_BETWEEN_NOTEBOOK_FRAMES = 0.5
_NARROWEST_BAR = 8
_MARGIN = 3  # For the terminal's echo of Ctrl-C, which would otherwise wrap, and leave a stale row.


def progress_text(progress: Progress, width: int = sys.maxsize) -> str:
    """Put a run's progress in one line. A line that is too wide is first abbreviated, and then loses its last parts."""
    steps, total, speed = progress.env_step, progress.total, progress.rate
    left = _clock((total - steps) / speed) if speed and steps < total and not progress.is_over else None
    rate = None if speed is None else f"{speed:,.{0 if speed >= 10 else 1}f}"
    recent, score = (None if each is None else f"{each:.1f}" for each in (progress.recent_return, progress.evaluation))
    count, share = f"{steps:,}/{total:,}", f"{min(100, 100 * steps // max(total, 1))}%"
    long = [("{}", count), ("{} steps/s", rate), ("{} left", left), ("return {}", recent), ("eval {}", score)]
    short = [("{}", share), ("{}/s", rate), ("{}", left), ("ret {}", recent), ("eval {}", score)]
    for gap, parts in [("  ", long), *((" ", short[:end]) for end in range(len(short), 1, -1))]:
        if len(text := gap.join(form.format(value) for form, value in parts if value is not None)) <= width:
            return text
    return share


class Display:
    """Shows progress when `show` is called, about every `interval` seconds. A thread would slow the training."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self.is_live = self._console.is_interactive
        self.interval = _SECONDS_BETWEEN_FRAMES if self.is_live else _SECONDS_BETWEEN_LINES
        if self._console.is_jupyter:
            self.is_live, self.interval = True, _SECONDS_BETWEEN_NOTEBOOK_FRAMES
        self._live: Live | None = None
        self._cell_output: DisplayHandle | None = None

    def show(self, rows: Mapping[str, Progress | str]) -> None:
        """Draw one row for each label. A label may be empty."""
        if not self.is_live:
            for label, row in rows.items():
                self.say(f"{label}: " * bool(label) + (row if isinstance(row, str) else progress_text(row)))
            return
        if self._console.is_jupyter:
            self._show_in_cell(self._table(rows))
            return
        if self._live is None:
            # What is printed to the same terminal appears above the bars.
            self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
            self._live.start()
        self._live.update(self._table(rows), refresh=True)

    def say(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _show_in_cell(self, table: Table) -> None:
        """Redraw one output of a notebook's cell. Rich's `Live` would need ipywidgets for that."""
        from IPython.display import display

        if self._cell_output is None:
            self._cell_output = display(table, display_id=True)
        else:
            self._cell_output.update(table)

    def _table(self, rows: Mapping[str, Progress | str]) -> Table:
        indent = max(map(len, rows), default=0)
        width = self._console.width - indent - bool(indent) - _MARGIN
        texts = [row if isinstance(row, str) else progress_text(row, width) for row in rows.values()]
        bar_width = width - max(map(len, texts), default=0) - 1
        bar_width -= bar_width % _NARROWEST_BAR  # Or it would twitch with every digit.
        table = Table.grid(padding=(0, 1))
        for (label, row), text in zip(rows.items(), texts, strict=True):
            bar = "" if isinstance(row, str) else ProgressBar(row.total, row.env_step, bar_width)
            cell = Text(text, no_wrap=True, overflow="ellipsis")
            table.add_row(*[Text(label)] * bool(indent), *[bar] * (bar_width > 0), cell)
        return table


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
