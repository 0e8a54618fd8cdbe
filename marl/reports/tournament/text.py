"""The sentences of a tournament's report."""

import math

import numpy as np

from marl.arena.payoff_table import Table
from marl.formatting import pluralize
from marl.reports.tournament.summary import get_measures
from marl.training.action_mode import format_action_mode
from marl.training.runs.run import BUILTIN_POLICIES

SATURATED_SCORE = 0.98


def describe_tournament(table: Table) -> str:
    """Return one line with the task, the numbers of pairings and episodes, the seed and the action mode."""
    pairings = pluralize(math.prod(map(len, table.players)), "pairing")
    cached = f" ({table.reused:,} from saved results)" if table.reused else ""
    episodes = pluralize(table.episodes, "episode")
    return f"{table.task!r}: {pairings}{cached} of {episodes}, seed {table.seed}{format_action_mode(table.action_mode)}"


def explain_pairings(table: Table) -> str:
    """Return the help text of the heatmaps."""
    ranked = "algorithms" if table.labels else "entrants"
    sentences = [f"All pairings use the same initial states. The best {ranked} come first."]
    if not table.cooperative:
        sentences.append("Score is the win rate plus half the draw rate.")
        sentences.append(f"Margin is the return of {table.roles[0]} minus that of {table.roles[1]}.")
    return " ".join([*sentences, "Hover over a cell for its 95% confidence interval."])


def explain_leaderboards(table: Table) -> str:
    """Return the help text of the leaderboards."""
    if table.cooperative:
        return "Each entrant's mean return over all its partners."
    order = "Entrants are ordered by their mean return over all opponents. " if table.rule.ranks_by_return else ""
    return (
        f"{order}Elo is the Bradley-Terry rating against these opponents, with a 95% interval over initial states. "
        "Nash is the score against the other side's equilibrium mixture. Alpha-rank is the stationary probability of "
        "an entrant when both sides repeatedly switch to better entrants."
    )


def explain_comparisons(table: Table) -> str:
    """Return the help text of the comparisons of algorithms."""
    return (
        f"Rows play {table.roles[0]} and columns {table.roles[1]}. Seeds are pooled, with 95% intervals over runs. "
        "Pairings within one run, and a run's earlier snapshots, are excluded."
    )


def collect_notes(table: Table) -> list[str]:
    """Return the caveats that affect how the results should be read."""
    notes = [table.cycle_note] if table.cycle_note else []
    notes += _describe_cross_play_gap(table) if table.cooperative else _describe_saturation(table)
    return notes + _describe_builtin_teams(table)


def _describe_cross_play_gap(table: Table) -> list[str]:
    """Compare the return of partners that trained together with that of partners from different runs."""
    is_trained_by_side = []
    for side_index in (0, 1):
        lineups = [entrant.lineups[side_index] for entrant in table.entrants if entrant.lineups[side_index]]
        is_trained_by_side.append([any(team.run_key for team in lineup.values()) for lineup in lineups])
    are_both_trained = np.outer(is_trained_by_side[0], is_trained_by_side[1])
    trained_together = table.select_players(table.trained_together)
    same_run = are_both_trained & trained_together
    different_runs = are_both_trained & ~trained_together
    if not same_run.any() or not different_runs.any():
        return []
    measure = get_measures(table)[0]
    returns = table.select_players(measure.estimate.mean)
    same_run_return = measure.number_format.format_value(returns[same_run].mean())
    cross_play_return = measure.number_format.format_value(returns[different_runs].mean())
    return [
        f"Partners that trained together earn {same_run_return}; partners from different runs earn {cross_play_return}."
    ]


def _describe_saturation(table: Table) -> list[str]:
    """Warn if one side wins nearly every episode under the par rule in most pairings."""
    scores = table.select_players(table.score.mean)
    if table.rule.name != "par" or scores.size == 1:
        return []
    notes = []
    for role, role_scores in zip(table.roles, (scores, 1 - scores), strict=True):
        saturated_fraction = (role_scores >= SATURATED_SCORE).mean()
        if saturated_fraction > 0.5:
            notes.append(
                f"{role} wins nearly every episode in {saturated_fraction:.0%} of pairings, so the ratings cannot "
                "distinguish them. Compare returns, or use the win rule 'median'."
            )
    return notes


def _describe_builtin_teams(table: Table) -> list[str]:
    """List the groups that a trained entrant plays with a built-in policy."""
    notes = []
    for entrant in table.entrants:
        teams = entrant.lineups[0] | entrant.lineups[1]
        if any(team.run_key for team in teams.values()):
            notes += [
                f"{entrant.name} plays {group} with the {team.key} team."
                for group, team in teams.items()
                if team.key in BUILTIN_POLICIES
            ]
    return notes
