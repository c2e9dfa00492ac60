"""Plots of labeled values: dot plots with intervals, rank plots, heat maps and histograms."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from stateworth.array_types import IntArray
from stateworth.report.plots import style
from stateworth.report.plots.intervals import draw_intervals
from stateworth.report.plots.style import LegendEntry
from stateworth.report.spec import DEFAULT_PLOT_WIDTH, Interval, LabeledValues, PlotSpec
from stateworth.tables.label_order import sort_by_labels

MAX_DOT_PLOT_ROW_COUNT = 40
MAX_HEAT_MAP_CELL_COUNT = 250_000
MAX_GROUPED_SERIES_COUNT = len(style.SERIES_COLORS)

_MAX_RANK_POINT_COUNT = 600
_MAX_DISCRETE_VALUE_COUNT = 60  # Up to this count, each distinct value gets a bar, as bins would be uneven.
_HISTOGRAM_BIN_COUNT = 50

_MAX_HEAT_MAP_ROW_TICKS = 30
_MAX_HEAT_MAP_COLUMN_TICKS = 16
_MAX_HEAT_MAP_COLUMN_LABEL_LENGTH = 24
_MEASURED_COLUMN_LABEL_COUNT = 50  # The labels of this many columns determine whether all are rotated.
_MAX_UNROTATED_CHARACTER_COUNT = 36  # For all column labels together.
_HEAT_MAP_TEXT_FRACTION = 0.8  # The fraction of a cell's width that its value may occupy.

# Fractions of the distance between two rows of a grouped dot plot.
_GROUP_HEIGHT = 0.8
_REFERENCE_HALF_HEIGHT = 0.45

_DEFAULT_ROW_LABEL_LENGTH = 20  # The default width has space for row labels of this many characters.
_INCHES_PER_CHARACTER = 0.08


def build_dot_plot(title: str, data: LabeledValues, x_label: str = "value") -> PlotSpec:
    """Return a plot with a labeled row for each value of `data`, and its interval if it has one."""

    def draw_plot(ax: Axes) -> None:
        rows = np.arange(len(data.values))
        values = style.to_plottable_array(data.values)
        draw_intervals(ax, rows, data, value_axis="x", color=style.BLUE, line_width=1.6)
        ax.plot(values, rows, "o", color=style.BLUE, markersize=4.5)
        for row in rows[np.isnan(values)]:
            transform = ax.get_yaxis_transform()
            ax.text(x=0.02, y=row, s="undetermined", transform=transform, color=style.GRAY, va="center")
        _label_rows(ax, data.labels, x_label)

    height = max(2.0, _compute_height(len(data.values), row_inches=0.21, margin_inches=1.1))
    return PlotSpec(title, draw_plot, height, _compute_width(data.labels))


def build_grouped_dot_plot(
    title: str,
    data_by_series: Mapping[str, LabeledValues],
    reference: LabeledValues,
    *,
    reference_label: str,
    x_label: str,
) -> PlotSpec:
    """Return a dot plot that compares several series with reference values.

    Args:
        title: The title of the plot.
        data_by_series: The values of each series by its legend label, with the same rows as `reference`.
        reference: The labels of the rows, and the values that are drawn as vertical lines.
        reference_label: The legend label of `reference`.
        x_label: The label of the x axis.
    """
    row_count = len(reference.values)
    series_count = len(data_by_series)

    def draw_plot(ax: Axes) -> None:
        rows = np.arange(row_count)
        reference_lines = ax.vlines(
            style.to_plottable_array(reference.values),
            rows - _REFERENCE_HALF_HEIGHT,
            rows + _REFERENCE_HALF_HEIGHT,
            color=style.GRAY,
            linewidth=2,
        )
        entries = []
        for series_index, (label, data) in enumerate(data_by_series.items()):
            series_style = style.get_series_style(series_index)
            y = rows + _GROUP_HEIGHT * ((series_index + 0.5) / series_count - 0.5)
            draw_intervals(ax, y, data, value_axis="x", color=series_style.color, line_width=1.5)
            values = style.to_plottable_array(data.values)
            [markers] = ax.plot(values, y, series_style.marker, color=series_style.color, markersize=4)
            entries.append(LegendEntry(markers, label))
        _label_rows(ax, reference.labels, x_label)
        style.add_legend(ax, [*entries, LegendEntry(reference_lines, reference_label)])

    height = _compute_height(row_count, row_inches=0.12 + 0.08 * series_count, margin_inches=1.4)
    height += style.compute_legend_height([*data_by_series, reference_label])
    return PlotSpec(title, draw_plot, height, _compute_width(reference.labels))


def build_rank_plot(title: str, data: LabeledValues) -> PlotSpec:
    """Return a plot of the values of `data` in ascending order, for a table with too many rows to label."""

    def draw_plot(ax: Axes) -> None:
        sorted_indices = (
            pl.DataFrame({"value": data.values})
            .with_row_index()
            .drop_nulls()
            .sort("value", maintain_order=True)
        )["index"]
        non_null_count = len(sorted_indices)
        point_count = min(_MAX_RANK_POINT_COUNT, non_null_count)
        positions = np.unique(np.linspace(0, non_null_count - 1, point_count).astype(np.int64))
        indices = sorted_indices[positions]
        ranks = positions + 1
        interval = None if data.interval is None else Interval(*(limit[indices] for limit in data.interval))
        points = LabeledValues(data.labels[indices], data.values[indices], interval)
        line_width = max(0.7, 120 / max(40, len(ranks)))  # Thinner as the lines get denser.
        draw_intervals(
            ax, ranks, points, value_axis="y", color=style.SKY_BLUE, line_width=line_width, opacity=0.5
        )
        ax.plot(ranks, style.to_plottable_array(points.values), ".", color=style.BLUE, markersize=4)

        x_label = "rank"
        if len(ranks) < non_null_count:
            x_label += f", {len(ranks)} evenly spaced"
        if null_count := data.values.null_count():
            x_label += f" ({null_count:,} undetermined)"
        style.style_axes(ax, x_label, "value")
        style.set_integer_ticks(ax.xaxis)

    return PlotSpec(title, draw_plot)


def build_heat_map_plot(
    title: str, row_labels: pl.DataFrame, column_labels: pl.DataFrame, values: pl.Series
) -> PlotSpec:
    """Return a heat map of `values`. Value i is in row `row_labels[i]` and column `column_labels[i]`."""
    rows, row_indices = factorize_labels(row_labels)
    columns, column_indices = factorize_labels(column_labels)
    label_length = max(map(len, style.format_row_labels(columns.head(_MEASURED_COLUMN_LABEL_COUNT))))
    column_tick_count = min(columns.height, _MAX_HEAT_MAP_COLUMN_TICKS)
    is_rotated = label_length * column_tick_count > _MAX_UNROTATED_CHARACTER_COUNT

    def draw_plot(ax: Axes) -> None:
        matrix = np.full((rows.height, columns.height), np.nan)
        matrix[row_indices, column_indices] = style.to_plottable_array(values)
        image = style.draw_matrix(ax, matrix)
        ax.set_aspect("auto")
        style.style_axes(ax, ", ".join(columns.columns), ", ".join(rows.columns))
        ax.grid(False)
        style.set_categorical_ticks(ax.yaxis, rows, max_tick_count=_MAX_HEAT_MAP_ROW_TICKS)
        style.set_categorical_ticks(
            ax.xaxis,
            columns,
            max_tick_count=_MAX_HEAT_MAP_COLUMN_TICKS,
            max_label_length=_MAX_HEAT_MAP_COLUMN_LABEL_LENGTH,
            rotation=90 if is_rotated else 0,
        )
        style.add_colorbar(ax, image, "value")
        if rows.height <= _MAX_HEAT_MAP_ROW_TICKS:
            width_points, _ = style.get_size_in_points(ax)
            style.annotate_cells(ax, image, matrix, _HEAT_MAP_TEXT_FRACTION * width_points / columns.height)

    height = float(np.clip(_compute_height(rows.height, row_inches=0.3, margin_inches=1.2), min=2.8, max=7))
    if is_rotated:
        height += 1  # An inch for the vertical labels.
    return PlotSpec(title, draw_plot, height, _compute_width(rows))


def build_histogram_plot(title: str, values: pl.Series, *, x_label: str, y_label: str) -> PlotSpec:
    """Return a histogram of `values`, or a bar for each distinct value if there are few."""

    def draw_plot(ax: Axes) -> None:
        samples = style.to_plottable_array(values)
        samples = samples[~np.isnan(samples)]
        distinct_values, counts = np.unique(samples, return_counts=True)
        if len(distinct_values) <= _MAX_DISCRETE_VALUE_COUNT:
            ax.vlines(distinct_values, 0, counts, color=style.BLUE, linewidth=4)
            ax.set_ylim(bottom=0)
        else:
            ax.hist(samples, _HISTOGRAM_BIN_COUNT, color=style.BLUE)
        style.style_axes(ax, x_label, y_label)
        style.set_integer_ticks(ax.yaxis)
        ax.locator_params(axis="x", nbins=6)

    return PlotSpec(title, draw_plot)


def _label_rows(ax: Axes, labels: pl.DataFrame, x_label: str) -> None:
    """Label the y axis of a dot plot with `labels`, from top to bottom."""
    style.style_axes(ax, x_label, ", ".join(labels.columns))
    style.set_categorical_ticks(ax.yaxis, labels, max_tick_count=MAX_DOT_PLOT_ROW_COUNT)
    ax.set_ylim(bottom=max(1, labels.height) - 0.4, top=-0.6)
    ax.locator_params(axis="x", nbins=5)


def _compute_height(row_count: int, *, row_inches: float, margin_inches: float) -> float:
    return margin_inches + row_inches * row_count


def _compute_width(row_labels: pl.DataFrame) -> float:
    """Return the width in inches of a plot that has `row_labels` on its y axis."""
    texts = style.format_row_labels(row_labels.head(MAX_DOT_PLOT_ROW_COUNT))
    excess_length = max(0, max(map(len, texts), default=0) - _DEFAULT_ROW_LABEL_LENGTH)
    return DEFAULT_PLOT_WIDTH + _INCHES_PER_CHARACTER * excess_length


def factorize_labels(labels: pl.DataFrame) -> tuple[pl.DataFrame, IntArray]:
    """Return the distinct rows of `labels` in display order, and the index of each input row among them."""
    distinct_labels = sort_by_labels(labels.unique(), labels.columns)
    # Positional names cannot collide with the index column.
    names = [str(index) for index in range(labels.width)]
    indexed_labels = pl.DataFrame(dict(zip(names, distinct_labels, strict=True))).with_row_index()
    rows = pl.DataFrame(dict(zip(names, labels, strict=True))).join(
        indexed_labels, on=names, how="left", nulls_equal=True, maintain_order="left"
    )
    return distinct_labels, rows["index"].to_numpy().astype(np.int64)
