"""Formatting of table cells. A number gets no more digits than its confidence interval supports."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from stateworth.messages import escape_control_characters
from stateworth.report.spec import IntervalColumns

NULL_TEXT = "-"
MAX_LABEL_LENGTH = 120
TABLE_SIGNIFICANT_DIGITS = 5
GRID_SIGNIFICANT_DIGITS = 3  # For a value that is written inside a cell of a grid or heat map.

# A row is rounded to the `decimals` for which 9 <= (high - low) * 10**decimals < 90.
_MIN_UNITS_PER_INTERVAL = 9
# For rounding, the width is raised to at least min(_MIN_RELATIVE_WIDTH * |high|, _MIN_ABSOLUTE_WIDTH). That
# limits a value to about seven significant digits, or to four decimals if those are more precise.
_MIN_RELATIVE_WIDTH = 1e-5
_MIN_ABSOLUTE_WIDTH = 1e-3
# A width below the sum of these tolerances is floating-point error, so the interval is ignored.
_NEGLIGIBLE_RELATIVE_WIDTH = 1e-12
_NEGLIGIBLE_ABSOLUTE_WIDTH = 1e-300

# Outside these limits, fixed-point notation has too many zeros to read.
_MAX_FIXED_POINT_VALUE = 1e15
_MIN_FIXED_POINT_DECIMALS = -5
_MAX_FIXED_POINT_DECIMALS = 15
_SMALL_VALUE_THRESHOLD = 1e-6
_MAX_SMALL_VALUE_DECIMALS = 12  # For a magnitude below `_SMALL_VALUE_THRESHOLD`.

_MAX_ROUNDABLE_VALUE = 1e300  # Rounding a larger float to a power of ten can overflow.
_MAX_RELATIVE_ROUNDING_ERROR = 0.05
_NEGLIGIBLE_ERROR_EXTRA_DECIMALS = 8  # A rounding error below 10**-(decimals + 8) is ignored.


def format_label(value: object, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `value` as one line of at most `max_length` characters.

    A longer label is truncated in the middle, because labels usually differ at the start or the end.
    """
    if value is None:
        text = NULL_TEXT
    elif isinstance(value, bool):
        text = str(value).lower()
    else:
        text = escape_control_characters(str(value))
    if len(text) <= max_length:
        return text
    head_length = max_length // 2
    tail_length = (max_length - 1) // 2
    return f"{text[:head_length]}…{text[-tail_length:]}"


def format_distinct_labels(values: Sequence[object], max_length: int = MAX_LABEL_LENGTH) -> list[str]:
    """Return a label for each of `values`, of at most `max_length` characters.

    If truncation makes different values identical, their labels show the part where they first differ.
    """
    labels = [format_label(value, max_length) for value in values]
    indices_by_truncated_label = defaultdict(list)
    for index, label in enumerate(labels):
        if len(label) == max_length:
            indices_by_truncated_label[label].append(index)
    context_length = max_length // 6  # Characters to show before the first difference.
    excerpt_length = max_length - len("……")
    for indices in indices_by_truncated_label.values():
        full_labels = [format_label(values[index], sys.maxsize) for index in indices]
        if len(set(full_labels)) > 1:
            start = max(_get_common_prefix_length(full_labels) - context_length, 0)
            for index, full_label in zip(indices, full_labels, strict=True):
                labels[index] = f"…{full_label[start : start + excerpt_length]}…"
    return labels


def format_columns(
    table: pl.DataFrame, label_columns: Sequence[str] = (), interval_columns: IntervalColumns | None = None
) -> dict[str, list[str]]:
    """Return the text of the cells of `table`, by column name.

    Args:
        table: The rows to format.
        label_columns: Columns that are never rounded.
        interval_columns: Columns that are rounded row by row, according to the width of the interval. Any
            other float column has the same number of decimals in all its rows.
    """
    decimals_by_row = _compute_interval_decimals(table, interval_columns)
    texts_by_column = {}
    for column in table:
        values = column.to_list()
        if column.name in label_columns or not column.dtype.is_float():
            texts_by_column[column.name] = format_distinct_labels(values)
            continue
        column_decimals = choose_decimals(values)
        uses_row_decimals = interval_columns is not None and column.name in (
            interval_columns.low,
            interval_columns.high,
            *interval_columns.estimates,
        )
        texts_by_column[column.name] = [
            format_number(value, row_decimals)
            if uses_row_decimals and row_decimals is not None
            else _format_preserving_small_value(value, column_decimals)
            for value, row_decimals in zip(values, decimals_by_row, strict=True)
        ]
    return texts_by_column


def choose_decimals(
    values: Sequence[float | None], significant_digits: int = TABLE_SIGNIFICANT_DIGITS
) -> int:
    """Return the number of decimals at which the largest magnitude in `values` has `significant_digits`.

    A zero before the decimal point counts as a digit. Trailing zeros that all values share are dropped.
    """
    finite_values = [value for value in values if value is not None and math.isfinite(value)]
    largest = max(map(abs, finite_values), default=0.0) or 1.0
    integer_digit_count = math.floor(math.log10(largest)) + 1  # 2 for 12.3, 0 for 0.5, -2 for 0.005.
    if integer_digit_count <= 0:
        integer_digit_count += 1
    max_decimals = max(0, significant_digits - integer_digit_count)
    for decimals in range(max_decimals):
        if all(round(value, decimals) == round(value, max_decimals) for value in finite_values):
            return decimals
    return max_decimals


def format_number(value: float | None, decimals: int) -> str:
    """Return `value` rounded to `decimals`, in scientific notation if fixed-point would be too long.

    A negative `decimals` rounds to tens, hundreds and so on.
    """
    if value is None or math.isnan(value):
        return NULL_TEXT
    if decimals < 0 and abs(value) < _MAX_ROUNDABLE_VALUE:
        value = round(value, decimals)
    is_too_large = decimals < _MIN_FIXED_POINT_DECIMALS or abs(value) >= _MAX_FIXED_POINT_VALUE
    is_too_small = decimals > _MAX_SMALL_VALUE_DECIMALS and abs(value) < _SMALL_VALUE_THRESHOLD
    if is_too_large or is_too_small:
        return f"{value:z.6g}"
    return f"{value:z.{min(max(decimals, 0), _MAX_FIXED_POINT_DECIMALS)}f}"


def compute_decimal_padding(number_texts: Sequence[str]) -> list[int]:
    """Return the number of spaces to append to each of `number_texts` to align the decimal points."""
    fraction_lengths = [len(text) - text.index(".") if "." in text else 0 for text in number_texts]
    max_length = max(fraction_lengths, default=0)
    return [max_length - length for length in fraction_lengths]


def _get_common_prefix_length(texts: Sequence[str]) -> int:
    # The first and last strings in sorted order have the shortest common prefix of any pair.
    first, last = min(texts), max(texts)
    return next((index for index, character in enumerate(first) if character != last[index]), len(first))


def _format_preserving_small_value(value: float | None, decimals: int) -> str:
    """Return `value` rounded to `decimals`, or to two significant digits if the error would exceed 5%."""
    if value is None:
        return NULL_TEXT
    negligible_error = 10.0 ** (-decimals - _NEGLIGIBLE_ERROR_EXTRA_DECIMALS)
    if abs(round(value, decimals) - value) > _MAX_RELATIVE_ROUNDING_ERROR * abs(value) + negligible_error:
        return f"{value:.2g}"
    return format_number(value, decimals)


def _compute_interval_decimals(table: pl.DataFrame, columns: IntervalColumns | None) -> list[int | None]:
    """Return the number of decimals that each row's interval supports, or None if it has no usable width."""
    if columns is None or any(table.schema.get(name) != pl.Float64 for name in (columns.low, columns.high)):
        return [None] * table.height
    estimates = table.get_column(columns.estimates[0], default=pl.repeat(None, table.height, eager=True))
    rows = zip(estimates, table[columns.low], table[columns.high], strict=True)
    return [_choose_decimals_for_interval(estimate, low, high) for estimate, low, high in rows]


def _choose_decimals_for_interval(
    estimate: float | None, low: float | None, high: float | None
) -> int | None:
    if low is None or high is None:
        return None
    # An infinite limit is replaced with the reflection of the other limit about `estimate`.
    if estimate is not None and high == math.inf:
        high = 2 * estimate - low
    elif estimate is not None and low == -math.inf:
        low = 2 * estimate - high
    width = high - low
    if not _NEGLIGIBLE_RELATIVE_WIDTH * abs(high) + _NEGLIGIBLE_ABSOLUTE_WIDTH < width < math.inf:
        return None
    min_width = min(_MIN_RELATIVE_WIDTH * abs(high), _MIN_ABSOLUTE_WIDTH)
    return -math.floor(math.log10(max(width, min_width) / _MIN_UNITS_PER_INTERVAL))
