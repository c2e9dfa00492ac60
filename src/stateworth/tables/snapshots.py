"""Opening of a source a second time, with a guarantee that it has the same rows."""

import os
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path

from stateworth.errors import InputError
from stateworth.runtime.spill import make_memory_loader
from stateworth.tables.input_files import STANDARD_INPUT
from stateworth.tables.memory_readers import is_batched_result
from stateworth.tables.paths import find_input_files
from stateworth.tables.readers import open_chunks
from stateworth.tables.table import TableChunk

type ChunkOpener = Callable[[], list[TableChunk]]  # It is picklable.
type _FileVersion = tuple[int, int, int] | None


def open_with_snapshot(
    source: object, *, encoding: str | None, decimal: str | None, sheet: str | int | None
) -> tuple[list[TableChunk], ChunkOpener]:
    """Return `open_chunks(source)`, and a function that opens the same rows again or raises `InputError`.

    The returned function rereads regular files if they have not changed, and regenerates a simulation. For
    any other source, such as a table or a pipe, it keeps a reference to the chunks and returns them.
    """
    open_source = partial(open_chunks, encoding=encoding, decimal=decimal, sheet=sheet)
    versions = [(path, _get_file_version(path)) for path in _list_regular_files(source)]
    chunks = open_source(source)
    if versions:
        return chunks, partial(_reopen_files, open_source, copy(source), versions)
    return chunks, partial(open_source, source) if is_batched_result(source) else make_memory_loader(chunks)


def _list_regular_files(source: object) -> list[Path]:
    """Return the files of `source`, or no file if any of its items is not a regular file."""
    files = []
    for item in source if isinstance(source, list | tuple) else [source]:
        is_path = isinstance(item, str | os.PathLike) and item != STANDARD_INPUT
        if not is_path or not (matches := list(find_input_files(item))):
            return []
        files += matches
    return files


def _get_file_version(path: Path) -> _FileVersion:
    """Return the size and the times of the last change of `path`, or None if it cannot be accessed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _reopen_files(
    open_source: Callable[[object], list[TableChunk]],
    source: object,
    versions: list[tuple[Path, _FileVersion]],
) -> list[TableChunk]:
    for path, version in versions:
        if _get_file_version(path) != version:
            raise InputError(
                f"{path} has changed or been removed since the estimate read it. Estimate again."
            )
    # `source` matches other files after a change of the working directory, or if a glob has new matches.
    paths = [path for path, _ in versions]
    return open_source(source if _list_regular_files(source) == paths else paths)
