"""Compares the methods of a study over all tasks, by interquartile mean and probability of improvement."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from marl.arena.aggregates import interquartile_mean, probability_of_improvement
from marl.arena.intervals import Interval, widen_interval
from marl.formatting import pluralize
from marl.reports.study.final_scores import FinalScores, TaskResults
from marl.reports.study.run_index import RunIndex, RunRecord, group_by_method

MAX_PAIRWISE_METHODS = 24
"""Only this many of the best methods are compared in pairs, which keeps the table readable."""


class AggregateResults:
    """The results of a study. Its subclass `Report` documents the public attributes.

    Attributes:
        final_scores: The scores of all tasks and metrics.
        complete_scores: Those of `final_scores` in which every scored method has a score. The aggregates use these.
        top_methods: The methods that `improvement` compares, best first.
    """

    def __init__(self, run_index: RunIndex, tasks: Sequence[TaskResults], seed: int) -> None:
        self.name = run_index.name
        self.runs = run_index.runs
        self.tasks = tasks
        self.methods = [method for method in group_by_method(self.runs) if method]
        self.tournaments = {task.name: task.tournament for task in tasks if task.tournament is not None}
        self.final_scores = [scores for task in tasks for scores in task.scores]
        self.scores = {
            scores.metric.name: {method: scores.get_seed_scores(method) for method in group_by_method(scores.returns)}
            for scores in self.final_scores
        }
        scored_methods = {method for scores_by_method in self.scores.values() for method in scores_by_method}
        self.complete_scores = [
            scores for scores in self.final_scores if len(self.scores[scores.metric.name]) == len(scored_methods)
        ]
        self.normalised = _normalize_scores(self.complete_scores)
        iqm = {method: self._compute_iqm(method, seed) for method in self.normalised}
        self.iqm = dict(sorted(iqm.items(), key=lambda item: -item[1].mean))
        self.top_methods = list(self.iqm)[:MAX_PAIRWISE_METHODS]
        self.improvement = self._compute_improvement()
        self.notes = self._collect_notes(run_index, scored_methods)

    def _compute_iqm(self, method: str, seed: int) -> Interval:
        """Return the IQM, widened by the root mean square over tasks of the normalised initial-state error."""
        errors = []
        for scores in self.complete_scores:
            low, high = scores.compute_range()
            errors.append(scores.compute_initial_state_error(method) / (high - low) if high > low else 0)
        iqm = interquartile_mean(list(self.normalised[method].values()), seed)
        return widen_interval(iqm, half_width=float(np.sqrt(np.mean(np.square(errors)))))

    def _compute_improvement(self) -> dict[tuple[str, str], Interval]:
        improvement = {}
        for first, second in combinations(self.top_methods, 2):
            first_scores = list(self.normalised[first].values())
            second_scores = list(self.normalised[second].values())
            probability = probability_of_improvement(first_scores, second_scores)
            improvement[first, second] = probability
            improvement[second, first] = Interval(1 - probability.mean, 1 - probability.high, 1 - probability.low)
        return improvement

    def _collect_notes(self, run_index: RunIndex, scored_methods: set[str]) -> list[str]:
        notes = []
        status_counts = Counter(run.status for run in self.runs if not run.finished)
        if status_counts:
            breakdown = ", ".join(f"{count} {status}" for status, count in status_counts.items())
            notes.append(
                f"Excluded from all means and scores: {status_counts.total()} of {pluralize(len(self.runs), 'run')} "
                f"({breakdown}). If a method's worst runs failed, its results are biased upwards."
            )
        if run_index.best_response_count:
            best_responses = pluralize(run_index.best_response_count, "best response")
            notes.append(f"Not compared with the methods: {best_responses} from exploit.")
        if not run_index.has_study_file and status_counts["unfinished"]:
            notes.append("No study.json gives the budgets, so a run counts as unfinished if another seed is longer.")
        unscored_methods = [method for method in self.methods if method not in scored_methods]
        if unscored_methods:
            notes.append(f"No score on any task: {', '.join(unscored_methods)}.")
        complete_metrics = {scores.metric.name for scores in self.complete_scores}
        all_metrics = [metric.name for task in self.tasks for metric in task.metrics]
        incomplete_metrics = [name for name in all_metrics if name not in complete_metrics]
        if incomplete_metrics:
            names = ", ".join(incomplete_metrics)
            notes.append(f"Excluded from the overall comparison, because some method has no score: {names}.")
        if len(self.iqm) > MAX_PAIRWISE_METHODS:
            notes.append(f"Probabilities of improvement are given for the best {MAX_PAIRWISE_METHODS} methods.")
        if any(len(scores) == 1 for by_task in self.normalised.values() for scores in by_task.values()):
            notes.append("One seed gives no estimate of variance, so a value from one seed has no interval.")
        return notes


def _normalize_scores(final_scores: Sequence[FinalScores]) -> dict[str, dict[str, list[float]]]:
    """Return `{method: {task: [normalised score of each run]}}`.

    A run's roles are averaged, because they are not independent and each task must have the same weight.
    """
    role_scores_by_run: dict[RunRecord, list[float]] = {}
    for scores in final_scores:
        for run, score in scores.compute_normalized_scores().items():
            role_scores_by_run.setdefault(run, []).append(score)
    normalized: dict[str, dict[str, list[float]]] = {}
    for run, role_scores in role_scores_by_run.items():
        normalized.setdefault(run.method, {}).setdefault(run.task, []).append(float(np.mean(role_scores)))
    return normalized
