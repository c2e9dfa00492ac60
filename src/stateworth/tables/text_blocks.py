"""Splitting of a text file into UTF-8 blocks that end at row boundaries."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.errors import InputError
from stateworth.runtime.spill import SpillStore
from stateworth.tables.input_files import InputFile

BLOCK_BYTES = 1 << 24  # A block extends beyond this size to the end of its last row.

# The byte-order mark of UTF-32-LE starts with the mark of UTF-16-LE, so UTF-32 is tested first.
_ENCODINGS_BY_BYTE_ORDER_MARK = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_SIGNATURE_BYTES = 512
_CONTROL_CHARACTER = re.compile(rb"[\x02-\x08\x0e-\x19]")
_MAX_CONTROL_CHARACTER_COUNT = 4  # In the signature of a text file. Compressed data has about 38.


class EncodingError(InputError):
    """A text file that is not valid in the expected encoding."""


@contextmanager
def translate_decoding_errors(file_name: str) -> Iterator[None]:
    """Convert a `UnicodeError` from the text file `file_name` to an `EncodingError`."""
    try:
        yield
    except UnicodeError:
        raise EncodingError(
            f"{file_name} is not valid text in the expected encoding. Specify its encoding, for example "
            "`encoding='cp1252'` or `encoding='utf-16'`."
        ) from None


class TextBlock(NamedTuple):
    """Consecutive whole rows of a text file."""

    load: Callable[[], bytes]  # Picklable. Returns the rows in UTF-8.
    line_offset: int  # The number of lines that precede the block in its file.


def split_text_file(
    file: InputFile, encoding: str | None, spill_store: SpillStore, *, has_csv_quoting: bool
) -> list[TextBlock]:
    """Split a text file into blocks at line endings.

    Args:
        file: The file.
        encoding: The encoding to transcode from. None is UTF-8, unless the file has a byte-order mark.
        spill_store: Stores the blocks of a compressed file, a transcoded file or a pipe, which is read only
            once. The blocks of any other file are read from it again on demand.
        has_csv_quoting: Whether a line ending between double quotes is part of a cell, and so cannot end
            a block.
    """
    blocks = []
    byte_offset = 0
    line_offset = 0
    with progress.track_task("Opening"), translate_decoding_errors(file.name), file.open_stream() as binary:
        encoding = encoding or _read_declared_encoding(binary, file.name)
        stream = io.TextIOWrapper(binary, encoding, newline="") if encoding else binary
        for data in _read_blocks(stream, has_csv_quoting):
            if file.uncompressed_path and not encoding:
                load: Callable[[], bytes] = partial(
                    _read_byte_range, file.uncompressed_path, byte_offset, len(data)
                )
            else:
                load = spill_store.put(data)
            blocks.append(TextBlock(load, line_offset))
            byte_offset += len(data)
            line_offset += _count_byte(data, b"\n")
    return blocks


def _read_declared_encoding(stream: io.BufferedReader, file_name: str) -> str | None:
    """Return the encoding that a byte-order mark declares, if any. A binary file raises `InputError`."""
    signature = stream.peek(_SIGNATURE_BYTES)[:_SIGNATURE_BYTES]
    for marks, encoding in _ENCODINGS_BY_BYTE_ORDER_MARK.items():
        if signature.startswith(marks):
            return encoding
    if b"\0\0\0" in signature or len(_CONTROL_CHARACTER.findall(signature)) > _MAX_CONTROL_CHARACTER_COUNT:
        raise InputError(
            f"{file_name} is not text. The suffix of a file must name its format or compression, such as "
            ".parquet, .feather, .xlsx, .csv.gz or .csv.zip."
        )
    return None


def _read_blocks(stream: io.TextIOBase | io.BufferedIOBase, has_csv_quoting: bool) -> Iterator[bytes]:
    while data := _encode_utf8(stream.read(BLOCK_BYTES)):
        segments = [data]
        quote_count = _count_byte(data, b'"') if has_csv_quoting else 0
        while line := _encode_utf8(stream.readline()):
            segments.append(line)
            if has_csv_quoting:
                quote_count += line.count(b'"')
            if quote_count % 2 == 0:  # The line ends outside quotes.
                break
        yield b"".join(segments)


def _encode_utf8(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _count_byte(data: bytes, byte: bytes) -> int:
    """Return `data.count(byte)`, computed with vectorized operations for speed."""
    if byte not in data:
        return 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte)))


def _read_byte_range(path: Path, byte_offset: int, byte_count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(byte_offset)
        return file.read(byte_count)
