"""The range and the scale of the returns, which determine how a network's output maps to a value."""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.errors import InputError
from stateworth.estimation.fitted.transitions import Transitions, compute_lambda_returns, compute_step_mean

_MAX_CLOSURE_ITERATION_COUNT = 3
_MAX_EXPONENT = 20.0  # The squared gradient remains finite in float32.
_ROUNDING_TOLERANCE = 1e-9  # Returns whose relative difference is smaller are equal.


class ReturnScale(NamedTuple):
    """The map from a network's output y to a value.

    The value is `offset + scale * g(y)`, clipped to `min_value` and `max_value`. The inverse link g is:

    - the sigmoid, if `is_logistic`;
    - (exp(k * y) - 1) / k, if all rewards have one sign, where k = `curvature`. As in Poisson regression, the
      effects of the features then multiply, and the rows with small values, and less noise, have more weight;
    - the identity otherwise.

    Attributes:
        is_logistic: Whether the return is a final outcome in a bounded range, such as a win flag.
        offset: The additive constant in `offset + scale * g(y)`.
        scale: The multiplier in `offset + scale * g(y)`.
        mean: The value of the constant model.
        min_value: The least value to predict. If no episode is truncated, it is the least observed return.
        max_value: The greatest value to predict.
        min_return: The least return that the observed rewards allow, which limits intervals. It may be -inf.
        max_return: The greatest such return. It may be inf.
        min_observed: The least return of a step. If all returns are equal, it is at most 0.
        max_observed: The greatest return of a step. If all returns are equal, it is at least 0.
        curvature: `scale / mean` for the exponential link, so that the value tends to 0. Otherwise it is 0.
    """

    is_logistic: bool
    offset: float
    scale: float
    mean: float
    min_value: float
    max_value: float
    min_return: float
    max_return: float
    min_observed: float
    max_observed: float
    curvature: float = 0.0


def fit_return_scale(transitions: Transitions, row_count: int) -> tuple[ReturnScale, FloatArray]:
    """Return the scale of the returns, and the return of the first step of each segment.

    In those returns, the value after truncation is that of the constant model.

    Raises:
        InputError: If no episode terminates and nothing is discounted, so that no value is determined.
    """
    if np.abs(transitions.discount).min() == 1:
        raise InputError(
            "No episode of the log terminates, so with `gamma=1` the values are undetermined. "
            "Pass a `gamma` below 1, or `cut_off='end'` if the episodes are complete."
        )
    # A return is linear in the constant c that follows truncation: G = observed + c * coefficient.
    observed = compute_lambda_returns(transitions, np.zeros(row_count), 1)
    coefficient = compute_lambda_returns(transitions, np.ones(row_count), 1) - observed
    is_complete = not transitions.is_truncated.any()
    outcome_range = _find_outcome_range(transitions)
    min_return, max_return = outcome_range or _bound_cumulative_returns(transitions)
    min_value, max_value = (observed.min(), observed.max()) if is_complete else (min_return, max_return)
    observed_fraction = max(1 - compute_step_mean(transitions, coefficient), 1e-12)
    mean = float(np.clip(compute_step_mean(transitions, observed) / observed_fraction, min_value, max_value))
    returns = observed + mean * coefficient
    min_observed, max_observed = float(returns.min()), float(returns.max())
    is_logistic = outcome_range is not None and min_return < mean < max_return
    curvature = 0.0
    if max_observed - min_observed <= _ROUNDING_TOLERANCE * abs(mean):
        # All observed returns are equal, which gives no range, so extend the range to include 0.
        min_observed, max_observed = min(mean, 0), max(mean, 0)
        min_return, max_return = min(min_return, 0), max(max_return, 0)
        is_logistic, offset, scale, min_value, max_value = False, mean, abs(mean) or 1.0, mean, mean
    elif is_logistic:
        offset, scale = min_return, max_return - min_return
    else:
        offset, scale = mean, compute_step_mean(transitions, (returns - mean) ** 2) ** 0.5 or 1.0
        if mean != 0 and (min_return >= 0 or max_return <= 0):
            scale = min(scale, abs(mean))  # With rare rewards, exp(k * y) would be too sensitive to y.
            curvature = scale / mean
    ranges = min_value, max_value, min_return, max_return, min_observed, max_observed
    numbers = map(float, (offset, scale, mean, *ranges, curvature))
    return ReturnScale(bool(is_logistic), *numbers), returns[transitions.offsets[:-1]]


def _find_outcome_range(transitions: Transitions) -> tuple[float, float] | None:
    """Return a range of returns that contains the final rewards, or None if none is found.

    The range is closed under G -> reward + discount * G for every step. Such a range exists if rewards do not
    accumulate: the return is the final reward, possibly discounted or negated.
    """
    reward, discount = transitions.reward, transitions.discount
    final_rewards = reward[discount == 0]
    if len(final_rewards) == 0:
        return None
    for extra_bounds in ([], [0.0]):  # Discounting moves a return toward 0, which it never reaches.
        bounds = [final_rewards.min(), final_rewards.max(), *extra_bounds]
        for _ in range(_MAX_CLOSURE_ITERATION_COUNT):
            low, high = min(bounds), max(bounds)
            for bound in (low, high):
                returns = reward + discount * bound
                bounds += [returns.min(), returns.max()]
            if max(bounds) - min(bounds) <= (high - low) * (1 + 1e-12):
                return low, high
    return None


def _bound_cumulative_returns(transitions: Transitions) -> tuple[float, float]:
    """Return a range that contains 0 and each reward / (1 - |discount|), the return of repeating a step."""
    reward, discount = transitions.reward, transitions.discount
    with np.errstate(divide="ignore"):
        limits = np.divide(reward, 1 - np.abs(discount), out=np.zeros(len(reward)), where=reward != 0)
    low, high = min(limits.min(), 0.0), max(limits.max(), 0.0)
    return (min(low, -high), max(high, -low)) if discount.min() < 0 else (low, high)


def convert_output_to_value(output: float, return_scale: ReturnScale) -> float:
    """Return the value for a network's `output`, before clipping. It works in kernels and in Python."""
    g, k = output, return_scale.curvature
    if return_scale.is_logistic:
        g = 1 / (1 + np.exp(-output))
    elif k != 0:
        g = (np.exp(min(k * output, _MAX_EXPONENT)) - 1) / k
    return return_scale.offset + return_scale.scale * g
