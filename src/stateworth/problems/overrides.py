"""Replacement of a problem's discount factor, time limit, start distribution and policy."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import format_argument, format_list, truncate_repr
from stateworth.numerics.csr import get_row_indices, make_uniform_rows
from stateworth.observations import to_hashable_state
from stateworth.probabilities import find_invalid_sums
from stateworth.problems.continuous import with_start
from stateworth.problems.labeled_arrays import convert_series_to_mapping, parse_float_array
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.problems.policy_arrays import label_array_actions, label_policy_array
from stateworth.tables.labels import align_labels, find_label_indices, format_labels, to_label_text
from stateworth.tables.policies import read_policy
from stateworth.validation import matches_keyword

# A policy may omit states that receive at most this fraction of the expected visits within the horizon.
_MAX_UNLISTED_VISIT_FRACTION = 0.05
_VISIT_HORIZON_STEPS = 100

_MAX_LISTED_ACTIONS = 20
_MAX_SUGGESTION_CANDIDATES = 1_000  # Bounds the search for the closest match to an unknown state.


class Overrides(NamedTuple):
    """The arguments of `load_problem` that replace a problem's own values. None keeps the problem's value."""

    gamma: float | None
    policy: object
    start: object
    time_limit: int | None


def apply_model_overrides(problem: Problem, overrides: Overrides) -> Problem:
    """Return `problem` with `overrides` applied.

    Raises:
        InputError: The start distribution or the policy is invalid, or the policy omits states that are
            visited frequently.
    """
    if overrides.gamma is not None and problem.terminal_rewards is not None:
        reward_change = (overrides.gamma - problem.gamma) * problem.terminal_rewards[problem.next_state]
        problem = replace(problem, reward=problem.reward + reward_change)
    problem = _override_scalars(problem, overrides)
    if overrides.start is not None:
        problem = replace(problem, start=_parse_start_distribution(problem, overrides.start))
    if overrides.policy is not None:
        problem = _override_model_policy(problem, overrides.policy)
    # This also applies to an earlier policy, since a new start distribution changes the visit counts.
    if problem.unlisted_states is not None:
        _check_unlisted_states(problem, problem.unlisted_states)
    return problem


def apply_env_overrides(problem: EnvProblem, overrides: Overrides) -> EnvProblem:
    """Return `problem` with `overrides` applied.

    Raises:
        InputError: The time limit exceeds the environment's own, a start distribution is given, or the
            policy is invalid.
    """
    time_limit = overrides.time_limit
    if time_limit and problem.env_time_limit and time_limit > problem.env_time_limit:
        raise InputError(
            f"{format_argument('time_limit', time_limit)} exceeds the {problem.env_time_limit:,} steps after "
            f"which {problem.name} truncates an episode. Create the environment with "
            f"max_episode_steps={time_limit}."
        )
    if overrides.start is not None and problem.dynamics is not None:
        problem = with_start(problem, overrides.start)
    elif overrides.start is not None:
        raise InputError(
            f"`start` cannot be set for {problem.name}, which runs without a transition model and samples "
            "its own start states. Omit `start`."
        )
    problem = _override_scalars(problem, overrides)
    if overrides.policy is not None:
        problem = _override_env_policy(problem, overrides.policy)
    return problem


def _override_scalars[T: (Problem, EnvProblem)](problem: T, overrides: Overrides) -> T:
    if overrides.gamma is not None:
        problem = replace(problem, gamma=overrides.gamma)
    if overrides.time_limit is not None:
        problem = replace(problem, time_limit=overrides.time_limit)
    return problem


def _parse_start_distribution(problem: Problem, start: object) -> FloatArray:
    """Return the start probability of each state of `problem`.

    `start` is a state label, a mapping from labels to probabilities, or an array with a probability for each
    state or for each non-terminal state.
    """
    state_count = len(problem.states)
    distribution = {start: 1} if _is_state_label(problem, start) else convert_series_to_mapping(start)
    if isinstance(distribution, Mapping):
        state_indices = _find_state_indices(problem, format_labels(distribution), "`start`")
        probabilities = parse_float_array("`start`", list(distribution.values()))
    else:
        probabilities = parse_float_array("`start`", distribution)
        omits_terminal_states = probabilities.size == len(problem.nonterminal_states)
        state_indices = problem.nonterminal_states if omits_terminal_states else np.arange(state_count)
    if probabilities.shape != state_indices.shape:
        raise InputError(
            "`start` must be a state, a mapping from states to probabilities, or a probability for each of "
            f"the {state_count:,} states of {problem.name}, not {truncate_repr(start)}."
        )
    if (probabilities < 0).any():
        raise InputError(f"The probabilities in `start` must be at least 0, not {probabilities.min():g}.")
    total = probabilities.sum()
    if not total or find_invalid_sums(probabilities, np.zeros(len(probabilities), np.int64)).any():
        raise InputError(f"The probabilities in `start` must sum to 1, not {total:g}.")

    start_probabilities = np.bincount(state_indices, probabilities / total, state_count)
    is_terminal = np.diff(problem.pair_indptr) == 0
    terminal_starts = np.flatnonzero(is_terminal & (start_probabilities > 0))
    if len(terminal_starts):
        raise InputError(
            f"`start` includes the terminal {problem.format_states(terminal_starts)}. "
            "An episode must start in a non-terminal state."
        )
    return start_probabilities


def _is_state_label(problem: Problem, start: object) -> bool:
    """Return whether `start` is one label. A tuple that labels no state is an array of probabilities."""
    if isinstance(start, tuple):
        return problem.states.cast(pl.String).is_in([str(to_hashable_state(start))]).any()
    return np.isscalar(start)


def _find_state_indices(problem: Problem, labels: pl.Series, parameter: str) -> IntArray:
    """Return the state index of each of `labels`, or raise an `InputError` that names `parameter`."""
    state_labels = to_label_text(problem.states)
    state_indices = find_label_indices(align_labels(labels, state_labels), state_labels)
    unknown_labels = labels.filter(state_indices < 0)
    if not unknown_labels.is_empty():
        candidates = state_labels.head(_MAX_SUGGESTION_CANDIDATES)
        raise make_unknown_name_error(
            "state", unknown_labels[0], candidates, f"{parameter} for {problem.name}"
        )
    return state_indices


def _is_policy_function(policy: object) -> TypeGuard[Callable[[object], object]]:
    """Return whether `policy` is a function. A tabular `Policy` is also callable, but its table is used."""
    is_tabular = hasattr(policy, "table") and not hasattr(policy, "predict")
    return callable(policy) and not is_tabular and not isinstance(policy, type)


def _override_env_policy(problem: EnvProblem, policy: object) -> EnvProblem:
    if matches_keyword(policy, "uniform"):
        return replace(problem, policy=None)
    if _is_policy_function(policy):
        return replace(problem, policy=policy)
    policy = convert_series_to_mapping(policy)
    has_array_actions = isinstance(problem.actions[0], str)
    policy_table = read_policy(label_array_actions(policy, problem.actions) if has_array_actions else policy)
    action_labels = [str(action) for action in problem.actions]
    actions = align_labels(policy_table["action"], pl.Series(action_labels))
    if has_array_actions:  # The text of a tuple, "(0, 2)", is also accepted.
        actions = actions.str.replace_many(["(", ",)", ")"], ["[", "]", "]"])
    unknown_actions = actions.filter(~actions.is_in(action_labels))
    if not unknown_actions.is_empty():
        raise make_unknown_name_error(
            "action", unknown_actions[0], action_labels, f"`policy` for {problem.name}"
        )
    return replace(problem, policy=policy_table.with_columns(actions))


def _override_model_policy(problem: Problem, policy: object) -> Problem:
    if matches_keyword(policy, "uniform"):
        return replace(problem, policy=make_uniform_rows(problem.pair_indptr), unlisted_states=None)
    if _is_policy_function(policy):
        original_keys = problem.original_keys or {}
        labels = problem.states.gather(problem.nonterminal_states)
        policy = {label: policy(original_keys.get(label, label)) for label in labels}
    if isinstance(policy, Mapping):
        policy = _label_tuple_actions(policy, problem.actions)
    return _apply_policy_table(problem, read_policy(label_policy_array(problem, policy)))


def _label_tuple_actions(policy: Mapping[object, object], actions: pl.Series) -> dict[object, object]:
    """Replace each tuple that is one of `actions` with its label. Any other tuple holds probabilities."""
    action_labels = set(actions)
    labeled_policy = dict(policy)
    for state, action in policy.items():
        if isinstance(action, tuple) and (label := str(to_hashable_state(action))) in action_labels:
            labeled_policy[state] = label
    return labeled_policy


def _apply_policy_table(problem: Problem, policy_table: pl.DataFrame) -> Problem:
    """Return `problem` with the policy replaced in each state that `policy_table` lists.

    Rows for a terminal state, and rows with probability 0, are ignored.
    """
    state_indices = _find_state_indices(problem, policy_table["state"], "`policy`")
    is_nonterminal = np.diff(problem.pair_indptr) > 0
    row_mask = is_nonterminal[state_indices] & (policy_table["probability"].to_numpy() > 0)
    state_indices = state_indices[row_mask]
    policy_table = policy_table.filter(row_mask)
    pair_state = problem.pair_state
    pair_indices = _find_pair_indices(problem, pair_state, state_indices, policy_table["action"])
    if (is_unavailable := pair_indices < 0).any():
        row_index = int(is_unavailable.argmax())
        row = policy_table.row(row_index, named=True)
        available_actions = problem.actions.gather(
            problem.pair_action[pair_state == state_indices[row_index]]
        )
        raise InputError(
            f"`policy` selects action {row['action']!r} in state {row['state']!r} of {problem.name}, where "
            f"it is not available. Choose from: {format_list(available_actions, _MAX_LISTED_ACTIONS)}."
        )

    is_listed = np.bincount(state_indices, minlength=len(problem.states)) > 0
    action_probabilities = np.where(is_listed[pair_state], 0, problem.policy)
    action_probabilities[pair_indices] = policy_table["probability"].to_numpy()
    unlisted_states = np.flatnonzero(is_nonterminal & ~is_listed)
    return replace(
        problem,
        policy=action_probabilities,
        unlisted_states=unlisted_states if len(unlisted_states) else None,
    )


def _find_pair_indices(
    problem: Problem, pair_state: IntArray, state_indices: IntArray, actions: pl.Series
) -> IntArray:
    """Return the pair index of each state with the corresponding label in `actions`, or -1 if it has none."""
    action_labels = to_label_text(problem.actions)
    action_indices = find_label_indices(align_labels(actions, action_labels), action_labels)
    action_count = np.int64(len(action_labels))  # Promotes the keys to int64, since int32 could overflow.
    pair_keys = pair_state * action_count + problem.pair_action
    requested_keys = np.where(action_indices < 0, -1, state_indices * action_count + action_indices)
    return find_label_indices(pl.Series(requested_keys), pl.Series(pair_keys))


def _check_unlisted_states(problem: Problem, unlisted_states: IntArray) -> None:
    """Raise `InputError` if the `unlisted_states` that a policy omits are visited frequently.

    Rarely visited states may be omitted, because a policy derived from a log cannot list unobserved states.
    """
    visit_counts = _compute_expected_visits(problem)
    visited_states = unlisted_states[visit_counts[unlisted_states] > 0]
    if visit_counts[visited_states].sum() > _MAX_UNLISTED_VISIT_FRACTION * visit_counts.sum():
        raise InputError(
            f"`policy` has no action for {problem.format_states(visited_states)} of {problem.name}, where "
            f"episodes spend more than {_MAX_UNLISTED_VISIT_FRACTION:.0%} of their first "
            f"{_VISIT_HORIZON_STEPS} steps. Specify an action for each of them."
        )


def _compute_expected_visits(problem: Problem) -> FloatArray:
    """Return the expected number of visits to each state, sum of d P^t for t from 0 to the horizon.

    Here d is the start distribution, and P is the policy's transition matrix without terminated transitions.
    """
    pair_indices = get_row_indices(problem.transition_indptr)
    source_states = problem.pair_state[pair_indices]
    continuation_probabilities = problem.policy[pair_indices] * problem.probability * ~problem.terminated
    occupancy = problem.start
    visit_counts = problem.start.copy()
    for _ in range(_VISIT_HORIZON_STEPS):
        transition_mass = occupancy[source_states] * continuation_probabilities
        occupancy = np.bincount(problem.next_state, transition_mass, len(occupancy))
        visit_counts += occupancy
    return visit_counts
