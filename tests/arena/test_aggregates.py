"""The interquartile mean and the probability of improvement."""

import numpy as np
import pytest
from scipy import stats

import marl
from marl.arena.aggregates import interquartile_mean, probability_of_improvement


def sample_integer_scores(generator):
    """Return scores with ties, for three tasks with 1 to 6 runs each."""
    return [generator.integers(0, 4, run_count) for run_count in generator.integers(1, 7, 3)]


def test_iqm_trims_a_quarter_at_each_end():
    assert interquartile_mean([[-90, 1, 2, 3], [0, 6, 7, 500]]).mean == pytest.approx(3)
    assert interquartile_mean([[1, 2, 6]]).mean == pytest.approx(3)


@pytest.mark.parametrize("shape", [(1, 5), (2, 3), (3, 7)])
def test_iqm_with_equal_run_counts_matches_scipy_trim_mean(shape):
    scores = np.random.default_rng(0).normal(size=shape)
    assert interquartile_mean(list(scores)).mean == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


def test_iqm_weights_tasks_equally_with_unequal_run_counts():
    assert interquartile_mean([[0, 0], [1, 1, 1, 1, 1, 1]]).mean == pytest.approx(0.5)


def test_iqm_bootstrap_is_stratified_by_task():
    assert tuple(interquartile_mean([[-1, -1, -1], [2, 2, 2]])) == pytest.approx((0.5, 0.5, 0.5))
    # Three runs are not trimmed, so the interval is approximately Student's t on the HC3 standard error.
    expected = stats.t.interval(0.95, 2, loc=3, scale=2 / 2**0.5)
    assert tuple(interquartile_mean([[1, 3, 5]])) == pytest.approx((3, *expected), abs=0.2)


def test_iqm_bounds_are_determined_by_seed():
    scores = list(np.random.default_rng(0).normal(size=(3, 7)))
    assert interquartile_mean(scores, seed=1) == interquartile_mean(scores, seed=1)
    assert interquartile_mean(scores, seed=1) != interquartile_mean(scores, seed=2)


def test_single_run_gives_infinite_bounds():
    assert tuple(interquartile_mean([[1], [2, 4]])) == (2, -np.inf, np.inf)
    assert tuple(probability_of_improvement([[1]], [[0, 2]])) == (0.5, -np.inf, np.inf)


def test_improvement_counts_ties_as_half_and_tasks_equally():
    # 2.5 of 6 pairs on the first task, and all 10 on the second.
    probability = probability_of_improvement([[1, 3], [7, 8, 9, 9, 9]], [[0, 3, 4], [1, 2]])
    assert probability.mean == pytest.approx((2.5 / 6 + 1) / 2)


def test_improvement_interval_of_three_separated_runs_contains_one_half():
    wilson_low = stats.binomtest(3, 3).proportion_ci(method="wilson").low
    probability = probability_of_improvement([[4, 5, 6]], [[1, 2, 3]])
    assert probability.mean == probability.high == 1
    assert probability.low <= wilson_low < 0.5


@pytest.mark.parametrize("scores", [[], [[]], [1, 2], [[1, np.nan]]])
def test_invalid_scores_raise_usage_error(scores):
    with pytest.raises(marl.UsageError, match="scores must"):
        interquartile_mean(scores)


def test_different_task_counts_raise_usage_error():
    with pytest.raises(marl.UsageError, match="not on 2 and 1"):
        probability_of_improvement([[1], [2]], [[1]])


def test_probability_of_improvement_matches_pairwise_definition():
    for seed in range(8):
        generator = np.random.default_rng(seed)
        first = sample_integer_scores(generator)
        second = sample_integer_scores(generator)
        mean_signs = [np.sign(np.subtract.outer(*task_pair)).mean() for task_pair in zip(first, second, strict=True)]
        assert probability_of_improvement(first, second).mean == pytest.approx((1 + np.mean(mean_signs)) / 2)


def test_iqm_is_equivariant_to_affine_maps_and_invariant_to_run_order():
    for seed in range(8):
        scores = sample_integer_scores(np.random.default_rng(seed))
        transformed = [3 * runs[::-1] - 7 for runs in scores]
        assert interquartile_mean(transformed).mean == pytest.approx(3 * interquartile_mean(scores).mean - 7)
