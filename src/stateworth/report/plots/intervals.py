"""Drawing of intervals as lines. An infinite limit is an arrow that ends at the edge of the axes."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from stateworth.array_types import FloatArray, IntArray
from stateworth.report.plots import style
from stateworth.report.spec import LabeledValues

_ARROW_MARGIN = 0.15  # The space between the data and the edge of the axes, as a fraction of the data range.
_ARROWHEAD_SCALE_POINTS = 10


def draw_intervals(
    ax: Axes,
    positions: FloatArray | IntArray,
    data: LabeledValues,
    *,
    value_axis: Literal["x", "y"],
    color: str,
    line_width: float,
    opacity: float = 1,
) -> None:
    """Draw the interval of each value of `data`, or nothing if `data` has no intervals.

    Args:
        ax: The axes to draw on.
        positions: The coordinate of each interval on the axis that is not `value_axis`.
        data: The values and their intervals. A limit too large to plot is drawn like an infinite limit.
        value_axis: The axis along which the intervals extend.
        color: The color of the lines.
        line_width: The width of the lines, in points.
        opacity: The opacity of the lines, from 0 to 1.
    """
    if data.interval is None:
        return
    values = style.to_plottable_array(data.values)
    low, high = map(style.to_plottable_array, data.interval)
    is_low_infinite = data.interval.low.cast(float).to_numpy() <= -style.MAX_PLOTTED_MAGNITUDE
    is_high_infinite = data.interval.high.cast(float).to_numpy() >= style.MAX_PLOTTED_MAGNITUDE

    # On a side with an infinite limit, the line stops at the value, and an arrow continues from there.
    starts = np.where(is_low_infinite, np.fmin(values, high), low)
    ends = np.where(is_high_infinite, np.fmax(values, low), high)
    draw_lines = ax.hlines if value_axis == "x" else ax.vlines
    draw_lines(positions, starts, ends, color=color, linewidth=line_width, alpha=opacity)

    arrow_properties = {
        "arrowstyle": "-|>",
        "mutation_scale": _ARROWHEAD_SCALE_POINTS,
        "shrinkA": 0,
        "shrinkB": 0,
        "color": color,
        "linewidth": line_width,
        "alpha": opacity,
    }
    for edge, tails, is_infinite in ((0, starts, is_low_infinite), (1, ends, is_high_infinite)):
        for index in np.flatnonzero(is_infinite & ~np.isnan(tails)):
            # The tip is in axes coordinates along `value_axis`, so it stays at the edge if the limits change.
            if value_axis == "x":
                tail, tip = (tails[index], positions[index]), (edge, positions[index])
                tip_transform = ax.get_yaxis_transform()
                ax.set_xmargin(_ARROW_MARGIN)
            else:
                tail, tip = (positions[index], tails[index]), (positions[index], edge)
                tip_transform = ax.get_xaxis_transform()
                ax.set_ymargin(_ARROW_MARGIN)
            ax.annotate(
                "",
                tip,
                xytext=tail,
                xycoords=tip_transform,
                textcoords="data",
                arrowprops=arrow_properties,
                in_layout=False,
                zorder=1.9,  # Below the markers of the values, whose z-order is 2.
            )
