"""`Notation`: the conversion of a game's states and moves to and from the forms that users see."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stateworth.array_types import IntArray
from stateworth.errors import InputError
from stateworth.messages import truncate_repr


class Notation:
    """The default notation: a state is its integers, as an array or as text separated by spaces.

    A game with a notation of its own overrides these methods in a subclass.
    """

    def parse_state(self, state: object, size: int) -> IntArray:
        """Return `state` as an int8 array of length `size`, or raise `InputError` if it is illegal."""
        with suppress(TypeError, ValueError):
            numbers = np.array(state.split() if isinstance(state, str) else state, np.float64).ravel()
            if len(numbers) == size and np.isin(numbers, np.arange(-128, 128)).all():
                return numbers.astype(np.int8)
        raise InputError(f"A state must be {size:,} integers from -128 to 127, not {truncate_repr(state)}.")

    def parse_states(self, states: Sequence[object] | np.ndarray, size: int) -> IntArray:
        """Return a row for each of `states`. A subclass may override this with a vectorized version."""
        return np.array([self.parse_state(state, size) for state in states], np.int8).reshape(-1, size)

    def format_states(self, states: IntArray) -> list[str]:
        """Return each row of `states` as text that `parse_state` accepts."""
        return [" ".join(map(str, state)) for state in states.tolist()]

    def export_state(self, state: IntArray, example: object = None) -> object:
        """Return `state` in the form of the user's `example`, or in the usual form if that is None."""
        return self.format_states(state[None])[0] if isinstance(example, str) else state.copy()

    def format_move(self, state: IntArray, dice: IntArray, afterstate: IntArray) -> str:
        """Return the name of the move from `state` to `afterstate`."""
        return self.format_states(afterstate[None])[0]

    def draw_board(self, state: IntArray) -> list[str]:
        """Return the lines of a diagram of `state` in a monospaced font, or no lines."""
        return []
