"""Reference implementations of policy evaluation and optimization, using dense matrices and enumeration."""

from itertools import product

import numpy as np


def evaluate_deterministic_policy(problem, action_indices):
    """Return the expected return from the start, and whether episodes terminate with probability 1."""
    state_count = len(problem.states)
    P = np.zeros((state_count, state_count))
    expected_reward = np.zeros(state_count)
    for state in problem.nonterminal_states:
        pair = problem.pair_indptr[state] + action_indices[state]
        for transition in range(problem.transition_indptr[pair], problem.transition_indptr[pair + 1]):
            probability = problem.probability[transition]
            expected_reward[state] += probability * problem.reward[transition]
            if not problem.terminated[transition]:
                P[state, problem.next_state[transition]] += probability
    is_proper = (problem.start @ np.linalg.matrix_power(P, 2**30)).sum() < 1e-9
    if problem.gamma == 1 and not is_proper:
        return np.nan, False
    gamma = problem.gamma - 1e-14  # Unreachable cycles would make the matrix singular at gamma 1.
    return problem.start @ np.linalg.solve(np.eye(state_count) - gamma * P, expected_reward), is_proper


def maximize_over_all_policies(P, R, gamma):
    """Return the maximum value of each state over all deterministic policies.

    `P[state, action, next_state]` has the terminal state last, and `R[state, action]` is the reward. The
    result is inf where the return can grow without limit, and -inf where no policy has a defined value.
    """
    state_count, action_count = R.shape
    states = np.arange(state_count)
    optimal_values = np.full(state_count, -np.inf)
    for policy in product(range(action_count), repeat=state_count):
        rewards = R[states, policy]
        matrix_power = gamma * P[states, policy, :-1]
        visits = np.eye(state_count)
        for _ in range(14):  # Each iteration doubles the horizon.
            visits = visits + matrix_power @ visits
            matrix_power = matrix_power @ matrix_power
        V = visits @ rewards
        has_rewards_beyond_horizon = (matrix_power @ visits) @ abs(rewards) > 1e-6
        is_increasing = matrix_power @ V > 20
        V = np.where(has_rewards_beyond_horizon, np.where(is_increasing, np.inf, -np.inf), V)
        optimal_values = np.maximum(optimal_values, V)
    return optimal_values
