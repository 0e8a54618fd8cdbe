"""Protects the user's files in the output directory of a tournament or a report from being replaced or deleted."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from marl import atomic_io, validation
from marl.arena.result_cache import CACHE_DIRECTORY
from marl.errors import UsageError

log = logging.getLogger("marl")

TASK_DIRECTORY_PREFIX = "task-"
_GLOB_PATTERNS = ("*", f"{TASK_DIRECTORY_PREFIX}*/*")
"""Where generated files can be, relative to the output directory."""


@dataclass(frozen=True)
class ManagedOutput:
    """The files that one command generates. The marker file `.marl-OUTPUT_TYPE` lists their checksums."""

    output_type: str
    """`"tournament"` or `"report"`."""
    filename_pattern: str
    """A regular expression for the relative paths of all files that the command can generate."""

    def check_directory(self, directory: Path, allow_symlink: bool = True) -> None:
        """Raise `UsageError` if writing to `directory` would replace a user's file or follow a symlink out of it.

        Args:
            directory: The output directory, which need not exist.
            allow_symlink: Whether `directory` itself may be a symlink. Allow that only if the user chose the path.
        """
        if directory.is_file():
            raise UsageError(f"{directory} is a file. Pass a directory as out.")
        if directory.is_symlink() and not allow_symlink:
            raise UsageError(
                f"{directory} is a symlink, so the {self.output_type} could be written to a path that resolves outside "
                "the directory. Remove it, or pass another directory as out."
            )
        for path in [*directory.glob(f"{TASK_DIRECTORY_PREFIX}*"), directory / CACHE_DIRECTORY]:
            validation.check_tree_within(path, directory)
        existing_files = self._list_files(directory)
        if existing_files and not self._get_marker_path(directory).exists():
            raise UsageError(
                f"{existing_files[0]} is not from an earlier {self.output_type}, and would be replaced. "
                "Move it, or pass another directory as out."
            )

    @contextmanager
    def replace_files(self, directory: Path) -> Iterator[None]:
        """Remove the previous output from the checked `directory`, and record the files that the block writes."""
        self._remove_files(directory)
        try:
            yield
        finally:
            self._write_checksums(directory)

    def _remove_files(self, directory: Path) -> None:
        """Delete the files that match their recorded checksums, and move edited or unlisted ones to a backup."""
        marker_path = validation.check_path_within(self._get_marker_path(directory), directory)
        checksum_lines = marker_path.read_bytes().splitlines() if marker_path.is_file() else []
        backup_directory = atomic_io.find_backup_path(directory / self.output_type)
        for path in self._list_files(directory):
            if path.is_file() and _format_checksum_line(path, directory).encode() in checksum_lines:
                path.unlink()
            else:
                backup_path = backup_directory / path.relative_to(directory)
                backup_path.parent.mkdir(parents=True, exist_ok=True)
                path.rename(backup_path)
        if backup_directory.exists():
            log.warning(
                "Files that differ from what the last %s recorded were moved to %s.", self.output_type, backup_directory
            )
        self._write_checksums(directory)

    def _write_checksums(self, directory: Path) -> None:
        lines = [f"{_format_checksum_line(path, directory)}\n" for path in self._list_files(directory)]
        atomic_io.write_text(self._get_marker_path(directory), "".join(lines))

    def _get_marker_path(self, directory: Path) -> Path:
        return directory / f".marl-{self.output_type}"

    def _list_files(self, directory: Path) -> list[Path]:
        """Return the existing paths that match `filename_pattern`."""
        paths = [path for pattern in _GLOB_PATTERNS for path in directory.glob(pattern)]
        return sorted(
            path for path in paths if re.fullmatch(self.filename_pattern, path.relative_to(directory).as_posix())
        )


def _format_checksum_line(path: Path, directory: Path) -> str:
    """Return the line that `sha256sum` prints for `path` when it runs in `directory`."""
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.relative_to(directory).as_posix()}"
