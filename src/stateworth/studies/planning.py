"""Certainty equivalence: the optimal policy of the maximum-likelihood model of sampled steps.

Q-learning uses each step once, and its errors decay slowly if gamma is near 1. A Bellman error can then
exceed the difference between two actions. Solving the model of the same number of steps leaves only sampling
error (Sutton and Barto, sections 6.3 and 8.1).
"""

from dataclasses import replace

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.exact.optimal import compute_optimal_values
from stateworth.problems.builder import Transitions, build_problem
from stateworth.studies.training import LearnedValues

PLANNING_LABEL = "certainty equivalence"

# A reward depends on the episode step only if its regression has this many samples and this F statistic,
# which is |t| > 5. Chance then rarely affects any of thousands of transitions.
_MIN_REGRESSION_SAMPLES = 10
_MIN_F_STATISTIC = 25


def estimate_mean_rewards(
    transition_indices: IntArray, rewards: FloatArray, is_episode_end: BoolArray
) -> FloatArray:
    """Return the mean reward of each transition, adjusted to a common episode step.

    A reward may depend on the elapsed time, which the state omits. A route that is reached only late, by
    exploration, then seems worse than it is. So each transition's reward is regressed on the episode step,
    and a significant regression is evaluated at a step that all transitions share (analysis of covariance).

    Args:
        transition_indices: For each step, the index of its transition.
        rewards: For each step, its reward.
        is_episode_end: For each step, whether it is the last of its episode.
    """

    def sum_by_transition(values: FloatArray | IntArray) -> FloatArray:
        return np.bincount(transition_indices, values).astype(float)

    step_indices = np.arange(len(rewards))
    is_episode_start = np.append(True, is_episode_end[:-1])
    episode_steps = step_indices - np.maximum.accumulate(step_indices * is_episode_start)
    counts = np.bincount(transition_indices)
    mean_rewards = sum_by_transition(rewards) / counts
    mean_steps = sum_by_transition(episode_steps) / counts
    x = episode_steps - mean_steps[transition_indices]
    y = rewards - mean_rewards[transition_indices]
    sxx, sxy, syy = map(sum_by_transition, (x * x, x * y, y * y))
    slopes = sxy / np.where(sxx > 0, sxx, np.inf)
    explained = slopes * sxy  # F = (n - 2) * explained / (syy - explained)
    is_significant = (counts - 2) * explained > _MIN_F_STATISTIC * (syy - explained)
    is_adjusted = is_significant & (counts >= _MIN_REGRESSION_SAMPLES)
    if not is_adjusted.any():
        return mean_rewards
    common_step = np.average(mean_steps, weights=counts * is_adjusted)
    return mean_rewards + is_adjusted * slopes * (common_step - mean_steps)


def solve_empirical_model(
    samples: Transitions, counts: IntArray, gamma: float, fallback: LearnedValues
) -> LearnedValues | None:
    """Return the optimal values of the model that `samples` estimate, or None if it has no optimum.

    The model has only the actions that were sampled.

    Args:
        samples: The distinct transitions, each with its mean observed reward. `probability` is ignored.
        counts: How often each of `samples` occurred.
        gamma: The discount.
        fallback: Supplies the table shape, and the action of each state that has no samples.
    """
    state_count, action_count = fallback.Q.shape
    samples, counts = samples.select_rows(counts > 0), counts[counts > 0]
    pair_keys = samples.state.astype(np.int64) * action_count + samples.action
    model = build_problem(
        "the empirical model",
        pl.int_range(state_count, eager=True),
        pl.int_range(action_count, eager=True),
        samples._replace(probability=counts / np.bincount(pair_keys, counts)[pair_keys]),
    )
    try:
        _, pair_values, policy_pairs = compute_optimal_values(replace(model, gamma=gamma))
    except InputError:  # At gamma 1, the sampled steps may include a cycle with a positive mean reward.
        return None
    Q = np.full(fallback.Q.shape, np.nan)
    Q[model.pair_state, model.pair_action] = pair_values
    states = model.nonterminal_states
    greedy_actions = fallback.greedy_actions.copy()
    greedy_actions[states] = model.pair_action[policy_pairs[states]]
    return LearnedValues(PLANNING_LABEL, Q, Q[np.arange(state_count), greedy_actions], greedy_actions)
