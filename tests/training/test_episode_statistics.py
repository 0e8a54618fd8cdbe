"""The episode lengths, returns and win rates in the training log."""

import pytest

import marl
from tests.support.small_configs import train_short_run
from tests.support.toy_envs import ToyEnv
from tests.support.toy_scenarios import Counting

NO_UPDATES = marl.IPPO(hidden=(4,), rollout_frames=10_000)


class EarlyWins(ToyEnv):
    """Half of the episodes are won at step 2, and the others are lost at step 20."""

    def reset(self, seed=None, options=None):
        result = super().reset(seed)
        self.length = 2 if self.rng.random() < 0.5 else 20
        return result

    def info(self, agent):
        return {"outcome": 1.0 if self.length == 2 else -1.0}


def test_running_returns_survive_resets_of_other_envs():
    [row] = train_short_run(marl.Task(Counting, lengths=(3, 5, 7, 11)), frames=44, log_frames=44).metrics
    assert row["episodes"] == 7
    assert row["agent/return"] == pytest.approx((3 + 5 + 7 + 11) / 4)


@pytest.mark.medium
def test_short_log_interval_is_not_biased_towards_short_episodes(tmp_path):
    def train_and_get_win_rates(steps, out=None):
        run = train_short_run(EarlyWins, NO_UPDATES, frames=100 * steps, out=out, num_envs=100, log_frames=400)
        return {row["frames"] // 100: row["agent/win_rate"] for row in run.metrics if "agent/win_rate" in row}

    win_rates_by_step = train_and_get_win_rates(48)
    assert min(win_rates_by_step) == 20
    assert list(win_rates_by_step.values()) == pytest.approx([0.5] * 8, abs=0.15)
    # The per-env results are part of the checkpoint, so a resumed run logs win rates at once.
    train_and_get_win_rates(24, tmp_path)
    assert 28 in train_and_get_win_rates(28, tmp_path)


@pytest.mark.medium
@pytest.mark.parametrize("steps", [20, 30])
def test_first_log_row_is_not_biased_towards_short_episodes(steps):
    run = train_short_run(EarlyWins, NO_UPDATES, frames=250 * steps, num_envs=250, log_frames=250 * steps)
    assert run.metrics[0]["agent/win_rate"] == pytest.approx(0.5, abs=0.07)
    assert run.metrics[0]["length"] == pytest.approx(11, abs=1.3)
