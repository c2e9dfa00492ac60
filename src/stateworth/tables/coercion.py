"""Conversion of a column to labels, booleans or numbers."""

import polars as pl

from stateworth.tables.labels import normalize_labels, to_label_text

_TRUE_SPELLINGS = ["true", "t", "yes", "y", "1", "1,0", "on", "x"]
_FALSE_SPELLINGS = ["false", "f", "no", "n", "0", "0,0", "off", ""]
_BOOLEAN_WORDS = ["true", "false", "yes", "no", "y", "n"]  # Accepted as 1 and 0 in a numeric column.
_UUID_BYTES = 16
_SAMPLE_CELL_COUNT = 100  # A failed cast costs as much as a successful one, so a sample is tested first.

_EXPECTED_NUMBER = "Expected a number in the same format as the rest of the column."
_AMBIGUOUS_SEPARATOR = (
    "Its separator could be a decimal mark or a thousands separator. Set `decimal='.'` or `decimal=','`."
)


class CellParseError(Exception):
    """An invalid cell. `Table` converts this to an `InputError` with the source, row, column and value.

    Attributes:
        row_index: The index of the cell in its column.
        advice: One or more sentences that say how to correct the cell.
    """

    def __init__(self, row_index: int, advice: str) -> None:
        self.row_index = row_index
        self.advice = advice


def reject_invalid_cells(is_invalid: pl.Series, advice: str) -> None:
    """Raise `CellParseError` with `advice` for the first cell where `is_invalid` is true, if any."""
    if is_invalid.any():
        raise CellParseError(is_invalid.arg_true()[0], advice)


def require_non_null(series: pl.Series) -> pl.Series:
    """Return `series`, or raise `CellParseError` for its first null."""
    if series.has_nulls():
        reject_invalid_cells(series.is_null(), "Enter a value, or remove the row.")
    return series


def require_finite(series: pl.Series) -> pl.Series:
    """Return the numeric `series`, or raise `CellParseError` if it has a null, a NaN or an infinity."""
    if series.has_nulls():
        reject_invalid_cells(series.is_null(), "Expected a number. Write zero as 0, not as an empty cell.")
    if series.dtype.is_float():
        reject_invalid_cells(~series.is_finite(), "Expected a finite number.")
    return series


def to_labels(series: pl.Series) -> pl.Series:
    """Return `series` with null in place of NaN and empty strings.

    Categoricals and UUIDs become strings, arrays of one element become that element, and other scalar dtypes
    are kept. Any other nested, object or binary value raises `CellParseError`.
    """
    if isinstance(series.dtype, pl.BaseExtension):
        series = series.ext.storage()
    if series.dtype == pl.Array:
        series = series.arr.to_list()
    if series.dtype == pl.List and (series.list.len() == 1).all():
        return to_labels(series.list.first())
    if series.dtype == pl.Binary and (series.bin.size() == _UUID_BYTES).all():
        series = series.bin.encode("hex")
    if series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary):
        advice = "Expected text or a number. Put each component in a separate column."
        reject_invalid_cells(series.is_not_null(), advice)
        return pl.Series(series.name, [None] * len(series), pl.String)
    if series.dtype.is_float():
        return series.fill_nan(None)
    if series.dtype in (pl.Categorical, pl.Enum, pl.Null):
        series = series.cast(pl.String)
    if series.dtype == pl.String and (is_empty := series == "").any():
        return series.set(is_empty.fill_null(False), None)
    return series


def to_booleans(series: pl.Series) -> pl.Series:
    """Return `series` as booleans. An empty cell is false, and an unknown value raises `CellParseError`."""
    if series.dtype == pl.Boolean:
        return series.fill_null(False)
    labels = to_labels(series)
    distinct_labels = labels.unique().drop_nulls()
    spellings = normalize_labels(to_label_text(distinct_labels).str.strip_chars().str.to_lowercase())
    invalid_labels = distinct_labels.filter(~spellings.is_in(_TRUE_SPELLINGS + _FALSE_SPELLINGS))
    if not invalid_labels.is_empty():
        advice = "Expected true or false, yes or no, or 1 or 0."
        reject_invalid_cells(labels.is_in(invalid_labels.implode()), advice)
    true_labels = distinct_labels.filter(spellings.is_in(_TRUE_SPELLINGS))
    return labels.is_in(true_labels.implode()).fill_null(False)


def to_numbers(series: pl.Series, decimal: str | None, is_semicolon_delimited: bool) -> pl.Series:
    """Return `series` as integers if possible and otherwise as floats, with null for an empty cell.

    Args:
        series: Numbers, booleans or text. A column of words such as yes and no becomes 1 and 0.
        decimal: The decimal mark, "." or ",". None infers it.
        is_semicolon_delimited: Whether the source is delimited by semicolons, which suggests decimal commas.

    Raises:
        CellParseError: A cell is not a number, or the decimal mark is ambiguous.
    """
    if series.dtype.is_integer() or series.dtype.is_float():
        return series
    if series.dtype in (pl.Boolean, pl.Decimal):
        return series.cast(pl.Float64)

    text = to_label_text(to_labels(series))
    sample = text.head(_SAMPLE_CELL_COUNT)
    castable_text = text
    if decimal == "," or (is_semicolon_delimited and not decimal):
        # A period may be a thousands separator here. Replacing it with "?" makes the casts below fail.
        castable_text = text.str.replace_many([",", "."], [".", "?"])
    for dtype in (pl.Int64, pl.Float64):
        sample_numbers = castable_text.head(_SAMPLE_CELL_COUNT).cast(dtype, strict=False)
        if _is_fully_parsed(sample_numbers, sample):
            numbers = castable_text.cast(dtype, strict=False)
            if _is_fully_parsed(numbers, text):
                return numbers

    if sample.count() and sample.str.to_lowercase().is_in(_BOOLEAN_WORDS).all():
        return to_booleans(text).cast(pl.Int64).set(text.is_null(), None)
    reject_invalid_cells(~sample.str.contains(r"\d"), _EXPECTED_NUMBER)
    return _parse_formatted_numbers(text, decimal, is_semicolon_delimited)


def _is_fully_parsed(numbers: pl.Series, text: pl.Series) -> bool:
    return numbers.null_count() == text.null_count()


def _parse_formatted_numbers(text: pl.Series, decimal: str | None, is_semicolon_delimited: bool) -> pl.Series:
    """Parse `text` that has spreadsheet number formats, such as $1,200.50, (3), 1.200,5 or 15%."""
    stripped = text.str.replace_all(r"^\s+|\s+$|\s*\p{Sc}\s*", "")  # \p{Sc} is any currency symbol.
    # Parentheses, a trailing hyphen and the Unicode minus sign each denote a negative number.
    stripped = stripped.str.replace(r"^\((.*)\)$|^(.*)-$|^\x{2212}", "-$1$2")
    is_percentage = stripped.str.ends_with("%")
    divisors = pl.select(pl.when(is_percentage).then(100.0).otherwise(1.0)).to_series()
    stripped = stripped.str.strip_suffix("%").str.strip_chars_end()

    candidate_marks = [decimal] if decimal else [".", ","]
    numbers_by_mark = {mark: _parse_with_decimal_mark(stripped, mark) / divisors for mark in candidate_marks}
    valid_marks = [mark for mark, numbers in numbers_by_mark.items() if _is_fully_parsed(numbers, text)]
    if not valid_marks:
        most_complete = min(numbers_by_mark.values(), key=pl.Series.null_count)
        reject_invalid_cells(most_complete.is_null() & text.is_not_null(), _EXPECTED_NUMBER)
    if len(valid_marks) == 1:
        return numbers_by_mark[valid_marks[0]]

    is_comma_implied = is_semicolon_delimited and stripped.str.contains(",", literal=True).any()
    if not is_comma_implied:
        reject_invalid_cells(numbers_by_mark["."] != numbers_by_mark[","], _AMBIGUOUS_SEPARATOR)
    return numbers_by_mark[","]


def _parse_with_decimal_mark(text: pl.Series, decimal_mark: str) -> pl.Series:
    """Return `text` as floats, with null for each cell that is not a number with this `decimal_mark`."""
    other_mark = "," if decimal_mark == "." else "."
    group_separator = rf"[{other_mark}\s'\x{{2019}}]"
    # Groups of two digits occur in the Indian numbering system: 12,34,567.
    integer_part = rf"(\d*|[1-9]\d{{0,2}}({group_separator}\d{{2}})*({group_separator}\d{{3}})+)"
    is_valid = text.str.contains(rf"^[+-]?{integer_part}([{decimal_mark}]\d*)?([eE][+-]?\d+)?$")
    castable_text = text.str.replace_all(group_separator, "").str.replace(decimal_mark, ".", literal=True)
    return castable_text.cast(pl.Float64, strict=False).set(~is_valid.fill_null(False), None)
