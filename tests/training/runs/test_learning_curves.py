"""The panels of `curves.png`."""

from matplotlib.figure import Figure

from marl.training.runs.learning_curves import plot_curves


def test_figure_has_column_per_group_and_row_per_logged_metric(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: (figures.append(figure), path.touch()))
    rows = [
        {"frames": 4, "red/return": 1.0, "blue/return": -1.0},
        {"frames": 8, "red/return": 2.0, "red/yardstick/random/win_rate": 0.75},
    ]
    plot_curves(rows, groups=["red", "blue"], title="task", path=tmp_path / "curves.png")
    [figure] = figures
    assert [axes.get_title() for axes in figure.axes] == ["red", "blue", "", ""]
    assert [axes.get_ylabel() for axes in figure.axes] == ["return"] * 2 + ["win rate vs baselines"] * 2
    points = [[line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes]
    assert points == [[[[4, 1], [8, 2]]], [[[4, -1]]], [[[8, 0.75]]], []]
    assert [text.get_text() for text in figure.axes[2].get_legend().get_texts()] == ["vs random"]
