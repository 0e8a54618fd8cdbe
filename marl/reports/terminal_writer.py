"""Formats report records as plain text."""

import io
import sys
from collections.abc import Iterable
from itertools import groupby

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from marl.reports.records import Heading, Paragraph, ReportRecord, TextTable
from marl.sanitize import escape_control_characters


def format_text(records: Iterable[ReportRecord]) -> str:
    """Return the paragraphs and tables of `records`, without control characters other than line breaks.

    Consecutive paragraphs of one section form a block. Blank lines separate blocks and tables.
    """
    visible_records = [record for record in records if _is_visible(record)]
    blocks = []
    for _, group in groupby(visible_records, key=type):
        consecutive = list(group)
        blocks += [_format_table(record) for record in consecutive if isinstance(record, TextTable)]
        lines = [escape_control_characters(record.text) for record in consecutive if isinstance(record, Paragraph)]
        if lines:
            blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _is_visible(record: ReportRecord) -> bool:
    if isinstance(record, Paragraph):
        return record.in_terminal and record.style != "help"
    return record.in_terminal and isinstance(record, Heading | TextTable)


def _format_table(table: TextTable) -> str:
    value_columns = [Column(justify="right") for _ in table.header[1:]]
    grid = Table.grid(Column(), *value_columns, padding=(0, 0, 0, 2), collapse_padding=False, pad_edge=True)
    for row in [table.header, *table.rows]:
        # rich would interpret markup and emoji codes in a str, and does not in a Text.
        grid.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    buffer = io.StringIO()
    # The result must not depend on the terminal's width, or on running in a notebook.
    Console(file=buffer, width=sys.maxsize, color_system=None, force_jupyter=False).print(grid)
    lines = [line.rstrip() for line in buffer.getvalue().splitlines()]
    return "\n".join([escape_control_characters(table.title), *lines])
