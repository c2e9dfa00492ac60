"""The base class of results, and `Finding`, a diagnostic that a result carries."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import polars as pl
lazy from matplotlib.axes import Axes

from stateworth.errors import InputError
from stateworth.grid_layout import GridLayout
from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import FindingText, ReportSpec, TableSection
from stateworth.results.value_tables import iter_value_plots
from stateworth.tables.archives import is_archive_path
from stateworth.tables.paths import find_input_files
lazy from stateworth.report.files import get_file_format, open_output_file, validate_output_path, write_report
lazy from stateworth.report.html import render_notebook_view
lazy from stateworth.report.plots.figure import draw_default_plot
lazy from stateworth.report.terminal import format_report


@dataclass(frozen=True)
class Finding:
    """A diagnostic about a result, with advice on what to do.

    Attributes:
        kind: A stable identifier for programs to test, such as "not-markov" or "cut-off".
        message: What was detected.
        advice: How to respond to it.
        count: The number of affected states, rows, episodes or runs, or None if no count applies.
        states: The labels of the affected states. A state that spans several columns is a tuple.
    """

    kind: str
    message: str
    advice: str
    count: int | None = None
    states: tuple[object, ...] = ()

    def __str__(self) -> str:
        return f"{self.message} {self.advice}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """The immutable result of a public function. It can be printed, plotted and saved.

    A subclass provides `table`, and overrides `build_report_spec` to choose its tables and plots.

    Attributes:
        table: The main table, as a Polars DataFrame.
        title: A one-line description.
        summary: The conclusions, one sentence in each item.
        findings: The diagnostics, each a `Finding`.
        command: The name of the function that returned the result, such as "estimate".
        arguments: The keyword arguments of that function that reproduce the result.
    """

    command: str
    title: str
    summary: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    arguments: Mapping[str, object] = field(default_factory=dict)

    if TYPE_CHECKING:  # A subclass defines `table` as either a field or a property.

        @property
        def table(self) -> pl.DataFrame: ...

    @property
    def input_files(self) -> tuple[Path, ...]:
        """The files that the result was computed from, which `save` does not overwrite."""
        return get_input_files(self.arguments)

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        """Yield `table` in batches of rows, so that a table larger than memory can be written."""
        yield self.table

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the default plot of the result.

        Args:
            ax: The Matplotlib axes to draw on. The default is a new pyplot figure.

        Returns:
            The axes that hold the plot.

        Raises:
            InputError: If `ax` is not a single Axes.
        """
        return draw_default_plot(self.build_report_spec(), ax)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the result to a file, atomically.

        Args:
            path: The output file, whose extension selects the format. A .csv, .parquet or .json file holds
                `table`, a .png, .svg or .pdf file holds the default plot, and an .html file holds the full
                report. A .npz file holds an `Estimate`, a `LinearPolicy` or a `Player`, for `load`.

        Raises:
            InputError: If `path` has another extension, cannot be written, or is one of `input_files`.
        """
        validate_output_path(path, self.input_files)
        with open_output_file(path) as stream:
            if is_archive_path(path):
                self.write_model(stream)
            else:
                write_report(self.build_report_spec(), stream, get_file_format(path))

    def write_model(self, stream: BinaryIO) -> None:
        """Write the contents of a .npz file to `stream`, or raise `InputError` if the result has no model."""
        raise make_missing_model_error(self.command)

    def build_report_spec(self) -> ReportSpec:
        """Return the text, tables and plots that printing, `plot` and `save` render.

        This default presents `table` as values by state. Subclasses replace the fields that differ.
        """
        return ReportSpec(
            title=self.title,
            summary=self.summary,
            findings=tuple(FindingText(finding.message, finding.advice) for finding in self.findings),
            command=self.command,
            arguments=self.arguments,
            label_columns=("state",),
            iter_batches=self.iter_batches,
            build_main_sections=lambda max_row_count: [
                limit_rows(TableSection("Values", self.table), max_row_count)
            ],
            iter_plots=lambda: iter_value_plots("Values", self.table),
        )

    def __repr__(self) -> str:
        return format_report(self.build_report_spec())

    def _repr_html_(self) -> str:
        return render_notebook_view(self.build_report_spec())


def make_missing_model_error(command: str) -> InputError:
    """Return the error for saving the result of `command`, which has no model, as a .npz file."""
    return InputError(
        "A .npz file holds the model of an estimate, of a policy for continuous states or of a player, and "
        f"this result of {command} has none. Save its table as .csv or .parquet."
    )


def get_input_files(arguments: Mapping[str, object]) -> tuple[Path, ...]:
    """Return the files that a public function reads when it is called with the keyword `arguments`."""
    log = arguments.get("log", arguments.get("rows"))
    logs = log if isinstance(log, list | tuple) else [log]
    changes = arguments.get("changes")
    later_problems = dict(changes).values() if isinstance(changes, Iterable) else ()
    return tuple(
        find_input_files(*map(arguments.get, ("problem", "policy", "model")), *logs, *later_problems)
    )


def __getattr__(name: str) -> type:
    """Resolve `Layout`, the name under which a version 0.1 pickle refers to `GridLayout`."""
    if name == "Layout":
        return GridLayout
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
