"""Ratings, compared with closed-form solutions and with results recorded from OpenSpiel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

from marl.arena.ratings import alpha_rank, bradley_terry, find_reversal, nash_average
from marl.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROCK_PAPER_SCISSORS = np.array([[0.5, 0, 1], [1, 0.5, 0], [0, 1, 0.5]])
# The first entrant is the best predator (rows), and the second the best prey.
PREDATOR_PREY = np.array([[0.95, 0.8, 0.99], [0.8, 0.55, 0.9], [0.7, 0.4, 0.85]])
# Every column runs from 0 to 1, so OpenSpiel's rescaling of columns does not change this matrix.
OPENSPIEL_SCORE = np.array([[1, 0, 0.3, 1, 0], [0, 0.8, 1, 0.6, 0.7], [0.4, 1, 0, 0, 1]])


def sample_transitive_score(generator, shape, games):
    """Sample win rates from a Bradley-Terry model."""
    win_probability = expit(1 + generator.normal(size=(shape[0], 1)) - generator.normal(size=shape[1]))
    return generator.binomial(games, win_probability) / games


def sample_discrete_score(generator):
    """Sample a small matrix of wins, draws and losses, which often has many equilibria."""
    return generator.integers(0, 3, generator.integers(1, 7, 2)) / 2


def test_bradley_terry_recovers_true_ratings_and_splits_the_role_advantage():
    rows = np.array([450, 150])
    columns = np.array([-400, -200, -300])
    score = 1 / (1 + 10 ** ((columns - rows[:, None]) / 400))
    assert_allclose(np.concatenate(bradley_terry(score, 100_000)), [*rows, *columns], atol=0.1)


def test_bradley_terry_rating_of_unbeaten_entrant_is_finite_and_grows_with_games():
    leads = [np.subtract(*bradley_terry([[1, 1], [0.5, 0.5]], games)[0]) for games in (1, 200, 1_000_000)]
    assert 0 < leads[0] < leads[1] < leads[2] < 3000


def test_bradley_terry_with_missing_cells_is_equivariant_to_permutation_and_role_swap():
    generator = np.random.default_rng(0)
    for _ in range(10):
        games = generator.integers(0, 4, (5, 7)) * 50
        score = np.where(games > 0, sample_transitive_score(generator, (5, 7), games=50), np.nan)
        rows, columns = bradley_terry(score, games)
        row_order = generator.permutation(5)
        column_order = generator.permutation(7)
        swapped = bradley_terry(1 - score[row_order][:, column_order].T, games[row_order][:, column_order].T)
        assert_allclose(np.concatenate(swapped), [*columns[column_order], *rows[row_order]], atol=0.01)


def test_bradley_terry_weights_cells_by_game_count():
    rows, _ = bradley_terry([[0.6, 0], [0.4, 1]], [[1000, 1], [1000, 1]])
    assert rows[0] > rows[1]


def test_rock_paper_scissors_ties_in_every_rating():
    assert_allclose(bradley_terry(ROCK_PAPER_SCISSORS, 200), 0, atol=1e-6)
    assert_allclose(nash_average(ROCK_PAPER_SCISSORS)[:2], 1 / 3)
    assert_allclose(alpha_rank(ROCK_PAPER_SCISSORS, 1 - ROCK_PAPER_SCISSORS), 1 / 3)


def test_every_rating_ranks_dominant_entrant_first():
    score = PREDATOR_PREY
    for rows, columns in (bradley_terry(score, 200), nash_average(score)[2:4], alpha_rank(score, 1 - score)):
        assert (rows.argmax(), columns.argmax()) == (0, 1)


@pytest.mark.parametrize(
    ("score", "rows", "columns", "value"),
    [
        ([[0.9, 0.3], [0.2, 0.6]], [0.4, 0.6], [0.3, 0.7], 0.48),
        ([[1, 0], [0, 1], [0.2, 0.3]], [0.5, 0.5, 0], [0.5, 0.5], 0.5),
        (np.full((2, 3), 0.5), [1 / 2] * 2, [1 / 3] * 3, 0.5),
        (np.ones((2, 3)), [1 / 2] * 2, [1 / 3] * 3, 1),
        ([[0.7, 0.2, 0.2]], [1], [0, 0.5, 0.5], 0.2),
        ([[0]], [1], [1], 0),
        # Any (p, p, 1 - 2p) is an equilibrium.
        ([[1, 0], [0, 1], [0.5, 0.5]], [1 / 3] * 3, [0.5, 0.5], 0.5),
        # A probability above 0.2 on the second row would lose to the second column, so the mixture is not uniform.
        ([[0.5, 0.6], [0.5, 0.1]], [0.8, 0.2], [1, 0], 0.5),
    ],
)
def test_nash_average_matches_closed_form_equilibrium(score, rows, columns, value):
    result = nash_average(score)
    assert_allclose([*result.row_mixture, *result.column_mixture, result.value], [*rows, *columns, value], atol=1e-6)


@pytest.mark.medium
def test_nash_average_is_invariant_to_duplicates_and_permutation():
    generator = np.random.default_rng(0)
    for _ in range(60):
        score = sample_discrete_score(generator)
        row_order, column_order = (generator.permutation([*range(size), 0, 0]) for size in score.shape)
        original = nash_average(score)
        with_duplicates = nash_average(score[row_order][:, column_order])
        assert_allclose(with_duplicates.row_scores, original.row_scores[row_order], atol=1e-6)
        assert_allclose(with_duplicates.column_scores, original.column_scores[column_order], atol=1e-6)
        assert np.ptp(with_duplicates.row_mixture[row_order == 0]) == 0


@pytest.mark.medium
def test_no_entrant_exceeds_game_value_against_nash_mixture():
    generator = np.random.default_rng(1)
    matrices = [
        generator.random((30, 30)),
        generator.random((100, 100)),
        sample_transitive_score(generator, (100, 100), games=20),
    ]
    matrices += [sample_discrete_score(generator) for _ in range(30)]
    matrices += [generator.integers(0, 3, (15, 15)) / 3 + 1e-7 * generator.random((15, 15)) for _ in range(30)]
    for score in matrices:
        result = nash_average(score)
        for mixture in (result.row_mixture, result.column_mixture):
            assert mixture.min() >= 0
            assert mixture.sum() == pytest.approx(1)
        assert_allclose([result.row_scores.max(), 1 - result.column_scores.max()], result.value, atol=1e-6)


@pytest.mark.parametrize("alpha", [0, 0.01, 1, 100, 1e6])
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (5, 7), pytest.param((30, 30), marks=pytest.mark.medium)])
def test_alpha_rank_of_a_common_payoff_is_a_softmax(alpha, shape):
    payoff = np.random.default_rng(0).random(shape)
    stationary = softmax(49 * alpha * payoff)
    assert_allclose(
        np.concatenate(alpha_rank(payoff, payoff, alpha=alpha)), [*stationary.sum(1), *stationary.sum(0)], atol=1e-8
    )


def test_alpha_rank_is_exact_for_sinks_whose_exit_rates_underflow():
    payoff = np.diag([1, 1 + np.log(3) / 49e4])
    assert_allclose(alpha_rank(payoff, payoff, alpha=1e4), [[0.25, 0.75]] * 2, atol=1e-8)


def test_alpha_rank_of_battle_of_the_sexes_is_uniform():
    assert_allclose(alpha_rank([[3, 0], [0, 2]], [[2, 0], [0, 3]], alpha=1000), 0.5)


def test_default_alpha_rank_is_invariant_to_affine_maps_and_permutation():
    generator = np.random.default_rng(0)
    for _ in range(10):
        row_payoff, column_payoff = generator.random((2, 5, 7))
        rows, columns = alpha_rank(row_payoff, column_payoff)
        transformed = alpha_rank(column_payoff.T[::-1] / 1000, 900 * row_payoff.T[::-1] - 5)
        assert_allclose(np.concatenate(transformed), [*columns[::-1], *rows], atol=1e-8)
    assert_allclose(alpha_rank(np.ones((4, 4)), np.zeros((4, 4))), 0.25)


def test_nash_average_matches_openspiel():
    """OpenSpiel 2.0.2, ``nash_averaging_avt_matrix``. Its column scores are lower by one."""
    result = nash_average(OPENSPIEL_SCORE)
    assert_allclose(result.row_mixture, [0.39819004, 0.37104072, 0.23076923], atol=1e-6)
    assert_allclose(result.column_mixture, [0.41176471, 0.00000009, 0.26244343, 0, 0.32579176], atol=1e-6)
    assert_allclose(result.row_scores, 0.49049774, atol=1e-6)
    assert_allclose(result.column_scores, [0.50950226, 0.47239819, 0.50950226, 0.37918552, 0.50950226], atol=1e-6)


def test_alpha_rank_matches_openspiel():
    """OpenSpiel 2.0.2, the marginals of ``alpharank.compute`` with m=50."""
    rows, columns = alpha_rank(OPENSPIEL_SCORE, 1 - OPENSPIEL_SCORE)
    assert_allclose(rows, [0.36342145, 0.32741495, 0.3091636], atol=1e-8)
    assert_allclose(columns, [0.23342609, 0.16330905, 0.17755163, 0.23441519, 0.19129804], atol=1e-8)
    general_sum = [[0.2, 0.9, 0.4, 0.1, 0.7], [0.8, 0.3, 0.1, 0.5, 0.6], [0.5, 0.2, 0.9, 0.7, 0.3]]
    rows, columns = alpha_rank(OPENSPIEL_SCORE, general_sum, alpha=0.1)
    assert_allclose(rows, [0.28215654, 0.41518376, 0.3026597], atol=1e-8)
    assert_allclose(columns, [0.22680273, 0.18035774, 0.18301668, 0.16779045, 0.2420324], atol=1e-8)


def test_rock_paper_scissors_has_reversal_with_enough_games():
    assert find_reversal(ROCK_PAPER_SCISSORS, 2) is None
    reversal = find_reversal(ROCK_PAPER_SCISSORS, 200)
    names = ["rock", "paper", "scissors"]
    assert reversal.share == 1
    assert reversal.note(names, names, ["red", "blue"]) == (
        "One rating can mislead here: as red, rock does better than paper against scissors "
        "but worse against rock, by at least 50% of games each way."
    )


def test_reversal_in_second_role_names_column_entrants():
    reversal = find_reversal([[0.9, 0.7], [0.5, 0.5], [0.1, 0.4]], 1000)
    assert reversal == (1, (0, 1), (2, 0), pytest.approx(0.2), 1 / 4)
    note = reversal.note(["a", "b", "c"], ["x", "y"], ["chaser", "evader"])
    assert "as evader, x does better than y against c but worse against a" in note


def test_transitive_or_noisy_scores_have_no_reversal():
    generator = np.random.default_rng(0)
    total_order = (np.sign(np.arange(5)[:, None] - np.arange(5)) + 1) / 2
    for score in (total_order, PREDATOR_PREY, np.ones((2, 3)), [[0.5]], [[0, 1]], [[0.52, 0.48], [0.48, 0.52]]):
        assert find_reversal(score, 1_000_000) is None
    assert find_reversal([[1, np.nan], [0, 1]], [[200, 0], [200, 200]]) is None
    for games in (5, 200):
        for size in (3, 10, 30):
            assert find_reversal(sample_transitive_score(generator, (size, size), games), games) is None
            assert find_reversal(generator.binomial(games, 0.5, (size, size)) / games, games) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bradley_terry([0.5], 1), "one row and one column"),
        (lambda: bradley_terry([[1.5]], 1), "score must be from 0 to 1, but one is 1.5"),
        (lambda: bradley_terry([[0.5]], -1), "games"),
        (lambda: bradley_terry(np.ones((2, 2)), [1, 2]), "games must be one number or have shape"),
        (lambda: bradley_terry([[0.5]], 1, prior_deviation=0), "prior_deviation"),
        (lambda: nash_average([[np.nan]]), "score must be finite"),
        (lambda: nash_average([[1, 0], [1]]), "rectangular"),
        (lambda: alpha_rank(np.ones((2, 3)), np.ones((3, 2))), "shapes"),
        (lambda: alpha_rank([[1]], [[np.inf]]), "column_payoff must be finite"),
        (lambda: alpha_rank([[1]], [[1]], alpha=np.inf), "alpha"),
        (lambda: alpha_rank([[1]], [[1]], population=1), "population"),
        (lambda: find_reversal([[1]], 1, significance=0), "significance"),
    ],
)
def test_invalid_argument_raises_usage_error(call, message):
    with pytest.raises(UsageError, match=message):
        call()
