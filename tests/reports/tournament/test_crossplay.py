"""The output files of a tournament, and the command `marl crossplay`."""

import json

import pytest
from matplotlib.image import imread

import marl
from marl.cli import main
from tests.support.reports import SPECIAL_NAMES, ParsedHTML, read_csv
from tests.support.tournaments import (
    TAG_TASK,
    BiddingGame,
    make_bidder,
    make_untrained_run,
    no_tournament_figures,  # noqa: F401
)


@pytest.mark.medium
def test_all_formats_contain_the_results_with_names_escaped(tmp_path):
    entrants = {name: make_bidder(amount) for amount, name in enumerate(SPECIAL_NAMES)}
    table = marl.crossplay(marl.Task(BiddingGame, advantage=9.0), entrants, episodes=1, out=tmp_path)
    page = ParsedHTML((tmp_path / "tournament.html").read_text("utf-8"))
    fragment = ParsedHTML(table._repr_html_())
    for html in (page, fragment):
        assert "script" not in html.tags
        assert html.links <= {"data:,"}
        assert {*SPECIAL_NAMES, table.rule.text} <= set(html.text)
    assert "html" in page.tags - fragment.tags
    printed = str(table)
    assert all(text in printed for text in [*SPECIAL_NAMES, table.rule.text])
    assert all(imread(tmp_path / name).std() > 0.05 for name in ("payoff.png", "ratings.png"))

    rows = read_csv(tmp_path / "pairings.csv")
    assert [row["second"] for row in rows[:4]] == [*SPECIAL_NAMES[:2], "'=1+1", SPECIAL_NAMES[3]]
    assert [float(row["return_blue"]) for row in rows] == pytest.approx(table.payoff["blue"].flatten().tolist())
    saved = json.loads((tmp_path / "tournament.json").read_bytes(), parse_constant=pytest.fail)
    assert saved["entrants"] == SPECIAL_NAMES
    assert saved["pairings"][0]["margin_low"] is None  # One episode gives an infinite interval.
    assert saved["win_rule"]["par"] == table.rule.par
    saved_ratings = {row["entrant"]: row["elo"] for row in saved["ratings"] if row["role"] == "red"}
    assert saved_ratings == pytest.approx(table.ratings("red"))


@pytest.mark.medium
def test_cooperative_tournament_files_have_no_win_rates(tmp_path):
    (tmp_path / ".marl-tournament").touch()
    (tmp_path / "algorithms.csv").write_text("from an earlier tournament")
    entrants = {"a": make_bidder(0.0), "b": {"blue": make_bidder(1.0)}}
    marl.crossplay(marl.Task(BiddingGame, shared=True), entrants, episodes=3, out=tmp_path)
    assert list(read_csv(tmp_path / "ratings.csv")[0]) == ["role", "entrant", "return", "win_rule"]
    pairing_rows = read_csv(tmp_path / "pairings.csv")
    assert [row["second"] for row in pairing_rows] == ["a", "b"]
    assert "wins" not in pairing_rows[0]
    assert not (tmp_path / "algorithms.csv").exists()


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """Two runs with equal directory names on one task, and a third on another task."""
    directory = tmp_path_factory.mktemp("runs")
    algorithm = marl.MADDPG(hidden=(4,))
    make_untrained_run(TAG_TASK, algorithm, frames=24, out=directory / "one/lr=1", snapshot_frames=8, yardsticks={})
    make_untrained_run(TAG_TASK, algorithm, seed=1, out=directory / "two/lr=1", yardsticks={})
    other_task = marl.Task("vmas/simple_tag", max_steps=4)
    make_untrained_run(other_task, marl.IDDPG(hidden=(6,)), out=directory / "three", yardsticks={})
    return directory


@pytest.mark.medium
@pytest.mark.usefixtures("no_tournament_figures")
def test_command_names_entrants_and_applies_flags(runs_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(runs_directory)
    entrants = ["one/lr=1", "two/lr=1", "random", "prey=two/lr=1/policies/agent.safetensors"]
    flags = ["--episodes", "3", "--snapshots", "1", "--sides", "agent", "adversary", "--win", "-2.5"]
    main(["crossplay", *entrants, *flags, "--out", str(tmp_path)])
    saved = json.loads((tmp_path / "tournament.json").read_bytes())
    printed = capsys.readouterr().out
    assert saved["entrants"] == ["one/lr=1@8", "one/lr=1", "two/lr=1", "random", "prey"]
    assert saved["task"] == TAG_TASK.to_json()
    assert len(saved["pairings"]) == 20
    assert {row["first"] for row in read_csv(tmp_path / "algorithms.csv")} == {"MADDPG", "random", "prey"}
    assert all(text in printed for text in ("rows play agent", "par, which is -2.5", "tournament.html"))


@pytest.mark.medium
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("random scripted", "Name the task with --task"),
        ("three three", "Two entrants are called 'three'"),
        ("three four", "'four' is not random"),
        ("three one/lr=1", "Select the task with --task"),
        ("three other=one/lr=1 --task vmas/simple_tag", "Entrant 'other' cannot take part"),
        ("three --set num_adversaries=1", "Entrant 'three' cannot take part"),
    ],
)
def test_command_exits_with_error_for_invalid_entrants(runs_directory, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(runs_directory)
    with pytest.raises(SystemExit, match="2"):
        main(["crossplay", *arguments.split()])
    assert message in capsys.readouterr().err
