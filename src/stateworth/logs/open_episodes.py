"""Detection of the episodes that were still open when a log of events with no end flag was exported.

An event is a *stop* if it is the last of its episode. Its *age* is the time from the event to the end of the
log, and its *wait* is the time until the next event. An event is *recent* if its age is less than a long wait
in its state, so that its next event may not have been logged yet. Other events are *settled*.

If all episodes are finished, recent and settled events of a state are stops equally often. An excess of stops
among the recent events estimates the number of open episodes. A rank-sum test of the ages of the stops has
more power in a small log. A state is *final* if most of its settled events are stops.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.logs.rows import shift_to_next_row
from stateworth.logs.schema import format_label_condition
from stateworth.messages import format_argument

SAMPLED_EVENT_COUNT = 200_000  # A larger log is sampled at random.

_LONG_WAIT_QUANTILE = 0.99
_MAX_RECENT_QUANTILE = 0.75  # The oldest quarter of a state's events is settled, however long its waits are.
_MIN_STATE_EVENT_COUNT = 10  # Rarer states that have a next event are pooled.
MIN_Z = 2.5  # The z statistic above which stops are significantly recent.
_STRONG_Z = 3.5  # The threshold for a panel, and for a log in which no state is final.
_MIN_SUSPECTED_FRACTION = 0.05  # Of the episodes. A smaller excess that is unclear is ignored.
_MIN_SUSPECTED_COUNT = 3
_MAX_UNEXPLAINED_FRACTION = 1 / 3
NEARLY_ALL = 0.9
_MIN_PERIOD_RATIO = 0.85  # Of the shortest to the longest wait of a panel. Months have 28 to 31 days.
_MAX_LISTED_STATES = 12
_MIN_SUGGESTED_STOP_RATE = 0.75
_RELATIVE_TOLERANCE = 1e-5
_ABANDONED_WAIT_MULTIPLE = 2  # A stop that is older than this multiple of the longest wait is not open.


class EventSample(NamedTuple):
    """A random sample of the events of a partition, and the range of the lengths of all its episodes."""

    events: pl.DataFrame  # The columns are "state", "time", "wait" (null for a stop) and "is_start".
    min_length: int
    max_length: int


class OpenEpisodeRule(NamedTuple):
    """An episode is open if its last state is not final and its last event is at or after `min_timestamp`."""

    is_final_state: BoolArray
    min_timestamp: float
    is_panel: bool  # Whether the waits are equal, or nearly all episodes stop at the end of the log.


class TimeContext(NamedTuple):
    """What the names and types of a log's columns say about its times.

    Attributes:
        end_timestamp: The end of the log.
        has_dates: Whether the times are dates.
        is_calendar: Whether the times are dates, or numbers with a name such as "month".
        is_simulation: Whether the episode column has a name such as "rollout", and so a likely horizon.
    """

    end_timestamp: float
    has_dates: bool
    is_calendar: bool
    is_simulation: bool


def sample_events(state: IntArray, time: np.ndarray, is_stop: BoolArray, fraction: float) -> EventSample:
    """Return about `fraction` of the sorted events of a partition."""
    lengths = np.diff(np.flatnonzero(is_stop), prepend=-1)
    positions = draw_positions(len(state), fraction)
    waits = time[np.minimum(positions + 1, len(time) - 1)] - time[positions]
    events = pl.DataFrame(
        {
            "state": state[positions].astype(np.int64),
            "time": time[positions].astype(float),
            "wait": pl.Series(np.where(is_stop[positions], np.nan, waits), nan_to_null=True),
            "is_start": shift_to_next_row(is_stop)[positions],
        }
    )
    return EventSample(events, int(lengths.min()), int(lengths.max()))


def draw_positions(row_count: int, fraction: float) -> IntArray:
    """Return the indices of a random `fraction` of the rows, or of all rows if `fraction` is at least 1."""
    if fraction >= 1:
        return np.arange(row_count)
    return np.random.default_rng(0).integers(row_count, size=int(row_count * fraction) + 1)


def are_waits_periodic(waits: FloatArray) -> bool:
    """Return whether nearly all `waits` are about equal, as those of a regular panel are."""
    short_wait, long_wait = np.quantile(waits, [1 - _LONG_WAIT_QUANTILE, _LONG_WAIT_QUANTILE])
    return bool(short_wait > _MIN_PERIOD_RATIO * long_wait)


def infer_open_episodes(
    samples: list[EventSample], context: TimeContext, state_labels: pl.DataFrame
) -> OpenEpisodeRule | None:
    """Return the rule that identifies the open episodes, or None if the episodes appear to be finished.

    Args:
        samples: The events of each partition.
        context: The meaning of the times.
        state_labels: The label of each code in the "state" column of the samples.

    Raises:
        InputError: If many episodes appear to be open, but the log does not determine which.
    """
    events = pl.concat([sample.events for sample in samples]).with_columns(
        age=context.end_timestamp - pl.col("time"), is_stop=pl.col("wait").is_null()
    )
    waits, stop_ages = events["wait"].drop_nulls().to_numpy(), events.filter("is_stop")["age"].to_numpy()
    start_times = events.filter("is_start")["time"].to_numpy()
    if (
        not (len(waits) and len(stop_ages) and len(start_times))
        or waits.min() < 0
        or events["age"].is_nan().any()
    ):
        return None
    is_periodic = are_waits_periodic(waits)
    is_panel = is_periodic or (stop_ages == 0).mean() >= NEARLY_ALL
    has_common_start = (start_times == start_times.min()).mean() >= NEARLY_ALL
    has_fixed_length = len({length for sample in samples for length in sample[1:]}) == 1
    # A time that starts at the same value in every episode is usually the episode's own clock.
    is_own_clock = has_common_start and (
        context.is_simulation or not (context.has_dates or (context.is_calendar and is_panel))
    )
    if is_own_clock or (has_fixed_length and not (has_common_start and is_panel)):
        return None

    events = _pool_rare_states(events)
    states = _summarize_states(events)
    excess = float(states["excess"].sum())
    z = max(_compute_z(states, "excess", "variance"), _compute_z(states, "rank_excess", "rank_variance"))
    if z <= MIN_Z:
        return None

    # In the last period of a panel, a state that has not occurred before is not evidently final.
    is_final = (pl.col("stop_rate") > 0.5) & ((pl.col("max_age") > 0) | (not is_panel))
    final, non_final = states.filter(is_final), states.filter(~is_final)
    is_significant = (final.height > 0 and not is_panel) or z > _STRONG_Z
    is_suspected = is_significant and excess >= max(
        _MIN_SUSPECTED_FRACTION * len(stop_ages), _MIN_SUSPECTED_COUNT
    )
    is_final_state = np.ones(state_labels.height, bool)
    is_final_state[events.filter(~pl.col("pool").is_in(final["pool"].implode()))["state"].to_numpy()] = False
    if is_panel and is_suspected and not has_fixed_length:
        # A stop is open if the next period would be after the end of the log.
        short_wait = np.quantile(waits, 1 - _LONG_WAIT_QUANTILE)
        max_age = short_wait * (1 - _RELATIVE_TOLERANCE) if is_periodic else 0
        return OpenEpisodeRule(is_final_state, context.end_timestamp - max_age, is_panel)

    open_count = float(non_final["stop_count"].sum())
    unexplained_count = open_count - float(non_final["excess"].sum()) + max(float(final["excess"].sum()), 0)
    if final.height and not has_fixed_length and unexplained_count < _MAX_UNEXPLAINED_FRACTION * open_count:
        min_timestamp = context.end_timestamp - _ABANDONED_WAIT_MULTIPLE * waits.max()
        return OpenEpisodeRule(is_final_state, min_timestamp, is_panel)
    if is_suspected and (final.height or context.is_calendar):
        final_codes = final.filter(pl.col("pool") >= 0, pl.col("stop_rate") > _MIN_SUGGESTED_STOP_RATE).sort(
            "stop_count", descending=True
        )["pool"]
        raise _make_unclear_error(excess / len(stop_ages), state_labels[final_codes.to_numpy()])
    return None


def _compute_z(states: pl.DataFrame, statistic: str, variance: str) -> float:
    return float(states[statistic].sum()) / np.sqrt(max(float(states[variance].sum()), np.finfo(float).eps))


def _pool_rare_states(events: pl.DataFrame) -> pl.DataFrame:
    """Add the column "pool": the state, or -1 for a rare state that has a next event."""
    is_rare = (pl.len() < _MIN_STATE_EVENT_COUNT) & ~pl.col("is_stop").all()
    return events.with_columns(pool=pl.when(is_rare.over("state")).then(-1).otherwise("state"))


def _summarize_states(events: pl.DataFrame) -> pl.DataFrame:
    """Return each pool's rate of settled stops, and two statistics of its stops with their null variances."""
    long_wait = pl.col("wait").quantile(_LONG_WAIT_QUANTILE, "higher").fill_null(0)
    settled_age = pl.min_horizontal(long_wait, pl.col("age").quantile(_MAX_RECENT_QUANTILE, "higher"))
    is_recent, is_stop = pl.col("is_recent"), pl.col("is_stop")
    recent_count, settled_count = is_recent.sum(), (~is_recent).sum()
    stop_rate = is_stop.filter(~is_recent).mean()
    stop_variance = is_stop.mean() * (1 - is_stop.mean())
    recency = 0.5 - (pl.col("age").rank() - 0.5) / pl.len()  # The centered rank, from -0.5 to 0.5.
    return (
        events.with_columns(is_recent=pl.col("age") < settled_age.over("pool"))
        .group_by("pool")
        .agg(
            stop_rate=stop_rate,
            stop_count=is_stop.sum(),
            max_age=pl.max("age"),
            excess=(is_stop & is_recent).sum() - stop_rate * recent_count,
            variance=stop_variance * recent_count * (1 + recent_count / settled_count),
            rank_excess=recency.filter(is_stop).sum(),
            rank_variance=stop_variance * (recency**2).sum(),
        )
    )


def _make_unclear_error(open_fraction: float, final_labels: pl.DataFrame) -> InputError:
    if final_labels.width == 1 and 0 < final_labels.height <= _MAX_LISTED_STATES:
        condition = format_label_condition(final_labels.columns[0], final_labels.to_series())
        example = (
            "If the states that usually end an episode are final, use "
            f"{format_argument('complete', condition)}."
        )
    else:
        example = "If no episode is finished, use `complete='false'`."
    return InputError(
        f"About {open_fraction:.0%} of the episodes stop near the end of the log in states that usually "
        "have a next event, so they may still be open. Specify with `complete` the condition on the last row "
        f"of a finished episode. {example} If all are finished, use `complete='true'`."
    )
