"""Conversion of problems with the same states to common indices, so that a run can change between them.

A pair is a state with one of its available actions.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.messages import format_list
from stateworth.numerics.csr import get_row_indices
from stateworth.problems.builder import Transitions, build_problem
from stateworth.problems.mdp import Problem
from stateworth.tables.labels import find_label_indices, to_label_text

_MAX_LISTED_ACTIONS = 8


def align_problem(problem: Problem, reference: Problem, align_actions: bool) -> Problem:
    """Return `problem` with the state indices of `reference`, and its action indices if `align_actions`.

    A terminal state that no transition enters, such as a wall, may be absent from either problem.

    Raises:
        InputError: If the states differ or, with `align_actions`, `problem` has a new action.
    """
    _map_states(reference, problem)
    state_indices = _map_states(problem, reference)
    transitions = _get_transitions(problem)
    transitions = transitions._replace(
        state=state_indices[transitions.state], next_state=state_indices[transitions.next_state]
    )
    actions = problem.actions
    if align_actions:
        actions = reference.actions
        action_indices = find_label_indices(to_label_text(problem.actions), to_label_text(actions))
        if (action_indices < 0).any():
            new_actions = format_list(problem.actions.filter(action_indices < 0), _MAX_LISTED_ACTIONS)
            raise InputError(
                f"The problems in `changes` must have the same actions, but {reference.name} lacks these "
                f"actions of {problem.name}: {new_actions}."
            )
        transitions = transitions._replace(action=action_indices[transitions.action])
    start = np.zeros(len(reference.states))
    start[state_indices[problem.nonterminal_states]] = problem.start[problem.nonterminal_states]
    relabeled = replace(problem, states=reference.states, actions=actions, start=start)
    return _replace_transitions(relabeled, transitions, _get_transition_policy(problem))


def pad_terminal_states(problems: Sequence[Problem]) -> list[Problem]:
    """Give each terminal state of the aligned `problems` the actions that it has in another of them.

    Every added action terminates with reward 0, so the state's value remains 0. A run takes such an action
    only if a change of problem makes its current state terminal.
    """
    padded_problems = []
    for problem in problems:
        for other in problems:
            is_added = np.diff(problem.pair_indptr)[other.pair_state] == 0
            if is_added.any():
                # A prediction study does not align actions, so an index of `other` may be out of range.
                actions = np.minimum(other.pair_action[is_added], len(problem.actions) - 1)
                pairs = np.unique([other.pair_state[is_added], actions], axis=1)
                problem = _add_terminating_pairs(problem, *pairs)
        padded_problems.append(problem)
    return padded_problems


def check_same_pairs(problem: Problem, reference: Problem) -> None:
    """Raise `InputError` if a state has different actions in two aligned and padded problems."""
    action_count = np.int64(len(reference.actions))
    keys, reference_keys = (
        each.pair_state * action_count + each.pair_action for each in (problem, reference)
    )
    states = np.unique(np.setxor1d(keys, reference_keys) // action_count)
    if len(states):
        raise InputError(
            f"The problems in `changes` must have the same actions in each state, but {reference.name} and "
            f"{problem.name} differ in {reference.format_states(states)}."
        )


def _map_states(problem: Problem, other: Problem) -> IntArray:
    """Return the index in `other` of each state of `problem`, or -1 for an unused state that it lacks."""
    indices = find_label_indices(to_label_text(problem.states), to_label_text(other.states))
    used_states = np.union1d(problem.nonterminal_states, problem.next_state)
    missing_states = used_states[indices[used_states] < 0]
    if len(missing_states):
        raise InputError(
            f"The problems in `changes` must have the same states, but {other.name} lacks "
            f"{problem.format_states(missing_states)} of {problem.name}."
        )
    return indices


def _get_transitions(problem: Problem) -> Transitions:
    pair_indices = get_row_indices(problem.transition_indptr)
    return Transitions(
        state=problem.pair_state[pair_indices],
        action=problem.pair_action[pair_indices],
        next_state=problem.next_state,
        probability=problem.probability,
        reward=problem.reward,
        terminated=problem.terminated,
        reward_sd=problem.reward_sd,
    )


def _get_transition_policy(problem: Problem) -> FloatArray:
    """Return, for each transition, the probability that the policy selects its action."""
    return np.repeat(problem.policy, np.diff(problem.transition_indptr))


def _add_terminating_pairs(problem: Problem, states: IntArray, actions: IntArray) -> Problem:
    ones, zeros = np.ones(len(states)), np.zeros(len(states))
    added = Transitions(states, actions, states, ones, zeros, terminated=ones > 0, reward_sd=zeros)
    transitions = Transitions._make(
        None if column is None or added_column is None else np.append(column, added_column)
        for column, added_column in zip(_get_transitions(problem), added, strict=True)
    )
    uniform_policy = 1 / np.bincount(states)[states]
    return _replace_transitions(
        problem, transitions, np.append(_get_transition_policy(problem), uniform_policy)
    )


def _replace_transitions(
    problem: Problem, transitions: Transitions, transition_policy: FloatArray
) -> Problem:
    """Return `problem` with `transitions`, whose actions the policy selects with `transition_policy`."""
    rebuilt = build_problem(problem.name, problem.states, problem.actions, transitions)
    pair_keys = transitions.state.astype(np.int64) * len(problem.actions) + transitions.action
    _, first_transitions = np.unique(pair_keys, return_index=True)  # In the order of the rebuilt pairs.
    return replace(
        rebuilt,
        policy=transition_policy[first_transitions],
        start=problem.start,
        gamma=problem.gamma,
        time_limit=problem.time_limit,
    )
