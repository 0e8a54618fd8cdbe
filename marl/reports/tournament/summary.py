"""The quantities that a tournament's report shows: its measures, leaderboards and comparisons of algorithms."""

from typing import NamedTuple

import numpy as np

from marl.arena.array_validation import FloatArray
from marl.arena.intervals import Comparison, Interval
from marl.arena.payoff_table import Estimate, Table
from marl.arena.seed_grouping import label_entrants
from marl.reports.number_format import RATE_FORMAT, NumberFormat

SCORE_DECIMALS = 6
"""Ranking scores are rounded to this many decimals, so that rounding error does not reorder tied entrants."""


class Measure(NamedTuple):
    """A quantity with one value per pairing."""

    key: str
    """The argument `measure` of `Table.compare`."""
    title: str
    estimate: Estimate
    number_format: NumberFormat


def get_measures(table: Table) -> list[Measure]:
    """Return the measures to show. The first is the primary measure."""
    returns = [make_return_measure(table, role) for role in table.roles]
    if table.cooperative:
        is_shared = returns[0].estimate.mean.allclose(returns[1].estimate.mean, equal_nan=True)
        return [returns[0]._replace(title="Shared return")] if is_shared else returns
    score = Measure(key="score", title=f"Score of {table.roles[0]}", estimate=table.score, number_format=RATE_FORMAT)
    margin = _make_measure(table, key="margin", title="Margin", estimate=table.margin)
    return [*returns, score, margin] if table.rule.ranks_by_return else [score, *returns, margin]


def make_return_measure(table: Table, role: str) -> Measure:
    """Return the measure of the return of the side `role`."""
    return _make_measure(table, key=role, title=f"Return of {role}", estimate=table.returns[role])


def _make_measure(table: Table, key: str, title: str, estimate: Estimate) -> Measure:
    number_format = NumberFormat.from_magnitude(abs(table.select_players(estimate.mean)).max())
    return Measure(key=key, title=title, estimate=estimate, number_format=number_format)


def compute_ranking_scores(table: Table, side_index: int) -> FloatArray:
    """Return what `table.players[side_index]` are ranked by: their Elo ratings or, for some win rules, mean returns."""
    role = table.roles[side_index]
    if table.rule.ranks_by_return:
        return _average_over_opponents(table, table.returns[role], side_index)
    return np.array(list(table.ratings(role).values()))


def compute_leaderboard(table: Table, side_index: int) -> dict[str, dict[str, float]]:
    """Return the statistics of each entrant of a side, best first. The inner keys are columns of `ratings.csv`."""
    role = table.roles[side_index]
    columns = {"return": _average_over_opponents(table, table.returns[role], side_index).tolist()}
    if not table.cooperative:
        # The table's wins are those of the first side, and therefore the losses of the second.
        wins, losses = (table.wins, table.losses) if side_index == 0 else (table.losses, table.wins)
        for key, estimate in {"wins": wins, "draws": table.draws, "losses": losses}.items():
            columns[key] = _average_over_opponents(table, estimate, side_index).tolist()
        ratings = {
            "elo": table.ratings(role),
            "elo_error": table.rating_errors(role),
            "nash": table.nash(role),
            "nash_mixture": table.nash_mixture(role),
            "alpha_rank": table.alpha_rank(role),
        }
        columns |= {key: list(values.values()) for key, values in ratings.items()}
    ranking = np.argsort(-np.round(compute_ranking_scores(table, side_index), SCORE_DECIMALS), kind="stable")
    names = table.players[side_index]
    return {names[index]: {key: values[index] for key, values in columns.items()} for index in ranking}


def compute_ranking_intervals(table: Table, side_index: int) -> tuple[list[str], Interval]:
    """Return the names of the leaderboard, and their ranking scores with error bars, of zero length where unknown."""
    leaderboard = compute_leaderboard(table, side_index)
    key = "return" if table.rule.ranks_by_return else "elo"
    scores = np.array([statistics[key] for statistics in leaderboard.values()])
    errors = np.nan_to_num([statistics.get(f"{key}_error", 0) for statistics in leaderboard.values()], posinf=0)
    return list(leaderboard), Interval(scores, scores - errors, scores + errors)


def has_multiple_seeds(table: Table) -> bool:
    """Return whether some algorithm or label has several runs on one side."""
    return any(label_entrants(table.entrants, table.labels, side_index).has_multiple_seeds for side_index in (0, 1))


def compare_algorithms(table: Table, measures: list[Measure]) -> list[tuple[Measure, Comparison]]:
    """Return `table.compare` for each of `measures`, or an empty list if there are no seeds to pool."""
    if not has_multiple_seeds(table):
        return []
    return [(measure, table.compare(measure.key)) for measure in measures]


def _average_over_opponents(table: Table, estimate: Estimate, side_index: int) -> FloatArray:
    return table.select_players(estimate.mean).mean(axis=1 - side_index)
