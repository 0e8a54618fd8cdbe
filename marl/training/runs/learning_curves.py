"""Plots a run's learning curves to `curves.png`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from marl import atomic_io

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS_WITH_MARKERS = 29


def plot_curves(rows: Sequence[Mapping[str, float]], groups: Sequence[str], title: str, path: Path) -> None:
    """Plot the log `rows` to `path`. Each group has its own column, since opposed returns have no common scale."""
    # matplotlib is slow to import, and runs without a run directory never need it.
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = _select_panels(rows, groups)
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(max(4.2 * len(groups), 5), 0.8 + 2.6 * len(panels)), layout="constrained")
        axes_grid = figure.subplots(len(panels), len(groups), squeeze=False, sharex=True)
        for group, group_axes in zip(groups, axes_grid.T, strict=True):
            for axes, (label, metrics) in zip(group_axes, panels.items(), strict=True):
                for metric in metrics:
                    _plot_metric(axes, rows, group=group, metric=metric)
                axes.set_ylabel(label)
                axes.grid(alpha=0.3)
            group_axes[0].set_title(group)
            group_axes[-1].set_xlabel("frames")
            group_axes[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.suptitle(title)
        with atomic_io.atomic_write(path) as temporary_path:
            figure.savefig(temporary_path, dpi=120)


def _select_panels(rows: Sequence[Mapping[str, float]], groups: Sequence[str]) -> dict[str, list[str]]:
    """Return the metrics of each panel, by axis label. A metric is a log column without its group prefix."""
    columns = {column for row in rows for column in row}
    logged_metrics = {
        column.removeprefix(f"{group}/") for column in columns for group in groups if column.startswith(f"{group}/")
    }
    baseline_prefixes = sorted(
        {metric.rpartition("/")[0] for metric in logged_metrics if metric.startswith("yardstick/")}
    )
    optional_panels = {
        "success rate": ["success_rate"],
        "return vs baselines": [f"{prefix}/return" for prefix in baseline_prefixes],
        "win rate vs baselines": [f"{prefix}/win_rate" for prefix in baseline_prefixes],
    }
    return {"return": ["return"]} | {
        label: metrics for label, metrics in optional_panels.items() if not logged_metrics.isdisjoint(metrics)
    }


def _plot_metric(axes: "Axes", rows: Sequence[Mapping[str, float]], *, group: str, metric: str) -> None:
    column = f"{group}/{metric}"
    logged_rows = [row for row in rows if column in row]
    if not logged_rows:
        return
    baseline_name = metric.removeprefix("yardstick/").rpartition("/")[0]
    axes.plot(
        [row["frames"] for row in logged_rows],
        [row[column] for row in logged_rows],
        marker="." if len(logged_rows) <= MAX_POINTS_WITH_MARKERS else None,
        label=f"vs {baseline_name}",
    )
    if baseline_name:
        axes.legend(frameon=False)
