"""Plots of contrasts: quantities such as differences and effects, which are read against 0."""

from dataclasses import replace

from matplotlib.axes import Axes

from stateworth.report.plots import style
from stateworth.report.plots.values import build_dot_plot
from stateworth.report.spec import LabeledValues, PlotSpec


def build_contrast_plot(title: str, data: LabeledValues, *, x_label: str) -> PlotSpec:
    """Return a dot plot of `data` with a vertical line at 0."""
    dot_plot = build_dot_plot(title, data, x_label)

    def draw_plot(ax: Axes) -> None:
        dot_plot.draw(ax)
        ax.axvline(0, color=style.GRAY, linewidth=1, zorder=1)

    return replace(dot_plot, draw=draw_plot)
