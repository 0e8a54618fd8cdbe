"""The format of `metrics.csv`. The parser also accepts a file that a user has edited and saved in a spreadsheet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from marl import atomic_io, serialization
from marl.errors import UsageError

MetricsRow = dict[str, float]
"""One row of a run's log, by column name."""

MAX_METRICS_BYTES = 2**30
_HEADER_PATTERN = re.compile(r'(?:^|(?P<before>[,;\t]))[ "]*frames[ "]*(?:(?P<after>[,;\t])|\r?$)', re.IGNORECASE)
"""Matches the cell `frames`, which identifies the header line, and the delimiter next to it."""
_NUMERIC_PATTERN = re.compile(r"(?=.*\d)(?!=)[\W\de]+|-?(nan|inf)", re.IGNORECASE)
"""Matches a number in any notation, even one that cannot be parsed. Words and formulas do not match."""
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
"""Matches an integer with thousands separators."""


@dataclass(frozen=True)
class CsvTable:
    """The cells of a metrics file, as text."""

    column_names: list[str]
    records: dict[int, list[str]]
    """The cells of each non-empty row, by line number."""
    decimal_comma: bool
    """Whether a comma can be a decimal mark, because it is not the delimiter."""
    has_title: bool
    """Whether there is text above the header."""

    def find_numeric_columns(self) -> list[str]:
        """Return `column_names`, with `""` in place of each column that has no numeric cell."""
        numeric_indices = {
            index
            for cells in self.records.values()
            for index, cell in enumerate(cells)
            if _NUMERIC_PATTERN.fullmatch(cell)
        }
        return [
            name if index in numeric_indices or name == "frames" else "" for index, name in enumerate(self.column_names)
        ]


def format_rows(column_names: Sequence[str], rows: Iterable[Mapping[str, float | str]]) -> bytes:
    """Return the CSV lines of `rows`, without a header."""
    text = io.StringIO()
    csv.DictWriter(text, column_names).writerows(rows)
    return text.getvalue().encode()


def write_metrics(
    path: Path, rows: Sequence[Mapping[str, float | str]], leading_columns: Sequence[str] = ()
) -> list[str]:
    """Replace `path` atomically, and return its column names, which start with `leading_columns`."""
    column_names = list(dict.fromkeys([*leading_columns, "frames", *(name for row in rows for name in row)]))
    header = {name: serialization.escape_csv_formula(name) for name in column_names}
    with atomic_io.atomic_write(path) as temporary_path:
        temporary_path.write_bytes(format_rows(column_names, [header, *rows]))
    return column_names


def read_metrics(path: Path) -> list[MetricsRow]:
    """Return the rows of `path` in the order of `frames`, without empty cells and text columns.

    Raises:
        UsageError: If the file is missing, damaged or ambiguous.
    """
    with serialization.wrap_read_errors(path, "metrics"):
        serialization.check_file(path, MAX_METRICS_BYTES)
        try:
            return _parse_rows(read_table(path))
        except ValueError as error:
            raise UsageError(
                f"{path} is damaged, or is not a metrics file: {error}. Save it as CSV in UTF-8 with plain numbers, "
                "or repeat the call that trained the run, which writes it again and keeps this one as a backup."
            ) from None


def read_table(path: Path) -> CsvTable:
    """Read the cells of `path`.

    Raises:
        ValueError: If the file has no header, a repeated column name or ambiguous decimal marks.
    """
    with path.open(encoding="utf-8-sig", newline="") as file:
        table = _parse_table(file.readlines())
    for name, count in Counter(table.column_names).items():
        if name and count > 1:
            raise ValueError(f"it has two columns {name!r}")
    numeric_columns = table.find_numeric_columns()
    numeric_text = "".join(
        cell for cells in table.records.values() for name, cell in zip(numeric_columns, cells, strict=False) if name
    )
    if table.decimal_comma and "." in numeric_text and "," in numeric_text:
        raise ValueError("its numbers have both . and , so one may be a thousands separator")
    return table


def _parse_table(lines: Sequence[str]) -> CsvTable:
    for header_index, line in enumerate(lines):
        header_match = _HEADER_PATTERN.search(line)
        if header_match is None:
            continue
        delimiter = header_match["after"] or header_match["before"] or ","
        reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
        column_names = [_parse_column_name(cell.strip()) for cell in next(reader)]
        records = {}
        for cells in reader:
            stripped_cells = [cell.strip() for cell in cells]
            if any(stripped_cells):
                records[header_index + reader.line_num] = stripped_cells
        return CsvTable(
            column_names=column_names,
            records=records,
            decimal_comma=delimiter != ",",
            has_title=any(title_line.strip(',;\t\r\n "') for title_line in lines[:header_index]),
        )
    raise ValueError("it has no column 'frames'")


def _parse_column_name(cell: str) -> str:
    if cell.lower() == "frames":
        return "frames"
    is_escaped = serialization.escape_csv_formula(cell[1:]) == cell
    return cell[1:] if is_escaped else cell


def _parse_rows(table: CsvTable) -> list[MetricsRow]:
    numeric_columns = table.find_numeric_columns()
    rows_by_frames: dict[float, MetricsRow] = {}
    for line_number, cells in table.records.items():
        try:
            row = _parse_row(numeric_columns, cells, table.decimal_comma)
            if rows_by_frames.setdefault(row["frames"], row) != row:
                raise ValueError(f"an earlier row has {row['frames']} frames too")
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
    return [rows_by_frames[frames] for frames in sorted(rows_by_frames)]


def _parse_row(column_names: Sequence[str], cells: Sequence[str], decimal_comma: bool) -> MetricsRow:
    if len(cells) < len(column_names) or any(cells[len(column_names) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(column_names)}")
    texts = {name: text for name, text in zip(column_names, cells, strict=False) if name and text}
    row = {name: parse_number(name, text, decimal_comma) for name, text in texts.items()}
    # With a thousands separator, "1.000" would be parsed as 1.
    if "frames" not in row or _THOUSANDS_PATTERN.fullmatch(texts["frames"]) or not float(row["frames"]).is_integer():
        raise ValueError(f"'frames' is {texts.get('frames', '')!r}, not an integer in plain digits")
    return row | {"frames": int(row["frames"])}


def parse_number(column_name: str, text: str, decimal_comma: bool) -> float:
    """Parse the cell `text` as an int or a float, or raise a `ValueError` that names its column."""
    normalized_text = text.replace("\N{MINUS SIGN}", "-")
    if decimal_comma:
        normalized_text = normalized_text.replace(",", ".")
    try:
        return int(normalized_text) if normalized_text.isdigit() else float(normalized_text)
    except ValueError:
        raise ValueError(f"{column_name!r} is {text!r}, not a number") from None
