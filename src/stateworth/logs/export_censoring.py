"""The waiting times of a log of events whose reward is not the elapsed time.

If the date of the export truncated an episode, the time from its last event to the export is a censored wait.
A step limit or a dropout also truncates an episode, but that episode is not observed until the export.

An event's *age* is the time from the event to the end of the log, and its *wait* is the time until the next
event of its episode. `open_episodes` identifies the open episodes of a log that has no end flag.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray
from stateworth.logs.open_episodes import MIN_Z, NEARLY_ALL, TimeContext, are_waits_periodic, draw_positions
from stateworth.logs.options import LogOptions
from stateworth.logs.rows import PartitionRows
from stateworth.logs.schema import LogSchema

SAMPLED_ROW_COUNT = 50_000  # A larger log is sampled at random.

_MIN_DELAY_Z = 1.0  # Below this, a delay would bias the rate of termination by less than its standard error.
_Z_TOLERANCE = 1e-6  # Rounding must not decide between equal z statistics.


class ExportCensoring(NamedTuple):
    """How the date of an export censored the episodes of a log.

    Attributes:
        step_limit: A truncated episode with this many rows was not observed after its last row.
        are_terminations_delayed: Whether an episode terminates at an unrecorded time after its last row.
    """

    step_limit: float = np.inf
    are_terminations_delayed: bool = False


def get_times(rows: PartitionRows, schema: LogSchema) -> np.ndarray | None:
    """Return a number proportional to each row's time, or None if the time has not been parsed."""
    if schema.order and schema.deferred_timestamp == schema.order[:1]:
        return rows.sort_keys[0]  # Its unit is unspecified, which does not affect ranks and ratios.
    return rows.timestamp


def add_waits(
    rows: PartitionRows,
    is_episode_end: BoolArray,
    is_id_end: BoolArray,
    end_timestamp: float,
    censoring: ExportCensoring,
) -> PartitionRows:
    """Set `wait` in the linked `rows`, and make the last row of each truncated episode a censored wait.

    The wait of a terminated row is 0, unless `rows.wait` gives it.
    """
    assert rows.timestamp is not None and rows.next_state is not None and rows.reward is not None
    is_censored = is_episode_end & ~rows.terminated
    last_rows = np.flatnonzero(is_episode_end)
    is_open = is_censored & is_id_end
    is_open[last_rows] &= np.diff(last_rows, prepend=-1) < censoring.step_limit
    age = np.where(is_censored & ~is_open, 0.0, end_timestamp - rows.timestamp)

    if censoring.are_terminations_delayed:
        wait, follow_up = is_censored.astype(float), np.nan_to_num(age)  # Censored waits rank after the rest.
    else:
        last_wait = np.where(is_censored, age, 0.0 if rows.wait is None else rows.wait)
        wait, follow_up = np.where(is_episode_end, last_wait, np.diff(rows.timestamp, append=0)), None
    return replace(
        rows,
        wait=np.where(wait > 0, wait, 0.0),  # An optional timestamp may be NaN or out of order.
        follow_up=follow_up,
        next_state=np.where(is_censored, rows.state, rows.next_state),
        reward=np.where(is_censored, 0.0, rows.reward),
    )


def sample_linked_rows(
    rows: PartitionRows, time: np.ndarray, is_episode_end: BoolArray, fraction: float
) -> pl.DataFrame:
    """Return about `fraction` of the linked `rows` of a partition, with the start and length of each episode.

    The unit of `time` is arbitrary. The wait of an episode's last row is null.
    """
    positions = draw_positions(len(rows), fraction)
    offsets = np.append(0, np.flatnonzero(is_episode_end) + 1)
    episode_index = np.searchsorted(offsets, positions, side="right") - 1
    waits = time[np.minimum(positions + 1, len(time) - 1)] - time[positions]
    return pl.DataFrame(
        {
            "state": rows.state[positions].astype(np.int64),
            "time": time[positions].astype(float),
            "wait": pl.Series(np.where(is_episode_end[positions], np.nan, waits), nan_to_null=True),
            "is_terminated": rows.terminated[positions],
            "start_time": time[offsets[episode_index]].astype(float),
            "length": offsets[episode_index + 1] - offsets[episode_index],
        }
    )


def infer_export_censoring(
    sample: pl.DataFrame, context: TimeContext, max_length: int, options: LogOptions
) -> ExportCensoring | None:
    """Return how the export censored a log that has an end flag, or None if the waits are uninformative.

    Args:
        sample: The concatenated results of `sample_linked_rows`.
        context: The meaning of the times.
        max_length: The length of the longest episode.
        options: Both `as_of` and `complete` declare that open episodes were observed until the export.
    """
    waits = sample["wait"].drop_nulls().to_numpy()
    if sample["time"].is_nan().any() or (len(waits) and (waits.min() < 0 or are_waits_periodic(waits))):
        return None
    is_last, length = pl.col("wait").is_null(), pl.col("length")
    sample = sample.with_columns(
        age=pl.max("time") - pl.col("time"), is_open=is_last & ~pl.col("is_terminated")
    )
    step_limit = max_length + _are_late_episodes_open(sample.filter(is_last, length == max_length))
    sample = sample.with_columns(pl.col("is_open") & (length < step_limit))
    if not sample["is_open"].any():
        return None
    censoring = ExportCensoring(step_limit, _are_terminations_delayed(sample))
    if options.as_of is not None:
        return censoring

    episodes = sample.filter(is_last)
    open_ages, open_lengths = (episodes.filter("is_open")[name].to_numpy() for name in ("age", "length"))
    start_times = episodes["start_time"].to_numpy()
    # A number that starts at the same value in every episode is usually the episode's own clock.
    is_own_clock = not context.has_dates and (start_times == start_times.min()).mean() >= NEARLY_ALL
    if is_own_clock or (open_ages == 0).mean() >= NEARLY_ALL:  # The latter is the last period of a panel.
        return None
    # A step limit may not count the row of a final state.
    may_have_step_limit = max_length > 2 and (open_lengths == max_length - 1).mean() >= NEARLY_ALL
    is_export = (
        (options.complete and not may_have_step_limit)
        or _are_late_episodes_open(episodes)
        or np.median(open_ages) <= waits.max(initial=0)  # This also detects episodes that start together.
    )
    return censoring if is_export else None


def _are_late_episodes_open(last_rows: pl.DataFrame) -> bool:
    """Return whether the open episodes start significantly later than the others, as in an export."""
    return _compute_rank_sum_z(last_rows.with_columns(state=0, weight=1), "is_open", "start_time") > MIN_Z


def _are_terminations_delayed(sample: pl.DataFrame) -> bool:
    """Return whether episodes appear to terminate at an unrecorded time after their last row.

    If a termination is known at the time of its row, it is independent of age among all rows of a state. If
    it takes as long as other steps, it is independent of age among the rows that are not open. The hypothesis
    with the smaller z statistic is chosen, unless the first is rejected. Both statistics are 0 if only final
    states terminate.
    """
    sample = sample.with_columns(weight=pl.mean("is_open").over("state"))  # A delay's effect grows with this.
    immediate_z = _compute_rank_sum_z(sample, "is_terminated", "age")
    delayed_z = _compute_rank_sum_z(sample.filter(~pl.col("is_open")), "is_terminated", "age")
    return immediate_z > min(max(abs(delayed_z) + _Z_TOLERANCE, _MIN_DELAY_Z), MIN_Z)


def _compute_rank_sum_z(rows: pl.DataFrame, flag: str, column: str) -> float:
    """Return the z statistic of Wilcoxon's test for larger `column` where `flag`, over weighted states."""
    rank = pl.col("weight") * ((pl.col(column).rank() - 0.5) / pl.len() - 0.5)
    rate = pl.col(flag).mean()
    sums = rows.group_by("state").agg(
        statistic=rank.filter(flag).sum(), variance=rate * (1 - rate) * (rank**2).sum()
    )
    variance = float(sums["variance"].sum())
    return float(sums["statistic"].sum()) / variance**0.5 if variance else 0.0
