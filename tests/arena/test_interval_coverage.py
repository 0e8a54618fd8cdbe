"""Simulated experiments, in at least 93% of which each 95% interval must contain the true value."""

import numpy as np
import pytest
from scipy import special, stats

from marl.arena import aggregates
from marl.arena.intervals import (
    compare,
    compute_effective_games,
    compute_rate_interval,
    compute_seed_interval,
    mean_interval,
)
from marl.arena.ratings import ELO_PER_LOGIT, bradley_terry, compute_rating_errors
from marl.reports.study.final_scores import FinalScores
from marl.reports.study.run_index import RunRecord

MIN_COVERAGE = 0.93
SEED_COUNTS = [3, 5, 10]
SIMULATED_SEED_COUNTS = [
    pytest.param(3, marks=pytest.mark.medium),
    pytest.param(5, marks=pytest.mark.slow),
    pytest.param(10, marks=pytest.mark.slow),
]
"""For simulations that cannot be vectorised. The smallest count is the hardest case."""


def compute_coverage(interval, true_value):
    """Return the fraction of the intervals in the arrays of `interval` that contain `true_value`."""
    return np.mean((interval.low <= true_value) & (true_value <= interval.high))


def simulate_coverage(sample_interval, true_value, repetitions=1000):
    """Return the coverage of the intervals that `sample_interval(generator)` returns."""
    generator = np.random.default_rng(0)
    return np.mean([compute_coverage(sample_interval(generator), true_value) for _ in range(repetitions)])


@pytest.mark.parametrize("seed_count", SIMULATED_SEED_COUNTS)
@pytest.mark.parametrize("seed_std", [0.01, 1.0])
def test_coverage_of_mean_score_with_common_initial_states(seed_count, seed_std):
    def sample_interval(generator):
        returns = seed_std * generator.normal(size=(seed_count, 1)) + 3 * generator.normal(size=50)
        returns_by_run = {RunRecord(directory="", method="PPO"): run_returns for run_returns in returns}
        return FinalScores(metric=None, returns=returns_by_run, description="").compute_interval("PPO")

    assert simulate_coverage(sample_interval, true_value=0) >= MIN_COVERAGE


@pytest.mark.parametrize("seed_count", SIMULATED_SEED_COUNTS)
@pytest.mark.parametrize(
    "task_means",
    [[0], [0, 1, 3], *(pytest.param(means, marks=pytest.mark.slow) for means in ([0, 0, 0], [0, 10, 30]))],
    ids=str,
)
def test_coverage_of_interquartile_mean(seed_count, task_means, monkeypatch):
    monkeypatch.setattr(aggregates, "BOOTSTRAP_RESAMPLES", 200)
    means = np.array(task_means)[:, None]
    true_value = stats.trim_mean(means + stats.norm.ppf(np.linspace(0, 1, 10_001)[1:-1]), 0.25, axis=None)

    def sample_interval(generator):
        return aggregates.interquartile_mean(list(means + generator.normal(size=(len(means), seed_count))))

    assert simulate_coverage(sample_interval, true_value, repetitions=500) >= MIN_COVERAGE


@pytest.mark.parametrize("seed_count", SIMULATED_SEED_COUNTS)
@pytest.mark.parametrize(("mean_difference", "second_std"), [(0, 1), (1, 1), (3, 1), (1, 0)])
def test_coverage_of_probability_of_improvement(seed_count, mean_difference, second_std):
    def sample_interval(generator):
        first, second = generator.normal(size=(2, 1, seed_count))
        return aggregates.probability_of_improvement(list(first + mean_difference), list(second * second_std))

    true_value = stats.norm.cdf(mean_difference / np.hypot(1, second_std))
    assert simulate_coverage(sample_interval, true_value, repetitions=400) >= MIN_COVERAGE


@pytest.mark.parametrize("seed_count", SIMULATED_SEED_COUNTS)
def test_coverage_of_pooled_payoff_without_same_run_pairings(seed_count):
    def sample_interval(generator):
        row_effects, column_effects = generator.normal(size=(2, seed_count))
        payoff = row_effects[:, None] + column_effects + 0.3 * generator.normal(size=(seed_count, seed_count))
        labels = ["PPO"] * seed_count
        return compare(payoff, labels, labels, exclude=np.eye(seed_count, dtype=bool), resamples=200)

    assert simulate_coverage(sample_interval, true_value=0) >= MIN_COVERAGE


@pytest.mark.medium
def test_coverage_of_pooled_payoff_of_different_algorithms():
    def sample_interval(generator):
        payoff = generator.normal(size=(3, 1)) + 0.3 * generator.normal(size=3) + 0.1 * generator.normal(size=(3, 3))
        return compare(payoff, ["a"] * 3, ["b"] * 3, resamples=200)

    assert simulate_coverage(sample_interval, true_value=0, repetitions=300) > MIN_COVERAGE


@pytest.mark.parametrize("cluster_count", [*SEED_COUNTS, 25])
def test_coverage_of_clustered_mean_and_win_rate(cluster_count):
    generator = np.random.default_rng(0)
    clusters = np.arange(cluster_count).repeat(8)
    returns = generator.normal(size=(4000, cluster_count))[:, clusters] + generator.normal(size=(4000, len(clusters)))
    wins = (returns > -1).astype(float)
    win_rate = compute_rate_interval(wins.mean(-1), compute_effective_games(wins, clusters))
    assert compute_coverage(mean_interval(returns, clusters), true_value=0) >= MIN_COVERAGE
    assert compute_coverage(win_rate, true_value=stats.norm.cdf(0.5**0.5)) >= MIN_COVERAGE


def test_exact_coverage_of_win_rate_of_independent_games():
    rates = np.linspace(0, 1, 1001)[:, None]
    for game_count in [*range(1, 51), 100, 200]:
        win_counts = np.arange(game_count + 1)
        _, low, high = compute_rate_interval(win_counts / game_count, game_count)
        coverage = (stats.binom.pmf(win_counts, game_count, rates) * ((low <= rates) & (rates <= high))).sum(1)
        assert coverage.min() >= 0.95, game_count


@pytest.mark.parametrize("seed_count", SEED_COUNTS)
def test_coverage_of_mean_of_uniform_scores(seed_count):
    scores = np.random.default_rng(0).uniform(-1, 1, (20_000, seed_count))
    assert compute_coverage(compute_seed_interval(scores), true_value=0) >= MIN_COVERAGE


@pytest.mark.parametrize(("seed_count", "log_normal_coverage", "bimodal_coverage"), [(3, 0.87, 0.75), (5, 0.85, 0.94)])
def test_documented_undercoverage_of_skewed_and_bimodal_scores(seed_count, log_normal_coverage, bimodal_coverage):
    generator = np.random.default_rng(0)
    shape = (50_000, seed_count)
    log_normal = compute_seed_interval(generator.lognormal(size=shape))
    bimodal = compute_seed_interval(generator.choice([-10, 10], shape) + generator.normal(size=shape))
    assert compute_coverage(log_normal, true_value=np.exp(0.5)) == pytest.approx(log_normal_coverage, abs=0.006)
    assert compute_coverage(bimodal, true_value=0) == pytest.approx(bimodal_coverage, abs=0.006)


@pytest.mark.parametrize("seed_count", SEED_COUNTS)
def test_exact_coverage_of_binary_scores(seed_count):
    rates = np.linspace(0, 1, 201)
    true_iqm = np.clip(2 * rates - 0.5, 0, 1)
    coverage = np.zeros((3, len(rates)))
    for success_count in range(seed_count + 1):
        scores = (np.arange(seed_count) < success_count).astype(float)
        cases = [
            (compute_seed_interval(scores), rates),
            (compare(scores[:, None], ["PPO"] * seed_count, ["random"], resamples=20), rates),
            (aggregates.interquartile_mean([scores]), true_iqm),
        ]
        is_covered = [
            (np.ravel(interval.low) <= true_values) & (true_values <= np.ravel(interval.high))
            for interval, true_values in cases
        ]
        coverage += stats.binom.pmf(success_count, seed_count, rates) * np.array(is_covered)
    assert coverage.min() >= MIN_COVERAGE


@pytest.mark.parametrize(
    ("cluster_count", "cluster_size", "strength_gap"),
    [
        pytest.param(10, 8, 3.0, marks=pytest.mark.medium),
        pytest.param(100, 1, 0.3, marks=pytest.mark.slow),
        pytest.param(10, 8, 0.3, marks=pytest.mark.slow),
        pytest.param(100, 1, 3.0, marks=pytest.mark.slow),
        *(
            pytest.param(cluster_count, cluster_size, strength_gap, marks=pytest.mark.slow)
            for cluster_count, cluster_size in [(3, 8), (5, 8), (10, 1)]
            for strength_gap in (0.3, 3.0)
        ),
    ],
)
def test_coverage_of_elo_ratings(cluster_count, cluster_size, strength_gap):
    generator = np.random.default_rng(0)
    strengths = strength_gap * np.array([-1.0, 0.0, 1.0])
    thresholds = stats.norm.ppf(special.expit(strengths[:, None] - strengths))[..., None]
    clusters = np.arange(cluster_count).repeat(cluster_size)
    is_covered = []
    for _ in range(300):
        # Each cluster has one random effect on all pairings, and another on each row entrant.
        cluster_effects = generator.normal(size=cluster_count) + generator.normal(size=(3, 1, cluster_count))
        noise = (cluster_effects[..., clusters] + generator.normal(size=(3, 3, len(clusters)))) / 3**0.5
        points = (noise < thresholds).astype(float)
        ratings = np.array(bradley_terry(points.mean(-1), games=len(clusters)))
        errors = ratings - ratings.mean(1, keepdims=True) - ELO_PER_LOGIT * strengths
        is_covered.append(abs(errors) <= compute_rating_errors(points, clusters))
    coverage_by_role = np.mean(is_covered, axis=(0, 2))
    assert coverage_by_role.min() >= MIN_COVERAGE
