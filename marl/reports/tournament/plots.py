"""The figures of a tournament: payoff heatmaps and ratings. Sizes are in inches."""

import textwrap
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from marl.arena.intervals import Comparison
from marl.arena.payoff_table import Table
from marl.reports.figures import create_figure, draw_intervals, estimate_text_width, shorten_names
from marl.reports.tournament import summary
from marl.reports.tournament.heatmap import SIDE_COLORS, ColoredMatrix, PayoffMatrix
from marl.reports.tournament.summary import Measure
from marl.training.action_mode import format_action_mode

MAX_ANNOTATED_ENTRANTS = 40
"""With more entrants on a side, the cells are too small for numbers."""
MAX_WIDE_COLUMNS = 12
"""With more columns, cells shrink, heatmaps are stacked vertically, and short tick labels are rotated."""


def plot_payoff(table: Table, path: Path, pdf: bool = False) -> None:
    """Plot heatmaps of the first two measures. If `table` has labels with several seeds, include the pooled values."""
    measures = summary.get_measures(table)[:2]
    comparisons = summary.compare_algorithms(table, measures) if table.labels else []
    sentences = [table.rule.text]
    if not table.rule.ranks_by_return:
        sentences.append("Score is wins plus half the draws.")
    if table.select_players(table.trained_together).any():
        sentences.append("Outlined pairs trained together.")
    if comparisons:
        sentences.append("Pooled values exclude pairings within one run, and have 95% intervals over runs.")
    caption = " ".join(sentences) + format_action_mode(table.action_mode, " ")
    if comparisons:
        _plot_pooled_payoff(table, comparisons, path=path, caption=caption, pdf=pdf)
    else:
        _plot_pairings(table, measures, path=path, caption=caption, pdf=pdf)


def plot_ratings(table: Table, path: Path, pdf: bool = False) -> None:
    """Plot each role's Elo ratings with their intervals, or its mean returns if the win rule ranks by return."""
    width = 2 * (3.6 + estimate_text_width(shorten_names(table.names)))
    height = 1.1 + 0.27 * max(map(len, table.players))
    caption = " ".join([table.rule.text, table.cycle_note or ""]).strip() + format_action_mode(table.action_mode, " ")
    return_label = f"mean return over all {'partners' if table.cooperative else 'opponents'}"
    with create_figure(path, width=width, height=height, title=_get_title(table), caption=caption, pdf=pdf) as figure:
        for side_index, axes in enumerate(figure.subplots(1, 2)):
            names, interval = summary.compute_ranking_intervals(table, side_index)
            color = SIDE_COLORS[side_index]
            intervals = np.stack(interval, axis=1)
            draw_intervals(axes, names=shorten_names(names), intervals=intervals, colors=[color] * len(names))
            axes.set_title(f"as {table.roles[side_index]}", color=color, weight="bold")
            axes.set_xlabel(return_label if table.rule.ranks_by_return else "Elo, with 95% interval")


def _plot_pairings(table: Table, measures: Sequence[Measure], path: Path, caption: str, pdf: bool) -> None:
    row_count, column_count = map(len, table.players)
    cell_size = _get_cell_size(table)
    name_width = estimate_text_width(shorten_names(table.names))
    grid_rows, grid_columns = (1, len(measures)) if column_count <= MAX_WIDE_COLUMNS else (len(measures), 1)
    width = (max(cell_size * column_count, 1.6) + name_width + 1.5) * grid_columns
    height = (max(cell_size * row_count, 1.6) + 0.7 * name_width + 0.9) * grid_rows
    with create_figure(path, width=width, height=height, title=_get_title(table), caption=caption, pdf=pdf) as figure:
        for axes, measure in zip(figure.subplots(grid_rows, grid_columns, squeeze=False).flat, measures, strict=True):
            _draw_pairings(axes, table, PayoffMatrix(table, measure))


def _plot_pooled_payoff(
    table: Table, comparisons: Sequence[tuple[Measure, Comparison]], path: Path, caption: str, pdf: bool
) -> None:
    """Plot all pairings in the primary measure on the left, and each of `comparisons` on the right."""
    primary_measure, primary_comparison = comparisons[0]
    row_labels = primary_comparison.row_labels
    column_labels = primary_comparison.column_labels
    label_lines = [label.splitlines() for label in _wrap_labels([*row_labels, *column_labels])]
    label_width = estimate_text_width([line for lines in label_lines for line in lines])
    label_height = 0.16 * max(map(len, label_lines))
    row_count, column_count = map(len, table.players)
    cell_size = _get_cell_size(table)
    pooled_width = 1.2 * len(column_labels)
    pooled_height = max(0.5, label_height) * len(row_labels) + label_height + 0.8
    pairings_width = max(cell_size * column_count, pooled_width, 3)
    width = pairings_width + pooled_width + 2 * label_width + 2.5
    height = max(cell_size * row_count + label_height + 1, len(comparisons) * pooled_height)

    with create_figure(path, width=width, height=height, title=_get_title(table), caption=caption, pdf=pdf) as figure:
        grid = figure.add_gridspec(len(comparisons), 2, width_ratios=[pairings_width, pooled_width], wspace=0.04)
        axes = figure.add_subplot(grid[:, 0])
        matrix = PayoffMatrix(table, primary_measure)
        _draw_pairings(axes, table, matrix)
        label_orders = [
            _draw_label_groups(axes, table, side_index=side_index, names=names)
            for side_index, names in enumerate((matrix.row_names, matrix.column_names))
        ]
        for index, (measure, comparison) in enumerate(comparisons):
            pooled_axes = figure.add_subplot(grid[index, 1])
            _draw_comparison(pooled_axes, table, measure=measure, comparison=comparison, label_orders=label_orders)


def _get_title(table: Table) -> str:
    return f"{table.task.name}, {table.episodes:,} episodes per pairing"


def _get_cell_size(table: Table) -> float:
    entrant_count = max(map(len, table.players))
    if entrant_count <= 8:
        return 0.7
    return min(0.55 if entrant_count <= MAX_WIDE_COLUMNS else 0.36, 14 / entrant_count)


def _draw_matrix(axes: Axes, table: Table, matrix: ColoredMatrix, title: str) -> None:
    axes.imshow(matrix.rgba, aspect="auto", interpolation="none")
    axes.set_ylabel(f"as {table.roles[0]}", color=SIDE_COLORS[0], weight="bold")
    axes.set_xlabel(f"as {table.roles[1]}", color=SIDE_COLORS[1], weight="bold")
    axes.set_title(title)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_cell_text(axes: Axes, text: str, *, x: float, y: float, color: str, font_size: float) -> None:
    # Text within the axes cannot affect the layout, and excluding it saves measuring each cell.
    axes.text(x, y, text, ha="center", va="center", color=color, size=font_size).set_in_layout(False)


def _draw_pairings(axes: Axes, table: Table, matrix: PayoffMatrix) -> None:
    _draw_matrix(axes, table, matrix, title=matrix.measure.title)
    row_count, column_count = matrix.values.shape
    cell_size = _get_cell_size(table)
    font_size = 10 if cell_size > 0.5 else 7
    for row, column in np.ndindex(row_count, column_count):
        color = matrix.get_text_color(row, column)
        if max(row_count, column_count) <= MAX_ANNOTATED_ENTRANTS:
            _draw_cell_text(axes, matrix.format_cell(row, column), x=column, y=row, color=color, font_size=font_size)
        if matrix.trained_together[row, column]:
            corner = (column - 0.42, row - 0.42)
            axes.add_artist(Rectangle(corner, width=0.84, height=0.84, fill=False, edgecolor=color, linewidth=1.1))
    column_names = shorten_names(matrix.column_names)
    axes.set_xticks(range(column_count), column_names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(row_count), shorten_names(matrix.row_names))
    axes.tick_params(labelsize=min(9, 60 * cell_size))
    tick_format = "{x:.0%}" if matrix.measure.number_format.is_rate else None
    colorbar = axes.figure.colorbar(
        matrix.color_scale, ax=axes, format=tick_format, aspect=max(20, row_count * 4), pad=0.02
    )
    colorbar.ax.spines[:].set_visible(False)


def _draw_label_groups(axes: Axes, table: Table, side_index: int, names: Sequence[str]) -> list[str]:
    """Draw separators between the labels of one side's entrants `names`, and return the labels in that order."""
    is_x_axis = side_index == 1
    draw_separator = axes.axvline if is_x_axis else axes.axhline
    labels = [table.labels.get(name, name) for name in names]
    group_start = -0.5
    group_centers: dict[str, float] = {}
    for label, members in groupby(labels):
        group_size = len(list(members))
        if group_centers:
            draw_separator(group_start, color="white", linewidth=4)
        group_centers[label] = group_start + group_size / 2
        group_start += group_size

    # For names such as "MAPPO seed 2", the label appears once per group and each tick shows only "seed 2".
    if all(name.startswith(f"{label} ") for name, label in zip(names, labels, strict=True)):
        axis = axes.xaxis if is_x_axis else axes.yaxis
        suffixes = shorten_names([name.removeprefix(f"{label} ") for name, label in zip(names, labels, strict=True)])
        is_rotated = is_x_axis and len(names) > MAX_WIDE_COLUMNS
        axis.set_ticks(range(len(names)), suffixes, size=7.5, color="0.35", rotation=90 if is_rotated else 0)
        if is_x_axis:
            for tick_label in axis.get_ticklabels():
                tick_label.set(ha="center", rotation_mode="default")
        axis.remove_overlapping_locs = False
        axis.set_ticks(list(group_centers.values()), _wrap_labels(list(group_centers)), minor=True, weight="bold")
        axis.set_tick_params(which="minor", length=0, pad=20 if is_x_axis and not is_rotated else 36)
    return list(group_centers)


def _draw_comparison(
    axes: Axes, table: Table, measure: Measure, comparison: Comparison, label_orders: Sequence[Sequence[str]]
) -> None:
    """Draw the pooled means and intervals, with rows and columns in the order of `label_orders`."""
    row_order = _sort_labels(comparison.row_labels, label_orders[0])
    column_order = _sort_labels(comparison.column_labels, label_orders[1])
    cells = np.ix_(row_order, column_order)
    matrix = ColoredMatrix(measure, comparison.mean[cells], colormap="Blues")
    low = comparison.low[cells]
    high = comparison.high[cells]
    _draw_matrix(axes, table, matrix, title=f"{measure.title}, seeds pooled")
    for row, column in np.ndindex(matrix.values.shape):
        color = matrix.get_text_color(row, column)
        bounds = measure.number_format.format_bounds(float(low[row, column]), float(high[row, column]))
        mean_y = row - 0.13 if bounds else row
        _draw_cell_text(axes, matrix.format_cell(row, column), x=column, y=mean_y, color=color, font_size=11)
        _draw_cell_text(axes, bounds, x=column, y=row + 0.22, color=color, font_size=7.5)
    axes.hlines(np.arange(1, len(row_order)) - 0.5, *axes.get_xlim(), color="white", linewidth=2)
    axes.vlines(np.arange(1, len(column_order)) - 0.5, *axes.get_ylim(), color="white", linewidth=2)
    column_labels = [comparison.column_labels[index] for index in column_order]
    row_labels = [comparison.row_labels[index] for index in row_order]
    axes.set_xticks(range(len(column_labels)), _wrap_labels(column_labels))
    axes.set_yticks(range(len(row_labels)), _wrap_labels(row_labels))


def _sort_labels(labels: Sequence[str], order: Sequence[str]) -> list[int]:
    """Return the indices that sort `labels` as in `order`. Labels that are not in `order` come last."""
    positions = {label: position for position, label in enumerate(order)}
    return sorted(range(len(labels)), key=lambda index: positions.get(labels[index], len(order)))


def _wrap_labels(labels: Sequence[str]) -> list[str]:
    return [textwrap.fill(label, width=13) for label in shorten_names(labels)]
