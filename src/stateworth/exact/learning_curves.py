"""Analytic learning curves: the mean and variance of each estimate after n episodes, without simulation.

First-visit Monte Carlo with step size 1/n averages K ~ Binomial(n, p) returns, where p is the probability
that an episode visits the state. If K is 0, the estimate keeps its initial value.

For TD(0) with a constant step size, let x be the vector of errors (estimate minus true value), followed by a
constant 1. A transition from s to t applies a linear map B(s, t) to x. So the second moment
M(s) = E[x x'; the current state is s] contributes P(s, t) B M(s) B' to M(t), and the sum over terminating
transitions is E[x x'] at the start of the next episode. An episode thus applies one linear map to
E[x x'], which contains the means and the variances.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from stateworth import progress
from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.exact import variance_bound
from stateworth.exact.evaluation import MarkovRewardProcess, check_termination, compute_policy_values
from stateworth.messages import format_argument
from stateworth.methods.base import Method
from stateworth.numerics.linear_solver import factorize_sparse
from stateworth.problems.mdp import Problem

# The cost of a TD curve grows with states * edges, where an edge is a pair of states joined by a transition.
_MAX_DENSE_TD_STATE_COUNT = 25  # Allowed with any number of edges.
_MAX_SPARSE_TD_STATE_COUNT = 40  # Allowed if states * edges <= `_MAX_STATE_EDGE_PRODUCT`.
_MAX_STATE_EDGE_PRODUCT = 6_000
_SOLVE_BLOCK_COLUMNS = 64  # Bounds the memory of the dense right-hand sides.

_MIN_LOG_PROBABILITY = -1000  # Replaces log(0), because 0 * -inf is NaN. exp(-1000) underflows to 0.

# E[1 / K] uses an asymptotic series if E[K] exceeds this, and otherwise a sum over K.
_MIN_SERIES_MEAN = 300
_MAX_SUM_TERMS = 520  # More than 12 standard deviations above `_MIN_SERIES_MEAN`.
_MIN_PROBABILITY = 1e-300  # These bounds keep log(p) and log(1 - p) finite.
_MAX_PROBABILITY = 1 - 1e-16


class LearningCurve(NamedTuple):
    """The distribution of a method's estimates. Each array has the axes (checkpoint, non-terminal state)."""

    mean: FloatArray
    variance: FloatArray
    unvisited_probability: FloatArray


class _Edge(NamedTuple):
    """All transitions between two states, which are indices into `nonterminal_states`."""

    state_index: int
    next_state_index: int  # Termination has the index `len(nonterminal_states)`.
    probability: float
    td_error_mean: float
    td_error_variance: float


def compute_learning_curve(problem: Problem, method: Method, checkpoints: Sequence[int]) -> LearningCurve:
    """Return the exact distribution of the estimates of `method` after each number of episodes.

    Args:
        problem: The MDP and the policy to evaluate.
        method: First-visit Monte Carlo with step size 1/n, or TD(0) with a constant step size.
        checkpoints: The numbers of episodes.

    Raises:
        InputError: If `method` has no analytic curve, `problem` is too large, or an episode may be truncated
            or never terminate.
    """
    process = MarkovRewardProcess(problem)
    _check_curve_supported(method, process)
    states = problem.nonterminal_states
    episode_counts = np.asarray(checkpoints, np.int64)
    true_values = compute_policy_values(problem)[states]
    initial_error = np.array(method.get_initial_values(problem.states.to_list()))[states] - true_values
    _, visit_probability = variance_bound.compute_visit_statistics(process)
    visit_probability = visit_probability[states]
    with np.errstate(divide="ignore"):
        log_no_visit_probability = np.maximum(np.log1p(-visit_probability), _MIN_LOG_PROBABILITY)
    unvisited_probability = np.exp(episode_counts[:, None] * log_no_visit_probability)

    if method.analytic_curve == "mc":
        # The law of total variance, conditioning on the number K of returns.
        inverse_counts = np.array([_compute_inverse_binomial_mean(n, visit_probability) for n in checkpoints])
        sampling_variance = process.return_variance[states] * inverse_counts
        variance = sampling_variance + unvisited_probability * (1 - unvisited_probability) * initial_error**2
        bias = unvisited_probability * initial_error
    else:
        alpha = method.step.constant
        assert alpha is not None
        with progress.track_task(f"Solving {method.label}"):
            episode_operator = _build_episode_operator(process, alpha)
            moments = _propagate_second_moments(episode_operator, np.append(initial_error, 1), episode_counts)
        bias = moments[:, -1, :-1]  # The last entry of x is 1, so the last row of E[x x'] is E[x].
        mean_squared_error = moments.diagonal(axis1=1, axis2=2)[:, :-1]
        variance = np.maximum(mean_squared_error - bias**2, 0)
    return LearningCurve(true_values + bias, variance, unvisited_probability)


def _check_curve_supported(method: Method, process: MarkovRewardProcess) -> None:
    problem = process.problem
    if method.analytic_curve is None:
        raise InputError(
            f"{method.label} has no exact learning curve. `exact=True` supports only mc (first-visit, step "
            "size 1/n) and TD(0) with a constant step size, such as td:step=0.1. "
            "Omit it to simulate the method."
        )
    state_count = len(problem.nonterminal_states)
    max_state_count = (
        variance_bound.MAX_STATE_COUNT if method.analytic_curve == "mc" else _get_max_td_state_count(process)
    )
    if state_count > max_state_count:
        raise InputError(
            f"{problem.name} is too large for the exact learning curve of {method.label}: it has "
            f"{state_count:,} non-terminal states, and the limit is {max_state_count:,}. "
            "Omit `exact=True` to simulate the method."
        )
    truncation_probability = variance_bound.compute_truncation_probability(process)
    if problem.time_limit and truncation_probability > variance_bound.NEGLIGIBLE_TRUNCATION_PROBABILITY:
        raise InputError(
            f"{format_argument('time_limit', problem.time_limit)} truncates an episode of {problem.name} "
            f"with probability {truncation_probability:.2g}, but exact curves need complete episodes. "
            "Increase the time limit, or omit `exact=True` to simulate the method."
        )
    check_termination(
        problem, advice="Exact learning curves need complete episodes. Omit `exact=True`, and set `steps`."
    )


def _get_max_td_state_count(process: MarkovRewardProcess) -> int:
    edge_count = len(np.unique(process.state * np.int64(process.state_count) + process.edge_targets))
    return min(
        _MAX_SPARSE_TD_STATE_COUNT, max(_MAX_DENSE_TD_STATE_COUNT, _MAX_STATE_EDGE_PRODUCT // edge_count)
    )


def _compute_inverse_binomial_mean(n: int, p: FloatArray) -> FloatArray:
    """Return E[1 / K; K > 0] for K ~ Binomial(`n`, `p`), for each entry of `p`."""
    # The asymptotic series in 1 / m, where m = E[K].
    m = np.maximum(n * p, 1)
    q = 1 - p
    result = 1 / m + q / m**2 + q * (1 + q) / m**3 + q * (1 + 4 * q + q**2) / m**4

    # The sum of P(K = k) / k, where m is too small for the series.
    needs_sum = ~(n * p > _MIN_SERIES_MEAN)
    k = np.arange(1, min(n, _MAX_SUM_TERMS) + 1)
    small_p = np.clip(p[needs_sum, None], _MIN_PROBABILITY, _MAX_PROBABILITY)
    log_binomial_coefficient = np.cumsum(np.log((n - k + 1) / k))
    log_pmf = log_binomial_coefficient + k * np.log(small_p) + (n - k) * np.log1p(-small_p)
    result[needs_sum] = np.exp(log_pmf) @ (1 / k)
    return result


def _propagate_second_moments(
    episode_operator: FloatArray, initial_x: FloatArray, episode_counts: IntArray
) -> FloatArray:
    """Return the matrix E[x x'] after each of `episode_counts`, by exponentiation by squaring."""
    size = len(initial_x)
    rows, columns = np.triu_indices(size)
    packed_moments = np.tile(initial_x[rows] * initial_x[columns], (len(episode_counts), 1))
    # The last entry must stay exactly 1, or its rounding error would compound over the episodes.
    episode_operator[-1] = 0
    episode_operator[-1, -1] = 1
    for bit_index in range(int(episode_counts.max()).bit_length()):
        has_bit = (episode_counts >> bit_index) % 2 == 1
        packed_moments[has_bit] = packed_moments[has_bit] @ episode_operator.T
        episode_operator = episode_operator @ episode_operator
    moments = np.empty((len(episode_counts), size, size))
    moments[:, rows, columns] = moments[:, columns, rows] = packed_moments
    return moments


def _build_episode_operator(process: MarkovRewardProcess, alpha: float) -> FloatArray:
    """Return the linear map that one episode of TD(0) with step size `alpha` applies to E[x x'].

    E[x x'] is symmetric, so it is packed: only its upper triangle is stored, as a vector.
    """
    states = process.problem.nonterminal_states
    size = len(states) + 1
    rows, columns = np.triu_indices(size)
    packed_size = len(rows)
    packed_index = np.empty((size, size), int)
    packed_index[rows, columns] = packed_index[columns, rows] = np.arange(packed_size)
    identity = sparse.eye_array(packed_size, format="csr")
    unpack_operator = identity[packed_index.ravel()]

    def build_congruence_operator(B: FloatArray) -> sparse.csr_array:
        """Return the map from M to B M B', on packed matrices."""
        kronecker_product = sparse.kron(sparse.csr_array(B), sparse.csr_array(B), "csr")
        return kronecker_product[rows * size + columns] @ unpack_operator

    # Block (t, s) is the contribution of M(s) to M(t). The last block row is for termination.
    blocks = np.full((size, len(states)), None)
    blocks.fill(sparse.csr_array(identity.shape))
    for edge in _iter_edges(process):
        s, t = edge.state_index, edge.next_state_index
        # The update is x(s) += alpha * (gamma x(t) - x(s) + TD error). If t is termination, B[s, t] is
        # B[s, -1], so the gamma term is overwritten by the mean TD error.
        B = np.eye(size)
        B[s, s] -= alpha
        B[s, t] += alpha * process.gamma
        B[s, -1] = alpha * edge.td_error_mean
        noise = np.zeros((size, size))
        noise[s, -1] = alpha * np.sqrt(edge.td_error_variance)
        blocks[t, s] = edge.probability * (build_congruence_operator(B) + build_congruence_operator(noise))
    step_operator = sparse.block_array(blocks, format="csr")

    # Summed over all episode lengths, the map is termination @ (I - continuation)^-1 @ start.
    sum_over_steps = factorize_sparse(step_operator[:-packed_size])
    termination_operator = step_operator[-packed_size:]
    start_operator = sparse.kron(process.problem.start[states, None], identity, "csc")
    column_blocks = [
        termination_operator
        @ sum_over_steps(start_operator[:, start : start + _SOLVE_BLOCK_COLUMNS].toarray())
        for start in range(0, packed_size, _SOLVE_BLOCK_COLUMNS)
    ]
    return np.hstack(column_blocks)


def _iter_edges(process: MarkovRewardProcess) -> Iterator[_Edge]:
    """Yield the edges that leave the reachable states of `process`."""
    states = process.problem.nonterminal_states
    target_count = len(states) + 1
    next_state_indices = np.where(
        process.terminated, len(states), np.searchsorted(states, process.next_state)
    )
    edge_codes = np.searchsorted(states, process.state) * target_count + next_state_indices
    weights = process.probability * process.is_reachable[process.state]
    probability = np.bincount(edge_codes, weights)
    error_sum = np.bincount(edge_codes, weights * process.td_errors)
    squared_error_sum = np.bincount(edge_codes, weights * (process.td_errors**2 + process.reward_variance))
    for edge_code in np.flatnonzero(probability):
        state_index, next_state_index = divmod(int(edge_code), target_count)
        mean = error_sum[edge_code] / probability[edge_code]
        variance = max(squared_error_sum[edge_code] / probability[edge_code] - mean**2, 0)
        yield _Edge(state_index, next_state_index, probability[edge_code], mean, variance)
