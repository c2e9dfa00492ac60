"""Elementwise operations that treat a value and its confidence limits alike."""

import numpy as np

from stateworth.array_types import BoolArray, FloatArray
from stateworth.numerics.intervals import IntervalEstimate, SamplingError


def slice_estimate(estimate: IntervalEstimate, indices: slice) -> IntervalEstimate:
    return IntervalEstimate(estimate.value[indices], estimate.low[indices], estimate.high[indices])


def select_estimate(
    mask: BoolArray, if_true: IntervalEstimate, if_false: IntervalEstimate
) -> IntervalEstimate:
    """Return the entries of `if_true` where `mask` is true, and those of `if_false` elsewhere."""
    return IntervalEstimate(*np.where(mask, if_true, if_false))


def widen_estimate(estimate: IntervalEstimate, other: IntervalEstimate) -> IntervalEstimate:
    """Return `estimate` with its intervals extended to include the non-NaN intervals of `other`."""
    is_null = np.isnan(estimate.value)
    low, high = np.fmin(estimate.low, other.low), np.fmax(estimate.high, other.high)
    return select_estimate(is_null, estimate, IntervalEstimate(estimate.value, low, high))


def widen_to_offsets(estimate: IntervalEstimate, value: FloatArray, offsets: FloatArray) -> IntervalEstimate:
    """Extend the limits to `value` + `offsets`, whose rows are low and high. An offset of 0 is ignored."""
    low, high = np.where(offsets == 0, np.nan, value + offsets)
    return widen_estimate(estimate, IntervalEstimate(value, low, high))


def subtract_estimates(left: IntervalEstimate, right: IntervalEstimate) -> IntervalEstimate:
    """Return `left` - `right` for independent estimates, by Newcombe's square-and-add method."""
    value = left.value - right.value
    return IntervalEstimate(
        value=value,
        low=value - np.hypot(left.value - left.low, right.high - right.value),
        high=value + np.hypot(left.high - left.value, right.value - right.low),
    )


def apply_variance_floor(
    error: SamplingError, min_variance: FloatArray, max_dof: FloatArray
) -> SamplingError:
    """Return `error` with a variance of at least `min_variance`, and at most `max_dof` degrees of freedom."""
    return error._replace(
        variance=np.maximum(error.variance, min_variance), dof=np.minimum(error.dof, max_dof)
    )


def clip_estimate(estimate: IntervalEstimate, value_range: FloatArray) -> IntervalEstimate:
    """Clip `estimate` to `value_range`, whose two rows are the minimum and the maximum of each entry."""
    minimum, maximum = value_range
    return IntervalEstimate(*np.clip(np.array(estimate), minimum, maximum))
