"""Encoding of labels as integer codes.

Each chunk is encoded independently, with a codebook of its own. Once the vocabulary of the whole log is
known, a lookup array translates the chunk's *local* codes to the log's *global* codes.

A label can span several columns, so labels are held as the rows of a data frame.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.runtime.rng import hash_integer_pairs
from stateworth.tables.label_order import build_sort_keys
from stateworth.tables.labels import strip_zero_fraction, to_label_text

PACKED_KEY_BITS = 62  # A packed key of this many bits cannot overflow an int64.

_MAX_LOOKUP_SLOTS_PER_ROW = 4  # Bounds the memory of an array that is indexed by packed key.
_INT32_LIMIT = 2**31
_MAX_RANGE_LABEL_COUNT = 10_000  # Parsing ranges is slow, and a column with more labels does not hold bins.


class Codebook(NamedTuple):
    """The distinct labels of some rows, and the local code of each. The codes need not be consecutive."""

    labels: pl.DataFrame
    local_codes: IntArray

    def build_code_lookup(self, vocabulary: pl.DataFrame) -> IntArray:
        """Return an array that maps each local code to its label's row index in `vocabulary`, or to -1."""
        # Packing both sets of labels together gives equal labels the same key.
        columns = [
            pl.concat([column, _cast_labels(self.labels[column.name], column.dtype)]) for column in vocabulary
        ]
        keys, key_bound = pack_columns(columns, _MAX_LOOKUP_SLOTS_PER_ROW * len(columns[0]))
        vocabulary_keys, codebook_keys = keys[: vocabulary.height], keys[vocabulary.height :]

        global_code_by_key = np.full(key_bound, -1, np.int32)
        global_code_by_key[vocabulary_keys] = np.arange(vocabulary.height)
        lookup = np.zeros(self.local_codes.max() + 1, np.int32)
        lookup[self.local_codes] = global_code_by_key[codebook_keys]
        return lookup


class EncodedLabels(NamedTuple):
    """The result of `encode_labels`."""

    codes: IntArray  # per row: its local code
    codebook: Codebook
    first_row_index: IntArray  # per label of the codebook: the first row that has it


def encode_labels(columns: Sequence[pl.Series]) -> EncodedLabels:
    """Give each row of `columns` a local code, which is the same for equal rows."""
    row_count = len(columns[0])
    codes, code_bound = pack_columns(columns, _MAX_LOOKUP_SLOTS_PER_ROW * row_count)
    # The last write to a repeated index is the one that remains, so the rows are written in reverse.
    first_row_by_code = np.full(code_bound, -1, np.int32)
    first_row_by_code[codes[::-1]] = np.arange(row_count - 1, -1, -1, dtype=np.int32)
    used_codes = np.flatnonzero(first_row_by_code >= 0)
    first_row_index = first_row_by_code[used_codes]
    labels = build_positional_frame(columns)[first_row_index]
    return EncodedLabels(codes, Codebook(labels, used_codes), first_row_index)


def pack_columns(columns: Sequence[pl.Series], max_bound: int) -> tuple[IntArray, int]:
    """Pack each row of `columns` into one non-negative integer key, as the digits of a mixed-radix number.

    Equal rows have equal keys, and the keys of numeric columns preserve their lexicographic order. Integer
    columns with a narrow range need neither hashing nor sorting.

    Args:
        columns: Columns of equal length, the most significant first.
        max_bound: Keys that would exceed this are replaced by their ranks.

    Returns:
        The keys, and an exclusive upper bound on them.
    """
    keys, key_bound = _to_bounded_integers(columns[0], max_bound)
    for column in columns[1:]:
        digits, radix = _to_bounded_integers(column, min(max_bound, 2**PACKED_KEY_BITS // key_bound))
        keys = keys * np.int64(radix) + digits
        key_bound *= radix
        if key_bound > max_bound:
            keys, key_bound = _to_bounded_integers(pl.Series(keys), max_bound)
    return keys, key_bound


def _to_bounded_integers(column: pl.Series, max_bound: int) -> tuple[IntArray, int]:
    """Return `column` as non-negative integers, and an exclusive upper bound on them.

    Each integer is the value's offset from the minimum if all offsets are below `max_bound`, and otherwise
    its dense rank. The largest integer below the bound is reserved for null.
    """
    if column.dtype == pl.String:
        column = column.cast(pl.Categorical(pl.Categories.random())).to_physical()
    minimum, maximum = column.min(), column.max()
    if not (
        column.dtype.is_integer()
        and isinstance(minimum, int)
        and isinstance(maximum, int)
        and maximum - minimum < max_bound - 1
    ):
        column = column.rank("dense")
        max_rank = column.max()
        minimum = 1
        maximum = max_rank if isinstance(max_rank, int) else 1
    null_code = maximum - minimum + 1
    bound = null_code + 1
    fits_int32 = bound < _INT32_LIMIT
    if column.dtype in (pl.Int8, pl.Int16) or (column.dtype == pl.Int32 and not fits_int32):
        column = column.cast(pl.Int64)  # The offsets could overflow the column's own type.
    offsets = (column - minimum).cast(pl.Int32 if fits_int32 else pl.Int64)
    return offsets.fill_null(null_code).to_numpy(), bound


def build_positional_frame(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Return `columns` named "0", "1" and so on, because Polars could read a user's name as a pattern."""
    return pl.DataFrame({str(column_index): column for column_index, column in enumerate(columns)})


def make_unique_name(name: str, frame: pl.DataFrame) -> str:
    """Return `name` with underscores appended until it is not a column of `frame`."""
    while name in frame:
        name += "_"
    return name


def concatenate_labels(columns: Sequence[pl.Series]) -> pl.Series:
    """Concatenate `columns`, after casting them to a common type."""
    dtype = _find_common_dtype(columns)
    return pl.concat([_cast_labels(column, dtype) for column in columns])


def concatenate_label_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames` vertically, after casting each of their columns to a common type."""
    return pl.DataFrame([concatenate_labels(columns) for columns in zip(*frames, strict=True)])


def _find_common_dtype(columns: Sequence[pl.Series]) -> pl.DataType:
    """Return the type that `columns` share, or else the first that fits: a number type or String."""
    # The type of a column that is entirely null is arbitrary.
    populated = [column for column in columns if column.null_count() < len(column)] or [columns[0]]
    if all(column.dtype == populated[0].dtype for column in populated):
        return populated[0].dtype
    if not all(column.dtype.is_numeric() for column in populated):
        return pl.String()
    if any(column.dtype == pl.Float32 for column in populated) and all(c.dtype.is_float() for c in populated):
        return pl.Float32()  # As a Float64, the Float32 0.2 would differ from 0.2.
    is_integral = all(column.cast(pl.Int64, strict=False).eq_missing(column).all() for column in populated)
    return pl.Int64() if is_integral else pl.Float64()


def _cast_labels(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    return to_label_text(column) if dtype == pl.String else column.cast(dtype, strict=False)


def sort_labels(labels: pl.DataFrame) -> pl.DataFrame:
    """Return `labels` in natural sort order: "9" before "10", "5-9" before "10+", "s9" before "s10"."""
    sort_keys: list[pl.Expr] = []
    for name, dtype in labels.schema.items():
        label = pl.col(name)
        if dtype == pl.String:
            if labels[name].n_unique() <= _MAX_RANGE_LABEL_COUNT:
                lower_bound, upper_bound, _ = build_sort_keys(labels[name])
                sort_keys += [pl.lit(lower_bound), pl.lit(upper_bound)]
            else:
                sort_keys.append(label.cast(pl.Float64, strict=False))
            sort_keys += [label.str.strip_chars_end("0123456789"), label.str.len_bytes()]
        sort_keys.append(label)
    return labels.sort(sort_keys, nulls_last=True)


def encode_episode_ids(columns: Sequence[pl.Series]) -> IntArray:
    """Return the episode id of each row as an integer that is the same in every chunk.

    An id that is a single integer, whether stored as an integer, a float or text, keeps its value. Any other
    id is hashed to 64 bits.
    """
    episode_id = _encode_id_column(columns[0])
    for column in columns[1:]:
        episode_id = hash_integer_pairs(episode_id, _encode_id_column(column)).view(np.int64)
    return episode_id


def _encode_id_column(column: pl.Series) -> IntArray:
    if column.dtype in (pl.Int32, pl.Int64):
        return column.to_numpy()
    runs = column.rle()  # The rows of an episode are usually contiguous, so each id is converted only once.
    text = to_label_text(runs.struct.field("value"))
    digits = strip_zero_fraction(text)
    integers = digits.cast(pl.Int64, strict=False)
    is_canonical_integer = integers.cast(pl.String).eq_missing(digits)  # "01" and "1" are different ids.
    run_ids = integers.zip_with(is_canonical_integer, text.hash().reinterpret(signed=True))
    return np.repeat(run_ids.to_numpy(), runs.struct.field("len").to_numpy())
