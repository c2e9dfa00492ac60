"""Execution of a subcommand: call the public function, then save and print its result."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TextIO
lazy import logging

import stateworth
from stateworth import progress
from stateworth.cli.commands import VARIADIC_ARGUMENTS
from stateworth.cli.error_handling import run_interruptibly
from stateworth.cli.translation import translate_keywords
from stateworth.errors import InputError
from stateworth.messages import escape_control_characters
from stateworth.report.files import get_file_format, open_output_file, validate_output_path, write_report
from stateworth.report.spec import FindingText, ReportSpec
from stateworth.report.terminal import (
    format_findings,
    format_heading,
    format_report,
    replace_unencodable_characters,
)
from stateworth.results.base import Result, get_input_files, make_missing_model_error
from stateworth.tables.archives import is_archive_path
from stateworth.tables.paths import find_input_files
from stateworth.validation import import_optional_module
lazy from stateworth.api.predict import predict_in_batches

CONNECTION_TIMEOUT_SECONDS = 5

_SAVE_HINT = "To save the whole table, use -o FILE.csv."


def run_command(
    command: str,
    *,
    output: Sequence[str] = (),
    format: str | None = None,
    overall: bool = False,
    scheduler: str | None = None,
    **arguments: object,
) -> None:
    """Call the public function `command`, and save and print its result.

    Args:
        command: The name of the function.
        output: The files to write.
        format: "csv" or "json" to write only the table to standard output, or None to print the report.
        overall: Whether to output the result's `overall` table in place of its main table.
        scheduler: The address of a Dask scheduler, or None to run locally.
        **arguments: The keyword arguments of the function.
    """
    for keyword in VARIADIC_ARGUMENTS:
        if isinstance(paths := arguments.get(keyword), tuple) and len(paths) == 1:
            arguments[keyword] = paths[0]
    if format and sys.stdout is None:
        raise InputError("--format writes to standard output, which is closed. Use -o FILE instead.")
    for path in output:
        player_files = find_input_files(arguments.get("opponent"), arguments.get("resume"))
        validate_output_path(path, (*get_input_files(arguments), *player_files))
        if is_archive_path(path) and command not in ("estimate", "train"):
            raise make_missing_model_error(command)

    # The connection stays open during the output, because a simulation is generated while it is written.
    with _connect_to_cluster(scheduler) as client:
        if client is not None:
            arguments["executor"] = client
        # The attribute lookup imports the function, so it too belongs in the interruptible task.
        result = run_interruptibly("Working", lambda: _get_function(command)(**arguments))
        spec = _build_translated_report_spec(result)
        for path in output:
            with open_output_file(path) as stream:
                write_file = partial(write_report, spec, stream, get_file_format(path), overall=overall)
                if is_archive_path(path):
                    write_file = partial(result.write_model, stream)
                run_interruptibly(f"Writing {path}", write_file)
        if format is None:
            if board := getattr(result, "board", ()):
                _print_text("\n".join([*board, ""]), sys.stdout)
            _print_report(spec, overall=overall)
        else:
            _print_table(spec, format, overall=overall)

    for line in format_findings(spec):
        _print_text(line, sys.stderr)
    for path in output:
        _print_text(f"Saved {escape_control_characters(path)}", sys.stderr)


def _get_function(command: str) -> Callable[..., Result]:
    # The public function `predict` returns one table, which would have to fit in memory.
    return predict_in_batches if command == "predict" else getattr(stateworth, command)


def _build_translated_report_spec(result: Result) -> ReportSpec:
    """Return the report of `result`, with flags in place of the Python keywords in its messages."""
    spec = result.build_report_spec()
    return replace(
        spec,
        summary=tuple(map(translate_keywords, spec.summary)),
        log_description=translate_keywords(spec.log_description),
        findings=tuple(
            FindingText(translate_keywords(finding.message), translate_keywords(finding.advice))
            for finding in spec.findings
        ),
    )


def _print_report(spec: ReportSpec, *, overall: bool) -> None:
    build_text = partial(format_report, spec, overall=overall, include_findings=False, save_hint=_SAVE_HINT)
    _print_text(run_interruptibly("Working", build_text), sys.stdout)


def _print_table(spec: ReportSpec, table_format: str, *, overall: bool) -> None:
    """Write the table to standard output, and the heading to standard error."""
    progress.hide()  # On a terminal, the progress bar would be mixed with the rows.
    _print_text(format_heading(spec), sys.stderr)
    run_interruptibly(
        "Writing", partial(write_report, spec, sys.stdout.buffer, table_format, overall=overall)
    )


@contextmanager
def _connect_to_cluster(address: str | None) -> Iterator[object | None]:
    """Yield a Dask client for the scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    distributed = import_optional_module("distributed", "dask", "--scheduler")
    for logger_name in ("distributed", "tornado", "asyncio"):  # They log a traceback for a lost connection.
        logging.getLogger(logger_name).setLevel(logging.CRITICAL + 1)
    try:
        client = distributed.Client(address, timeout=CONNECTION_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler responded at {address!r}. Start one with `dask scheduler`, and pass the "
            "address that it prints as --scheduler tcp://HOST:PORT."
        ) from error
    if not client.nthreads():  # Dask would queue the tasks indefinitely until a worker connects.
        client.close()
        raise InputError(f"The Dask scheduler at {address!r} has no workers. Start one with `dask worker`.")
    try:
        yield client
    except Exception as error:  # The type depends on what the client was doing when the connection closed.
        if client.status != "running":
            raise ConnectionError(
                f"The connection to the Dask scheduler at {address!r} was lost. Restart the scheduler, and "
                "run the command again."
            ) from error
        if isinstance(error, distributed.KilledWorker):
            raise ConnectionError(
                f"Workers of the Dask scheduler at {address!r} died during a task. Check their logs."
            ) from error
        raise
    client.close()


def _print_text(text: str, stream: TextIO | None) -> None:
    if stream is not None:  # A standard stream is None if the shell closed it.
        print(replace_unencodable_characters(text, stream.encoding), file=stream, flush=True)
