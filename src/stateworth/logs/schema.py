"""The schema of a log: its layout (transitions, events or paths), and the column for each role."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import polars as pl

from stateworth.errors import InputError
from stateworth.logs.feature_columns import FeatureColumn
from stateworth.messages import format_argument
from stateworth.tables.expressions import Expression
from stateworth.tables.labels import to_label_text

# The roles that accept an SQL expression in place of a column.
EXPRESSION_ROLES = (
    "reward", "outcome", "successes", "failures", "terminated", "truncated", "complete", "weight",
    "propensity", "where",
)  # fmt: skip
_SQL_KEYWORDS = {"case", "end", "from", "group", "order", "to"}  # Those that are common as column names.
_STEP_ROLES = ("episode", "order", "state", "features", "next_state")
_OTHER_ROLES = ("action", "player", "next_player", *EXPRESSION_ROLES, "end_time", "by", "cluster")


@dataclass(frozen=True, kw_only=True)
class LogSchema:
    """The columns of the source for each role. The field of a role that the log lacks is empty.

    A *role* is a column option of `LogOptions`, which documents the fields of the same names. In a log of
    paths, `state` is ("state",), which is not a column of the source. With `features`, `state` is empty.

    Attributes:
        entered_state: In a log of status changes that is read as events, the columns of the new status. The
            labels are read from these columns, and reported under the names in `state`.
        feature_columns: The name and type of each column of `features`.
        next_player: In a log of transitions, the column of the player to move in the next state.
        path_separator: The text between the states of a path.
        is_count_table: Whether each row is a distinct transition with its frequency.
        is_done_flag: Whether `terminated` has a name such as "done", so it may mark truncation too.
        elapsed_unit: The unit of time, such as "days", if the reward is the elapsed time.
        is_elapsed_cost: Whether the reward is the negative of the elapsed time.
        timestamp: The columns that give the time of each row: one, or a date and a time of day.
        is_timestamp_optional: Whether `timestamp` was not requested, so an invalid cell is no error.
        deferred_timestamp: The columns to use as `timestamp` if the log proves to have truncated episodes.
        has_dates: Whether `timestamp` holds dates or Unix times, as opposed to times with no fixed origin.
        date_formats: The `date_format` for each column of `order`, `timestamp` and `end_time`.
        expressions: The compiled form of each role's value that is an SQL expression, by its text.
        inferred_roles: The roles whose columns were selected by their names, and not by the user.
        alternatives: For an inferred role, another column that has one of its usual names.
    """

    state: tuple[str, ...]
    features: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    path: str = ""
    episode: tuple[str, ...] = ()
    order: tuple[str, ...] = ()
    next_state: tuple[str, ...] = ()
    action: str = ""
    reward: str = ""
    outcome: str = ""
    player: str = ""
    successes: str = ""
    failures: str = ""
    terminated: str = ""
    truncated: str = ""
    complete: str = ""
    cluster: tuple[str, ...] = ()
    weight: str = ""
    propensity: str = ""
    where: str = ""
    end_time: tuple[str, ...] = ()
    history: int = 0
    duplicates: str | None = None
    similar_labels: str | None = None

    entered_state: tuple[str, ...] = ()
    feature_columns: tuple[FeatureColumn, ...] = ()
    next_player: str = ""
    path_separator: str = ">"
    is_count_table: bool = False
    is_done_flag: bool = False
    elapsed_unit: str = ""
    is_elapsed_cost: bool = False
    timestamp: tuple[str, ...] = ()
    is_timestamp_optional: bool = False
    deferred_timestamp: tuple[str, ...] = ()
    has_dates: bool = False
    date_formats: dict[str, str | None] = field(default_factory=dict)
    expressions: dict[str, Expression] = field(default_factory=dict)
    inferred_roles: frozenset[str] = frozenset()
    alternatives: dict[str, str] = field(default_factory=dict)

    @property
    def layout(self) -> str:
        """What the rows are: "paths", "transitions" or "events"."""
        if self.path:
            return "paths"
        return "transitions" if self.next_state else "events"

    @property
    def roles(self) -> list[str]:
        """The roles for which the log has a column or an expression."""
        layout_roles = ("path",) if self.path else _STEP_ROLES
        return [role for role in (*layout_roles, *_OTHER_ROLES) if getattr(self, role)]

    @property
    def state_names(self) -> tuple[str, ...]:
        """The names of the label columns of a state. With `features`, one constant column stands for them."""
        return self.state or ("(features)",)

    @property
    def has_end_flag(self) -> bool:
        """Whether a column or an expression says which episodes are terminated."""
        return bool(self.terminated or self.truncated or self.complete)

    @property
    def required_columns(self) -> list[str]:
        """The columns that must be read, including the inputs of expressions."""
        names = [name for role in self.roles for name in self.get_columns(role)] + list(self.timestamp)
        for expression in self.expressions.values():
            names += expression.columns
        return [name for name in dict.fromkeys(names) if name not in self.expressions]

    def get_columns(self, role: str) -> tuple[str, ...]:
        """Return the columns, or the expression, that are read for `role`."""
        columns = (role == "state" and self.entered_state) or getattr(self, role)
        return (columns,) if columns and isinstance(columns, str) else tuple(columns)

    def format_operand(self, role: str) -> str:
        """Return the column or expression of `role` as an operand for an SQL expression in advice."""
        text: str = getattr(self, role)
        return f"({text})" if text in self.expressions else quote_column(text)

    def describe_roles(self) -> str:
        """Return the columns for each role, with * if inferred: "episode: session*; reward: amount"."""
        descriptions = {
            role: ", ".join(self.get_columns(role)) + ("*" if role in self.inferred_roles else "")
            for role in self.roles
        }
        if self.episode and not self.order:
            descriptions["order"] = "as in the file"
        if self.elapsed_unit:
            sign = "minus the " if self.is_elapsed_cost else ""
            descriptions["reward"] = (
                f"{sign}{self.elapsed_unit} until the next {' and '.join(self.timestamp)}"
            )
        return "; ".join(f"{role.replace('_', ' ')}: {text}" for role, text in descriptions.items())

    @contextmanager
    def explain_inference(self, role: str) -> Iterator[None]:
        """If `role` is inferred, add to an `InputError` about its cells how to select another column."""
        try:
            yield
        except InputError as error:
            alternative = self.alternatives.get(role, "")
            is_required = not alternative and role in ("state", "reward", "action")
            has_advice = "`" in str(error)  # The message already names an option.
            if role not in self.inferred_roles or is_required or has_advice:
                raise
            raise InputError(
                f"{error} The column was selected for `{role}` by its name. If it has another meaning, use "
                f"{format_argument(role, alternative)}."
            ) from None


def quote_column(name: str) -> str:
    """Return the column `name` as an SQL identifier, for the advice in an error message."""
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", name) and name.lower() not in _SQL_KEYWORDS
    return name if is_plain else '"' + name.replace('"', '""') + '"'


def format_label_condition(name: str, labels: pl.Series) -> str:
    """Return the SQL condition that the column `name` has one of `labels`."""
    column = quote_column(name) if labels.dtype == pl.String else f"CAST({quote_column(name)} AS TEXT)"
    literals = ["'" + label.replace("'", "''") + "'" for label in to_label_text(labels)]
    return f"{column} = {literals[0]}" if len(literals) == 1 else f"{column} IN ({', '.join(literals)})"
