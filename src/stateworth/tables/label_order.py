"""The display order of labels, in which numbers and ranges sort by value even if they are stored as text.

A number or a range has a lower and an upper bound, by which it sorts: "<3", "3", "3-5", "[5, 10)", "10+".
Other text follows in alphabetical order, and null is last.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import polars as pl

_INFINITY = float("inf")
_UNSIGNED = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_NUMBER = rf"[-+]?(?:{_UNSIGNED}|inf(?:inity)?)"
_UNIT = r"(?: [\p{L} ]+)?"  # As in "2-5 days".
_DASH = r"(?:\p{Pd}|to|\.\.)"

# The forms of a label, in order of precedence. A bound that a pattern does not capture is infinite.
_PATTERNS = (
    rf"[\[(\]] *(?<lower>{_NUMBER}) *[,;] *(?<upper>{_NUMBER}) *[\])\[]",
    rf"(?<lower>{_NUMBER}) *{_DASH} *<?(?<upper>{_NUMBER})",
    rf"(?:<=?|≤|under|below|less than|up to) *(?<upper>{_NUMBER})",
    rf"(?<upper>{_NUMBER}){_UNIT} (?:or|and) (?:less|fewer|under|below)",
    rf"(?:>=?|≥|over|above|more than) *(?<lower>{_NUMBER})",
    rf"(?<lower>{_NUMBER})(?: *\+|{_UNIT} (?:or|and) (?:more|over|above|up))",
    rf"(?<lower>(?<upper>{_NUMBER}))",
)


def build_sort_keys(labels: pl.Series) -> list[pl.Series]:
    """Return the columns by which `labels` sort, most significant first. Sort them with nulls last."""
    if labels.dtype not in (pl.String, pl.Categorical):
        return [labels]
    texts = labels.cast(pl.String)
    distinct_texts = texts.unique()
    bounds = _parse_bounds(distinct_texts).with_columns(text=distinct_texts)
    rows = texts.to_frame("text").join(bounds, on="text", how="left", maintain_order="left")
    return [rows["lower"], rows["upper"], texts]


def sort_by_labels(table: pl.DataFrame, label_columns: Sequence[str]) -> pl.DataFrame:
    """Return `table` in the display order of `label_columns`. The sort is stable."""
    keys = [key for name in label_columns for key in build_sort_keys(table[name])]
    return table.sort([pl.lit(key) for key in keys], nulls_last=True, maintain_order=True) if keys else table


def has_numeric_text(labels: pl.Series) -> bool:
    """Return whether `labels` are text, of which most distinct values are numbers or ranges."""
    if labels.dtype not in (pl.String, pl.Categorical):
        return False
    distinct_texts = labels.cast(pl.String).drop_nulls().unique()
    return 2 * _parse_bounds(distinct_texts)["lower"].count() > len(distinct_texts)


def number_repeated_labels(labels: Iterable[str]) -> list[str]:
    """Return `labels` with " (2)", " (3)", ... appended to each repetition."""
    counts = Counter[str]()
    unique_labels = []
    for label in labels:
        counts[label] += 1
        unique_labels.append(label if counts[label] == 1 else f"{label} ({counts[label]})")
    return unique_labels


def _parse_bounds(texts: pl.Series) -> pl.DataFrame:
    """Return the columns lower and upper, which are null for a text that is not a number or a range."""
    if not texts.str.contains("[0-9]").any():  # This avoids compiling the patterns.
        nulls = pl.repeat(None, len(texts), dtype=pl.Float64)
        return pl.select(lower=nulls, upper=nulls)
    text = pl.col("text").str.to_lowercase().str.replace_all(r"[\p{Sc}%]", "").str.strip_chars()
    text = text.str.replace_all("\N{MINUS SIGN}", "-").str.replace_all("∞", "inf")
    # A comma in brackets separates the bounds, as in "[0,500)". Elsewhere it separates thousands.
    text = (
        pl.when(text.str.contains(r"^[\[(\]]")).then(text).otherwise(text.str.replace_all(r",(\d{3})", "$1"))
    )
    normalized_texts = texts.to_frame("text").select(text).to_series()

    lower_bounds, upper_bounds = [], []
    for pattern in _PATTERNS:
        groups = normalized_texts.str.extract_groups(f"^(?<label>{pattern}){_UNIT}$").struct.unnest()
        is_match = pl.lit(groups["label"].is_not_null())
        bounds = groups.drop("label").cast(pl.Float64, strict=False)
        lower_bounds.append(pl.when(is_match).then(bounds.get_column("lower", default=-_INFINITY)))
        upper_bounds.append(pl.when(is_match).then(bounds.get_column("upper", default=_INFINITY)))
    return pl.select(lower=pl.coalesce(lower_bounds), upper=pl.coalesce(upper_bounds))
