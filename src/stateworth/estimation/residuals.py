"""The second pass over a log: the residuals of each independent sampling unit.

A *unit* is a cluster if the log has clusters. Otherwise it is an episode, or a block of steps if the episodes
are too few or too long. The copies of a weighted episode are separate units, unless they are in a cluster.
For one unit and one state S, let k be the number of targets, and x the sum of the residuals, target - V(S).
The x of a cluster is divided by 1 - k / (the target count of S), as in the jackknife variance CR3 (Bell and
McCaffrey, 2002), because a large cluster pulls V(S) toward its own targets.

The sums of the powers of k and x over units give the error that a state's own targets cause, exactly. The
error that a state inherits by bootstrapping also depends on the covariances of x between states. To estimate
those covariances, each unit adds its x, with a random sign, to one column of a CountSketch, the *sketch*. The
dot product of the rows S and S' then estimates the sum over units of x(S) x(S'), at the cost of one addition
per step. In a small log each unit has its own column, and the products are exact.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BitsArray, FloatArray, IntArray, RecordArray
from stateworth.episodes import Episodes, TruncationMode, apply_truncation_mode
from stateworth.estimation.calibration import (
    EXTENDED_SKETCH_CELL_BUDGET,
    MAX_SKETCH_COLUMN_COUNT,
    MAX_UNSPLIT_EPISODE_STEPS,
    MIN_BLOCK_HORIZONS,
    MIN_SKETCH_COLUMN_COUNT,
    MIN_UNIT_COUNT,
    PREFERRED_MIN_SKETCH_COLUMN_COUNT,
    SKETCH_CELL_BUDGET,
    TARGET_BLOCK_COUNT,
)
from stateworth.estimation.residual_kernel import accumulate_residuals
from stateworth.estimation.sufficient_statistics import SufficientStatistics
from stateworth.logs.clusters import get_cluster_offsets
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, get_kernel_columns
from stateworth.methods.base import TargetKind
from stateworth.numerics.arrays import add_float_records
from stateworth.runtime.kernel_inputs import as_readonly_inputs
from stateworth.runtime.rng import derive_run_keys, get_random_bits

# For one node, k and x of the current unit.
_UNIT_SUMS_DTYPE = np.dtype([("target_count", "f8"), ("residual", "f8")], align=True)

# For one node, the weighted sums over units of k^2, x^2, x^3 and k^3.
MOMENTS_DTYPE = np.dtype(
    [("count_squares", "f8"), ("residual_squares", "f8"), ("residual_cubes", "f8"), ("count_cubes", "f8")],
    align=True,
)

_SKETCH_CELL_BYTES = 8
_EPISODE_INDEX_BITS = 40  # An episode with no id is numbered (partition index << 40) + its index there.

# At gamma = 1 the horizon is infinite and no episode is split. These keep the block length within int64.
_MIN_DISCOUNT_RATE = 1e-17
_MAX_BLOCK_LENGTH = 1e18


class ResidualRequest(NamedTuple):
    """An estimator whose residuals are to be summed.

    Attributes:
        target_kind: Whether its targets are those of TD or of Monte Carlo.
        is_first_visit: Whether only the first visit to a state in each episode has a target.
        value: Its value of each node.
        target_count: Its number of targets of each node.
        needs_sketch: Whether covariances are needed, between states or with another estimator.
        assign_targets: A picklable function that replaces each reward with the whole target of its step. By
            default, the targets follow from the rewards and `value`.
        node_group: The group index of each node, if `assign_targets` also replaces the states.
    """

    target_kind: TargetKind
    is_first_visit: bool
    value: FloatArray
    target_count: FloatArray
    needs_sketch: bool
    assign_targets: Callable[[Episodes], Episodes] | None = None
    node_group: IntArray | None = None


class ResidualSums(NamedTuple):
    """The sums over units of one estimator's residuals.

    Attributes:
        moments: One record of `MOMENTS_DTYPE` per node.
        sketch: A matrix with one row per node, and no columns if no sketch was requested. It is in
            column-major order, because each unit writes to one column.
        is_sketch_exact: Whether each unit has its own column.
        has_clusters: Whether the units are clusters.
    """

    moments: RecordArray
    sketch: FloatArray
    is_sketch_exact: bool
    has_clusters: bool


class _PassConfig(NamedTuple):
    gamma: float
    truncation_mode: TruncationMode
    node_group: IntArray
    block_lengths: IntArray  # per group: the maximum number of steps in a unit
    column_count: int
    first_columns: IntArray | None  # per partition: its first column if the sketch is exact
    random_key: BitsArray
    has_clusters: bool


def compute_residual_sums(
    dataset: EpisodeDataset,
    statistics: SufficientStatistics,
    requests: list[ResidualRequest],
    gamma: float,
    truncation_mode: TruncationMode,
    seed: int,
    horizon: float = np.inf,
    max_column_count: int = SKETCH_CELL_BUDGET,
) -> list[ResidualSums]:
    """Sum the residuals of several estimators in one pass.

    Args:
        dataset: The episodes, grouped by cluster.
        statistics: The result of the first pass over `dataset`.
        requests: The estimators.
        gamma: The discount factor.
        truncation_mode: How to handle truncated episodes.
        seed: Determines the sign and the sketch column of each unit.
        horizon: The number of steps whose rewards count in a target.
        max_column_count: Limits the sketch columns, but not below `MIN_SKETCH_COLUMN_COUNT`.

    Returns:
        The sums for each request. A unit has the same sign and column in every sketch, so the sketches also
        estimate covariances between estimators.
    """
    node_group = dataset.node_group
    node_count = max(len(request.value) for request in requests)
    effective_horizon = min(1 / max(1 - gamma, _MIN_DISCOUNT_RATE), horizon)
    block_lengths, splits_episodes = _choose_block_lengths(dataset, statistics, effective_horizon)

    unit_count = sum(statistics.partition_sizes)
    affordable_column_count = _compute_affordable_column_count(node_count, max_column_count)
    if unit_count <= affordable_column_count and not splits_episodes:
        column_count = max(unit_count, 1)
        first_columns = np.cumsum([0, *statistics.partition_sizes])
    else:
        column_count = min(affordable_column_count, MAX_SKETCH_COLUMN_COUNT)
        first_columns = None
    random_key = derive_run_keys(seed, range(1))
    has_clusters = statistics.cluster_counts is not None
    config = _PassConfig(
        gamma,
        truncation_mode,
        node_group,
        block_lengths,
        column_count,
        first_columns,
        random_key,
        has_clusters,
    )

    sketch_count = sum(request.needs_sketch for request in requests)
    bytes_per_node = len(requests) * (MOMENTS_DTYPE.itemsize + _UNIT_SUMS_DTYPE.itemsize)
    bytes_per_node += sketch_count * column_count * _SKETCH_CELL_BYTES
    return dataset.map_reduce(
        partial(_accumulate_partitions, config, requests),
        _merge_residual_sums,
        bytes_per_node * node_count,
        "Computing standard errors",
    )


def _choose_block_lengths(
    dataset: EpisodeDataset, statistics: SufficientStatistics, effective_horizon: float
) -> tuple[IntArray, bool]:
    """Return each group's maximum unit length, and whether some group's mean episode length exceeds it.

    The variance between episodes is unreliable if there are few episodes, or if one has most of the steps.
    Steps that are much more than `effective_horizon` apart are nearly independent, so long blocks then serve
    as units, as in the batch means method.
    """
    if statistics.cluster_counts is not None:
        return np.full(dataset.group_count, _MAX_BLOCK_LENGTH, np.int64), False
    state_visit_counts = statistics.visit_counts[: dataset.state_count]
    step_counts = np.bincount(dataset.state_group, state_visit_counts, dataset.group_count)
    episode_counts = statistics.visit_counts[dataset.state_count :]
    lengths = np.where(
        episode_counts < MIN_UNIT_COUNT,
        step_counts / TARGET_BLOCK_COUNT,
        np.maximum(step_counts / MIN_UNIT_COUNT, MAX_UNSPLIT_EPISODE_STEPS),
    )
    lengths = np.clip(lengths, MIN_BLOCK_HORIZONS * effective_horizon, _MAX_BLOCK_LENGTH).round()
    return lengths.astype(np.int64), bool((lengths * episode_counts < step_counts).any())


def _compute_affordable_column_count(node_count: int, max_column_count: int) -> int:
    extended_count = min(EXTENDED_SKETCH_CELL_BUDGET // node_count, PREFERRED_MIN_SKETCH_COLUMN_COUNT)
    column_count = min(max(SKETCH_CELL_BUDGET // node_count, extended_count), max_column_count)
    return max(column_count, MIN_SKETCH_COLUMN_COUNT)


def _merge_residual_sums(totals: list[ResidualSums], others: list[ResidualSums]) -> list[ResidualSums]:
    for total, other in zip(totals, others, strict=True):
        add_float_records(total.moments, other.moments)
        total.sketch[:] += other.sketch
    return totals


def _accumulate_partitions(
    config: _PassConfig, requests: list[ResidualRequest], partitions: IndexedPartitions
) -> list[ResidualSums]:
    node_count = max(len(request.value) for request in requests)
    totals = [
        ResidualSums(
            moments=np.zeros(len(request.value), MOMENTS_DTYPE),
            sketch=np.zeros((len(request.value), config.column_count * request.needs_sketch), order="F"),
            is_sketch_exact=config.first_columns is not None,
            has_clusters=config.has_clusters,
        )
        for request in requests
    ]
    block_sums = np.zeros(node_count, _UNIT_SUMS_DTYPE)
    cluster_sums = np.zeros(node_count if config.has_clusters else 0, _UNIT_SUMS_DTYPE)
    for partition_index, episodes in partitions:
        episodes = apply_truncation_mode(episodes, config.truncation_mode)
        cluster_offsets = get_cluster_offsets(episodes)
        sketch_keys = _derive_sketch_keys(episodes, cluster_offsets, partition_index, config)
        for request, total in zip(requests, totals, strict=True):
            assign_targets = request.assign_targets
            node_group = config.node_group if request.node_group is None else request.node_group
            accumulate_residuals(
                get_kernel_columns(assign_targets(episodes) if assign_targets else episodes),
                *as_readonly_inputs(cluster_offsets, sketch_keys),
                *as_readonly_inputs(node_group, config.block_lengths, request.value),
                *as_readonly_inputs(request.target_count),
                0.0 if assign_targets else config.gamma,
                request.target_kind == "td",
                request.is_first_visit,
                block_sums,
                cluster_sums,
                total.moments,
                total.sketch.T,
            )
    return totals


def _derive_sketch_keys(
    episodes: Episodes, cluster_offsets: IntArray, partition_index: int, config: _PassConfig
) -> BitsArray:
    """Return a key per cluster or episode. Its top bit is the sign, and key % column_count the column."""
    indices = np.arange(len(cluster_offsets) - 1, dtype=np.uint64)
    if config.first_columns is not None:
        return indices + np.uint64(config.first_columns[partition_index])
    ids = episodes.id_hash
    if config.has_clusters and episodes.cluster_hash is not None:
        ids = episodes.cluster_hash[cluster_offsets[:-1]]
    elif ids is None:
        ids = indices + np.uint64(partition_index << _EPISODE_INDEX_BITS)
    return get_random_bits(config.random_key, ids)
