"""Lookup of rows in a table by their labels, whatever the type or the spelling of each label."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stateworth.logs.encoding import build_positional_frame, encode_labels
from stateworth.logs.spellings import find_respellings
from stateworth.tables.coercion import to_labels
from stateworth.tables.labels import normalize_labels, to_label_text

_TEXT_DTYPES = (pl.String, pl.Categorical, pl.Enum)


def find_table_rows(
    labels: Sequence[pl.Series], known_labels: Sequence[pl.Series], similar_labels: str | None
) -> pl.Series:
    """Return for each row of `labels` the index of the equivalent row of `known_labels`, or null.

    One join finds the rows whose labels are identical. Only the distinct labels of the remaining rows are
    compared as text, so the cost is close to that of the join.

    Args:
        labels: Columns of scalar labels.
        known_labels: The same number of columns, whose rows are distinct. Null matches null.
        similar_labels: The option of that name: "merge", "keep" or None.

    Raises:
        InputError: If `similar_labels` is None, and a label differs from a known label only in letter case.
    """
    indices = _join_identical_labels(labels, known_labels)
    if not indices.has_nulls():
        return indices
    unmatched_rows = indices.is_null().arg_true()
    encoded = encode_labels([to_labels(column.gather(unmatched_rows)) for column in labels])
    known_text = [to_label_text(column) for column in known_labels]
    respelled_text = [
        _respell_labels(to_label_text(column), known.unique().drop_nulls(), similar_labels)
        for column, known in zip(encoded.codebook.labels, known_text, strict=True)
    ]
    distinct_indices = _join_identical_labels(respelled_text, known_text)
    if distinct_indices.count() == 0:
        return indices
    distinct_index = np.searchsorted(encoded.codebook.local_codes, encoded.codes)
    return indices.scatter(unmatched_rows, distinct_indices.gather(distinct_index))


def _join_identical_labels(labels: Sequence[pl.Series], known_labels: Sequence[pl.Series]) -> pl.Series:
    """Return the result of `find_table_rows` for the rows whose labels have exactly the same text."""
    rows = build_positional_frame(labels)
    converted = [
        _convert_labels(known, column.dtype) for known, column in zip(known_labels, labels, strict=True)
    ]
    is_convertible = np.all(
        [a.is_null() == b.is_null() for a, b in zip(converted, known_labels, strict=True)], 0
    )
    lookup = build_positional_frame(converted).with_row_index().filter(is_convertible)
    matches = rows.lazy().join(lookup.lazy(), rows.columns, "left", nulls_equal=True, maintain_order="left")
    return matches.select("index").collect().to_series()


def _convert_labels(labels: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return `labels` as `dtype`, with null for each label whose text the conversion would change."""
    if labels.dtype == dtype:
        return labels
    if not (dtype in _TEXT_DTYPES or dtype.is_integer() or dtype.is_float()):
        return pl.Series(dtype=dtype).clear(len(labels))
    text = to_label_text(labels)
    converted = text.cast(dtype, strict=False)
    return converted.set(to_label_text(converted).ne_missing(text), None)


def _respell_labels(text: pl.Series, known_text: pl.Series, similar_labels: str | None) -> pl.Series:
    """Return `text` with each label that is equivalent to one of `known_text` replaced by that label."""
    unknown_text = text.filter(~text.is_in(known_text.implode())).unique().drop_nulls()
    if unknown_text.is_empty():
        return text
    # A canonical text that two known labels share, such as "1.5" and "1.50", identifies neither.
    candidates = pl.DataFrame({"known": known_text, "canonical": normalize_labels(known_text)})
    candidates = candidates.unique("canonical", keep="none")
    variants = pl.DataFrame({"label": unknown_text, "canonical": normalize_labels(unknown_text)})
    variants = variants.join(candidates, "canonical", "left")

    remaining_text = variants.filter(pl.col("known").is_null())["label"]
    all_text = pl.concat([known_text.alias("label"), remaining_text])
    is_known = pl.Series(np.arange(len(all_text)) < len(known_text))
    respellings = find_respellings(all_text.to_frame(), is_known, similar_labels).get("label", {})
    replacements = variants["known"].fill_null(variants["label"].replace(respellings))
    return text.replace(variants["label"], replacements)
