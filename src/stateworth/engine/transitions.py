"""Transitions and initial states in the form that the compiled loops read."""

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray, RecordArray
from stateworth.numerics.alias_sampling import AliasTable, build_alias_table
from stateworth.problems.mdp import Problem

# The arguments of an update rule, in one record so that a step reads one location in memory.
TRANSITION_DTYPE = np.dtype(
    [
        ("reward", "f8"),
        ("discount", "f8"),  # gamma, or 0 if the transition terminates the episode
        ("state", "u4"),
        ("next_state", "u4"),
        ("terminated", "?"),
        ("ended", "?"),  # whether the transition terminates or truncates the episode
    ],
    align=True,
)


def build_transition_records(
    state: IntArray, reward: FloatArray, next_state: IntArray, terminated: BoolArray, gamma: float
) -> RecordArray:
    """Return an array of `TRANSITION_DTYPE` from columns that have one entry for each transition.

    A terminated transition gets discount 0, and its own state as a placeholder for `next_state`. Only those
    transitions are marked as "ended"; the caller marks truncations.
    """
    transitions = np.empty(len(terminated), TRANSITION_DTYPE)
    transitions["state"] = state
    transitions["reward"] = reward
    transitions["terminated"] = transitions["ended"] = terminated
    transitions["next_state"] = np.where(terminated, state, next_state)
    transitions["discount"] = gamma * ~terminated
    return transitions


def build_start_alias_table(problem: Problem) -> AliasTable:
    """Return a one-row alias table that samples a state index from the initial distribution of `problem`."""
    initial_states = np.flatnonzero(problem.start).astype(np.uint32)
    table = build_alias_table(np.array([len(initial_states)]), problem.start[initial_states])
    return table._replace(outcomes=initial_states[table.outcomes])
