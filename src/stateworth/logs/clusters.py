"""Regrouping of episodes by cluster.

A *cluster* is a set of episodes that may be correlated, such as the sessions of one customer. Different
clusters are independent. In a log with no `cluster_hash`, each episode is its own cluster.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.array_types import IntArray
from stateworth.episodes import Episodes
from stateworth.logs.dataset import EpisodeDataset, PartitionLoader
from stateworth.logs.pipeline import Loader
from stateworth.numerics.csr import rows_to_indptr
from stateworth.runtime.parallel import map_ordered
from stateworth.runtime.spill import SpillStore


class _BucketedPartition(NamedTuple):
    """Episodes sorted by output partition. Partition p has the episodes `offsets[p]:offsets[p + 1]`."""

    episodes: Episodes
    offsets: IntArray


def group_by_cluster(dataset: EpisodeDataset) -> EpisodeDataset:
    """Return a dataset in which the episodes of each cluster are adjacent and in one partition.

    The episodes are sorted by `cluster_hash` and then by `id_hash`, so their order does not depend on the
    order of the rows or on the number of workers. Each partition is a range of hashes, and exceeds the usual
    size only if a single cluster does.

    Returns:
        `dataset` itself, if it has no clusters or is already grouped. Otherwise a dataset in which
        `is_grouped_by_cluster` is true.
    """
    if dataset.is_grouped_by_cluster or dataset.partitions[0]().cluster_hash is None:
        return dataset
    partition_count = len(dataset.partitions)
    bucket_store, output_store = SpillStore(), SpillStore()

    with progress.track_task("Grouping clusters", 2 * partition_count) as report_progress:

        def bucket_and_store(load: PartitionLoader) -> tuple[Loader[_BucketedPartition], IntArray]:
            bucketed = _bucket_episodes(load(), partition_count)
            report_progress(1)
            return bucket_store.put(bucketed), np.diff(bucketed.offsets)

        results = list(map_ordered(bucket_and_store, dataset.partitions, dataset.workers))
        episode_counts = np.sum([counts for _, counts in results], axis=0)

        def gather_and_store(partition_index: int) -> PartitionLoader:
            episodes = _gather_partition([load for load, _ in results], partition_index)
            report_progress(1)
            return output_store.put(episodes)

        nonempty_indices = np.flatnonzero(episode_counts).tolist()
        partitions = list(map_ordered(gather_and_store, nonempty_indices, dataset.workers))
    return replace(dataset, partitions=partitions, is_grouped_by_cluster=True)


def get_cluster_offsets(episodes: Episodes) -> IntArray:
    """Return the index of the first episode of each cluster, followed by the episode count.

    Args:
        episodes: A partition of the result of `group_by_cluster`, or a subsequence of such a partition.
    """
    episode_count = len(episodes.offsets) - 1
    if episodes.cluster_hash is None:
        return np.arange(episode_count + 1)
    is_boundary = np.ones(episode_count + 1, bool)
    is_boundary[1:-1] = episodes.cluster_hash[1:] != episodes.cluster_hash[:-1]
    return np.flatnonzero(is_boundary)


def count_clusters_by_node(episodes: Episodes, node_group: IntArray, group_count: int) -> IntArray:
    """Return the number of clusters in `episodes` that visit each state, and then each group's start node."""
    node_count = len(node_group)
    cluster_sizes = np.diff(get_cluster_offsets(episodes))
    key_offsets = np.repeat(np.arange(len(cluster_sizes)) * node_count, cluster_sizes)
    start_nodes = node_count - group_count + node_group[episodes.state[episodes.offsets[:-1]]]
    state_keys = np.repeat(key_offsets, np.diff(episodes.offsets)) + episodes.state
    keys = np.sort(np.concatenate([state_keys, key_offsets + start_nodes]))
    return np.bincount(keys[np.diff(keys, prepend=-1) != 0] % node_count, minlength=node_count)


def _bucket_episodes(episodes: Episodes, partition_count: int) -> _BucketedPartition:
    assert episodes.cluster_hash is not None
    # This is floor(hash / 2**64 * partition_count), computed from the high 32 bits to avoid overflow.
    partition_index = ((episodes.cluster_hash >> 32) * partition_count >> 32).astype(np.int32)
    order = np.argsort(partition_index, kind="stable")
    return _BucketedPartition(
        _take_episodes(episodes, order), rows_to_indptr(partition_index, partition_count)
    )


def _gather_partition(loaders: list[Loader[_BucketedPartition]], partition_index: int) -> Episodes:
    def copy_bucket(bucketed: _BucketedPartition) -> Episodes:
        start, stop = bucketed.offsets[partition_index : partition_index + 2]
        return _take_episodes(bucketed.episodes, np.arange(start, stop))

    episodes = _concatenate_episodes([copy_bucket(load()) for load in loaders])
    sort_keys = [key for key in (episodes.id_hash, episodes.cluster_hash) if key is not None]
    return _take_episodes(episodes, np.lexsort(sort_keys))


def _take_episodes(episodes: Episodes, episode_indices: IntArray) -> Episodes:
    """Return a copy of the episodes that have `episode_indices`, in that order."""
    starts = episodes.offsets[episode_indices]
    lengths = episodes.offsets[episode_indices + 1] - starts
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    step_indices = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    # If the step count equals the episode count, then `step_indices` equals `episode_indices`.
    columns = {
        name: column[step_indices if len(column) == len(episodes.state) else episode_indices]
        for name, column in episodes._asdict().items()
        if column is not None and name != "offsets"
    }
    return Episodes(offsets=offsets, **columns)


def _concatenate_episodes(parts: list[Episodes]) -> Episodes:
    columns = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name, column in parts[0]._asdict().items()
        if column is not None and name != "offsets"
    }
    lengths = np.concatenate([np.diff(part.offsets) for part in parts])
    return Episodes(offsets=np.concatenate([[0], np.cumsum(lengths)]), **columns)
