"""The interface between the self-play trainer and a representation of state values.

The value of a state is the expected result for the player to move. A representation has a vector of
*outputs* for each state, and the value is `outputs @ output_weights`. A table has one output, and `network`
defines the outputs of a network. The outputs for the other player are `-outputs[::-1]`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, Self

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.games.game import Game


class KernelFunctions(NamedTuple):
    """The functions of a `ValueFunction` that a kernel (a loop compiled by Numba) calls.

    `data` is the return value of `ValueFunction.get_kernel_data`.

    Attributes:
        evaluate_states: `(data, states, count, outputs)` writes the outputs of each of the first `count` rows
            of `states` to a row of `outputs`. The outputs are NaN for a state that is absent from a table.
        score_states: `(data, states, count, scores)` writes the values of the first `count` rows of
            `states` to `scores`. A network approximates them, and assumes that the states are similar.
        update_state: `(data, states, target, outputs, completed_fraction)` updates the outputs of `states[0]`
            toward `target`. To `outputs`, a network writes the outputs before the update, and a table writes
            the outputs after it. `completed_fraction` is the fraction of the training games already played.
        encode_result: `(result, outputs)` writes the outputs of a finished game.
    """

    evaluate_states: Callable[..., None]
    score_states: Callable[..., None]
    update_state: Callable[..., None]
    encode_result: Callable[[float, FloatArray], None]


class StepSize(NamedTuple):
    """The step size min(1, scale * (n + offset)^-power * decay^n) of a state's nth update in a table.

    A network uses only `scale`, as its initial step size.
    """

    scale: float
    offset: float = 0.0
    power: float = 0.0
    decay: float = 1.0


class ValueFunction(Protocol):
    """The learned parameters of a player. An implementation must be picklable."""

    game: Game
    hidden_unit_count: int  # 0 for a table.

    @property
    def output_weights(self) -> FloatArray:
        """The weight of each output in the value."""

    @property
    def description(self) -> str:
        """A noun phrase for reports."""

    @staticmethod
    def build_kernel_functions(game: Game, hidden_unit_count: int) -> KernelFunctions:
        """Return the kernel functions, specialized for `game` and `hidden_unit_count`."""

    def get_kernel_data(self, step_size: StepSize, update_count: int = 0) -> tuple[object, ...]:
        """Return the parameters and new buffers, with capacity for `update_count` more updates."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the parameters as arrays, which may be views."""

    @classmethod
    def from_arrays(cls, game: Game, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays` with a copy of `arrays`, or raise `ValueError` if they are inconsistent."""


def copy_state(source: IntArray, target: IntArray, size: int) -> None:
    """Copy `size` elements. In a kernel, a slice assignment would allocate and take seconds to compile."""
    for index in range(size):
        target[index] = source[index]
