"""Confidence limits for fitted values that depend on steps beyond the longest observed episodes.

The *extrapolated weight* w of a row is the expected weight, in its return, of the steps beyond those
episodes. The log has no data to validate the model on those steps. An additional network predicts w. If w
exceeds a threshold, each limit becomes the worst-case bound of Manski (1989): (1 - w) * limit + w * the most
extreme feasible return.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.approximation.column_encoder import EncodedRows
from stateworth.array_types import BoolArray, FloatArray
from stateworth.estimation.calibration import DRIFT_TEST_SIZE, MIN_EXTRAPOLATED_WEIGHT, MIN_UNIT_COUNT
from stateworth.estimation.fitted.networks import NetworkPredictor
from stateworth.estimation.fitted.return_scale import ReturnScale
from stateworth.estimation.fitted.training import TrainingData, count_blocks, train_network
from stateworth.estimation.fitted.transitions import (
    FeatureEpisodes,
    Transitions,
    compute_lambda_returns,
    compute_step_mean,
    sum_by_cluster,
)

WEIGHT_SCALE = ReturnScale(True, 0.0, 1.0, 0.5, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0)  # A sigmoid from 0 to 1.

# The threshold of w if the TD errors have no linear trend in the step index. With a trend, or if waiting
# times are censored, the threshold is `MIN_EXTRAPOLATED_WEIGHT`.
_THRESHOLD_WITHOUT_TREND = 0.5
_NEGLIGIBLE_MEAN_WEIGHT = 1e-3


class Extrapolation(NamedTuple):
    """The network that predicts the extrapolated weight, and the weight above which limits are worst-case."""

    weight_predictor: NetworkPredictor
    threshold: float


def fit_extrapolation(
    data: TrainingData,
    episodes: FeatureEpisodes,
    candidate_weights: FloatArray,
    candidate_values: FloatArray,
    gamma: float,
    rng: np.random.Generator,
) -> Extrapolation | None:
    """Return the predictor of w and its threshold, or None if the mean of w is negligible.

    Args:
        data: The training data of the fit.
        episodes: The episodes of `data`.
        candidate_weights: The weight of each lambda.
        candidate_values: For each lambda, the out-of-fold value of each feature row.
        gamma: The discount factor.
        rng: The source of randomness for training.
    """
    if not episodes.is_truncated.any():
        return None
    # w is the value function of a problem whose only reward is at truncation.
    last_steps = episodes.offsets[1:] - 1
    reward, discount = np.zeros(len(episodes.row)), np.abs(episodes.discount)
    reward[last_steps] = discount[last_steps] * _compute_extrapolated_fractions(episodes, gamma)
    discount[last_steps] = 0
    transitions = data.transitions._replace(reward=reward, discount=discount)
    weights = compute_lambda_returns(transitions, np.zeros(len(data.encoded.codes)), 1)
    mean_weight = compute_step_mean(transitions, weights)
    if mean_weight < _NEGLIGIBLE_MEAN_WEIGHT:
        return None
    scale = WEIGHT_SCALE._replace(mean=min(mean_weight, 1 - _NEGLIGIBLE_MEAN_WEIGHT))
    weight_data = TrainingData(
        transitions, data.encoded, data.layout, scale, weights[transitions.offsets[:-1]]
    )
    with progress.track_task("Measuring extrapolation", count_blocks(transitions)) as report_progress:
        predictor = train_network(weight_data, 1, rng, report_progress)
    values = np.einsum("c,cr->r", candidate_weights, candidate_values)
    is_stationary = episodes.first_wait_row is None and not _has_td_error_trend(
        data.transitions, episodes, values
    )
    return Extrapolation(predictor, _THRESHOLD_WITHOUT_TREND if is_stationary else MIN_EXTRAPOLATED_WEIGHT)


def _compute_extrapolated_fractions(episodes: FeatureEpisodes, gamma: float) -> FloatArray:
    """Return, for each episode, the fraction of its bootstrap value that is beyond the longest episodes.

    The fraction is min(gamma^(T - L) S(T) / S(L), 1), as in `estimation.extrapolation`. L is the number of
    states that the episode entered or, if waiting times are censored, its duration. S is the Kaplan-Meier
    survival function of L, and T is the largest L with at least `MIN_UNIT_COUNT` episodes at risk.
    """
    if episodes.first_wait_row is None:
        lengths = np.diff(episodes.offsets) + episodes.is_truncated
    else:
        lengths, gamma = np.abs(np.add.reduceat(episodes.reward, episodes.offsets[:-1])), 1
    distinct_lengths, index = np.unique(lengths, return_inverse=True)
    at_risk = np.bincount(index, episodes.weight)[::-1].cumsum()[::-1]
    survival = np.cumprod(1 - np.bincount(index, episodes.weight * ~episodes.is_truncated) / at_risk)
    max_length_index = max(int(np.count_nonzero(at_risk >= MIN_UNIT_COUNT)) - 1, 0)
    fraction = np.ones(len(survival))
    fraction[:max_length_index] = (
        gamma ** (distinct_lengths[max_length_index] - distinct_lengths[:max_length_index])
        * survival[max_length_index]
        / survival[:max_length_index]
    )
    return fraction[index]


def _has_td_error_trend(transitions: Transitions, episodes: FeatureEpisodes, values: FloatArray) -> bool:
    """Return whether the TD errors of `values` have a significant linear trend in the index of the step."""
    lengths = np.diff(episodes.offsets)
    step_index = np.arange(len(episodes.row)) - np.repeat(episodes.offsets[:-1], lengths)
    # In a log of events with a time limit, the only steps at the limit are terminations.
    is_tested = step_index < lengths[episodes.is_truncated].max()
    tested_fraction = compute_step_mean(transitions, is_tested)
    products = is_tested.astype(float)
    for factor in (step_index, compute_lambda_returns(transitions, values, 0) - values[episodes.row]):
        products *= factor - compute_step_mean(transitions, factor * is_tested) / tested_fraction
    scores = sum_by_cluster(transitions, products)
    standard_error = np.sqrt((scores**2 / transitions.copy_count).sum())
    return bool(abs(scores.sum()) > -NormalDist().inv_cdf(DRIFT_TEST_SIZE / 2) * standard_error)


def apply_worst_case_bounds(
    extrapolation: Extrapolation, encoded: EncodedRows, scale: ReturnScale, limits: FloatArray
) -> BoolArray:
    """Widen `limits`, which has the shape (2, row count), and return whether each row was affected."""
    weight = extrapolation.weight_predictor.predict(encoded)
    is_affected = weight > extrapolation.threshold
    for limit, bound in zip(limits, (scale.min_return, scale.max_return), strict=True):
        limit[is_affected] = bound if np.isinf(bound) else (limit + weight * (bound - limit))[is_affected]
    return is_affected
