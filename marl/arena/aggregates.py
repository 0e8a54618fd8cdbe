"""Aggregate metrics over tasks, from Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

Every task has the same weight. The paper's percentile bootstrap undercovers with fewer than about ten runs, so the
confidence intervals differ from the paper's.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit
from scipy.stats import rankdata

from marl.arena.array_validation import FloatArray, check_values, to_float_array
from marl.arena.intervals import (
    UPPER_QUANTILE,
    Interval,
    compute_hc3_factor,
    compute_rate_interval,
    is_binary,
    make_unbounded_interval,
)
from marl.errors import UsageError

BOOTSTRAP_RESAMPLES = 2000


def interquartile_mean(scores: Sequence[ArrayLike], seed: int = 0) -> Interval:
    """Compute the interquartile mean (IQM): the mean of all scores without the lowest and the highest 25%.

    The number of trimmed runs is rounded down. The paper assumes the same number of runs on each task. Here a run's
    weight is inversely proportional to its task's run count, so missing runs on a hard task do not raise the IQM.

    The interval is a t interval on the standard error of a stratified bootstrap, which resamples runs within each task.
    It also covers the estimate with exactly 25% trimmed. If every score is 0 or 1, it is derived from the
    Clopper-Pearson interval of the success rate.

    Args:
        scores: For each task, the scores of its runs, of shape `[run]`.
        seed: The seed of the bootstrap.

    Returns:
        The IQM and its 95% interval. The bounds are infinite if a task has only one run.
    """
    task_scores = _validate_scores(scores)
    run_count = sum(map(len, task_scores))
    trim_fraction = run_count // 4 / run_count
    iqm = _compute_trimmed_mean(task_scores, trim_fraction)
    min_run_count = min(map(len, task_scores))
    if min_run_count < 2:
        return make_unbounded_interval(iqm)
    if is_binary(np.concatenate(task_scores)):
        success_rate = np.mean([runs.mean() for runs in task_scores])
        rate = compute_rate_interval(success_rate, games=len(task_scores) * min_run_count)
        # The IQM of scores that are 1 with probability p is 2p - 1/2, clipped to [0, 1].
        low, high = np.clip(2 * np.array([rate.low, rate.high]) - 0.5, 0, 1)
        return Interval(iqm, np.minimum(low, iqm), np.maximum(high, iqm))

    generator = np.random.default_rng(seed)
    resampled_scores = [generator.choice(runs, (BOOTSTRAP_RESAMPLES, len(runs))) for runs in task_scores]
    # Bessel's correction: the bootstrap divides the variance by n instead of n - 1.
    variance = _compute_trimmed_mean(resampled_scores, trim_fraction).var() * min_run_count / (min_run_count - 1)
    untrimmed_degrees = _estimate_degrees_of_freedom(task_scores)
    # Trimmed runs contribute no degrees of freedom, as in Yuen's test.
    degrees_of_freedom = max(untrimmed_degrees * (1 - 2 * trim_fraction), min(untrimmed_degrees, 2))
    half_width = stdtrit(degrees_of_freedom, UPPER_QUANTILE) * compute_hc3_factor(run_count) * np.sqrt(variance)
    exact_iqm = _compute_trimmed_mean(task_scores, trim_fraction=0.25)
    return Interval(iqm, np.minimum(iqm, exact_iqm) - half_width, np.maximum(iqm, exact_iqm) + half_width)


def probability_of_improvement(first: Sequence[ArrayLike], second: Sequence[ArrayLike], seed: int = 0) -> Interval:
    """Compute the probability that a run of `first` scores higher than a run of `second` on a random task.

    A tie counts as half. The interval is that of a win rate with one game per disjoint pair of runs, whose variance is
    an upper bound for any distribution of the scores (Birnbaum and Klose, 1957).

    Args:
        first: For each task, the scores of the first method's runs, of shape `[run]`.
        second: The scores of the second method, for the same tasks in the same order.
        seed: Unused, because the interval is not sampled.

    Returns:
        The probability and its 95% interval. The bounds are infinite if a method has only one run on a task.
    """
    task_count = len(first)
    if len(second) != task_count:
        raise UsageError(f"first and second must have scores on the same tasks, not on {task_count} and {len(second)}.")
    task_scores = _validate_scores([*first, *second])
    task_pairs = zip(task_scores[:task_count], task_scores[task_count:], strict=True)
    probability = np.mean([_compute_mann_whitney_fraction(*pair) for pair in task_pairs], axis=0)
    min_run_count = min(map(len, task_scores))
    if min_run_count < 2:
        return make_unbounded_interval(probability)
    _, low, high = compute_rate_interval(probability, games=task_count * min_run_count)
    return Interval(probability, low, high)


def _compute_trimmed_mean(task_scores: Sequence[FloatArray], trim_fraction: float) -> FloatArray:
    """Compute the task-weighted mean without `trim_fraction` of the weight at each end. Scores are `[..., run]`."""
    scores = np.concatenate(task_scores, axis=-1)
    run_counts = [runs.shape[-1] for runs in task_scores]
    weights = np.concatenate([np.full(count, 1 / count / len(task_scores)) for count in run_counts])
    order = scores.argsort(-1)
    cumulative_weights = weights[order].cumsum(-1).clip(trim_fraction, 1 - trim_fraction)
    trimmed_weights = np.diff(cumulative_weights, prepend=trim_fraction)
    return (np.take_along_axis(scores, order, axis=-1) * trimmed_weights).sum(-1) / (1 - 2 * trim_fraction)


def _compute_mann_whitney_fraction(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the Mann-Whitney U statistic of `first` divided by the number of pairs, from the rank sum."""
    first_ranks = rankdata(np.concatenate([first, second]))[: len(first)]
    return (first_ranks.mean() - (len(first) + 1) / 2) / len(second)


def _estimate_degrees_of_freedom(task_scores: Sequence[FloatArray]) -> float:
    """Return the Welch-Satterthwaite degrees of freedom, from each task's variance of the winsorized scores."""
    lower_quartile, upper_quartile = np.quantile(np.concatenate(task_scores), [0.25, 0.75])
    run_counts = np.array([len(runs) for runs in task_scores])
    variances = np.array([runs.clip(lower_quartile, upper_quartile).var(ddof=1) for runs in task_scores]) / run_counts
    if variances.max() <= 0:
        return float(run_counts.min() - 1)
    variance_fractions = variances / variances.sum()
    return float(1 / (variance_fractions**2 / (run_counts - 1)).sum())


def _validate_scores(scores: Sequence[ArrayLike]) -> list[FloatArray]:
    task_scores = [to_float_array("scores", runs) for runs in scores]
    if not task_scores or any(runs.ndim != 1 or not runs.size for runs in task_scores):
        raise UsageError("scores must contain a list for each task, with a number for each run, as in [[0.2, 0.4]].")
    check_values("scores", np.concatenate(task_scores))
    return task_scores
