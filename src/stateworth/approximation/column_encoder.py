"""The encoding of feature columns as the inputs of a function approximator.

Each column becomes one dense input (a real number) and one code (an integer that selects an embedding):

- A numeric, Boolean or Datetime column is divided into bins at its quantiles, which are called knots. Its
  code is 1 + the index of its bin. Its dense input is a standardized, increasing function of the number that
  is linear between knots.
- Any other column is categorical, and is compared as text. Its code is 1 + the index of its category, and its
  dense input is 0. The categories beyond the `MAX_CATEGORY_COUNT` most frequent share the last code.

A missing value (null, NaN or infinite) has code 0 and the dense input 0.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.runtime.intrinsics import select_branchless
from stateworth.runtime.jit import nonallocating_kernel, u32
from stateworth.runtime.kernel_inputs import as_readonly_inputs

MISSING_CODE = 0
MAX_CATEGORY_COUNT = 4096
DENSE_RESOLUTION = np.float32(2**-12)  # Dense inputs are stored as int16 multiples of this, to save memory.

_MAX_DENSE_INPUT = 6.0
_QUANTILE_LEVELS = np.concatenate([[0.001, 0.003], np.arange(1, 120) / 120, [0.997, 0.999]])
_MAX_SAMPLE_SIZE = 100_000  # The number of rows from which quantiles and correlations are estimated.
_CHUNK_ROW_COUNT = 1 << 16
_MAX_LINEAR_KURTOSIS = 6.0  # The Laplace kurtosis. A column with heavier tails is transformed nonlinearly.
# A number is an outlier if it is outside the training range by more than both `_RANGE_MARGIN` times the range
# and the length of the tail on that side. The tail is the part with a dense input beyond `_TAIL_INPUT`.
_RANGE_MARGIN = 0.1
_TAIL_INPUT = 2.0
_DISTANCE_MARGIN = 1.5  # An outlier's Mahalanobis distance exceeds this multiple of the training maximum.
_COVARIANCE_RIDGE = 0.01


class EncodedRows(NamedTuple):
    """Encoded rows. `dense` and `codes` have the shape (row count, column count)."""

    dense: IntArray  # int16, in units of `DENSE_RESOLUTION`
    codes: IntArray  # uint16
    is_outlier: BoolArray  # Whether a row is far from the training rows, or has an unseen category.

    def select_rows(self, rows: IntArray | slice) -> EncodedRows:
        """Return the given `rows`."""
        return EncodedRows(self.dense[rows], self.codes[rows], self.is_outlier[rows])


@dataclass(frozen=True)
class NumericColumn:
    """The encoding of a numeric column: its increasing `knots`, and the dense input at each knot."""

    name: str
    has_missing: bool
    knots: FloatArray
    knot_inputs: FloatArray

    @property
    def code_count(self) -> int:
        return len(self.knots) + 1

    def encode_series(self, series: pl.Series) -> tuple[IntArray, IntArray, BoolArray]:
        """Return the dense input, the code and the outlier flag of each value of `series`."""
        numbers = _to_numbers(series)
        dense, codes = np.zeros(len(numbers), np.int16), np.zeros(len(numbers), np.uint16)
        knot_inputs = self.knot_inputs / DENSE_RESOLUTION
        _interpolate_knots(*as_readonly_inputs(numbers, self.knots, knot_inputs), dense, codes)
        extremes = self.knots[[0, -1]]
        tail_lengths = abs(extremes - np.interp([-_TAIL_INPUT, _TAIL_INPUT], self.knot_inputs, self.knots))
        margins = np.maximum(tail_lengths, np.ptp(_RANGE_MARGIN * extremes))
        is_outlier = (numbers < extremes[0] - margins[0]) | (numbers > extremes[1] + margins[1])
        return dense, codes, np.where(codes == MISSING_CODE, not self.has_missing, is_outlier)


@dataclass(frozen=True)
class CategoricalColumn:
    """The encoding of a categorical column: its `categories`, from the most to the least frequent."""

    name: str
    has_missing: bool
    categories: list[str]

    @property
    def code_count(self) -> int:
        return min(len(self.categories), MAX_CATEGORY_COUNT + 1) + 1

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(self.categories)

    def encode_series(self, series: pl.Series) -> tuple[IntArray, IntArray, BoolArray]:
        """Return the dense input, the code and the outlier flag of each value of `series`."""
        labels = series.cast(pl.String)
        indices = labels.cast(self._enum, strict=False).to_physical().cast(pl.Int64)
        is_unseen = indices.is_null() & (labels.is_not_null() | (not self.has_missing))
        codes = (indices.clip(upper_bound=MAX_CATEGORY_COUNT) + 1).fill_null(MISSING_CODE)
        return np.zeros(len(series), np.int16), codes.to_numpy(), is_unseen.to_numpy()


@dataclass(frozen=True)
class ColumnEncoder:
    """The encoding of all feature columns.

    Attributes:
        columns: The encoding of each column.
        whitening: A matrix that maps the dense inputs of a row to a vector whose norm is the row's
            Mahalanobis distance, scaled so that a norm above 1 is an outlier. It detects an unseen
            combination of numbers.
    """

    columns: list[NumericColumn | CategoricalColumn]
    whitening: FloatArray

    def encode_rows(self, frame: pl.DataFrame) -> EncodedRows:
        """Encode the rows of `frame`, which may have other columns too."""
        encoded = _encode_columns(self.columns, frame)
        encoded.is_outlier[_compute_distances(encoded.dense, self.whitening) > 1] = True
        return encoded


def fit_column_encoder(frame: pl.DataFrame, is_training: BoolArray) -> tuple[ColumnEncoder, EncodedRows]:
    """Return the encoder for the rows `is_training` of `frame`, and the encoding of all rows of `frame`."""
    mask = pl.Series(is_training)
    columns = [_fit_column(series.filter(mask)) for series in frame]
    encoded = _encode_columns(columns, frame)
    sample = encoded.dense[np.flatnonzero(is_training)[_get_sample_indices(int(is_training.sum()))]] * float(
        DENSE_RESOLUTION
    )
    covariance = sample.T @ sample / len(sample) + _COVARIANCE_RIDGE * np.eye(frame.width)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    distances = _compute_distances(encoded.dense, whitening)
    max_distance = _DISTANCE_MARGIN * distances.max(initial=1, where=is_training)
    encoded.is_outlier[distances > max_distance] = True
    return ColumnEncoder(columns, whitening / max_distance), encoded


def _fit_column(series: pl.Series) -> NumericColumn | CategoricalColumn:
    if series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Datetime):
        return _fit_numeric_column(series)
    counts = series.drop_nulls().alias("label").value_counts().cast({"label": pl.String})
    categories = counts.sort("count", "label", descending=[True, False])["label"].to_list()
    return CategoricalColumn(series.name, series.has_nulls(), categories)


def _fit_numeric_column(series: pl.Series) -> NumericColumn:
    numbers = _to_numbers(series)
    numbers = numbers[np.isfinite(numbers)]
    has_missing = len(numbers) < len(series)
    if len(numbers) == 0 or numbers.min() == numbers.max():
        return NumericColumn(
            series.name, has_missing, numbers[:1] if len(numbers) else np.zeros(1), np.zeros(1)
        )
    sample = np.sort(np.append(numbers[_get_sample_indices(len(numbers))], [numbers.min(), numbers.max()]))
    knots = np.unique(sample)
    if len(knots) > len(_QUANTILE_LEVELS):
        knots = np.unique(sample[[0, *(_QUANTILE_LEVELS * len(sample)).astype(int), -1]])

    def standardize_inputs(knot_inputs: FloatArray) -> FloatArray:
        inputs = np.interp(sample, knots, knot_inputs)
        return (knot_inputs - inputs.mean()) / inputs.std()

    knot_inputs = standardize_inputs(knots / np.abs(knots).max())
    if np.mean(np.square(np.interp(sample, knots, knot_inputs) ** 2)) > _MAX_LINEAR_KURTOSIS:
        mid_ranks = (np.searchsorted(sample, knots) + np.searchsorted(sample, knots, "right")) / 2
        normal_scores = np.array([NormalDist().inv_cdf(rank / len(sample)) for rank in mid_ranks])
        knot_inputs = standardize_inputs(normal_scores + np.arcsinh(knot_inputs))
    return NumericColumn(
        series.name, has_missing, knots, knot_inputs.clip(-_MAX_DENSE_INPUT, _MAX_DENSE_INPUT)
    )


def _get_sample_indices(row_count: int) -> IntArray:
    """Return all row indices or a fixed random sample. A stride could coincide with the episode length."""
    if row_count <= _MAX_SAMPLE_SIZE:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).integers(row_count, size=_MAX_SAMPLE_SIZE))


def _to_numbers(series: pl.Series) -> FloatArray:
    """Return `series` as float64, with NaN for null."""
    return series.cast(pl.Float64).to_numpy()


def _encode_columns(columns: list[NumericColumn | CategoricalColumn], frame: pl.DataFrame) -> EncodedRows:
    shape = frame.height, len(columns)
    encoded = EncodedRows(np.empty(shape, np.int16), np.empty(shape, np.uint16), np.zeros(frame.height, bool))
    for start in range(0, frame.height, _CHUNK_ROW_COUNT):
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        for index, column in enumerate(columns):
            dense, codes, is_outlier = column.encode_series(frame[column.name][rows])
            encoded.dense[rows, index], encoded.codes[rows, index] = dense, codes
            encoded.is_outlier[rows] |= is_outlier
    return encoded


def _compute_distances(dense: IntArray, whitening: FloatArray) -> FloatArray:
    distances = np.empty(len(dense), np.float32)
    scaled_whitening = (whitening * DENSE_RESOLUTION).astype(np.float32)
    for start in range(0, len(dense), _CHUNK_ROW_COUNT):
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        whitened = dense[rows].astype(np.float32) @ scaled_whitening
        distances[rows] = np.sqrt(np.einsum("ij,ij->i", whitened, whitened))
    return distances


@nonallocating_kernel
def _interpolate_knots(
    numbers: FloatArray, knots: FloatArray, knot_inputs: FloatArray, dense: IntArray, codes: IntArray
) -> None:
    """Write the dense input and the code of each finite number. Both are constant beyond the outer knots."""
    for row in range(len(numbers)):
        number = numbers[row]
        if not np.isfinite(number):
            continue
        index, candidate_count = 0, len(knots)
        while candidate_count > 1:  # A binary search without unpredictable branches.
            half = candidate_count >> 1
            index = select_branchless(knots[u32(index + half)] <= number, index + half, index)
            candidate_count -= half
        dense_input = knot_inputs[index]
        if index + 1 < len(knots):
            fraction = max(number - knots[index], 0.0) / (knots[index + 1] - knots[index])
            dense_input += fraction * (knot_inputs[index + 1] - dense_input)
        dense[row], codes[row] = np.rint(dense_input), index + 1
