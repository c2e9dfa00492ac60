"""Batch TD(0) for many runs: count the transitions, then solve the maximum-likelihood model.

The values satisfy, for each visited state s,

    V(s) = (sum of R + gamma V(S') over the steps from s) / (number of steps from s).
"""

import numpy as np

from stateworth.array_types import FloatArray, IntArray, RecordArray
from stateworth.engine.rollout import RolloutBlock
from stateworth.numerics.csr import rows_to_indptr
from stateworth.numerics.linear_solver import solve_linear_systems
from stateworth.runtime.jit import nonallocating_kernel


class BatchTDPredictor:
    """The batch TD estimates of several runs. It has the same interface as `TabularPredictor`.

    Args:
        steps: The transition records that rollout blocks refer to.
        initial: The initial values, with shape (1, state count).
        runs: The number of runs.

    Attributes:
        visit_counts: The number of steps from each state, by run and state.
    """

    def __init__(self, steps: RecordArray, initial: FloatArray, runs: int) -> None:
        state_count = initial.shape[1]
        self._initial_values = initial[0]
        self._transitions = steps[:0]  # The transitions of every problem so far, concatenated.
        self._transition_counts = np.zeros((runs, 0))
        self._reward_sums = np.zeros((runs, state_count))
        self.visit_counts = np.zeros((runs, state_count), np.int64)
        self._append_transitions(steps)

    def _append_transitions(self, steps: RecordArray) -> None:
        self._current_steps = steps
        self._current_offset = len(self._transitions)
        self._transitions = np.concatenate([self._transitions, steps])
        self._transition_counts = np.pad(self._transition_counts, ((0, 0), (0, len(steps))))
        # The solver needs each state's transitions to be contiguous. They are not after a change of problem,
        # or with a time limit, for which `PolicyChain` appends a truncated copy of every transition.
        self._sort_order = np.argsort(self._transitions["state"], kind="stable")
        self._sorted_transitions = self._transitions[self._sort_order]
        self._indptr = rows_to_indptr(self._sorted_transitions["state"], len(self._initial_values))

    def update(self, steps: RecordArray, block: RolloutBlock) -> None:
        """Count the steps of `block`, which holds indices into the transition records `steps`.

        If `steps` is not the array of the previous call, it is another problem with the same states. The
        estimates then pool the experience from all problems.
        """
        if steps is not self._current_steps:
            self._append_transitions(steps)
        _count_transitions(
            steps, block, self._current_offset, self._transition_counts, self._reward_sums, self.visit_counts
        )

    def get_values(self) -> FloatArray:
        """Return the estimates, with shape (run count, 1, state count)."""
        transitions = self._sorted_transitions
        divisors = np.maximum(self.visit_counts, 1)
        discounted_probabilities = (
            self._transition_counts[:, self._sort_order]
            * transitions["discount"]
            / divisors[:, transitions["state"]]
        )
        # An unvisited state has no transitions, so the equation V(s) = initial value keeps it unchanged.
        mean_rewards = np.where(self.visit_counts > 0, self._reward_sums / divisors, self._initial_values)
        next_states = transitions["next_state"].astype(np.int32)
        V = solve_linear_systems(self._indptr, next_states, discounted_probabilities, mean_rewards)
        # With gamma = 1, a state with no observed path to termination has no fixed point. It keeps its
        # initial value.
        return np.where(np.isnan(V), self._initial_values, V)[:, None]


@nonallocating_kernel
def _count_transitions(
    transitions: RecordArray,
    block: RolloutBlock,
    count_offset: int,
    transition_counts: FloatArray,
    reward_sums: FloatArray,
    visit_counts: IntArray,
) -> None:
    for row, run_index in enumerate(block.run_index):
        for t in range(block.step_count[row]):
            transition_index = block.transition_index[row, t]
            transition = transitions[transition_index]
            transition_counts[run_index, count_offset + transition_index] += 1
            visit_counts[run_index, transition.state] += 1
            noise = block.reward_noise[row, t] if len(block.reward_noise) else 0.0
            reward_sums[run_index, transition.state] += transition.reward + noise
