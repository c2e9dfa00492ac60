"""Parsing of dates and times in common formats. An ambiguous order of day and month is an error."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.tables.coercion import CellParseError, reject_invalid_cells
from stateworth.tables.labels import to_label_text

# Values of `date_format` that specify only the order of day and month.
DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"

_TIME_FORMATS = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p", "%I:%M:%S%.f%p", "%I:%M%p"]
_TIME_ZONE_FORMATS = ["", "%#z", " %#z", " UTC", " GMT"]
_DATE_TIME_SEPARATORS = [" ", "T", ", "]

# In a date format, {} is a placeholder for a year of two or four digits.
_YEAR_FIRST_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"]
_MONTH_NAME_FORMATS = ["%d %B {}", "%d-%B-{}", "%B %d, {}", "%B %d {}", "%a, %d %B {}", "%A, %B %d, {}"]
_DAY_FIRST_FORMATS = ["%d/%m/{}", "%d-%m-{}"]
_MONTH_FIRST_FORMATS = ["%m/%d/{}", "%m-%d-{}"]
_UNAMBIGUOUS_FORMATS = [*_YEAR_FIRST_FORMATS, "%d.%m.{}", *_MONTH_NAME_FORMATS, "%Y-%m"]

_MAX_FORMATS_PER_COLUMN = 12  # Each format costs one pass over the column.
_MIN_YEAR = 1000  # %Y also matches two digits, and would parse 01/02/24 as a date in the year 1.
_MICROSECONDS_PER_SECOND = 1e6
_NANOSECONDS_PER_MICROSECOND = 1000
# A sort key counts nanoseconds up to this many microseconds from 1970 (the years 1688 to 2251), and
# microseconds beyond that. With this limit, the key of the year 9999 fits in 64 bits.
_NANOSECOND_RANGE = 8_900_000_000_000_000

# Directives that Polars lacks or interprets differently from Python, and an hour without minutes.
_PYTHON_ONLY_FORMAT = re.compile(r"(?<!\.)%f|%[cxXUW]|^(?!.*%M).*%[HI]")

_DOTTED_DATE = r"\d{1,2}\.\d{1,2}\.\d{2}(\d{2})?|\d{4}\.\d{1,2}\.\d{1,2}"
_FORMATTED_NUMBER = r"[+-]?[\d.,' ]+([eE][+-]?\d+)?"
_DAY_OR_MONTH_FIRST_DATE = r"\d{1,2}[/-]\d{1,2}[/-]\d"
_DAY_ABOVE_12 = r"(1[3-9]|2\d|3[01])"
_DATE_ORDER_PATTERNS = {
    DAY_FIRST: rf"^\s*{_DAY_ABOVE_12}[/-]\d\d?[/-]\d",
    MONTH_FIRST: rf"^\s*\d\d?[/-]{_DAY_ABOVE_12}[/-]\d",
}
_CLOCK_DURATION = r"^(\d{1,3}):([0-5]\d(?:\.\d+)?)(?::([0-5]\d(?:\.\d+)?))?$"

_UNKNOWN_FORMAT = (
    "Expected a number, date or time in the same format as the rest of the column. "
    "For an uncommon format, set `date_format`."
)
_UNKNOWN_TIME_ZONE = (
    "Expected the format in `date_format`, where %Z matches only UTC and GMT, because other names are "
    "ambiguous. If all cells have one time zone, write its abbreviation in `date_format` in place of %Z."
)
_AMBIGUOUS_DATE = (
    "The order of day and month is ambiguous. Set `date_format='%d/%m/%Y'` or `date_format='%m/%d/%Y'`."
)


class _DigitFormat(NamedTuple):
    """A date written as an integer from `minimum` to `maximum`. Appending `day_suffix` gives YYYYMMDD."""

    minimum: int
    maximum: int
    day_suffix: str


_YYYYMMDD = _DigitFormat(1900_01_01, 2100_12_31, day_suffix="")
_YYYYMM = _DigitFormat(1900_01, 2100_12, day_suffix="01")


def is_temporal_column(series: pl.Series, date_format: str | None) -> bool:
    """Return whether `series` holds dates or times rather than numbers, by its dtype or its first cell."""
    if series.dtype != pl.String or series.is_empty():
        return series.dtype.is_temporal()
    if is_time_of_day_column(series):
        return True
    if date_format and not _parse_with_user_format(series.head(1), date_format).has_nulls():
        return True
    first_cell = series[0].strip()
    return bool(re.fullmatch(_DOTTED_DATE, first_cell)) or not re.fullmatch(_FORMATTED_NUMBER, first_cell)


def is_time_of_day_column(series: pl.Series) -> bool:
    """Return whether `series` holds times without dates, by its dtype or its first cell."""
    return series.dtype in (pl.Time, pl.Duration) or _matches_first_cell(series, r"\d{1,3}:")


def is_ambiguous_clock_column(series: pl.Series) -> bool:
    """Return whether `series` starts with a cell such as 05:30, which may be HH:MM or MM:SS."""
    return _matches_first_cell(series, r"\d{1,3}:\d\d\s*$")


def starts_with_day_or_month(series: pl.Series) -> bool:
    """Return whether the first cell of `series` is a date such as 01/02/2024, whose order is ambiguous."""
    return _matches_first_cell(series, _DAY_OR_MONTH_FIRST_DATE)


def find_date_order(series: pl.Series) -> str | None:
    """Return `DAY_FIRST` or `MONTH_FIRST`, according to the first date in `series` with a day above 12."""
    if series.dtype != pl.String:
        return None
    cell = series.filter(series.str.contains("|".join(_DATE_ORDER_PATTERNS.values()))).head(1)
    return next(
        (order for order, pattern in _DATE_ORDER_PATTERNS.items() if cell.str.contains(pattern).any()), None
    )


def _matches_first_cell(series: pl.Series, prefix_pattern: str) -> bool:
    return series.dtype == pl.String and bool(series.head(1).str.contains(r"^\s*" + prefix_pattern).any())


def parse_digit_dates(numbers: pl.Series, *, allow_months: bool) -> pl.Series | None:
    """Return `numbers` as durations since 1970 if all are dates such as 20240131, and otherwise None.

    If `allow_months` is true, a column of months such as 202401 is also accepted.
    """
    first_number = numbers.head(1).cast(pl.Float64)
    for digit_format in [_YYYYMMDD, _YYYYMM] if allow_months else [_YYYYMMDD]:
        if first_number.is_between(digit_format.minimum, digit_format.maximum).any():
            dates = _parse_with_format(to_label_text(numbers) + digit_format.day_suffix, "%Y%m%d")
            return None if dates.has_nulls() else to_epoch_durations(dates, None)
    return None


def to_epoch_durations(series: pl.Series, date_format: str | None) -> pl.Series:
    """Return `series` as microsecond durations: since 1970 for dates, and since midnight for times of day.

    Args:
        series: A temporal or text column without nulls.
        date_format: The `strptime` format of text, `DAY_FIRST` or `MONTH_FIRST`. None infers it.

    Raises:
        CellParseError: A cell matches no format, or the order of day and month is ambiguous.
    """
    if series.dtype == pl.String:
        series = _parse_temporal_text(series.str.strip_chars(), date_format)
    if series.dtype in (pl.Date, pl.Datetime):
        series = series.dt.epoch("us")
    return series.cast(pl.Duration("us"))


def compute_nanosecond_keys(series: pl.Series, durations: pl.Series) -> IntArray:
    """Return integers that sort as the times in `series` do, including their nanoseconds.

    Args:
        series: A temporal or text column without nulls.
        durations: The result of `to_epoch_durations` for `series`, which is truncated to microseconds.
    """
    if series.dtype == pl.Time or getattr(series.dtype, "time_unit", None) == "ns":
        return series.to_physical().to_numpy()
    microseconds = durations.to_physical().to_numpy()
    keys = np.clip(microseconds, -_NANOSECOND_RANGE, _NANOSECOND_RANGE)
    keys *= _NANOSECONDS_PER_MICROSECOND - 1
    keys += microseconds
    if series.dtype == pl.String and series.str.contains(r"\.[0-9]{7}").any():
        digits = series.str.extract(r"\.[0-9]{6}([0-9]{1,3})").str.pad_end(3, "0")
        keys += digits.cast(pl.Int64).fill_null(0).to_numpy()
    return keys


def _parse_temporal_text(text: pl.Series, date_format: str | None) -> pl.Series:
    """Return `text` as datetimes or, if every cell is a clock duration, as a number of microseconds."""
    is_time_of_day = is_time_of_day_column(text)
    if is_time_of_day and not (microseconds := _parse_clock_durations(text, date_format)).has_nulls():
        return microseconds

    formats_by_order = {DAY_FIRST: _DAY_FIRST_FORMATS, MONTH_FIRST: _MONTH_FIRST_FORMATS}
    if date_format in formats_by_order:
        format_lists = [_expand_date_formats(formats_by_order[date_format] + _UNAMBIGUOUS_FORMATS)]
    elif date_format and (not is_time_of_day or re.search("%[HI]", date_format)):
        datetimes = _parse_with_user_format(text, date_format, allow_variants=True)
        reject_invalid_cells(
            datetimes.is_null(), _UNKNOWN_TIME_ZONE if "%Z" in date_format else _UNKNOWN_FORMAT
        )
        return datetimes
    elif starts_with_day_or_month(text):
        format_lists = [
            _expand_date_formats(formats + _YEAR_FIRST_FORMATS) for formats in formats_by_order.values()
        ]
    elif is_time_of_day:
        text = "1970-01-01 " + text
        format_lists = [_expand_date_formats(_YEAR_FIRST_FORMATS)]
    else:
        format_lists = [_expand_date_formats(_UNAMBIGUOUS_FORMATS)]

    candidates = [_parse_with_formats(text, formats) for formats in format_lists]
    complete_candidates = [datetimes for datetimes in candidates if not datetimes.has_nulls()]
    if not complete_candidates:
        first_failure_indices = [datetimes.is_null().arg_true()[0] for datetimes in candidates]
        raise CellParseError(max(first_failure_indices), _UNKNOWN_FORMAT)
    reject_invalid_cells(complete_candidates[0] != complete_candidates[-1], _AMBIGUOUS_DATE)
    return complete_candidates[0]


def _parse_with_user_format(text: pl.Series, date_format: str, *, allow_variants: bool = False) -> pl.Series:
    """Parse `text` as `datetime.strptime` does, with null for each cell that does not match `date_format`.

    If `allow_variants` is true, a cell may also be an ISO date, or have a time after `date_format`.
    """
    formats = list(dict.fromkeys(date_format.replace("%Z", zone_name) for zone_name in ("UTC", "GMT")))
    if _PYTHON_ONLY_FORMAT.search(date_format):
        datetimes = {cell: _parse_with_strptime(cell, formats) for cell in text.unique()}
        return pl.Series([datetimes[cell] for cell in text], dtype=pl.Datetime("us"))
    formats = [python_format.replace(".%f", "%.f").replace("%z", "%#z") for python_format in formats]
    if allow_variants:
        formats += _expand_date_formats(formats + _YEAR_FIRST_FORMATS)
    return _parse_with_formats(text, formats)


def _parse_with_strptime(cell: str, formats: list[str]) -> datetime | None:
    for datetime_format in formats:
        with suppress(ValueError, OverflowError, re.PatternError):
            parsed = datetime.strptime(cell, datetime_format)
            return parsed.astimezone(UTC).replace(tzinfo=None) if parsed.tzinfo else parsed
    return None


def _parse_clock_durations(text: pl.Series, date_format: str | None) -> pl.Series:
    """Return the microseconds in each cell of the form HH:MM[:SS] or MM:SS, and null for other cells.

    The first field may exceed 24 or 60. Two fields are MM:SS if `date_format` starts with %M, or if the
    second field has a fractional part in any cell.
    """
    fields = text.str.extract_groups(_CLOCK_DURATION).struct.unnest()
    first_field, second_field, third_field = (field.cast(pl.Float64) for field in fields)
    seconds = (first_field * 60 + second_field) * 60 + third_field.fill_null(0)
    if (date_format or "").startswith("%M") or text.str.contains(r"^\d+:\d\d\.").any():
        seconds = seconds.zip_with(third_field.is_not_null(), first_field * 60 + second_field)
    return (seconds * _MICROSECONDS_PER_SECOND).round().cast(pl.Int64)


def _expand_date_formats(date_formats: list[str]) -> list[str]:
    """Return each of `date_formats` with each year width, alone and followed by each time format."""
    time_suffixes = [
        separator + time_format + zone_format
        for zone_format in _TIME_ZONE_FORMATS
        for separator in _DATE_TIME_SEPARATORS
        for time_format in _TIME_FORMATS
    ]
    distinct_formats = dict.fromkeys(
        date_format.replace("{}", year_format) for date_format in date_formats for year_format in ("%y", "%Y")
    )
    return [date_format + suffix for suffix in ["", *time_suffixes] for date_format in distinct_formats]


def _parse_with_formats(text: pl.Series, formats: list[str]) -> pl.Series:
    """Return `text` as datetimes, where cells may have different `formats`.

    Each pass applies the first format that matches the first unparsed cell. If none matches, the remaining
    cells are null.
    """
    datetimes = pl.Series([None], dtype=pl.Datetime("us")).new_from_index(0, len(text))
    for _ in range(_MAX_FORMATS_PER_COLUMN):
        unparsed_cell = text.filter(datetimes.is_null()).head(1)
        if unparsed_cell.is_empty():
            break
        matching_formats = (candidate for candidate in formats if _matches_format(unparsed_cell, candidate))
        if (datetime_format := next(matching_formats, None)) is None:
            break
        datetimes = datetimes.zip_with(datetimes.is_not_null(), _parse_with_format(text, datetime_format))
    return datetimes


def _matches_format(cell: pl.Series, datetime_format: str) -> bool:
    return _parse_with_format(cell, datetime_format)[0] is not None


def _parse_with_format(text: pl.Series, datetime_format: str) -> pl.Series:
    """Return `text` as naive datetimes, with null for each cell that does not match `datetime_format`."""
    try:
        datetimes = text.str.to_datetime(datetime_format, time_unit="us", strict=False)
        datetimes = datetimes.dt.replace_time_zone(None)
    except pl.exceptions.PolarsError, UnicodeError:  # The user's format string is invalid.
        datetimes = pl.Series([None] * len(text), dtype=pl.Datetime("us"))
    return datetimes.set((datetimes.dt.year() < _MIN_YEAR).fill_null(False), None)
