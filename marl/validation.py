"""Checks of arguments, allocations and paths. Each raises `UsageError`."""

import os
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from pathlib import Path
from typing import cast

from marl.errors import UsageError
from marl.system_memory import get_available_memory

MAX_COUNT = 10**15
"""The default upper bound of an integer. Sums and small multiples of it still fit in int64."""
MAX_FLOAT = 1e38
"""The default upper bound of a real number, close to the largest float32."""
MAX_MEMORY_FRACTION = 0.9
"""The fraction of the available memory that one allocation may take."""
_checked_sizes: ContextVar[list[float] | None] = ContextVar("checked_sizes", default=None)


def check_number(
    name: str, value: object, low: float, high: float | None = None, *, integer: bool = False, exclude_low: bool = False
) -> None:
    """Raise `UsageError` unless `value` is a number from `low` to `high`. Bools and NaN are invalid.

    Args:
        name: The parameter's name, for the message.
        value: The value to check.
        low: The lower bound.
        high: The inclusive upper bound. The default is `MAX_COUNT` for an integer and otherwise `MAX_FLOAT`.
        integer: Whether `value` must have an integer type.
        exclude_low: Whether `low` itself is invalid.
    """
    default_high = MAX_COUNT if integer else MAX_FLOAT
    upper_bound = default_high if high is None else high
    is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    number = cast(float, value)
    if is_number:
        meets_lower_bound = number > low if exclude_low else number >= low
        if meets_lower_bound and number <= upper_bound:
            return
    expected = "an integer" if integer else "a number"
    expected += f" above {low:,}" if exclude_low else f" of at least {low:,}"
    if high is not None or (is_number and number > upper_bound):
        expected += f" and at most {upper_bound:,}"
    raise UsageError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise `UsageError` unless `value`, the argument of the parameter `name`, is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_memory(description: str, nbytes: float, hint: str, device: object = "cpu") -> None:
    """Raise `UsageError` if an allocation would exceed `MAX_MEMORY_FRACTION` of the available memory.

    Args:
        description: What is about to be allocated, such as `"A replay buffer of 1,000 frames"`.
        nbytes: The size of the allocation.
        hint: A sentence that names the parameters to lower.
        device: The device of the allocation.
    """
    import torch  # Imported here so that `marl --help` does not load it.

    if (sizes := _checked_sizes.get()) is not None:
        sizes.append(nbytes)
    available_bytes = get_available_memory() if str(device) == "cpu" else torch.cuda.mem_get_info(str(device))[0]
    if nbytes > MAX_MEMORY_FRACTION * available_bytes:
        raise UsageError(
            f"{description} needs {nbytes / 1e9:,.1f} GB, and {device} has {available_bytes / 1e9:,.1f} GB free. {hint}"
        )


@contextmanager
def record_memory_checks() -> Iterator[list[float]]:
    """Yield a list that receives the `nbytes` of each call of `check_memory` in the `with` block."""
    sizes: list[float] = []
    token = _checked_sizes.set(sizes)
    try:
        yield sizes
    finally:
        _checked_sizes.reset(token)


def check_path_within(path: Path, directory: Path) -> Path:
    """Return `path`, or raise `UsageError` if a symlink or `..` makes it resolve outside the untrusted `directory`."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory)):
        raise UsageError(
            f"{path} resolves outside the directory {directory}, so it is not used. Replace it with a copy."
        )
    return path


def check_tree_within(path: Path, directory: Path) -> None:
    """Apply `check_path_within` to `path` and to every symlink below it."""
    pending_paths = [check_path_within(path, directory)]
    visited_directories = set()  # Symlinks can form cycles.
    while pending_paths:
        parent = pending_paths.pop()
        if not parent.is_dir() or parent.resolve() in visited_directories:
            continue
        visited_directories.add(parent.resolve())
        for entry in parent.iterdir():
            if entry.is_symlink():
                check_path_within(entry, directory)
            pending_paths.append(entry)
