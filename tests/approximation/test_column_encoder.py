import numpy as np
import polars as pl
import pytest

from stateworth.approximation.column_encoder import DENSE_RESOLUTION, MAX_CATEGORY_COUNT, fit_column_encoder


def fit_all_rows(frame):
    return fit_column_encoder(frame, np.ones(frame.height, bool))


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_encoder_standardizes_numbers_at_any_scale(scale):
    numbers = np.random.default_rng(0).uniform(5, 9, 2000)
    _, encoded = fit_all_rows(pl.DataFrame({"x": numbers * scale}))
    expected = (numbers - numbers.mean()) / numbers.std()
    np.testing.assert_allclose(encoded.dense[:, 0] * DENSE_RESOLUTION, expected, atol=0.01)


def test_encoder_compresses_skewed_numbers():
    logarithms = np.random.default_rng(0).normal(0, 3, 2000)
    _, encoded = fit_all_rows(pl.DataFrame({"x": np.exp(logarithms)}))
    assert np.corrcoef(encoded.dense[:, 0], logarithms)[0, 1] > 0.95


def test_encoder_gives_missing_values_code_zero():
    frame = pl.DataFrame({"x": [1, None, np.nan, np.inf, 2], "c": ["b", None, "a", "b", ""]}, strict=False)
    encoder, _ = fit_all_rows(frame)
    encoded = encoder.encode_rows(frame)
    assert encoded.codes.T.tolist() == [[1, 0, 0, 0, 2], [1, 0, 3, 1, 2]]
    assert not encoded.is_outlier.any()


def test_encoder_flags_rows_unlike_training_rows():
    numbers = np.linspace(0, 1, 100)
    encoder, _ = fit_all_rows(pl.DataFrame({"x": numbers, "y": numbers, "c": "a"}))
    rows = [(0.5, 0.5, "a"), (9, 9, "a"), (0, 1, "a"), (0.5, 0.5, "b"), (None, 0.5, "a"), (0.5, 0.5, None)]
    frame = pl.DataFrame(rows, {"x": pl.Float64, "y": pl.Float64, "c": pl.String}, orient="row")
    assert encoder.encode_rows(frame).is_outlier.tolist() == [False, True, True, True, True, True]


def test_encoder_pools_rarest_categories():
    frame = pl.DataFrame({"c": [f"{index:05}" for index in range(MAX_CATEGORY_COUNT + 10)]})
    encoder, encoded = fit_all_rows(frame)
    assert encoded.codes.max() == encoder.columns[0].code_count - 1 == MAX_CATEGORY_COUNT + 1
    assert not encoded.is_outlier.any()


def test_encoder_learns_from_training_rows_only():
    frame = pl.DataFrame({"x": [1.0, 2, 3, 50, None, 2], "c": [*"aabaa", "z"]})
    _, encoded = fit_column_encoder(frame, np.arange(6) < 3)
    assert encoded.is_outlier.tolist() == [False] * 3 + [True] * 3


def test_long_tail_widens_range_of_ordinary_numbers():
    numbers = np.random.default_rng(0).exponential(size=10_000)
    encoder, _ = fit_column_encoder(pl.DataFrame({"x": numbers}), np.ones(len(numbers), bool))
    _, _, is_outlier = encoder.columns[0].encode_series(pl.Series([1.3, 3, -0.3]) * numbers.max())
    assert is_outlier.tolist() == [False, True, True]
