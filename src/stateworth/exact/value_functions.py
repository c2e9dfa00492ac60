"""The value functions that `solve` reports: of a given or an optimal policy, or over a finite horizon."""

from dataclasses import dataclass

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.exact.bellman import BellmanOperator, make_deterministic_policy
from stateworth.exact.evaluation import MarkovRewardProcess, estimate_rounding_error
from stateworth.exact.optimal import break_ties, solve_optimality_equations
from stateworth.exact.ties import compute_gaps, select_first_pairs
from stateworth.numerics.csr import sum_rows
from stateworth.problems.mdp import Problem


@dataclass(frozen=True, kw_only=True, eq=False)
class ValueFunction:
    """Exact values and their policy. An undefined value is NaN, and a field that was not computed is None."""

    V: FloatArray  # per state
    Q: FloatArray | None = None  # per state-action pair
    policy: FloatArray  # per state-action pair: its probability
    error_bound: float  # on the absolute error of V
    optimal_pairs: IntArray | None = None  # per state: the pair that `policy` selects
    is_optimal_pair: BoolArray | None = None  # per state-action pair: whether it ties for the maximum of Q
    return_sd: FloatArray | None = None  # per state: the standard deviation of the return
    target_sd: FloatArray | None = None  # per state: the standard deviation of the one-step TD target
    undefined_states: IntArray | None = None  # the states whose values are undefined
    zero_reward_states: IntArray | None = None  # the non-terminating states whose future rewards are all 0


def compute_value_function(
    problem: Problem, *, optimal: bool, by_action: bool, sweep_count: int | None, tolerance: float
) -> ValueFunction:
    """Compute the exact values of `problem`.

    Args:
        problem: The MDP and its policy.
        optimal: Whether to compute the optimal values instead of those of `problem.policy`.
        by_action: Whether the result must contain Q.
        sweep_count: The horizon in steps, or None for an infinite horizon.
        tolerance: The target error bound for an infinite horizon.

    Raises:
        InputError: If a required value is undefined, or the equations are numerically singular.
    """
    if sweep_count is not None:
        return _compute_finite_horizon_values(problem, sweep_count, optimal)
    if not optimal:
        return _evaluate_policy(problem, tolerance, by_action)
    solution = solve_optimality_equations(problem, tolerance)
    policy_pairs, is_tied = break_ties(problem, solution)
    return ValueFunction(
        V=solution.V,
        Q=solution.Q,
        policy=make_deterministic_policy(problem, policy_pairs),
        error_bound=solution.error_bound,
        optimal_pairs=policy_pairs,
        is_optimal_pair=is_tied,
    )


def compute_start_value(problem: Problem, V: FloatArray) -> float:
    """Return the mean of `V` over the initial state distribution. Other states may have the value NaN."""
    return float(np.sum(problem.start * V, where=problem.start > 0))


def _evaluate_policy(problem: Problem, tolerance: float, by_action: bool) -> ValueFunction:
    process = MarkovRewardProcess(problem)
    process.check_values_defined(problem.start > 0)
    nan_if_undefined = np.where(process.is_value_undefined, np.nan, 0)
    Q = return_sd = target_sd = None
    if by_action:
        Q = BellmanOperator(problem).compute_action_values(process.values)
        enters_undefined_state = process.is_value_undefined[problem.next_state] & ~problem.terminated
        Q[sum_rows(problem.transition_indptr, enters_undefined_state) > 0] = np.nan
    else:
        return_sd = np.sqrt(process.return_variance) + nan_if_undefined
        target_sd = np.sqrt(process.target_variance) + nan_if_undefined
    return ValueFunction(
        V=process.values + nan_if_undefined,
        Q=Q,
        policy=problem.policy,
        error_bound=process.compute_error_bound(tolerance),
        return_sd=return_sd,
        target_sd=target_sd,
        undefined_states=np.flatnonzero(process.is_value_undefined),
        zero_reward_states=np.flatnonzero(process.is_zero_reward_nonterminating),
    )


def _compute_finite_horizon_values(problem: Problem, sweep_count: int, optimal: bool) -> ValueFunction:
    """Apply `sweep_count` synchronous sweeps of value iteration, or of policy evaluation, to V = 0."""
    bellman = BellmanOperator(problem)
    V: FloatArray = np.zeros(len(problem.states))
    Q: FloatArray = np.zeros(len(problem.pair_action))
    error_bound = 0.0
    for _sweep in range(sweep_count):
        previous_V = V
        Q = bellman.compute_action_values(V)
        if optimal:
            V, _ = bellman.compute_greedy(Q)
        else:
            V = sum_rows(problem.pair_indptr, problem.policy * Q)
        error_bound += estimate_rounding_error(V, bellman.expected_reward)
        if np.array_equal(V, previous_V):
            break
    if not optimal:
        return ValueFunction(V=V, Q=Q, policy=problem.policy, error_bound=error_bound)
    is_tied = compute_gaps(bellman, Q) <= error_bound
    greedy_pairs = select_first_pairs(bellman, is_tied)
    policy = make_deterministic_policy(problem, greedy_pairs)
    return ValueFunction(
        V=V, Q=Q, policy=policy, error_bound=error_bound, optimal_pairs=greedy_pairs, is_optimal_pair=is_tied
    )
