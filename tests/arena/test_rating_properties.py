"""Invariants of the ratings, on seeded random score matrices that include degenerate cases."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from marl.arena.ratings import ELO_PER_LOGIT, MAX_ENTRANTS, alpha_rank, bradley_terry, find_reversal, nash_average
from marl.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SCORE_SAMPLERS = {
    "uniform": lambda generator, shape: generator.random(shape),
    "wins and losses": lambda generator, shape: generator.integers(0, 2, shape).astype(float),
    "with draws": lambda generator, shape: generator.integers(0, 3, shape) / 2,
    "constant": lambda generator, shape: np.full(shape, generator.choice([0, 0.5, 1])),
    "equal rows": lambda generator, shape: np.tile(generator.random(shape[1]), (shape[0], 1)),
    "total order": lambda generator, shape: 1.0 * (generator.random((shape[0], 1)) > generator.random(shape[1])),
    "saturated": lambda generator, shape: generator.binomial(200, 0.995, shape) / 200,
}
RATING_FUNCTIONS = {
    "elo": lambda score: bradley_terry(score, games=200),
    "nash scores": lambda score: nash_average(score)[2:4],
    "nash mixture": lambda score: nash_average(score)[:2],
    "alpha-rank": lambda score: alpha_rank(score, 1 - score),
}
"""Each returns the ratings of the rows and of the columns."""
TOLERANCES = {"elo": 0.05, "nash scores": 1e-5, "nash mixture": 1e-4, "alpha-rank": 1e-7}


@pytest.fixture(
    params=[
        pytest.param(range(2), id="seeds 0-1"),
        pytest.param(range(2, 10), id="seeds 2-9", marks=pytest.mark.slow),
    ]
)
def cases(request):
    """A `(score, generator)` for each sampler and seed. Each role has 1 to 7 entrants."""
    result = []
    for sampler_index, sample_score in enumerate(SCORE_SAMPLERS.values()):
        for seed in request.param:
            generator = np.random.default_rng([seed, sampler_index])
            result.append((sample_score(generator, tuple(generator.integers(1, 8, 2))), generator))
    return result


@pytest.mark.parametrize("method", RATING_FUNCTIONS)
def test_ratings_are_equivariant_to_permutation_and_role_swap(method, cases):
    compute_ratings = RATING_FUNCTIONS[method]
    for score, generator in cases:
        row_ratings, column_ratings = compute_ratings(score)
        assert np.isfinite([*row_ratings, *column_ratings]).all()
        row_order, column_order = map(generator.permutation, score.shape)
        actual = compute_ratings(1 - score[row_order][:, column_order].T)
        expected = [*column_ratings[column_order], *row_ratings[row_order]]
        assert_allclose(np.concatenate(actual), expected, atol=TOLERANCES[method])


@pytest.mark.parametrize("method", ["elo", "nash scores", "alpha-rank"])
def test_duplicate_ties_with_original_and_dominated_entrant_is_not_higher(method, cases):
    for score, generator in cases:
        dominated_row = score[0] * generator.random(score.shape[1])
        row_ratings, _ = RATING_FUNCTIONS[method](np.vstack([score, score[0], dominated_row]))
        assert row_ratings[-2] == pytest.approx(row_ratings[0], abs=TOLERANCES[method])
        assert row_ratings[-1] <= row_ratings[0] + TOLERANCES[method]


def test_nash_mixtures_are_an_equilibrium_invariant_to_duplicates_and_affine_maps(cases):
    for score, generator in cases:
        result = nash_average(score)
        for mixture, scores, value in [
            (result.row_mixture, result.row_scores, result.value),
            (result.column_mixture, result.column_scores, 1 - result.value),
        ]:
            assert mixture.min() >= 0
            assert mixture.sum() == pytest.approx(1)
            assert scores.max() == pytest.approx(value, abs=1e-6)
            assert_allclose(scores[mixture > 1e-6], value, atol=1e-6)
        rows, columns = ([*range(size), *generator.integers(size, size=3)] for size in score.shape)
        scale, shift = generator.uniform(0.2, 0.5, 2)
        transformed = nash_average(shift + scale * score[rows][:, columns])
        assert_allclose(transformed.row_scores, shift + scale * result.row_scores[rows], atol=1e-5)
        assert transformed.value == pytest.approx(shift + scale * result.value, abs=1e-6)


def test_alpha_rank_matches_dense_stationary_distribution(cases):
    for row_payoff, generator in cases:
        column_payoff = generator.random(row_payoff.shape)
        rows, columns = np.indices(row_payoff.shape).reshape(2, -1)
        is_same_row = rows[:, None] == rows
        is_same_column = columns[:, None] == columns
        row_gain = 0.1 * (row_payoff.ravel() - row_payoff.ravel()[:, None])
        column_gain = 0.1 * (column_payoff.ravel() - column_payoff.ravel()[:, None])
        gain = np.where(is_same_column, row_gain, column_gain) + 1e-13
        rates = (is_same_row ^ is_same_column) * np.expm1(-gain) / np.expm1(-50 * gain)
        balance_equations = np.vstack([(rates - np.diag(rates.sum(1))).T, np.ones(row_payoff.size)])
        stationary = np.linalg.lstsq(balance_equations, np.eye(row_payoff.size + 1)[-1])[0].reshape(row_payoff.shape)
        actual = alpha_rank(row_payoff + generator.normal(), column_payoff + generator.normal(), alpha=0.1)
        assert_allclose(np.concatenate(actual), [*stationary.sum(1), *stationary.sum(0)], atol=1e-7)


def test_bradley_terry_recovers_true_ratings_from_noisy_incomplete_results():
    for seed in range(40):
        generator = np.random.default_rng(seed)
        true_rows, true_columns = (generator.uniform(-250, 250, size) for size in generator.integers(1, 9, 2))
        games = 20_000 * (generator.random((len(true_rows), len(true_columns))) < 0.7)
        # The first row and column connect all entrants.
        games[0] = 20_000
        games[:, 0] = 20_000
        true_differences = true_rows[:, None] - true_columns
        score = generator.binomial(games, expit(true_differences / ELO_PER_LOGIT)) / games.clip(1)
        row_ratings, column_ratings = bradley_terry(score, games)
        assert_allclose(row_ratings[:, None] - column_ratings, true_differences, atol=25)
        assert row_ratings.mean() + column_ratings.mean() == pytest.approx(0, abs=1e-6)


def test_reversal_gap_matches_scores_and_is_invariant_to_permutation(cases):
    reversal_count = 0
    for score, generator in cases:
        row_order, column_order = map(generator.permutation, score.shape)
        reversal = find_reversal(score, games=200)
        permuted = find_reversal(1 - score[row_order][:, column_order].T, games=200)
        assert (reversal is None) == (permuted is None)
        if reversal is not None:
            reversal_count += 1
            assert (permuted.gap, permuted.share) == pytest.approx((reversal.gap, reversal.share))
            first, second = reversal.entrants
            role_score = 1 - score.T if reversal.role else score
            leads = (role_score[first] - role_score[second])[list(reversal.opponents)] * [1, -1]
            assert leads.min() == pytest.approx(reversal.gap)
    assert reversal_count > 0


@pytest.mark.parametrize("function", [*RATING_FUNCTIONS.values(), lambda score: find_reversal(score, games=1)])
def test_too_many_entrants_raise_usage_error(function):
    with pytest.raises(UsageError, match=f"entrants on each side .* at most {MAX_ENTRANTS}"):
        function(np.zeros((2, MAX_ENTRANTS + 1)))
