"""Storage for the chunks of a large table: in memory up to a limit, and then in temporary files."""

import mmap
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from stateworth.errors import InputError

MEMORY_LIMIT_BYTES = 350_000_000  # For each `SpillStore`.
_ALIGNMENT_BYTES = 64  # Each buffer in a file starts on a cache line, so that mapped arrays are aligned.


class SpillStore:
    """Holds values in memory up to `MEMORY_LIMIT_BYTES` in total, and writes the rest to temporary files.

    A file is deleted when its loader is garbage-collected.
    """

    def __init__(self) -> None:
        self._total_bytes = 0
        self._lock = threading.Lock()

    def put[Value](self, value: Value) -> Callable[[], Value]:
        """Store `value`, and return a picklable loader: a function that returns it or a copy of it.

        Raises:
            InputError: If a temporary file cannot be written.
        """
        array_buffers: list[pickle.PickleBuffer] = []
        pickle_stream = pickle.dumps(value, protocol=5, buffer_callback=array_buffers.append)
        buffers = [memoryview(pickle_stream), *(buffer.raw() for buffer in array_buffers)]
        with self._lock:
            self._total_bytes += sum(buffer.nbytes for buffer in buffers)
            if self._total_bytes <= MEMORY_LIMIT_BYTES:
                return make_memory_loader(value)
            file_name = str(self._total_bytes)  # Unique, because the total only grows.
        try:
            with self._lock:
                path = self._directory / file_name
            return _SpilledValue(self, path, buffers)
        except OSError as error:
            raise InputError(
                f"The data is too large to keep in memory, and writing temporary files in "
                f"{tempfile.gettempdir()} failed: {error.strerror}. "
                "Set TMPDIR to a writable directory with more free space."
            ) from None

    @cached_property
    def _directory(self) -> Path:
        directory = tempfile.mkdtemp(prefix="stateworth-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return Path(directory)


def make_memory_loader[Value](value: Value) -> Callable[[], Value]:
    """Return a picklable function that returns `value`."""
    return partial(_return_value, value)


def _return_value[Value](value: Value) -> Value:
    return value


class _SpilledValue[Value]:
    """The loader of a value in a file. Its arrays are memory-mapped, so they use memory only while in use."""

    def __init__(self, store: SpillStore, path: Path, buffers: list[memoryview]) -> None:
        self._store = store  # The directory is deleted when the store is garbage-collected.
        self._path = path
        self._byte_ranges = []
        weakref.finalize(self, path.unlink, missing_ok=True)
        with path.open("wb") as file:
            for buffer in buffers:
                self._byte_ranges.append(slice(file.tell(), file.tell() + buffer.nbytes))
                file.write(buffer)
                padding = bytes(-buffer.nbytes % _ALIGNMENT_BYTES)
                file.write(padding)

    def __call__(self) -> Value:
        with self._path.open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        pickle_stream, *array_buffers = (content[byte_range] for byte_range in self._byte_ranges)
        return pickle.loads(pickle_stream, buffers=array_buffers)

    def __reduce__(self) -> tuple[Callable[[Value], Callable[[], Value]], tuple[Value]]:
        """Pickle the value rather than the path, because another machine cannot read the file."""
        return make_memory_loader, (self(),)
