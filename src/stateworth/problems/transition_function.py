"""Problems from a Python transition function, by breadth-first enumeration of the reachable states."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

import numpy as np

from stateworth.errors import InputError
from stateworth.messages import format_argument, truncate_repr
from stateworth.problems.mdp import Problem
from stateworth.problems.transition_dictionary import ROW_LENGTH, TransitionList, build_keyed_problem
from stateworth.validation import parse_int

type TransitionFunction = Callable[[Hashable, Hashable], TransitionList]
type ActionFunction = Callable[[Hashable], Iterable[Hashable]]

# Enumeration reaches either default limit within a few seconds.
_DEFAULT_MAX_STATES = 300_000
_DEFAULT_MAX_TRANSITIONS = 3_000_000
# States that keep growing, such as a history, would exhaust the memory before they reach the count limits.
_MAX_STATE_TEXT_LENGTH = 4_000

_BOUND_ADVICE = "If the state space is unbounded, cap each component of the state, or terminate the episode."


def from_function(
    transitions: TransitionFunction,
    start: object,
    *,
    actions: Iterable[Hashable] | ActionFunction | None = None,
    max_states: object = _DEFAULT_MAX_STATES,
    max_transitions: object = _DEFAULT_MAX_TRANSITIONS,
) -> Problem:
    """Build a problem from the states that are reachable from `start`, sorted if they are comparable.

    The caller sets the problem's start distribution.

    Args:
        transitions: `transitions(state, action)` returns or yields (probability, next_state, reward,
            terminated) tuples. If there is no tuple, the action is not available in the state.
        start: The initial state, or a mapping from initial states to probabilities.
        actions: The actions of every state, or a function from a state to its actions.
        max_states: The number of states beyond which enumeration fails.
        max_transitions: The number of transitions beyond which enumeration fails.

    Raises:
        InputError: An argument or a returned value is invalid, or a limit is exceeded.
    """
    if start is None or actions is None:
        raise InputError(
            "A transition function requires an initial state and the actions. Create the problem with "
            "stateworth.problem(transitions, start=..., actions=[...])."
        )
    name = getattr(transitions, "__name__", "")
    search = _StateSearch(
        name if name.isidentifier() else "the transition function",
        max_states=parse_int("max_states", max_states),
        max_transitions=parse_int("max_transitions", max_transitions),
    )
    if not callable(actions):
        actions = list(search.iter_actions(actions))  # An iterator can be read only once.
    for state in start if isinstance(start, Mapping) else [start]:
        search.add_initial_state(state)
    for state in search.queue:  # The queue grows during the iteration.
        for action in search.iter_actions(actions(state)) if callable(actions) else actions:
            search.add_transitions(state, action, transitions(state, action))
    return search.build_problem()


class _StateSearch:
    """The states and transitions that a breadth-first search has found so far.

    Attributes:
        queue: The states in which an episode can continue, in order of discovery.
    """

    def __init__(self, name: str, max_states: int, max_transitions: int) -> None:
        self.queue: list[Hashable] = []
        self._name = name
        self._max_states = max_states
        self._max_transitions = max_transitions
        self._transition_count = 0  # Includes the transitions with probability 0, which are not stored.
        self._queued_indices: set[int] = set()
        self._state_indices: dict[Hashable, int] = {}
        self._action_indices: dict[Hashable, int] = {}
        self._rows = array("d")  # The rows of `build_keyed_problem`, flattened.

    def iter_actions(self, actions: object) -> Iterator[Hashable]:
        """Return the distinct items of `actions`, which the user has supplied."""
        if isinstance(actions, Iterable) and not isinstance(actions, str):
            items = list(islice(actions, self._max_transitions + 1))
            if len(items) > self._max_transitions:
                raise self._make_limit_error("transitions", self._max_transitions, "`actions`")
            with suppress(TypeError):  # An action is not hashable.
                return iter(dict.fromkeys(items))
        raise InputError(
            "`actions` must be a list of numbers, strings or tuples, or a function that returns such a list "
            f"for a state. Received {truncate_repr(actions)}. For a step function of a continuous state, "
            "give `bounds` as well."
        )

    def add_initial_state(self, state: object) -> None:
        try:
            self._register_state(state, is_terminated=False)
        except TypeError:
            raise InputError(
                "`start` must be a hashable state, such as a number or a tuple, or a mapping from states to "
                f"probabilities, not {truncate_repr(state)}."
            ) from None

    def add_transitions(self, state: Hashable, action: Hashable, entries: TransitionList) -> None:
        """Store the `entries` that the transition function returned for `state` and `action`."""
        if not isinstance(entries, Iterable):
            raise self._make_entry_error(state, action, entries)
        state_index = self._state_indices[state]
        action_index = self._action_indices.setdefault(action, len(self._action_indices))
        for entry in entries:
            self._transition_count += 1
            if self._transition_count > self._max_transitions:
                location = f"state {truncate_repr(state)}"
                raise self._make_limit_error("transitions", self._max_transitions, location)
            try:
                probability, next_state, reward, terminated = entry
                if probability == 0:
                    continue
                is_terminated = bool(terminated)
                if is_terminated and next_state is None:
                    next_index = state_index  # The next state of a terminated transition has no effect.
                else:
                    next_index = self._register_state(next_state, is_terminated)
                self._rows.extend((state_index, action_index, next_index, probability, reward, is_terminated))
            except InputError:
                raise
            except TypeError, ValueError, OverflowError:
                raise self._make_entry_error(state, action, entry) from None

    def build_problem(self) -> Problem:
        states = list(self._state_indices)
        with suppress(TypeError):  # States that are not comparable stay in order of discovery.
            states = sorted(states)  # type: ignore[type-var]
        sorted_indices = np.argsort([self._state_indices[state] for state in states])
        rows = np.frombuffer(self._rows).reshape(-1, ROW_LENGTH)
        for state_column in (rows[:, 0], rows[:, 2]):
            state_column[:] = sorted_indices[state_column.astype(np.int64)]
        return build_keyed_problem(self._name, states, self._action_indices, rows)

    def _register_state(self, state: Hashable, is_terminated: bool) -> int:
        """Return the index of `state`, and queue it unless the episode `is_terminated` there."""
        index = self._state_indices.get(state)
        if index is None:
            index = self._state_indices[state] = len(self._state_indices)
            if _is_oversized(state):
                raise InputError(
                    f"The states of {self._name} grow to a text of thousands of characters. {_BOUND_ADVICE}"
                )
            if index == self._max_states:
                raise self._make_limit_error("states", self._max_states, f"state {truncate_repr(state)}")
        if not is_terminated and index not in self._queued_indices:
            self._queued_indices.add(index)
            self.queue.append(state)
        return index

    def _make_limit_error(self, noun: str, limit: int, location: str) -> InputError:
        return InputError(
            f"The reachable {noun} of {self._name} exceed {format_argument(f'max_{noun}', limit)}, at "
            f"{location}. {_BOUND_ADVICE} If it is finite, increase `max_{noun}`."
        )

    def _make_entry_error(self, state: Hashable, action: Hashable, received: object) -> InputError:
        return InputError(
            f"For state {truncate_repr(state)} and action {truncate_repr(action)}, {self._name} must return "
            "a list of (probability, next_state, reward, terminated) tuples, in which next_state is "
            f"hashable, such as a number or a tuple. Received {truncate_repr(received)}."
        )


def _is_oversized(state: Hashable) -> bool:
    try:
        return len(repr(state)) > _MAX_STATE_TEXT_LENGTH
    except ValueError, RecursionError:  # An integer with thousands of digits, or deeply nested tuples.
        return True
