"""The `stateworth` command. No numerical library is imported until the arguments have been parsed."""

import gc
import sys
from collections.abc import Sequence

# These are lazy so that they load inside `main`, where Ctrl-C prints no traceback.
lazy from stateworth.cli.commands import parse_command_line
lazy from stateworth.cli.dispatch import run_command
lazy from stateworth.cli.error_handling import run_with_error_handling

EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it.

# Imports allocate many objects and little garbage. At the default threshold, collection takes a fifth of the
# start-up time.
_GC_ALLOCATION_THRESHOLD = 200_000


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line `arguments`, or `sys.argv` by default, and exit with the command's exit code."""
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    try:
        exit_code = run_with_error_handling(lambda: _parse_and_run(tokens))
    except KeyboardInterrupt:  # It arrived while the error handler itself was being imported.
        exit_code = EXIT_INTERRUPTED
    gc.freeze()  # This exempts all current objects from the collection at exit.
    sys.exit(exit_code)


def _parse_and_run(tokens: list[str]) -> None:
    # Parsing comes first, because looking up `run_command` imports NumPy and Polars.
    invocation = parse_command_line(tokens)
    run_command(invocation.command, **invocation.options)
