"""Optimal values and policies, by policy iteration. Large problems also use Gauss-Seidel value iteration.

Policy iteration changes a state's action only for a strict improvement. At gamma 1, a proper policy (one that
terminates with probability 1) therefore stays proper, unless the new policy has a cycle with a positive mean
reward, in which case the optimal values are infinite. A state that can avoid all further rewards has one
additional option: `NO_ACTION`, with the value 0.

A pair is a state-action pair. The span of a vector is its maximum minus its minimum.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.exact.bellman import NO_ACTION, BellmanOperator, make_deterministic_policy
from stateworth.exact.evaluation import MarkovRewardProcess, estimate_rounding_error
from stateworth.exact.proper_policy import find_proper_policy, find_zero_reward_policy
from stateworth.exact.ties import attains_values, compute_gaps, select_first_pairs, select_terminating_pairs
from stateworth.numerics.linear_solver import MAX_DENSE_STATE_COUNT
from stateworth.problems.mdp import Problem

DEFAULT_TOLERANCE = 1e-8

# The limit on the value that a tied action may lose if it is repeated, relative to max |V|. If gamma is
# almost 1, an action that makes no progress is within the error bound of the best, but is not optimal.
_MAX_RELATIVE_LOSS = 1e-6

# Policy iteration.
_MIN_IMPROVEMENT_FACTOR = 4  # An improvement must exceed this multiple of the policy evaluation error.
_SPARSE_IMPROVEMENT_FRACTION = 0.01  # If a smaller fraction improves, sweeps start at the improved states.

# Modified policy iteration.
_MAX_SPAN_RATIO = 0.7  # Iteration continues while the residual has span / previous span below this.
_MAX_EVALUATION_SWEEPS = 60
_MAX_EVALUATION_TOLERANCE = 0.1  # Relative to the residual's span.

# The initial policy at gamma 1.
_MAX_INITIAL_HORIZON = 1e9  # With a longer expected episode, values are too inaccurate to compare actions.
_EPISODE_LENGTH_GAMMA = 1 - 1e-10  # Keeps the episode length of every policy computable.


class OptimalSolution(NamedTuple):
    """The solution of the Bellman optimality equations."""

    V: FloatArray  # per state
    Q: FloatArray  # per state-action pair
    policy_pairs: IntArray  # per state: an optimal pair, or `NO_ACTION` if the state is terminal
    error_bound: float  # on the absolute error of V
    horizon: float  # a bound on the expected discounted length of an episode under `policy_pairs`


def compute_optimal_values(problem: Problem) -> tuple[FloatArray, FloatArray, IntArray]:
    """Return the fields `V`, `Q` and `policy_pairs` of `solve_optimality_equations(problem)`."""
    solution = solve_optimality_equations(problem)
    return solution.V, solution.Q, solution.policy_pairs


def compute_optimal_policy(problem: Problem) -> FloatArray:
    """Return the probability of each state-action pair under the optimal policy that `solve` reports."""
    policy_pairs, _ = break_ties(problem, solve_optimality_equations(problem))
    return make_deterministic_policy(problem, policy_pairs)


def break_ties(problem: Problem, solution: OptimalSolution) -> tuple[IntArray, BoolArray]:
    """Return the first optimal pair of each state, and whether each pair is optimal.

    Pairs are tied if their values differ by at most the error bound. Such differences add up along an
    episode, so if the policy then loses more than the error bound, the limit is error bound / horizon.
    At gamma 1, a state has a later optimal pair if the first would never terminate.
    """
    bellman = BellmanOperator(problem)

    def select_pairs(is_tied: BoolArray) -> IntArray:
        if problem.gamma < 1:
            return select_first_pairs(bellman, is_tied)
        is_tied[solution.policy_pairs[problem.nonterminal_states]] = True
        return select_terminating_pairs(bellman, is_tied, solution.policy_pairs)

    gaps = compute_gaps(bellman, solution.Q)
    horizon = max(solution.horizon, 1)
    max_gap = min(solution.error_bound, _MAX_RELATIVE_LOSS * float(abs(solution.V).max()) / horizon)
    is_tied = gaps <= max_gap
    policy_pairs = select_pairs(is_tied)
    safe_gap = min(max_gap, solution.error_bound / horizon)
    if gaps[policy_pairs[problem.nonterminal_states]].max(initial=0) > safe_gap and not attains_values(
        bellman.create_process(policy_pairs), solution.V, solution.error_bound
    ):
        is_tied = gaps <= safe_gap
        policy_pairs = select_pairs(is_tied)
    return policy_pairs, is_tied


def solve_optimality_equations(problem: Problem, tolerance: float = DEFAULT_TOLERANCE) -> OptimalSolution:
    """Return an optimal policy of `problem` and its values, to within `tolerance` if rounding allows.

    Raises:
        InputError: If gamma is 1 and an optimal value is infinite or undefined.
    """
    bellman = BellmanOperator(problem)
    return _solve_undiscounted(bellman) if problem.gamma == 1 else _solve_discounted(bellman, tolerance)


def _solve_discounted(bellman: BellmanOperator, tolerance: float) -> OptimalSolution:
    problem = bellman.problem
    one_minus_gamma = 1 - problem.gamma
    residual_tolerance = tolerance * one_minus_gamma / 2  # The other half is a margin for rounding error.
    max_reward, policy_pairs = bellman.compute_greedy(bellman.expected_reward)
    if len(policy_pairs) > MAX_DENSE_STATE_COUNT:
        if not problem.terminated.any():
            V = _run_modified_policy_iteration(bellman, max_reward, residual_tolerance)
            solution = _build_discounted_solution(bellman, V)
            if solution.error_bound <= tolerance:
                return solution
        min_value = min(float(max_reward.min()), 0) / one_minus_gamma
        lower_bound = np.where(policy_pairs == NO_ACTION, 0, min_value)
        V, policy_pairs = bellman.run_gauss_seidel(
            lower_bound, policy_pairs, bellman.can_terminate_immediately, residual_tolerance
        )
        solution = _build_discounted_solution(bellman, V)
        if solution.error_bound <= tolerance:
            return solution
        policy_pairs = solution.policy_pairs
    process, policy_pairs = _run_policy_iteration(bellman, policy_pairs)
    return _build_discounted_solution(bellman, process.values)._replace(policy_pairs=policy_pairs)


def _build_discounted_solution(bellman: BellmanOperator, V: FloatArray) -> OptimalSolution:
    """Return `V` with its greedy policy and the error bound: Bellman residual / (1 - gamma)."""
    problem = bellman.problem
    Q = bellman.compute_action_values(V)
    max_Q, greedy_pairs = bellman.compute_greedy(Q)
    greedy_rewards = bellman.expected_reward[greedy_pairs[problem.nonterminal_states]]
    bellman_residual = abs(max_Q - V).max() + estimate_rounding_error(V, greedy_rewards)
    error_bound = float(bellman_residual / (1 - problem.gamma))
    return OptimalSolution(V, Q, greedy_pairs, error_bound, horizon=1 / (1 - problem.gamma))


def _run_modified_policy_iteration(bellman: BellmanOperator, V: FloatArray, tolerance: float) -> FloatArray:
    """Approximate the optimal values of a continuing task, starting from `V`.

    If the chain mixes quickly, the Bellman residual soon becomes the same constant c in every state, and
    adding c / (1 - gamma) removes the error. The iteration stops when the span of the residual is within
    `tolerance` or shrinks too slowly, so the caller must check the result.
    """
    problem = bellman.problem
    W = csr_array(
        (bellman.transition_weight, problem.next_state, problem.transition_indptr.astype(np.int32)),
        shape=(len(bellman.expected_reward), len(V)),
    )
    previous_span = np.inf
    while True:
        max_Q, greedy_pairs = bellman.compute_greedy(bellman.expected_reward + W @ V)
        increment = max_Q - V
        span = np.ptp(increment)
        if span <= tolerance or not span < previous_span * _MAX_SPAN_RATIO:
            return V + np.median(increment) / (1 - problem.gamma)
        previous_span = span
        V = max_Q

        # Evaluate the greedy policy approximately, with a tolerance that shrinks with `span`.
        policy_W = W[greedy_pairs]
        value_span = np.ptp(V)
        relative_tolerance = min(_MAX_EVALUATION_TOLERANCE, (span / value_span) ** 2 if value_span else 1)
        evaluation_tolerance = max(span * relative_tolerance, tolerance / 2)
        for _ in range(_MAX_EVALUATION_SWEEPS):
            increment = policy_W @ (increment - increment[0])  # A constant offset does not affect the span.
            V += increment
            if np.ptp(increment) < evaluation_tolerance:
                break


def _run_policy_iteration(
    bellman: BellmanOperator, policy_pairs: IntArray, process: MarkovRewardProcess | None = None
) -> tuple[MarkovRewardProcess, IntArray]:
    """Improve `policy_pairs` until no improvement exceeds the numerical error of policy evaluation.

    `process` is the Markov reward process of `policy_pairs`, or None to create it. Return the final process
    and policy.
    """
    if process is None:
        process = bellman.create_process(policy_pairs)
    while True:
        V = process.values
        Q = bellman.compute_action_values(V)
        max_Q, greedy_pairs = bellman.compute_greedy(Q)
        has_action = policy_pairs != NO_ACTION
        evaluation_residual = abs(Q[policy_pairs[has_action]] - V[has_action]).max(initial=0)
        min_improvement = _MIN_IMPROVEMENT_FACTOR * (evaluation_residual + estimate_rounding_error(V))
        is_improved = max_Q > V + min_improvement
        if not is_improved.any():
            return process, policy_pairs

        greedy_pairs = np.where(is_improved, greedy_pairs, policy_pairs)
        if len(V) > MAX_DENSE_STATE_COUNT:
            # A greedy step propagates an improvement by only one transition, and sweeps propagate it further.
            is_sparse = is_improved.mean() < _SPARSE_IMPROVEMENT_FRACTION
            root_mask = is_improved if is_sparse else bellman.can_terminate_immediately
            greedy_pairs = bellman.run_gauss_seidel(
                np.where(is_improved, max_Q, V), greedy_pairs, root_mask, min_improvement
            )[1]
        greedy_process = bellman.create_process(greedy_pairs)
        if greedy_process.gamma == 1 and greedy_process.is_nonterminating.any():
            _check_no_positive_cycle(greedy_process)
            # A new cycle with no positive reward can only result from rounding error, so it is reverted.
            greedy_pairs = np.where(greedy_process.is_nonterminating, policy_pairs, greedy_pairs)
            greedy_process = bellman.create_process(greedy_pairs)
        if not (greedy_process.values - V).sum() > 0:
            return process, policy_pairs
        process, policy_pairs = greedy_process, greedy_pairs


def _check_no_positive_cycle(process: MarkovRewardProcess) -> None:
    """Raise `InputError` if a non-terminating state of an improved policy has a positive expected reward."""
    if (process.compute_expectation(process.reward)[process.is_nonterminating] > 0).any():
        problem = process.problem
        states = np.flatnonzero(process.is_nonterminating)
        raise InputError(
            f"Under some policy, an episode never ends from {problem.format_states(states)} of "
            f"{problem.name} and its return grows without limit, so the optimal values are infinite with "
            "`gamma=1`. Use a `gamma` below 1."
        )


def _solve_undiscounted(bellman: BellmanOperator) -> OptimalSolution:
    zero_reward_pairs = find_zero_reward_policy(bellman.problem)
    has_zero_reward_policy = zero_reward_pairs != NO_ACTION
    process, policy_pairs = _limit_episode_length(
        bellman, find_proper_policy(bellman, has_zero_reward_policy)
    )

    # Policy iteration only increases the values, so `NO_ACTION` has to be considered only once.
    prefers_zero = has_zero_reward_policy & (process.values < -estimate_rounding_error(process.values))
    if prefers_zero.any():
        policy_pairs = np.where(prefers_zero, NO_ACTION, policy_pairs)
        process = bellman.create_process(policy_pairs)
    process, policy_pairs = _run_policy_iteration(bellman, policy_pairs, process)

    V = process.values
    Q = bellman.compute_action_values(V)
    max_Q, _ = bellman.compute_greedy(Q)
    bellman_residual = abs(max_Q - V).max()
    bellman_residual += estimate_rounding_error(V, process.compute_expectation(abs(process.reward)))

    needs_action = has_zero_reward_policy & (policy_pairs == NO_ACTION)
    if needs_action.any():
        policy_pairs = np.where(needs_action, zero_reward_pairs, policy_pairs)
        # Non-terminating states of value 0 must also follow the zero-reward policy. Otherwise they could form
        # a cycle of nonzero rewards with the `needs_action` states, and its value would be undefined.
        is_nonterminating = bellman.create_process(policy_pairs).is_nonterminating
        has_zero_value = has_zero_reward_policy & (bellman_residual >= V)
        policy_pairs = np.where(is_nonterminating & has_zero_value, zero_reward_pairs, policy_pairs)
    return OptimalSolution(V, Q, policy_pairs, float(bellman_residual * process.horizon), process.horizon)


def _limit_episode_length(
    bellman: BellmanOperator, policy_pairs: IntArray
) -> tuple[MarkovRewardProcess, IntArray]:
    """Return a process and a proper policy whose episodes are short enough to evaluate.

    The policy is `policy_pairs` if its expected episode length is below `_MAX_INITIAL_HORIZON` from every
    state. Otherwise it is the policy that minimizes the expected episode length.
    """
    with suppress(InputError):
        process = bellman.create_process(policy_pairs)
        if process.horizon < _MAX_INITIAL_HORIZON:
            return process, policy_pairs
    step_costs = np.full(len(bellman.transition_weight), -1.0)
    shortest_path_problem = replace(bellman.problem, reward=step_costs, gamma=_EPISODE_LENGTH_GAMMA)
    shortest_path_pairs = _run_policy_iteration(BellmanOperator(shortest_path_problem), policy_pairs)[1]
    is_nonterminating = bellman.create_process(shortest_path_pairs).is_nonterminating
    policy_pairs = np.where(is_nonterminating, policy_pairs, shortest_path_pairs)
    return bellman.create_process(policy_pairs), policy_pairs
