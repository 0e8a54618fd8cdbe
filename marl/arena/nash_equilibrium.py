"""The maximum-entropy Nash equilibrium of a two-player zero-sum matrix game."""

import numpy as np
from scipy import linalg, optimize

from marl.arena.array_validation import BoolArray, FloatArray

FEASIBILITY_TOLERANCES = (0, 1e-7, 1e-6, 1e-5)
"""Tried in order. Scores that differ by about the solver's tolerance can make the exact problem appear infeasible."""


def solve_max_entropy_equilibrium(score: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mixed strategies `[row]` and `[column]` of the game in which rows maximise `score`."""
    row_mixture, column_mixture, row_support, column_support = _solve_max_support_equilibrium(score)
    return (
        _maximize_entropy(score, row_mixture, support=row_support, opponent_support=column_support),
        _maximize_entropy(1 - score.T, column_mixture, support=column_support, opponent_support=row_support),
    )


def _solve_max_support_equilibrium(score: FloatArray) -> tuple[FloatArray, FloatArray, BoolArray, BoolArray]:
    """Return the mixtures and supports of an equilibrium whose support is the union of all equilibria's supports.

    In such an equilibrium each strategy has either positive probability or positive regret (strict complementarity).
    One linear program finds it by maximising the minimum, over strategies, of probability plus regret.
    """
    row_count, column_count = score.shape
    strategy_count = row_count + column_count
    # The variables are both mixtures, the game value and that minimum. Each array below is a linear map of them.
    variables = np.eye(strategy_count + 2)
    probability = variables[:-2]
    game_value = variables[-2]
    minimum = variables[-1]
    row_probability = probability[:row_count]
    column_probability = probability[row_count:]
    regret = np.vstack([game_value - score @ column_probability, score.T @ row_probability - game_value])
    for tolerance in FEASIBILITY_TOLERANCES:
        solution = optimize.linprog(
            -minimum,
            A_ub=np.vstack([-regret, minimum - probability - regret]),
            b_ub=np.repeat([tolerance, 0], strategy_count),
            A_eq=[row_probability.sum(axis=0), column_probability.sum(axis=0)],
            b_eq=[1, 1],
        )
        if solution.success:
            break
    else:
        raise ArithmeticError(f"Nash averaging found no equilibrium: {solution.message}")
    weights = probability @ solution.x
    support = weights > np.maximum(regret @ solution.x, 0)
    row_weights, column_weights = np.split(np.where(support, weights, 0), [row_count])
    row_support, column_support = np.split(support, [row_count])
    return row_weights / row_weights.sum(), column_weights / column_weights.sum(), row_support, column_support


def _maximize_entropy(
    score: FloatArray, mixture: FloatArray, support: BoolArray, opponent_support: BoolArray
) -> FloatArray:
    """Return the rows' equilibrium mixture of maximum entropy, starting from the equilibrium `mixture`.

    The expected score must stay equal to the game value against the columns in `opponent_support`, and must not fall
    below it against the other columns.
    """
    game_value = (mixture @ score).min()
    initial_weights = mixture[support]
    score = score[support]
    equality_constraints = np.vstack([score[:, opponent_support].T, np.ones(len(initial_weights))])
    basis = linalg.null_space(equality_constraints, rcond=1e-10)
    if basis.size == 0:
        return mixture

    def compute_negative_entropy_and_gradient(coordinates: FloatArray) -> tuple[float, FloatArray]:
        weights = np.maximum(initial_weights + basis @ coordinates, 1e-15)
        return weights @ np.log(weights), np.log(weights) @ basis

    inequality_constraints = np.vstack([np.eye(len(initial_weights)), score[:, ~opponent_support].T - game_value])
    solution = optimize.minimize(
        compute_negative_entropy_and_gradient,
        x0=np.zeros(basis.shape[1]),
        jac=True,
        method="SLSQP",
        constraints=optimize.LinearConstraint(
            inequality_constraints @ basis, lb=-inequality_constraints @ initial_weights
        ),
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    result = np.zeros_like(mixture)
    result[support] = np.maximum(initial_weights + basis @ solution.x, 0)
    return result / result.sum()
