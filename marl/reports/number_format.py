"""Formats of the numbers and confidence intervals in tables and figures."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

MISSING = "-"
"""The text of a cell that has no value."""


@dataclass(frozen=True)
class NumberFormat:
    """Fixed-point notation, or a percentage."""

    decimals: int | None
    """The number of decimal places, or `None` for a rate in `[0, 1]`, which is shown as a percentage."""

    @classmethod
    def from_magnitude(cls, max_magnitude: float) -> Self:
        """Return the format that shows `max_magnitude` with three significant digits, using at most six decimals."""
        return cls(decimals=int(np.clip(2 - np.floor(np.log10(max_magnitude or 1)), 0, 6)))

    @property
    def is_rate(self) -> bool:
        return self.decimals is None

    def format_value(self, value: float) -> str:
        """Format `value`, or return `MISSING` if it is NaN."""
        if math.isnan(value):
            return MISSING
        return f"{value:.0%}" if self.is_rate else f"{value:z,.{self.decimals}f}"

    def format_bounds(self, low: float, high: float) -> str:
        """Return `"LOW to HIGH"`, or `""` if the bounds are not finite. A rate's bounds are clipped to `[0, 1]`."""
        if not math.isfinite(low):
            return ""
        if self.is_rate:
            low = max(low, 0)
            high = min(high, 1)
        return f"{self.format_value(low)} to {self.format_value(high)}"

    def format_interval(self, mean: float, low: float, high: float) -> str:
        """Return `"MEAN (LOW to HIGH)"`, or only the mean if the bounds are not finite."""
        bounds = self.format_bounds(low, high)
        return f"{self.format_value(mean)} ({bounds})" if bounds else self.format_value(mean)


RATE_FORMAT = NumberFormat(decimals=None)
