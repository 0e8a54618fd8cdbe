"""Builds the report records of a tournament. Its text tables are views of the rows of its CSV files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from matplotlib.colors import to_hex

from marl.arena.intervals import Comparison
from marl.arena.payoff_table import Table
from marl.reports.records import (
    DataTable,
    ErrorBar,
    Heading,
    Heatmap,
    HeatmapCell,
    HeatmapTabs,
    Paragraph,
    ReportRecord,
    Row,
    TextTable,
    pivot_rows,
)
from marl.reports.tournament import summary, text
from marl.reports.tournament.heatmap import SIDE_COLORS, PayoffMatrix
from marl.reports.tournament.summary import Measure

MAX_TERMINAL_COLUMNS = 12
"""The terminal omits the payoff matrix if the second side has more entrants."""
TRAINED_TOGETHER_MARKER = "*"
_RATE_COLUMNS = {"wins": "won", "draws": "drawn", "losses": "lost", "nash": "Nash", "alpha_rank": "alpha-rank"}
"""The headers of the leaderboard's percentage columns, by their name in `ratings.csv`."""


def build_tournament_records(table: Table, heading_level: int = 2) -> list[ReportRecord]:
    """Return the content of the report of `table`, with section headings of `heading_level`."""
    measures = summary.get_measures(table)
    pairing_rows = _make_pairing_rows(table)
    rating_rows = [_make_rating_rows(table, side_index) for side_index in (0, 1)]
    comparisons = summary.compare_algorithms(table, measures)
    algorithm_rows = [_make_algorithm_rows(table, measure, comparison) for measure, comparison in comparisons]

    records: list[ReportRecord] = [
        DataTable("pairings", pairing_rows),
        DataTable("ratings", rating_rows[0] + rating_rows[1]),
        DataTable("algorithms", [row for rows in algorithm_rows for row in rows]),
        Paragraph(text.describe_tournament(table)),
        Paragraph(table.rule.text),
        *(Paragraph(note, style="note") for note in text.collect_notes(table)),
        Heading("Pairings", heading_level),
        Paragraph(text.explain_pairings(table), style="help"),
        _make_heatmap_tabs(table, measures),
    ]
    if len(table.players[1]) <= MAX_TERMINAL_COLUMNS:
        records.append(_make_terminal_matrix(table, measures[0], pairing_rows))
    records += [
        Heading("Leaderboards" if table.rule.ranks_by_return else "Ratings", heading_level),
        Paragraph(text.explain_leaderboards(table), style="help"),
        *(_make_leaderboard_table(table, side_index, rows) for side_index, rows in enumerate(rating_rows)),
    ]
    if comparisons:
        tables = [_make_algorithm_table(measure, rows) for measure, rows in zip(measures, algorithm_rows, strict=True)]
        # The terminal shows only the primary measure, and has no help text to explain it.
        terminal_title = f"{tables[0].title} (95% intervals over runs, without pairings within one run)"
        records += [
            Heading("Algorithms", heading_level),
            Paragraph(text.explain_comparisons(table), style="help"),
            *(replace(algorithm_table, in_terminal=False) for algorithm_table in tables),
            replace(tables[0], title=terminal_title, in_html=False),
        ]
    return records


def make_primary_algorithm_table(table: Table) -> TextTable | None:
    """Return the comparison of algorithms in the primary measure, or `None` if there are no seeds to pool."""
    if not summary.has_multiple_seeds(table):
        return None
    measure = summary.get_measures(table)[0]
    return _make_algorithm_table(measure, _make_algorithm_rows(table, measure, table.compare(measure.key)))


def _make_pairing_rows(table: Table) -> list[Row]:
    estimates = {f"return_{name}": estimate for name, estimate in table.returns.items()}
    if not table.cooperative:
        estimates |= {name: getattr(table, name) for name in ("margin", "wins", "draws", "losses", "score")}
    matrices = {"trained_together": table.trained_together}
    for name, estimate in estimates.items():
        matrices |= {name: estimate.mean, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    columns = {name: table.select_players(matrix).ravel().tolist() for name, matrix in matrices.items()}
    return [
        {"first": first, "second": second, "episodes": table.episodes}
        | {name: values[index] for name, values in columns.items()}
        | _get_common_columns(table)
        for index, (first, second) in enumerate(product(*table.players))
    ]


def _make_rating_rows(table: Table, side_index: int) -> list[Row]:
    return [
        {"role": table.roles[side_index], "entrant": name, **statistics, **_get_common_columns(table)}
        for name, statistics in summary.compute_leaderboard(table, side_index).items()
    ]


def _make_algorithm_rows(table: Table, measure: Measure, comparison: Comparison) -> list[Row]:
    return [
        {
            "measure": measure.title,
            "first": comparison.row_labels[row],
            "second": comparison.column_labels[column],
            "mean": comparison.mean[row, column],
            "low": comparison.low[row, column],
            "high": comparison.high[row, column],
            **_get_common_columns(table),
        }
        for row, column in np.ndindex(comparison.mean.shape)
    ]


def _get_common_columns(table: Table) -> Row:
    """Return the last columns of every CSV file."""
    columns = {"win_rule": table.rule.name if table.rule.par is None else f"par {table.rule.par:.6g}"}
    if table.action_mode:
        columns["action_mode"] = table.action_mode
    return columns


def _make_terminal_matrix(table: Table, measure: Measure, pairing_rows: Sequence[Row]) -> TextTable:
    """Return the terminal's substitute for the heatmap of the primary `measure`."""
    column = f"return_{measure.key}" if table.rule.ranks_by_return else "score"
    legend = [f"rows play {table.roles[0]}, columns {table.roles[1]}"]
    if not table.rule.ranks_by_return:
        legend.append("a draw counts half")
    if any(row["trained_together"] for row in pairing_rows):
        legend.append(f"{TRAINED_TOGETHER_MARKER} trained together")

    def format_cell(row: Row) -> str:
        marker = TRAINED_TOGETHER_MARKER if row["trained_together"] else ""
        return marker + measure.number_format.format_value(row[column])

    return replace(pivot_rows(f"{measure.title} ({'; '.join(legend)})", pairing_rows, format_cell), in_html=False)


def _make_leaderboard_table(table: Table, side_index: int, rating_rows: Sequence[Row]) -> TextTable:
    role = table.roles[side_index]
    return_format = summary.make_return_measure(table, role).number_format
    columns = {"return": [return_format.format_value(row["return"]) for row in rating_rows]}
    if not table.cooperative:
        elo_column = {"Elo": [_format_elo(row["elo"], row["elo_error"]) for row in rating_rows]}
        columns = columns | elo_column if table.rule.ranks_by_return else elo_column | columns
        columns |= {header: [f"{row[key]:z.0%}" for row in rating_rows] for key, header in _RATE_COLUMNS.items()}
    names, interval = summary.compute_ranking_intervals(table, side_index)
    return TextTable(
        f"As {role}",
        header=["", *columns],
        rows=list(zip(names, *columns.values(), strict=True)),
        error_bars=list(map(ErrorBar, interval.low, interval.mean, interval.high)),
        color=SIDE_COLORS[side_index],
    )


def _format_elo(rating: float, error: float) -> str:
    return f"{rating:+z.0f} ± {error:.0f}" if math.isfinite(error) else f"{rating:+z.0f}"


def _make_algorithm_table(measure: Measure, algorithm_rows: Sequence[Row]) -> TextTable:
    return pivot_rows(
        f"{measure.title}, by algorithm",
        algorithm_rows,
        format_cell=lambda row: measure.number_format.format_interval(row["mean"], row["low"], row["high"]),
    )


def _make_heatmap_tabs(table: Table, measures: Sequence[Measure]) -> HeatmapTabs:
    return HeatmapTabs(
        [_make_heatmap(table, measure) for measure in measures],
        axis_titles=(f"as {table.roles[0]}", f"as {table.roles[1]}"),
        axis_colors=SIDE_COLORS,
        outline_label="trained together" if table.select_players(table.trained_together).any() else "",
    )


def _make_heatmap(table: Table, measure: Measure) -> Heatmap:
    matrix = PayoffMatrix(table, measure)
    number_format = measure.number_format
    low = matrix.reorder_matrix(measure.estimate.low)
    high = matrix.reorder_matrix(measure.estimate.high)
    rates = {}
    if number_format.is_rate:
        estimates = {"won": table.wins, "drawn": table.draws, "lost": table.losses}
        rates = {name: matrix.reorder_matrix(estimate.mean) for name, estimate in estimates.items()}
    preposition = "with" if table.cooperative else "against"

    def make_cell(row: int, column: int) -> HeatmapCell:
        tooltip_lines = [
            f"{matrix.row_names[row]} {preposition} {matrix.column_names[column]}",
            number_format.format_interval(matrix.values[row, column], low[row, column], high[row, column]),
        ]
        if rates:
            tooltip_lines.append(", ".join(f"{name} {rate[row, column]:.0%}" for name, rate in rates.items()))
        return HeatmapCell(
            text=matrix.format_cell(row, column),
            tooltip="\n".join(tooltip_lines),
            fill_color=matrix.get_fill_color(row, column),
            text_color=matrix.get_text_color(row, column),
            is_outlined=matrix.trained_together[row, column],
        )

    row_count, column_count = matrix.values.shape
    scale_min, scale_max = matrix.color_scale.get_clim()
    return Heatmap(
        title=measure.title,
        row_names=matrix.row_names,
        column_names=matrix.column_names,
        cells=[[make_cell(row, column) for column in range(column_count)] for row in range(row_count)],
        scale_colors=[to_hex(color) for color in matrix.color_scale.cmap(np.linspace(0, 1, 9))],
        scale_labels=(number_format.format_value(scale_min), number_format.format_value(scale_max)),
    )
