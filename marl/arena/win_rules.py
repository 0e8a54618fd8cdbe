"""Win rules, which decide the winner of each episode of a tournament."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from marl.arena.entrants import Side, format_side
from marl.errors import UsageError
from marl.training.evaluation import Evaluation
from marl.training.standard_error import compute_standard_error
from marl.validation import MAX_FLOAT, check_number

type WinFunction = Callable[[Evaluation], Tensor | ArrayLike]
type WinArgument = str | float | WinFunction
"""The argument `win` of `marl.crossplay`."""

WIN_RULE_NAMES = ("auto", "outcome", "par", "median", "none")


@dataclass(frozen=True)
class WinRule:
    """The resolved win rule of one tournament."""

    name: str
    """`"outcome"`, `"par"`, `"median"`, `"function"`, or `"none"` if the sides cooperate."""
    text: str
    """A description of the rule, for reports."""
    compute_lead: Callable[[Evaluation], Tensor] | None = None
    """Returns `[episodes]`: positive if the first side won, zero for a draw, and negative if it lost."""
    par: float | None = None
    """Under the rule `"par"`, the margin that the first side must exceed to win."""
    ranks_by_return: bool = False
    """Whether reports rank entrants by return, because wins are undefined or their rates may be saturated."""


def check_win(win: object) -> None:
    """Raise `UsageError` unless `win` is a valid `WinArgument`."""
    if isinstance(win, Real):
        check_number("win, as par,", win, -MAX_FLOAT)
    elif not (callable(win) or (isinstance(win, str) and win in WIN_RULE_NAMES)):
        names = ", ".join(map(repr, WIN_RULE_NAMES))
        raise UsageError(f"win must be one of {names}, a number or a function, not {win!r}.")


def compute_side_return(evaluation: Evaluation, side: Sequence[str]) -> Tensor:
    """Return the mean return over the agents of `side`, of shape `[episodes]`."""
    return torch.cat([evaluation.agent_returns[group] for group in side], dim=1).mean(1)


def compute_margin(evaluation: Evaluation, sides: Sequence[Side]) -> Tensor:
    """Return the first side's return minus the second side's, of shape `[episodes]`."""
    return compute_side_return(evaluation, sides[0]) - compute_side_return(evaluation, sides[1])


def compute_outcome_lead(evaluation: Evaluation, sides: Sequence[Sequence[str]]) -> Tensor:
    """Return the first side's `info["outcome"]` minus the second side's, of shape `[episodes]`."""
    return _compute_side_outcome(evaluation, sides[0]) - _compute_side_outcome(evaluation, sides[1])


def resolve_win_rule(
    win: WinArgument, sides: Sequence[Side], evaluations: Sequence[Evaluation], *, random_baseline: Evaluation | None
) -> WinRule:
    """Make the rule that `win` specifies.

    Args:
        win: As in `marl.crossplay`. The caller replaces `"auto"` by `"none"` if the sides are not opposed.
        sides: The two sides.
        evaluations: The results of all pairings. Only under `"median"` does one pairing's winner depend on the others.
        random_baseline: The result of the random policy on both sides, or `None` if the task is symmetric.
    """
    if callable(win):
        _call_win_function(win, evaluations[0])  # An invalid function fails now, and not when a rating is first read.
        function_name = getattr(win, "__name__", type(win).__name__)
        return WinRule(
            name="function",
            text=f"Win rule: your function {function_name}.",
            compute_lead=lambda evaluation: _call_win_function(win, evaluation),
        )
    if win == "none":
        first_name, second_name = map(format_side, sides)
        text = f"The sides {first_name} and {second_name} are partners, so nobody wins and there are no ratings."
        return WinRule(name="none", text=text, ranks_by_return=True)
    if win == "median":
        return _make_median_rule(sides, evaluations)
    if win == "outcome":
        if not any(map(_has_outcome, evaluations)):
            raise UsageError(
                "win='outcome', but the task reports no info['outcome'] at the last step. Use win='par' or a function."
            )
        return _make_outcome_rule(sides)
    if win == "auto":
        return _make_auto_rule(sides, evaluations, random_baseline)
    return _make_par_rule(win, sides, random_baseline)


def _make_auto_rule(
    sides: Sequence[Side], evaluations: Sequence[Evaluation], random_baseline: Evaluation | None
) -> WinRule:
    outcome_rule = _make_outcome_rule(sides)
    if (random_baseline is not None and _has_outcome(random_baseline)) or all(map(_has_outcome, evaluations)):
        return outcome_rule
    par_rule = _make_par_rule("par", sides, random_baseline)
    if any(map(_has_outcome, evaluations)):

        def compute_lead(evaluation: Evaluation) -> Tensor:
            rule = outcome_rule if _has_outcome(evaluation) else par_rule
            assert rule.compute_lead is not None
            return rule.compute_lead(evaluation)

        text = f"{outcome_rule.text} In a pairing that reports none, {par_rule.text.removeprefix('Win rule: ')}"
        return WinRule(name="outcome", text=text, compute_lead=compute_lead)
    if par_rule.par == 0:
        return par_rule
    # Trained policies in the stronger role exceed par in nearly every episode, so win rates may not separate them.
    text = f"The task reports no outcome and its roles are unequal, so entrants are ranked by return. {par_rule.text}"
    return replace(par_rule, text=text, ranks_by_return=True)


def _make_outcome_rule(sides: Sequence[Side]) -> WinRule:
    return WinRule(
        name="outcome",
        text="Win rule: the task's own outcome at the last step.",
        compute_lead=lambda evaluation: compute_outcome_lead(evaluation, sides),
    )


def _make_median_rule(sides: Sequence[Side], evaluations: Sequence[Evaluation]) -> WinRule:
    # The pairings of a duplicated entrant are the same objects as the original's, and must count once.
    unique_evaluations = {id(evaluation): evaluation for evaluation in evaluations}.values()
    margins = [compute_margin(evaluation, sides).numpy() for evaluation in unique_evaluations]
    medians = torch.from_numpy(np.median(margins, axis=0))
    threshold = "the median of all pairings from that initial state, so results depend on the other entrants."
    return WinRule(
        name="median",
        text=_describe_margin_rule(sides, threshold),
        compute_lead=lambda evaluation: _subtract_with_tolerance(compute_margin(evaluation, sides), medians),
    )


def _make_par_rule(win: str | float, sides: Sequence[Side], random_baseline: Evaluation | None) -> WinRule:
    par = _estimate_par(random_baseline, sides) if isinstance(win, str) else float(win)
    if par == 0:
        text = "Win rule: the side with the higher return wins an episode."
    else:
        explanation = ", the mean when both play at random" if isinstance(win, str) else ""
        threshold = f"par, which is {par:.4g}{explanation}. Below par, {format_side(sides[1])} wins."
        text = _describe_margin_rule(sides, threshold)
    return WinRule(
        name="par",
        text=text,
        compute_lead=lambda evaluation: _subtract_with_tolerance(compute_margin(evaluation, sides), torch.tensor(par)),
        par=par,
    )


def _describe_margin_rule(sides: Sequence[Side], threshold: str) -> str:
    first_name, second_name = map(format_side, sides)
    return f"Win rule: {first_name} wins an episode if its return minus {second_name}'s is above {threshold}"


def _estimate_par(random_baseline: Evaluation | None, sides: Sequence[Side]) -> float:
    """Return the mean margin of the random policy, or 0 if the margins have both signs and no significant mean."""
    if random_baseline is None:
        return 0.0
    margins = compute_margin(random_baseline, sides)
    standard_error, _ = compute_standard_error(margins, random_baseline.clusters)
    is_balanced = margins.min() < 0 < margins.max() and margins.mean().abs() < 3 * float(standard_error)
    return 0.0 if is_balanced else margins.mean().item()


def _subtract_with_tolerance(values: Tensor, threshold: Tensor) -> Tensor:
    """Return `values - threshold`, or zero where the difference is within rounding error."""
    return torch.where(torch.isclose(values, threshold, rtol=1e-5, atol=1e-6), 0.0, values - threshold)


def _has_outcome(evaluation: Evaluation) -> bool:
    # An info entry is NaN if only other pairings in the same batch reported it.
    return any("outcome" in info and not info["outcome"].isnan().all() for info in evaluation.info.values())


def _compute_side_outcome(evaluation: Evaluation, side: Sequence[str]) -> Tensor:
    """Return the mean `info["outcome"]` over the agents of `side`, or 0 if they report none, of shape `[episodes]`."""
    outcomes = [evaluation.info[group]["outcome"].flatten(1) for group in side if "outcome" in evaluation.info[group]]
    if not outcomes:
        return torch.zeros(len(evaluation.lengths))
    return torch.cat(outcomes, dim=1).nanmean(1).nan_to_num()


def _call_win_function(win_function: WinFunction, evaluation: Evaluation) -> Tensor:
    """Validate the result of the user's function, and convert it to a lead."""
    result = win_function(evaluation)
    lead = torch.as_tensor(math.nan if result is None else result)
    if lead.shape != evaluation.lengths.shape or lead.isnan().any():
        raise UsageError(
            f"The win function must return shape {list(evaluation.lengths.shape)} without NaN, but returned shape "
            f"{list(lead.shape)}. For each episode, return True or a positive number if the first side won, and 0 for "
            "a draw."
        )
    return 2.0 * lead - 1 if lead.dtype == torch.bool else lead.float()
