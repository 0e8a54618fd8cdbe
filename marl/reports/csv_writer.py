"""Writes the data tables among report records as CSV files."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from marl import atomic_io, serialization
from marl.reports.records import DataTable, ReportRecord


def write_csv_files(records: Iterable[ReportRecord], output_directory: Path) -> None:
    """Write each non-empty `DataTable` to `NAME.csv`. Text that a spreadsheet would read as a formula is escaped."""
    for table in records:
        if not isinstance(table, DataTable) or not table.rows:
            continue
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        writer.writerow(map(serialization.escape_csv_formula, table.rows[0]))
        for row in table.rows:
            writer.writerow(map(serialization.escape_csv_formula, round_floats(row).values()))
        atomic_io.write_text(output_directory / f"{table.name}.csv", buffer.getvalue())


def round_floats(value: Any) -> Any:
    """Round the floats in nested dicts and lists to 7 significant digits.

    NaN and infinity, which JSON cannot represent, become `None`.
    """
    if isinstance(value, dict):
        return {key: round_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [round_floats(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value
