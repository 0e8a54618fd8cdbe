"""Ratings from the score matrix of a tournament with two roles: Bradley-Terry (Elo), Nash averaging and alpha-rank.

`score[i, j]` is the win rate of row entrant `i` in the first role against column entrant `j` in the second, with a draw
counted as half a win. Each role is rated separately, so the matrix may be rectangular and its diagonal contains real
results. A higher rating is better in both roles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from marl.arena.array_validation import FloatArray, check_values, to_game_counts, to_matrix
from marl.arena.intervals import UPPER_QUANTILE
from marl.arena.markov_chain import compute_stationary_distribution
from marl.arena.nash_equilibrium import solve_max_entropy_equilibrium
from marl.errors import UsageError
from marl.training.standard_error import sum_by_cluster
from marl.validation import check_number

ELO_PER_LOGIT = 400 / np.log(10)
MAX_ENTRANTS = 128
"""The limit for each role. The memory use of `alpha_rank` and `find_reversal` is cubic in the number of entrants."""
MAX_POPULATION = 1_000_000
MAX_NEWTON_STEPS = 200
DEFAULT_PRIOR_DEVIATION = 1000.0
BOOTSTRAP_RESAMPLES = 100


def bradley_terry(
    score: ArrayLike, games: ArrayLike, *, prior_deviation: float = DEFAULT_PRIOR_DEVIATION
) -> tuple[FloatArray, FloatArray]:
    """Fit Bradley-Terry ratings on the Elo scale, by maximum a posteriori estimation.

    Row `i` beats column `j` with odds `10 ** ((row_ratings[i] - column_ratings[j]) / 400)`. The first role's advantage
    is fitted too: the mean row rating is half the advantage, and the mean column rating is its negative.

    Args:
        score: Win rates of shape `[row, column]`. Cells without games are ignored.
        games: The number of games: one count, or counts of shape `[row, column]`.
        prior_deviation: The standard deviation, in Elo points, of the normal prior on the advantage and on each rating
            relative to its role. The prior keeps the rating of an unbeaten entrant finite.

    Returns:
        `row_ratings` of shape `[row]` and `column_ratings` of shape `[column]`.
    """
    score, games = _validate_results(score, games)
    check_number("prior_deviation", prior_deviation, 1, 1_000_000)
    return _fit_bradley_terry(score, games, prior_deviation)


def _fit_bradley_terry(score: FloatArray, games: FloatArray, prior_deviation: float) -> tuple[FloatArray, FloatArray]:
    """Fit `bradley_terry` to each matrix in `score`, `[..., row, column]`, by a damped Newton method."""
    *batch_shape, row_count, column_count = score.shape
    # The parameters, in logits, are the row strengths, the column strengths and the first role's advantage.
    parameter_count = row_count + column_count + 1
    prior_precision = (ELO_PER_LOGIT / prior_deviation) ** 2

    def compute_logits(parameters: FloatArray) -> FloatArray:
        row_strengths = parameters[..., :row_count, None]
        column_strengths = parameters[..., None, row_count:-1]
        return row_strengths - column_strengths + parameters[..., -1:, None]

    def sum_by_parameter(cells: FloatArray) -> FloatArray:
        """Apply the transpose of the linear map `compute_logits`."""
        return np.concatenate([cells.sum(-1), -cells.sum(-2), cells.sum((-2, -1))[..., None]], axis=-1)

    parameters = np.zeros((*batch_shape, parameter_count))
    diagonal = range(parameter_count)
    for _ in range(MAX_NEWTON_STEPS):
        logits = compute_logits(parameters)
        win_probability = special.expit(logits)
        loss_probability = special.expit(-logits)
        logit_gradient = games * ((1 - score) * win_probability - score * loss_probability)
        gradient = sum_by_parameter(logit_gradient) + prior_precision * parameters
        curvature = games * win_probability * loss_probability
        curvature_sums = sum_by_parameter(curvature)
        hessian = np.zeros((*batch_shape, parameter_count, parameter_count))
        hessian[..., :row_count, row_count:-1] = -curvature
        hessian[..., :-1, -1] = curvature_sums[..., :-1]
        hessian += hessian.swapaxes(-1, -2)
        hessian[..., diagonal, diagonal] = abs(curvature_sums) + prior_precision
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        max_logit_change = abs(compute_logits(step)).max((-2, -1)).clip(1e-12)[..., None]
        # This damping always lowers a logistic loss (Bach 2010, "Self-concordant analysis for logistic regression").
        parameters -= step * np.log1p(max_logit_change) / max_logit_change
        if max_logit_change.max() < 1e-8:
            break
    row_ratings, column_ratings = np.split(ELO_PER_LOGIT * parameters[..., :-1], [row_count], axis=-1)
    row_mean = row_ratings.mean(-1, keepdims=True)
    column_mean = column_ratings.mean(-1, keepdims=True)
    advantage = ELO_PER_LOGIT * parameters[..., -1:] + row_mean - column_mean
    return row_ratings - row_mean + advantage / 2, column_ratings - column_mean - advantage / 2


def compute_rating_errors(points: FloatArray, clusters: ArrayLike | None = None) -> list[FloatArray]:
    """Bootstrap the half-width of the 95% interval of each Bradley-Terry rating, relative to its role's mean.

    Args:
        points: The first role's result, 1, 0.5 or 0, of shape `[row, column, game]`. Game `i` has the same initial
            state in every pairing.
        clusters: Cluster labels of shape `[game]`, equal for games that share a random draw. A cluster is resampled as
            a unit.

    Returns:
        Half-widths in Elo points, of shapes `[row]` and `[column]`. They are infinite if there is only one cluster.
    """
    row_count, column_count, game_count = points.shape
    cluster_points = sum_by_cluster(points, clusters)
    cluster_sizes = sum_by_cluster(np.ones(game_count), clusters)
    cluster_count = len(cluster_sizes)
    if cluster_count == 1:
        return [np.full(row_count, np.inf), np.full(column_count, np.inf)]

    generator = np.random.default_rng(0)
    counts = generator.multinomial(cluster_count, [1 / cluster_count] * cluster_count, BOOTSTRAP_RESAMPLES)
    # One extra cluster with a random result gives a nonzero error to a pairing that one side always won.
    extra_points = cluster_sizes.mean() * generator.integers(2, size=(BOOTSTRAP_RESAMPLES, row_count, column_count))
    resampled_points = np.moveaxis(cluster_points @ counts.T, -1, 0) + extra_points
    resampled_scores = resampled_points / (counts @ cluster_sizes + cluster_sizes.mean())[:, None, None]
    # Index 0 is the original sample, and the other indices are the resamples.
    scores = np.concatenate([points.mean(-1)[None], resampled_scores])
    role_ratings = _fit_bradley_terry(scores, np.array(float(game_count)), DEFAULT_PRIOR_DEVIATION)

    # The standard deviation has the degrees of freedom of the clusters or of the resamples, whichever are fewer.
    quantile = special.stdtrit(min(cluster_count, BOOTSTRAP_RESAMPLES) - 1, UPPER_QUANTILE)
    scale = quantile * np.sqrt(cluster_count / (cluster_count - 1))
    half_widths = []
    for ratings in role_ratings:
        # An error in the first role's advantage shifts all ratings of a role equally, and does not affect their order.
        centered = ratings - ratings.mean(1, keepdims=True)
        # Deviations from the estimate include the bootstrap's bias, which is large if a pairing is nearly always won.
        half_widths.append(scale * np.sqrt(np.square(centered[1:] - centered[0]).mean(0)))
    return half_widths


class NashAverage(NamedTuple):
    """The result of `nash_average`."""

    row_mixture: FloatArray
    """The equilibrium probability of each row entrant, of shape `[row]`."""
    column_mixture: FloatArray
    """The equilibrium probability of each column entrant, of shape `[column]`."""
    row_scores: FloatArray
    """Each row entrant's win rate against `column_mixture`."""
    column_scores: FloatArray
    """Each column entrant's win rate against `row_mixture`."""
    value: float
    """The first role's win rate at the equilibrium."""


def nash_average(score: ArrayLike) -> NashAverage:
    """Rate each entrant by its win rate against the other role's maximum-entropy Nash equilibrium mixture.

    This is agent-against-task Nash averaging (Balduzzi et al. 2018, "Re-evaluating Evaluation"), with two differences.
    Columns are not rescaled, because win rates have a common scale. Entrants with identical scores are merged and split
    their probability, because the entropy would otherwise favour the equilibria that contain a duplicated entrant.

    Args:
        score: Win rates of shape `[row, column]`, without missing cells.

    Returns:
        Both mixtures, each entrant's rating, and the game value.
    """
    score, _ = _validate_results(score, games=1)
    rounded = score.round(12)
    _, unique_rows, row_inverse, row_counts = np.unique(
        rounded, return_index=True, return_inverse=True, return_counts=True, axis=0
    )
    _, unique_columns, column_inverse, column_counts = np.unique(
        rounded, return_index=True, return_inverse=True, return_counts=True, axis=1
    )
    merged_rows, merged_columns = solve_max_entropy_equilibrium(score[np.ix_(unique_rows, unique_columns)])
    row_mixture = (merged_rows / row_counts)[row_inverse.ravel()]
    column_mixture = (merged_columns / column_counts)[column_inverse.ravel()]
    return NashAverage(
        row_mixture=row_mixture,
        column_mixture=column_mixture,
        row_scores=score @ column_mixture,
        column_scores=1 - row_mixture @ score,
        value=float(row_mixture @ score @ column_mixture),
    )


def alpha_rank(
    row_payoff: ArrayLike, column_payoff: ArrayLike, *, alpha: float | None = None, population: int = 50
) -> tuple[FloatArray, FloatArray]:
    """Compute two-population alpha-rank (Omidshafiei et al. 2019).

    The states of the Markov chain are the pairings. A mutant whose payoff is higher by `gain` takes over its role with
    the fixation probability `(1 - exp(-alpha * gain)) / (1 - exp(-population * alpha * gain))`.

    Args:
        row_payoff: The first role's payoffs, of shape `[row, column]`. For win rates, pass `score`.
        column_payoff: The second role's payoffs, of shape `[row, column]`. For win rates, pass `1 - score`.
        alpha: The selection intensity, which the paper sweeps. The default for each role is 100 divided by the range
            of its payoffs, which makes the result independent of their units.
        population: The population size of each role.

    Returns:
        The marginals of the stationary distribution, of shapes `[row]` and `[column]`.
    """
    row_payoff = _validate_matrix("row_payoff", row_payoff)
    column_payoff = _validate_matrix("column_payoff", column_payoff)
    if row_payoff.shape != column_payoff.shape:
        raise UsageError(
            "row_payoff and column_payoff must both be [row, column], but their shapes are "
            f"{row_payoff.shape} and {column_payoff.shape}."
        )
    check_values("row_payoff", row_payoff)
    check_values("column_payoff", column_payoff)
    check_number("population", population, 2, MAX_POPULATION, integer=True)
    if alpha is not None:
        check_number("alpha", alpha, 0)

    # State `row * column_count + column` is a pairing. A transition changes either the row or the column.
    row_count, column_count = row_payoff.shape
    row_transitions = sparse.kron(1 - np.eye(row_count), sparse.eye(column_count), format="csr")
    column_transitions = sparse.kron(sparse.eye(row_count), 1 - np.eye(column_count), format="csr")
    source, target = (row_transitions + column_transitions).nonzero()

    def compute_scaled_gain(payoff: FloatArray) -> FloatArray:
        intensity = 100 / max(np.ptp(payoff), 1e-9) if alpha is None else alpha
        return intensity * (payoff.ravel()[target] - payoff.ravel()[source])

    is_row_transition = source % column_count == target % column_count
    gain = np.where(is_row_transition, compute_scaled_gain(row_payoff), compute_scaled_gain(column_payoff))
    # The fixation probability is rate * exp(-barrier). The factors are kept separate because the second underflows.
    rate = special.exprel(-abs(gain)) / (population * special.exprel(-population * abs(gain)))
    barrier = (population - 1) * np.maximum(-gain, 0)
    stationary = compute_stationary_distribution(
        state_count=row_payoff.size, source=source, target=target, rate=rate, barrier=barrier
    ).reshape(row_payoff.shape)
    return stationary.sum(axis=1), stationary.sum(axis=0)


class Reversal(NamedTuple):
    """Two entrants of one role whose order depends on the opponent."""

    role: int
    """0 if the entrants are rows, and 1 if they are columns."""
    entrants: tuple[int, int]
    """The indices of the two entrants."""
    opponents: tuple[int, int]
    """For each entrant, the index of an opponent against which it has the higher win rate."""
    gap: float
    """The smaller of the two differences in win rate."""
    share: float
    """The fraction of all same-role pairs of entrants that have a reversal."""

    def note(self, row_names: Sequence[str], column_names: Sequence[str], roles: Sequence[str]) -> str:
        """Describe the reversal in one sentence.

        Args:
            row_names: The names of the row entrants.
            column_names: The names of the column entrants.
            roles: The names of the two roles.
        """
        names = (row_names, column_names)
        first, second = (names[self.role][index] for index in self.entrants)
        first_opponent, second_opponent = (names[1 - self.role][index] for index in self.opponents)
        return (
            f"One rating can mislead here: as {roles[self.role]}, {first} does better than {second} against "
            f"{first_opponent} but worse against {second_opponent}, by at least {self.gap:.0%} of games each way."
        )


def find_reversal(
    score: ArrayLike, games: ArrayLike, *, minimum_gap: float = 0.1, significance: float = 0.05
) -> Reversal | None:
    """Test for non-transitivity: find two entrants of one role whose order depends on the opponent.

    A scalar rating predicts the same order against every opponent, so no rating explains a reversal.

    Args:
        score: Win rates of shape `[row, column]`. Cells without games are ignored.
        games: The number of games: one count, or counts of shape `[row, column]`.
        minimum_gap: The difference in win rate that each of the two entrants must reach against some opponent.
        significance: The level of the two-proportion z-tests of those differences. It is Bonferroni-corrected, so it
            approximately bounds the false positive rate for a matrix of any size.

    Returns:
        The reversal with the largest gap, or `None` if there is none.
    """
    score, games = _validate_results(score, games)
    check_number("minimum_gap", minimum_gap, 0, 1)
    check_number("significance", significance, 0, 0.5, exclude_low=True)
    if min(score.shape) < 2:
        return None
    comparison_count = score.size * (sum(score.shape) - 2) / 2
    z_threshold = -special.ndtri(significance / 2 / comparison_count)
    # Both lists have one element per role.
    leads = [
        _compute_significant_leads(score, games, z_threshold),
        _compute_significant_leads(1 - score.T, games.T, z_threshold),
    ]
    gaps = [np.minimum(lead.max(axis=2), lead.max(axis=2).T) for lead in leads]
    # The tolerance accepts a gap such as 0.6 - 0.5, which rounds to slightly less than 0.1.
    reversed_pair_count = sum(np.count_nonzero(gap > max(minimum_gap - 1e-9, 0)) for gap in gaps)
    if not reversed_pair_count:
        return None
    role = int(gaps[1].max() > gaps[0].max())
    first, second = divmod(int(gaps[role].argmax()), score.shape[role])
    pair_count = sum(size * (size - 1) for size in score.shape)
    return Reversal(
        role=role,
        entrants=(first, second),
        opponents=(int(leads[role][first, second].argmax()), int(leads[role][second, first].argmax())),
        gap=float(gaps[role].max()),
        share=float(reversed_pair_count / pair_count),
    )


def _compute_significant_leads(score: FloatArray, games: FloatArray, z_threshold: float) -> FloatArray:
    """Return `score[row] - score[other]` as `[row, other, column]`, or 0 where its z-score is below `z_threshold`."""
    lead = score[:, None] - score
    wins = score * games
    pooled_games = games[:, None] + games
    pooled_wins = wins[:, None] + wins
    # The test of z**2 is cross-multiplied, to avoid 0 / 0 in cells without games or with only wins or only losses.
    numerator = lead**2 * games[:, None] * games * pooled_games
    is_significant = numerator > z_threshold**2 * pooled_wins * abs(pooled_games - pooled_wins)
    return np.where(is_significant & (lead > 0), lead, 0)


def _validate_matrix(name: str, values: ArrayLike) -> FloatArray:
    matrix = to_matrix(name, values)
    check_number(f"The number of entrants on each side of {name}", max(matrix.shape), 1, MAX_ENTRANTS, integer=True)
    return matrix


def _validate_results(score: ArrayLike, games: ArrayLike) -> tuple[FloatArray, FloatArray]:
    """Return `score` and `games` as `[row, column]` arrays. The score of a cell without games becomes 0.5."""
    score = _validate_matrix("score", score)
    games = to_game_counts(games, score.shape)
    check_values("score", score[games > 0], low=0, high=1)
    return np.where(games > 0, score, 0.5), games
