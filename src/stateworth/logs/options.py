"""The options that control how a log is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from numbers import Real

from stateworth.errors import InputError
from stateworth.messages import truncate_repr

ColumnNames = str | Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """The options of `estimate` and `improve` that control how a log is read.

    For a column option, None selects the column by its usual names, and "" means that the log has no such
    column. Several columns are given as a list, or as one comma-separated string.

    Attributes:
        episode: The columns that identify an episode.
        order: The columns of numbers, dates or times that sort the rows of an episode.
        state: The columns that together form the state.
        action: The column of the action taken.
        reward: A column, SQL expression or constant: the reward of the step that leaves the row's state.
        terminated: A column or SQL expression: whether the step reached a terminal state.
        truncated: A column or SQL expression: whether the episode was truncated after the step.
        complete: A column or SQL expression that is evaluated on the last row of each episode: true means
            that the episode is terminated, and false that it is truncated.
        as_of: The time at which the observation of truncated episodes ended. None is the log's latest time.
        cluster: The columns that identify a cluster: a set of episodes that is independent of all others.
        where: A column or SQL expression: whether to read the row.
        successes: For paths, a column or SQL expression: the number of journeys that converted.
        failures: For paths, a column or SQL expression: the number of journeys that did not convert.
        end_time: With `elapsed`, the column of the time at which each event ended.
        duplicates: "drop" or "keep" the rows that are identical to an earlier row of their episode. None
            keeps them, but is an error if files overlap.
        similar_labels: "merge" or "keep" labels that differ only in letter case. None is an error for them.
        weight: A column, SQL expression or constant: the number of times that the episode occurred.
        propensity: A column, SQL expression or constant: the behavior policy's probability of the action.
        next_state: The columns of the next state, one for each column of `state`.
        path: The column that holds a whole episode in each cell, such as "a > b > c".
        elapsed: A unit of time, such as "days". The reward is then the time until the episode's next row.
            With a minus sign, as in "-days", the reward is the negative of that time.
        outcome: A column or SQL expression: the episode's final result, repeated on its rows.
        player: The column of the player to move, in a two-player constant-sum game.
        features: The columns of a value function, which replace `state`.
        by: The columns that define groups, each of which is read as a separate log. None is no grouping.
        history: The number of preceding states that are added to each state.
        encoding: The encoding of text files. None is UTF-8.
        date_format: A `strptime` format for dates, or the unit of numeric times, such as "seconds".
        decimal: The decimal mark, "." or ",". None infers it.
        sheet: The name or number of the sheet of a workbook. None is the largest visible sheet.

    Raises:
        InputError: If an option is not a string, a number, a list, a tuple or None.
    """

    episode: ColumnNames = None
    order: ColumnNames = None
    state: ColumnNames = None
    action: str | None = None
    reward: str | float | None = None
    terminated: str | None = None
    truncated: str | None = None
    complete: str | None = None
    as_of: str | float | date | None = None
    cluster: ColumnNames = None
    where: str | None = None
    successes: str | None = None
    failures: str | None = None
    end_time: ColumnNames = None
    duplicates: str | None = None
    similar_labels: str | None = None
    weight: str | float | None = None
    propensity: str | float | None = None
    next_state: ColumnNames = None
    path: str | None = None
    elapsed: str | None = None
    outcome: str | None = None
    player: str | None = None
    features: ColumnNames = None
    by: ColumnNames = None
    history: int = 0
    encoding: str | None = None
    date_format: str | None = None
    decimal: str | None = None
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_time = name == "as_of" and isinstance(value, date)
            if not (is_time or isinstance(value, str | Real | list | tuple | None)):
                raise InputError(
                    f"`{name}` must be a string or a number, "
                    f"not the {type(value).__name__} {truncate_repr(value)}."
                )


# For each pair of options that cannot be combined, the reason.
_INCOMPATIBLE_OPTIONS = {
    ("features", "state"): "the features are the state. Remove `state`, and list its columns in `features`",
    ("features", "path"): "a path has no columns for each step. Use a log with one row for each step",
    ("features", "history"): "`history` extends discrete states. Add the earlier values as columns instead",
    ("outcome", "elapsed"): "`elapsed` makes every reward a time",
    ("outcome", "successes"): "`successes` already gives the outcomes of a path",
    ("player", "elapsed"): "the time that passes is not won by one player and lost by the other",
}


def validate_option_combinations(options: LogOptions) -> None:
    """Raise `InputError` if `features` is an empty list, or two of `options` cannot be combined."""
    if options.features not in (None, "") and not options.features:
        raise InputError(f"`features` must name at least one column, not {options.features!r}.")
    for (name, other_name), reason in _INCOMPATIBLE_OPTIONS.items():
        if getattr(options, name) and getattr(options, other_name):
            raise InputError(f"`{name}` cannot be combined with `{other_name}`, because {reason}.")
