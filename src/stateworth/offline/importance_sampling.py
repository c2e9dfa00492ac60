"""Weighted importance sampling (WIS): the values of a target policy from the logged returns, with no model.

The return G from an episode's first visit to a state has the weight w, the product of pi(a | s) / mu(a | s)
over the remaining steps. Then

    value = sum(w G) / sum(w)
    variance = sum(w^2 (G - value)^2) / sum(w)^2
    effective sample size = sum(w)^2 / sum(w^2)

In a log with clusters, the terms w (G - value) of each cluster are summed before they are squared.

WIS does not require the Markov property, but has a much higher variance than the model-based estimate.

The weights have an expected value of 1. If their mean is lower, the *missing weight* 1 - mean(w) estimates
the probability of the episodes, mostly long ones, that the target policy generates and the log lacks. The
interval allows those episodes to have any observed return.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.episodes import Episodes, TruncationMode, get_episode_weights
from stateworth.estimation.calibration import PRIOR_EPISODE_COUNT
from stateworth.logs.clusters import get_cluster_offsets
from stateworth.logs.dataset import IndexedPartitions, KernelColumns, get_kernel_columns
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import IntervalEstimate, SamplingError
from stateworth.offline.calibration import MAX_UNIT_RANGE_VARIANCE
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.intervals import select_estimate, widen_estimate
from stateworth.offline.model_based import ModelBasedEstimate
from stateworth.offline.propensity_weights import MIN_PROPENSITY
from stateworth.offline.rare_outcomes import build_tail_adjusted_estimate
from stateworth.offline.steps import PairIndex, iter_episodes
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.kernel_inputs import as_readonly_inputs

# The power of w in each row of `_ScaledSums.sums`.
_WEIGHT_EXPONENTS = np.array([[1], [1], [2], [2], [2], [2]])
_RESULT_BYTES_PER_NODE = 56  # The seven floats of `_ScaledSums`.
_MIN_LOG_SCALE = -1e300  # It replaces log(0), because subtracting -inf from -inf would give NaN.
_MAX_LOG_SCALE = 600  # exp() overflows above 709.


class ImportanceSamplingEstimate(NamedTuple):
    """The estimate for each node: the states, followed by one start node for each group."""

    value: FloatArray  # NaN if every episode has a weight of 0.
    error: SamplingError
    effective_sample_size: FloatArray
    max_loss: FloatArray  # The decrease in value if the missing weight belongs to the lowest observed return.
    max_gain: FloatArray  # The increase in value if that weight belongs to the highest observed return.


class _WeightingConfig(NamedTuple):
    pair_index: PairIndex
    target_policy: FloatArray  # per pair
    behavior_policy: FloatArray  # per pair
    bootstrap_values: FloatArray  # per state
    node_group: IntArray
    gamma: float
    truncation_mode: TruncationMode


class _ScaledSums(NamedTuple):
    """Sums in which each weight is divided by exp(`log_scale`), because long products overflow.

    The rows of `sums` are the sums over episodes of w, w G and w^2, and the sums over clusters of A^2, A B
    and B^2. Here A and B are the sums of w and w G in one cluster, which is one episode by default.
    """

    log_scale: FloatArray  # per column: the logarithm of its largest weight
    sums: FloatArray


def estimate_weighted_importance(
    data: OfflineDataset, target_policy: FloatArray, bootstrap_values: FloatArray
) -> ImportanceSamplingEstimate:
    """Estimate the values of a target policy by first-visit weighted importance sampling.

    Args:
        data: The log. mu is its propensity column or, if it has none, the empirical action frequencies.
        target_policy: pi(a | s) for each pair of `data.mdp`.
        bootstrap_values: The value of each state, which completes the return of a truncated episode.

    Returns:
        The value, sampling error and effective sample size of each node.
    """
    mdp = data.mdp
    statistics = data.behavior_fit.statistics
    node_group = data.dataset.node_group
    config = _WeightingConfig(
        pair_index=PairIndex(mdp.pair_codes, mdp.action_count),
        target_policy=target_policy,
        behavior_policy=mdp.behavior_policy,
        bootstrap_values=bootstrap_values,
        node_group=node_group,
        gamma=mdp.gamma,
        truncation_mode=data.truncation_mode,
    )
    result_bytes = _RESULT_BYTES_PER_NODE * len(node_group)
    totals = data.dataset.map_reduce(
        partial(_sum_partitions, config), _merge_sums, result_bytes, "Computing importance weights"
    )
    sum_w, sum_wG, sum_w2, sum_A2, sum_AB, sum_B2 = totals.sums

    value = divide_or_default(sum_wG, sum_w, np.nan)
    sample_size = divide_or_default(sum_w**2, sum_w2)
    squared_residual_sum = np.maximum(sum_B2 - 2 * value * sum_AB + value**2 * sum_A2, 0)
    variance = divide_or_default(squared_residual_sum, sum_w**2)
    dof = sample_size
    if data.dataset.is_grouped_by_cluster:
        dof = np.maximum(divide_or_default(sum_w**2, sum_A2) - 1, 1)
        variance *= (dof + 1) / dof

    # A few episodes with large weights can have similar returns by coincidence. Pseudo-episodes with the
    # variance (max_return - min_return)^2 / 4 keep the width of the interval from approaching 0.
    min_return, max_return = statistics.observed_range[:, node_group]
    prior_squares = PRIOR_EPISODE_COUNT * (max_return - min_return) ** 2 * MAX_UNIT_RANGE_VARIANCE
    variance += divide_or_default(prior_squares, sample_size * (sample_size + PRIOR_EPISODE_COUNT))

    total_weight = sum_w * np.exp(np.minimum(totals.log_scale, _MAX_LOG_SCALE))
    missing_weight = 1 - np.minimum(divide_or_default(total_weight, statistics.episode_counts), 1)
    return ImportanceSamplingEstimate(
        value=value,
        error=SamplingError(variance, cumulant_ratio=0 * variance, dof=dof),
        effective_sample_size=sample_size,
        max_loss=missing_weight * np.maximum(value - min_return, 0),
        max_gain=missing_weight * np.maximum(max_return - value, 0),
    )


def build_wis_intervals(
    data: OfflineDataset, wis: ImportanceSamplingEstimate, model: ModelBasedEstimate
) -> IntervalEstimate:
    """Return the WIS values, widened by the larger of the missing-weight and unsupported-step bounds.

    The sums of WIS have no third moment, so the skewness correction uses the `cumulant_ratio` of `model`. In
    a group that extrapolates, the returns consist largely of bootstrap values from `model`, so the intervals
    also include those of `model`.
    """
    node_group = data.dataset.node_group
    # If WIS has the smaller variance, `cumulant_ratio` is scaled down to keep the skewness of `model`.
    std_ratio = np.sqrt(divide_or_default(wis.error.variance, model.node_error.variance)).clip(max=1)
    error = wis.error._replace(cumulant_ratio=model.node_error.cumulant_ratio * std_ratio)
    estimate = build_tail_adjusted_estimate(data, wis.value, error, wis.effective_sample_size, node_group)
    gap = model.node_gap._replace(
        max_loss=np.fmax(model.node_gap.max_loss, wis.max_loss),
        max_gain=np.fmax(model.node_gap.max_gain, wis.max_gain),
    )
    estimate = gap.widen_limits(estimate, data.limit_range[:, node_group])
    widened = widen_estimate(estimate, model.node_values)
    return select_estimate(data.is_extrapolated[node_group], widened, estimate)


def compute_returns(episodes: Episodes, bootstrap_values: FloatArray, gamma: float) -> FloatArray:
    """Return the return from each step. A truncated episode is completed with `bootstrap_values`."""
    returns, _ = _scan_episodes(episodes, bootstrap_values, gamma, np.zeros(len(episodes.state)))
    return returns


def _sum_partitions(config: _WeightingConfig, partitions: IndexedPartitions) -> _ScaledSums:
    partition_sums = map(partial(_sum_episodes, config), iter_episodes(partitions, config.truncation_mode))
    return reduce(_merge_sums, partition_sums)


def _sum_episodes(config: _WeightingConfig, episodes: Episodes) -> _ScaledSums:
    state_count = len(config.bootstrap_values)
    pair_indices = config.pair_index.find_pairs(episodes)
    propensity = config.behavior_policy[pair_indices] if episodes.propensity is None else episodes.propensity
    with np.errstate(divide="ignore"):  # A probability of 0 has a log ratio of -inf.
        log_weights = np.log(config.target_policy[pair_indices] / np.maximum(propensity, MIN_PROPENSITY))

    returns, is_first_visit = _scan_episodes(episodes, config.bootstrap_values, config.gamma, log_weights)

    # Each first visit is a sample for its state. Each first step is also a sample for its group's start node.
    visit_steps = np.flatnonzero(is_first_visit)
    start_steps = episodes.offsets[:-1]
    start_nodes = state_count + config.node_group[episodes.state[start_steps]]
    sample_nodes = np.concatenate([episodes.state[visit_steps], start_nodes])
    sample_steps = np.concatenate([visit_steps, start_steps])

    lengths = np.diff(episodes.offsets)
    frequency_weights = np.repeat(get_episode_weights(episodes), lengths)[sample_steps]
    G = returns[sample_steps]
    # Each sample is scaled by its own weight, so w = 1 in its terms.
    ones = np.ones(len(G))
    terms = _ScaledSums(
        log_weights[sample_steps], frequency_weights * np.array([ones, G, ones, ones, G, G**2])
    )
    node_count = len(config.node_group)
    if episodes.cluster_hash is not None:
        cluster_lengths = np.diff(episodes.offsets[get_cluster_offsets(episodes)])
        sample_clusters = np.repeat(np.arange(len(cluster_lengths)), cluster_lengths)[sample_steps]
        codes, code_indices = np.unique(sample_clusters * node_count + sample_nodes, return_inverse=True)
        terms = _sum_by_node(code_indices, terms, len(codes))
        A, B = terms.sums[:2]
        terms.sums[3:] = A**2, A * B, B**2
        sample_nodes = codes % node_count
    return _sum_by_node(sample_nodes, terms, node_count)


def _scan_episodes(
    episodes: Episodes, bootstrap_values: FloatArray, gamma: float, log_weights: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Return each step's return and whether it is a first visit. `log_weights` becomes its suffix sums."""
    latest_episode = np.full(len(bootstrap_values), -1)
    returns = np.empty(len(episodes.state))
    is_first_visit = np.empty(len(episodes.state), bool)
    (bootstrap_values,) = as_readonly_inputs(bootstrap_values)
    _compute_returns_and_weights(
        get_kernel_columns(episodes),
        bootstrap_values,
        gamma,
        latest_episode,
        log_weights,
        returns,
        is_first_visit,
    )
    return returns, is_first_visit


@nonallocating_kernel
def _compute_returns_and_weights(
    columns: KernelColumns,
    bootstrap_values: FloatArray,
    gamma: float,
    latest_episode: IntArray,
    log_weights: FloatArray,
    returns: FloatArray,
    is_first_visit: BoolArray,
) -> None:
    """Fill `returns` and `is_first_visit`, and replace `log_weights` by its suffix sums in each episode.

    `latest_episode` must be -1 for each state. It records the last episode that visited the state.
    """
    state = columns.state
    reward = columns.reward
    offsets = columns.offsets
    for episode_index in range(len(offsets) - 1):
        first_step = offsets[episode_index]
        last_step = offsets[episode_index + 1] - 1
        for t in range(first_step, last_step + 1):
            is_first_visit[t] = latest_episode[state[t]] != episode_index
            latest_episode[state[t]] = episode_index
        G = 0.0 if columns.terminated[last_step] else bootstrap_values[columns.next_state[last_step]]
        log_weight = 0.0
        for t in range(last_step, first_step - 1, -1):
            G = reward[t] + gamma * G
            log_weight = log_weights[t] + log_weight
            returns[t] = G
            log_weights[t] = log_weight


def _sum_by_node(nodes: IntArray, terms: _ScaledSums, node_count: int) -> _ScaledSums:
    """Add column i of `terms` to the node `nodes[i]`, rescaled to the largest weight of that node."""
    log_scale = np.full(node_count, _MIN_LOG_SCALE)
    np.maximum.at(log_scale, nodes, terms.log_scale)
    rescaled = terms.sums * np.exp(terms.log_scale - log_scale[nodes]) ** _WEIGHT_EXPONENTS
    return _ScaledSums(log_scale, np.array([np.bincount(nodes, row, node_count) for row in rescaled]))


def _merge_sums(left: _ScaledSums, right: _ScaledSums) -> _ScaledSums:
    node_count = len(left.log_scale)
    terms = _ScaledSums(np.hstack([left.log_scale, right.log_scale]), np.hstack([left.sums, right.sums]))
    return _sum_by_node(np.tile(np.arange(node_count), 2), terms, node_count)
