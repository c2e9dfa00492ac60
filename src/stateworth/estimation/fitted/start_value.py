"""The expected return of a whole episode, under a fitted value function."""

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.estimation.calibration import MIN_UNIT_COUNT
from stateworth.estimation.fitted.fitting import ValueFit
from stateworth.estimation.fitted.transitions import FeatureEpisodes, compute_lambda_returns
from stateworth.numerics.intervals import SamplingError, compute_confidence_interval

# A bootstrap value is the out-of-fold value that completes the return of a truncated episode.
# If bootstrap values with an infinite limit have less than this mean weight in the returns, that limit is
# replaced by the most extreme observed return. Otherwise one unusual row would make the interval infinite.
_NEGLIGIBLE_UNBOUNDED_WEIGHT = 0.01


def estimate_start_value(fit: ValueFit, episodes: FeatureEpisodes) -> tuple[float, float, float]:
    """Return the expected return of an episode, and its lower and upper limits.

    The estimate is the mean return, where the out-of-fold value completes a truncated episode. The bias of
    the fit therefore affects only the truncated part. With too few episodes for a variance, the estimate and
    its limits are the weighted means of value, low and high over the first row of each episode.
    """
    predictions, scale, level = fit.out_of_fold, fit.value_function.return_scale, fit.value_function.level
    starts, weight = episodes.offsets[:-1], episodes.weight / episodes.weight.sum()
    cluster = fit.transitions.cluster[fit.transitions.is_last]
    copy_count = fit.transitions.copy_count
    unit_count = float(copy_count[np.unique(cluster)].sum())
    if min(unit_count, fit.value_function.independent_count) < MIN_UNIT_COUNT:
        value, low, high = (
            float((weight * column[episodes.row[starts]]).sum()) for column in predictions[:3]
        )
        return value, low, high

    returns = compute_lambda_returns(fit.transitions, predictions.value, 1)[starts]
    value = float((weight * returns).sum())
    if scale.min_observed == scale.max_observed:
        return value, np.nan, np.nan
    influences = np.bincount(cluster, weight * (returns - value), len(copy_count)) / copy_count
    square_sum, cube_sum = ((copy_count * influences**power).sum() for power in (2, 3))
    sampling_error = SamplingError(
        variance=np.array(square_sum * unit_count / (unit_count - 1)),
        cumulant_ratio=np.array(cube_sum / (square_sum or 1)),
        dof=np.array(unit_count - 1),
    )
    limits = np.array(compute_confidence_interval(np.array(value), sampling_error, level))
    # The rule of three, for a return that is rare or absent in the log.
    rare_margins = (
        np.abs([value - scale.min_observed, scale.max_observed - value]) * -np.log1p(-level) / unit_count
    )
    margins = np.hypot(
        np.maximum(np.abs(limits - value), rare_margins), _compute_bootstrap_margins(fit, episodes)
    )
    return value, max(value - margins[0], scale.min_return), min(value + margins[1], scale.max_return)


def _compute_bootstrap_margins(fit: ValueFit, episodes: FeatureEpisodes) -> FloatArray:
    """Return the decrease and the increase of the mean return if every bootstrap value is at its limit."""
    predictions, scale = fit.out_of_fold, fit.value_function.return_scale
    coefficient = np.multiply.reduceat(episodes.discount, episodes.offsets[:-1])
    coefficient *= episodes.weight / episodes.weight.sum()
    last_rows = episodes.next_row[episodes.offsets[1:] - 1][coefficient != 0]
    coefficient = coefficient[coefficient != 0]
    limits = np.array([predictions.low[last_rows], predictions.high[last_rows]])
    for limit, extreme in zip(limits, (scale.min_observed, scale.max_observed), strict=True):
        if np.abs(coefficient[np.isinf(limit)]).sum() < _NEGLIGIBLE_UNBOUNDED_WEIGHT:
            limit[np.isinf(limit)] = extreme
    changes = coefficient * (limits - predictions.value[last_rows])
    return np.abs([changes.min(axis=0).sum(), changes.max(axis=0).sum()])
