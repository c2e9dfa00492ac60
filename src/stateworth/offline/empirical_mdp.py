"""The maximum-likelihood Markov decision process (MDP) of a log.

A *pair* is a state and an action that the log takes in it. A *transition* is a pair and a next state that
followed it, or `TERMINAL`. A policy is an array with a probability for each pair. Its values solve
V = r + gamma P V, where r and P are the empirical mean rewards and transition probabilities under the policy.

A state is *determined* if it has an outgoing transition and, with gamma = 1, an observed path to termination.
A transition into an undetermined state is modeled as a self-loop, which favors no action.

If the steps have propensity weights, every count is an effective sample size, except for `step_counts`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.sparse import csr_array

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.csr import CSRMatrix, rows_to_indptr
from stateworth.numerics.graphs import find_ancestors
from stateworth.numerics.linear_solver import solve_linear_system

TERMINAL = -1  # The next state of a transition that terminates its episode.
REWARD_POWER_COUNT = 5  # The powers 0 to 4 give the count and the first four moments.
ROUNDING_TOLERANCE = 1e-12  # A relative difference below this is floating-point rounding error.


class PowerSums(NamedTuple):
    """The sums of x, x^2 and x^3 over logged steps, for some quantity x."""

    first: FloatArray
    second: FloatArray
    third: FloatArray


class TransitionSums(NamedTuple):
    """The sufficient statistics of a set of episodes."""

    reward_powers: FloatArray  # Entry [k, t] is the sum of reward^k over the steps of transition t.
    start_counts: FloatArray  # per state: the number of episodes that start there

    def sum_affine_powers(self, scale: FloatArray | float, shift: FloatArray) -> PowerSums:
        """Return the power sums of `scale` * reward + `shift` over the steps of each transition."""
        counts, totals, squares, cubes, _ = self.reward_powers
        mean = divide_or_default(totals, counts)
        central_squares = squares - mean * totals
        central_cubes = cubes - mean * (3 * squares - 2 * mean * totals)

        # If all rewards of a transition are equal, its central sums are only rounding error.
        masked_scale = scale * (central_squares > ROUNDING_TOLERANCE * squares)
        central_squares = masked_scale * scale * central_squares
        central_cubes = masked_scale * scale**2 * central_cubes
        mean = scale * mean + shift

        squared_mean_sums = counts * mean**2
        return PowerSums(
            first=counts * mean,
            second=central_squares + squared_mean_sums,
            third=central_cubes + mean * (3 * central_squares + squared_mean_sums),
        )

    def sum_shifted_fourth_powers(self, shift: FloatArray) -> FloatArray:
        """Return the sum of (reward + `shift`)^4 over the steps of each transition."""
        counts, totals, squares, cubes, fourth_powers = self.reward_powers
        mean = divide_or_default(totals, counts)
        central = self.sum_affine_powers(1.0, -mean)
        central_fourth = fourth_powers - mean * (4 * cubes - mean * (6 * squares - 3 * mean * totals))
        # If the rewards vary little relative to their mean, the higher central sums are only rounding error.
        is_accurate = central_fourth > ROUNDING_TOLERANCE * fourth_powers
        mean = mean + shift
        return is_accurate * (central_fourth + 4 * mean * central.third) + mean**2 * (
            6 * central.second + counts * mean**2
        )


@dataclass(frozen=True, eq=False)
class EmpiricalMDP:
    """The pairs and transitions of a log, and linear-algebra policy evaluation on them.

    Attributes:
        pair_state: The state of each pair, in ascending order.
        pair_action: The action of each pair.
        transition_pair: The pair index of each transition, in ascending order.
        next_state: The next state of each transition, or `TERMINAL`.
        sums: The counts and reward sums, which may cover only some of the log's episodes.
        state_group: The group index of each state. No transition connects two groups.
        action_count: The number of distinct actions in the whole log.
        gamma: The discount factor.
        design_effect: For each pair, the number of logged steps divided by their effective sample size.
        unsupported_fraction: For each pair, the fraction of its state's visits in which the behavior policy
            could not take the action, so that the pair's steps do not represent those visits.
    """

    pair_state: IntArray
    pair_action: IntArray
    transition_pair: IntArray
    next_state: IntArray
    sums: TransitionSums
    state_group: IntArray
    action_count: int
    gamma: float
    design_effect: FloatArray | float = 1.0
    unsupported_fraction: FloatArray | float = 0.0

    @property
    def state_count(self) -> int:
        return len(self.state_group)

    @property
    def pair_codes(self) -> IntArray:
        """The code state * `action_count` + action of each pair, in ascending order."""
        return self.pair_state * self.action_count + self.pair_action

    @property
    def transition_codes(self) -> IntArray:
        """For each transition, pair code * (`state_count` + 1) + next state + 1, in ascending order."""
        return self.pair_codes[self.transition_pair] * (self.state_count + 1) + (self.next_state - TERMINAL)

    @cached_property
    def pair_group(self) -> IntArray:
        return self.state_group[self.pair_state]

    @cached_property
    def transition_state(self) -> IntArray:
        """The state that each transition leaves."""
        return self.pair_state[self.transition_pair]

    @property
    def transition_counts(self) -> FloatArray:
        return self.sums.reward_powers[0]

    @property
    def reward_sums(self) -> FloatArray:
        return self.sums.reward_powers[1]

    @property
    def squared_reward_sums(self) -> FloatArray:
        return self.sums.reward_powers[2]

    @cached_property
    def pair_counts(self) -> FloatArray:
        """The sample size of each pair, n(s, a)."""
        return self.sum_by_pair(self.transition_counts)

    @cached_property
    def step_counts(self) -> FloatArray:
        """The number of logged steps of each pair."""
        return self.pair_counts * self.design_effect

    @cached_property
    def visit_counts(self) -> FloatArray:
        """The sample size of each state, n(s), which is the sum of n(s, a) over its pairs."""
        return self.sum_by_state(self.pair_counts)

    @cached_property
    def episode_counts(self) -> FloatArray:
        """The number of episodes in each group."""
        return self.sum_by_group(self.sums.start_counts)

    @cached_property
    def behavior_policy(self) -> FloatArray:
        """The empirical action frequencies, mu(a | s)."""
        return divide_or_default(self.step_counts, self.sum_by_state(self.step_counts)[self.pair_state])

    @cached_property
    def start_distribution(self) -> FloatArray:
        """The probability that an episode starts in each state. It sums to 1 in each group."""
        return divide_or_default(self.sums.start_counts, self.episode_counts[self.state_group])

    @cached_property
    def is_determined(self) -> BoolArray:
        """Whether the log determines the value of each state."""
        if self.gamma < 1:
            return self.visit_counts > 0
        return self.find_terminating_states(self.behavior_policy)

    @cached_property
    def has_undetermined_successor(self) -> BoolArray:
        """Whether each transition leads to an undetermined state."""
        return (self.next_state != TERMINAL) & ~self.is_determined[self.next_state]

    @cached_property
    def bootstrap_state(self) -> IntArray:
        """The state s' in the TD target of each transition, r + `transition_discount` * V(s')."""
        has_no_next_value = self.has_undetermined_successor | (self.next_state == TERMINAL)
        return np.where(has_no_next_value, self.transition_state, self.next_state)

    @cached_property
    def transition_discount(self) -> FloatArray:
        """`gamma` for each transition, or 0 if it terminates or leaves an undetermined state."""
        return self.gamma * ((self.next_state != TERMINAL) & self.is_determined[self.transition_state])

    def deflate_counts(self, group_design_effect: FloatArray) -> Self:
        """Return the same MDP with the sample sizes of each group divided by `group_design_effect`."""
        pair_factor = group_design_effect[self.pair_group]
        sums = self.sums._replace(reward_powers=self.sums.reward_powers / pair_factor[self.transition_pair])
        return replace(self, sums=sums, design_effect=self.design_effect * pair_factor)

    def sum_by_pair(self, per_transition: FloatArray) -> FloatArray:
        return _sum_by_index(self.transition_pair, per_transition, len(self.pair_state))

    def sum_by_state(self, per_pair: FloatArray | BoolArray) -> FloatArray:
        return _sum_by_index(self.pair_state, per_pair, self.state_count)

    def sum_by_group(self, per_state: FloatArray) -> FloatArray:
        return _sum_by_index(self.state_group, per_state)

    def sum_pairs_by_group(self, per_pair: FloatArray | BoolArray) -> FloatArray:
        return self.sum_by_group(self.sum_by_state(per_pair))

    def average_over_starts(self, per_state: FloatArray) -> FloatArray:
        """Return the mean of `per_state` under the start distribution of each group."""
        return self.sum_by_group(self.start_distribution * per_state)

    def count_undetermined_successors(self) -> FloatArray:
        """Return the number of steps of each pair that lead to an undetermined state."""
        return self.sum_by_pair(self.transition_counts * self.has_undetermined_successor)

    def find_possible_transitions(self, policy: FloatArray) -> BoolArray:
        """Return whether each transition has a positive probability under `policy`."""
        return (policy[self.transition_pair] > 0) & (self.transition_counts > 0)

    def find_terminating_states(self, policy: FloatArray) -> BoolArray:
        """Return whether each state has an observed path to termination under `policy`."""
        is_possible = self.find_possible_transitions(policy)
        is_terminal = self.next_state == TERMINAL
        final_states = self.transition_state[is_possible & is_terminal]
        is_final = np.bincount(final_states, minlength=self.state_count) > 0
        is_edge = is_possible & ~is_terminal
        indptr = rows_to_indptr(self.transition_state[is_edge], self.state_count)
        return find_ancestors(indptr, self.next_state[is_edge], is_final)

    def mix_with_behavior_policy(
        self, policy: FloatArray | BoolArray, weight: FloatArray | float = 1.0
    ) -> FloatArray:
        """Return `policy` * `weight`, and give the remaining probability to the behavior policy."""
        weighted_policy = policy * weight
        remainder = 1 - self.sum_by_state(weighted_policy)
        remainder = np.where(remainder > ROUNDING_TOLERANCE, remainder, 0)
        return weighted_policy + remainder[self.pair_state] * self.behavior_policy

    def build_policy_matrix(self, policy: FloatArray) -> csr_array:
        """Return the matrix that averages the pairs of each state with the probabilities of `policy`."""
        return csr_array((policy, (self.pair_state, np.arange(len(policy)))), (self.state_count, len(policy)))

    def solve_bellman_equation(self, policy: FloatArray, state_rewards: FloatArray) -> FloatArray:
        """Return x such that x = `state_rewards` + gamma P x under `policy`, for one or several columns."""
        states, next_states, weights = self._get_discounted_edges(policy)
        matrix = CSRMatrix(rows_to_indptr(states, self.state_count), next_states, weights)
        return solve_linear_system(matrix, state_rewards)

    def evaluate_policy(self, policy: FloatArray) -> FloatArray:
        """Return V under `policy`. An undetermined state gets the visit-weighted mean value of its group."""
        state_rewards = self.sum_by_state(
            policy * divide_or_default(self.sum_by_pair(self.reward_sums), self.pair_counts)
        )
        V = self.solve_bellman_equation(policy, state_rewards)
        weights = self.visit_counts * self.is_determined
        group_means = divide_or_default(self.sum_by_group(weights * V), self.sum_by_group(weights))
        return np.where(self.is_determined, V, group_means[self.state_group])

    def compute_action_values(self, V: FloatArray) -> FloatArray:
        """Return Q for each pair: the mean of its TD targets r + gamma V(s')."""
        bootstrap_weights = self.transition_counts * self.transition_discount
        target_sums = self.reward_sums + bootstrap_weights * V[self.bootstrap_state]
        return divide_or_default(self.sum_by_pair(target_sums), self.pair_counts)

    def compute_advantage_variance(self, variance: FloatArray) -> FloatArray:
        """Return the variance of Q(s, a) - sum_b mu(b | s) Q(s, b), for independent Q with `variance`."""
        baseline_variance = self.sum_by_state(self.behavior_policy**2 * variance)[self.pair_state]
        return np.maximum(variance * (1 - 2 * self.behavior_policy) + baseline_variance, 0)

    def compute_expected_next_values(self, state_values: FloatArray) -> FloatArray:
        """Return gamma E[x(s') | s, a] for each pair, for each column x of `state_values`."""
        probabilities = divide_or_default(self.transition_counts, self.pair_counts[self.transition_pair])
        matrix = csr_array(
            (self.transition_discount * probabilities, (self.transition_pair, self.bootstrap_state)),
            shape=(len(self.pair_state), self.state_count),
        )
        return matrix @ state_values

    def sum_residual_powers(self, V: FloatArray, baseline: FloatArray) -> PowerSums:
        """Return the power sums of r + gamma V(s') - `baseline` over the steps of each pair."""
        shift = self.transition_discount * V[self.bootstrap_state] - baseline[self.transition_pair]
        return PowerSums(*map(self.sum_by_pair, self.sums.sum_affine_powers(1.0, shift)))

    def compute_occupancy(self, policy: FloatArray) -> FloatArray:
        """Return d(s), the expected discounted number of visits to each state per episode under `policy`."""
        states, next_states, weights = self._get_discounted_edges(policy)
        order = np.argsort(next_states, kind="stable")
        transpose = CSRMatrix(rows_to_indptr(next_states, self.state_count), states[order], weights[order])
        return solve_linear_system(transpose, self.start_distribution)

    def compute_step_weights(self, policy: FloatArray) -> FloatArray:
        """Return d(s) pi(a | s) / n(s, a), the weight of one step of each pair in the value of `policy`."""
        return divide_or_default(self.compute_occupancy(policy)[self.pair_state] * policy, self.pair_counts)

    def _get_discounted_edges(self, policy: FloatArray) -> tuple[IntArray, IntArray, FloatArray]:
        """Return the row indices, column indices and values of the nonzero entries of gamma P."""
        weights = divide_or_default(policy, self.pair_counts)[self.transition_pair]
        weights = weights * self.transition_counts * self.transition_discount
        nonzero = np.flatnonzero(weights)
        return self.transition_state[nonzero], self.bootstrap_state[nonzero], weights[nonzero]


def _sum_by_index(indices: IntArray, values: FloatArray | BoolArray, min_length: int = 0) -> FloatArray:
    return np.bincount(indices, values, min_length).astype(np.float64, copy=False)
