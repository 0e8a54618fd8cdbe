"""The order and the colours of a tournament's heatmaps, for both the PNG figure and the HTML page."""

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_hex
from torch import Tensor

from marl.arena.payoff_table import Table
from marl.reports.tournament.summary import SCORE_DECIMALS, Measure, compute_ranking_scores

SIDE_COLORS = ("#2166ac", "#c2570c")
_SCORE_COLORMAP = LinearSegmentedColormap.from_list(
    "sides", [SIDE_COLORS[1], "#f3b27c", "#f7f6f3", "#92bfdf", SIDE_COLORS[0]]
)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class ColoredMatrix:
    """The `[row, column]` values of a measure, with a colour for each cell.

    A score has the colour of the side that it favours, and other measures use `colormap`. NaN is white.
    """

    def __init__(self, measure: Measure, values: np.ndarray, colormap: str = "viridis") -> None:
        self.measure = measure
        self.values = values
        if measure.number_format.is_rate:
            self.color_scale = ScalarMappable(Normalize(0, 1), _SCORE_COLORMAP)
        else:
            low = np.nanmin(values)
            high = np.nanmax(values)
            self.color_scale = ScalarMappable(Normalize(low, high if high > low else low + 1), colormaps[colormap])
        self.rgba = np.where(np.isnan(values)[..., None], 1.0, self.color_scale.to_rgba(values))

    def get_fill_color(self, row: int, column: int) -> str:
        return to_hex(self.rgba[row, column])

    def get_text_color(self, row: int, column: int) -> str:
        """Return a dark colour for a light cell, and white for a dark cell."""
        return "#111111" if self.rgba[row, column, :3] @ _LUMA_WEIGHTS > 0.52 else "#ffffff"

    def format_cell(self, row: int, column: int) -> str:
        return self.measure.number_format.format_value(self.values[row, column])


class PayoffMatrix(ColoredMatrix):
    """One measure of all pairings. The best entrants come first, and entrants with the same label are adjacent."""

    def __init__(self, table: Table, measure: Measure) -> None:
        row_order = _sort_players(table, side_index=0)
        column_order = _sort_players(table, side_index=1)
        self.row_names = [table.players[0][index] for index in row_order]
        self.column_names = [table.players[1][index] for index in column_order]
        self._table = table
        self._cell_order = np.ix_(row_order, column_order)
        self.trained_together = self.reorder_matrix(table.trained_together)
        super().__init__(measure, self.reorder_matrix(measure.estimate.mean))

    def reorder_matrix(self, matrix: Tensor) -> np.ndarray:
        """Convert an `[entrant, entrant]` matrix to the order of `row_names` and `column_names`."""
        return self._table.select_players(matrix)[self._cell_order]


def _sort_players(table: Table, side_index: int) -> list[int]:
    """Return indices into `table.players[side_index]`, by descending mean ranking score of each entrant's label."""
    labels = np.array([table.labels.get(name, name) for name in table.players[side_index]])
    has_same_label = labels[:, None] == labels
    label_scores = has_same_label @ compute_ranking_scores(table, side_index) / has_same_label.sum(1)
    # The secondary key keeps tied labels separate. The sort is stable, so a label's entrants keep their order.
    first_index_of_label = has_same_label.argmax(1)
    return np.lexsort((first_index_of_label, -np.round(label_scores, SCORE_DECIMALS))).tolist()
