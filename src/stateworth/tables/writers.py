"""Atomic writing of tables as CSV, Parquet or JSON, one batch at a time and at full precision."""

import io
import os
import secrets
import shutil
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import polars as pl
from polars.datatypes import unpack_dtypes
from polars.io.plugins import register_io_source

from stateworth.errors import InputError
from stateworth.tables.escaping import escape_cells, needs_escaping
from stateworth.tables.paths import expand_user_path

_SLICE_ROW_COUNT = 1 << 18  # Bounds the size of the text that is buffered in memory.
_TEMPORARY_NAME_RANDOM_BYTES = 6


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` if `path` cannot be written. Call this before an expensive computation."""
    with _translate_write_errors(path):
        _create_temporary_file(_resolve_target(path), Path(path).suffix).unlink()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, and rename it to `path` if no exception occurs.

    An existing file keeps its permissions, and is unchanged after a failure.

    Raises:
        InputError: `path` cannot be written, or the body raises an `OSError` other than `BrokenPipeError`.
    """
    with _translate_write_errors(path):
        target_path = _resolve_target(path)
        temporary_path = _create_temporary_file(target_path, Path(path).suffix)
        try:
            yield temporary_path
            with suppress(FileNotFoundError):
                shutil.copymode(target_path, temporary_path)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_table(
    batches: Iterable[pl.DataFrame], target: str | os.PathLike[str] | IO[bytes], file_format: str
) -> None:
    """Write `batches` as one table.

    Args:
        batches: At least one frame. All have the same schema.
        target: A path, which is written atomically, or a binary stream.
        file_format: "csv", "parquet" or "json".

    Raises:
        InputError: `target` is a path that cannot be written. The errors of a stream propagate unchanged.
    """
    write_batches = {"csv": _write_csv, "parquet": _write_parquet, "json": _write_json}[file_format]
    if isinstance(target, str | os.PathLike):
        with write_atomically(target) as temporary_path, temporary_path.open("wb") as file:
            write_batches(batches, file)
    else:
        write_batches(batches, target)
        target.flush()


def _resolve_target(path: str | os.PathLike[str]) -> Path:
    """Return `path` with symbolic links resolved. If it exists, it must be a writable regular file."""
    if "\0" in os.fspath(path):
        raise InputError(f"The output path {path!r} contains a null character. Choose another path.")
    target_path = Path(os.path.realpath(expand_user_path(path)))
    if target_path.exists() and not (target_path.is_file() and os.access(target_path, os.W_OK)):
        raise InputError(f"Cannot write {path}: it is read-only or not a regular file. Choose another path.")
    return target_path


def _create_temporary_file(target_path: Path, suffix: str) -> Path:
    """Create an empty file in the directory of `target_path`, so that renaming it is atomic."""
    temporary_path = target_path.with_name(f".{secrets.token_hex(_TEMPORARY_NAME_RANDOM_BYTES)}.part{suffix}")
    temporary_path.touch(exist_ok=False)
    return temporary_path


@contextmanager
def _translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None


def _slice_batches(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield `batches` in slices. An empty batch is yielded too, because it provides the column names."""
    for batch in batches:
        yield from batch.iter_slices(_SLICE_ROW_COUNT) if batch.height else [batch]


def _stringify_cells(series: pl.Series) -> pl.Series:
    cells = [None if cell is None else str(cell) for cell in series.to_list()]
    return pl.Series(series.name, cells, pl.String)


def _stringify_unsupported_columns(batch: pl.DataFrame, unsupported_dtypes: set[type]) -> pl.DataFrame:
    """Convert to text each column of `batch` that has one of `unsupported_dtypes`, at any nesting depth."""
    return batch.with_columns(
        _stringify_cells(series) for series in batch if unsupported_dtypes & unpack_dtypes(series.dtype)
    )


def _write_csv(batches: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    for batch_index, batch in enumerate(_slice_batches(batches)):
        cells = pl.DataFrame([_to_csv_cells(series.alias(str(index))) for index, series in enumerate(batch)])
        if batch_index == 0:  # The header is written as a data row, so that its names are escaped too.
            header = _to_csv_cells(pl.Series(batch.columns, dtype=pl.String)).to_frame().transpose()
            file.write(header.write_csv(include_header=False).encode())
        # Polars would wrap an `OSError` from `file` in its own exception type, so Polars writes to a buffer.
        buffer = io.BytesIO()
        cells.write_csv(buffer, include_header=False)
        file.write(buffer.getbuffer())


def _to_csv_cells(series: pl.Series) -> pl.Series:
    """Return `series` in a dtype that CSV supports, with its text escaped."""
    if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object):
        series = _stringify_cells(series)
    elif series.dtype == pl.Duration:
        series = series.dt.to_string()
    if series.dtype in (pl.String, pl.Categorical, pl.Enum) and needs_escaping(
        text := series.cast(pl.String)
    ):
        return text.to_frame("text").select(escape_cells(pl.first())).to_series().alias(series.name)
    return series


def _write_json(batches: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    """Write the rows of all `batches` as one JSON array of objects."""
    file.write(b"[")
    separator = b""
    for batch in _slice_batches(batches):
        if batch.height:
            supported_batch = _stringify_unsupported_columns(batch, {pl.Binary, pl.Object})
            records = supported_batch.write_json()[1:-1]  # Without the array's brackets.
            file.write(separator + records.encode())
            separator = b","
    file.write(b"]\n")


def _write_parquet(batches: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    """Stream `batches` to `file` through the Polars Parquet sink.

    Polars wraps an exception from `batches` or `file` in its own type, so the original is recorded and
    raised in its place.
    """
    supported_batches = (_stringify_unsupported_columns(batch, {pl.Object}) for batch in batches)
    first_batch = next(supported_batches)
    original_errors: list[Exception] = []

    @contextmanager
    def record_errors() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            original_errors.append(error)
            raise

    def generate_batches(*_pushdown_arguments: object) -> Iterator[pl.DataFrame]:
        with record_errors():
            yield first_batch
            yield from supported_batches

    class ErrorRecordingStream(io.RawIOBase):
        def write(self, data: Buffer) -> int:
            with record_errors():
                return file.write(data)

    try:
        source = register_io_source(generate_batches, schema=first_batch.schema)
        source.sink_parquet(ErrorRecordingStream())  # type: ignore[call-overload]
    except Exception:
        if original_errors:
            raise original_errors[0] from None
        raise
