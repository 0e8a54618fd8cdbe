"""Plots the open-loop prediction of a world model beside the real trajectory."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from marl import atomic_io

SUFFIXES = (".png", ".pdf", ".svg")
PREDICTION_COLOR = "#2166ac"
MAX_IMAGE_COLUMNS = 12
MAX_CURVES = 12
CURVE_COLUMNS = 4


class _Curve(NamedTuple):
    title: str
    real: Tensor
    predicted: Tensor
    scale: Tensor
    """The minimum range of the y axis."""


def save_prediction_plot(
    path: Path,
    *,
    title: str,
    real: Mapping[str, Tensor],
    predicted: Mapping[str, Tensor],
    scales: Mapping[str, Tensor],
    context_length: int,
) -> None:
    """Write a figure with two rows of frames for each image observation, and curves for the reward and the features.

    Args:
        path: The output file, with one of `SUFFIXES`.
        title: The figure's title.
        real: As in `Imagination`.
        predicted: As in `Imagination`.
        scales: As in `Imagination`.
        context_length: The number of observations that the model received.
    """
    image_keys = [key for key in real if key.startswith("image")]
    curves = [_Curve(title="reward", real=real["reward"], predicted=predicted["reward"], scale=scales["reward"])]
    curves += [
        _Curve(
            title=f"observation {feature}",
            real=real["numbers"][:, feature],
            predicted=predicted["numbers"][:, feature],
            scale=scales["numbers"][feature],
        )
        for feature in range(min(len(scales["numbers"]), MAX_CURVES - 1))
    ]
    panel_heights = [2.4] * len(image_keys) + [0.5 + 1.6 * math.ceil(len(curves) / CURVE_COLUMNS)]
    figure = Figure(figsize=(9, sum(panel_heights) + 0.3), layout="constrained")
    figure.suptitle(title, weight="bold", size=11, parse_math=False)
    panels = figure.subfigures(len(panel_heights), height_ratios=panel_heights, squeeze=False)[:, 0]
    for panel, key in zip(panels, image_keys, strict=False):
        _plot_images(panel, real=real[key], predicted=predicted[key], context_length=context_length)
    _plot_curves(panels[-1], curves, context_length)
    # Without a date and random SVG ids, an equal figure gives an equal file, which needs no backup.
    metadata = {"CreationDate" if path.suffix.lower() == ".pdf" else "Date": None}
    with (
        atomic_io.atomic_write(path, keep_backup=True) as temporary_path,
        matplotlib.rc_context({"svg.hashsalt": "marl"}),
    ):
        figure.savefig(temporary_path, dpi=100, metadata=metadata)


def _plot_images(panel: SubFigure, *, real: Tensor, predicted: Tensor, context_length: int) -> None:
    """Plot evenly spaced steps of two image sequences `[step, channel, height, width]`."""
    steps = torch.linspace(0, len(real) - 1, min(len(real), MAX_IMAGE_COLUMNS)).round().long().tolist()
    grid = panel.subplots(2, len(steps), squeeze=False)
    for row, (label, images) in zip(grid, {"real": real, "model": predicted}.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, image in zip(row, images[steps], strict=True):
            # Channels that are not RGB, such as stacked frames, are averaged.
            pixels = image.movedim(0, -1) if len(image) == 3 else image.mean(0)
            axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, step in zip(grid[0], steps, strict=True):
        if step < context_length:
            axes.set_title(f"{step} seen", size=8, color="0.4")
        else:
            axes.set_title(f"{step} unseen", size=8, color=PREDICTION_COLOR)


def _plot_curves(panel: SubFigure, curves: list[_Curve], context_length: int) -> None:
    """Plot each curve in its own axes. The first is the reward, which has no value at step 0."""
    row_count = math.ceil(len(curves) / CURVE_COLUMNS)
    step_count = len(curves[0].real) + 1
    for index, curve in enumerate(curves):
        axes = panel.add_subplot(row_count, min(len(curves), CURVE_COLUMNS), index + 1)
        steps = range(step_count - len(curve.real), step_count)
        axes.axvspan(-0.5, context_length - 0.5, color="0.92", label="seen")
        axes.plot(steps, curve.real.numpy(), ".-", color="0.2", label="real")
        axes.plot(steps, curve.predicted.numpy(), ".--", color=PREDICTION_COLOR, label="model")
        # Without a minimum range, a tiny error in a nearly constant curve would fill the axes.
        axes.update_datalim([(0, float(curve.real.mean() + offset * curve.scale)) for offset in (-0.5, 0.5)])
        axes.set_title(curve.title, size=9)
        axes.set_xlabel("step", size=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if index == 0:
            axes.legend(fontsize=8, frameon=False)
