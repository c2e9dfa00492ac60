"""Regrouping of the rows of chunks into partitions, each of which holds whole episodes.

If the rows of every episode are contiguous, a partition is a range of rows that is cut between two episodes.
Otherwise it is a range of episode ids, chosen from a sample of the ids as in a sample sort. In both cases,
the local codes of each chunk are translated to the global codes of the vocabulary.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth import progress
from stateworth.array_types import IntArray
from stateworth.logs.chunks import (
    ID_SAMPLE_STRIDE,
    ChunkSummary,
    EpisodeBoundaries,
    ParsedChunk,
    are_distinct,
)
from stateworth.logs.encoding import Codebook
from stateworth.logs.pipeline import Loader
from stateworth.logs.rows import PartitionRows, Rows, concatenate_rows
from stateworth.logs.spellings import Respellings, apply_respellings
from stateworth.logs.vocabulary import Vocabulary
from stateworth.numerics.csr import rows_to_indptr
from stateworth.runtime.parallel import map_ordered
from stateworth.runtime.spill import SpillStore

PARTITION_ROW_COUNT = 2**20  # A target: an episode is never split to meet it.


class _ChunkSlice(NamedTuple):
    """Consecutive rows of one chunk."""

    load_chunk: Loader[ParsedChunk]
    row_slice: slice


class _BucketedChunk(NamedTuple):
    """The rows of one chunk, sorted by partition. Partition p has the rows `offsets[p]:offsets[p + 1]`."""

    rows: PartitionRows
    offsets: IntArray


def are_episodes_contiguous(summaries: list[ChunkSummary]) -> bool:
    """Return whether the rows of every episode are consecutive in the log, even across chunks."""
    boundaries = [summary.boundaries for summary in summaries]
    if not all(chunk.is_contiguous for chunk in boundaries):
        return False
    run_ids = [boundaries[0].run_ids]
    for previous, current in pairwise(boundaries):
        # A run that continues from the previous chunk has already been listed.
        run_ids.append(current.run_ids[1:] if _may_share_episode(previous, current) else current.run_ids)
    return are_distinct(np.concatenate(run_ids))


def _may_share_episode(previous: EpisodeBoundaries, current: EpisodeBoundaries) -> bool:
    """Return whether one episode may span two adjacent chunks. That is always so if the rows have no ids."""
    return np.array_equal(previous.run_ids[-1:], current.run_ids[:1])


def partition_contiguous(
    chunks: list[Loader[ParsedChunk]], summaries: list[ChunkSummary], vocabulary: Vocabulary
) -> list[Loader[PartitionRows]]:
    """Partition a log whose episodes are contiguous into ranges of rows. No chunk is loaded yet.

    Args:
        chunks: The loader of each non-empty chunk.
        summaries: The summary of each of `chunks`.
        vocabulary: The labels of the whole log.
    """
    chunk_offsets = _compute_chunk_offsets(summaries)
    partitions: list[Loader[PartitionRows]] = []
    for start, stop in pairwise(_choose_partition_offsets(summaries, chunk_offsets)):
        slices = [
            _ChunkSlice(load_chunk, slice(max(start - chunk_start, 0), stop - chunk_start))
            for load_chunk, (chunk_start, chunk_stop) in zip(chunks, pairwise(chunk_offsets), strict=True)
            if chunk_start < stop and start < chunk_stop
        ]
        partitions.append(partial(_load_row_range, slices, start, vocabulary))
    return partitions


def _compute_chunk_offsets(summaries: list[ChunkSummary]) -> list[int]:
    """Return the index in the log of the first row of each chunk, followed by the row count."""
    return list(accumulate((summary.row_count for summary in summaries), initial=0))


def _choose_partition_offsets(summaries: list[ChunkSummary], chunk_offsets: list[int]) -> list[int]:
    """Return the index of the first row of each partition, followed by the row count.

    A partition ends after the last complete episode of a chunk, once it has half of the target size.
    """
    offsets = [0]
    for chunk_index, (summary, next_summary) in enumerate(pairwise(summaries)):
        if _may_share_episode(summary.boundaries, next_summary.boundaries):
            complete_row_count = summary.boundaries.last_start_index
        else:
            complete_row_count = summary.row_count
        candidate = chunk_offsets[chunk_index] + complete_row_count
        if complete_row_count > 0 and candidate - offsets[-1] >= PARTITION_ROW_COUNT // 2:
            offsets.append(candidate)
    return [*offsets, chunk_offsets[-1]]


def partition_by_id(
    chunks: list[Loader[ParsedChunk]],
    summaries: list[ChunkSummary],
    vocabulary: Vocabulary,
    workers: int | None,
) -> list[Loader[PartitionRows]]:
    """Partition a log whose rows are in any order into ranges of episode ids.

    Each chunk is sorted by partition once, in this process. A partition gathers its rows from all chunks.

    Args:
        chunks: The loader of each non-empty chunk.
        summaries: The summary of each of `chunks`.
        vocabulary: The labels of the whole log.
        workers: The number of threads. None is one for each core.
    """
    splitters = _choose_id_splitters(summaries)
    chunk_offsets = _compute_chunk_offsets(summaries)
    store = SpillStore()

    with progress.track_task("Grouping episodes", len(chunks)) as advance:

        def bucket_and_store(chunk_index: int) -> Loader[_BucketedChunk]:
            whole_chunk = _ChunkSlice(chunks[chunk_index], slice(None))
            rows = _load_row_range([whole_chunk], chunk_offsets[chunk_index], vocabulary)
            load_bucketed = store.put(_bucket_rows(rows, splitters))
            advance(1)
            return load_bucketed

        bucketed_chunks = list(map_ordered(bucket_and_store, range(len(chunks)), workers))
    partition_count = len(splitters) + 1
    return [partial(_gather_partition, bucketed_chunks, index) for index in range(partition_count)]


def _choose_id_splitters(summaries: list[ChunkSummary]) -> IntArray:
    """Return the smallest episode id of each partition but the first, as quantiles of the sampled ids."""
    samples_per_partition = max(PARTITION_ROW_COUNT // ID_SAMPLE_STRIDE, 1)
    sorted_sample = np.sort(np.concatenate([summary.boundaries.id_sample for summary in summaries]))
    return np.unique(sorted_sample[samples_per_partition::samples_per_partition])


def _bucket_rows(rows: PartitionRows, splitters: IntArray) -> _BucketedChunk:
    assert rows.episode_id is not None  # Rows without ids are always contiguous.
    # NumPy's stable sort is a radix sort for narrow integer types.
    narrow_dtype = np.min_scalar_type(len(splitters))
    partition_index = np.searchsorted(splitters, rows.episode_id, side="right").astype(narrow_dtype)
    offsets = rows_to_indptr(partition_index, len(splitters) + 1)
    if len(splitters) > 0:
        rows = rows.select_rows(np.argsort(partition_index, kind="stable"))
    return _BucketedChunk(rows, offsets)


def _gather_partition(chunks: list[Loader[_BucketedChunk]], partition_index: int) -> PartitionRows:
    def copy_bucket(chunk: _BucketedChunk) -> PartitionRows:
        start, stop = chunk.offsets[partition_index], chunk.offsets[partition_index + 1]
        # A view would keep the chunk's whole spill file in memory.
        return chunk.rows.map_columns(lambda column: column[start:stop].copy())

    return concatenate_rows([copy_bucket(load_chunk()) for load_chunk in chunks])


def _load_row_range(slices: list[_ChunkSlice], first_row_index: int, vocabulary: Vocabulary) -> PartitionRows:
    """Load `slices`, which are consecutive in the log and start at its row `first_row_index`."""
    rows = concatenate_rows([_load_with_global_codes(chunk_slice, vocabulary) for chunk_slice in slices])
    return PartitionRows(**vars(rows), row_index=np.arange(first_row_index, first_row_index + len(rows)))


def _build_lookup(codebook: Codebook, labels: pl.DataFrame, respellings: Respellings) -> IntArray:
    return codebook._replace(labels=apply_respellings(codebook.labels, respellings)).build_code_lookup(labels)


def _load_with_global_codes(chunk_slice: _ChunkSlice, vocabulary: Vocabulary) -> Rows:
    chunk = chunk_slice.load_chunk()
    rows = chunk.rows.select_rows(chunk_slice.row_slice)
    state_lookup = _build_lookup(chunk.state_codebook, vocabulary.states, vocabulary.state_respellings)
    rows = replace(rows, state=state_lookup.take(rows.state))
    if rows.next_state is not None:
        rows = replace(rows, next_state=state_lookup.take(rows.next_state))
    if rows.action is not None:
        assert chunk.action_codebook is not None and vocabulary.actions is not None
        action_lookup = _build_lookup(
            chunk.action_codebook, vocabulary.actions, vocabulary.action_respellings
        )
        rows = replace(rows, action=action_lookup.take(rows.action))
    return rows
