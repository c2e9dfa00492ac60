"""The correlation between the estimates of two groups that share clusters, such as customers.

The *influence* of a cluster on a value is the change that the cluster causes in it. The covariance of two
values is the sum over clusters of the product of their influences. Here the influences are a matrix with a
row for each node. A column holds the influences of one cluster, or a sum over clusters with random signs.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BitsArray, FloatArray, IntArray
from stateworth.episodes import Episodes, get_episode_weights
from stateworth.estimation.bellman_system import solve_bellman_system
from stateworth.estimation.inputs import EstimationInput
from stateworth.estimation.residuals import ResidualRequest, compute_residual_sums
from stateworth.estimation.sufficient_statistics import compute_sufficient_statistics
from stateworth.estimation.tabular import TabularFit
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, PartitionLoader
from stateworth.methods.base import Method
from stateworth.numerics.arrays import divide_or_default, dot_rows
from stateworth.runtime.rng import derive_run_keys, get_random_bits

# With `horizon` or `player`, each column of the influences takes one more fit of the log. The error of the
# correlation from this many columns widens the intervals by at most 10%.
_REPLICATE_COUNT = 32
_WEIGHT_PERTURBATION = 1e-4  # Small enough that the values are linear in it.


class Correlation(NamedTuple):
    """The correlation of each pair of values, and the degrees of freedom of its random approximation."""

    coefficient: FloatArray
    dof: float


def estimate_correlation(
    inputs: EstimationInput, method: Method, fit: TabularFit, nodes: IntArray, other_nodes: IntArray
) -> Correlation | None:
    """Return the correlation of `fit.value[nodes]` with `fit.value[other_nodes]`.

    Args:
        inputs: The log, whose episodes must be grouped by cluster.
        method: The method of `fit`.
        fit: The result of `inputs.fit_values(method)`.
        nodes: The first node of each pair.
        other_nodes: The second node, which is in another group.

    Returns:
        None if the groups are independent, or if `method` gives no intervals.
    """
    if not method.batch_targets or not _has_shared_clusters(inputs.dataset):
        return None
    if inputs.horizon is None and not inputs.log.schema.player:
        influence, is_exact = _sketch_influence(inputs, method, fit)
    else:
        influence, is_exact = _measure_influence(inputs, method, fit), False
    norms = np.sqrt(dot_rows(influence, influence))
    products = dot_rows(influence[nodes], influence[other_nodes])
    coefficient = divide_or_default(products, norms[nodes] * norms[other_nodes]).clip(-1, 1)
    return Correlation(coefficient, np.inf if is_exact else influence.shape[1] / 2)


def _has_shared_clusters(dataset: EpisodeDataset) -> bool:
    """Return whether some cluster has episodes in several groups."""
    find = partial(_find_shared_cluster, dataset.state_group)
    return dataset.is_grouped_by_cluster and dataset.map_reduce(find, max, 1, "Comparing clusters")


def _find_shared_cluster(state_group: IntArray, partitions: IndexedPartitions) -> bool:
    for _, episodes in partitions:
        assert episodes.cluster_hash is not None
        episode_group = state_group[episodes.state[episodes.offsets[:-1]]]
        if ((np.diff(episodes.cluster_hash) == 0) & (np.diff(episode_group) != 0)).any():
            return True
    return False


def _sketch_influence(inputs: EstimationInput, method: Method, fit: TabularFit) -> tuple[FloatArray, bool]:
    """Return the influences from the sketch of `residuals`, and whether each cluster has its own column."""
    dataset, gamma, truncation_mode = inputs.dataset, inputs.gamma, inputs.truncation_mode
    statistics = fit.statistics
    if inputs.censoring is not None:  # The statistics of `fit` are those of the unadjusted episodes.
        statistics = compute_sufficient_statistics(
            dataset, gamma, truncation_mode, is_first_visit=method.is_first_visit, count_transitions=True
        )

    targets = {kind: statistics.get_targets(kind) for kind in method.batch_targets}
    solutions = {kind: solve_bellman_system(targets[kind], dataset.node_group) for kind in targets}
    requests = [
        ResidualRequest(kind, method.is_first_visit, solution.value, targets[kind].target_count, True)
        for kind, solution in solutions.items()
    ]
    sums = compute_residual_sums(dataset, statistics, requests, gamma, truncation_mode, inputs.seed)
    influence = np.zeros(sums[0].sketch.shape)
    for (kind, solution), residual_sums in zip(solutions.items(), sums, strict=True):
        estimator_influence = solution.propagate(residual_sums.sketch * solution.target_weight[:, None])
        if fit.mc_weight is not None:
            estimator_influence *= (fit.mc_weight if kind == "mc" else 1 - fit.mc_weight)[:, None]
        influence += estimator_influence
    return influence, sums[0].is_sketch_exact


def _measure_influence(inputs: EstimationInput, method: Method, fit: TabularFit) -> FloatArray:
    """Return the influences by finite differences: refit with randomly perturbed cluster weights."""
    columns = []
    for random_key in derive_run_keys(inputs.seed, range(_REPLICATE_COUNT))[:, None]:
        partitions = [partial(_perturb_weights, load, random_key) for load in inputs.dataset.partitions]
        perturbed = replace(inputs, dataset=replace(inputs.dataset, partitions=partitions))
        columns.append(perturbed.fit_values(method).value - fit.value)
    return np.nan_to_num(np.column_stack(columns))


def _perturb_weights(load: PartitionLoader, random_key: BitsArray) -> Episodes:
    episodes = load()
    assert episodes.cluster_hash is not None
    signs = 1.0 - 2.0 * (get_random_bits(random_key, episodes.cluster_hash) >> 63)
    return episodes._replace(weight=get_episode_weights(episodes) * (1 + _WEIGHT_PERTURBATION * signs))
