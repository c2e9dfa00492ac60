"""The Bellman optimality operator of an MDP.

    Q(p) = r(p) + gamma * sum over t of P(p, t) V(t), for each state-action pair p
    V(s) = max over the pairs p of state s of Q(p)

A deterministic policy is represented as `policy_pairs`: the index of the selected pair in each state.
"""

from functools import cached_property

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.exact.evaluation import MarkovRewardProcess
from stateworth.numerics.csr import CSRMatrix, sum_rows
from stateworth.numerics.gauss_seidel import iterate_until_converged, reorder_system
from stateworth.problems.mdp import Problem
from stateworth.runtime.kernel_inputs import as_contiguous_array
from stateworth.runtime.lazy_kernel import LazyKernel

NO_ACTION = -1  # In `policy_pairs`: the state is terminal, or is treated as terminal with the value 0.


class BellmanOperator:
    """The Bellman backups of `problem`.

    Attributes:
        expected_reward: Per state-action pair.
        transition_weight: Per transition: gamma times its probability, or 0 if it terminates the episode.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.expected_reward = sum_rows(problem.transition_indptr, problem.probability * problem.reward)
        self.transition_weight = problem.gamma * problem.probability
        self.transition_weight[problem.terminated] = 0

    @cached_property
    def state_transition_indptr(self) -> IntArray:
        """The row pointers that group the transitions by state rather than by pair."""
        return self.problem.transition_indptr[self.problem.pair_indptr]

    @cached_property
    def can_terminate_immediately(self) -> BoolArray:
        """Whether each state is terminal or has a transition that terminates the episode."""
        indptr = self.state_transition_indptr
        state_mask = np.diff(indptr) == 0
        terminal_transitions = np.flatnonzero(self.problem.terminated)
        state_mask[np.searchsorted(indptr, terminal_transitions, "right") - 1] = True
        return state_mask

    def compute_action_values(self, V: FloatArray) -> FloatArray:
        """Return Q for each state-action pair, by one backup of the state values `V`."""
        weighted_next_values = V[self.problem.next_state]
        weighted_next_values *= self.transition_weight
        return self.expected_reward + sum_rows(self.problem.transition_indptr, weighted_next_values)

    def compute_greedy(self, Q: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return the maximum of `Q` in each state, and the first pair that attains it.

        A terminal state has the maximum 0 and the pair `NO_ACTION`.
        """
        state_count = len(self.problem.states)
        max_Q, greedy_pairs = np.zeros(state_count), np.full(state_count, NO_ACTION)
        _fill_greedy_pairs(as_contiguous_array(self.problem.pair_indptr, np.int64), Q, max_Q, greedy_pairs)
        return max_Q, greedy_pairs

    def create_process(self, policy_pairs: IntArray) -> MarkovRewardProcess:
        """Return the Markov reward process of the deterministic policy `policy_pairs`."""
        return MarkovRewardProcess(self.problem, make_deterministic_policy(self.problem, policy_pairs))

    def run_gauss_seidel(
        self, V: FloatArray, policy_pairs: IntArray, root_mask: BoolArray, tolerance: float
    ) -> tuple[FloatArray, IntArray]:
        """Run Gauss-Seidel value iteration until it converges or reaches the limit on state updates.

        Args:
            V: The initial values, which must be a lower bound on the optimal values. Not modified.
            policy_pairs: The initial policy. A state keeps its pair unless its value changes. Not modified.
            root_mask: The states that a sweep updates first. The others follow in order of the number of
                transitions that they need to reach a state in `root_mask`.
            tolerance: A value is updated only if it changes by more than this.

        Returns:
            The new values and the new policy.
        """
        problem = self.problem
        V = V.copy()
        policy_pairs = policy_pairs.copy()
        W = CSRMatrix(problem.transition_indptr, problem.next_state, self.transition_weight)
        system = reorder_system(problem.pair_indptr, W, root_mask)
        x = V[system.state_order]
        best_pairs = np.full(len(V), NO_ACTION)
        b = self.expected_reward[system.pair_order] * system.row_scale
        iterate_until_converged(system, b, x, best_pairs, tolerance)
        V[system.state_order] = x
        is_updated = best_pairs != NO_ACTION
        policy_pairs[system.state_order[is_updated]] = system.pair_order[best_pairs[is_updated]]
        return V, policy_pairs


@LazyKernel
def _fill_greedy_pairs(
    pair_indptr: IntArray, Q: FloatArray, max_Q: FloatArray, greedy_pairs: IntArray
) -> None:
    for state in range(len(max_Q)):
        start, stop = pair_indptr[state], pair_indptr[state + 1]
        if start < stop:
            best_pair, best_value = start, Q[start]
            for pair in range(start + 1, stop):
                value = Q[np.uint64(pair)]
                best_pair += (pair - best_pair) * (value > best_value)  # A branch would be unpredictable.
                best_value = max(best_value, value)
            max_Q[state], greedy_pairs[state] = best_value, best_pair


def make_deterministic_policy(problem: Problem, policy_pairs: IntArray) -> FloatArray:
    """Return the probability of each state-action pair: 1 for those in `policy_pairs`, and otherwise 0."""
    policy = np.zeros(len(problem.pair_action))
    policy[policy_pairs[policy_pairs != NO_ACTION]] = 1
    return policy
