"""Saving of reports. A file is written atomically, and never overwrites an input."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import truncate_repr
from stateworth.report.spec import ReportSpec
from stateworth.tables.archives import ARCHIVE_FORMAT
from stateworth.tables.paths import expand_user_path
from stateworth.tables.writers import check_writable, write_atomically, write_table
lazy from stateworth.report.html import render_page
lazy from stateworth.report.plots.figure import render_default_plot

IMAGE_FORMATS = ("png", "svg", "pdf")
FILE_FORMATS = ("csv", "parquet", "json", "html", *IMAGE_FORMATS, ARCHIVE_FORMAT)


def validate_output_path(path: str | os.PathLike[str], input_files: Iterable[Path]) -> None:
    """Raise `InputError` if `path` has an unknown extension, is not writable, or is one of `input_files`."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The output file must be a path, such as 'result.csv', not {truncate_repr(path)}.")
    output_file = _resolve_path(path)
    if get_file_format(path) not in FILE_FORMATS:
        extensions = [f".{file_format}" for file_format in FILE_FORMATS]
        raise make_unknown_name_error("extension", output_file.suffix, extensions, repr(str(path)))
    check_writable(output_file)
    if output_file.exists() and any(file.exists() and output_file.samefile(file) for file in input_files):
        raise InputError(
            f"The output file {str(path)!r} is one of the inputs, and saving would overwrite it. "
            "Choose another path."
        )


def get_file_format(path: str | os.PathLike[str]) -> str:
    """Return the extension of `path` in lowercase, without the dot."""
    return _resolve_path(path).suffix.lower().removeprefix(".")


@contextmanager
def open_output_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary stream whose contents replace `path` if the block exits without an exception."""
    with write_atomically(_resolve_path(path)) as temporary_path, temporary_path.open("wb") as stream:
        yield stream


def write_report(spec: ReportSpec, stream: BinaryIO, file_format: str, *, overall: bool = False) -> None:
    """Write `spec` to `stream`.

    Args:
        spec: The report.
        stream: The destination.
        file_format: One of `FILE_FORMATS`, except "npz", which holds a model and no report.
        overall: Whether CSV, Parquet and JSON hold `spec.overall` instead of the main table.
    """
    if file_format == "html":
        stream.write(render_page(spec).encode(errors="backslashreplace"))
    elif file_format in IMAGE_FORMATS:
        stream.write(render_default_plot(spec, file_format))
    else:
        batches = [spec.get_overall_section().table] if overall else spec.iter_batches()
        write_table(batches, stream, file_format)


def _resolve_path(path: str | os.PathLike[str]) -> Path:
    return expand_user_path(path).absolute()
