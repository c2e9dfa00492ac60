"""The tables that the plots of a fitted value function show."""

import numpy as np
import polars as pl

from stateworth.estimation.fitted.feature_model import FeatureModel
from stateworth.estimation.fitted.fitting import ValueFit
from stateworth.estimation.fitted.transitions import FeatureEpisodes, compute_lambda_returns, repeat_for_steps
from stateworth.numerics.intervals import SamplingError, compute_confidence_interval

_MAX_GRID_SIZE = 25
_GRID_LEVELS = np.linspace(0.01, 0.99, _MAX_GRID_SIZE)
_AVERAGED_ROW_COUNT = 256
_CALIBRATION_BIN_COUNT = 10
_MAX_CALIBRATION_STEP_COUNT = 500_000


def compute_partial_dependence(model: FeatureModel, sample: pl.DataFrame, name: str) -> pl.DataFrame:
    """Return the mean value of `sample` when the feature `name` is set to each of a grid of values.

    This is the partial dependence of Friedman (2001). The columns are feature_value and value. The grid has
    quantiles of a number or a date, or the most frequent categories.
    """
    column = sample[name].drop_nulls().alias("feature_value")
    if column.dtype in (pl.Boolean, pl.Enum):
        counts = column.value_counts().sort("count", "feature_value", descending=[True, False])
        grid = counts["feature_value"].head(_MAX_GRID_SIZE).sort()
    elif column.n_unique() > _MAX_GRID_SIZE:
        grid = column.sort()[(_GRID_LEVELS * len(column)).astype(int)].unique(maintain_order=True)
    else:
        grid = column.unique().sort()
    rows = sample[np.tile(np.arange(_AVERAGED_ROW_COUNT), len(grid))]
    rows = rows.with_columns(grid[np.arange(len(grid)).repeat(_AVERAGED_ROW_COUNT)].alias(name))
    values = model.predict_features(rows).value.reshape(len(grid), _AVERAGED_ROW_COUNT).mean(axis=1)
    is_category = isinstance(grid.dtype, pl.Enum)
    return pl.DataFrame([grid.cast(pl.String) if is_category else grid, pl.Series("value", values)])


def compute_calibration(fit: ValueFit, episodes: FeatureEpisodes) -> pl.DataFrame:
    """Return the mean out-of-fold value and the mean return in each decile of the value.

    The columns are value, mean_return, and the cluster-robust confidence limits low and high of mean_return.
    """
    transitions, row_values = fit.transitions, fit.out_of_fold.value
    steps = np.flatnonzero(episodes.is_logged)
    if len(steps) > _MAX_CALIBRATION_STEP_COUNT:
        steps = np.random.default_rng(0).choice(steps, _MAX_CALIBRATION_STEP_COUNT, replace=False)
    values, returns = (
        row_values[episodes.row[steps]],
        compute_lambda_returns(transitions, row_values, 1)[steps],
    )
    weight = repeat_for_steps(transitions, transitions.weight)[steps]
    cluster = repeat_for_steps(transitions, transitions.cluster)[steps]
    edges = np.quantile(values, np.arange(1, _CALIBRATION_BIN_COUNT) / _CALIBRATION_BIN_COUNT)
    bin_index = np.searchsorted(edges, values)
    rows = []
    for is_in_bin in (bin_index == index for index in np.unique(bin_index)):
        normalized_weight = weight[is_in_bin] / weight[is_in_bin].sum()
        mean_value, mean_return = (
            (normalized_weight * values[is_in_bin]).sum(),
            (normalized_weight * returns[is_in_bin]).sum(),
        )
        influences = np.bincount(cluster[is_in_bin], normalized_weight * (returns[is_in_bin] - mean_return))
        rows.append(
            (mean_value, mean_return, (influences**2 / transitions.copy_count[: len(influences)]).sum())
        )
    mean_values, mean_returns, variance = np.transpose(rows)
    error = SamplingError(
        variance, np.zeros(len(rows)), np.full(len(rows), transitions.independent_count - 1)
    )
    low, high = compute_confidence_interval(mean_returns, error, fit.value_function.level)
    return pl.DataFrame({"value": mean_values, "mean_return": mean_returns, "low": low, "high": high})


def build_example_episode(fit: ValueFit, episodes: FeatureEpisodes, constant_sum: float) -> pl.DataFrame:
    """Return step, out-of-fold value, low and high for the first episode of at least median length.

    In a two-player game, whose outcomes sum to `constant_sum`, every value is for the player who moves first.
    """
    lengths = np.add.reduceat(episodes.is_logged, episodes.offsets[:-1], dtype=np.int32)
    episode = np.argmax(lengths >= np.median(lengths))
    steps = slice(episodes.offsets[episode], episodes.offsets[episode + 1])
    changes_player = episodes.discount[steps] < 0
    is_opponent = (np.cumsum(changes_player) - changes_player) % 2 == 1
    value, low, high = (column[episodes.row[steps]] for column in fit.out_of_fold[:3])
    columns = np.where(is_opponent, constant_sum - np.array([value, high, low]), [value, low, high])
    table = pl.DataFrame(columns[:, episodes.is_logged[steps]], ["value", "low", "high"], orient="col")
    return table.fill_nan(None).with_row_index("step")
