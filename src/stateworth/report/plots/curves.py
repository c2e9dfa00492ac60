"""Line plots: learning curves, and scores against a swept parameter.

A sweep runs a method with several values of a parameter. A score is an RMS error, a return or a reward.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter

from stateworth.array_types import FloatArray
from stateworth.report.plots import style
from stateworth.report.plots.style import LegendEntry
from stateworth.report.spec import Curve, PlotSpec

MAX_LABELED_CURVE_COUNT = 12
MAX_CURVE_POINT_COUNT = 400

_MAX_UNLABELED_CURVE_COUNT = 60
_MAX_MARKER_COUNT = 16  # Per curve.
_AXES_HEIGHT_INCHES = 3.5
_MAX_BAND_OPACITY = 0.2
_MAX_TOTAL_BAND_OPACITY = 0.6  # Overlapping bands must not become opaque.
_BEST_LABEL = "best"
_CHANGE_LABEL = "change of problem"

# The x axis is logarithmic if max(x) / min(x) is at least this ratio, and median(x) / max(x) is below this
# fraction.
_MIN_LOG_X_RATIO = 10
_MAX_LOG_X_MEDIAN_FRACTION = 0.3
_LOG_X_MARGIN = 0.05  # As a fraction of the range, like Matplotlib's default.
_LONG_TICK_LABEL_VALUE = 1e6  # From this value, fewer tick labels fit on the x axis.

_MIN_LOG_ERROR_RATIO = 5  # An axis of errors is logarithmic if max / min exceeds this.
# If the maximum error exceeds ratio**2 times this percentile, the axis ends at ratio times the percentile.
_TYPICAL_ERROR_PERCENTILE = 60
_ERROR_OUTLIER_RATIO = 30


class YAxis(NamedTuple):
    """The quantity on the y axis."""

    label: str
    is_error: bool  # True for a nonnegative error to minimize, and False for a return to maximize.


def build_learning_curve_plot(
    title: str,
    curves: Sequence[Curve],
    *,
    unlabeled_curves: Sequence[Curve],
    lower_bound: Curve | None,
    change_counts: Sequence[int] = (),
    x_label: str,
    y_axis: YAxis,
) -> PlotSpec:
    """Return a plot of learning curves.

    Args:
        title: The title of the plot.
        curves: The curves that get a color, a confidence band and a legend entry.
        unlabeled_curves: Further curves, which are drawn in gray and share one legend entry.
        lower_bound: A reference curve, which is drawn dashed.
        change_counts: The x values at which the problem changes, which are marked by dotted lines.
        x_label: The unit of the x axis, "episodes" or "steps".
        y_axis: The quantity that the curves measure.
    """

    def draw_plot(ax: Axes) -> None:
        entries = _draw_curves(ax, curves)
        if unlabeled_curves:
            entries.append(_draw_unlabeled_curves(ax, unlabeled_curves))
        if lower_bound is not None:
            [line] = ax.plot(lower_bound.x, style.to_plottable_array(lower_bound.y), "--", color=style.GRAY)
            entries.append(LegendEntry(line, lower_bound.label))
        style.style_axes(ax, x_label, y_axis.label)
        style.set_integer_ticks(ax.xaxis)
        all_curves = [*curves, *unlabeled_curves]
        _scale_x_axis(ax, all_curves)
        _scale_y_axis(ax, all_curves, y_axis)
        entries = _label_off_scale_lines(ax, entries)
        if change_lines := [ax.axvline(count, linestyle=":", color=style.GRAY) for count in change_counts]:
            entries.append(LegendEntry(change_lines[0], _CHANGE_LABEL))
        style.add_legend(ax, entries)

    labels = [curve.label for curve in (*curves, lower_bound) if curve is not None]
    if change_counts:
        labels.append(_CHANGE_LABEL)
    return PlotSpec(title, draw_plot, _AXES_HEIGHT_INCHES + style.compute_legend_height(labels))


def build_sweep_plot(
    title: str,
    curves: Sequence[Curve],
    *,
    hidden_curves: Sequence[Curve],
    best_x: pl.Series,
    best_y: pl.Series,
    categories: pl.Series | None,
    x_label: str,
    y_axis: YAxis,
) -> PlotSpec:
    """Return a plot of scores against the values of a swept parameter.

    Args:
        title: The title of the plot.
        curves: The curves to draw.
        hidden_curves: Curves that are not drawn, but are used to choose the axis scales.
        best_x: The x coordinates of the best settings, which are circled.
        best_y: The scores of the best settings.
        categories: The parameter's values at x = 0, 1, ..., or None if x is the value itself.
        x_label: The name of the parameter.
        y_axis: The quantity that the score measures.
    """

    def draw_plot(ax: Axes) -> None:
        entries = _draw_curves(ax, curves)
        [circles] = ax.plot(
            best_x,
            style.to_plottable_array(best_y),
            "o",
            color=style.GRAY,
            fillstyle="none",
            markersize=13,
            markeredgewidth=1.5,
        )
        style.style_axes(ax, x_label, y_axis.label)
        all_curves = [*curves, *hidden_curves]
        if categories is None:
            _scale_x_axis(ax, all_curves)
        else:
            style.set_categorical_ticks(
                ax.xaxis, categories.to_frame(), max_tick_count=6, max_label_length=12
            )
        _scale_y_axis(ax, all_curves, y_axis)
        style.add_legend(ax, [*_label_off_scale_lines(ax, entries), LegendEntry(circles, _BEST_LABEL)])

    labels = [*(curve.label for curve in curves), _BEST_LABEL]
    return PlotSpec(title, draw_plot, _AXES_HEIGHT_INCHES + style.compute_legend_height(labels))


def _draw_curves(ax: Axes, curves: Sequence[Curve]) -> list[LegendEntry]:
    """Draw each curve in its own style, with its confidence band, and return the legend entries."""
    band_opacity = min(_MAX_BAND_OPACITY, _MAX_TOTAL_BAND_OPACITY / len(curves))
    entries = []
    for curve_index, curve in enumerate(curves):
        series_style = style.get_series_style(curve_index)
        if curve.interval is not None:
            low, high = map(style.to_plottable_array, curve.interval)
            ax.fill_between(curve.x, low, high, color=series_style.color, alpha=band_opacity, linewidth=0)
        [line] = ax.plot(
            curve.x,
            style.to_plottable_array(curve.y),
            color=series_style.color,
            linestyle=series_style.line_style,
            marker=series_style.marker,
            markersize=4,
            markevery=len(curve.x) // _MAX_MARKER_COUNT + 1,
        )
        entries.append(LegendEntry(line, curve.label))
    return entries


def _draw_unlabeled_curves(ax: Axes, curves: Sequence[Curve]) -> LegendEntry:
    """Draw an evenly spaced subset of `curves` in gray, and return one legend entry for all of them."""
    stride = len(curves) // _MAX_UNLABELED_CURVE_COUNT + 1
    for curve in curves[::stride]:
        y = style.to_plottable_array(curve.y)
        [line] = ax.plot(curve.x, y, color=style.GRAY, alpha=0.3, linewidth=0.7, zorder=1)
    return LegendEntry(line, f"{len(curves)} others")


def _label_off_scale_lines(ax: Axes, entries: Sequence[LegendEntry]) -> list[LegendEntry]:
    """Return `entries` with a note in the label of each line that has no point within the y limits."""
    bottom, top = ax.get_ylim()
    y_by_line = {line: np.asarray(line.get_ydata()) for line in ax.lines}
    visible_lines = {line for line, y in y_by_line.items() if ((bottom <= y) & (y <= top)).any()}
    return [
        entry if entry.handle in visible_lines else entry._replace(label=f"{entry.label} (off the scale)")
        for entry in entries
    ]


def _scale_x_axis(ax: Axes, curves: Sequence[Curve]) -> None:
    """Make the x axis logarithmic if the distinct x values are concentrated near 0."""
    x = pl.concat([curve.x for curve in curves]).unique().to_numpy()
    low, high = x.min(), x.max()
    if low > 0 and high >= _MIN_LOG_X_RATIO * low and np.median(x) < _MAX_LOG_X_MEDIAN_FRACTION * high:
        # Matplotlib cannot determine the limits itself if every y value is NaN.
        margin = (high / low) ** _LOG_X_MARGIN
        ax.set_xlim(low / margin, high * margin)
        ax.set_xscale("log")
        _set_log_ticks(ax.xaxis, high / low, max_dense_decades=2.05 if high < _LONG_TICK_LABEL_VALUE else 1.4)


def _scale_y_axis(ax: Axes, curves: Sequence[Curve], y_axis: YAxis) -> None:
    y = style.to_plottable_array(pl.concat([curve.y for curve in curves]))
    y = y[~np.isnan(y)]
    if len(y) == 0:
        return
    if y_axis.is_error:
        _scale_error_axis(ax, y)
    else:
        _scale_return_axis(ax, y)


def _scale_error_axis(ax: Axes, errors: FloatArray) -> None:
    """Use a log scale for a wide range, and set the upper limit below the errors of a diverging method."""
    if not 0 < _MIN_LOG_ERROR_RATIO * errors.min() < errors.max():
        return
    ax.set_yscale("log")
    upper_limit = _ERROR_OUTLIER_RATIO * np.percentile(errors, _TYPICAL_ERROR_PERCENTILE)
    if errors.max() > _ERROR_OUTLIER_RATIO * upper_limit:
        ax.set_ylim(bottom=float(errors.min()) / 1.5, top=float(upper_limit))
    bottom, top = ax.get_ylim()
    _set_log_ticks(ax.yaxis, top / bottom, max_dense_decades=3)


def _scale_return_axis(ax: Axes, returns: FloatArray) -> None:
    """Exclude the very low returns of early episodes if they would occupy more than half of the axis."""
    minimum, lower_quartile, maximum = np.percentile(returns, [0, 25, 100]).tolist()
    full_range = maximum - minimum
    # The axis covers at least 1/8 of `full_range`, however close the top 75% of the returns are.
    visible_range = max(2 * (maximum - lower_quartile), full_range / 8)
    if 2 * visible_range < full_range:
        ax.set_ylim(bottom=maximum - visible_range, top=maximum + visible_range / 10)


def _set_log_ticks(axis: Axis, limit_ratio: float, max_dense_decades: float) -> None:
    """Put ticks at 10**k, and also at 2 * 10**k and 5 * 10**k if the axis spans few decades.

    Args:
        axis: A logarithmic axis.
        limit_ratio: Its upper limit divided by its lower limit.
        max_dense_decades: The largest span, in decades, that gets the extra ticks.
    """
    multiples = (1, 2, 5) if limit_ratio <= 10**max_dense_decades else (1,)
    axis.set_major_locator(LogLocator(subs=multiples, numticks=6))
    axis.set_major_formatter(lambda value, _: f"{value:,.7g}")
    axis.set_minor_formatter(NullFormatter())
