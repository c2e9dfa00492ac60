"""Parallel execution of tasks on a thread pool, or on the user's executor or Dask client."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Protocol, runtime_checkable

from stateworth import limits
from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.validation import parse_int

_PENDING_TASKS_PER_WORKER = 2  # One running and one queued, so that a worker never waits for the consumer.
_CONNECTION_CHECK_SECONDS = 1

_FORK_ADVICE = "Use the start method 'spawn' or 'forkserver', as in multiprocessing.get_context('spawn')."

_thread_state = threading.local()


@runtime_checkable
class DaskClient(Protocol):
    """The part of `distributed.Client` that this package uses."""

    status: str

    def get_executor(self, *, pure: bool) -> Executor: ...

    def nthreads(self) -> Mapping[str, int]: ...


type TaskExecutor = Executor | DaskClient


@cache
def _get_first_process_id() -> int:
    """Return the id of the process that first called this function. A forked child inherits the result."""
    return os.getpid()


def check_not_forked() -> None:
    """Raise `InputError` if this process was forked from one that had already called this function.

    A fork does not copy the threads of Polars, so a query in the child would wait for them forever.
    """
    if _get_first_process_id() != os.getpid():
        raise InputError(
            "stateworth cannot run in a process that was forked after its parent used stateworth, because "
            f"Polars would deadlock. {_FORK_ADVICE}"
        )


def check_executor(executor: TaskExecutor | None) -> None:
    """Raise `InputError` if `executor` is not an executor or a Dask client, or if it forks its workers."""
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(
            "`executor` must be a concurrent.futures executor or a Dask client, "
            f"not {truncate_repr(executor)}."
        )
    context = getattr(executor, "_mp_context", None)  # `ProcessPoolExecutor` has no public accessor.
    if context is not None and context.get_start_method() == "fork":
        raise InputError(
            f"`executor` starts its workers with 'fork', after which Polars would deadlock. {_FORK_ADVICE}"
        )


def resolve_worker_count(workers: int | None) -> int:
    """Validate the thread count `workers`. If it is None, return the number of CPUs this process may use."""
    check_not_forked()
    if workers is not None:
        return parse_int("workers", workers, 1, limits.MAX_WORKER_COUNT)
    return os.process_cpu_count() or 1


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the `map_ordered` call that owns the current thread has ended.

    A long task calls this between kernels, so that Ctrl-C or an error in another task stops it.
    """
    if hasattr(_thread_state, "cancel_event") and _thread_state.cancel_event.is_set():
        raise CancelledError


def map_ordered[Item, Output](
    task: Callable[[Item], Output],
    items: Iterable[Item],
    workers: int | None = None,
    executor: TaskExecutor | None = None,
) -> Iterator[Output]:
    """Yield `task(item)` for each of `items` in order, with a bounded number of results in memory.

    Args:
        task: The function to apply. It must be picklable if `executor` uses other processes.
        items: Its arguments. Each is released after it is submitted.
        workers: The number of threads, or None for one per available CPU.
        executor: An executor or Dask client to use instead of a new thread pool.

    Raises:
        InputError: If `workers` or `executor` is invalid.
    """
    worker_count = resolve_worker_count(workers)
    queue = deque(items)
    items = (queue.popleft() for _ in range(len(queue)))  # Rebinding drops the caller's collection.
    if executor is not None:
        client = executor if isinstance(executor, DaskClient) else None
        executor, executor_worker_count = _resolve_executor(executor)
        yield from _map_on_executor(task, items, executor, max(worker_count, executor_worker_count), client)
    elif min(worker_count, len(queue)) <= 1:
        yield from map(task, items)
    else:
        with _open_thread_pool(worker_count) as pool:
            yield from _map_on_executor(task, items, pool, worker_count)


def _resolve_executor(executor: TaskExecutor) -> tuple[Executor, int]:
    """Return an object with the `Executor` interface and its worker count, which is 1 if unknown."""
    if isinstance(executor, DaskClient):
        return executor.get_executor(pure=False), sum(executor.nthreads().values())
    check_executor(executor)
    # `Executor` has no public worker count. Without one, a pool larger than `workers` would be partly idle.
    return executor, getattr(executor, "_max_workers", 1)


@contextmanager
def _open_thread_pool(worker_count: int) -> Iterator[Executor]:
    """Yield a thread pool. On exit, signal cancellation to its running tasks and wait for them."""
    cancel_event = threading.Event()
    with ThreadPoolExecutor(worker_count, initializer=_set_cancel_event, initargs=(cancel_event,)) as pool:
        try:
            yield pool
        finally:
            cancel_event.set()


def _set_cancel_event(cancel_event: threading.Event) -> None:
    _thread_state.cancel_event = cancel_event


def _map_on_executor[Item, Output](
    task: Callable[[Item], Output],
    items: Iterable[Item],
    executor: Executor,
    worker_count: int,
    client: DaskClient | None = None,
) -> Iterator[Output]:
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(task, item))
            if len(pending) > _PENDING_TASKS_PER_WORKER * worker_count:
                yield _wait_for_result(pending.popleft(), client)
        while pending:
            yield _wait_for_result(pending.popleft(), client)
    finally:
        for future in pending:
            future.cancel()


def _wait_for_result[Output](future: Future[Output], client: DaskClient | None) -> Output:
    """Return the result of `future`. A Dask future may never finish once its `client` is disconnected."""
    while client is not None and not wait([future], _CONNECTION_CHECK_SECONDS).done:
        if client.status != "running":
            raise ConnectionError(f"The Dask client is disconnected, with the status {client.status!r}.")
    return future.result()
