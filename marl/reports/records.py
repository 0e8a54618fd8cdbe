"""The records that a report consists of. They contain plain text and numbers, which each writer escapes.

| Record | Terminal | HTML | CSV | LaTeX |
|---|---|---|---|---|
| `Paragraph` | yes | yes | | |
| `TextTable` | yes | yes | | if it has a `latex_path` |
| `Heading`, `Image`, `HeatmapTabs` | | yes | | |
| `DataTable` | | | yes | |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from marl.reports.number_format import MISSING

type Row = dict[str, Any]
"""Unformatted values by column name."""


@dataclass(frozen=True, kw_only=True)
class ReportRecord:
    """The base class of all records. Its flags omit a record from a format that supports its type."""

    in_terminal: bool = True
    in_html: bool = True


@dataclass(frozen=True)
class Heading(ReportRecord):
    """The start of a section. `level` is that of the HTML heading; the page title has level 1."""

    text: str
    level: int


@dataclass(frozen=True)
class Paragraph(ReportRecord):
    text: str
    style: Literal["plain", "note", "help"] = "plain"
    """A `"note"` is a highlighted caveat. `"help"` explains how to read a section, and is omitted in the terminal."""
    details: str = ""
    """Preformatted text, such as a traceback, which the HTML page shows when the paragraph is expanded."""


@dataclass(frozen=True)
class Image(ReportRecord):
    """A PNG figure. It is omitted if `path` does not exist."""

    path: Path
    description: str


@dataclass(frozen=True)
class DataTable(ReportRecord):
    """Unformatted rows with equal keys, for the file `NAME.csv`."""

    name: str
    rows: Sequence[Row]


class ErrorBar(NamedTuple):
    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class TextTable(ReportRecord):
    """A table of formatted cells. The header and the first cell of each row are names; other cells are values."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    latex_path: str | None = None
    """The path of its LaTeX file, relative to the output directory."""
    error_bars: Sequence[ErrorBar] = ()
    """One for each row, which the HTML page draws next to the row's name."""
    color: str | None = None
    """The colour of the title and the error bars in HTML."""
    is_collapsed: bool = False
    """Whether the HTML page shows only the title until the reader expands it."""


class HeatmapCell(NamedTuple):
    text: str
    tooltip: str
    fill_color: str
    text_color: str
    is_outlined: bool


class Heatmap(NamedTuple):
    title: str
    row_names: Sequence[str]
    column_names: Sequence[str]
    cells: Sequence[Sequence[HeatmapCell]]
    scale_colors: Sequence[str]
    """Evenly spaced colours of the colour bar."""
    scale_labels: tuple[str, str]
    """The values at the two ends of the colour bar."""


@dataclass(frozen=True)
class HeatmapTabs(ReportRecord):
    """Up to four heatmaps with the same axes, of which the HTML page shows one at a time."""

    heatmaps: Sequence[Heatmap]
    axis_titles: tuple[str, str]
    """The titles of the rows and of the columns."""
    axis_colors: tuple[str, str]
    outline_label: str
    """The meaning of an outlined cell, or `""` if there is none."""


def pivot_rows(title: str, rows: Sequence[Row], format_cell: Callable[[Row], str]) -> TextTable:
    """Make a matrix with a row for each value of the column `"first"`, and a column for each value of `"second"`."""
    cells = {(row["first"], row["second"]): format_cell(row) for row in rows}
    row_names = dict.fromkeys(first for first, _ in cells)
    column_names = dict.fromkeys(second for _, second in cells)
    return TextTable(
        title,
        header=["", *column_names],
        rows=[[first, *(cells.get((first, second), MISSING) for second in column_names)] for first in row_names],
    )
