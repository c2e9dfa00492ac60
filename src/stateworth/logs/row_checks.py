"""Checks that examine every row of a log, one sorted partition at a time. A row that fails is an error."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, IntArray
from stateworth.logs.rows import PartitionRows, find_run_ends, find_run_starts, shift_to_next_row
from stateworth.logs.schema import LogSchema, quote_column
from stateworth.messages import format_argument

# A log-likelihood ratio is decisive if it exceeds this total, plus this much for each boundary.
_DECISIVE_LOG_RATIO = 5.0
_DECISIVE_LOG_RATIO_PER_BOUNDARY = 0.1
_WEAK_LOG_RATIO = 1.0

# The check for a repeated outcome examines the first rows of a partition. An episode is *long* if it has at
# least `_MIN_LONG_EPISODE_LENGTH` rows, and a nonzero reward.
_OUTCOME_SAMPLE_ROW_COUNT = 50_000
_MIN_LONG_EPISODE_LENGTH = 3
_MIN_LONG_EPISODE_COUNT = 2
_MIN_CONSTANT_FRACTION = 0.9
_MIN_VISITS_PER_STATE = 5  # The mean visit count at which a reward can be seen to depend on the state alone.


class SortedRows(NamedTuple):
    """The rows of a partition, sorted by episode id, group and order, with the flags that the log gives.

    Attributes:
        rows: The rows.
        schema: The schema of the log.
        is_id_end: Whether each row is the last with its episode id and group.
        group: The index of each row's `by` group, or None if the log has no groups.
        ungrouped_code: For each state code, a code that ignores the group columns.
        file_index: The index of each row's file, or None if the log is one file.
        files_share_first_id: Whether two files start with the same episode id.
    """

    rows: PartitionRows
    schema: LogSchema
    is_id_end: BoolArray
    group: IntArray | None
    ungrouped_code: IntArray
    file_index: IntArray | None
    files_share_first_id: bool

    @property
    def is_marked_end(self) -> BoolArray:
        """Whether each row ends its episode by a flag or by a terminal next state."""
        is_flagged = self.rows.terminated | self.rows.truncated
        return is_flagged if self.rows.next_state is None else is_flagged | (self.rows.next_state < 0)


class RowCheck(NamedTuple):
    """A check of the rows.

    Attributes:
        find_rows: Returns the positions of the rows that fail, or None if no row fails.
        format_error: Returns the error message, given the schema and the location of the first such row.
    """

    find_rows: Callable[[SortedRows], IntArray | None]
    format_error: Callable[[LogSchema, str], str]


def _find_time_reversals(data: SortedRows) -> IntArray | None:
    schema, timestamp = data.schema, data.rows.timestamp
    if timestamp is None or not schema.has_dates or schema.timestamp == schema.order:
        return None
    return np.flatnonzero((timestamp[1:] < timestamp[:-1]) & ~(data.is_id_end | data.is_marked_end)[:-1])


def _format_time_reversal(schema: LogSchema, location: str) -> str:
    order, time = ",".join(schema.order), ",".join(schema.timestamp)
    return (
        f"{order!r} and {time!r} put the rows in different orders: time runs backward after {location}. "
        f"To order them by time, use {format_argument('order', f'{time},{order}')}. "
        f"Otherwise use {format_argument('order', order)}."
    )


def _find_repeated_flags(role: str, data: SortedRows) -> IntArray | None:
    """Find the flags before the last row of an id, if the flag is constant within every id."""
    flag = getattr(data.rows, role)
    is_inner = flag & ~data.is_id_end
    if not (data.schema.episode and is_inner.any()) or (find_run_ends(flag) & ~data.is_id_end).any():
        return None
    return None if flag.all() and role == "terminated" else np.flatnonzero(is_inner)  # One-step episodes.


def _format_repeated_flag(role: str, schema: LogSchema, location: str) -> str:
    column = getattr(schema, role)
    complete = column if role == "terminated" else f"NOT {quote_column(column)}"
    return (
        f"{column!r} has one value on all rows of an episode, as in {location}. If it describes the whole "
        f"episode, use {format_argument('complete', complete)}. If each row where it is true ends an "
        f"episode, use {format_argument(role, column)}."
    )


def _find_inner_flags(role: str, data: SortedRows) -> IntArray | None:
    """Find the flags before the last row of an id, if most ids end without a flag."""
    is_inner = getattr(data.rows, role) & ~data.is_id_end
    if not (data.schema.episode and is_inner.any()) or data.is_marked_end[data.is_id_end].mean() >= 0.5:
        return None
    return np.flatnonzero(is_inner)


def _format_inner_flag(role: str, schema: LogSchema, location: str) -> str:
    column = getattr(schema, role)
    return (
        f"{column!r} is true in {location}, but the episode continues. If the column has another meaning, "
        f"use {format_argument(role, '')}. If a new episode starts there, use "
        f"{format_argument(role, column)}."
    )


def make_flag_checks(role: str) -> tuple[RowCheck, ...]:
    """Return the checks that the column of `role`, "terminated" or "truncated", marks ends of episodes."""
    return (
        RowCheck(partial(_find_repeated_flags, role), partial(_format_repeated_flag, role)),
        RowCheck(partial(_find_inner_flags, role), partial(_format_inner_flag, role)),
    )


def _find_repeated_outcomes(data: SortedRows) -> IntArray | None:
    """Find the long episodes with a constant reward for each player, if nearly all long episodes have one."""
    rows, schema = data.rows.select_rows(slice(_OUTCOME_SAMPLE_ROW_COUNT)), data.schema
    if schema.path or rows.reward is None or len(rows) == 0 or not (schema.episode or schema.terminated):
        return None
    is_episode_end = data.is_id_end[: len(rows)] | data._replace(rows=rows).is_marked_end
    if not schema.episode and rows.next_state is not None:
        state_key, next_state_key = rows.get_transition_keys()
        is_episode_end |= next_state_key != np.roll(state_key, -1)
    is_episode_end[-1] = True
    first_rows = find_run_starts(is_episode_end)

    def changes_in_episode(is_change: BoolArray) -> BoolArray:
        return np.logical_or.reduceat(is_change & ~is_episode_end, first_rows)

    is_reward_change = find_run_ends(rows.reward)
    if rows.player_id is not None:
        # At a change of player, an outcome changes to its negative, or to 1 minus itself for a win flag.
        # Two zeros do not count, because the rewards 0, 0, 1 of a win on the last move would then match.
        next_reward = np.roll(rows.reward, -1)
        is_mirrored = np.isin(rows.reward + next_reward, [0, 1]) & ((rows.reward != 0) | (next_reward != 0))
        is_reward_change = np.where(find_run_ends(rows.player_id), ~is_mirrored, is_reward_change)
    # A conversion occurs once in an episode, so its repetition needs less evidence.
    is_conversion = "conver" in schema.reward.lower()
    lengths = np.diff(first_rows, append=len(rows))
    is_long = lengths >= (2 if is_conversion else _MIN_LONG_EPISODE_LENGTH)
    is_long &= np.logical_or.reduceat(rows.reward != 0, first_rows)
    is_constant = ~changes_in_episode(is_reward_change)
    is_suspect = is_long & is_constant
    if not is_suspect.any() or is_suspect.sum() < _MIN_CONSTANT_FRACTION * is_long.sum():
        return None
    if is_conversion:
        return first_rows[is_suspect]

    # A reward that depends on the state is constant in an episode that stays in one state.
    is_suspect &= changes_in_episode(find_run_ends(rows.state)) | bool(schema.features)
    # An outcome differs between episodes, whereas a step cost with a rare final reward does not. A one-row
    # episode may consist of that final reward, so it counts only if no episode's reward changes.
    is_compared = is_constant & ((lengths > 1) | is_constant.all())
    compared_rewards = rows.reward[np.repeat(is_compared, lengths)]
    if is_suspect.sum() < _MIN_LONG_EPISODE_COUNT or np.ptp(compared_rewards) == 0:
        return None
    return None if _is_reward_function_of_state(rows) else first_rows[is_suspect]


def _is_reward_function_of_state(rows: PartitionRows) -> bool:
    """Return whether the states recur and each has one reward, such as the price of a subscription plan."""
    pairs = pl.DataFrame(
        {"state": rows.state if rows.feature_hash is None else rows.feature_hash, "reward": rows.reward}
    ).unique()
    return pairs["state"].is_unique().all() and _MIN_VISITS_PER_STATE * pairs.height <= len(rows)


def _format_repeated_outcome(schema: LogSchema, location: str) -> str:
    return (
        f"{schema.reward!r} has one value on all rows of an episode, as in {location}, so it may be the "
        f"episode's final result. If so, use {format_argument('outcome', schema.reward)}. If it is earned "
        f"again on every step, use {format_argument('reward', schema.reward)}."
    )


class _Boundaries(NamedTuple):
    """The points at which an episode id passes from one *piece* to the next, with no flag to end it.

    A piece is the rows of one id in one file, or in one group.

    Attributes:
        last_row: The position of the last row before each boundary.
        first_row: The position of the first row after each boundary.
        previous_first_row: The position of the first row of the piece before each boundary.
        restart_log_ratio: The log-likelihood ratio of "each piece is a new episode" to "pieces continue".
    """

    last_row: IntArray
    first_row: IntArray
    previous_first_row: IntArray
    restart_log_ratio: float

    @property
    def decisive_log_ratio(self) -> float:
        return _DECISIVE_LOG_RATIO + _DECISIVE_LOG_RATIO_PER_BOUNDARY * len(self.first_row)


def _find_boundaries(data: SortedRows, is_id_end: BoolArray, piece_label: IntArray) -> _Boundaries | None:
    """Return the boundaries between the pieces that `piece_label` divides each id into, if there are any."""
    if not (find_run_ends(piece_label) & ~is_id_end).any():
        return None
    rows = data.rows
    id_index = np.cumsum(is_id_end) - is_id_end
    piece_key = id_index * (int(piece_label.max()) + 1) + piece_label
    positions = np.argsort(piece_key, kind="stable")
    is_piece_end = find_run_ends(piece_key[positions])
    first_rows, last_rows = positions[shift_to_next_row(is_piece_end)], positions[is_piece_end]
    keys = (rows.row_index, *reversed(rows.sort_keys), id_index)
    piece_order = np.lexsort([key[first_rows] for key in keys])
    first_rows, last_rows = first_rows[piece_order], last_rows[piece_order]
    is_continued = ~find_run_ends(id_index[first_rows]) & ~data.is_marked_end[last_rows]
    if not is_continued.any():
        return None

    follows_boundary = shift_to_next_row(is_continued)
    last_row, first_row = last_rows[is_continued], first_rows[follows_boundary]
    state = data.ungrouped_code[rows.state].astype(np.int64)
    is_inner = ~is_piece_end[:-1]
    log_ratio = _compute_restart_log_ratio(
        start_states=state[first_rows[~follows_boundary]],
        inner_steps=(state[positions[:-1]][is_inner], state[positions[1:]][is_inner]),
        boundary_steps=(state[last_row], state[first_row]),
    )
    return _Boundaries(last_row, first_row, first_rows[is_continued], log_ratio)


def _compute_restart_log_ratio(
    start_states: IntArray, inner_steps: tuple[IntArray, IntArray], boundary_steps: tuple[IntArray, IntArray]
) -> float:
    """Return the sum of log(P(start in S') / P(S' | S)) over the `boundary_steps` (S, S').

    The two distributions are the frequencies in `start_states` and in `inner_steps`. Each is smoothed with
    one pseudo-observation from the distribution of S' over all steps.
    """

    def count_matches(values: IntArray, queries: IntArray) -> IntArray:
        values = np.sort(values)
        return np.searchsorted(values, queries, "right") - np.searchsorted(values, queries)

    (inner_source, inner_target), (source, target) = inner_steps, boundary_steps
    all_targets = np.concatenate([inner_target, target])
    prior = count_matches(all_targets, target) / len(all_targets)
    start_probability = (count_matches(start_states, target) + prior) / (len(start_states) + 1)
    pair_count = count_matches((inner_source << 32) | inner_target, (source << 32) | target)
    step_probability = (pair_count + prior) / (count_matches(inner_source, source) + 1)
    return float(np.log(start_probability / step_probability).sum())


def _has_consecutive_steps(data: SortedRows, file_index: IntArray) -> bool:
    """Return whether the order increases by 1 on every row of an id, within files as well as across them."""
    if len(data.rows.sort_keys) != 1:
        return False
    is_inner = ~data.is_id_end[:-1]
    # With one row for each id and file, the order could be the number of the file.
    has_step_within_file = (np.diff(file_index)[is_inner] == 0).any()
    return bool(has_step_within_file and (np.diff(data.rows.sort_keys[0])[is_inner] == 1).all())


def _find_ids_that_restart(data: SortedRows) -> IntArray | None:
    if data.file_index is None or _has_consecutive_steps(data, data.file_index):
        return None
    if (boundaries := _find_boundaries(data, data.is_id_end, data.file_index)) is None:
        return None
    # Weak evidence is enough if the files start with the same id, and most ids continue in a later file.
    is_consecutive = (np.diff(data.file_index) >= 0)[~data.is_id_end[:-1]].all()
    are_most_ids_shared = 2 * len(boundaries.first_row) >= data.is_id_end.sum()
    is_likely = data.files_share_first_id and is_consecutive and are_most_ids_shared
    threshold = _WEAK_LOG_RATIO if is_likely else boundaries.decisive_log_ratio
    return boundaries.first_row if boundaries.restart_log_ratio > threshold else None


def _format_id_restart(schema: LogSchema, location: str) -> str:
    episode = ",".join(schema.episode)
    return (
        f"The episode in {location} has the same id as one in another file, but appears to start again. If "
        f"each file numbers its own episodes, use {format_argument('episode', f'file,{episode}')}. If "
        f"episodes continue from file to file, use {format_argument('episode', episode)}."
    )


def _find_group_changes(data: SortedRows) -> IntArray | None:
    """Find the rows at which an episode continues in another group, as opposed to a new one with its id."""
    rows = data.rows
    if data.group is None or rows.episode_id is None or not data.schema.episode:
        return None
    if (boundaries := _find_boundaries(data, find_run_ends(rows.episode_id), data.group)) is None:
        return None
    first_row = boundaries.first_row
    is_tied = [key[first_row] == key[boundaries.previous_first_row] for key in rows.sort_keys]
    if is_tied and np.all(is_tied, axis=0).mean() > 0.5:  # Each group has its own first step.
        return None
    if (rows.row_index[first_row] == rows.row_index[boundaries.last_row] + 1).mean() > 0.5:
        return first_row if boundaries.restart_log_ratio <= 0 else None
    group_in_file_order = pl.Series(data.group[np.argsort(rows.row_index)])
    is_concatenation = len(group_in_file_order.rle()) == group_in_file_order.n_unique()
    if is_concatenation or -boundaries.restart_log_ratio < boundaries.decisive_log_ratio:
        return None
    return first_row


def _format_group_change(schema: LogSchema, location: str) -> str:
    by = ",".join(schema.by)
    role = "features" if schema.features else "state"
    return (
        f"{format_argument('by', by)} changes within an episode, in {location}. Remove `by` and use "
        f"{format_argument(role, ','.join(schema.by + getattr(schema, role)))}. If each group numbers its "
        f"own episodes, keep `by` and use {format_argument('episode', ','.join(schema.by + schema.episode))}."
    )


ORDER_CONTRADICTS_TIME = RowCheck(_find_time_reversals, _format_time_reversal)
REWARD_IS_OUTCOME = RowCheck(_find_repeated_outcomes, _format_repeated_outcome)
IDS_RESTART_IN_FILES = RowCheck(_find_ids_that_restart, _format_id_restart)
GROUP_CHANGES_IN_EPISODE = RowCheck(_find_group_changes, _format_group_change)
