"""Units of time, and conversion of the time of each row to microseconds."""

from datetime import date

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.logs.sample import MIN_UNIX_SECONDS
from stateworth.messages import format_argument
from stateworth.tables.datetimes import is_ambiguous_clock_column, parse_digit_dates
from stateworth.tables.table import RowLocator, Table
from stateworth.validation import parse_choice

_SECONDS_PER_UNIT = {
    "nanoseconds": 1e-9,
    "microseconds": 1e-6,
    "milliseconds": 0.001,
    "seconds": 1,
    "minutes": 60,
    "hours": 3600,
    "days": 86400,
    "weeks": 604800,
    "months": 2_629_800,  # A twelfth of a year.
    "years": 31_557_600,  # 365.25 days.
}
_MICROSECONDS_PER_SECOND = 1e6

# Numbers in these ranges are probably dates in a unit of their own.
_MIN_SERIAL_DATE = 2e4  # The year 1954, as a spreadsheet's day number.
_MAX_SERIAL_DATE = 8e4  # The year 2119. As a duration, it is over two centuries.
_MAX_UNIX_SECONDS = 1e11  # A larger number is probably Unix time in a smaller unit.
_UNIX_TIME_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")


def get_microseconds_per_unit(unit: str) -> float:
    """Return the length of `unit`, such as "days", in microseconds."""
    return _MICROSECONDS_PER_SECOND * _SECONDS_PER_UNIT[unit]


def parse_elapsed_unit(elapsed: str) -> str:
    """Return the unit of time that the option `elapsed` names, in the plural and without its sign."""
    plural = elapsed.lower().lstrip("+-").removesuffix("s") + "s"
    return parse_choice("`elapsed` unit of time", plural, _SECONDS_PER_UNIT)


def compute_timestamps(
    table: Table, time_columns: dict[str, pl.Series], unit: str, date_format: str | None
) -> np.ndarray:
    """Return the time of each row of `table` in microseconds.

    Args:
        table: The source of the columns, which locates errors.
        time_columns: One column, or a date and a time of day, by name, from `Table.parse_sort_key`.
        unit: The unit of the elapsed time, which is also the default unit of numeric times. If it is empty,
            times are only compared, so a number with no unit is returned unchanged.
        date_format: The option of that name.

    Raises:
        InputError: If the unit of a time is ambiguous.
    """
    *date_names, time_name = time_columns
    time_column = time_columns[time_name]
    if time_column.dtype != pl.Duration:
        return _convert_numeric_times(table, time_name, time_column, unit, date_format)

    microseconds = time_column.to_physical().to_numpy()
    if not date_names:
        if unit and date_format is None and is_ambiguous_clock_column(table.get_raw_column(time_name)):
            # "05:30" is read as hours and minutes, unless it exceeds a day or the unit is a second or less.
            table.reject_cells(
                time_name,
                (microseconds > get_microseconds_per_unit("days")) | (_SECONDS_PER_UNIT[unit] <= 1),
                "Specify whether it starts with hours or minutes: `date_format='%H:%M'` or "
                "`date_format='%M:%S'`.",
            )
        return microseconds
    (date_name,) = date_names
    date_column = time_columns[date_name]
    if date_column.dtype == pl.Duration:
        return microseconds + date_column.to_physical().to_numpy()
    return microseconds + _convert_numeric_times(table, date_name, date_column, "days", date_format)


def parse_end_timestamp(
    as_of: str | float | date, latest_timestamp: float, unit: str, date_format: str | None
) -> float:
    """Return the option `as_of` in microseconds. It is parsed like a cell of the time column.

    Raises:
        InputError: If `as_of` is not a time, or is earlier than `latest_timestamp`.
    """
    argument = format_argument("as_of", str(as_of))
    table = Table(pl.DataFrame({"as_of": [as_of]}), RowLocator(argument, 1))
    try:
        time_columns = {"as_of": table.parse_sort_key("as_of", date_format)}
        end_timestamp = compute_timestamps(table, time_columns, unit, date_format).item()
    except InputError:
        raise InputError(
            f"{argument} is not an unambiguous time. Write a date as '2025-03-31' or '2025-03-31 18:00', or "
            "a number in the unit of the time column."
        ) from None
    if end_timestamp < latest_timestamp:
        gap = (latest_timestamp - end_timestamp) / get_microseconds_per_unit(unit or "days")
        amount = f"{gap:.4g} {unit} " if unit else ""
        raise InputError(
            f"{argument} is {amount}earlier than the log's latest event. Give the time at which the "
            "log was exported, or remove `as_of` to use the time of that event."
        )
    return float(end_timestamp)


def _convert_numeric_times(
    table: Table, name: str, column: pl.Series, unit: str, date_format: str | None
) -> np.ndarray:
    """Convert `column` to microseconds. It is in `unit`, unless `date_format` is a unit or it holds dates."""
    times = column.to_numpy()
    if date_format in _SECONDS_PER_UNIT:
        return times * get_microseconds_per_unit(date_format)
    allows_months = not unit or _SECONDS_PER_UNIT[unit] >= _SECONDS_PER_UNIT["days"]
    if (dates := parse_digit_dates(column, allow_months=allows_months)) is not None:
        return dates.to_physical().to_numpy()
    if not unit:
        return times

    if unit == "days":
        is_other_unit = times > _MAX_SERIAL_DATE
    else:
        is_serial_date = (times > _MIN_SERIAL_DATE) & (times < _MAX_SERIAL_DATE)
        is_other_unit = is_serial_date | ((times > MIN_UNIX_SECONDS) & ~_is_unix_time(times, unit))
    if is_other_unit.any():
        first_time = times[is_other_unit][:1]
        if unix_units := [other for other in _UNIX_TIME_UNITS if _is_unix_time(first_time, other).all()]:
            advice = f"If it is Unix time, use {format_argument('date_format', unix_units[0])}."
        else:
            advice = "If it is a spreadsheet's serial date, use `date_format='days'`."
        advice += f" If it is in {unit}, use {format_argument('date_format', unit)}."
        table.reject_cells(name, is_other_unit, f"Its unit is unclear. {advice}")
    return times * get_microseconds_per_unit(unit)


def _is_unix_time(times: np.ndarray, unit: str) -> np.ndarray:
    """Return whether each of `times` is a plausible Unix time in `unit`."""
    seconds = times * float(_SECONDS_PER_UNIT[unit])
    return (seconds > MIN_UNIX_SECONDS) & (seconds < _MAX_UNIX_SECONDS) & (unit in _UNIX_TIME_UNITS)
