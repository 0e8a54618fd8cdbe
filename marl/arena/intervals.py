"""95% confidence intervals of a mean over episodes, of a win rate, and of an algorithm's payoff over its runs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri, stdtrit

from marl.arena.array_validation import BoolArray, FloatArray, check_values, to_float_array, to_game_counts, to_matrix
from marl.errors import UsageError
from marl.training.standard_error import compute_standard_error
from marl.validation import check_number

UPPER_QUANTILE = 0.975
"""The upper quantile of a two-sided 95% interval."""
MAX_RESAMPLES = 100_000

type RunPair = tuple[Hashable, Hashable]
"""The runs of a cell's row entrant and column entrant."""


class Interval(NamedTuple):
    """An estimate and the bounds of its 95% confidence interval. All three have the same shape."""

    mean: FloatArray
    low: FloatArray
    high: FloatArray


class Comparison(NamedTuple):
    """Payoffs pooled by label, with 95% intervals.

    `mean`, `low` and `high` have shape `[row label, column label]`. Labels are in order of first appearance.
    """

    row_labels: list[str]
    column_labels: list[str]
    mean: FloatArray
    low: FloatArray
    high: FloatArray


def mean_interval(samples: ArrayLike, clusters: ArrayLike | None = None) -> Interval:
    """Compute Student's t interval of the mean over the last axis.

    Args:
        samples: Values of shape `[..., sample]`.
        clusters: Cluster labels of shape `[sample]`, equal for samples that share a random draw. If given, the
            interval uses the cluster-robust standard error.

    Returns:
        An interval of shape `[...]`. With only one sample or cluster, its bounds are infinite.
    """
    samples = to_float_array("samples", samples)
    if samples.ndim == 0 or samples.shape[-1] == 0:
        raise UsageError(f"samples needs at least one value on its last axis, but has shape {samples.shape}.")
    check_values("samples", samples)
    if clusters is not None and np.shape(clusters) != samples.shape[-1:]:
        raise UsageError(f"clusters must have shape {samples.shape[-1:]}, not {np.shape(clusters)}.")
    mean = samples.mean(axis=-1)
    standard_error, degrees_of_freedom = compute_standard_error(samples, clusters)
    half_width = stdtrit(degrees_of_freedom, UPPER_QUANTILE) * standard_error if degrees_of_freedom else np.inf
    return Interval(mean, mean - half_width, mean + half_width)


def compute_seed_interval(scores: FloatArray) -> Interval:
    """Compute the interval of the mean over a few seeds, whose scores need not be normally distributed.

    This is `mean_interval` widened by `compute_hc3_factor`. If every score is 0 or 1, it is `compute_rate_interval`
    instead, because the sample variance is zero when all seeds succeed or all fail.

    Args:
        scores: Values of shape `[..., seed]`.

    Returns:
        An interval of shape `[...]`.
    """
    mean, _, high = mean_interval(scores)
    seed_count = scores.shape[-1]
    if seed_count > 1 and is_binary(scores):
        return compute_rate_interval(mean, seed_count)
    half_width = (high - mean) * compute_hc3_factor(seed_count)
    return Interval(mean, mean - half_width, mean + half_width)


def compute_hc3_factor(run_count: int) -> float:
    """Return the ratio of the HC3 standard error of a mean (MacKinnon and White, 1985) to the usual standard error.

    Without this factor, a t interval over three uniformly distributed scores has only 92% coverage.
    """
    return (run_count / max(run_count - 1, 1)) ** 0.5


def is_binary(scores: FloatArray) -> bool:
    """Return whether every score is 0 or 1."""
    return bool(np.isin(scores, (0, 1)).all())


def make_unbounded_interval(mean: FloatArray) -> Interval:
    """Return `mean` with infinite bounds, for an estimate whose variance is unknown."""
    return Interval(mean, mean - np.inf, mean + np.inf)


def widen_interval(interval: Interval, half_width: float | FloatArray) -> Interval:
    """Add an independent error, whose 95% interval is plus or minus `half_width`, to `interval` in quadrature."""
    mean, low, high = interval
    return Interval(mean, mean - np.hypot(mean - low, half_width), mean + np.hypot(high - mean, half_width))


def compute_initial_state_error(samples: FloatArray, clusters: ArrayLike | None) -> float:
    """Compute the half-width of the 95% interval that the choice of initial states gives the mean of `samples`.

    All runs are evaluated on the same initial states, so the variance between runs does not include this error.

    Args:
        samples: Values of shape `[run, episode]`. A score from a training log is one episode, and has error 0.
        clusters: As in `mean_interval`, of shape `[episode]`.
    """
    if samples.shape[-1] == 1:
        return 0.0
    interval = mean_interval(samples.mean(0), clusters)
    return float(interval.high - interval.mean)


def compute_effective_games(points: FloatArray, clusters: ArrayLike | None) -> FloatArray:
    """Compute the number of independent games that would estimate the mean of `points` with the same precision.

    This is the effective sample size of Korn and Graubard (1998), adjusted for the degrees of freedom of the clusters.
    If all games have the same result, each cluster counts as one game.

    Args:
        points: Results in `[0, 1]`, of shape `[..., game]`.
        clusters: As in `mean_interval`, of shape `[game]`.

    Returns:
        The effective number of games, of shape `[...]`.
    """
    game_count = points.shape[-1]
    if clusters is None:
        return np.full(points.shape[:-1], float(game_count))
    standard_error, degrees_of_freedom = compute_standard_error(points, clusters)
    if not degrees_of_freedom:
        return np.ones(points.shape[:-1])
    variance = points.var(-1)
    sample_size = np.where(variance > 0, variance / np.maximum(standard_error**2, 1e-300), 0)
    adjustment = (ndtri(UPPER_QUANTILE) / stdtrit(degrees_of_freedom, UPPER_QUANTILE)) ** 2
    cluster_count = degrees_of_freedom + 1
    return np.clip(sample_size * adjustment, cluster_count, game_count)


def compute_rate_interval(rate: ArrayLike, games: ArrayLike) -> Interval:
    """Compute the exact Clopper-Pearson interval of a win rate. Its coverage is at least 95% for any rate and count.

    Args:
        rate: Win rates in `[0, 1]`, of any shape. Counting draws as half a win makes the interval conservative.
        games: The number of games: one count, or one per rate. Zero games give the interval `[0, 1]`.

    Returns:
        An interval with the shape of `rate`.
    """
    rate, games = _validate_rate(rate, games)
    filled_rate = np.where(games > 0, rate, 0.5)

    def compute_lower_bound(successes: FloatArray) -> FloatArray:
        beta_quantile = betaincinv(successes, games - successes + 1, 1 - UPPER_QUANTILE)
        # Indexing with () converts a 0-dimensional array to a scalar.
        return np.where(successes > 0, beta_quantile, 0)[()]

    low = compute_lower_bound(filled_rate * games)
    high = 1 - compute_lower_bound((1 - filled_rate) * games)
    return Interval(rate, low, high)


def wilson_interval(rate: ArrayLike, games: ArrayLike) -> Interval:
    """Compute the Wilson score interval of a win rate.

    It is narrower than `compute_rate_interval`, and its coverage falls to 84% for rates near 0 or 1.

    Args:
        rate: Win rates in `[0, 1]`, of any shape. Counting draws as half a win makes the interval conservative.
        games: The number of games: one count, or one per rate. Zero games give the interval `[0, 1]`.

    Returns:
        An interval with the shape of `rate`.
    """
    rate, games = _validate_rate(rate, games)
    filled_rate = np.where(games > 0, rate, 0.5)
    z = ndtri(UPPER_QUANTILE)
    center = (games * filled_rate + z**2 / 2) / (games + z**2)
    half_width = z * np.sqrt(games * filled_rate * (1 - filled_rate) + z**2 / 4) / (games + z**2)
    # Without clipping, rounding error could exclude a rate of 0 or 1 from its own interval.
    low = np.clip(center - half_width, 0, filled_rate)
    high = np.clip(center + half_width, filled_rate, 1)
    return Interval(rate, low, high)


def compare(
    payoff: ArrayLike,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    *,
    exclude: ArrayLike | None = None,
    row_runs: Sequence[Hashable] | None = None,
    column_runs: Sequence[Hashable] | None = None,
    resamples: int = 2000,
    seed: int = 0,
) -> Comparison:
    """Pool a payoff matrix by label, such as the algorithm, with a bootstrap over the runs of each label.

    A percentile bootstrap over three or five runs undercovers severely. The result is therefore a t interval on the
    larger of the bootstrap and jackknife standard errors, with the corrections of `compute_seed_interval`. A label with
    one run is held fixed.

    Args:
        payoff: A matrix of shape `[row, column]`.
        row_labels: The label of each row entrant.
        column_labels: The label of each column entrant.
        exclude: Booleans of shape `[row, column]`, true for the cells to omit.
        row_runs: The run of each row entrant. The entrants of one run are resampled together, in both roles. By
            default, row `i` and column `i` are one run if the label lists are equal; otherwise each entrant is a run.
        column_runs: The run of each column entrant. It is required if `row_runs` is given.
        resamples: The number of bootstrap resamples.
        seed: The seed of the bootstrap.

    Returns:
        The mean and interval of each pair of labels. A pair with only one pairing of runs has infinite bounds, and a
        pair whose cells are all excluded is NaN.
    """
    payoff = to_matrix("payoff", payoff)
    included = np.ones(payoff.shape, bool) if exclude is None else ~_validate_exclude(exclude, payoff.shape)
    check_values("payoff", payoff[included])
    check_number("resamples", resamples, 2, MAX_RESAMPLES, integer=True)
    check_number("seed", seed, 0, integer=True)
    row_labels = list(row_labels)
    column_labels = list(column_labels)
    if row_runs is None and column_runs is None:
        offset = 0 if row_labels == column_labels else len(row_labels)
        row_runs = range(len(row_labels))
        column_runs = range(offset, offset + len(column_labels))
    if row_runs is None or column_runs is None:
        raise UsageError("Pass both row_runs and column_runs, or neither.")
    _check_lengths("labels", (len(row_labels), len(column_labels)), payoff.shape)
    _check_lengths("runs", (len(row_runs), len(column_runs)), payoff.shape)

    counts = _resample_runs([*row_runs, *column_runs], row_labels + column_labels, resamples=resamples, seed=seed)
    row_counts, column_counts = np.split(counts, [len(row_labels)], axis=1)
    unique_row_labels = list(dict.fromkeys(row_labels))
    unique_column_labels = list(dict.fromkeys(column_labels))
    mean, low, high = np.full((3, len(unique_row_labels), len(unique_column_labels)), np.nan)
    for cell in np.ndindex(mean.shape):
        rows = [index for index, label in enumerate(row_labels) if label == unique_row_labels[cell[0]]]
        columns = [index for index, label in enumerate(column_labels) if label == unique_column_labels[cell[1]]]
        block = payoff[np.ix_(rows, columns)]
        block_mask = included[np.ix_(rows, columns)]
        run_pairs = [(row_runs[rows[i]], column_runs[columns[j]]) for i, j in np.argwhere(block_mask)]
        if not run_pairs:
            continue
        # In each resample, a cell's weight is the product of the counts of its row and its column.
        totals = (row_counts[:, rows] @ np.where(block_mask, block, 0) * column_counts[:, columns]).sum(axis=1)
        weights = (row_counts[:, rows] @ block_mask * column_counts[:, columns]).sum(axis=1)
        resampled_means = totals[weights > 0] / weights[weights > 0]
        mean[cell], low[cell], high[cell] = _compute_pooled_interval(resampled_means, block[block_mask], run_pairs)
    return Comparison(unique_row_labels, unique_column_labels, mean=mean, low=low, high=high)


def _resample_runs(runs: list[Hashable], labels: list[str], resamples: int, seed: int) -> FloatArray:
    """Return how often each resample contains each entrant's run, as `[resample, entrant]`.

    The bootstrap is stratified, so that each label keeps its number of runs.
    """
    labels_by_run = defaultdict(set)
    for run, label in zip(runs, labels, strict=True):
        labels_by_run[run].add(label)
    strata = defaultdict(list)
    for run, run_labels in labels_by_run.items():
        strata[frozenset(run_labels)].append(run)
    generator = np.random.default_rng(seed)
    counts_by_run: dict[Hashable, FloatArray] = {}
    for stratum in strata.values():
        counts = generator.multinomial(len(stratum), np.full(len(stratum), 1 / len(stratum)), resamples)
        counts_by_run.update(zip(stratum, counts.T.astype(float), strict=True))
    return np.stack([counts_by_run[run] for run in runs], axis=1)


def _compute_pooled_interval(resampled_means: FloatArray, payoffs: FloatArray, run_pairs: list[RunPair]) -> Interval:
    """Compute the interval of the mean of `payoffs`, which has one value for each of `run_pairs`."""
    mean = np.asarray(payoffs.mean())
    unordered_pairs = {frozenset(pair) for pair in run_pairs}
    if len(unordered_pairs) < 2 or len(resampled_means) < 2:
        return make_unbounded_interval(mean)
    # The degrees of freedom come from the role with fewer runs. A role with one run is fixed, and does not count.
    role_run_counts = [len(set(role_runs)) for role_runs in zip(*run_pairs, strict=True)]
    run_count = min(count for count in role_run_counts if count > 1)
    if is_binary(payoffs):
        return compute_rate_interval(mean, run_count)
    # Bessel's correction: the bootstrap divides the variance by n instead of n - 1.
    bootstrap_variance = resampled_means.var() * run_count / (run_count - 1)
    # The bootstrap underestimates the variance if each run's pairing with itself is excluded.
    variance = max(bootstrap_variance, _compute_jackknife_variance(payoffs, run_pairs))
    half_width = stdtrit(run_count - 1, UPPER_QUANTILE) * compute_hc3_factor(run_count) * variance**0.5
    return Interval(mean, mean - half_width, mean + half_width)


def _compute_jackknife_variance(payoffs: FloatArray, run_pairs: list[RunPair]) -> float:
    """Estimate the variance of the mean of `payoffs` by omitting one run at a time."""
    row_runs = dict.fromkeys(row_run for row_run, _ in run_pairs)
    column_runs = dict.fromkeys(column_run for _, column_run in run_pairs)
    variance = 0.0
    for run in row_runs | column_runs:
        remaining = payoffs[[run not in pair for pair in run_pairs]]
        run_count = len(row_runs if run in row_runs else column_runs)
        if remaining.size:
            variance += (run_count - 1) / run_count * (remaining.mean() - payoffs.mean()) ** 2
    return variance


def _validate_rate(rate: ArrayLike, games: ArrayLike) -> tuple[FloatArray, FloatArray]:
    rate = to_float_array("rate", rate)
    games = to_game_counts(games, rate.shape)
    check_values("rate", rate[games > 0], low=0, high=1)
    return rate, games


def _validate_exclude(exclude: ArrayLike, shape: tuple[int, ...]) -> BoolArray:
    mask = np.asarray(exclude)
    if mask.dtype != bool or mask.shape != shape:
        raise UsageError(f"exclude must be booleans of the payoff's shape {shape}, not {mask.dtype} of {mask.shape}.")
    return mask


def _check_lengths(suffix: str, lengths: tuple[int, int], shape: tuple[int, ...]) -> None:
    """Check the `lengths` of the arguments `row_SUFFIX` and `column_SUFFIX` against the payoff's `shape`."""
    if lengths != shape:
        raise UsageError(
            f"payoff has shape {shape}, but there are {lengths[0]} row_{suffix} and {lengths[1]} column_{suffix}. "
            "Pass one for each entrant."
        )
