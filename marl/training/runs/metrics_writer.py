"""Appends rows to a run's `metrics.csv`, and preserves what the user has added to that file."""

import csv
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from marl import atomic_io, serialization, validation
from marl.training.runs.metrics_csv import (
    MAX_METRICS_BYTES,
    CsvTable,
    MetricsRow,
    format_rows,
    parse_number,
    read_table,
    write_metrics,
)

log = logging.getLogger("marl")
JOURNAL_FILE = ".metrics.jsonl"
UNGROUPED_COLUMNS = ("frames", "seconds", "code_version", "episodes", "length")


@dataclass
class _UserContent:
    """What a rewrite preserves from the existing file."""

    column_names: list[str] = field(default_factory=list)
    """All columns to keep, in their order."""
    cells: dict[float, dict[str, str]] = field(default_factory=dict)
    """The cells of the user's columns, by frames."""
    needs_backup: bool = False
    """Whether the file also holds something else that marl did not write."""


class MetricsWriter:
    """Keeps `metrics.csv` equal to the log. It appends rows where it can, and otherwise rewrites the file.

    The file is rewritten at the first write, for a new column, and after another program has changed it. A rewrite
    keeps the user's columns. If it would drop anything else that marl did not write, it first renames the file to a
    backup. Each row is recorded in a write-ahead journal, so that the rows that a killed process logged after its last
    checkpoint are not mistaken for user content.

    Args:
        path: The metrics file.
        rows: The log in the checkpoint.
        frames: The frame count of the checkpoint, at which the file may have a partial row.
        groups: The task's groups, whose names are the prefixes of most columns.
    """

    def __init__(self, path: Path, rows: Sequence[MetricsRow], frames: int, groups: Sequence[str]) -> None:
        self._path = path
        self._journal_path = validation.check_path_within(path.with_name(JOURNAL_FILE), path.parent)
        self._group_prefixes = tuple(f"{group}/" for group in groups)
        self._partial_frames = None if rows and rows[-1]["frames"] == frames else frames
        self._logged_rows: defaultdict[float, list[MetricsRow]] = defaultdict(list)
        """Every version of each row that marl has written, by frames."""
        self._add_logged_rows([*rows, *self._read_journal()])
        self._column_names: list[str] = []
        self._row_count = len(rows)
        self._partial_bytes = 0
        self._file_state: tuple[int, ...] | None = None
        """The result of `_get_file_state` after the last write, or None if the next write must be a rewrite."""

    def write(self, rows: Sequence[MetricsRow], partial_rows: Sequence[MetricsRow] = ()) -> None:
        """Bring the file up to date with `rows`, which only ever grows. The next call replaces `partial_rows`."""
        new_rows = [*rows[self._row_count :], *partial_rows]
        self._add_logged_rows(new_rows)
        with atomic_io.wrap_write_errors(self._journal_path), self._journal_path.open("a", encoding="utf-8") as journal:
            journal.writelines(f"\n{json.dumps(row)}" for row in new_rows)
        is_unchanged = self._file_state is not None and self._file_state == self._get_file_state()
        self._file_state = None
        user_cells = {}
        if is_unchanged and {name for row in new_rows for name in row}.issubset(self._column_names):
            self._append(new_rows)
        else:
            user_cells = self._rewrite([*rows, *partial_rows])
        self._row_count = len(rows)
        self._partial_bytes = len(format_rows(self._column_names, partial_rows))
        # User cells in a partial row would be lost by truncating it, so the next write must then be a rewrite.
        if not any(row["frames"] in user_cells for row in partial_rows):
            self._file_state = self._get_file_state()

    def has_journal(self) -> bool:
        """Before the first write, return whether the previous process ended without `remove_journal`."""
        return os.path.lexists(self._journal_path)

    def remove_journal(self) -> None:
        """Delete the journal. Call it only when the file equals the log in the checkpoint."""
        with atomic_io.wrap_write_errors(self._journal_path):
            self._journal_path.unlink(missing_ok=True)

    def _read_journal(self) -> list[MetricsRow]:
        if not self.has_journal():
            return []
        rows = []
        with serialization.wrap_read_errors(self._journal_path, "journal"):
            is_empty_file = not self._journal_path.stat().st_size and self._journal_path.is_file()
            if not is_empty_file:
                serialization.check_file(self._journal_path)
            for line in self._journal_path.read_bytes().splitlines():
                with suppress(ValueError):  # A killed process can leave an incomplete line.
                    row = json.loads(line)
                    rows.append(row | {"frames": int(row["frames"])})
        return rows

    def _add_logged_rows(self, rows: Iterable[MetricsRow]) -> None:
        for row in rows:
            self._logged_rows[row["frames"]].append(row)

    def _get_file_state(self) -> tuple[int, ...] | None:
        with suppress(FileNotFoundError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def _append(self, rows: Sequence[MetricsRow]) -> None:
        with atomic_io.wrap_write_errors(self._path):
            # The partial row of the previous write is removed first.
            size = self._path.stat().st_size - self._partial_bytes
            os.truncate(self._path, size)
            try:
                with self._path.open("ab") as file:
                    file.write(format_rows(self._column_names, rows))
            except OSError:  # A full disk must not leave half a line.
                os.truncate(self._path, size)
                raise

    def _rewrite(self, rows: Sequence[MetricsRow]) -> dict[float, dict[str, str]]:
        """Replace the file with `rows` and the user's columns, and return the cells of those columns by frames."""
        content = self._read_user_content(rows)
        if content.needs_backup:
            with atomic_io.wrap_write_errors(self._path):
                backup = atomic_io.move_to_backup(self._path)
            log.warning(
                "%s had content that is not in the checkpoint's log. It is kept as %s.", self._path, backup.name
            )
        merged_rows: list[dict[str, float | str]] = [{**content.cells.get(row["frames"], {}), **row} for row in rows]
        self._column_names = write_metrics(self._path, merged_rows, content.column_names)
        return content.cells

    def _read_user_content(self, rows: Sequence[MetricsRow]) -> _UserContent:
        if not self._path.is_file() or not self._path.stat().st_size:
            return _UserContent()
        try:
            serialization.check_file(self._path, MAX_METRICS_BYTES)
            table = read_table(self._path)
        except (ValueError, csv.Error):
            return _UserContent(needs_backup=True)
        records, is_complete = _index_records(table)
        logged_names = {name for versions in self._logged_rows.values() for row in versions for name in row}
        content = _UserContent(needs_backup=table.has_title or not is_complete)
        output_frames = {row["frames"] for row in rows}
        output_names = {"frames"}.union(*rows)
        numeric_names = table.find_numeric_columns()
        for name in filter(None, table.column_names):
            column = {frames: record[name] for frames, record in records.items() if name in record}
            is_builtin = name in UNGROUPED_COLUMNS or name.startswith(self._group_prefixes)
            if name in logged_names or (is_builtin and column.keys() == {self._partial_frames}):
                if name in output_names:
                    content.column_names.append(name)
                content.needs_backup |= not all(
                    self._is_logged(frames, name, text, decimal_comma=table.decimal_comma)
                    for frames, text in column.items()
                )
            elif name in numeric_names and not all(_is_number(text, table.decimal_comma) for text in column.values()):
                content.needs_backup = True  # read_metrics would reject a file with this column.
            else:
                content.column_names.append(name)
                content.needs_backup |= not column.keys() <= output_frames
                for frames, text in column.items():
                    content.cells.setdefault(frames, {})[name] = (
                        text.replace(",", ".") if name in numeric_names else text
                    )
        return content

    def _is_logged(self, frames: float, name: str, text: str, decimal_comma: bool) -> bool:
        """Return whether `text` is a value that marl wrote in this row and column."""
        if not _is_number(text, decimal_comma):
            return False
        # repr makes NaN equal to NaN.
        logged_values = [repr(float(row[name])) for row in self._logged_rows.get(frames, ()) if name in row]
        return frames == self._partial_frames or repr(float(parse_number(name, text, decimal_comma))) in logged_values


def _index_records(table: CsvTable) -> tuple[dict[float, dict[str, str]], bool]:
    """Return the cells that are not empty, by frames and column name, and whether every such cell is among them."""
    records: dict[float, dict[str, str]] = {}
    cell_count = 0
    for cells in table.records.values():
        cell_count += sum(map(bool, cells))
        record = {name: text for name, text in zip(table.column_names, cells, strict=False) if name and text}
        with suppress(ValueError):
            records.setdefault(parse_number("frames", record.get("frames", ""), table.decimal_comma), record)
    return records, cell_count == sum(map(len, records.values()))


def _is_number(text: str, decimal_comma: bool) -> bool:
    with suppress(ValueError):
        parse_number("", text, decimal_comma)
        return True
    return False
