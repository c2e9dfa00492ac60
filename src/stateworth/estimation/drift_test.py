"""A score test for *drift*: a trend in rewards or termination rates with the step index, given the state.

If the state is Markov, the distribution of a step depends on its state, and not on its index t in the
episode. The test regresses three *responses* on t, with an intercept for each state:

- the TD error, reward + gamma V(next state) - V(state);
- the reward;
- -V(state) if the step terminates, and otherwise 0.

Each response is signed so that a positive trend means that the model underestimates the value of late steps.
The score of a response is U = sum of (response - the state's mean response) * (t - the state's mean t). The
variance of U is the sum of the squared scores of the clusters, or of the episodes if there are no clusters.
"""

import operator
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.estimation.calibration import DRIFT_TEST_SIZE, MIN_UNIT_COUNT
from stateworth.estimation.sufficient_statistics import SufficientStatistics
from stateworth.logs.clusters import get_cluster_offsets
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, KernelColumns, get_kernel_columns
from stateworth.numerics.arrays import divide_or_default
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.kernel_inputs import as_readonly_inputs

_RESPONSE_COUNT = 3

# The columns of an array `state_sums` or `state_means` are the responses, followed by these.
_STEP_INDEX, _STEP_COUNT = _RESPONSE_COUNT, _RESPONSE_COUNT + 1

# An array `score_sums` has the axes (group, response, quantity), with these quantities.
_QUANTITIES = _SCORE, _UNIT_SQUARES, _STEP_SQUARES, _MAGNITUDE, _INDEX_SQUARES = range(5)

_ROUNDING_TOLERANCE = 1e-8  # A score below this fraction of the magnitude of its terms is rounding error.


class DriftEstimate(NamedTuple):
    """The trend along the episodes of each group.

    Attributes:
        rejected_sides: Whether there is a significant negative and positive trend, with shape (2, groups).
        slope: The least-squares slope of the TD error on t, or 0 if t does not vary within any state.
        standard_error: The standard error of `slope`.
        mean_step_index: The mean t of the steps in the regression.
    """

    rejected_sides: BoolArray
    slope: FloatArray
    standard_error: FloatArray
    mean_step_index: FloatArray


class _PassConfig(NamedTuple):
    node_group: IntArray
    step_limits: IntArray
    V: FloatArray
    gamma: float


def run_drift_test(
    dataset: EpisodeDataset,
    statistics: SufficientStatistics,
    V: FloatArray,
    step_limits: IntArray,
    gamma: float,
) -> DriftEstimate:
    """Estimate and test the trend of each group.

    Args:
        dataset: The episodes, grouped by cluster.
        statistics: The result of the first pass over `dataset`.
        V: The batch TD value of each node.
        step_limits: For each group, the number of steps to use from the start of each episode. In a log of
            events, the last row of a truncated episode is not a step, so the only steps at a time limit are
            terminations. The limit must exclude them.
        gamma: The discount factor.
    """
    config = _PassConfig(dataset.node_group, step_limits, V, gamma)
    result_bytes = V.nbytes * (_STEP_COUNT + 1)
    state_sums = dataset.map_reduce(
        partial(_sum_responses, config), operator.add, result_bytes, "Averaging steps"
    )
    state_means = np.nan_to_num(state_sums / state_sums[:, [_STEP_COUNT]])
    score_sums = dataset.map_reduce(
        partial(_sum_scores, config, state_means), operator.add, result_bytes, "Testing for drift"
    )
    score, unit_squares, step_squares, magnitude, index_squares = score_sums.T

    # The variance between a few episodes is unreliable, so such a group sums the squared terms of its steps.
    # That is valid because the terms of U are uncorrelated if the state is Markov.
    has_few_episodes = statistics.episode_counts[dataset.state_count :] < MIN_UNIT_COUNT
    variance = np.where(has_few_episodes, step_squares, unit_squares)
    critical_z = -NormalDist().inv_cdf(DRIFT_TEST_SIZE / (2 * _RESPONSE_COUNT))  # Bonferroni
    threshold = np.maximum(critical_z * np.sqrt(variance), _ROUNDING_TOLERANCE * magnitude)
    td_error_score = np.where(abs(score[0]) > _ROUNDING_TOLERANCE * magnitude[0], score[0], 0)
    return DriftEstimate(
        rejected_sides=np.array([(score < -threshold).any(axis=0), (score > threshold).any(axis=0)]),
        slope=divide_or_default(td_error_score, index_squares[0]),
        standard_error=divide_or_default(np.sqrt(variance[0]), index_squares[0]),
        mean_step_index=divide_or_default(
            np.bincount(config.node_group, state_sums[:, _STEP_INDEX]),
            np.bincount(config.node_group, state_sums[:, _STEP_COUNT]),
        ),
    )


def _sum_responses(config: _PassConfig, partitions: IndexedPartitions) -> FloatArray:
    state_sums = np.zeros((len(config.V), _STEP_COUNT + 1))
    for _, episodes in partitions:
        _accumulate_responses(get_kernel_columns(episodes), _as_kernel_config(config), state_sums)
    return state_sums


def _sum_scores(config: _PassConfig, state_means: FloatArray, partitions: IndexedPartitions) -> FloatArray:
    group_count = len(config.step_limits)
    score_sums = np.zeros((group_count, _RESPONSE_COUNT, len(_QUANTITIES)))
    unit_scores = np.zeros((group_count, _RESPONSE_COUNT))
    for _, episodes in partitions:
        _accumulate_scores(
            get_kernel_columns(episodes),
            _as_kernel_config(config),
            *as_readonly_inputs(get_cluster_offsets(episodes), state_means),
            episodes.cluster_hash is not None,
            unit_scores,
            score_sums,
        )
    return score_sums


def _as_kernel_config(config: _PassConfig) -> _PassConfig:
    node_group, step_limits, V = as_readonly_inputs(config.node_group, config.step_limits, config.V)
    return _PassConfig(node_group, step_limits, V, config.gamma)


def _compute_responses(episodes: KernelColumns, config: _PassConfig, step: int) -> tuple[float, float, float]:
    R, value = episodes.reward[step], config.V[episodes.state[step]]
    if episodes.terminated[step]:
        return R - value, R, -value
    return R + config.gamma * config.V[episodes.next_state[step]] - value, R, 0.0


@nonallocating_kernel
def _accumulate_responses(episodes: KernelColumns, config: _PassConfig, state_sums: FloatArray) -> None:
    for episode_index in range(len(episodes.weight)):
        weight = episodes.weight[episode_index]
        first_step = episodes.offsets[episode_index]
        step_limit = config.step_limits[config.node_group[episodes.state[first_step]]]
        for t in range(min(episodes.offsets[episode_index + 1] - first_step, step_limit)):
            S = episodes.state[first_step + t]
            responses = _compute_responses(episodes, config, first_step + t)
            for response_index in range(_RESPONSE_COUNT):
                state_sums[S, response_index] += weight * responses[response_index]
            state_sums[S, _STEP_INDEX] += weight * t
            state_sums[S, _STEP_COUNT] += weight


@nonallocating_kernel
def _accumulate_scores(
    episodes: KernelColumns,
    config: _PassConfig,
    cluster_offsets: IntArray,
    state_means: FloatArray,
    has_clusters: bool,
    unit_scores: FloatArray,
    score_sums: FloatArray,
) -> None:
    """Add `episodes` to `score_sums`. `unit_scores` is a workspace, which is all zeros between clusters."""
    for cluster_index in range(len(cluster_offsets) - 1):
        episode_indices = range(cluster_offsets[cluster_index], cluster_offsets[cluster_index + 1])
        for episode_index in episode_indices:
            weight = episodes.weight[episode_index]
            first_step = episodes.offsets[episode_index]
            group_index = config.node_group[episodes.state[first_step]]
            length = episodes.offsets[episode_index + 1] - first_step
            for t in range(min(length, config.step_limits[group_index])):
                S = episodes.state[first_step + t]
                centered_index = t - state_means[S, _STEP_INDEX]
                responses = _compute_responses(episodes, config, first_step + t)
                magnitude = weight * t * (abs(episodes.reward[first_step + t]) + abs(config.V[S]))
                for response_index in range(_RESPONSE_COUNT):
                    term = (responses[response_index] - state_means[S, response_index]) * centered_index
                    unit_scores[group_index, response_index] += weight * term
                    score_sums[group_index, response_index, _STEP_SQUARES] += weight * term * term
                    score_sums[group_index, response_index, _MAGNITUDE] += magnitude
                    score_sums[group_index, response_index, _INDEX_SQUARES] += weight * centered_index**2

        # A cluster may span several groups. Resetting a group's score makes its other episodes add 0.
        for episode_index in episode_indices:
            group_index = config.node_group[episodes.state[episodes.offsets[episode_index]]]
            # Without clusters, the copies of a weighted episode are independent units.
            unit_count = 1.0 if has_clusters else episodes.weight[episode_index]
            for response_index in range(_RESPONSE_COUNT):
                score = unit_scores[group_index, response_index]
                if score != 0:
                    score_sums[group_index, response_index, _SCORE] += score
                    score_sums[group_index, response_index, _UNIT_SQUARES] += score * score / unit_count
                    unit_scores[group_index, response_index] = 0.0
