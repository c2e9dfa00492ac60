"""Colors, axes, legends and labels that all plots share.

The colors are distinguishable with color vision deficiency. Labels are drawn verbatim, never as mathtext.
"""

import math
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypedDict

import numpy as np
import polars as pl
from matplotlib import colormaps, font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colorbar import Colorbar
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from stateworth.array_types import FloatArray
from stateworth.report.formatting import (
    GRID_SIGNIFICANT_DIGITS,
    choose_decimals,
    format_distinct_labels,
    format_label,
    format_number,
)

BLUE = "#0072b2"
SKY_BLUE = "#56b4e9"
GRAY = "#8a8a8a"
SERIES_COLORS = (BLUE, "#d55e00", "#009e73", "#cc79a7", "#e69f00", SKY_BLUE)  # The Okabe-Ito palette.
COLORMAP = colormaps["viridis"]
MAX_PLOTTED_MAGNITUDE = 1e150  # Larger values overflow in Matplotlib's calculation of limits and ticks.

_MARKERS = "osD^v<>"
_LINE_STYLES = ("-", "-.")
_POINTS_PER_INCH = 72

# Lengths in characters.
_MAX_TICK_LABEL_LENGTH = 36
_MAX_X_LABEL_LENGTH = 60
_MAX_Y_LABEL_LENGTH = 44
_LEGEND_WIDTH = 58
_LEGEND_HANDLE_WIDTH = 7
_LEGEND_LINE_LENGTH = 52

_MAX_LEGEND_COLUMN_COUNT = 4
_LEGEND_MARGIN_INCHES = 0.2
_LEGEND_ROW_INCHES = 0.22
_COLORBAR_BOUNDS = (1.03, 0, 0.035, 1)  # Left, bottom, width and height, as fractions of the axes.

_DARK_COLOR_THRESHOLD = 0.55  # The colormap is dark below this fraction of its range.
_MAX_ANNOTATED_CELL_COUNT = 400
_MIN_CELL_FONT_SIZE = 6
_MAX_CELL_FONT_SIZE = 11
_FONT_SIZE_PER_DIGIT_WIDTH = 1.45

_CJK_FONTS = (
    "Noto Sans CJK JP", "Noto Sans CJK SC", "Source Han Sans", "WenQuanYi Zen Hei", "Hiragino Sans",
    "PingFang SC", "Yu Gothic", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS",
)  # fmt: skip


class TextProperties(TypedDict):
    """Keyword arguments of a Matplotlib Text."""

    parse_math: bool
    usetex: bool
    fontfamily: list[str]


class SeriesStyle(NamedTuple):
    """The appearance of one series. Series differ in marker and line style as well as in color."""

    color: str
    marker: str
    line_style: str


class LegendEntry(NamedTuple):
    """An artist and its label in the legend."""

    handle: Artist
    label: str


def get_literal_text_properties() -> TextProperties:
    """Return the text properties for a user's label: no mathtext or TeX, and fallback fonts for CJK."""
    font_families = [*rcParams["font.family"], *_find_installed_cjk_fonts()]
    return TextProperties(parse_math=False, usetex=False, fontfamily=font_families)


def get_series_style(series_index: int) -> SeriesStyle:
    """Return the style of the series at `series_index`. The line style changes when the colors repeat."""
    cycle_index, color_index = divmod(series_index, len(SERIES_COLORS))
    return SeriesStyle(
        color=SERIES_COLORS[color_index],
        marker=_MARKERS[series_index % len(_MARKERS)],
        line_style=_LINE_STYLES[cycle_index % len(_LINE_STYLES)],
    )


def get_size_in_points(ax: Axes) -> tuple[float, float]:
    """Return the width and the height of `ax`, in points."""
    box = ax.get_window_extent()
    return box.width * _POINTS_PER_INCH / ax.figure.dpi, box.height * _POINTS_PER_INCH / ax.figure.dpi


def to_plottable_array(series: pl.Series) -> FloatArray:
    """Return `series` as floats. Nulls and values too large to plot become NaN, which is not drawn."""
    values = series.cast(pl.Float64).to_numpy()
    return np.where(np.abs(values) < MAX_PLOTTED_MAGNITUDE, values, np.nan)


def format_row_labels(labels: pl.DataFrame, max_length: int = _MAX_TICK_LABEL_LENGTH) -> list[str]:
    """Return the cells of each row of `labels` joined by commas, in at most `max_length` characters."""
    columns = [format_distinct_labels(column.to_list()) for column in labels]
    return format_distinct_labels([", ".join(row) for row in zip(*columns, strict=True)], max_length)


def style_axes(ax: Axes, x_label: str, y_label: str) -> None:
    """Label both axes of `ax`, remove its top and right spines, and add faint grid lines."""
    ax.set_xlabel(format_label(x_label, _MAX_X_LABEL_LENGTH), **get_literal_text_properties())
    ax.set_ylabel(format_label(y_label, _MAX_Y_LABEL_LENGTH), **get_literal_text_properties())
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=GRAY, alpha=0.25, linewidth=0.6)
    ax.set_axisbelow(True)


def set_categorical_ticks(
    axis: Axis,
    labels: pl.DataFrame,
    *,
    max_tick_count: int,
    max_label_length: int = _MAX_TICK_LABEL_LENGTH,
    rotation: float = 0,
) -> None:
    """Label positions 0, 1, ... of `axis` with the rows of `labels`, or every nth row if there are many."""
    stride = max(1, math.ceil(labels.height / max_tick_count))
    texts = format_row_labels(labels.gather_every(stride), max_label_length)
    axis.set_ticks(range(0, labels.height, stride), texts, rotation=rotation, **get_literal_text_properties())


def set_integer_ticks(axis: Axis) -> None:
    """Put the ticks of `axis` at round integers, with thousands separators."""
    axis.set_major_locator(MaxNLocator(nbins=5, integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter("{x:,.0f}")


def add_legend(ax: Axes, entries: Sequence[LegendEntry]) -> None:
    """Add a legend below `ax`, where it covers no data."""
    labels = [textwrap.fill(format_label(entry.label), _LEGEND_LINE_LENGTH) for entry in entries]
    legend = ax.legend(
        [entry.handle for entry in entries],
        ["placeholder"] * len(entries),  # Matplotlib would drop a label that starts with an underscore.
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.8,
        frameon=False,
        ncols=_count_legend_columns(labels),
        columnspacing=1.2,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **get_literal_text_properties())


def compute_legend_height(labels: Sequence[str]) -> float:
    """Return the height in inches of a legend with `labels`."""
    line_count = sum(1 + len(format_label(label)) // _LEGEND_LINE_LENGTH for label in labels)
    row_count = math.ceil(line_count / _count_legend_columns(labels))
    return _LEGEND_MARGIN_INCHES + _LEGEND_ROW_INCHES * row_count


def draw_matrix(ax: Axes, matrix: FloatArray, limits: tuple[float, float] | None = None) -> AxesImage:
    """Draw `matrix` as colored cells, with `limits` as the ends of the color scale. NaN is transparent."""
    low, high = limits or (None, None)
    ax.grid(False)
    return ax.imshow(matrix, cmap=COLORMAP, vmin=low, vmax=high, interpolation="nearest")


def add_colorbar(ax: Axes, image: AxesImage, label: str) -> Colorbar:
    """Add the colorbar of `image` to the right of `ax`, and return it."""
    return ax.figure.colorbar(image, cax=ax.inset_axes(_COLORBAR_BOUNDS), label=label)


def choose_text_colors(image: AxesImage, values: FloatArray) -> list[str]:
    """Return, for each of `values`, a text color that contrasts with its color in `image`."""
    is_dark = np.ma.filled(image.norm(values), 1) < _DARK_COLOR_THRESHOLD
    return np.where(is_dark, "#ffffff", "#111111").tolist()


def annotate_cells(
    ax: Axes, image: AxesImage, matrix: FloatArray, cell_width_points: float, row_offset: float = 0
) -> bool:
    """Write each value of `matrix` on its cell if the text fits, and return whether any was written.

    Args:
        ax: The axes that hold `image`.
        image: The colored cells, from `draw_matrix`.
        matrix: The values. NaN is skipped.
        cell_width_points: The width that is available for the text.
        row_offset: The distance of the text below the center of its cell, as a fraction of the cell.
    """
    row_indices, column_indices = np.nonzero(~np.isnan(matrix))
    if not 0 < len(row_indices) <= _MAX_ANNOTATED_CELL_COUNT:
        return False
    values = matrix[row_indices, column_indices]
    decimals = choose_decimals(values.tolist(), GRID_SIGNIFICANT_DIGITS)
    texts = [format_number(value, decimals) for value in values]
    font_size = min(
        _MAX_CELL_FONT_SIZE, _FONT_SIZE_PER_DIGIT_WIDTH * cell_width_points / max(map(len, texts))
    )
    if font_size < _MIN_CELL_FONT_SIZE:
        return False
    colors = choose_text_colors(image, values)
    for row, column, text, color in zip(
        row_indices.tolist(), column_indices.tolist(), texts, colors, strict=True
    ):
        y = row + row_offset
        ax.text(column, y, text, color=color, fontsize=font_size, ha="center", va="center", in_layout=False)
    return True


@cache
def _find_installed_cjk_fonts() -> list[str]:
    installed_fonts = set(font_manager.get_font_names())
    return [font for font in _CJK_FONTS if font in installed_fonts]


def _count_legend_columns(labels: Sequence[str]) -> int:
    column_width = max(map(len, labels), default=0) + _LEGEND_HANDLE_WIDTH
    return max(1, min(_MAX_LEGEND_COLUMN_COUNT, _LEGEND_WIDTH // column_width))
