"""The compiled loop of `residuals`, whose docstring defines a unit, its sums k and x, and the sketch."""

import numpy as np

from stateworth.array_types import BitsArray, FloatArray, IntArray, RecordArray
from stateworth.logs.dataset import KernelColumns
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.rng import get_random_bits

_MIN_DIVISOR = 1e-6  # If one cluster has all the targets of a node, x is 0 and so is 1 - leverage.


@nonallocating_kernel
def accumulate_residuals(
    episodes: KernelColumns,
    cluster_offsets: IntArray,
    sketch_keys: BitsArray,
    node_group: IntArray,
    block_lengths: IntArray,
    V: FloatArray,
    target_counts: FloatArray,
    gamma: float,
    is_td: bool,
    is_first_visit: bool,
    block_sums: RecordArray,
    cluster_sums: RecordArray,
    moments: RecordArray,
    sketch_columns: FloatArray,
) -> None:
    """Add each unit of `episodes` to `moments` and to `sketch_columns`, the transpose of the sketch.

    `block_sums` and `cluster_sums` are workspaces with one record per node, which are all zeros between
    units. `cluster_sums` is empty if the log has no clusters.
    """
    column_count = np.uint64(max(len(sketch_columns), 1))
    first_start_node = len(V) - len(block_lengths)
    has_clusters = len(cluster_sums) > 0
    cluster_index = 0
    # An episode is read backward, so with first-visit targets each visit replaces the sums of the later ones.
    later_visit_weight = 0.0 if is_first_visit else 1.0
    for episode_index in range(len(episodes.weight)):
        first_step = episodes.offsets[episode_index]
        block_end = episodes.offsets[episode_index + 1]
        last_step = block_end - 1
        sketch_key = sketch_keys[cluster_index]
        weight = episodes.weight[episode_index]
        group_index = node_group[episodes.state[first_step]]
        G = 0.0 if episodes.terminated[last_step] else V[episodes.next_state[last_step]]

        while block_end > first_step:
            remaining_count = block_end - first_step
            length = remaining_count if is_first_visit else min(remaining_count, block_lengths[group_index])
            for offset in range(1, length + 1):
                t = np.uint64(block_end - offset)
                if is_td and block_end - offset < last_step:
                    G = V[episodes.next_state[t]]
                G = episodes.reward[t] + gamma * G
                S = episodes.state[t]
                sums = block_sums[S]
                sums["target_count"] = later_visit_weight * sums["target_count"] + 1.0
                sums["residual"] = later_visit_weight * sums["residual"] + (G - V[S])

            column = sketch_key % column_count
            sketch_weight = np.sqrt(weight) * _get_sign(sketch_key)
            # Resetting a state's sums makes its other visits in the block add 0.
            for offset in range(1, length + 1):
                S = episodes.state[np.uint64(block_end - offset)]
                k, x = _pop_sums(block_sums, S)
                if has_clusters:
                    _add_sums(cluster_sums, S, weight * k, weight * x)
                else:
                    _add_unit(moments, sketch_columns, S, column, weight, sketch_weight, k, x)

            block_end -= length
            if block_end == first_step:
                start_node = first_start_node + group_index
                x = (V[episodes.state[first_step]] if is_td else G) - V[start_node]
                if has_clusters:
                    _add_sums(cluster_sums, start_node, weight, weight * x)
                else:
                    _add_unit(moments, sketch_columns, start_node, column, weight, sketch_weight, 1.0, x)
            sketch_key = get_random_bits(sketch_key, 0)

        if not has_clusters:
            cluster_index += 1
        elif episode_index + 1 == cluster_offsets[cluster_index + 1]:
            sketch_key = sketch_keys[cluster_index]
            column, sign = sketch_key % column_count, _get_sign(sketch_key)
            for step in range(episodes.offsets[cluster_offsets[cluster_index]], last_step + 1):
                S = episodes.state[step]
                _add_cluster(moments, sketch_columns, S, column, sign, cluster_sums, target_counts)
                start_node = first_start_node + node_group[S]
                _add_cluster(moments, sketch_columns, start_node, column, sign, cluster_sums, target_counts)
            cluster_index += 1


def _get_sign(sketch_key: np.uint64) -> float:
    return 1.0 - 2.0 * np.float64(sketch_key >> np.uint64(63))


def _add_sums(unit_sums: RecordArray, node: int, k: float, x: float) -> None:
    sums = unit_sums[node]
    sums["target_count"] += k
    sums["residual"] += x


def _pop_sums(unit_sums: RecordArray, node: int) -> tuple[float, float]:
    """Return the target count and the residual sum of `node`, and reset both to 0."""
    sums = unit_sums[node]
    k, x = sums["target_count"], sums["residual"]
    sums["target_count"] = sums["residual"] = 0.0
    return k, x


def _add_cluster(
    moments: RecordArray,
    sketch_columns: FloatArray,
    node: int,
    column: int,
    sign: float,
    cluster_sums: RecordArray,
    target_counts: FloatArray,
) -> None:
    """Add a cluster's sums at `node` with the leverage correction, and reset them to 0."""
    k, x = _pop_sums(cluster_sums, node)
    if k > 0:
        x /= max(1 - k / target_counts[node], _MIN_DIVISOR)
        _add_unit(moments, sketch_columns, node, column, 1.0, sign, k, x)


def _add_unit(
    moments: RecordArray,
    sketch_columns: FloatArray,
    node: int,
    column: int,
    weight: float,
    sketch_weight: float,
    k: float,
    x: float,
) -> None:
    """Add one unit's target count `k` and residual sum `x` at `node`."""
    node_moments = moments[node]
    node_moments["count_squares"] += weight * k * k
    node_moments["residual_squares"] += weight * x * x
    node_moments["residual_cubes"] += weight * x * x * x
    node_moments["count_cubes"] += weight * k * k * k
    if len(sketch_columns):
        sketch_columns[column, node] += sketch_weight * x
