"""Terms of a confidence interval for categories and returns that are too rare for the jackknife.

The penalties shrink the effect of a rare category or a rare reward toward 0 in every fold, so the folds agree
although the value is uncertain.
"""

from collections.abc import Mapping

import numpy as np

from stateworth.approximation.column_encoder import (
    DENSE_RESOLUTION,
    MISSING_CODE,
    ColumnEncoder,
    EncodedRows,
    NumericColumn,
)
from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.calibration import MIN_EPISODE_COUNT
from stateworth.estimation.fitted.return_scale import ReturnScale
from stateworth.estimation.fitted.transitions import Transitions
from stateworth.runtime.jit import nonallocating_kernel

# A heuristic prior: the variance of the effects of a column's K categories is at least this constant / K
# times the residual variance, because a small K gives little information about that variance.
_PRIOR_CATEGORY_COUNT = 4


def estimate_code_variances(
    encoder: ColumnEncoder,
    encoded: EncodedRows,
    transitions: Transitions,
    permutation_effects: FloatArray,
    residual_error: float,
) -> dict[int, FloatArray]:
    """Return, for the index of each column with discrete codes, the variance that each code adds to a value.

    The discrete codes (see `column_encoder`) are categories, the values of a binary column, and missing
    values. For a code in n clusters, the variance is that of a normal random effect, 1 / (1 / tau^2 + n /
    sigma^2), where sigma is `residual_error` and tau^2 is the variance of the column's effects. The result is
    divided by 1 + (n / `MIN_EPISODE_COUNT`)^2, because the jackknife measures the error of a frequent code.
    """
    variances = {}
    for index, column in enumerate(encoder.columns):
        is_continuous = isinstance(column, NumericColumn) and len(column.knots) > 2
        if residual_error == 0 or (is_continuous and not column.has_missing):
            continue
        counts = count_code_clusters(transitions, encoded, index, column.code_count)
        category_count = 2 if is_continuous else np.count_nonzero(counts)
        variance_ratio = (
            permutation_effects[index] / residual_error**2 + _PRIOR_CATEGORY_COUNT / category_count
        )
        # The penalty removes the effects of a column of identifiers, so their size is unknown.
        variance_ratio += compute_code_leverage(counts) ** 2
        variances[index] = (
            residual_error**2 / (1 / variance_ratio + counts) / (1 + (counts / MIN_EPISODE_COUNT) ** 2)
        )
        if is_continuous:
            variances[index][MISSING_CODE + 1 :] = 0
    return variances


def count_code_clusters(
    transitions: Transitions, encoded: EncodedRows, column: int, code_count: int
) -> FloatArray:
    """Return the number of independent clusters in which each code of `column` occurs."""
    counts, last_clusters = np.zeros(code_count), np.full(code_count, -1)
    segment_order = np.argsort(transitions.cluster, kind="stable")
    _count_clusters(transitions, segment_order, encoded.codes, column, last_clusters, counts)
    return counts


def compute_code_leverage(cluster_counts: FloatArray) -> float:
    """Return 1 / the mean number of clusters that have a code. It is 1 for a column of identifiers."""
    return int(np.count_nonzero(cluster_counts)) / max(float(cluster_counts.sum()), 1)


@nonallocating_kernel
def _count_clusters(
    transitions: Transitions,
    segment_order: IntArray,
    codes: IntArray,
    column: int,
    last_clusters: IntArray,
    counts: FloatArray,
) -> None:
    """Add to `counts` the number of clusters that have each code. `segment_order` sorts by cluster."""
    for segment in segment_order:
        cluster = transitions.cluster[segment]
        for step in range(transitions.offsets[segment], transitions.offsets[segment + 1]):
            code = codes[transitions.row[step], column]
            if last_clusters[code] != cluster:
                last_clusters[code] = cluster
                counts[code] += transitions.copy_count[cluster]


def get_rare_code_variance(code_variances: Mapping[int, FloatArray], encoded: EncodedRows) -> FloatArray:
    """Return the largest of `code_variances` among the codes of each row."""
    variance = np.zeros(len(encoded.codes))
    for index, variances in code_variances.items():
        np.maximum(variance, variances[encoded.codes[:, index]], out=variance)
    return variance


def compute_rare_return_margins(
    value: FloatArray, encoded: EncodedRows, scale: ReturnScale, independent_count: float, level: float
) -> FloatArray:
    """Return the lower and upper margins for unobserved extreme returns, with the shape (2, row count).

    An event that did not occur in n trials may have the probability -log(1 - level) / n, which is the rule of
    three. One observation at the standardized inputs x has the leverage (1 + |x|^2) / n in place of 1 / n.
    """
    inputs = encoded.dense * DENSE_RESOLUTION
    leverage = (1 + (inputs * inputs).sum(axis=1, dtype=float)) / max(independent_count, 1)
    probability = np.minimum(-np.log1p(-level) * leverage, 1)
    return probability * np.array([value - scale.min_observed, scale.max_observed - value]).clip(min=0)
