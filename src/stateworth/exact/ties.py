"""Detection of tied optimal actions, and the choice of one action in each state.

A pair is a state-action pair. The gap of a pair is max Q(s, .) - Q(s, a). A policy whose gaps are at most g
has values within g T of the optimal values, where T is the expected discounted length of its episodes.
"""

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import connected_components

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.exact.bellman import BellmanOperator
from stateworth.exact.evaluation import RELATIVE_BACKUP_ERROR, MarkovRewardProcess
from stateworth.numerics.csr import sum_rows

_SCREENING_SWEEP_COUNT = 4  # A few sweeps detect most losses, at a fraction of the cost of an evaluation.

# At gamma 1.
_MAX_CYCLE_REMOVAL_ROUNDS = 10  # Each round takes time linear in the number of transitions.
_MAX_HORIZON = 1e6  # Longer episodes terminate in theory, but cannot be simulated.


def compute_gaps(bellman: BellmanOperator, Q: FloatArray) -> FloatArray:
    """Return the gap of each pair minus the rounding error of `Q`. It is at most 0 for an exact tie."""
    problem = bellman.problem
    # Rewards of opposite signs cancel, so the rounding error of Q depends on E|R| as well as on |Q|.
    absolute_reward = sum_rows(problem.transition_indptr, problem.probability * abs(problem.reward))
    rounding_error = RELATIVE_BACKUP_ERROR * (absolute_reward + abs(Q))
    min_optimal_value, _ = bellman.compute_greedy(Q - rounding_error)
    return np.repeat(min_optimal_value, np.diff(problem.pair_indptr)) - (Q + rounding_error)


def attains_values(process: MarkovRewardProcess, V: FloatArray, error_bound: float) -> bool:
    """Return whether no value of `process` is more than `error_bound` below `V`."""
    swept_V = V
    for _ in range(_SCREENING_SWEEP_COUNT):
        next_values = swept_V[process.next_state] * ~process.terminated
        swept_V = process.compute_expectation(process.reward + process.gamma * next_values)
        if (V - swept_V).max() > error_bound:
            return False
    return bool((V - process.values).max() <= error_bound)


def select_first_pairs(bellman: BellmanOperator, pair_mask: BoolArray) -> IntArray:
    """Return the first pair of each state that is in `pair_mask`, which must have a pair for each state."""
    return bellman.compute_greedy(pair_mask.astype(float))[1]


def select_terminating_pairs(
    bellman: BellmanOperator, is_tied: BoolArray, solver_pairs: IntArray
) -> IntArray:
    """Return the first tied pair of each state at gamma 1, except where that policy would never terminate.

    A trap is a closed class of states from which the policy never terminates. In each round, the states of
    the traps move on to their next tied pair. States that still cannot terminate then use `solver_pairs`.

    Args:
        bellman: The operator of an undiscounted problem.
        is_tied: Whether each pair is optimal. It includes `solver_pairs`.
        solver_pairs: A policy that is known to attain the optimal values.
    """
    policy_pairs = select_first_pairs(bellman, is_tied)
    if np.array_equal(policy_pairs, solver_pairs):
        return solver_pairs
    solver_process = bellman.create_process(solver_pairs)
    is_candidate = is_tied.copy()
    process = bellman.create_process(policy_pairs)
    for _ in range(_MAX_CYCLE_REMOVAL_ROUNDS):
        is_failing = _find_failing_states(process, solver_process)
        if not is_failing.any():
            break
        is_trapped = is_failing & _find_closed_class_states(process)
        is_candidate[policy_pairs[is_trapped & (policy_pairs != solver_pairs)]] = False
        policy_pairs = select_first_pairs(bellman, is_candidate)
        process = bellman.create_process(policy_pairs)
    else:
        policy_pairs = np.where(_find_failing_states(process, solver_process), solver_pairs, policy_pairs)
        process = bellman.create_process(policy_pairs)
    return policy_pairs if _has_practical_horizon(process, solver_process) else solver_pairs


def _find_failing_states(process: MarkovRewardProcess, solver_process: MarkovRewardProcess) -> BoolArray:
    """Return the states that can neither terminate nor reach a zero-reward cycle that is optimal."""
    is_optimal_cycle = process.is_zero_reward_nonterminating & solver_process.is_zero_reward_nonterminating
    return process.is_nonterminating & ~process.find_ancestors(is_optimal_cycle)


def _find_closed_class_states(process: MarkovRewardProcess) -> BoolArray:
    """Return whether each state is in a strongly connected component that no transition leaves."""
    edges = (process.state, process.edge_targets)
    graph = csr_array((process.probability, edges), shape=(process.state_count, process.state_count))
    _, component = connected_components(graph, connection="strong")
    source_component = component[process.state]
    return ~np.isin(component, source_component[source_component != component[process.edge_targets]])


def _has_practical_horizon(process: MarkovRewardProcess, solver_process: MarkovRewardProcess) -> bool:
    """Return whether `process.horizon` is within `_MAX_HORIZON`, or twice that of `solver_process`."""
    try:
        return process.horizon <= _MAX_HORIZON or process.horizon <= 2 * solver_process.horizon
    except InputError:  # The episodes are too long for double precision.
        return False
