"""The model file format: a NumPy .npz archive of numeric arrays, with a JSON header and no pickle.

The array "header" holds UTF-8 JSON with the keys "format" and "version". The caller defines the other keys
and arrays. A table is an array of the bytes of a Parquet file, which preserves its column types.
"""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeGuard
lazy import zipfile

import numpy as np
import polars as pl

from stateworth import limits
from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.tables.paths import expand_user_path
from stateworth.tables.table import translate_read_errors

ARCHIVE_FORMAT = "npz"
FORMAT_VERSION = 1

_FORMAT_NAME = "stateworth"
_HEADER_NAME = "header"
_ZIP_SIGNATURE = b"PK\x03\x04"
_MIN_BYTES_PER_CELL = 8
_MEMORY_ADVICE = "Load it on a machine with more memory."


def is_archive_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether `source` is a path with the extension .npz."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == f".{ARCHIVE_FORMAT}"


def write_archive(stream: BinaryIO, header: Mapping[str, object], arrays: Mapping[str, np.ndarray]) -> None:
    """Write `header`, with the format's name and version, and `arrays` to `stream`."""
    text = json.dumps({"format": _FORMAT_NAME, "version": FORMAT_VERSION, **header})
    header_array = np.frombuffer(text.encode(), np.uint8)
    np.savez_compressed(stream, allow_pickle=False, **{_HEADER_NAME: header_array}, **arrays)


@contextmanager
def open_archive(path: str | os.PathLike[str]) -> Iterator[tuple[dict, dict[str, np.ndarray]]]:
    """Yield the header and the arrays of the file `path`. An exception in the block means a damaged file.

    Raises:
        InputError: If the file is unreadable, damaged, from another program, too large for memory, or in a
            newer version of the format.
    """
    foreign_file_error = InputError(
        f"{path} is not a model that stateworth saved. To create one, save an estimate, a player or a linear "
        "policy as a .npz file."
    )
    with translate_read_errors(str(path)):
        file = expand_user_path(path).open("rb")
    with file, _translate_corruption_errors(path):
        if file.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE:
            raise foreign_file_error
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if _HEADER_NAME not in members:
                raise foreign_file_error
            limits.check_memory(sum(m.file_size for m in members.values()), str(path), _MEMORY_ADVICE)

            def read_array(member: zipfile.ZipInfo) -> np.ndarray:
                # Reading the whole member verifies its checksum before NumPy parses it.
                return np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)

            header = json.loads(read_array(members.pop(_HEADER_NAME)).tobytes())
            if header.get("format") != _FORMAT_NAME:
                raise foreign_file_error
            if header["version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {truncate_repr(header['version'])}, but this release reads "
                    f"versions up to {FORMAT_VERSION}. Upgrade stateworth to load this newer file."
                )
            arrays = {name: read_array(member) for name, member in members.items()}
        yield header, arrays


@contextmanager
def _translate_corruption_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        raise InputError(
            f"The model file {path} is damaged ({truncate_repr(error)}). Copy it again, or save it again."
        ) from error


def encode_frame(frame: pl.DataFrame) -> np.ndarray:
    """Return `frame` as an array of bytes."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def decode_frame(array: np.ndarray) -> pl.DataFrame:
    """Invert `encode_frame`, or raise `InputError` if the table would not fit in memory."""
    frame = pl.scan_parquet(io.BytesIO(array.tobytes()))
    cell_count = frame.select(pl.len()).collect().item() * len(frame.collect_schema())
    limits.check_memory(_MIN_BYTES_PER_CELL * cell_count, "A table in the model file", _MEMORY_ADVICE)
    return frame.collect()
