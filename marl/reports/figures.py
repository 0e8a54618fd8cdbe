"""Matplotlib helpers for the figures of tournaments and studies."""

import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import ArrayLike

from marl import atomic_io

MAX_NAME_LENGTH = 36
DPI = 150
MIN_WIDTH_INCHES = 5.5
MAX_SIZE_INCHES = 40
"""Without a limit, very long names or very many methods could require an image of several gigabytes."""


@contextmanager
def create_figure(path: Path, *, width: float, height: float, title: str, caption: str, pdf: bool) -> Iterator[Figure]:
    """Yield a figure to draw on, and save it when the block ends.

    Args:
        path: The PNG file to write.
        width: The width in inches, before it is clipped to the limits.
        height: The height in inches, without the title and the caption.
        title: The text above the figure.
        caption: The text below the figure.
        pdf: Whether to also write a PDF file next to `path`.
    """
    width = min(max(width, MIN_WIDTH_INCHES), MAX_SIZE_INCHES)
    title_lines = textwrap.wrap(title, int(width * 9), max_lines=4)
    caption_lines = textwrap.wrap(caption, int(width * 14))
    height = min(height + 0.3 + 0.2 * len(title_lines) + 0.17 * len(caption_lines), MAX_SIZE_INCHES)
    # Math parsing would interpret a name with two dollar signs. Publishers reject the default Type 3 fonts.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9, "pdf.fonttype": 42}):
        figure = Figure(figsize=(width, height), layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.07))
        figure.suptitle("\n".join(title_lines), weight="bold")
        figure.supxlabel("\n".join(caption_lines), size=8.5, color="0.35")
        yield figure
        output_paths = [path, path.with_suffix(".pdf")] if pdf else [path]
        for output_path in output_paths:
            with atomic_io.atomic_write(output_path) as temporary_path, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure.savefig(temporary_path, dpi=DPI, metadata={"CreationDate": None})


def draw_intervals(axes: Axes, *, names: Sequence[str], intervals: ArrayLike, colors: Sequence[str]) -> None:
    """Draw one row per name, with a dot at the mean and a line between the bounds if they are finite.

    Args:
        axes: The axes to draw on.
        names: The labels of the rows, from top to bottom.
        intervals: The mean, lower bound and upper bound of each row, of shape `[name, 3]`.
        colors: The colour of each row.
    """
    for row, ((mean, low, high), color) in enumerate(zip(np.asarray(intervals), colors, strict=True)):
        axes.plot([low, high], [row, row], color=color, linewidth=2)
        axes.plot(mean, row, "o", color=color)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(alpha=0.25)


def shorten_names(names: Sequence[str]) -> list[str]:
    """Elide the middle of long names, which keeps the seed at the end. If two would become equal, shorten none."""
    half = MAX_NAME_LENGTH // 2
    shortened = [name if len(name) <= MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}" for name in names]
    return shortened if len(set(shortened)) == len(set(names)) else list(names)


def estimate_text_width(names: Sequence[str]) -> float:
    """Return the approximate width of the longest of `names`, in inches."""
    return 0.075 * max(map(len, names))
