"""Inference of the columns that order the rows of an episode, and of those that give their times."""

import re

import polars as pl

from stateworth.errors import InputError
from stateworth.logs.columns import ColumnResolver
from stateworth.messages import format_argument

type Columns = tuple[str, ...]

_END_WORDS = ("end", "complete", "finish", "stop", "ended", "completed", "finished")
_MAX_DECREASING_FRACTION = 1 / 3  # In chronological order, a quarter or a month decreases once a year.


def infer_order(resolver: ColumnResolver, episode: Columns) -> Columns:
    """Return the columns that order the rows of an episode: a number or a time, after its date or period."""
    column = resolver.find_usual_column("order", episode)
    if column in ("", *episode):
        return _infer_panel_order(resolver, episode)
    if column in resolver.list_usual_columns("time"):
        order = _prepend_date(resolver, episode, column)
        if len(order) > 1 or resolver.sample.classify_time(column) == "date":
            return order
        # A time with no date may count down or restart, and a play number does neither.
        play_number = resolver.find_usual_column("play_number")
        if play_number and resolver.sample.classify_time(play_number) == "number":
            column = play_number
    return _prepend_period(resolver, episode, column)


def _infer_panel_order(resolver: ColumnResolver, episode: Columns) -> Columns:
    """Return a calendar period, such as the month, that is a date and differs in all rows of an episode.

    Raises:
        InputError: If such a period is a number, which may restart each year, and the rows are out of order.
    """
    sample = resolver.sample
    for period in resolver.list_usual_columns("panel_period"):
        rows = pl.DataFrame({"episode": sample.read_ids(episode), "label": sample.read_labels(period)})
        if rows.drop_nulls().is_duplicated().any() or not sample.measure_variation(period, episode):
            continue
        if sample.classify_time(period) == "date":
            return (period,)
        changes = rows.with_columns(number=sample.read_numbers(period)).select(
            pl.col("number").diff().over("episode").drop_nulls()
        )["number"]
        if (changes < 0).sum() > _MAX_DECREASING_FRACTION * len(changes):
            raise InputError(
                f"The rows of an episode in {resolver.source_name} are not in ascending order of {period!r}. "
                f"To sort them, use {format_argument('order', period)}, preceded by the year column if "
                f"{period!r} restarts each year. To keep the file's order, use `order=''`."
            )
    return ()


def _prepend_date(resolver: ColumnResolver, episode: Columns, time_column: str) -> Columns:
    """Return `time_column`, preceded by the date column of the same name if it holds a time with no date."""
    date_columns = [name for name in resolver.columns if _is_date_name(name)]
    if not date_columns or time_column in date_columns:
        return (time_column,)
    kind = resolver.sample.classify_time(time_column)
    if kind == "date" or (kind != "clock" and "stamp" in time_column.lower()):
        return (time_column,)
    matching_date = resolver.find_column(re.sub("(?i)time(stamp)?", "date", time_column), "date")
    if matching_date in date_columns:
        return matching_date, time_column
    for date_column in date_columns:
        if kind == "clock" and resolver.sample.measure_variation(date_column, episode):
            raise InputError(
                f"{time_column!r} in {resolver.source_name} holds only the time of day. If {date_column!r} "
                f"is its date, use {format_argument('order', f'{date_column},{time_column}')}. "
                f"If it has no date, use {format_argument('order', time_column)}."
            )
    return (time_column,)


def _prepend_period(resolver: ColumnResolver, episode: Columns, column: str) -> Columns:
    """Return `column`, preceded by the period of a game if `column` restarts in each period."""
    sample = resolver.sample
    period = resolver.find_usual_column("game_period")
    if period in ("", *episode):
        return (column,)
    is_numbered = sample.classify_time(period) == "number" and sample.read_numbers(period).count() > 0
    periods = sample.read_numbers(period) if is_numbered else sample.read_labels(period)
    rows = pl.DataFrame(
        {"episode": sample.read_ids(episode), "key": sample.read_numbers(column), "period": periods}
    )
    rows = rows.drop_nulls()
    if not is_numbered:  # Labels such as "1H" are ranked by their first rows.
        rows = rows.with_row_index().with_columns(
            period=pl.min("index").over("episode", "period").cast(pl.Int64)
        )

    def has_decreasing_period(frame: pl.DataFrame) -> bool:
        return bool(frame.select((pl.col("period").diff().over("episode") < 0).any()).item())

    is_clock = column in resolver.list_usual_columns("time")
    has_ties = rows.select("episode", "key").is_duplicated().any()
    if not (is_clock or has_ties) or not has_decreasing_period(rows.sort("key", "period")):
        return (column,)
    is_in_file_order = not (has_decreasing_period(rows) and has_decreasing_period(rows.reverse()))
    if is_numbered and (is_in_file_order or not is_clock):
        return period, column
    raise InputError(
        f"{column!r} in {resolver.source_name} appears to restart in each {period!r}. If so, use "
        + (
            format_argument("order", f"{period},{column}")
            if is_numbered
            else "`order=''` to keep the file's order"
        )
        + f". If not, use {format_argument('order', column)}."
    )


def find_timestamp_columns(resolver: ColumnResolver, episode: Columns, order: Columns) -> Columns:
    """Return the columns that give the time of each row: one column, or a date and a time of day.

    Raises:
        InputError: If there is no time column, or a numeric time cannot be combined with its date.
    """
    sample = resolver.sample
    *dates, time_column = columns = _select_time_columns(resolver, episode, order)
    kind = sample.classify_time(time_column)
    if not dates or kind == "clock":
        return columns
    # Only a time of day can be added to a date. Any other time must be sufficient without the date.
    if kind != "date" and sample.measure_variation(dates[0], episode):
        raise InputError(
            f"{time_column!r} in {resolver.source_name} is a number, and the date {dates[0]!r} changes "
            "within episodes. Write it as 09:30 if it is a time of day. If it keeps increasing from day to "
            f"day, use {format_argument('order', time_column)}."
        )
    return (time_column,)


def _select_time_columns(resolver: ColumnResolver, episode: Columns, order: Columns) -> Columns:
    """Return the leading `order` columns if they hold the time, and otherwise the usual time column."""
    usual_time = resolver.find_usual_column("time", episode)
    if not (order or usual_time):
        raise resolver.make_missing_column_error(
            "order", "`elapsed` and `as_of` require the time of each row."
        )
    if not order:
        return _prepend_date(resolver, episode, usual_time)

    starts_with_date = _is_date_name(order[0]) or resolver.sample.classify_time(order[0]) in ("date", "clock")
    if len(order) > 1 and (order[1] == usual_time or resolver.sample.classify_time(order[1]) == "clock"):
        # A first column that is not a date may be, for example, the period of a game.
        return order[:2] if starts_with_date else (order[1],)
    is_counter = re.search(r"(?i)step|seq|order", order[0]) or order[0] in resolver.list_usual_columns(
        "play_number"
    )
    if usual_time and is_counter and not starts_with_date:
        return _prepend_date(resolver, episode, usual_time)
    return (order[0],)


def find_calendar_columns(resolver: ColumnResolver, episode: Columns, order: Columns) -> Columns:
    """Return the columns, if any, of a time that all episodes may share, such as a date or a month."""
    sample = resolver.sample
    times, periods = resolver.list_usual_columns("time"), resolver.list_usual_columns("calendar_period")
    if order and order[0] not in resolver.list_usual_columns("step"):
        if sample.classify_time(order[0]) == "date":
            return order[:2] if len(order) > 1 and sample.classify_time(order[1]) == "clock" else order[:1]
        if len(order) == 1 and order[0] in times + periods and sample.classify_time(order[0]) == "number":
            return order
    dates = [name for name in times if sample.classify_time(name) == "date"]
    candidates = dates + ([] if order else periods)
    return next(((name,) for name in candidates if sample.measure_variation(name, episode)), ())


def find_end_columns(resolver: ColumnResolver, timestamp: Columns) -> Columns:
    """Return the columns of an event's end time, which are named as those of its start time `timestamp`."""

    def find_end_column(name: str) -> str:
        names = [re.sub("(?i)start(ed)?", word, name) for word in _END_WORDS]
        is_start = name != names[0]
        return resolver.find_column(*names, "time:timestamp") if is_start else ""

    *dates, end_time = map(find_end_column, timestamp)
    return (
        (*(end or start for end, start in zip(dates, timestamp, strict=False)), end_time) if end_time else ()
    )


def _is_date_name(name: str) -> bool:
    """Return whether `name` contains the word "date" or "day", as in "due_date" but not "candidate"."""
    return bool(re.search(r"(?<![a-zA-Z])(?i:date|day)(?![a-z])|[a-z]Date", name))
