"""Atomic file writes, and backups of the files that they replace."""

import filecmp
import itertools
import logging
import mmap
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from marl.errors import UsageError

log = logging.getLogger("marl")

TEMPORARY_PREFIX = ".draft-"
"""The prefix of the directory that holds a write in progress. Stored runs can contain such a directory after a kill."""
TEMPORARY_FILE_PATTERN = r"\.tmp\w+|.*\.(safetensors|json)|metrics\.csv|curves\.png"
"""The files that such a directory can contain in a run. The first alternative is the temporary file of safetensors."""


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert a failed write into an `OSError` that names `path` instead of a temporary file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"Could not write {path}: {reason}. Previously saved files are intact.") from error


@contextmanager
def atomic_write(path: Path, keep_backup: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to. When the block succeeds, sync that file and rename it to `path`.

    Args:
        path: The destination. Missing parent directories are created.
        keep_backup: Whether an existing file with other content is renamed to a backup instead of being overwritten.
    """
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # A directory is needed because safetensors creates its own temporary file next to its destination.
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            # safetensors makes its files private. Restore the mode from the umask, which all other files have.
            temporary_path.touch()
            default_mode = temporary_path.stat().st_mode
            yield temporary_path
            temporary_path.chmod(default_mode)
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if keep_backup and _is_nonempty_file(path) and not filecmp.cmp(temporary_path, path, shallow=False):
                backup_path = move_to_backup(path)
                log.warning("The previous %s was renamed to %s.", path, backup_path.name)
            temporary_path.replace(path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def is_temporary_directory(path: Path) -> bool:
    """Return whether `path` is a directory that a process left behind when it was killed in `atomic_write`."""
    # tempfile appends eight random characters to the prefix.
    has_temporary_name = re.fullmatch(rf"{re.escape(TEMPORARY_PREFIX)}[a-z0-9_]{{8}}", path.name)
    if not has_temporary_name or path.is_symlink() or not path.is_dir():
        return False
    return all(entry.is_file() and re.fullmatch(TEMPORARY_FILE_PATTERN, entry.name) for entry in path.iterdir())


def find_backup_path(path: Path) -> Path:
    """Return the first of `STEM.backup-1.SUFFIX`, `STEM.backup-2.SUFFIX`, ... that does not exist."""
    candidates = (path.with_name(f"{path.stem}.backup-{index}{path.suffix}") for index in itertools.count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def move_to_backup(path: Path) -> Path:
    """Rename the file or directory `path` to an unused backup name, and return the new path."""
    return path.rename(find_backup_path(path))


def check_replaceable(path: Path, signature: str, overwrite: bool) -> None:
    """Raise `UsageError` if writing `path` would replace a file that marl did not write.

    Args:
        path: The destination.
        signature: Text that occurs in every file of this type that marl writes.
        overwrite: Whether any file may be replaced.
    """
    if overwrite or not _is_nonempty_file(path):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(signature.encode()) < 0:
            raise UsageError(
                f"{path} already exists, and is not an earlier output of this type. "
                "Choose another path, or pass overwrite=True (--overwrite)."
            )


def _is_nonempty_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
