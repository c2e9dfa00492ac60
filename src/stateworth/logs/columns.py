"""Resolution of the column for a role: the one that the options specify, or else one with a usual name."""

import re
from contextlib import suppress
from numbers import Real

from stateworth.errors import InputError
from stateworth.logs.options import LogOptions
from stateworth.logs.roles import ROLES
from stateworth.logs.sample import LogSample
from stateworth.messages import format_list, truncate_repr
from stateworth.tables.expressions import find_expression_columns
from stateworth.tables.table import TableChunk, find_column, require_column

_MAX_LISTED_COLUMNS = 20
_SAMPLED_CATEGORIES = ("episode", "order", "cluster")  # Most checks read these, so they are loaded together.


class ColumnResolver:
    """Finds the columns of `chunk` that `options` specify or imply. An absent column is returned as "".

    A *role* is a column option of `LogOptions`, such as "state". A *category* is any key of `ROLES`.
    """

    def __init__(self, chunk: TableChunk, options: LogOptions, *, is_only_chunk: bool = False) -> None:
        self.columns = chunk.columns
        self.source_name = chunk.locator.name
        self.options = options
        self.date_format = None if options.date_format is None else str(options.date_format)
        self._usual_columns: dict[str, list[str]] = {}
        likely_columns = [
            name for category in _SAMPLED_CATEGORIES for name in self.list_usual_columns(category)
        ]
        self.sample = LogSample(chunk, self.date_format, likely_columns, is_only_chunk=is_only_chunk)

    def find_column(self, *names: str) -> str:
        """Return the column that matches the first of `names` that is present."""
        return find_column(self.columns, names, self.source_name) or ""

    def require_column(self, name: str) -> str:
        """Return the column that matches `name`, or raise `InputError`."""
        return require_column(self.columns, name, self.source_name)

    def list_usual_columns(self, category: str) -> list[str]:
        """Return the columns that have a usual name of `category`, in order of precedence."""
        if category not in self._usual_columns:
            remaining, matches = list(self.columns), []
            names = ROLES[category].names.split() if category in ROLES else []
            with suppress(InputError):  # A name that two columns share is an error in `find_usual_column`.
                while column := find_column(remaining, names, self.source_name):
                    matches.append(column)
                    remaining.remove(column)
            self._usual_columns[category] = matches
        return self._usual_columns[category]

    def find_usual_column(self, category: str, episode: tuple[str, ...] = ()) -> str:
        """Return the first plausible column with a usual name of `category`, given the `episode` columns."""
        if category not in ROLES:
            return ""
        role, candidates = ROLES[category], self.list_usual_columns(category)
        if role.is_plausible and len(candidates) > 1:
            return next(
                (name for name in candidates if role.is_plausible(self.sample, name, episode)), candidates[0]
            )
        return self.find_column(*role.names.split())

    def resolve_columns(self, role: str, category: str = "") -> tuple[str, ...]:
        """Return the columns for `role`. The usual names are those of `category`, or else of `role`."""
        requested = getattr(self.options, role)
        if requested is None:
            usual_column = self.find_usual_column(category or role)
            return (usual_column,) if usual_column else ()
        if isinstance(requested, str):
            is_column = requested in self.columns  # The name of a column may contain a comma.
            requested = [requested] if is_column else [name.strip() for name in requested.split(",")]
        if not isinstance(requested, list | tuple) or not all(isinstance(name, str) for name in requested):
            raise InputError(f"`{role}` must be the name of a column, not {truncate_repr(requested)}.")
        return tuple(dict.fromkeys(self.require_column(name) for name in requested if name))

    def resolve_column(self, role: str, category: str = "") -> str:
        """Return the single column for `role`, as `resolve_columns` finds it."""
        columns = self.resolve_columns(role, category)
        if len(columns) > 1:
            raise InputError(f"`{role}` must be one column, not {format_column_names(columns)}.")
        return columns[0] if columns else ""

    def resolve_expression(self, role: str, category: str = "") -> str:
        """Return the column for `role`, or else the SQL expression that its option gives."""
        requested = getattr(self.options, role)
        if isinstance(requested, Real):
            return str(requested)
        if not isinstance(requested, str) or not requested:
            return self.resolve_column(role, category)
        # Column names match regardless of punctuation, but "-cost" is an expression, not the column "cost".
        column = self.find_column(requested)
        if column.lower() == requested.lower() or (column and re.fullmatch(r"[\w ]+", requested)):
            return column
        for name in find_expression_columns(requested):
            self.require_column(name)
        return requested

    def make_missing_column_error(self, role: str, advice: str) -> InputError:
        """Return the error for a required `role` that has no column, with `advice` at its end."""
        return InputError(
            f"No {role} column was found in {self.source_name}, whose columns are "
            f"{format_column_names(self.columns)}. Specify it with `{role}`. {advice}"
        )


def format_column_names(names: tuple[str, ...]) -> str:
    """Return `names` in quotes, separated by commas."""
    return format_list(map(repr, names), _MAX_LISTED_COLUMNS)
