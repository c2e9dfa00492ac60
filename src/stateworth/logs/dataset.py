"""A log's episodes as partitions, and parallel map-reduce passes over them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth import progress
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.episodes import Episodes, get_episode_weights
from stateworth.runtime.kernel_inputs import as_readonly_inputs
from stateworth.runtime.parallel import TaskExecutor, map_ordered, raise_if_cancelled, resolve_worker_count

type PartitionLoader = Callable[[], Episodes]
type IndexedPartitions = Iterable[tuple[int, Episodes]]

_MAX_CONCURRENT_RESULT_BYTES = 2**29  # The thread count is reduced until their results fit in this.


@dataclass(frozen=True)
class EpisodeDataset:
    """Episodes that can be read any number of times, one partition at a time.

    A *group* is the set of episodes that have the same labels in the `by` columns. Estimators compute a value
    for each *node*. The nodes are the states, followed by one start node for each group, whose value is the
    expected return of a whole episode.

    Attributes:
        partitions: Picklable functions, each of which loads some whole episodes.
        state_group: The group index of each state, as int32. Groups are estimated separately.
        workers: The number of threads. None is one for each core.
        executor: Runs the passes in place of local threads.
        state_labels: The label of each state, for methods whose initial values are given by label.
        has_censored_waits: Whether the last step of each truncated episode is a right-censored waiting time:
            a self-transition that lasts from the last event to the end of observation. The waiting times are
            `Episodes.wait` or, if that is None, the magnitudes of the rewards.
        is_grouped_by_cluster: Whether the episodes have clusters, and those of each cluster are adjacent and
            in one partition. See `clusters.group_by_cluster`.
    """

    partitions: Sequence[PartitionLoader]
    state_group: IntArray
    workers: int | None = None
    executor: TaskExecutor | None = None
    state_labels: pl.DataFrame | None = None
    has_censored_waits: bool = False
    is_grouped_by_cluster: bool = False

    @property
    def state_count(self) -> int:
        return len(self.state_group)

    @property
    def group_count(self) -> int:
        return int(self.state_group.max(initial=0)) + 1

    @property
    def node_group(self) -> IntArray:
        """The group index of each node."""
        return np.concatenate([self.state_group, np.arange(self.group_count, dtype=np.int32)])

    def map_reduce[T](
        self,
        accumulate: Callable[[IndexedPartitions], T],
        merge: Callable[[T, T], T],
        result_bytes: int,
        description: str,
    ) -> T:
        """Make one pass over the partitions in parallel, and return the merged result.

        Args:
            accumulate: A picklable function that summarizes the (index, partition) pairs of one task.
            merge: Combines two summaries. It may modify and return the first.
            result_bytes: The approximate size of one summary.
            description: The label of the progress bar.
        """
        indexed_loaders = list(enumerate(self.partitions))
        is_local, task_count = self.executor is None, len(indexed_loaders)
        if is_local:
            max_task_count = max(_MAX_CONCURRENT_RESULT_BYTES // result_bytes, 1)
            task_count = min(task_count, resolve_worker_count(self.workers), max_task_count)
        tasks = [indexed_loaders[task_index::task_count] for task_index in range(task_count)]

        with progress.track_task(description, len(indexed_loaders)) as report_progress:
            # A thread reports each partition itself. A remote task is counted when its result is merged.
            run_task = partial(
                _run_task, accumulate, report_progress if is_local else progress.ignore_progress
            )

            def merge_and_report(total: T, summary: T) -> T:
                report_progress(0 if is_local else 1)
                return merge(total, summary)

            return reduce(merge_and_report, map_ordered(run_task, tasks, self.workers, self.executor))


def _run_task[T](
    accumulate: Callable[[IndexedPartitions], T],
    report_progress: progress.ProgressCallback,
    loaders: list[tuple[int, PartitionLoader]],
) -> T:
    def load_partitions() -> IndexedPartitions:
        for partition_index, load in loaders:
            raise_if_cancelled()
            yield partition_index, load()
            report_progress(1)

    return accumulate(load_partitions())


class KernelColumns(NamedTuple):
    """The columns of `Episodes` that compiled kernels read, as read-only views with uint32 state codes."""

    state: IntArray
    reward: FloatArray
    next_state: IntArray
    terminated: BoolArray
    offsets: IntArray
    weight: FloatArray


def get_kernel_columns(episodes: Episodes) -> KernelColumns:
    """Return views of the columns of `episodes`, with weights of 1 if it has none."""
    columns = episodes._replace(weight=get_episode_weights(episodes))
    return KernelColumns(*as_readonly_inputs(*(getattr(columns, name) for name in KernelColumns._fields)))
