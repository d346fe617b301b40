"""`rlpipe plot`: draws learning curves."""

import math
import os
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.config.validation import nearest
from pipeline.kernel.errors import UsageError, log
from pipeline.plots.curves import Curve, curve_of
from pipeline.plots.grouping import grouped
from pipeline.plots.logged_runs import LoggedRun, read_runs
from pipeline.runs.output_files import replacing, writing
from pipeline.system.imports import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.typing import ColorType

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
Panels = dict[str, dict[str, Curve]]


def plot_runs(folders: Iterable[str | os.PathLike[str]], file: str, metric: str | None = None) -> Panels:
    """Plot a metric of the runs in these folders, and return the curves by env and label."""
    if Path(file).suffix.lower() not in FORMATS:
        raise UsageError(f"{file}: the ending picks the format. Use one of {', '.join(FORMATS)}.")
    matplotlib = import_extra("matplotlib", "viz", "Plotting")
    logged = read_runs(folders, ("episode_return", "eval_value") if metric is None else (metric,))
    metric = _chosen(metric, logged)
    for run in logged:
        if metric not in run.names:
            log.warning("%s has logged no %s, so it is left out.", run.path, metric)
    panels = {
        env: {
            f"{label} ({len(runs)} run{'s' * (len(runs) > 1)})": curve_of([run.series(metric) for run in runs])
            for label, runs in groups.items()
        }
        for env, groups in grouped([each for each in logged if metric in each.names]).items()
    }
    with replacing(file) as partial, matplotlib.rc_context(_STYLE), writing(file):
        _figure(panels, metric).savefig(partial, dpi=150, bbox_inches="tight")
    return panels


def _chosen(metric: str | None, logged: Sequence[LoggedRun]) -> str:
    names = sorted({name for run in logged for name in run.names} - {"env_step"})
    if not names:
        raise UsageError("These runs have logged nothing yet. online_logger writes a line every log.every env steps.")
    if metric is None:  # Offline runs play no episodes but those of evaluation.
        metric = "eval_value" if "eval_value" in names and "episode_return" not in names else "episode_return"
    if metric not in names:
        hint = "That takes eval.every above 0." if metric == "eval_value" else f"Try {nearest(metric, names)!r}."
        raise UsageError(f"No run has logged {metric!r}. {hint} The choices for --metric are: {', '.join(names)}.")
    return metric


def _figure(panels: Panels, metric: str) -> "Figure":
    # Without pyplot, no backend is chosen and no window can open.
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    wrapped = {label: textwrap.fill(label, 70) for curves in panels.values() for label in curves}
    legend_lines = max(sum(wrapped[label].count("\n") + 1 for label in curves) for curves in panels.values())
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6 * columns, (4 + 0.22 * legend_lines) * rows), layout="constrained")
    names = list(dict.fromkeys(label.rpartition(" (")[0] for label in wrapped))  # One colour in all panels.
    palette = colormaps["tab10"] if len(names) <= 10 else colormaps["turbo"].resampled(len(names))
    for number, (env, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=env, xlabel="env steps", ylabel=metric)
        lines = [_draw(axes, each, palette(names.index(label.rpartition(" (")[0]))) for label, each in curves.items()]
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        # Below the panel, where it can hide no curve.
        labels = [wrapped[label] for label in curves]
        axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False, fontsize="small")
    return figure


def _draw(axes: "Axes", curve: Curve, color: "ColorType") -> "Line2D":
    """Draw a curve and its band. The line is dotted where some of the runs are missing."""
    is_whole, is_short = curve.runs == curve.runs.max(), len(curve.steps) < 10
    axes.fill_between(
        curve.steps, curve.low, curve.high, (curve.runs > 1).tolist(), color=color, alpha=0.2, linewidth=0
    )
    if is_short:
        axes.vlines(curve.steps, curve.low, curve.high, color=color, alpha=0.4)
    if not is_whole.all():
        axes.plot(curve.steps, curve.mean, ":", color=color)
    marker = "o" if is_short or is_whole.sum() == 1 else ""
    return axes.plot(curve.steps, np.where(is_whole, curve.mean, np.nan), color=color, marker=marker, markersize=4)[0]
