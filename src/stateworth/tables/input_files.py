"""Opening of one input as a stream of uncompressed bytes: a file, a compressed file or standard input."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from io import BufferedIOBase, BufferedReader
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple
lazy import zipfile

from stateworth.errors import InputError
from stateworth.messages import format_list

STANDARD_INPUT = "-"

# The standard library's module for each suffix. Each module has an `open` function.
_COMPRESSION_MODULES = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd",
    ".zstd": "compression.zstd",
}
_PARQUET_SIGNATURE = b"PAR1"


class InputFile(NamedTuple):
    """One input.

    Attributes:
        name: The name in messages.
        suffix: The lowercase suffix of the uncompressed content, such as ".csv" for log.csv.gz.
        open_stream: Opens the uncompressed content.
        uncompressed_path: The absolute path if this is an uncompressed regular file, which can be reread.
    """

    name: str
    suffix: str
    open_stream: Callable[[], AbstractContextManager[BufferedReader]]
    uncompressed_path: Path | None = None


def describe_file(path: Path) -> InputFile:
    """Return the input at `path`. Its last suffix determines how it is decompressed."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        member = _find_zip_member(path)
        suffix = PurePosixPath(member).suffix.lower()
        return InputFile(str(path), suffix, partial(_open_zip_member, path, member))
    if suffix in _COMPRESSION_MODULES or suffix == ".snappy":
        module_name = _COMPRESSION_MODULES.get(suffix)
        suffix = Path(path.stem).suffix.lower()
        if module_name and not _is_parquet_file(path):
            return InputFile(str(path), suffix, lambda: _add_buffer(import_module(module_name).open(path)))
    return InputFile(str(path), suffix, lambda: path.open("rb"), path.resolve() if path.is_file() else None)


def describe_standard_input() -> InputFile:
    """Return standard input, as delimited text."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError(f"{STANDARD_INPUT!r} means standard input, but no file or pipe is connected to it.")
    return InputFile("standard input", "", lambda: open(sys.stdin.fileno(), "rb", closefd=False))


def _is_parquet_file(path: Path) -> bool:
    """Return whether `path` is Parquet. In a name such as log.parquet.gzip, gzip is the internal codec."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_PARQUET_SIGNATURE)) == _PARQUET_SIGNATURE


def _find_zip_member(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files of metadata, such as __MACOSX/._log.csv.
        members = [
            name
            for name in archive.namelist()
            if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
        ]
    if len(members) != 1:
        raise InputError(
            f"Expected one file in the archive {path}, but it has {format_list(members) or 'none'}. "
            "Extract the files to read."
        )
    return members[0]


def _open_zip_member(path: Path, member: str) -> BufferedReader:
    with zipfile.ZipFile(path) as archive:  # The file stays open until the member is closed.
        return _add_buffer(archive.open(member))


def _add_buffer(stream: IO[bytes] | BufferedIOBase) -> BufferedReader:
    return BufferedReader(stream)  # type: ignore[arg-type]
