"""Parallel execution of the stages of reading. A stage runs one task on each chunk or partition.

A task returns a large *payload*, such as parsed rows, and a small *summary*. A local stage keeps the payloads
in a spill store. The workers of an executor send back only the summaries, and a payload is recomputed
wherever it is needed. No rows are then transferred, and the loss of a worker loses no data.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from stateworth import progress
from stateworth.runtime.parallel import TaskExecutor, map_ordered
from stateworth.runtime.spill import SpillStore

type Loader[T] = Callable[[], T]  # Picklable. Every call returns an equal value.
type Task[Item, Payload, Summary] = Callable[[Item], tuple[Payload, Summary]]


@dataclass(frozen=True)
class StageRunner:
    """Runs stages on local threads or on an executor.

    Attributes:
        workers: The number of threads. None is one for each core.
        executor: Runs the tasks in place of local threads.
    """

    workers: int | None
    executor: TaskExecutor | None

    def run_stage[Item, Payload, Summary](
        self, description: str, task: Task[Item, Payload, Summary], items: list[Item]
    ) -> Iterator[tuple[Loader[Payload], Summary]]:
        """Run `task` on each of `items`, and yield a loader of its payload and its summary, in order.

        Args:
            description: The label of the progress bar.
            task: A picklable function of one item.
            items: A local stage empties this list, so that each item is freed once its task has finished.
        """
        with progress.track_task(description, len(items)) as advance:
            for result in self._map_task(task, items):
                advance(1)
                yield result

    def _map_task[Item, Payload, Summary](
        self, task: Task[Item, Payload, Summary], items: list[Item]
    ) -> Iterator[tuple[Loader[Payload], Summary]]:
        if self.executor is None:
            store = SpillStore()

            def run_and_store(item: Item) -> tuple[Loader[Payload], Summary]:
                payload, summary = task(item)
                return store.put(payload), summary

            return map_ordered(run_and_store, _drain_list(items), self.workers)

        loaders: list[Loader[Payload]] = [partial(_compute_payload, task, item) for item in items]
        compute_summary: Callable[[Item], Summary] = partial(_compute_summary, task)
        return zip(loaders, map_ordered(compute_summary, items, self.workers, self.executor), strict=True)


def _drain_list[Item](items: list[Item]) -> Iterator[Item]:
    """Remove and yield each of `items`, in order."""
    items.reverse()
    while items:
        yield items.pop()


def _compute_payload[Item, Payload](task: Task[Item, Payload, object], item: Item) -> Payload:
    payload, _ = task(item)
    return payload


def _compute_summary[Item, Summary](task: Task[Item, object, Summary], item: Item) -> Summary:
    _, summary = task(item)
    return summary
