"""The tables of the online learners: dictionaries and lists that grow as new states are visited."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from stateworth.methods import migration, traces
from stateworth.methods.base import RuleConfig
from stateworth.methods.memory import MEMORY_BUFFERS, BufferSpec, Memory
from stateworth.methods.model import Model, ModelTotals, OutcomeRecord, PairRecord, QueueEntry
from stateworth.methods.planning import PlanningConfig
from stateworth.methods.signature import ActionValues, Table

MAX_ACTION_COUNT = 10**6
_PAIR_STRIDE = 2**20  # Exceeds MAX_ACTION_COUNT, so each state-action pair has its own index.


class KeyDefaultDict[K, V](dict[K, V]):
    """A `defaultdict` whose factory receives the missing key."""

    def __init__(self, default_factory: Callable[[K], V]) -> None:
        self._default_factory = default_factory

    def __missing__(self, key: K) -> V:
        self[key] = value = self._default_factory(key)
        return value

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(migration.migrate_attributes("KeyDefaultDict", state))


class ArrayRows(list):
    """A list of NumPy rows that also supports `Q[S, A]`.

    In compiled code Q is a two-dimensional array, so a user-defined rule may index it as `Q[S, A]`.
    """

    def append(self, row: object) -> None:
        super().append(np.array(row))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return self[key[0]][key[1]]
        return super().__getitem__(key)

    def __setitem__(self, key: object, value: object) -> None:
        row, column = key if isinstance(key, tuple) else (key, slice(None))
        self[row][column] = value


class PairValues:
    """A one-dimensional view of Q, indexed by `get_pair_index`."""

    def __init__(self, Q: ActionValues) -> None:
        self._Q = Q

    def __getitem__(self, pair_index: int) -> float:
        return self._Q[pair_index // _PAIR_STRIDE][pair_index % _PAIR_STRIDE]

    def __setitem__(self, pair_index: int, value: float) -> None:
        self._Q[pair_index // _PAIR_STRIDE][pair_index % _PAIR_STRIDE] = value


def create_memory(config: RuleConfig, gamma: float, Q: ActionValues = ()) -> Memory:
    """Return the initial memory of an online learner. Only a control learner passes `Q`."""
    return Memory(
        gamma=gamma,
        n=config.n,
        max_episode_steps=config.max_episode_steps,
        lambda_=config.lambda_,
        step_schedule=config.step.to_table(),
        pair_values=PairValues(Q),
        pair_stride=_PAIR_STRIDE,
        **{name: _create_buffer(spec) for name, spec in MEMORY_BUFFERS.items()},
    )


def create_model(config: PlanningConfig, gamma: float) -> Model:
    """Return the empty model of an online learner."""
    return Model(
        gamma=gamma,
        update_count=config.update_count,
        window=config.window,
        bonus=config.bonus,
        threshold=config.threshold,
        pair_stride=_PAIR_STRIDE,
        totals=[ModelTotals()],
        pair_indices=defaultdict(int),
        pairs=defaultdict(PairRecord),
        outcomes=defaultdict(OutcomeRecord),
        first_incoming=defaultdict(int),
        queue=defaultdict(QueueEntry),
    )


class TableStack(list):
    """A list of `ArrayRows` that supports three-dimensional indexing, as in `tables[:, S, A]`."""

    def __getitem__(self, key: int | slice | tuple) -> object:  # type: ignore[override]
        if not isinstance(key, tuple):
            return super().__getitem__(key)
        first, *remaining = key
        index = remaining[0] if len(remaining) == 1 else tuple(remaining)
        if isinstance(first, slice):
            return np.array([table[index] for table in super().__getitem__(first)])
        return super().__getitem__(first)[index]

    def __setitem__(self, key: tuple, value: object) -> None:  # type: ignore[override]
        first, *remaining = key
        index = remaining[0] if len(remaining) == 1 else tuple(remaining)
        if isinstance(first, slice):
            values = np.broadcast_to(np.asarray(value), np.shape(np.asarray(self[key])))
            for table, table_value in zip(super().__getitem__(first), values, strict=True):
                table[index] = table_value
        else:
            super().__getitem__(first)[index] = value


def _create_buffer(spec: BufferSpec) -> Table:
    if spec.extent == "fixed":
        return list(spec.initial)
    return defaultdict(int if issubclass(spec.dtype, np.integer) else float)


def get_pending_update(memory: Memory, key: Hashable) -> float:
    """Return the eligibility-trace update that has not yet been added to a value (see `traces`).

    `key` is a state or a state-action pair index. The lookup adds no entry to the dictionaries of `memory`.
    """
    assert isinstance(memory.scaled_traces, dict) and isinstance(memory.applied_error, dict)
    return traces.compute_pending_update(
        memory.scaled_traces.get(key, 0.0),
        memory.applied_error.get(key, 0.0),
        memory.trace_state[traces.CUMULATIVE_ERROR],
    )


def __getattr__(name: str) -> type:
    return migration.resolve_renamed_class(__name__, name)
