"""The learned `Model` of many runs at once, stored in arrays for the compiled loops."""

from dataclasses import fields
from typing import NamedTuple

import numpy as np

from stateworth import limits
from stateworth.array_types import IntArray, RecordArray
from stateworth.methods.model import Model, ModelTotals, OutcomeRecord, PairRecord, QueueEntry
from stateworth.methods.planning import PlanningConfig

_MEMORY_ADVICE = "Use `method='q-learning'`, which stores no model."


def _build_dtype(record_class: type) -> np.dtype:
    """Return the record type with the fields of the dataclass `record_class`. Its integers are unsigned."""
    formats = [(field.name, "f8" if field.type is float else "u4") for field in fields(record_class)]
    return np.dtype(formats, align=True)


_TOTALS_DTYPE, _PAIR_DTYPE, _QUEUE_DTYPE, _OUTCOME_DTYPE = map(
    _build_dtype, (ModelTotals, PairRecord, QueueEntry, OutcomeRecord)
)
_BYTES_PER_PAIR = _PAIR_DTYPE.itemsize + _QUEUE_DTYPE.itemsize + np.dtype(np.uint32).itemsize


class ModelBuffers(NamedTuple):
    """The fields of `Model`. Each array has a row for each run."""

    update_count: int
    gamma: float
    window: int
    bonus: float
    threshold: float
    totals: RecordArray
    pair_indices: IntArray
    pairs: RecordArray
    outcomes: RecordArray
    first_incoming: IntArray
    queue: RecordArray


def create_model_buffers(config: PlanningConfig, gamma: float, shape: tuple[int, ...]) -> ModelBuffers:
    """Return empty models for action values of the `shape` (run count, state count, action count)."""
    run_count, state_count, action_count = shape
    pair_count = state_count * action_count
    description = f"A model of {pair_count:,} state-action pairs"
    limits.check_memory(run_count * pair_count * _BYTES_PER_PAIR, description, _MEMORY_ADVICE)
    return ModelBuffers(
        update_count=config.update_count,
        gamma=gamma,
        window=config.window,
        bonus=config.bonus,
        threshold=config.threshold,
        totals=np.zeros((run_count, 1), _TOTALS_DTYPE),
        pair_indices=np.zeros((run_count, pair_count), np.uint32),
        pairs=np.zeros((run_count, pair_count + 1), _PAIR_DTYPE),
        outcomes=np.zeros((run_count, 1), _OUTCOME_DTYPE),
        first_incoming=np.zeros((run_count, state_count), np.uint32),
        queue=np.zeros((run_count, pair_count + 1), _QUEUE_DTYPE),
    )


def reserve_outcome_capacity(buffers: ModelBuffers, outcome_count: int) -> ModelBuffers:
    """Return `buffers`, reallocated if necessary so that each run can add `outcome_count` more outcomes."""
    run_count, capacity = buffers.outcomes.shape
    required_capacity = int(buffers.totals["outcome_count"].max()) + outcome_count + 1
    if required_capacity <= capacity:
        return buffers
    shape = run_count, 2 * required_capacity
    description = f"A model of {required_capacity:,} transitions"
    limits.check_memory(shape[0] * shape[1] * _OUTCOME_DTYPE.itemsize, description, _MEMORY_ADVICE)
    outcomes = np.zeros(shape, _OUTCOME_DTYPE)
    outcomes[:, :capacity] = buffers.outcomes
    return buffers._replace(outcomes=outcomes)


def get_free_outcome_count(buffers: ModelBuffers, run_index: int) -> int:
    """Return the number of outcomes that a run can add. A real step adds at most one."""
    return buffers.outcomes.shape[1] - 1 - buffers.totals[run_index, 0].outcome_count


def get_model(buffers: ModelBuffers, run_index: int, action_count: int) -> Model:
    """Return the model of one run, as views of `buffers`."""
    return Model(
        gamma=buffers.gamma,
        update_count=buffers.update_count,
        window=buffers.window,
        bonus=buffers.bonus,
        threshold=buffers.threshold,
        pair_stride=action_count,
        totals=buffers.totals[run_index],
        pair_indices=buffers.pair_indices[run_index],
        pairs=buffers.pairs[run_index],
        outcomes=buffers.outcomes[run_index],
        first_incoming=buffers.first_incoming[run_index],
        queue=buffers.queue[run_index],
    )
