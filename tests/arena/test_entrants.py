"""Resolution and validation of the entrants and sides of a tournament."""

import pytest

import marl
from tests.support.tournaments import TAG_TASK, BiddingGame, make_bidder, make_untrained_policies, make_untrained_run
from tests.support.toy_envs import ToyEnv


@pytest.mark.medium
def test_runs_snapshots_policy_files_and_mixed_teams_are_entrants(tmp_path):
    run_directory = tmp_path / "maddpg"
    maddpg = make_untrained_run(TAG_TASK, marl.MADDPG(hidden=(16,)), frames=16, out=run_directory, snapshot_frames=8)
    iddpg = make_untrained_run(TAG_TASK, {"adversary": marl.IDDPG(hidden=(4,)), "agent": "random"}, seed=1)
    entrants = {
        "directory": run_directory,
        "run": iddpg,
        "snapshot": {8: maddpg.snapshots()[8]},
        "file": str(run_directory / "policies/agent.safetensors"),
        "mixed": {"adversary": iddpg, "agent": maddpg},
    }
    table = marl.crossplay(TAG_TASK, entrants, episodes=3)
    assert table.names == ["directory", "run", "snapshot@8", "file", "mixed"]
    assert table.payoff["agent"].isnan().tolist() == [[name == "file"] * 5 for name in table.names]
    assert "file" not in table.ratings("adversary")
    assert table.ratings("agent")["file"] == pytest.approx(table.ratings("agent")["directory"])
    assert table.trained_together.int().tolist() == [
        [1, 0, 1, 1, 1],
        [0, 1, 0, 0, 0],
        [1, 0, 1, 1, 1],
        [0, 0, 0, 0, 0],
        [0, 1, 0, 0, 0],
    ]
    assert "run plays agent with the random team." in str(table)
    assert table.compare().row_labels == ["MADDPG", "IDDPG"]


@pytest.mark.medium
def test_one_policy_plays_both_sides_of_symmetric_task_with_outcome_rule():
    task = marl.Task("marl/sumo")
    entrants = {"red policy": make_untrained_policies(task, seed=0)["red"], "scripted": "scripted"}
    table = marl.crossplay(task, entrants, episodes=6)
    assert table.rule.name == "outcome"
    assert table.players == [table.names, table.names]
    assert table.wins.mean[1, 0] == table.losses.mean[0, 1] == 1
    assert table.ratings("blue")["scripted"] > table.ratings("blue")["red policy"]


def test_side_can_have_allied_groups():
    task = marl.Task(BiddingGame, agent_names=("red_0", "redder_0", "blue_0"))
    sides = [["red", "redder"], "blue"]
    table = marl.crossplay(task, {"low": make_bidder(0.0), "high": make_bidder(2.0)}, episodes=4, sides=sides)
    assert set(table.payoff) == {"red", "redder", "blue", "red+redder"}
    assert table.ratings("redder") == table.ratings("red+redder")
    with pytest.raises(marl.UsageError, match="Specify the allies"):
        marl.crossplay(task, {"random": "random"})
    with pytest.raises(marl.UsageError, match=r"'partial'.*only red, but a side is red\+redder"):
        marl.crossplay(task, {"partial": {"red": "random"}}, sides=sides)


@pytest.mark.parametrize(
    ("task", "entrants", "options", "message"),
    [
        (ToyEnv, {"a": "random"}, {}, "one group, 'agent'"),
        (BiddingGame, {}, {}, "must be a dict"),
        (BiddingGame, {"a\n": "random"}, {}, "printable name"),
        (BiddingGame, {"a": "scripted"}, {}, "'a' cannot take part.*no scripted"),
        (BiddingGame, {"a": "randm"}, {}, "'a' cannot take part.*'randm'"),
        (BiddingGame, {"a": {"rde": "random"}}, {}, "no group 'rde'"),
        (BiddingGame, {"a": {"red": "random"}}, {}, "No entrant can play blue"),
        (BiddingGame, {"a": lambda observation: observation[0]}, {}, "'a' cannot take part.*must return shape"),
        (BiddingGame, {"a": make_bidder(float("nan"))}, {}, "'a' cannot take part.* NaN"),
        (BiddingGame, {"a": "random"}, {"sides": ["red", "red"]}, "exactly one side"),
        (BiddingGame, {"a": "random"}, {"sides": "red"}, "sides must be two"),
        (BiddingGame, {"a": "random"}, {"episodes": 0}, "episodes must be"),
        (BiddingGame, {"random": "random"}, {"labels": {"rando": "x"}}, "no entrant 'rando'"),
    ],
)
def test_invalid_argument_raises_usage_error(task, entrants, options, message):
    with pytest.raises(marl.UsageError, match=message):
        marl.crossplay(task, entrants, **options)


def test_incompatible_entrant_raises_before_any_file_is_written(tmp_path):
    entrants = {
        "two": make_untrained_policies(TAG_TASK, seed=0),
        "three": make_untrained_policies(marl.Task("vmas/simple_tag", num_adversaries=3), seed=0),
    }
    with pytest.raises(marl.UsageError, match=r"Entrant 'three' cannot take part.*does not fit group 'adversary'"):
        marl.crossplay(TAG_TASK, entrants, out=tmp_path)
    assert not list(tmp_path.iterdir())
