"""The ratings and comparisons of a tournament's table."""

import pytest
import torch

import marl
from tests.support.tournaments import BiddingGame, make_bidder, make_untrained_run


def test_rock_paper_scissors_has_equal_ratings_and_a_cycle_note():
    entrants = {"rock": make_bidder(0.0), "paper": make_bidder(1.0), "scissors": make_bidder(2.0)}
    table = marl.crossplay(marl.Task(BiddingGame, noise_scale=0.0, cyclic=True), entrants, episodes=40, win=0)
    assert table.ratings("red") == pytest.approx(dict.fromkeys(entrants, 0), abs=1e-3)
    assert table.nash("blue") == pytest.approx(dict.fromkeys(entrants, 0.5))
    assert "One rating can mislead" in table.cycle_note
    assert table.cycle_note in str(table)


@pytest.mark.medium
def test_compare_pools_seeds_by_algorithm_without_same_run_pairings():
    task = marl.Task(BiddingGame)
    algorithms = {"maddpg": marl.MADDPG(hidden=(4,)), "iddpg": marl.IDDPG(hidden=(4,))}
    runs = {
        f"{name}-{seed}": make_untrained_run(task, algorithm, seed)
        for name, algorithm in algorithms.items()
        for seed in range(3)
    }
    table = marl.crossplay(task, runs, episodes=8)
    assert torch.equal(table.trained_together, torch.eye(6, dtype=torch.bool))
    torch.testing.assert_close(table.wins.mean + table.draws.mean + table.losses.mean, torch.ones(6, 6))
    assert ((table.margin.low < table.margin.mean) & (table.margin.mean < table.margin.high)).all()
    assert all(0 < error < 1000 for error in table.rating_errors("red").values())

    comparison = table.compare("red")
    maddpg_payoff = table.payoff["red"][:3, :3]
    off_diagonal_mean = (maddpg_payoff.sum() - maddpg_payoff.trace()).item() / 6
    assert comparison.row_labels == comparison.column_labels == ["MADDPG", "IDDPG"]
    assert comparison.mean[0, 0] == pytest.approx(off_diagonal_mean, abs=1e-6)
    assert comparison.mean[0, 1] == pytest.approx(table.payoff["red"][:3, 3:].mean().item())
    assert (comparison.low < comparison.high).all()
    assert "by algorithm" in str(table)
    assert table.compare(labels={"iddpg-0": "custom"}).row_labels == ["MADDPG", "custom", "IDDPG"]


@pytest.mark.medium
def test_self_play_run_is_not_pooled_with_other_runs():
    task = marl.Task(BiddingGame)
    algorithm = marl.MADDPG(hidden=(4,))
    runs = {
        "default": make_untrained_run(task, algorithm),
        "self-play": make_untrained_run(task, algorithm, self_play=marl.SelfPlay()),
    }
    assert marl.crossplay(task, runs, episodes=2).compare().row_labels == ["MADDPG", "MADDPG with self-play"]


def test_cooperative_table_has_returns_but_no_ratings():
    task = marl.Task(BiddingGame, shared=True)
    runs = {
        f"lr {lr}": make_untrained_run(task, marl.MADDPG(hidden=(4,), lr=lr), seed)
        for seed, lr in enumerate((0.1, 0.2))
    }
    table = marl.crossplay(task, runs, episodes=4)
    assert table.cooperative
    assert "partners from different runs earn" in str(table)
    assert "Elo" not in str(table) + table._repr_html_()
    assert table.compare("red").row_labels == ["MADDPG (lr=0.1)", "MADDPG (lr=0.2)"]
    with pytest.raises(marl.UsageError, match="are partners"):
        table.ratings("red")
