"""Regrouping of episodes by cluster."""

import numpy as np
import pytest

from stateworth.episodes import Episodes, select_episodes
from stateworth.logs.clusters import get_cluster_offsets, group_by_cluster
from stateworth.logs.dataset import EpisodeDataset
from stateworth.runtime import spill

EPISODE_COUNT = 200


def build_dataset(cluster_count, partition_count, seed):
    """Return the same episodes for every `seed`, which only assigns them to partitions."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 5, EPISODE_COUNT)
    state = np.repeat(np.arange(EPISODE_COUNT, dtype=np.int32), lengths)
    hashes = rng.integers(0, 2**64, cluster_count, dtype=np.uint64)
    episodes = Episodes(
        state=state,
        reward=rng.random(len(state)),
        next_state=state,
        terminated=np.zeros(len(state), bool),
        offsets=np.concatenate([[0], np.cumsum(lengths)]),
        weight=rng.random(EPISODE_COUNT),
        id_hash=rng.integers(0, 2**64, EPISODE_COUNT, dtype=np.uint64),
        cluster_hash=rng.choice(hashes, EPISODE_COUNT),
    )
    assignment = np.random.default_rng(seed).integers(0, partition_count, EPISODE_COUNT)
    parts = [select_episodes(episodes, assignment == index) for index in range(partition_count)]
    loaders = [spill.make_memory_loader(part) for part in parts]
    return EpisodeDataset(loaders, np.zeros(EPISODE_COUNT, np.int32))


def list_episodes(dataset):
    return [
        (part.cluster_hash[index], part.id_hash[index], part.weight[index], *part.reward[start:stop])
        for part in (load() for load in dataset.partitions)
        for index, (start, stop) in enumerate(zip(part.offsets, part.offsets[1:], strict=False))
    ]


@pytest.mark.parametrize("cluster_count", [1, 3, 60])
@pytest.mark.parametrize("partition_count", [1, 7])
def test_group_by_cluster_makes_clusters_adjacent(cluster_count, partition_count, monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_LIMIT_BYTES", 5000)
    dataset = build_dataset(cluster_count, partition_count, seed=partition_count)
    grouped = group_by_cluster(dataset)
    expected = sorted(list_episodes(dataset))
    assert list_episodes(grouped) == expected
    parts = [load() for load in grouped.partitions]
    first_hashes = np.concatenate([part.cluster_hash[get_cluster_offsets(part)[:-1]] for part in parts])
    assert first_hashes.tolist() == sorted({episode[0] for episode in expected})
    assert group_by_cluster(grouped) is grouped


def test_cluster_offsets_default_to_episodes():
    episodes = build_dataset(3, 1, seed=0).partitions[0]()._replace(cluster_hash=None)
    dataset = EpisodeDataset([spill.make_memory_loader(episodes)], np.zeros(EPISODE_COUNT, np.int32))
    assert group_by_cluster(dataset) is dataset
    assert get_cluster_offsets(episodes).tolist() == list(range(EPISODE_COUNT + 1))
