"""Resolution of user-supplied paths and glob patterns."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from stateworth.errors import InputError

_URL_SCHEME = r"\w\w+://"  # One letter would be a Windows drive.
_SORT_KEY_DIGIT_COUNT = 20  # Enough for any 64-bit integer.
_PARTITION_DIRECTORY = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
# Delta Lake, Hudi and Iceberg keep deleted rows in their Parquet files.
_TRANSACTION_LOG_PATTERNS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")


def has_path_syntax(text: str) -> bool:
    """Return whether `text` contains a period or a path separator, which distinguishes a path from a name."""
    return any(character in text for character in "./\\")


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with ~ expanded to the home directory. As in a shell, an unknown ~user is unchanged."""
    unexpanded_path = Path(path)
    try:
        return unexpanded_path.expanduser()
    except RuntimeError, ValueError:
        return unexpanded_path


def expand_pattern(pattern: str | os.PathLike[str]) -> list[Path]:
    """Return the files of a path, a glob pattern or a directory of Parquet files, in natural sort order.

    Raises:
        InputError: `pattern` is a URL or a directory of another kind, or matches no file.
    """
    pattern = os.fspath(pattern)
    if re.match(_URL_SCHEME, pattern):
        raise InputError(f"{pattern} is a URL, and only local files can be read. Download it first.")
    path = expand_user_path(pattern)
    if path.is_dir():
        if any(any(path.glob(log_pattern)) for log_pattern in _TRANSACTION_LOG_PATTERNS):
            raise InputError(
                f"{pattern!r} is a Delta Lake, Hudi or Iceberg table, whose files may include deleted rows. "
                "Export its current version to Parquet."
            )
        if not (files := _list_dataset_files(path)):
            raise InputError(
                f"{pattern!r} is a directory, but not a Parquet data set. Pass a file, or a glob such as "
                f"'{path / '*.csv'}'."
            )
    else:
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        if not (files := [Path(match) for match in matches if not Path(match).is_dir()]):
            raise InputError(f"There is no file {pattern}. Check the file name and the directory.")
    return sorted(files, key=_make_natural_sort_key)


def _list_dataset_files(directory: Path) -> list[Path]:
    """Return the Parquet files in `directory` and in its partition directories, such as year=2024."""
    files = []
    for path in directory.iterdir():
        if path.is_dir():
            files += _list_dataset_files(path) if _PARTITION_DIRECTORY.fullmatch(path.name) else []
        elif ".parquet" in path.suffixes[-2:] and not path.name.startswith((".", "_")):
            files.append(path)
    return files


def _make_natural_sort_key(path: Path) -> str:
    """Return `path` with zero-padded numbers, so that part2 sorts before part10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(_SORT_KEY_DIGIT_COUNT), str(path))


def parse_partition_values(path: Path) -> dict[str, str | None]:
    """Return the value of each Hive partition column of the file `path`, as in year=2024/part0.parquet."""
    matches = takewhile(bool, (_PARTITION_DIRECTORY.fullmatch(parent.name) for parent in path.parents))
    return {
        unquote(match[1]): None if match[2] == _NULL_PARTITION_VALUE else unquote(match[2])
        for match in reversed(list(matches))
        if match
    }


def find_input_files(*sources: object) -> Iterator[Path]:
    """Yield the absolute path of each existing file that `sources` refer to.

    A source may be anything that `expand_pattern` accepts, or a problem or result with `input_files`. Other
    sources are ignored.
    """
    for source in sources:
        if isinstance(source, str | os.PathLike):
            with suppress(ValueError, OSError):  # The reader reports an invalid source.
                yield from [path.absolute() for path in expand_pattern(source) if path.is_file()]
        elif isinstance(input_files := getattr(source, "input_files", None), tuple):
            yield from input_files
