"""A table of state values: a hash table with open addressing, keyed by a 64-bit hash of the state."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from stateworth import limits
from stateworth.array_types import BitsArray, FloatArray, IntArray
from stateworth.games.game import Game
from stateworth.games.value_function import KernelFunctions, StepSize
from stateworth.messages import format_count
from stateworth.runtime.jit import nonallocating_kernel, u64
from stateworth.runtime.rng import get_random_bits

_BYTES_PER_SLOT = 24


class _KernelData(NamedTuple):
    keys: BitsArray  # 0 marks an empty slot. The length is a power of two.
    values: FloatArray
    update_counts: IntArray
    state_count: IntArray  # One element.
    step_size: StepSize


def _find_slot(keys: BitsArray, key: int) -> int:
    """Return the slot that holds `key`, or else the empty slot in which to insert it."""
    mask = u64(len(keys) - 1)
    slot = (key >> u64(1)) & mask
    while keys[slot] and keys[slot] != key:
        slot = (slot + u64(1)) & mask
    return slot


@nonallocating_kernel
def _insert_keys(keys: BitsArray, new_keys: BitsArray, slots: IntArray) -> None:
    for index in range(len(new_keys)):
        slots[index] = _find_slot(keys, new_keys[index])
        keys[slots[index]] = new_keys[index]


class Table:
    """The `ValueFunction` that has one output for each visited state. It is initially empty."""

    hidden_unit_count = 0

    def __init__(self, game: Game) -> None:
        self.game = game
        self._data = _allocate_slots(1)

    @property
    def output_weights(self) -> FloatArray:
        return np.ones(1)

    @property
    def description(self) -> str:
        return f"a table of {format_count(self._data.state_count[0], 'state')}"

    def get_kernel_data(self, step_size: StepSize, update_count: int = 0) -> tuple[object, ...]:
        required_count = int(self._data.state_count[0]) + update_count
        if 2 * required_count > len(self._data.keys):
            self._rebuild_slots(self.to_arrays(), required_count)
        return self._data._replace(step_size=step_size)

    def to_arrays(self) -> dict[str, np.ndarray]:
        slots = np.flatnonzero(self._data.keys)
        return {name: getattr(self._data, name)[slots] for name in ("keys", "values", "update_counts")}

    @classmethod
    def from_arrays(cls, game: Game, arrays: Mapping[str, np.ndarray]) -> Self:
        table = cls(game)
        table._rebuild_slots(arrays, len(arrays["keys"]))
        return table

    def _rebuild_slots(self, arrays: Mapping[str, np.ndarray], state_capacity: int) -> None:
        keys = np.array(arrays["keys"], np.uint64).ravel()
        data, slots = _allocate_slots(max(state_capacity, len(keys))), np.zeros(len(keys), np.int64)
        if len(keys):
            _insert_keys(data.keys, keys, slots)
        data.values[slots], data.update_counts[slots] = arrays["values"], arrays["update_counts"]
        data.state_count[0] = len(keys)
        self._data = data

    @staticmethod
    def build_kernel_functions(game: Game, hidden_unit_count: int) -> KernelFunctions:
        return KernelFunctions(_evaluate_states, _score_states, _update_state, _encode_result)


def _allocate_slots(state_count: int) -> _KernelData:
    """Return an empty hash table whose load factor with `state_count` states is below 0.5."""
    slot_count = 1 << (2 * state_count).bit_length()
    advice = "Reduce `episodes`, or give the game an `encode_state` function so that it uses a network."
    limits.check_memory(_BYTES_PER_SLOT * slot_count, "The table of values", advice)
    return _KernelData(
        np.zeros(slot_count, np.uint64),
        np.zeros(slot_count),
        np.zeros(slot_count, np.int64),
        np.zeros(1, np.int64),
        StepSize(0.0),
    )


def _hash_state(state: IntArray) -> int:
    key = u64(0)
    for index in range(len(state)):
        key += get_random_bits(u64(index), state[index] + 128)
    return key | u64(1)


def _evaluate_states(data: _KernelData, states: IntArray, count: int, outputs: FloatArray) -> None:
    for index in range(count):
        slot = _find_slot(data.keys, _hash_state(states[index]))
        outputs[index, 0] = data.values[slot] if data.keys[slot] else np.nan


def _score_states(data: _KernelData, states: IntArray, count: int, scores: FloatArray) -> None:
    for index in range(count):
        scores[index] = data.values[_find_slot(data.keys, _hash_state(states[index]))]


def _update_state(
    data: _KernelData, states: IntArray, target: FloatArray, outputs: FloatArray, completed_fraction: float
) -> None:
    key = _hash_state(states[0])
    slot = _find_slot(data.keys, key)
    data.state_count[0] += data.keys[slot] == 0
    data.keys[slot] = key
    data.update_counts[slot] += 1
    n, step_size = float(data.update_counts[slot]), data.step_size
    alpha = min(1.0, step_size.scale * (n + step_size.offset) ** -step_size.power * step_size.decay**n)
    data.values[slot] += alpha * (target[0] - data.values[slot])
    outputs[0] = data.values[slot]


def _encode_result(result: float, outputs: FloatArray) -> None:
    outputs[0] = result
