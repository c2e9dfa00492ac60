"""Matching of state and action labels that different programs format differently.

Saving a table can turn 1 into 1.0, or True into true. Labels from different sources are therefore matched
as text. This module holds every rule that treats an integral float as the equal integer.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.errors import InputError
from stateworth.observations import to_hashable_state

_ZERO_FRACTION = ".0"
_INTEGER = r"^-?\d+$"
_INTEGER_WITH_ZERO_FRACTION = r"^-?\d+\.0$"
_FLOAT = r"^-?\d+(\.\d+|(\.\d+)?e[-+]?\d+)$"
_BOOLEAN = r"(?i)^(true|false)$"
_ISO_TIME_OR_DATETIME = r"^(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:"

_FLOAT64_EXACT_INTEGER_LIMIT = 2**53
_SAMPLE_CELL_COUNT = 100  # Most columns fail a pattern within this many cells, which avoids a full scan.


def strip_zero_fraction[T: (pl.Series, pl.Expr)](text: T) -> T:
    """Return `text` without a trailing ".0", since the float 1.0 and the integer 1 are the same label."""
    return text.str.strip_suffix(_ZERO_FRACTION)


def cast_integral_floats(series: pl.Series) -> pl.Series:
    """Return `series` as Int64 if it holds floats that are all exact integers, and otherwise unchanged."""
    if not series.dtype.is_float():
        return series
    is_exact_integer = (series == series.round()) & (series.abs() < _FLOAT64_EXACT_INTEGER_LIMIT)
    return series.cast(pl.Int64) if is_exact_integer.all() else series


def to_label_text(series: pl.Series) -> pl.Series:
    """Return `series` as the text by which labels are matched: 3, 3.0 and "3" all become "3"."""
    text = series.dt.to_string() if series.dtype == pl.Duration else series.cast(pl.String)
    return strip_zero_fraction(text) if series.dtype.is_float() else text


def format_labels(labels: Iterable[object]) -> pl.Series:
    """Return Python or NumPy `labels` as the text by which labels are matched. None becomes null."""
    try:
        return pl.Series([_format_label(label) for label in labels], dtype=pl.String)
    except ValueError as error:
        raise InputError(f"A label cannot be converted to text: {error}. Use a different label.") from None


def _format_label(label: object) -> str | None:
    if isinstance(label, np.generic):
        label = label.item()
    if label is None:
        return None
    if isinstance(label, tuple):
        return str(to_hashable_state(label))
    if isinstance(label, bool):
        return str(label).lower()
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)


def normalize_labels(text: pl.Series) -> pl.Series:
    """Return `text` with each float, boolean and ISO datetime in a canonical format."""
    label = pl.first()
    number_text = strip_zero_fraction(label.cast(pl.Float64, strict=False).cast(pl.String))
    datetime_text = (
        label.str.replace("T", " ")
        .str.replace(r"([+-]\d\d):(\d\d)$", "$1$2")  # The colon in a UTC offset.
        .str.replace(r"\.0+\b", "")  # Fractional seconds that are zero.
        .str.replace(" 00:00:00$", "")
    )
    canonical_text = (
        pl.when(label.str.contains(_FLOAT))
        .then(number_text)
        .when(label.str.contains(_BOOLEAN))
        .then(label.str.to_lowercase())
        .when(label.str.contains(_ISO_TIME_OR_DATETIME))
        .then(datetime_text)
        .otherwise(label)
    )
    return text.to_frame().select(canonical_text.alias(text.name)).to_series()


def align_labels(labels: pl.Series, known: pl.Series) -> pl.Series:
    """Return the text `labels`, with each label that is not in `known` replaced by its equivalent in `known`.

    Two labels are equivalent if `normalize_labels` gives them the same text. A label is replaced only if the
    match is one-to-one, and the equivalent does not already occur in `labels`.
    """
    unknown_labels = labels.filter(~labels.is_in(known.implode())).unique()
    if unknown_labels.is_empty():
        return labels
    unused_labels = known.filter(~known.is_in(labels.implode())).unique()
    originals = _pair_with_canonical_text(unknown_labels, "original")
    replacements = _pair_with_canonical_text(unused_labels, "replacement")
    matches = originals.join(replacements, "canonical")
    return labels.replace(matches["original"], matches["replacement"])


def _pair_with_canonical_text(labels: pl.Series, column: str) -> pl.DataFrame:
    """Return a frame of `labels`, named `column`, and their canonical text, where that text is unique."""
    frame = pl.DataFrame({column: labels, "canonical": normalize_labels(labels)})
    return frame.unique("canonical", keep="none")


def find_label_indices(labels: pl.Series, known_labels: pl.Series) -> IntArray:
    """Return the index of each of `labels` in the distinct `known_labels`, or -1 if it is absent."""
    lookup = known_labels.to_frame("label").with_row_index()
    matches = labels.to_frame("label").join(lookup, on="label", how="left", maintain_order="left")
    return matches["index"].cast(pl.Int64).fill_null(-1).to_numpy()


def match_integer_spelling(reference: pl.Series, labels: pl.Series) -> pl.Series:
    """Return the next states `labels`, with integers written as they are in `reference`: "1" or "1.0".

    pandas converts an integer column to floats when it has a missing value, which can happen to either
    column. Nothing changes unless all cells of one column are written as "1.0", and no cell of the other is.
    """
    if reference.dtype != pl.String or labels.dtype != pl.String:
        return labels
    if _matches_all_cells(labels, _INTEGER_WITH_ZERO_FRACTION) and _has_plain_integers(reference):
        return strip_zero_fraction(labels)
    if _matches_all_cells(reference, _INTEGER_WITH_ZERO_FRACTION) and _has_plain_integers(labels):
        return labels.str.replace(_INTEGER, "${0}" + _ZERO_FRACTION)
    return labels


def unify_state_labels(states: pl.Series, next_states: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the `states` and `next_states` of a transition table with one dtype and one integer format."""
    if states.dtype != next_states.dtype:
        states = to_label_text(states)
        next_states = to_label_text(next_states)
    return states, match_integer_spelling(states, next_states)


def _has_plain_integers(text: pl.Series) -> bool:
    """Return whether `text` has an integer such as "1", and no cell that ends with ".0"."""
    return not text.str.ends_with(_ZERO_FRACTION).any() and text.str.contains(_INTEGER).any()


def _matches_all_cells(text: pl.Series, pattern: str) -> bool:
    return text.head(_SAMPLE_CELL_COUNT).str.contains(pattern).all() and text.str.contains(pattern).all()
