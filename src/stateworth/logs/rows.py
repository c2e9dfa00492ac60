"""The parsed rows of a chunk or a partition, as one array for each column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stateworth.array_types import BitsArray, BoolArray, FloatArray, IntArray

NO_CLUSTER = np.iinfo(np.int64).min


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Parsed rows. Every array has one item for each row, and a column that the log lacks is None.

    A log of paths has one row here for each step of each path.

    Attributes:
        state: The code of the state. In a chunk, it refers to that chunk's own codebook.
        terminated: Whether the row is marked as terminated, by a flag or by an empty next state.
        truncated: Whether the row is marked as truncated.
        complete: The value of the `complete` option, which applies only to the last row of an episode.
        cluster_id: The cluster id as an integer, or `NO_CLUSTER` for an empty cell.
        next_state: The code of the next state, in a log of transitions.
        feature_hash: A hash of the row's features, by which rows are compared, since `state` is constant.
        next_feature_hash: A hash of the features of the next state, in a log of transitions.
        action: The code of the action.
        reward: The reward. It is None if the reward is the elapsed time.
        outcome: The outcome of the row's episode, or NaN for an empty cell.
        player_id: The player to move, as an integer.
        changes_player: Whether the other player is to move in the next state. Until the rows are linked, it
            is None unless the log has a next-player column.
        has_next_player: Whether the row's cell in the next-player column is nonempty.
        propensity: The behavior policy's probability of the action.
        weight: The frequency weight of the row's episode.
        episode_id: The episode id as an integer. In a log with no episode column, all rows of a group have
            the same id, and the id is None unless the rows must be grouped or sorted.
        sort_keys: An array of integers or floats for each order column, the most significant first.
        timestamp: The time in microseconds, as integers or floats. It is NaN if it is optional and invalid.
        end_timestamp: The time at which the event ended, in microseconds, or NaN if it has not ended.
        wait: `Episodes.wait`, which is set after the rows are linked.
        follow_up: `Episodes.follow_up`, which is set with `wait`.
    """

    state: IntArray
    terminated: BoolArray
    truncated: BoolArray
    complete: BoolArray | None = None
    cluster_id: IntArray | None = None
    next_state: IntArray | None = None
    feature_hash: BitsArray | None = None
    next_feature_hash: BitsArray | None = None
    action: IntArray | None = None
    reward: FloatArray | None = None
    outcome: FloatArray | None = None
    player_id: IntArray | None = None
    changes_player: BoolArray | None = None
    has_next_player: BoolArray | None = None
    propensity: FloatArray | None = None
    weight: FloatArray | None = None
    episode_id: IntArray | None = None
    sort_keys: tuple[np.ndarray, ...] = ()
    timestamp: np.ndarray | None = None
    end_timestamp: FloatArray | None = None
    wait: FloatArray | None = None
    follow_up: FloatArray | None = None

    def __len__(self) -> int:
        return len(self.state)

    def get_transition_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a key of each row's state and of its next state. Equal states have equal keys."""
        if self.feature_hash is not None and self.next_feature_hash is not None:
            return self.feature_hash, self.next_feature_hash
        assert self.next_state is not None
        return self.state, self.next_state

    def get_named_columns(self) -> dict[str, np.ndarray]:
        """Return the columns that are present, by field name, except for `sort_keys`."""
        return {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}

    def map_columns(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return the rows with `function` applied to each array."""
        columns = {name: function(column) for name, column in self.get_named_columns().items()}
        return replace(self, sort_keys=tuple(map(function, self.sort_keys)), **columns)

    def select_rows(self, selection: BoolArray | IntArray | slice) -> Self:
        """Return the rows that a mask, an array of indices or a slice selects. A slice gives views."""
        return self.map_columns(lambda column: column[selection])


@dataclass(frozen=True, kw_only=True)
class PartitionRows(Rows):
    """Rows whose codes refer to the vocabulary of the whole log.

    A `next_state` of -1 is not in the vocabulary: it is a terminal state.

    Attributes:
        row_index: The index of each row in the whole log.
    """

    row_index: IntArray


def concatenate_rows[R: Rows](inputs: Sequence[R]) -> R:
    """Concatenate `inputs`, which all have the same columns. A single input is not copied."""
    first = inputs[0]
    if len(inputs) == 1:
        return first
    columns = {
        name: np.concatenate([getattr(rows, name) for rows in inputs]) for name in first.get_named_columns()
    }
    keys_by_column = zip(*(rows.sort_keys for rows in inputs), strict=True)
    return replace(first, sort_keys=tuple(np.concatenate(keys) for keys in keys_by_column), **columns)


def find_run_ends(column: np.ndarray) -> BoolArray:
    """Return whether each item is the last of a run of equal items."""
    is_run_end = np.ones(len(column), bool)
    np.not_equal(column[:-1], column[1:], out=is_run_end[:-1])
    return is_run_end


def find_run_starts(is_run_end: BoolArray) -> IntArray:
    """Return the index of the first item of each run, given whether each item is the last of its run."""
    return np.flatnonzero(shift_to_next_row(is_run_end))


def shift_to_next_row(mask: BoolArray) -> BoolArray:
    """Return `mask` moved down by one row, cyclically. This turns the ends of runs into their starts."""
    return np.roll(mask, 1)
