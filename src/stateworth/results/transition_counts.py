"""The transitions of a log, from which `problem` builds the log's maximum-likelihood model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.results.value_model import ModelData
from stateworth.runtime.spill import make_memory_loader
from stateworth.tables.archives import decode_frame, encode_frame
from stateworth.validation import parse_float

TERMINATED = -1  # The next state of a transition that ends its episode.

_MAX_SAVED_TRANSITION_COUNT = 1_000_000  # A model file then has at most about 10 MB of transitions.
_FRAME_NAMES = ("states", "actions", "transitions", "starts")


class TransitionCounts(NamedTuple):
    """The distinct transitions of a log, with states and actions as row indices.

    Attributes:
        states: The labels of the states: the group columns, then the state columns.
        actions: One column with the labels of the actions.
        transitions: The columns state, action, next_state, reward, count and weight. The count is the sum
            of the frequency weights of the steps. The weight also includes any inverse propensity weights.
        starts: The columns state and count, for the first states of the episodes.
        gamma: The discount factor of the estimate.
        notes: Sentences about the model, for the summary of a result.
    """

    states: pl.DataFrame
    actions: pl.DataFrame
    transitions: pl.DataFrame
    starts: pl.DataFrame
    gamma: float
    notes: tuple[str, ...]


# It is picklable, and it raises `InputError` if the estimate has no maximum-likelihood model.
type TransitionCounter = Callable[[], TransitionCounts]


def raise_input_error(message: str) -> NoReturn:
    """Raise `InputError`. With `message` bound, this is the counter of an estimate that has no model."""
    raise InputError(message)


def encode_counts(count_transitions: TransitionCounter) -> ModelData:
    """Return the result of `count_transitions` for a model file, or else the reason why there is none."""
    try:
        counts = count_transitions()
    except InputError as error:
        return ModelData({"error": str(error)}, {})
    if counts.transitions.height > _MAX_SAVED_TRANSITION_COUNT:
        message = (
            f"The log has {counts.transitions.height:,} distinct transitions, and a model file holds at most "
            f"{_MAX_SAVED_TRANSITION_COUNT:,}. In Python, pass the estimate itself as the problem."
        )
        return ModelData({"error": message}, {})
    arrays = {name: encode_frame(getattr(counts, name)) for name in _FRAME_NAMES}
    return ModelData({"gamma": counts.gamma, "notes": counts.notes}, arrays)


def decode_counts(metadata: Mapping, arrays: Mapping[str, np.ndarray]) -> TransitionCounter:
    """Invert `encode_counts`, or raise `ValueError` if the arrays are inconsistent."""
    if "error" in metadata:
        return partial(raise_input_error, str(metadata["error"]))
    states, actions, transitions, starts = (decode_frame(arrays[name]) for name in _FRAME_NAMES)
    # Compiled kernels do not check array bounds, so every index is validated here.
    ranges = [
        (transitions["state"], 0, states.height - 1),
        (transitions["next_state"], TERMINATED, states.height - 1),
        (transitions["action"], 0, actions.height - 1),
        (starts["state"], 0, states.height - 1),
        *(
            (column, np.finfo(float).smallest_subnormal, np.finfo(float).max)
            for column in (transitions["count"], transitions["weight"], starts["count"])
        ),
    ]
    for column, minimum, maximum in ranges:
        if column.is_empty() or column.has_nulls() or not column.is_between(minimum, maximum).all():
            raise ValueError(f"the column {column.name} is out of range")
    gamma = parse_float("gamma", metadata["gamma"], 0, 1)
    notes = tuple(map(str, metadata["notes"]))
    return make_memory_loader(TransitionCounts(states, actions, transitions, starts, gamma, notes))
