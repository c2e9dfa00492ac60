"""The options of the command, keyed by the Python keyword that each one sets.

An option that is not given is not passed to the public function, so defaults are defined only there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import click

from stateworth.limits import MAX_WORKER_COUNT
from stateworth.validation import parse_choice, parse_float, parse_int

_ERROR_SUBJECT = "the value"  # Click prefixes the message with the name of the option.


@dataclass(frozen=True)
class OptionSpec:
    """The definition of a command-line option."""

    metavar: str | None  # The placeholder for its value in the help, or None for a boolean flag.
    help: str
    parse: Callable[[str], object] = str
    flags: tuple[str, ...] = ()  # With the long flag last. The default is the keyword with hyphens.
    is_repeatable: bool = False

    @property
    def is_boolean(self) -> bool:
        """Whether the option is a flag that takes no value."""
        return self.metavar is None


_parse_number = partial(parse_float, _ERROR_SUBJECT)
_parse_count = partial(parse_int, _ERROR_SUBJECT, minimum=0)


def _parse_change(text: str) -> tuple[int, str]:
    count, _, problem = text.partition("=")
    if not problem:
        raise ValueError(f"the value must have the form N=PROBLEM, such as 500=cliff, not {text!r}.")
    return parse_int("the count before '='", count.strip()), problem


LOG_OPTIONS = {
    "episode": OptionSpec("COLUMNS", "The columns that identify the episode, separated by commas."),
    "order": OptionSpec("COLUMNS", "The columns that sort the steps of an episode. Default: the row order."),
    "state": OptionSpec("COLUMNS", "The columns that hold the state, separated by commas."),
    "action": OptionSpec("COLUMN", "The column that holds the action."),
    "reward": OptionSpec("SQL", "A column or SQL expression for the reward of the step."),
    "next_state": OptionSpec("COLUMNS", "The columns that hold the next state, one for each state column."),
    "terminated": OptionSpec("SQL", "A column or SQL expression that is true if the step ends its episode."),
    "truncated": OptionSpec(
        "SQL", "A column or SQL expression that is true if the episode is truncated after the step."
    ),
    "complete": OptionSpec(
        "SQL",
        "A column or SQL expression for the last row of an episode: true if it ended, false if it is open.",
    ),
    "as_of": OptionSpec("TIME", "The time at which the log was exported. Default: its latest timestamp."),
    "cluster": OptionSpec("COLUMNS", "The independent unit of the intervals, such as the customer."),
    "where": OptionSpec("SQL", "Read only the rows where this column or SQL expression is true."),
    "successes": OptionSpec("SQL", "For paths, a column or SQL expression for the journeys that converted."),
    "failures": OptionSpec("SQL", "For paths, a column or SQL expression for the journeys that did not."),
    "end_time": OptionSpec("COLUMNS", "With --elapsed, the column that holds the time when an event ended."),
    "duplicates": OptionSpec("drop|keep", "How to handle a row that repeats an earlier row of its episode."),
    "similar_labels": OptionSpec("merge|keep", "How to handle labels that differ only in letter case."),
    "weight": OptionSpec("SQL", "A column or SQL expression for the number of times the episode occurred."),
    "path": OptionSpec("COLUMN", "The column that holds a whole episode in each cell, such as 'a > b > c'."),
    "elapsed": OptionSpec(
        "UNIT",
        "Use the time until the next row as the reward, in a unit such as days. A sign says whether time is "
        "a cost (--elapsed=-days) or a gain (--elapsed=+days), and improve requires one.",
    ),
    "propensity": OptionSpec(
        "SQL", "A column or SQL expression for the behavior policy's probability of the logged action."
    ),
    "outcome": OptionSpec(
        "SQL", "A column or SQL expression for the final result of the episode, repeated on its rows."
    ),
    "by": OptionSpec("COLUMNS", "Group the log by these columns, and analyze each group separately."),
    "history": OptionSpec("N", "Include the N previous states in each state. Default: 0.", _parse_count),
    "encoding": OptionSpec("NAME", "The character encoding of the log, such as latin-1. Default: utf-8."),
    "date_format": OptionSpec("FORMAT", "The strftime format of dates, such as %d/%m/%Y. Default: inferred."),
    "decimal": OptionSpec("SEPARATOR", "The decimal separator, '.' or ','. Default: inferred."),
    "sheet": OptionSpec("NAME", "The name or number of the sheet in a workbook. Default: the largest."),
}

COMMON_OPTIONS = {
    "gamma": OptionSpec(
        "X", "The discount factor, from 0 to 1. Default: that of the problem, or 1 for a log.", _parse_number
    ),
    "seed": OptionSpec(
        "N",
        "The random seed. The same seed gives the same result. Default: 0.",
        partial(parse_int, _ERROR_SUBJECT, minimum=0, maximum=2**64 - 1),
    ),
    "workers": OptionSpec(
        "N",
        "The number of threads. Default: one for each CPU core.",
        partial(parse_int, _ERROR_SUBJECT, maximum=MAX_WORKER_COUNT),
    ),
    "output": OptionSpec(
        "FILE",
        "Save the result as .csv, .parquet, .json, .html, .png or .svg, or an estimate or a player as "
        ".npz. Repeatable.",
        flags=("-o", "--output"),
        is_repeatable=True,
    ),
    "format": OptionSpec(
        "csv|json",
        "Write only the table to standard output, at full precision.",
        partial(parse_choice, "output format", choices=("csv", "json")),
    ),
}

OPTIONS = {
    "method": OptionSpec(
        "METHOD", "The method, written as NAME or NAME:PARAMETER=VALUE,...", flags=("-m", "--method")
    ),
    "methods": OptionSpec(
        "METHOD",
        "A method to compare, written as NAME or NAME:PARAMETER=VALUE,... Repeatable. Default: mc and td.",
        flags=("-m", "--method"),
        is_repeatable=True,
    ),
    "policy": OptionSpec(
        "POLICY",
        "The policy to follow or evaluate: a file with the columns state, action[, probability]; 'uniform'; "
        "or, for a problem, 'optimal'. For a game: a saved player, or 'random'.",
    ),
    "start": OptionSpec("STATE", "The initial state. Default: the start distribution of the problem."),
    "optimal": OptionSpec(None, "Compute the optimal values and an optimal policy."),
    "all_ties": OptionSpec(None, "With --optimal, report every optimal action of each state."),
    "by_action": OptionSpec(None, "Report action values, with a row for each state and action."),
    "by_state": OptionSpec(None, "Report the estimates of each state."),
    "tolerance": OptionSpec("X", "The maximum error of a value. Default: 1e-8.", _parse_number),
    "sweeps": OptionSpec("N", "Report the values after N Bellman sweeps from zero.", _parse_count),
    "episodes": OptionSpec("N", "The number of episodes to run.", _parse_count),
    "steps": OptionSpec("N", "The number of steps to run, in place of --episodes.", _parse_count),
    "time_limit": OptionSpec("N", "Truncate each episode after N steps.", _parse_count),
    "runs": OptionSpec("N", "The number of independent runs of each method. Default: 100.", _parse_count),
    "at": OptionSpec("N,N,...", "The checkpoints, in episodes or steps, at which to evaluate the methods."),
    "changes": OptionSpec(
        "N=PROBLEM",
        "After N episodes or steps, replace the problem by one with the same states. Repeatable.",
        _parse_change,
        flags=("--change",),
        is_repeatable=True,
    ),
    "sweep_score": OptionSpec(
        "final|mean", "Score a sweep at the last checkpoint, or by the mean over all. Default: final."
    ),
    "exact": OptionSpec(None, "Compute the learning curves analytically, without sampling."),
    "cut_off": OptionSpec(
        "continue|drop|end",
        "How to handle a truncated episode: bootstrap from its last state (continue), exclude it (drop), or "
        "treat it as terminated (end). Default: continue.",
    ),
    "level": OptionSpec("X", "The confidence level of the intervals. Default: 0.95.", _parse_number),
    "credit": OptionSpec(None, "Output the log, with the value, next_value and td_error of each step."),
    "player": OptionSpec("COLUMN", "The column of the player to move, in a two-player constant-sum game."),
    "horizon": OptionSpec("N", "Count only the rewards of the next N steps.", _parse_count),
    "removal": OptionSpec(None, "Report the removal effect of each state, for attribution."),
    "versus": OptionSpec("COLUMN", "Report the differences between the groups of this column."),
    "features": OptionSpec("COLUMNS", "Fit a value function of these columns, in place of --state."),
    "overall": OptionSpec(None, "Report the expected return from the start, in place of the main table."),
    "opponent": OptionSpec("PLAYER", "The opponent in a game: 'random', or the .npz file of a player."),
    "evaluation_episodes": OptionSpec("N", "The number of games against the opponent.", _parse_count),
    "resume": OptionSpec("PLAYER", "Continue the training of the player in this .npz file."),
    "moves": OptionSpec(
        None, "For one state of a game, draw the board and list the moves with their values."
    ),
    "dice": OptionSpec("N,N", "The roll, such as 3,1. It implies --moves."),
    "search": OptionSpec(None, "Look one roll ahead. It implies --moves."),
    "scheduler": OptionSpec("ADDRESS", "Run on the Dask cluster whose scheduler is at this address."),
    **LOG_OPTIONS,
    **COMMON_OPTIONS,
}


def get_flags(keyword: str) -> tuple[str, ...]:
    """Return the flags of the option that sets `keyword`, with the long flag last."""
    return OPTIONS[keyword].flags or (f"--{keyword.replace('_', '-')}",)


def build_click_option(keyword: str) -> click.Option:
    """Return the Click option that sets `keyword`. If it is not given, its value is None or ()."""
    spec = OPTIONS[keyword]
    declarations = [*get_flags(keyword), keyword]
    if spec.is_boolean:
        return click.Option(declarations, is_flag=True, default=None, help=spec.help)
    return click.Option(
        declarations,
        metavar=spec.metavar,
        help=spec.help,
        type=lambda text: spec.parse(text),  # Click requires a `__name__`, which a partial lacks.
        # Without `multiple`, Click would silently keep only the last of several values.
        multiple=True,
        callback=None if spec.is_repeatable else _get_single_value,
    )


def _get_single_value(
    context: click.Context, parameter: click.Parameter, values: tuple[object, ...]
) -> object:
    if len(values) > 1:
        raise click.BadParameter(
            "the option is given more than once. Give it once, and separate several columns with commas."
        )
    return values[0] if values else None
