"""Problems from a transition dictionary, the form of `env.unwrapped.P` in Gymnasium."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray
from stateworth.errors import InputError
from stateworth.problems.builder import Transitions, build_problem, drop_absorbing_transitions
from stateworth.problems.mdp import Problem
from stateworth.tables.labels import format_labels

type TransitionList = Iterable[tuple[float, Hashable, float, bool]]
type TransitionDictionary = Mapping[Hashable, Mapping[Hashable, TransitionList] | Sequence[TransitionList]]

ROW_LENGTH = 6  # state, action, next state, probability, reward, terminated
_INT64_LIMIT = 2**63


def from_dictionary(P: TransitionDictionary, name: str = "the transition dictionary") -> Problem:
    """Build a problem from a transition dictionary. An absorbing state with zero reward is terminal.

    Args:
        P: `P[state][action]` is a list of (probability, next_state, reward, terminated). `P[state]` may be a
            mapping or a sequence. A next state that is not a key of `P` is terminal.
        name: The name of the problem.

    Raises:
        InputError: `P` has another structure or an invalid value.
    """
    state_indices = {state: index for index, state in enumerate(P)}
    action_indices: dict[Hashable, int] = {}
    rows = []
    for state, by_action in P.items():
        state_index = state_indices[state]
        try:
            for action, entries in (
                by_action.items() if isinstance(by_action, Mapping) else enumerate(by_action)
            ):
                action_index = action_indices.setdefault(action, len(action_indices))
                for probability, next_state, reward, terminated in entries:
                    next_index = state_indices.setdefault(next_state, len(state_indices))
                    rows.append(
                        (
                            state_index,
                            action_index,
                            next_index,
                            float(probability),
                            float(reward),
                            bool(terminated),
                        )
                    )
        except TypeError, ValueError, OverflowError:
            raise InputError(
                f"In {name}, P[{state!r}] must map each action to a list of "
                "(probability, next_state, reward, terminated)."
            ) from None

    return build_keyed_problem(name, state_indices, action_indices, np.array(rows).reshape(-1, ROW_LENGTH))


def build_keyed_problem(
    name: str, states: Collection[Hashable], actions: Collection[Hashable], rows: FloatArray
) -> Problem:
    """Build a problem whose states and actions are Python objects. Absorbing states become terminal.

    Args:
        name: The name of the problem.
        states: The state of each index.
        actions: The action of each index.
        rows: For each transition: state index, action index, next state index, probability, reward and
            terminated. The rows of a state-action pair must be contiguous.
    """
    state_labels = _make_labels(states, f"states of {name}")
    transitions = drop_absorbing_transitions(_convert_rows(rows), len(state_labels))
    problem = build_problem(name, state_labels, _make_labels(actions, f"actions of {name}"), transitions)
    if state_labels.dtype != pl.String:
        return problem
    return replace(problem, original_keys=dict(zip(state_labels, states, strict=True)))


def _convert_rows(rows: FloatArray) -> Transitions:
    state, action, next_state, probability, reward, terminated = rows.T
    return Transitions(
        state=state.astype(np.int32),
        action=action.astype(np.int32),
        next_state=next_state.astype(np.int32),
        probability=probability,
        reward=reward,
        terminated=terminated > 0,
    )


def _make_labels(keys: Collection[Hashable], description: str) -> pl.Series:
    """Return `keys` as Int64 if all of them are integers in its range, and otherwise as distinct strings."""
    integers = [
        int(key) for key in keys if isinstance(key, int | np.integer) and abs(int(key)) < _INT64_LIMIT
    ]
    if len(integers) == len(keys):
        return pl.Series(integers, dtype=pl.Int64)
    labels = format_labels(keys).fill_null("None")
    duplicates = labels.filter(labels.is_duplicated())
    if not duplicates.is_empty():
        raise InputError(
            f"Two different {description} have the same label {duplicates[0]!r}. Use keys of one type."
        )
    return labels
