"""The stationary distribution of a Markov chain whose transition rates can underflow, as in alpha-rank."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special
from scipy.sparse import csgraph
from scipy.sparse.linalg import gmres

from marl.arena.array_validation import BoolArray, FloatArray

REFINEMENT_STEPS = 30


def compute_stationary_distribution(
    state_count: int, source: NDArray[np.intp], target: NDArray[np.intp], rate: FloatArray, barrier: FloatArray
) -> FloatArray:
    """Compute the stationary distribution of a chain whose transitions have the rates `rate * exp(-barrier)`.

    A sink is a strongly connected set of states whose outgoing transitions all have a positive barrier. The
    distribution over sinks depends on rates that underflow in float64, so a direct linear solve fails. Instead:

    1. One state of each sink is its anchor.
    2. For each anchor, a sparse solve gives the time spent in each state before the chain reaches an anchor again.
    3. The small chain between the anchors is solved in log space.

    Args:
        state_count: The number of states.
        source: The state that each transition leaves, of shape `[transition]`.
        target: The state that each transition enters, of shape `[transition]`.
        rate: The factor of each transition's rate that does not underflow, of shape `[transition]`.
        barrier: The negative logarithm of the other factor, at least 0, of shape `[transition]`.

    Returns:
        Probabilities of shape `[state_count]`.

    Raises:
        ArithmeticError: If a solve does not converge.
    """

    def make_matrix(values: FloatArray, mask: BoolArray) -> sparse.csr_matrix:
        return sparse.csr_matrix((values[mask], (source[mask], target[mask])), shape=(state_count, state_count))

    is_barrier_free = barrier == 0
    _, component = csgraph.connected_components(make_matrix(rate, is_barrier_free), connection="strong")
    leaves_component = is_barrier_free & (component[source] != component[target])
    sinks = np.setdiff1d(component, component[source[leaves_component]])
    outflow = np.bincount(source, weights=rate * np.exp(-barrier), minlength=state_count).astype(float)
    anchors = np.array([np.where(component == sink, outflow, np.inf).argmin() for sink in sinks])
    # An excursion ends at any other anchor. With an outflow of 1, the time spent there equals the rate of reaching it.
    outflow[anchors] = 1
    is_from_non_anchor = ~np.isin(source, anchors)

    log_times = np.empty((len(anchors), state_count))
    for index, anchor in enumerate(anchors):
        is_in_excursion = (is_from_non_anchor | (source == anchor)) & (target != anchor)
        # Each state's time is in units of exp(-distance), which keeps all unknowns within the range of float64.
        distance = csgraph.dijkstra(make_matrix(barrier, is_in_excursion), indices=anchor)
        excess_barrier = np.maximum(distance[source] + barrier - distance[target], 0)
        inflow = make_matrix(rate * np.exp(-excess_barrier) / outflow[target], is_in_excursion).T
        times = _solve_occupation_times(inflow, anchor)
        log_times[index] = np.log(np.maximum(times, np.finfo(float).tiny)) - distance

    anchor_log_mass = _solve_log_stationary(log_times[:, anchors])
    log_mass = special.logsumexp(anchor_log_mass[:, None] + log_times, axis=0)
    log_mass[anchors] = anchor_log_mass
    return special.softmax(log_mass)


def _solve_occupation_times(inflow: sparse.spmatrix, anchor: int) -> FloatArray:
    """Solve `times = one_hot(anchor) + inflow @ times`."""
    state_count = inflow.shape[0]
    initial = (np.arange(state_count) == anchor).astype(float)
    times, _ = gmres(sparse.eye(state_count) - inflow, initial, rtol=1e-12, restart=100, maxiter=5)
    # GMRES bounds only the absolute error. Fixed-point steps add positive terms, so they refine the smallest entries.
    for _ in range(REFINEMENT_STEPS):
        times = initial + inflow @ np.maximum(times, 0)
    if not np.allclose(times, initial + inflow @ times, rtol=1e-6):
        raise ArithmeticError("Alpha-rank did not converge. Decrease alpha.")
    return times


def _solve_log_stationary(log_rates: FloatArray) -> FloatArray:
    """Return the unnormalised log stationary distribution, by Grassmann-Taksar-Heyman elimination.

    Args:
        log_rates: Log transition rates, of shape `[source, target]`.
    """
    log_rates = log_rates.copy()
    state_count = len(log_rates)
    for state in range(state_count - 1, 0, -1):
        log_rates[:state, state] -= special.logsumexp(log_rates[state, :state])
        indirect_log_rates = log_rates[:state, state, None] + log_rates[state, :state]
        log_rates[:state, :state] = np.logaddexp(log_rates[:state, :state], indirect_log_rates)
    log_mass = np.zeros(state_count)
    for state in range(1, state_count):
        log_mass[state] = special.logsumexp(log_mass[:state] + log_rates[:state, state])
    return log_mass
