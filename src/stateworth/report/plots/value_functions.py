"""Plots of a value function of feature columns. `results.fitted.FittedEstimate` describes their tables."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter

from stateworth.report.plots import style
from stateworth.report.plots.intervals import draw_intervals
from stateworth.report.plots.values import build_dot_plot
from stateworth.report.row_selection import select_evenly_spaced
from stateworth.report.spec import Interval, LabeledValues, PlotSpec

_MAX_PLOTTED_STEP_COUNT = 1000
_MAX_MARKED_STEP_COUNT = 60
_MIN_LOG_X_RATIO = 30  # The axis of a positive feature is logarithmic if max / median exceeds this.


def build_dependence_plot(name: str, table: pl.DataFrame, all_values: pl.Series) -> PlotSpec:
    """Return a plot of the partial dependence `table` of the feature `name`.

    The value axis includes `all_values`, those of every feature, so that a small effect looks small.
    """
    title, x = f"Mean value by {name}", table["feature_value"]
    points = np.column_stack([style.to_plottable_array(all_values)] * 2)

    def draw_line(ax: Axes) -> None:
        ax.plot(
            style.to_plottable_array(x) if x.dtype.is_numeric() else x.to_numpy(),
            style.to_plottable_array(table["value"]),
            "o-",
            color=style.BLUE,
            markersize=3,
        )
        if x.dtype == pl.Datetime:
            ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
        elif len(x) and x[0] > 0 and x[-1] > _MIN_LOG_X_RATIO * x[len(x) // 2]:
            ax.set_xscale("log")
        ax.update_datalim(points, updatex=False)
        style.style_axes(ax, name, "mean value")

    def draw_dots(ax: Axes) -> None:
        dot_plot.draw(ax)
        ax.update_datalim(points, updatey=False)
        ax.autoscale(axis="x")

    if x.dtype.is_numeric() or x.dtype == pl.Datetime:
        return PlotSpec(title, draw_line)
    dot_plot = build_dot_plot(title, LabeledValues(x.alias(name).to_frame(), table["value"]), "mean value")
    return PlotSpec(title, draw_dots, dot_plot.height, dot_plot.width)


def build_calibration_plot(table: pl.DataFrame) -> PlotSpec:
    """Return a plot of the mean return against the mean out-of-fold value, with the diagonal."""

    def draw_plot(ax: Axes) -> None:
        values = style.to_plottable_array(table["value"])
        data = LabeledValues(
            table.select("value"), table["mean_return"], Interval(table["low"], table["high"])
        )
        ax.plot(values[[0, -1]], values[[0, -1]], "--", color=style.GRAY)
        draw_intervals(ax, values, data, value_axis="y", color=style.BLUE, line_width=1.6)
        ax.plot(values, style.to_plottable_array(data.values), "o", color=style.BLUE, markersize=4.5)
        style.style_axes(ax, "mean out-of-fold value in each decile", "mean return")

    return PlotSpec("Calibration on held-out episodes", draw_plot)


def build_episode_plot(table: pl.DataFrame) -> PlotSpec:
    """Return a plot of the value at each step of one episode, with a band where both limits are finite."""

    def draw_plot(ax: Axes) -> None:
        rows = table[select_evenly_spaced(table["step"], _MAX_PLOTTED_STEP_COUNT)]
        step, value, low, high = map(style.to_plottable_array, rows.select("step", "value", "low", "high"))
        ax.fill_between(step, low, high, color=style.BLUE, alpha=0.2, linewidth=0)
        ax.plot(step, value, "o-", color=style.BLUE, markersize=3 * (len(step) <= _MAX_MARKED_STEP_COUNT))
        style.style_axes(ax, "step", "value")
        style.set_integer_ticks(ax.xaxis)

    return PlotSpec("Value through one episode", draw_plot)
