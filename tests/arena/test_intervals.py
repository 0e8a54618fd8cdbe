"""Confidence intervals, compared with literal values and with SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from marl.arena.intervals import compare, compute_seed_interval, mean_interval, wilson_interval
from marl.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_mean_interval_is_student_t_over_last_axis():
    assert_allclose(mean_interval([1, 2, 3]), [2, -0.484138, 4.484138], atol=1e-6)
    samples = np.random.default_rng(0).normal(size=(2, 3, 5))
    assert_allclose(mean_interval(samples)[1:], stats.ttest_1samp(samples, 0, axis=-1).confidence_interval())


def test_mean_interval_is_infinite_for_one_sample_and_has_zero_width_for_equal_samples():
    assert mean_interval([7]) == (7, -np.inf, np.inf)
    assert mean_interval([7, 7]) == (7, 7, 7)


def test_wilson_interval_matches_scipy_and_contains_rate():
    for games in (1, 7, 30):
        rate, low, high = wilson_interval(np.arange(games + 1) / games, games)
        expected = [stats.binomtest(wins, games).proportion_ci(method="wilson") for wins in range(games + 1)]
        assert_allclose(np.transpose([low, high]), expected, atol=1e-12)
        assert ((low >= 0) & (low <= rate) & (rate <= high) & (high <= 1)).all()
    assert_allclose(wilson_interval(np.nan, 0)[1:], [0, 1], atol=1e-12)


def test_compare_pools_by_label_and_excludes_masked_cells():
    payoff = np.array([[np.nan, 1, 2], [3, 4, 5], [6, 7, 8]])
    result = compare(payoff, ["b", "a", "b"], ["b", "a", "b"], exclude=np.eye(3, dtype=bool))
    assert result.row_labels == result.column_labels == ["b", "a"]
    assert_allclose(result.mean, [[4, 4], [4, np.nan]])
    # The two cells of b against b come from one pair of runs, which gives no estimate of the variance.
    assert_array_equal(np.isinf(result.high), [[True, False], [False, False]])


def test_compare_against_one_opponent_is_the_interval_over_seeds():
    scores = np.array([1.0, 2, 4, 8, 9])
    result = compare(scores[:, None], ["ppo"] * 5, ["random"], resamples=50_000)
    assert_allclose(np.ravel(result[2:]), compute_seed_interval(scores), atol=0.05)


def test_compare_resamples_a_run_in_both_roles_together():
    strengths = np.array([0.0, 1, 5])
    labels = ["ppo"] * 3
    payoff = strengths[:, None] - strengths
    assert_allclose(compare(payoff, labels, labels)[2:], 0, atol=1e-12)
    assert_allclose(compare(payoff[::-1], labels, labels, row_runs="cba", column_runs="abc")[2:], 0, atol=1e-12)
    assert compare(payoff, labels, labels, row_runs="abc", column_runs="xyz").high > 1


def test_snapshots_of_one_run_do_not_narrow_the_interval():
    payoff = np.array([[1.0], [2], [6]])
    without_snapshots = compare(payoff, ["ppo"] * 3, ["random"])
    with_snapshots = compare(payoff.repeat(2, axis=0), ["ppo"] * 6, ["random"], row_runs="aabbcc", column_runs="r")
    assert_allclose(with_snapshots[2:], without_snapshots[2:])


def test_compare_is_seeded():
    payoff = np.random.default_rng(0).normal(size=(5, 7))
    first, repeated, other_seed = (compare(payoff, ["a"] * 5, ["b"] * 7, seed=seed).low for seed in (0, 0, 1))
    assert first == repeated != other_seed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mean_interval([]), "at least one value"),
        (lambda: mean_interval([1, np.nan]), "samples must be finite"),
        (lambda: wilson_interval(3, 10), "rate must be from 0 to 1"),
        (lambda: wilson_interval([0.5, 0.5], [1, 2, 3]), "games"),
        (lambda: compare([[1, 2]], ["a"], ["b"]), "1 column_labels"),
        (lambda: compare([[np.nan]], ["a"], ["b"]), "payoff must be finite"),
        (lambda: compare([[1]], ["a"], ["b"], exclude=[[1]]), "exclude must be booleans"),
        (lambda: compare([[1]], ["a"], ["b"], row_runs=[0]), "both row_runs and column_runs"),
        (lambda: compare([[1]], ["a"], ["b"], row_runs=[0, 1], column_runs=[0]), "2 row_runs"),
        (lambda: compare([[1]], ["a"], ["b"], resamples=1), "resamples"),
    ],
)
def test_invalid_argument_raises_usage_error(call, message):
    with pytest.raises(UsageError, match=message):
        call()
