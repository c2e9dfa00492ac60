"""Problems from a transition array P and a reward array R, as dense arrays, sparse arrays or frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np
import polars as pl
lazy from scipy import sparse

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.limits import MAX_ABS_REWARD
from stateworth.messages import format_argument, truncate_repr
from stateworth.problems.builder import DEFAULT_ACTION, Transitions, build_problem, drop_absorbing_transitions
from stateworth.problems.labeled_arrays import (
    AlignedArrays,
    align_rewards_to_indices,
    align_transition_frames,
    convert_series_to_mapping,
    find_axis_indices,
    parse_float_array,
)
from stateworth.problems.mdp import Problem
from stateworth.tables.labels import format_labels, to_label_text

_DEFAULT_AXES = ("state", "action", "next")
_AXES_WITHOUT_ACTION = ("state", "next")
_ACTION_FIRST_AXES = ("action", "state", "next")

_EXPECTED_P_SHAPES = (
    "Expected P[state, next_state] or P[state, action, next_state]. A sparse P is a list with one matrix for "
    "each action, or one matrix whose row index is state * action_count + action. For another order, set "
    "`axes`, as in `axes='action,state,next'`."
)


class _NonzeroEntries(NamedTuple):
    """The dimensions of P, and its nonzero entries in coordinate form, ordered by state and action."""

    state_count: int
    action_count: int  # 1 if P has no action axis.
    has_action_axis: bool
    state: IntArray
    action: IntArray
    next_state: IntArray
    probability: FloatArray


def from_arrays(*, P: object = None, R: object = None, terminal: object = (), axes: object = None) -> Problem:
    """Build a problem from arrays. An absorbing state with zero reward is terminal.

    Args:
        P: Transition probabilities, indexed by [state, next_state] or [state, action, next_state]. A sparse
            P is a list with one matrix for each action, or one matrix with a row for each state-action pair.
            Data frames are aligned by their labels. A row of zeros marks an unavailable action.
        R: Rewards, indexed by state, by state and action, or like `P`. Minus infinity marks an unavailable
            action. A terminal state's reward is described in `_find_terminal_rewards`.
        terminal: Additional terminal states, as labels or as a boolean mask.
        axes: The order of the axes of `P`, and of an `R` with as many axes, such as "action,state,next".

    Raises:
        InputError: An array is missing, is not numeric, or has an invalid shape or value.
    """
    if P is None or R is None:
        raise InputError("Both the transition probabilities P and the rewards R are required. Pass (P, R).")
    axis_names = None if axes is None else _parse_axes(axes)
    is_transposed = axis_names is not None and axis_names.index("next") < axis_names.index("state")
    arrays = align_transition_frames(P, R, is_transposed=is_transposed) or _reorder_axes(P, R, axis_names)
    entries = _find_nonzero_entries(arrays.P)
    states = pl.int_range(entries.state_count, eager=True) if arrays.states is None else arrays.states
    if entries.has_action_axis:
        actions = pl.int_range(entries.action_count, eager=True) if arrays.actions is None else arrays.actions
        shape: tuple[int, ...] = (len(states), len(actions), len(states))
    else:
        actions = pl.Series([DEFAULT_ACTION])
        shape = (len(states), len(states))
    rewards = align_rewards_to_indices(arrays.R, shape)
    transitions = Transitions(
        state=entries.state,
        action=entries.action,
        next_state=entries.next_state,
        probability=entries.probability,
        reward=_gather_rewards(rewards, entries),
        terminated=np.zeros(len(entries.state), bool),
    )
    if terminal_states := _parse_terminal_states(terminal, states):
        transitions = transitions.select_rows(~np.isin(entries.state, terminal_states))
    transitions = _drop_infeasible_actions(transitions, states, len(actions))
    problem = build_problem(
        "the arrays", states, actions, drop_absorbing_transitions(transitions, len(states))
    )
    problem = replace(problem, notes=arrays.notes)
    terminal_rewards = _find_terminal_rewards(problem, rewards, entries.has_action_axis)
    return problem if terminal_rewards is None else _add_terminal_rewards(problem, terminal_rewards)


def _parse_axes(axes: object) -> tuple[str, ...]:
    parts = axes if isinstance(axes, list | tuple) else str(axes).split(",")
    names = tuple(str(part).strip().lower().removesuffix("_state") for part in parts)
    if sorted(names) not in (sorted(_DEFAULT_AXES), sorted(_AXES_WITHOUT_ACTION)):
        raise InputError(
            "`axes` must list state, next and optionally action, in the order of the axes of P, as in "
            f"`axes='action,state,next'`, not {truncate_repr(axes)}."
        )
    return names


def _reorder_axes(P: object, R: object, axis_names: tuple[str, ...] | None) -> AlignedArrays:
    """Return `P` and `R` with their axes in the default order. `axis_names` is their present order."""
    if _is_sparse_list(P) or _is_sparse(P):
        if axis_names not in (None, _ACTION_FIRST_AXES if _is_sparse_list(P) else _DEFAULT_AXES):
            raise InputError(
                f"{format_argument('axes', ','.join(axis_names))} does not apply to a sparse P. Omit `axes`. "
                f"{_EXPECTED_P_SHAPES}"
            )
    else:
        array = parse_float_array("P", P)
        if axis_names is None:
            _check_unambiguous_axes(P, array)
        elif array.ndim != len(axis_names):
            raise InputError(
                f"{format_argument('axes', ','.join(axis_names))} names {len(axis_names)} axes, but P has "
                f"the shape {array.shape}."
            )
        P = array if axis_names is None else _transpose_to_default_axes(array, axis_names)
    if _is_sparse_list(R):
        R = _interleave_action_matrices(R)
    elif axis_names and not _is_sparse(R) and not isinstance(R, dict):
        rewards = parse_float_array("R", R)
        R = _transpose_to_default_axes(rewards, axis_names) if rewards.ndim == len(axis_names) else R
    if isinstance(P, np.ndarray) and P.ndim == len(_DEFAULT_AXES):
        note = f"The axes of P were read as [{', '.join(axis_names or _DEFAULT_AXES)}]."
        return AlignedArrays(P, R, notes=(note if axis_names else f"{note} For another order, set `axes`.",))
    return AlignedArrays(P, R)


def _transpose_to_default_axes(array: FloatArray, axis_names: tuple[str, ...]) -> FloatArray:
    return array.transpose([axis_names.index(name) for name in _DEFAULT_AXES if name in axis_names])


def _check_unambiguous_axes(P: object, array: FloatArray) -> None:
    """Raise `InputError` if `P` is a list of square matrices, which may be one per action or per state."""
    is_matrix_list = isinstance(P, list | tuple) and all(hasattr(matrix, "shape") for matrix in P)
    if is_matrix_list and array.ndim == len(_DEFAULT_AXES) and array.shape[1] == array.shape[2]:
        raise InputError(
            f"P is a list of {len(array):,} square matrices, so the order of its axes is ambiguous. Set "
            "`axes='action,state,next'` if it has a matrix for each action, or `axes='state,action,next'` if "
            "it has a matrix for each state."
        )


def _drop_infeasible_actions(transitions: Transitions, states: pl.Series, action_count: int) -> Transitions:
    """Remove the state-action pairs that have a reward of minus infinity."""
    is_infeasible = np.isneginf(transitions.reward)
    if not is_infeasible.any():
        return transitions
    pair_keys = transitions.state.astype(np.int64) * action_count + transitions.action
    feasible = transitions.select_rows(~np.isin(pair_keys, pair_keys[is_infeasible]))
    if len(blocked_states := np.setdiff1d(transitions.state, feasible.state)):
        state = states[int(blocked_states[0])]
        raise InputError(
            f"Every action in state {state!r} of the arrays has the reward -inf. Give one action a finite "
            f"reward or, if the state is terminal, list it as in `terminal=[{state!r}]`."
        )
    return feasible


def _find_terminal_rewards(problem: Problem, R: object, has_action_axis: bool) -> FloatArray | None:
    """Return the reward of each terminal state, with 0 for other states, or None if all are 0.

    Terminal states have rewards if `R` depends on the state alone. An `R` that is the same in all states is
    a reward per step, and no step is taken in a terminal state.
    """
    if _is_sparse(R):
        return None
    rewards = parse_float_array("R", R)
    if has_action_axis and rewards.ndim == 2 and (rewards == rewards[:, :1]).all():
        rewards = rewards[:, 0]
    if rewards.shape != (len(problem.states),) or (rewards == rewards[0]).all():
        return None
    terminal_rewards = np.where(np.isfinite(rewards), rewards, 0)  # NaN and -inf are placeholders here.
    terminal_rewards[problem.nonterminal_states] = 0
    return terminal_rewards if terminal_rewards.any() else None


def _add_terminal_rewards(problem: Problem, terminal_rewards: FloatArray) -> Problem:
    states_text = problem.format_states(np.flatnonzero(terminal_rewards))
    if abs(terminal_rewards).max() > MAX_ABS_REWARD:
        raise InputError(
            f"The rewards of the terminal {states_text} must be within {MAX_ABS_REWARD:.3g} of 0."
        )
    return replace(
        problem,
        reward=problem.reward + problem.gamma * terminal_rewards[problem.next_state],
        terminal_rewards=terminal_rewards,
        notes=(*problem.notes, f"R is received once in the terminal {states_text}."),
    )


def _is_sparse_list(value: object) -> TypeGuard[Sequence[sparse.sparray]]:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_sparse, value))


def _is_sparse(value: object) -> TypeGuard[sparse.sparray]:
    """Return whether `value` is a SciPy sparse array or matrix, without importing SciPy."""
    return hasattr(value, "tocsr")


def _find_nonzero_entries(P: object) -> _NonzeroEntries:
    if _is_sparse_list(P):
        P = _interleave_action_matrices(P)
    array = P if _is_sparse(P) else parse_float_array("P", P)
    if not _has_valid_shape(array.shape, _is_sparse(array)):
        raise InputError(f"P has the invalid shape {array.shape}. {_EXPECTED_P_SHAPES}")
    state_count = array.shape[-1]
    action_count = int(np.prod(array.shape)) // state_count**2

    pair_matrix = array.reshape((state_count * action_count, state_count))
    if _is_sparse(pair_matrix):
        coo_matrix = pair_matrix.tocsr().tocoo()  # The conversion through CSR orders the entries by row.
        is_nonzero = coo_matrix.data != 0
        pair_indices = coo_matrix.row[is_nonzero]
        next_states = coo_matrix.col[is_nonzero]
        probabilities = coo_matrix.data[is_nonzero]
    else:
        pair_indices, next_states = np.nonzero(pair_matrix)
        probabilities = pair_matrix[pair_indices, next_states]
    states, actions = np.divmod(pair_indices, action_count)
    return _NonzeroEntries(
        state_count=state_count,
        action_count=action_count,
        has_action_axis=array.shape != (state_count, state_count),
        state=states,
        action=actions,
        next_state=next_states,
        probability=parse_float_array("P", probabilities),
    )


def _has_valid_shape(shape: tuple[int, ...], is_sparse: bool) -> bool:
    if len(shape) not in (2, 3) or 0 in shape:
        return False
    row_count, state_count = shape[0], shape[-1]
    if is_sparse and len(shape) == 2:  # It may have a row for each state-action pair.
        return row_count % state_count == 0
    return row_count == state_count


def _interleave_action_matrices(matrices: Sequence[sparse.sparray]) -> sparse.sparray:
    """Combine one square matrix for each action into one whose row index is state * action_count + action."""
    state_count = matrices[0].shape[-1]
    for action_index, matrix in enumerate(matrices):
        if matrix.shape != (state_count, state_count):
            raise InputError(
                f"The matrices in P must be square and of equal size, but P[{action_index}] has the shape "
                f"{matrix.shape}. {_EXPECTED_P_SHAPES}"
            )
    action_count = len(matrices)
    row_order = np.arange(action_count * state_count).reshape(action_count, -1).T.ravel()
    return sparse.vstack(matrices, "csr")[row_order]


def _gather_rewards(R: object, entries: _NonzeroEntries) -> FloatArray:
    """Return the reward in `R` for each of `entries`. The shape of `R` determines its axes."""
    state_count, action_count = entries.state_count, entries.action_count
    pair_count = state_count * action_count
    pair_indices = entries.state.astype(np.int64) * action_count + entries.action
    if _is_sparse(R) and R.shape == (pair_count, state_count):
        return parse_float_array("R", R.tocsr()[pair_indices, entries.next_state]).ravel()

    rewards = parse_float_array("R", R)
    indices_by_shape: dict[tuple[int, ...], tuple[IntArray, ...]] = {(state_count,): (entries.state,)}
    if entries.has_action_axis:
        indices_by_shape |= {
            (state_count, action_count): (entries.state, entries.action),
            (state_count, action_count, state_count): (entries.state, entries.action, entries.next_state),
            (pair_count,): (pair_indices,),
        }
    else:
        indices_by_shape[state_count, state_count] = (entries.state, entries.next_state)
    if rewards.shape not in indices_by_shape:
        raise InputError(
            f"R has the shape {rewards.shape}, which does not match P. Expected "
            f"{' or '.join(map(str, indices_by_shape))}: the axes are state, action (if any) and next state."
        )
    return rewards[indices_by_shape[rewards.shape]]


def _parse_terminal_states(terminal: object, states: pl.Series) -> list[int]:
    """Return the indices of the `states` that `terminal` lists, or that it marks if it is a boolean mask."""
    terminal = convert_series_to_mapping(terminal)
    if isinstance(terminal, dict) and all(isinstance(value, bool) for value in terminal.values()):
        terminal = [state for state, is_terminal in terminal.items() if is_terminal]
    elif isinstance(terminal, dict):
        terminal = list(terminal.values())
    items = np.array(list(terminal) if isinstance(terminal, set | frozenset) else terminal, object).ravel()
    if not len(items):
        return []
    if not all(isinstance(item, bool | np.bool_) for item in items):
        return find_axis_indices("`terminal`", format_labels(items), to_label_text(states)).tolist()
    if len(items) != len(states):
        raise InputError(
            f"`terminal` must be a list of states, or a boolean mask of length {len(states):,}, "
            f"not {truncate_repr(terminal)}."
        )
    return np.flatnonzero(items).tolist()
