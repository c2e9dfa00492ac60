"""Conversion of estimates to labeled tables."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from stateworth.estimation.tabular import TabularFit

# A sum of weights counts as an integer if rounding changes it by at most this fraction.
_INTEGER_TOLERANCE = 1e-12


def build_state_table(state_labels: pl.DataFrame, fit: TabularFit) -> pl.DataFrame:
    """Return `state_labels` with the columns value, low, high, visits, episodes and, if set, mc and td."""
    columns = {
        "value": fit.value,
        "low": fit.low,
        "high": fit.high,
        "visits": to_count_column(fit.statistics.visit_counts),
        "episodes": to_count_column(fit.statistics.episode_counts),
    }
    if fit.mc is not None and fit.td is not None:
        columns |= {"mc": fit.mc, "td": fit.td}
    state_count = len(state_labels)
    return build_labeled_table(state_labels, {name: column[:state_count] for name, column in columns.items()})


def build_overall_table(group_labels: pl.DataFrame, fit: TabularFit) -> pl.DataFrame:
    """Return `group_labels` with the columns value, low and high: the expected return of an episode."""
    group_count = max(len(group_labels), 1)  # A log without groups has one start node and no labels.
    columns = {"value": fit.value, "low": fit.low, "high": fit.high}
    return build_labeled_table(
        group_labels, {name: column[-group_count:] for name, column in columns.items()}
    )


def build_labeled_table(labels: pl.DataFrame, columns: Mapping[str, np.ndarray | pl.Series]) -> pl.DataFrame:
    """Return `labels` followed by `columns`, with NaN converted to null.

    A label column whose name is also in `columns` gets the suffix "_label".
    """
    labels = labels.rename({name: f"{name}_label" for name in labels.columns if name in columns})
    series = [pl.Series(name, column, nan_to_null=True) for name, column in columns.items()]
    return pl.DataFrame([*labels, *series])


def to_count_column(counts: np.ndarray) -> np.ndarray:
    """Return the weighted counts `counts` as int64, or unchanged if any is fractional or too large."""
    rounded = counts.round()
    is_integral = np.allclose(counts, rounded, rtol=_INTEGER_TOLERANCE, atol=0)
    return rounded.astype(np.int64) if is_integral and (rounded < 2**63).all() else counts
