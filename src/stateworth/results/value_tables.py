"""Report contents that several results share, for tables of `value` with optional `low` and `high`."""

from collections.abc import Iterator, Sequence

import polars as pl

from stateworth.report.row_selection import find_largest_indices
from stateworth.report.spec import (
    GridValues,
    Interval,
    IntervalColumns,
    LabeledValues,
    PlotSpec,
    TableSection,
)
from stateworth.tables.label_order import has_numeric_text, sort_by_labels
lazy from stateworth.report.plots.grids import build_grid_plot
lazy from stateworth.report.plots.state_maps import (
    build_policy_map_plot,
    build_state_map,
    build_value_map_plot,
)
lazy from stateworth.report.plots.values import (
    MAX_DOT_PLOT_ROW_COUNT,
    MAX_HEAT_MAP_CELL_COUNT,
    build_dot_plot,
    build_heat_map_plot,
    build_rank_plot,
)

VALUE_INTERVAL_COLUMNS = IntervalColumns("low", "high", estimates=("value", "mc", "td"))

_MOST_VISITED_ROW_COUNT = 20


def build_overall_section(overall: pl.DataFrame) -> TableSection:
    """Return the section of a report for a result's `overall` table."""
    return TableSection("Expected return from the start", overall, VALUE_INTERVAL_COLUMNS)


def get_interval(table: pl.DataFrame, low: str = "low", high: str = "high") -> Interval | None:
    """Return the columns `low` and `high` of `table`, or None if it lacks them."""
    return Interval(table[low], table[high]) if {low, high} <= set(table.columns) else None


def select_labeled_values(
    table: pl.DataFrame, label_columns: Sequence[str], value_column: str = "value"
) -> LabeledValues:
    """Return `value_column` of `table` with its labels, and its interval if it has one."""
    return LabeledValues(table.select(label_columns), table[value_column], get_interval(table))


def sort_numeric_labels(table: pl.DataFrame, label_columns: Sequence[str]) -> pl.DataFrame:
    """Sort `table` by `label_columns` if one holds numbers or ranges as text. Otherwise keep its order."""
    is_numeric = any(has_numeric_text(table[name]) for name in label_columns)
    return sort_by_labels(table, label_columns) if is_numeric else table


def iter_grid_or_value_plots(title: str, table: pl.DataFrame, grid: GridValues | None) -> Iterator[PlotSpec]:
    """Yield a plot of `grid` if it has one value per state, or else the plots of `table`."""
    if grid is not None and grid.has_one_value_per_state:
        yield build_grid_plot(title, grid)
    else:
        yield from iter_value_plots("Values", table)


def iter_value_plots(
    title: str,
    table: pl.DataFrame,
    state_columns: Sequence[str] = ("state",),
    group_columns: Sequence[str] = (),
    visit_counts: pl.Series | None = None,
) -> Iterator[PlotSpec]:
    """Yield maps of `table` if its labels have several dimensions, and then a dot plot or a rank plot.

    Args:
        title: The title of the dot plot and the rank plot.
        table: The values by group, state and optionally action.
        state_columns: The columns of `table` that identify the state.
        group_columns: The `by` columns of `table`. Each combination of their values is one group.
        visit_counts: The visit count of each row. If given, a dot plot of the most visited rows follows the
            rank plot.
    """
    if (heat_map := _build_value_heat_map(table, state_columns, group_columns)) is not None:
        yield heat_map
    elif len(state_columns) == 1 and not group_columns:
        yield from _iter_state_map_plots(table, state_columns[0])
    label_columns = [name for name in table.columns if name in (*group_columns, *state_columns, "action")]
    if table.height <= MAX_DOT_PLOT_ROW_COUNT:
        yield build_dot_plot(
            title, select_labeled_values(sort_numeric_labels(table, label_columns), label_columns)
        )
        return
    data = select_labeled_values(table, label_columns)
    yield build_rank_plot(f"{title}: all {table.height:,}, in ascending order", data)
    if visit_counts is not None:
        most_visited = table[find_largest_indices(visit_counts, _MOST_VISITED_ROW_COUNT)]
        yield build_dot_plot(
            f"{title}: the {most_visited.height} most visited",
            select_labeled_values(most_visited, label_columns),
        )


def _iter_state_map_plots(table: pl.DataFrame, state_column: str) -> Iterator[PlotSpec]:
    """Yield maps of the columns value and action, in the order of `table`, if the states are tuples."""
    if (state_map := build_state_map(table[state_column])) is None:
        return
    for column in table.drop(state_column):
        if column.name == "value":
            yield build_value_map_plot(state_map, column)
        elif column.name == "action":
            yield build_policy_map_plot(state_map, column)


def _build_value_heat_map(
    table: pl.DataFrame, state_columns: Sequence[str], group_columns: Sequence[str]
) -> PlotSpec | None:
    """Return a heat map of state by action, state by group, or first state column by second."""
    key_columns = [*group_columns, *state_columns]
    has_action_column = "action" in table.columns and "action" not in key_columns
    y_columns: Sequence[str]
    x_columns: Sequence[str]
    if has_action_column and table.n_unique(key_columns) < table.height:
        y_columns, x_columns = key_columns, ["action"]
    elif state_columns and group_columns:
        y_columns, x_columns = state_columns, group_columns
    elif len(state_columns) == 2:
        y_columns, x_columns = state_columns[:1], state_columns[1:]
    else:
        return None
    if not 0 < table.n_unique(y_columns) * table.n_unique(x_columns) <= MAX_HEAT_MAP_CELL_COUNT:
        return None
    title = f"Value by {', '.join(y_columns)} and {', '.join(x_columns)}"
    return build_heat_map_plot(title, table.select(y_columns), table.select(x_columns), table["value"])
