"""Exact evaluation of many deterministic policies from the initial state distribution.

Tarjan's algorithm yields the strongly connected components that a policy reaches, in reverse topological
order. Each component is therefore a small linear system whose successors are already solved, and most
components are a single state. If a component is too large for that, the discounted state distribution is
propagated from the initial states instead. If that takes too long as well, the sparse solver is used.

A pair is a state-action pair. The kernel is `_evaluate_policies`, which Numba compiles for large inputs.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.exact.bellman import NO_ACTION, make_deterministic_policy
from stateworth.exact.evaluation import MarkovRewardProcess
from stateworth.numerics.csr import sum_rows
from stateworth.problems.mdp import Problem
from stateworth.runtime.kernel_inputs import as_contiguous_array, as_unsigned_indices
from stateworth.runtime.lazy_kernel import LazyKernel
from stateworth.runtime.parallel import raise_if_cancelled

MAX_COMPONENT_SIZE = 400  # For Gaussian elimination, which takes cubic time.
MAX_PROPAGATION_SWEEPS = 4  # Limits the state updates of one propagation, as a multiple of the state count.
_MAX_INITIAL_FRACTION = 0.1  # With more initial states, a propagation would exceed that limit.
_MIN_PROPAGATED_WEIGHT = 1e-22  # Dropping smaller weights adds an error of under 1e-14 * max |V|.
_MAX_STATES_PER_CALL = 50_000  # Limits policies * states per kernel call, so that cancellation is prompt.
_JIT_THRESHOLD = 2_000  # Below LazyKernel's default, because the work per array element is high.

# Special values of `lowlink`. `_SOLVED` exceeds every stack index, so it never lowers a minimum.
_UNVISITED = -1
_SOLVED = 2**31 - 1


class _KernelMDP(NamedTuple):
    """The arrays of a `Problem` in the form that the kernel reads."""

    pair_indptr: IntArray
    transition_indptr: IntArray
    expected_reward: FloatArray  # per state-action pair
    gamma: float
    probability: FloatArray
    next_state: IntArray
    terminated: BoolArray
    initial_states: IntArray
    initial_probability: FloatArray  # per entry of `initial_states`


_KERNEL_MDP_CACHE: WeakKeyDictionary[Problem, _KernelMDP] = WeakKeyDictionary()


class _SearchState(NamedTuple):
    """The work arrays of Tarjan's algorithm, which are reused for each policy."""

    stack: IntArray  # the states that are visited but not yet solved
    path: IntArray  # the current path of the depth-first search
    policy_pairs: IntArray  # per state: the pair that the policy selects
    next_transition: IntArray  # per state: the transition at which the search resumes
    stack_index: IntArray  # per state: its index in `stack`
    lowlink: IntArray  # per state: the lowest stack index that it is known to reach
    V: FloatArray  # per state
    is_proper: BoolArray  # per state: whether its episodes terminate with probability 1


def evaluate_deterministic_policies(
    problem: Problem, action_indices: IntArray
) -> tuple[FloatArray, BoolArray]:
    """Evaluate each deterministic policy from the initial state distribution.

    Args:
        problem: The MDP.
        action_indices: Entry [k, s] is the index of the action of policy k among the actions of state s.

    Returns:
        The expected return of each policy, and whether it is proper: whether its episodes terminate with
        probability 1. At gamma 1, the return of an improper policy is NaN.
    """
    policy_count, state_count = len(action_indices), len(problem.states)
    if problem not in _KERNEL_MDP_CACHE:
        _KERNEL_MDP_CACHE[problem] = _build_kernel_mdp(problem)
    mdp = _KERNEL_MDP_CACHE[problem]
    search = _allocate_search_state(state_count)
    max_component_size = min(state_count, MAX_COMPONENT_SIZE)
    augmented_matrix = np.empty((max_component_size, max_component_size + 1))
    values = np.empty(policy_count)
    is_proper = np.empty(policy_count, bool)
    batch_size = max(1, _MAX_STATES_PER_CALL // state_count)
    for start in range(0, policy_count, batch_size):
        raise_if_cancelled()
        batch = slice(start, start + batch_size)
        with np.errstate(all="ignore"):  # At gamma 1, a non-terminating component is singular.
            _evaluate_policies_kernel(
                as_contiguous_array(action_indices[batch], np.int32),
                mdp,
                search,
                augmented_matrix,
                values[batch],
                is_proper[batch],
            )
    is_defined = is_proper | (problem.gamma < 1)
    for policy_index in np.flatnonzero(np.isnan(values) & is_defined):
        raise_if_cancelled()
        values[policy_index] = _evaluate_large_policy(problem, mdp, action_indices[policy_index])
    return np.where(is_defined, values, np.nan), is_proper


def _build_kernel_mdp(problem: Problem) -> _KernelMDP:
    initial_states = np.flatnonzero(problem.start)
    return _KernelMDP(
        pair_indptr=as_unsigned_indices(problem.pair_indptr),
        transition_indptr=as_unsigned_indices(problem.transition_indptr),
        expected_reward=sum_rows(problem.transition_indptr, problem.probability * problem.reward),
        gamma=float(problem.gamma),
        probability=as_contiguous_array(problem.probability, np.float64),
        next_state=as_unsigned_indices(problem.next_state),
        terminated=as_contiguous_array(problem.terminated, bool),
        initial_states=as_unsigned_indices(initial_states),
        initial_probability=problem.start[initial_states],
    )


def _allocate_search_state(state_count: int) -> _SearchState:
    return _SearchState(
        stack=np.empty(state_count, np.uint32),
        path=np.empty(state_count, np.uint32),
        policy_pairs=np.empty(state_count, np.uint32),
        next_transition=np.empty(state_count, np.uint32),
        stack_index=np.empty(state_count, np.int32),
        lowlink=np.empty(state_count, np.int32),
        V=np.empty(state_count),
        is_proper=np.empty(state_count, bool),
    )


def _evaluate_large_policy(problem: Problem, mdp: _KernelMDP, action_indices: IntArray) -> float:
    """Return the expected return of one policy, for components of any size."""
    state_count = len(action_indices)
    is_nonterminal = np.diff(problem.pair_indptr) > 0
    policy_pairs = np.where(is_nonterminal, problem.pair_indptr[:-1] + action_indices, NO_ACTION)
    if len(mdp.initial_states) <= _MAX_INITIAL_FRACTION * state_count:
        weights, queue = problem.start.astype(np.float64), np.empty(state_count, np.uint32)
        max_update_count = MAX_PROPAGATION_SWEEPS * state_count
        value = _sum_weighted_rewards_kernel(mdp, policy_pairs, weights, queue, max_update_count)
        if not np.isnan(value):
            return value
    if problem.gamma == 1:  # The values of unreachable states may be too large to compute.
        reachability = MarkovRewardProcess(problem, make_deterministic_policy(problem, policy_pairs))
        policy_pairs = np.where(reachability.is_reachable, policy_pairs, NO_ACTION)
    process = MarkovRewardProcess(problem, make_deterministic_policy(problem, policy_pairs))
    return float(problem.start @ process.values)


def _sum_weighted_rewards(
    mdp: _KernelMDP, policy_pairs: IntArray, weights: FloatArray, queue: IntArray, max_update_count: int
) -> float:
    """Return the sum of `weights` * V for one policy, or NaN if that needs over `max_update_count` updates.

    An update uses V(s) = r(s) + gamma sum_t P(s, t) V(t): it adds weight * r(s) to the sum, and moves the
    weight of s to its next states. The weights decay, so only the states near the initial states are updated.
    `queue` is a ring buffer of the states whose weight exceeds `_MIN_PROPAGATED_WEIGHT`.
    """
    queued_count = 0
    for state in mdp.initial_states:
        queue[queued_count] = state
        queued_count += weights[state] > _MIN_PROPAGATED_WEIGHT
    total = 0.0
    for update_count in range(max_update_count):
        if update_count == queued_count:
            return total
        state = queue[update_count % len(queue)]
        pair, weight = policy_pairs[state], weights[state]
        weights[state] = 0.0
        total += weight * mdp.expected_reward[pair]
        for transition in range(mdp.transition_indptr[pair], mdp.transition_indptr[pair + 1]):
            if not mdp.terminated[transition]:
                next_state = mdp.next_state[transition]
                previous_weight = weights[next_state]
                weights[next_state] += weight * mdp.gamma * mdp.probability[transition]
                if previous_weight <= _MIN_PROPAGATED_WEIGHT < weights[next_state]:
                    queue[queued_count % len(queue)] = next_state
                    queued_count += 1
    return np.nan


_sum_weighted_rewards_kernel = LazyKernel(_sum_weighted_rewards, _JIT_THRESHOLD)


def _evaluate_policies(
    action_indices: IntArray,
    mdp: _KernelMDP,
    search: _SearchState,
    augmented_matrix: FloatArray,
    values: FloatArray,
    is_proper: BoolArray,
) -> None:
    """Fill `values` and `is_proper`, which have one entry per policy.

    A value is NaN if the policy reaches a component with more states than `augmented_matrix` has rows.
    """
    for policy_index in range(len(action_indices)):
        for state in range(len(search.lowlink)):
            search.lowlink[state] = _UNVISITED
            search.policy_pairs[state] = mdp.pair_indptr[state] + action_indices[policy_index, state]
        value = 0.0
        is_policy_proper = True
        for root_index, root in enumerate(mdp.initial_states):
            if search.lowlink[root] == _UNVISITED:
                _solve_reachable_states(root, mdp, search, augmented_matrix)
            value += mdp.initial_probability[root_index] * search.V[root]
            is_policy_proper &= search.is_proper[root]
        values[policy_index] = value
        is_proper[policy_index] = is_policy_proper


_evaluate_policies_kernel = LazyKernel(_evaluate_policies, _JIT_THRESHOLD)


def _solve_reachable_states(
    root: np.integer, mdp: _KernelMDP, search: _SearchState, augmented_matrix: FloatArray
) -> None:
    """Run Tarjan's algorithm from `root`, and solve each component that fits in `augmented_matrix`."""
    lowlink, path = search.lowlink, search.path
    path[0] = root
    depth = 0
    stack_size = 0
    while depth >= 0:
        state = path[depth]
        if lowlink[state] == _UNVISITED:
            search.stack[stack_size] = state
            search.stack_index[state] = stack_size
            lowlink[state] = stack_size
            search.next_transition[state] = mdp.transition_indptr[search.policy_pairs[state]]
            stack_size += 1
        transition_stop = mdp.transition_indptr[search.policy_pairs[state] + 1]
        for transition in range(search.next_transition[state], transition_stop):
            next_state = mdp.next_state[transition]
            if not mdp.terminated[transition]:
                if lowlink[next_state] == _UNVISITED:
                    # Descend. This transition is examined again on return, to propagate the lowlink.
                    search.next_transition[state] = transition
                    depth += 1
                    path[depth] = next_state
                    break
                lowlink[state] = min(lowlink[state], lowlink[next_state])
        else:
            depth -= 1
            if lowlink[state] == search.stack_index[state]:  # The state is the root of a component.
                component = search.stack[lowlink[state] : stack_size]
                is_small = len(component) <= len(augmented_matrix)
                if is_small:
                    _solve_component(component, mdp, search, augmented_matrix)
                is_proper = _is_component_proper(component, mdp, search)
                for row, member in enumerate(component):
                    lowlink[member] = _SOLVED
                    search.is_proper[member] = is_proper
                    search.V[member] = augmented_matrix[row, len(component)] if is_small else np.nan
                stack_size = search.stack_index[state]


def _is_component_proper(component: IntArray, mdp: _KernelMDP, search: _SearchState) -> bool:
    """Return whether some transition leaves `component`, and all its successors are proper."""
    has_exit = False
    for state in component:
        pair = search.policy_pairs[state]
        for transition in range(mdp.transition_indptr[pair], mdp.transition_indptr[pair + 1]):
            next_state = mdp.next_state[transition]
            if mdp.terminated[transition]:
                has_exit = True
            elif search.lowlink[next_state] == _SOLVED:
                if not search.is_proper[next_state]:
                    return False
                has_exit = True
    return has_exit


def _solve_component(
    component: IntArray, mdp: _KernelMDP, search: _SearchState, augmented_matrix: FloatArray
) -> None:
    """Solve (I - gamma P) V = b for the states in `component`. V is left in the column after the matrix."""
    size = len(component)
    stack_start = search.stack_index[component[0]]
    for row in range(size):
        pair = search.policy_pairs[component[row]]
        for column in range(size):
            augmented_matrix[row, column] = row == column
        b = mdp.expected_reward[pair]
        for transition in range(mdp.transition_indptr[pair], mdp.transition_indptr[pair + 1]):
            next_state = mdp.next_state[transition]
            weight = mdp.gamma * mdp.probability[transition]
            if mdp.terminated[transition]:
                continue
            if search.lowlink[next_state] == _SOLVED:
                b += weight * search.V[next_state]
            else:
                augmented_matrix[row, search.stack_index[next_state] - stack_start] -= weight
        augmented_matrix[row, size] = b
    _run_gaussian_elimination(augmented_matrix, size)


def _run_gaussian_elimination(matrix: FloatArray, size: int) -> None:
    """Solve in place without pivoting. Column `size` holds the right-hand side, and then the solution."""
    last_column = np.uint64(size)
    one = np.uint64(1)  # Adding a literal 1 would convert an index to a signed type.
    for row in range(size):
        for pivot in range(row):
            factor = matrix[row, pivot]
            if factor != 0:  # The matrix is sparse, so this skips most of the work.
                for column in range(np.uint64(pivot + 1), last_column + one):
                    matrix[row, column] -= factor * matrix[pivot, column]
        scale = 1 / matrix[row, row]
        for column in range(np.uint64(row + 1), last_column + one):
            matrix[row, column] *= scale
    # Back substitution.
    for pivot in range(size - 1, 0, -1):
        solution = matrix[pivot, last_column]
        for row in range(pivot):
            matrix[row, last_column] -= matrix[row, pivot] * solution
