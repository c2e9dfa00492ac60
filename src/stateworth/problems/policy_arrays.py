"""Conversion of policies that are given by position, or with array actions, to the labels of a problem."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.messages import format_list
from stateworth.problems.labeled_arrays import convert_series_to_mapping
from stateworth.problems.mdp import Action, Problem
from stateworth.tables.labels import format_labels


def label_policy_array(problem: Problem, policy: object) -> object:
    """Return an array `policy` as a mapping from the labels of non-terminal states, and any other unchanged.

    The array has an entry for each state or for each non-terminal state. An entry is an action's label, its
    index if the labels are text, or a probability for each action. Integer labels are in increasing order.

    Raises:
        InputError: The length of the array or of one of its rows does not match `problem`.
    """
    policy = convert_series_to_mapping(policy)
    if hasattr(policy, "to_list"):  # A series without labels.
        policy = policy.to_list()
    if isinstance(policy, np.ndarray):
        policy = policy.tolist()
    if not isinstance(policy, list | tuple):
        return policy
    states = _sort_integer_labels(problem.states)
    nonterminal_states = _sort_integer_labels(problem.states.gather(problem.nonterminal_states))
    if len(policy) == len(nonterminal_states):
        states = nonterminal_states
    elif len(policy) != len(states):
        if not problem.states.dtype.is_integer():
            raise InputError(
                f"`policy` has {len(policy):,} entries, but {problem.name} has {len(states):,} states, "
                f"of which {len(nonterminal_states):,} are non-terminal. Give an entry for each."
            )
        states = list(range(len(policy)))
    terminal_states = set(problem.states) - set(nonterminal_states)
    actions = _sort_integer_labels(problem.actions)
    action_by_index = {}
    if problem.actions.dtype == pl.String:  # A number that is itself a label is not an index.
        action_by_index = {index: action for index, action in enumerate(actions) if str(index) not in actions}

    def label_entry(entry: object) -> object:
        if not isinstance(entry, list | tuple | np.ndarray):
            return action_by_index.get(entry, entry) if isinstance(entry, Real) else entry  # type: ignore[call-overload]
        if isinstance(entry, tuple) and format_labels([entry])[0] in actions:
            return format_labels([entry])[0]
        if len(entry) == len(actions):
            return dict(zip(actions, entry, strict=True))
        if problem.actions.dtype.is_integer():
            return entry
        raise InputError(
            f"A row of `policy` has {len(entry):,} probabilities, but {problem.name} has {len(actions):,} "
            f"actions: {format_list(actions)}."
        )

    entries = zip(states, policy, strict=True)
    return {state: label_entry(entry) for state, entry in entries if state not in terminal_states}


def label_array_actions(policy: object, actions: Sequence[Action]) -> object:
    """Return `policy` with each MultiDiscrete action replaced by its label in `actions`."""
    if isinstance(policy, list | tuple | np.ndarray):
        policy = dict(enumerate(policy))
    if not isinstance(policy, Mapping) or "action" in policy:
        return policy
    known_labels = set(actions)
    labels = {state: format_array_action(entry) for state, entry in policy.items()}
    return {state: label if label in known_labels else policy[state] for state, label in labels.items()}


def format_array_action(action: object) -> str:
    """Return the label of a MultiDiscrete `action`, which may be an array, a list or a tuple."""
    return str(np.asarray(action).tolist())


def _sort_integer_labels(labels: pl.Series) -> list[object]:
    return (labels.sort() if labels.dtype.is_integer() else labels).to_list()
