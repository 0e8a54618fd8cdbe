"""Conversion and validation of the array arguments of the statistics functions."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marl.errors import UsageError

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]


def to_float_array(name: str, values: ArrayLike) -> FloatArray:
    """Convert the argument `name` to a float64 array."""
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be a rectangular array of numbers: {error}") from None


def to_matrix(name: str, values: ArrayLike) -> FloatArray:
    """Convert the argument `name` to a non-empty float64 array of shape `[row, column]`."""
    matrix = to_float_array(name, values)
    if matrix.ndim != 2 or matrix.size == 0:
        raise UsageError(f"{name} must be a matrix with at least one row and one column, but has shape {matrix.shape}.")
    return matrix


def to_game_counts(games: ArrayLike, shape: tuple[int, ...]) -> FloatArray:
    """Broadcast the argument `games`, which is one count or one count per cell, to `shape`."""
    counts = to_float_array("games", games)
    if counts.shape not in ((), shape):
        raise UsageError(f"games must be one number or have shape {shape}, not {counts.shape}.")
    check_values("games", counts, low=0)
    return np.broadcast_to(counts, shape)


def check_values(name: str, values: FloatArray, low: float = -np.inf, high: float = np.inf) -> None:
    """Raise `UsageError` if an element of the argument `name` is not finite or is outside `[low, high]`."""
    invalid = values[~np.isfinite(values) | (values < low) | (values > high)]
    if invalid.size:
        requirement = f"from {low} to {high}" if np.isfinite(invalid[0]) else "finite"
        raise UsageError(f"Every value of {name} must be {requirement}, but one is {invalid[0]}.")
