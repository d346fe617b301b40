"""Progress on stderr: a bar in a terminal, and plain lines anywhere else."""

import math
import time
from collections import deque
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from middleware.observer import Observer
from pipeline import OnlineRLContext, Role, declare

_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.1, 10.0


@declare(role=Role.LEARNER, reads=["env_step"])
class progress_bar(Observer):
    """Shows env steps out of `total`, their rate, the mean of the last 20 returns, and the last evaluation."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._console = Console(stderr=True, highlight=False)
        self._bar: Progress | None = None
        self._returns: deque[float] = deque(maxlen=20)
        self._began = self._shown = time.monotonic()
        self._first: tuple[int, float] | None = None
        self._interval = _SECONDS_BETWEEN_FRAMES if self._console.is_terminal else _SECONDS_BETWEEN_LINES

    def on_start(self, ctx: OnlineRLContext) -> None:
        self._began = self._shown = time.monotonic()

    def on_iteration_end(self, ctx: OnlineRLContext) -> None:
        if self._first is None:  # A resumed run's rate leaves out the steps of its earlier processes.
            self._first = (0, self._began) if ctx.total_step == 0 else (ctx.env_step, time.monotonic())
        self._returns.extend(getattr(ctx, "episode_returns", ()))
        if time.monotonic() - self._shown >= self._interval:
            self._show(ctx)

    def on_finish(self, ctx: OnlineRLContext) -> None:
        self._show(ctx)
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _show(self, ctx: OnlineRLContext) -> None:
        self._shown = time.monotonic()
        steps, began = self._first or (ctx.env_step, self._began)
        status = (
            f"{ctx.env_step:,}/{self._total:,}  {(ctx.env_step - steps) / max(self._shown - began, 1e-9):,.0f} steps/s"
        )
        if self._returns:
            status += f"  return {fmean(self._returns):.1f}"
        if ctx.last_eval_value != -math.inf:
            status += f"  eval {ctx.last_eval_value:.1f}"
        if not self._console.is_terminal:
            self._console.print(status, soft_wrap=True)
            return
        if self._bar is None:
            # Drawn from this thread: a refresh thread would take turns with the training loop.
            columns = BarColumn(bar_width=None), TextColumn("{task.description}"), TimeRemainingColumn(compact=True)
            self._bar = Progress(
                *columns, console=self._console, auto_refresh=False, redirect_stdout=False, expand=True
            )
            self._bar.add_task(status, total=self._total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=ctx.env_step, description=status, refresh=True)
