"""The description of a report: its text, tables and plots, independent of the output format.

Each expensive part is a function, which a renderer calls only to show that part. Printing a result therefore
does not import Matplotlib, or generate more of a simulation than it displays.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl
lazy from matplotlib.axes import Axes

from stateworth.grid_layout import GridLayout

DEFAULT_PLOT_WIDTH = 5.6  # Inches. Narrow enough that the text is legible on a phone.
DEFAULT_PLOT_HEIGHT = 3.8

type DrawFunction = Callable[[Axes], object]
type SectionBuilder = Callable[[int], Sequence[TableSection]]  # Takes the maximum row count of a section.


class FindingText(NamedTuple):
    """The displayed text of a `Finding`, which is a diagnostic about a result."""

    message: str
    advice: str


class IntervalColumns(NamedTuple):
    """The columns of a table that are rounded to the precision of each row's confidence interval."""

    low: str
    high: str
    # The estimate that the interval is for, followed by other columns with a similar sampling error.
    estimates: tuple[str, ...]


@dataclass(frozen=True)
class TableSection:
    """A titled table of a report."""

    title: str
    table: pl.DataFrame
    interval_columns: IntervalColumns | None = None  # Named columns that `table` lacks are ignored.
    truncation_note: str = ""  # A sentence that says which rows are omitted, if any are.


@dataclass(frozen=True)
class PlotSpec:
    """A plot that occupies one Matplotlib Axes. Sizes are in inches."""

    title: str
    draw: DrawFunction
    height: float = DEFAULT_PLOT_HEIGHT
    width: float = DEFAULT_PLOT_WIDTH


class Interval(NamedTuple):
    """The lower and upper limits of an interval around each value of a series. They may be infinite."""

    low: pl.Series
    high: pl.Series


@dataclass(frozen=True)
class LabeledValues:
    """Values to plot. All fields have the same length."""

    labels: pl.DataFrame  # The columns that together identify each value.
    values: pl.Series
    interval: Interval | None = None


@dataclass(frozen=True)
class Curve:
    """One line of a plot, with an optional confidence band."""

    label: str
    x: pl.Series
    y: pl.Series
    interval: Interval | None = None


@dataclass(frozen=True)
class GridValues:
    """Values of the states of a grid world, and optionally a policy to draw as arrows."""

    layout: GridLayout
    states: pl.Series
    values: pl.Series
    policy: pl.DataFrame | None = None  # Columns: state, action[, probability].

    @property
    def has_one_value_per_state(self) -> bool:
        """Whether `states` has no duplicates. Action values repeat states, so a grid cannot show them."""
        return self.states.n_unique() == len(self.states)

    def to_dict(self) -> dict[int, float | None]:
        """Return a mapping from each state to its value."""
        return dict(zip(self.states.to_list(), self.values.to_list(), strict=True))


@dataclass(frozen=True, kw_only=True)
class SliderSpec:
    """Estimates on a grid at each checkpoint (episode or step count), for an HTML page's slider."""

    layout: GridLayout
    checkpoint_unit: str  # "episodes" or "steps".
    estimates: pl.DataFrame | None  # Columns: method, checkpoint, state, exact, mean. None if too large.
    method_count: int
    select_best_methods: Callable[[int], list[str]]  # Takes the maximum number of methods to return.


@dataclass(frozen=True, kw_only=True)
class ReportSpec:
    """Everything that the renderers need to know about a result.

    Attributes:
        title: The heading.
        summary: The sentences that follow the heading.
        log_description: A line that says how the log was parsed, or "" if there is no log.
        findings: The diagnostics.
        command: The name of the public function that returned the result.
        arguments: The keyword arguments of `command` that reproduce the result.
        label_columns: The columns, in any table, that hold labels and so are never rounded.
        iter_batches: Yields the complete table in batches, for CSV, Parquet and JSON files.
        build_main_sections: Returns the tables that every view shows.
        build_detail_sections: Returns the tables that only the HTML page adds.
        iter_plots: Yields at least one plot. The first is the default, and the HTML page shows all.
        overall: The untruncated table of the expected return from the start, if the result has one.
        grid: The values that the terminal shows as a grid, if the problem is a grid world.
        build_slider: Returns the contents of the HTML page's checkpoint slider, or None for no slider.
    """

    title: str
    summary: tuple[str, ...]
    log_description: str = ""
    findings: tuple[FindingText, ...]
    command: str
    arguments: Mapping[str, object]
    label_columns: tuple[str, ...]
    iter_batches: Callable[[], Iterator[pl.DataFrame]]
    build_main_sections: SectionBuilder
    build_detail_sections: SectionBuilder = lambda max_row_count: ()
    iter_plots: Callable[[], Iterator[PlotSpec]]
    overall: TableSection | None = None
    grid: GridValues | None = None
    build_slider: Callable[[], SliderSpec | None] = lambda: None

    def get_overall_section(self) -> TableSection:
        """Return `overall`, which must be present."""
        if self.overall is None:
            raise ValueError(f"The result of {self.command} has no overall value.")
        return self.overall
