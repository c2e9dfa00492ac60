"""A fitted value function: an ensemble of predictors, with confidence intervals.

The ensemble has one predictor for each candidate lambda and each of the K folds. Let v[c, k] be a predictor's
value, w[c] the weight of candidate c, and v[k] = sum_c w[c] v[c, k]. The value is the mean of v[k], and

    variance = (K - 1) * var_k(v[k]) + sum_c w[c] (mean_k(v[c, k]) - value)^2

The first term is the jackknife variance. The second term estimates the squared bias that is due to lambda.
With so few folds the variance estimate is noisy, and it omits the bias of the regularization penalties. An
interval therefore also includes a fraction of the mean variance of the training rows, and the terms of
`small_samples` and `extrapolation`. The variance of a value is at least the variance of the mean held-out
residual, which is estimated from all clusters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from stateworth.approximation.column_encoder import ColumnEncoder, EncodedRows
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.estimation.fitted.extrapolation import Extrapolation, apply_worst_case_bounds
from stateworth.estimation.fitted.return_scale import ReturnScale
from stateworth.estimation.fitted.small_samples import compute_rare_return_margins, get_rare_code_variance
from stateworth.estimation.fitted.transitions import FOLD_COUNT
from stateworth.numerics.intervals import approximate_t_quantile
from stateworth.runtime.parallel import map_ordered

_CHUNK_ROW_COUNT = 1 << 13
_MEAN_VARIANCE_FRACTION = 0.3
_MAX_DOF = 8  # The degrees of freedom of the variance, unless the log has fewer clusters.


class Predictor(Protocol):
    """A network or a regressor that was fitted with one lambda, without one fold."""

    def predict(self, encoded: EncodedRows) -> FloatArray: ...


class Predictions(NamedTuple):
    """The value of each row, and its confidence interval. The limits are NaN if every return is 0.

    A row with `is_outlier` is far from the training rows, or has a category or a missing value that no
    training row has. Its interval is the whole range of the returns, which may be infinite. A row with
    `is_extrapolated` has the worst-case limits of `extrapolation`.
    """

    value: FloatArray
    low: FloatArray
    high: FloatArray
    is_outlier: BoolArray
    is_extrapolated: BoolArray


@dataclass(frozen=True, kw_only=True)
class ValueFunction:
    """A value function of feature columns.

    Attributes:
        encoder: The encoding of the columns.
        return_scale: The range of the values and of the intervals.
        predictors: For each candidate lambda, one predictor for each held-out fold.
        weights: The weight of each candidate.
        independent_count: The number of independent observations of a return in the log.
        level: The confidence level.
        mean_variance: The mean over the training rows of the variance of the value.
        min_variance: The lower bound on the variance of a value.
        code_variances: By column index, the variance that each code (see `column_encoder`) adds to a value.
        extrapolation: None if no value depends on steps beyond the observed episodes.
    """

    encoder: ColumnEncoder
    return_scale: ReturnScale
    predictors: Sequence[Sequence[Predictor]]
    weights: Sequence[float]
    independent_count: float
    level: float
    mean_variance: float = 0.0
    min_variance: float = 0.0
    code_variances: Mapping[int, FloatArray] = field(default_factory=dict)
    extrapolation: Extrapolation | None = None

    def predict(self, frame: pl.DataFrame) -> Predictions:
        """Return the value of each row of `frame`, with its interval."""
        return self.predict_encoded(self.encoder.encode_rows(frame), None, workers=1)

    def predict_encoded(
        self, encoded: EncodedRows, row_folds: IntArray | None, workers: int | None
    ) -> Predictions:
        """Return the predictions for `encoded`. With `row_folds`, each value is out-of-fold."""

        def write_chunk(start: int) -> None:
            rows = slice(start, start + _CHUNK_ROW_COUNT)
            chunk = self._predict_chunk(
                encoded.select_rows(rows), None if row_folds is None else row_folds[rows]
            )
            for column, chunk_column in zip(predictions, chunk, strict=True):
                column[rows] = chunk_column

        row_count = len(encoded.codes)
        predictions = Predictions._make(
            np.empty(row_count, dtype) for dtype in (float, float, float, bool, bool)
        )
        list(map_ordered(write_chunk, range(0, row_count, _CHUNK_ROW_COUNT), workers))
        return predictions

    def _predict_chunk(self, encoded: EncodedRows, row_folds: IntArray | None) -> Predictions:
        scale = self.return_scale
        fold_values, variance = self.compute_fold_values(encoded)
        value = fold_values.mean(axis=0)
        variance = np.maximum(variance + _MEAN_VARIANCE_FRACTION * self.mean_variance, self.min_variance)
        variance += get_rare_code_variance(self.code_variances, encoded)
        if row_folds is not None:
            value = fold_values[row_folds, np.arange(len(value))]
            variance *= FOLD_COUNT / (FOLD_COUNT - 1)  # The value omits one fold.
        value = value.clip(scale.min_value, scale.max_value)

        dof = np.array(min(self.independent_count - 1, _MAX_DOF))
        t_quantile = approximate_t_quantile(-NormalDist().inv_cdf((1 - self.level) / 2), dof)
        margins = compute_rare_return_margins(value, encoded, scale, self.independent_count, self.level)
        margins = np.where(encoded.is_outlier, np.inf, np.sqrt(margins**2 + t_quantile**2 * variance))
        limits = np.array([value - margins[0], value + margins[1]]).clip(scale.min_return, scale.max_return)
        is_extrapolated = np.zeros(len(value), bool)
        if self.extrapolation is not None:
            is_extrapolated = apply_worst_case_bounds(self.extrapolation, encoded, scale, limits)
        if scale.min_observed == scale.max_observed:
            limits[:] = np.nan
        elif self.independent_count < FOLD_COUNT:
            limits[0], limits[1] = -np.inf, np.inf
        return Predictions(value, limits[0], limits[1], encoded.is_outlier, is_extrapolated)

    def compute_fold_values(self, encoded: EncodedRows) -> tuple[FloatArray, FloatArray]:
        """Return v[k] with the shape (fold count, row count), and the variance of each row's value."""
        values = np.array([[predictor.predict(encoded) for predictor in folds] for folds in self.predictors])
        weights = np.array(self.weights)[:, None]
        fold_values = (weights[:, None] * values).sum(axis=0)
        candidate_variance = (weights * (values.mean(axis=1) - fold_values.mean(axis=0)) ** 2).sum(axis=0)
        return fold_values, (len(fold_values) - 1) * fold_values.var(axis=0) + candidate_variance
