"""Validation of a list of transitions, and its conversion to a `Problem`.

Transition tables, arrays and transition dictionaries are all validated here.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth import limits
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.limits import MAX_ABS_REWARD
from stateworth.numerics.csr import counts_to_indptr, get_row_indices, make_uniform_rows, rows_to_indptr
from stateworth.probabilities import find_invalid_sums
from stateworth.problems.mdp import DEFAULT_GAMMA, Problem
from stateworth.validation import PROBABILITY_TOLERANCE

DEFAULT_ACTION = "go"  # The label of the single action of a problem that is specified without actions.

# Approximate memory requirements, for the check that precedes construction.
_BYTES_PER_TRANSITION = 40
_BYTES_PER_STATE = 100

_VALID_RANGES = {
    "probability": (0, 1 + PROBABILITY_TOLERANCE),
    "reward": (-MAX_ABS_REWARD, MAX_ABS_REWARD),
    "reward_sd": (0, MAX_ABS_REWARD),
}


class Transitions(NamedTuple):
    """Unvalidated transitions in columnar form and in any order, with states and actions as indices."""

    state: IntArray
    action: IntArray
    next_state: IntArray
    probability: FloatArray
    reward: FloatArray
    terminated: BoolArray
    reward_sd: FloatArray | None = None

    def select_rows(self, selector: IntArray | BoolArray) -> Transitions:
        """Return the transitions that the indices or mask `selector` select."""
        return Transitions._make(None if column is None else column[selector] for column in self)


def check_problem_size(name: str, state_count: int, transition_count: int) -> None:
    """Raise `InputError` if the problem `name` would exceed the size limits or the machine's memory."""
    if state_count > limits.MAX_STATE_COUNT or transition_count > limits.MAX_TRANSITION_COUNT:
        raise InputError(
            f"{name} has {state_count:,} states and {transition_count:,} transitions, but the limits are "
            f"{limits.MAX_STATE_COUNT:,} and {limits.MAX_TRANSITION_COUNT:,}. Use a smaller problem."
        )
    required_bytes = _BYTES_PER_TRANSITION * transition_count + _BYTES_PER_STATE * state_count
    limits.check_memory(required_bytes, name, "Use a smaller problem.")


def build_problem(name: str, states: pl.Series, actions: pl.Series, transitions: Transitions) -> Problem:
    """Build a problem with a uniform policy, and a uniform start distribution over non-terminal states.

    Args:
        name: The name of the problem.
        states: The label of each state index. A state with no transitions is terminal.
        actions: The label of each action index.
        transitions: Those with probability 0 are dropped. The probabilities of each state-action pair are
            rescaled to remove rounding error from their sum.

    Raises:
        InputError: There are no transitions or too many, a value is out of range, or the probabilities of a
            pair do not sum to 1.
    """
    if len(transitions.state) == 0:
        raise InputError(f"There is no non-terminal state in {name}. Specify at least one transition.")
    check_problem_size(name, len(states), len(transitions.state))
    transitions, pair_starts = _group_by_pair(transitions, len(actions))

    def format_location(transition_index: int) -> str:
        location = f"state {states[int(transitions.state[transition_index])]!r}"
        if actions[0] != DEFAULT_ACTION:
            location += f", action {actions[int(transitions.action[transition_index])]!r}"
        return f"{location} of {name}"

    _check_value_ranges(transitions, format_location)
    probability_sums = np.add.reduceat(transitions.probability, pair_starts)
    _check_probability_sums(transitions.probability, probability_sums, pair_starts, format_location)

    pair_indptr = rows_to_indptr(transitions.state[pair_starts], len(states))
    pair_action = transitions.action[pair_starts]
    is_possible = transitions.probability > 0
    transition_counts = np.add.reduceat(is_possible, pair_starts, dtype=np.int64)
    if not is_possible.all():
        transitions = transitions.select_rows(is_possible)
    is_nonterminal = np.diff(pair_indptr) > 0
    return Problem(
        name=name,
        states=states.alias("state"),
        actions=actions.alias("action"),
        pair_indptr=pair_indptr,
        pair_action=pair_action.astype(np.int32),
        policy=make_uniform_rows(pair_indptr),
        transition_indptr=counts_to_indptr(transition_counts),
        probability=transitions.probability / np.repeat(probability_sums, transition_counts),
        next_state=transitions.next_state.astype(np.int32),
        reward=transitions.reward.astype(np.float64),
        terminated=transitions.terminated | ~is_nonterminal[transitions.next_state],
        reward_sd=None if transitions.reward_sd is None else transitions.reward_sd.astype(np.float64),
        start=is_nonterminal / is_nonterminal.sum(),
        gamma=DEFAULT_GAMMA,
    )


def _group_by_pair(transitions: Transitions, action_count: int) -> tuple[Transitions, IntArray]:
    """Return `transitions` stably sorted by state and action, and the index at which each pair starts."""
    pair_keys = transitions.state.astype(np.int64) * action_count + transitions.action
    if (pair_keys[1:] < pair_keys[:-1]).any():
        order = np.argsort(pair_keys, kind="stable")
        pair_keys = pair_keys[order]
        transitions = transitions.select_rows(order)
    return transitions, np.flatnonzero(np.diff(pair_keys, prepend=-1))


def _check_value_ranges(transitions: Transitions, format_location: Callable[[int], str]) -> None:
    for field_name, (minimum, maximum) in _VALID_RANGES.items():
        if (values := getattr(transitions, field_name)) is None:
            continue
        is_valid = (values >= minimum) & (values <= maximum)  # False for NaN.
        if not is_valid.all():
            transition_index = int(is_valid.argmin())
            raise InputError(
                f"A {field_name} in {format_location(transition_index)} is {values[transition_index]:g}. "
                f"Expected a number from {minimum:.3g} to {maximum:.3g}."
            )


def _check_probability_sums(
    probabilities: FloatArray,
    probability_sums: FloatArray,
    pair_starts: IntArray,
    format_location: Callable[[int], str],
) -> None:
    if (abs(probability_sums - 1) <= PROBABILITY_TOLERANCE).all():  # This avoids a pass over all transitions.
        return
    is_invalid = find_invalid_sums(probabilities, get_row_indices(np.append(pair_starts, len(probabilities))))
    if is_invalid.any():
        pair_index = is_invalid.argmax()
        raise InputError(
            f"The probabilities in {format_location(pair_starts[pair_index])} sum to "
            f"{probability_sums[pair_index]:.9g}, not 1. List every transition, including those that end "
            "the episode."
        )


def drop_absorbing_transitions(transitions: Transitions, state_count: int) -> Transitions:
    """Remove the transitions of absorbing states, which makes those states terminal.

    A state is absorbing if every action returns to it with probability 1 and reward 0. A state with invalid
    probabilities is kept, so that `build_problem` reports it. The `transitions` of each state-action pair
    must be contiguous.
    """
    is_zero_reward_loop = (
        (transitions.next_state == transitions.state)
        & (transitions.reward == 0)
        & (transitions.probability >= 0)
    )
    is_pair_start = (np.diff(transitions.state, prepend=-1) != 0) | (
        np.diff(transitions.action, prepend=-1) != 0
    )
    pair_indices = np.cumsum(is_pair_start) - 1
    loop_probabilities = np.bincount(pair_indices, np.where(is_zero_reward_loop, transitions.probability, 0))
    is_absorbing_pair = abs(loop_probabilities - 1) <= PROBABILITY_TOLERANCE
    is_nonabsorbing = ~is_absorbing_pair[pair_indices] | (
        ~is_zero_reward_loop & (transitions.probability != 0)
    )
    is_nonterminal = np.bincount(transitions.state[is_nonabsorbing], minlength=state_count) > 0
    keep_mask = is_nonterminal[transitions.state]
    return transitions if keep_mask.all() else transitions.select_rows(keep_mask)
