"""The subcommands, and the parsing of a command line."""

from typing import Any, NamedTuple

import click

from stateworth.cli.options import COMMON_OPTIONS, LOG_OPTIONS, build_click_option
from stateworth.version import __version__

VARIADIC_ARGUMENTS = ("log", "rows")  # The positional arguments that take one or more files.

_PROGRAM_NAME = "stateworth"
_DESCRIPTION = "Estimate state values from episodes, by Monte Carlo and temporal-difference methods."
_MAX_HELP_WIDTH = 110
_NO_REWRAP_MARKER = "\b"  # Click keeps the line breaks of the paragraph that follows this line.


class CommandSpec(NamedTuple):
    """The definition of a subcommand, which calls the public function of the same name."""

    summary: str
    example_arguments: str
    arguments: tuple[str, ...]  # The keywords that the positional arguments set.
    options: tuple[str, ...]  # Keys of `OPTIONS`.
    common_options: tuple[str, ...] = tuple(COMMON_OPTIONS)


class Invocation(NamedTuple):
    """A parsed command line."""

    command: str
    options: dict[str, Any]  # The positional argument and the options that were given, by keyword.


COMMANDS = {
    "solve": CommandSpec(
        summary="Compute the exact values of a problem.",
        example_arguments="slippery-grid --optimal",
        arguments=("problem",),
        options=("policy", "optimal", "all_ties", "by_action", "start", "tolerance", "sweeps", "overall"),
    ),
    "simulate": CommandSpec(
        summary="Generate a log of episodes from a problem.",
        example_arguments="slippery-grid --episodes 1000 -o log.csv",
        arguments=("problem",),
        options=("episodes", "steps", "policy", "start", "time_limit", "opponent", "scheduler"),
    ),
    "estimate": CommandSpec(
        summary="Estimate values from a log, with confidence intervals.",
        example_arguments="log.csv --gamma 0.9 -o values.html -o model.npz",
        arguments=("log",),
        options=(
            "method", "cut_off", "level", "by_action", "policy", "credit", "overall", "scheduler",
            "features", "player", "horizon", "removal", "versus",
            *LOG_OPTIONS,
        ),
    ),
    "predict": CommandSpec(
        summary="Add the values of a saved estimate or player to new rows.",
        example_arguments="model.npz log.csv -o predictions.csv",
        arguments=("model", "rows"),
        options=("similar_labels", "encoding", "date_format", "decimal", "sheet", "moves", "dice", "search"),
        common_options=("workers", "output", "format"),
    ),
    "compare": CommandSpec(
        summary="Compare methods against the exact values, over many runs.",
        example_arguments="slippery-grid -m mc -m td:step=0.05 --episodes 1000",
        arguments=("problem",),
        options=(
            "methods", "runs", "episodes", "steps", "at", "policy", "start", "time_limit",
            "changes", "sweep_score", "by_state", "by_action", "exact", "opponent", "evaluation_episodes",
            "scheduler",
        ),
    ),
    "train": CommandSpec(
        summary="Learn a policy for a problem, or a game by self-play.",
        example_arguments="cliff -o policy.csv",
        arguments=("problem",),
        options=(
            "method", "episodes", "steps", "start", "time_limit", "by_action", "overall",
            "opponent", "evaluation_episodes", "resume",
        ),
    ),
    "improve": CommandSpec(
        summary="Learn an improved policy from a log with actions.",
        example_arguments="log.csv --gamma 0.9 -o improved.csv",
        arguments=("log",),
        options=("cut_off", "level", "overall", *LOG_OPTIONS),
    ),
}  # fmt: skip

_HELP_BY_ARGUMENT = {
    "problem": "PROBLEM is the name of a built-in problem, gym:ID for a Gymnasium environment, a TOML file "
    "that defines a grid, a file that holds a transition table, or a .npz file that estimate saved. "
    "For train, compare and simulate, it may also be a game: backgammon or tic-tac-toe.",
    "log": "LOG is one or more files, a glob pattern, a directory of Parquet files, or - for standard input.",
    "model": "MODEL is a .npz file that estimate saved with -o, or a player that train saved.",
    "rows": "ROWS is one or more files, as for the LOG of estimate. The rows need no reward. "
    "For a player, it may also be states of the game.",
}


def parse_command_line(tokens: list[str]) -> Invocation:
    """Return the subcommand and the options in `tokens`, which exclude the program name.

    Raises:
        SystemExit: After printing the help, the version or a usage error.
    """
    invocations: list[Invocation] = []
    program = click.Group(
        commands=[_build_click_command(name, invocations) for name in COMMANDS],
        help=_DESCRIPTION,
        epilog=_format_examples(*COMMANDS),
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": _MAX_HELP_WIDTH},
    )
    add_version_option = click.version_option(__version__, message=f"{_PROGRAM_NAME} %(version)s")
    try:
        add_version_option(program).main(tokens, _PROGRAM_NAME)
    except SystemExit as system_exit:  # Click raises it after a successful parse too.
        if isinstance(system_exit.__context__, click.Abort):  # Click converts Ctrl-C to Abort.
            raise KeyboardInterrupt from None
        if not invocations:
            raise
    return invocations[0]


def _build_click_command(name: str, invocations: list[Invocation]) -> click.Command:
    """Return the subcommand `name`. It only appends to `invocations`, so that the work runs outside Click."""

    def record_invocation(**values: object) -> None:
        given_options = {keyword: value for keyword, value in values.items() if value not in (None, ())}
        invocations.append(Invocation(name, given_options))

    spec = COMMANDS[name]
    arguments = [
        click.Argument([keyword], nargs=-1 if keyword in VARIADIC_ARGUMENTS else 1, required=True)
        for keyword in spec.arguments
    ]
    options = [build_click_option(keyword) for keyword in (*spec.options, *spec.common_options)]
    return click.Command(
        name,
        callback=record_invocation,
        params=[*arguments, *options],
        help="\n\n".join([spec.summary, *(_HELP_BY_ARGUMENT[keyword] for keyword in spec.arguments)]),
        short_help=spec.summary,
        epilog=_format_examples(name),
    )


def _format_examples(*command_names: str) -> str:
    heading = "Examples:" if len(command_names) > 1 else "Example:"
    examples = [f"  {_PROGRAM_NAME} {name} {COMMANDS[name].example_arguments}" for name in command_names]
    return "\n".join([_NO_REWRAP_MARKER, heading, *examples])
