"""The figures of a study: learning curves, IQMs and probabilities of improvement. Sizes are in inches."""

import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter
from matplotlib.typing import LineStyleType

from marl.formatting import pluralize
from marl.reports.figures import create_figure, draw_intervals, estimate_text_width, shorten_names
from marl.reports.study.aggregate import AggregateResults
from marl.reports.study.curves import compute_mean_curve, extract_curves, list_logged_curves
from marl.reports.study.final_scores import TaskResults
from marl.reports.study.metrics import EvaluationMetric
from marl.reports.study.run_index import RunRecord, group_by_method
from marl.sanitize import escape_control_characters

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#333333")
LINE_STYLES: tuple[LineStyleType, ...] = ("-", "--", "-.")
MAX_METHODS_FOR_ALL_PAIRS = 7
"""With more methods, the figure of improvement compares only the best method with each of the others."""
UNIT_AXIS_LIMITS = (-0.03, 1.03)


class _MethodStyle(NamedTuple):
    color: str
    line_style: LineStyleType


def _get_style(results: AggregateResults, method: str) -> _MethodStyle:
    """Return the style of `method` in all figures. The line style changes each time the colours repeat."""
    cycle_index, color_index = divmod(results.methods.index(method), len(COLORS))
    return _MethodStyle(COLORS[color_index], LINE_STYLES[cycle_index % len(LINE_STYLES)])


def plot_learning(results: AggregateResults, task: TaskResults, path: Path, pdf: bool) -> None:
    """Plot the learning curves of `task`. No file is written if its logs have none.

    Each role has its own column of axes, because opposed returns have no common scale. A single role uses one row.
    """
    panels = [(metric, logged_curves) for metric in task.metrics if (logged_curves := list_logged_curves(metric))]
    if not panels:
        return
    curve_count = max(len(logged_curves) for _, logged_curves in panels)
    has_multiple_roles = len(panels) > 1
    if has_multiple_roles:
        grid_shape = (curve_count, len(panels))
        width = 4.6 * len(panels)
        grid_height = 2.6 * curve_count
    else:
        grid_shape = (1, curve_count)
        width = max(4.6 * curve_count, 6.5)
        grid_height = 3.2
    runs_by_method = group_by_method(task.runs)
    legend_labels = [
        f"{name} ({pluralize(sum(run.finished for run in runs), 'seed')})"
        for name, runs in zip(shorten_names(list(runs_by_method)), runs_by_method.values(), strict=True)
    ]
    legend_columns = max(1, min(len(legend_labels), int(width / (estimate_text_width(legend_labels) + 0.6))))
    legend_height = 0.22 * math.ceil(len(legend_labels) / legend_columns)
    caption = _describe_curves(task, [metric for metric, _ in panels])

    height = grid_height + legend_height
    with create_figure(path, width=width, height=height, title=task.name, caption=caption, pdf=pdf) as figure:
        layout = figure.add_gridspec(2, height_ratios=[legend_height, grid_height])
        grid = layout[1].subgridspec(*grid_shape).subplots(sharex=True, squeeze=False)
        for (metric, logged_curves), role_axes in zip(panels, grid.T if has_multiple_roles else grid, strict=True):
            for axes, (title, columns) in zip(role_axes, logged_curves.items(), strict=False):
                _draw_curves(axes, results, runs=metric.runs, columns=columns)
                axes.set_ylabel(title)
            for axes in role_axes[len(logged_curves) :]:
                axes.set_axis_off()
            role_axes[0].set_title("" if metric.is_shared else f"as {escape_control_characters(metric.group)}")
        for axes in grid[-1]:
            axes.set_xlabel("frames")

        legend_axes = figure.add_subplot(layout[0])
        legend_axes.set_axis_off()
        styles = [_get_style(results, method) for method in runs_by_method]
        handles = [Line2D([], [], color=style.color, linestyle=style.line_style, linewidth=2) for style in styles]
        # matplotlib omits a label that starts with an underscore, which the leading space prevents.
        padded_labels = [f" {label}" for label in legend_labels]
        legend_axes.legend(handles, padded_labels, loc="center", ncols=legend_columns, frameon=False)


def _describe_curves(task: TaskResults, metrics: Sequence[EvaluationMetric]) -> str:
    caption = "Lines are means over seeds, and bands their 95% intervals, which may extend beyond the axes."
    if any(metric.baselines for metric in metrics):
        caption += " The return in training is against the run's own opponent, so it does not compare methods."
    elif any("num_envs" in run.settings for run in task.runs):
        caption += " The episodes are those of training, with exploration."
    if any(run.log_rows and not run.finished for run in task.runs):
        caption += " Dotted lines are excluded runs, and a cross marks where each ends."
    return caption


def _draw_curves(axes: Axes, results: AggregateResults, runs: Sequence[RunRecord], columns: Sequence[str]) -> None:
    curves = extract_curves(runs, columns)
    for method, method_runs in group_by_method(runs).items():
        color, line_style = _get_style(results, method)
        mean_curve = compute_mean_curve(method_runs, columns)
        if mean_curve is not None:
            frames = mean_curve.frames
            mean, low, high = mean_curve.interval
            marker = "o" if len(frames) < 8 else ""
            axes.plot(frames, mean, color=color, linestyle=line_style, linewidth=1.8, marker=marker, markersize=3.5)
            if mean_curve.run_count > 1:
                axes.fill_between(frames, low, high, color=color, alpha=0.13, linewidth=0)
        for run in method_runs:
            if not run.finished and run in curves:
                axes.plot(*curves[run], color=color, linestyle=":", linewidth=1.1, marker="x", markevery=[-1])

    # The interval of two or three seeds can be much wider than the range of the data, and would flatten the curves.
    values = np.concatenate([curve.values for curve in curves.values()])
    padding = 0.2 * np.ptp(values)
    if padding:
        bottom, top = axes.get_ylim()
        if columns[0].endswith("_rate"):
            bottom = max(bottom, UNIT_AXIS_LIMITS[0])
            top = min(top, UNIT_AXIS_LIMITS[1])
        axes.set_ylim(max(bottom, values.min() - padding), min(top, values.max() + padding))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def plot_iqm(results: AggregateResults, path: Path, pdf: bool) -> None:
    """Plot each method's interquartile mean with its interval, and the normalised scores of its runs."""
    names = shorten_names(list(results.iqm))
    colors = [_get_style(results, method).color for method in results.iqm]
    with create_figure(
        path,
        width=4.2 + estimate_text_width(names),
        height=0.8 + 0.36 * len(names),
        title="Interquartile mean",
        caption="Bars are 95% stratified bootstrap intervals, and ticks single runs.",
        pdf=pdf,
    ) as figure:
        axes = figure.subplots()
        draw_intervals(axes, names=names, intervals=list(results.iqm.values()), colors=colors)
        for row, (method, color) in enumerate(zip(results.iqm, colors, strict=True)):
            run_scores = np.concatenate(list(results.normalised[method].values()))
            axes.plot(run_scores, np.full(len(run_scores), row + 0.25), "|", color=color, alpha=0.6, markersize=5)
        axes.set_xlim(UNIT_AXIS_LIMITS)
        axes.set_xlabel("normalised score")


def plot_improvement(results: AggregateResults, path: Path, pdf: bool) -> None:
    """Plot the probability of improvement for pairs of methods, with the better method on the left."""
    methods = results.top_methods
    if len(methods) <= MAX_METHODS_FOR_ALL_PAIRS:
        pairs = list(combinations(methods, 2))
    else:
        pairs = [(methods[0], method) for method in methods[1:]]
    left_names = shorten_names([first for first, _ in pairs])
    right_names = shorten_names([second for _, second in pairs])
    with create_figure(
        path,
        width=4.2 + estimate_text_width(left_names) + estimate_text_width(right_names),
        height=0.8 + 0.36 * len(pairs),
        title="Probability of improvement",
        caption="Bars are 95% Clopper-Pearson intervals, over disjoint pairs of runs.",
        pdf=pdf,
    ) as figure:
        axes = figure.subplots()
        colors = [_get_style(results, first).color for first, _ in pairs]
        axes.axvline(0.5, color="0.4", linewidth=1, linestyle="--")
        draw_intervals(axes, names=left_names, intervals=[results.improvement[pair] for pair in pairs], colors=colors)
        right_axis = axes.secondary_yaxis("right")
        right_axis.set_ticks(range(len(pairs)), right_names)
        right_axis.tick_params(length=0)
        right_axis.spines[:].set_visible(False)
        axes.set_xlim(UNIT_AXIS_LIMITS)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("probability that a run of the left method beats one of the right")
