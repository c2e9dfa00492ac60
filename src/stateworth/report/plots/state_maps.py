"""Maps of the values and the policy of states that are tuples, such as "(13, 10)" or "(13, 10, 0)".

The first component is the y axis and the second is the x axis. Each value of a third component has a panel.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from stateworth.array_types import FloatArray, IntArray
from stateworth.report.plots import style
from stateworth.report.plots.style import LegendEntry
from stateworth.report.plots.values import MAX_HEAT_MAP_CELL_COUNT, factorize_labels
from stateworth.report.spec import DEFAULT_PLOT_WIDTH, PlotSpec

_COMPONENT = r"\s*('[^']*'|[^,()\[\]]+?)\s*"
_TUPLE_PATTERN = rf"^[(\[]{_COMPONENT},{_COMPONENT}(?:,{_COMPONENT})?[)\]]$"
_COMPONENT_NAMES = ("first component", "second component", "third component")

_MAX_PANEL_COUNT = 4
_MIN_FILLED_FRACTION = 0.1  # A sparser map is mostly empty, as when the components are continuous.
_MAX_ROW_TICK_COUNT = 22
_MAX_COLUMN_TICK_COUNT = 20  # For all panels together.
_MAX_COLUMN_LABEL_LENGTH = 24
_POINTS_PER_TICK_CHARACTER = 6.5
_TEXT_FRACTION = 0.8  # The fraction of a cell's width that its value may occupy.
_MIN_ANNOTATED_ROW_HEIGHT = 9  # Points.
_ACTION_COLORS = (*style.SERIES_COLORS, "#f0e442", "#000000")  # The whole Okabe-Ito palette.

# Sizes in inches.
_MULTI_PANEL_WIDTH = 7.5
_ROW_HEIGHT = 0.3
_VERTICAL_MARGIN = 1.3
_HEIGHT_LIMITS = (2.8, 5.2)


@dataclass(frozen=True)
class StateMap:
    """The positions of states in a matrix, in which an empty column separates the panels."""

    row_labels: pl.DataFrame
    column_labels: pl.DataFrame  # Of one panel.
    panel_labels: pl.DataFrame  # One null row if the states have two components.
    row_indices: IntArray  # Per state.
    column_indices: IntArray  # Per state.

    @property
    def panel_stride(self) -> int:
        """The number of columns from the start of one panel to the start of the next."""
        return self.column_labels.height + 1

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the column count of the matrix."""
        return self.row_labels.height, self.panel_labels.height * self.panel_stride - 1

    def build_matrix(self, values: FloatArray | IntArray) -> FloatArray:
        """Return the matrix of `values`, which has an entry for each state. Other cells are NaN."""
        matrix = np.full(self.shape, np.nan)
        matrix[self.row_indices, self.column_indices] = values
        return matrix


def build_state_map(states: pl.Series) -> StateMap | None:
    """Return the map of `states`, or None unless they are distinct tuples that fill a small enough matrix."""
    if states.dtype != pl.String or not 0 < len(states) <= MAX_HEAT_MAP_CELL_COUNT:
        return None
    components = states.str.extract_groups(_TUPLE_PATTERN).struct.rename_fields(_COMPONENT_NAMES)
    table = components.struct.unnest().select(pl.all().str.strip_chars("'"))
    first, _, third = table
    if first.has_nulls() or 0 < third.null_count() < len(third) or table.is_duplicated().any():
        return None
    (rows, row_indices), (columns, column_indices), (panels, panel_indices) = (
        factorize_labels(component.to_frame()) for component in table
    )
    max_cell_count = min(MAX_HEAT_MAP_CELL_COUNT, len(states) / _MIN_FILLED_FRACTION)
    if panels.height > _MAX_PANEL_COUNT or rows.height * columns.height * panels.height > max_cell_count:
        return None
    return StateMap(rows, columns, panels, row_indices, column_indices + panel_indices * (columns.height + 1))


def build_value_map_plot(state_map: StateMap, values: pl.Series) -> PlotSpec:
    """Return a heat map of `values`, which has an entry for each state of `state_map`."""

    def draw_plot(ax: Axes) -> None:
        matrix = state_map.build_matrix(style.to_plottable_array(values))
        image = style.draw_matrix(ax, matrix)
        _label_axes(ax, state_map)
        style.add_colorbar(ax, image, "value")
        width_points, height_points = style.get_size_in_points(ax)
        row_count, column_count = state_map.shape
        if height_points / row_count >= _MIN_ANNOTATED_ROW_HEIGHT:
            style.annotate_cells(ax, image, matrix, _TEXT_FRACTION * width_points / column_count)

    return PlotSpec("Value by state", draw_plot, *_compute_size(state_map))


def build_policy_map_plot(state_map: StateMap, actions: pl.Series) -> PlotSpec:
    """Return a map with a color for each distinct action. `actions` has an entry for each state."""
    distinct_actions, action_indices = factorize_labels(actions.to_frame())
    action_count = distinct_actions.height
    has_legend = action_count <= len(_ACTION_COLORS)
    labels = [f"action {label}" for label in style.format_row_labels(distinct_actions)]

    def draw_plot(ax: Axes) -> None:
        image = style.draw_matrix(ax, state_map.build_matrix(action_indices), (-0.5, action_count - 0.5))
        _label_axes(ax, state_map)
        if has_legend:
            colors = _ACTION_COLORS[:action_count]
            image.set_cmap(ListedColormap(colors))
            patches = [Patch(color=color) for color in colors]
            style.add_legend(ax, list(map(LegendEntry, patches, labels, strict=True)))
        else:
            image.set_cmap(style.COLORMAP.resampled(action_count))
            colorbar = style.add_colorbar(ax, image, "action")
            style.set_categorical_ticks(
                colorbar.ax.yaxis, distinct_actions, max_tick_count=_MAX_ROW_TICK_COUNT
            )

    height, width = _compute_size(state_map)
    legend_height = style.compute_legend_height(labels) if has_legend else 0
    return PlotSpec("Action by state", draw_plot, height + legend_height, width)


def _compute_size(state_map: StateMap) -> tuple[float, float]:
    """Return the height and the width of the plot, in inches."""
    height = float(np.clip(_VERTICAL_MARGIN + _ROW_HEIGHT * state_map.row_labels.height, *_HEIGHT_LIMITS))
    return height, DEFAULT_PLOT_WIDTH if state_map.panel_labels.height == 1 else _MULTI_PANEL_WIDTH


def _label_axes(ax: Axes, state_map: StateMap) -> None:
    y_name, x_name, panel_name = _COMPONENT_NAMES
    style.style_axes(ax, f"{x_name} of the state", f"{y_name} of the state")
    ax.grid(False)
    ax.set(aspect="auto", ylim=(-0.5, state_map.row_labels.height - 0.5))  # The y axis ascends.
    style.set_categorical_ticks(ax.yaxis, state_map.row_labels, max_tick_count=_MAX_ROW_TICK_COUNT)

    columns = state_map.column_labels
    panel_starts = np.arange(state_map.panel_labels.height) * state_map.panel_stride
    stride = -(-columns.height * len(panel_starts) // _MAX_COLUMN_TICK_COUNT)
    texts = style.format_row_labels(columns.gather_every(stride), _MAX_COLUMN_LABEL_LENGTH)
    tick_spacing_points = style.get_size_in_points(ax)[0] * stride / state_map.shape[1]
    is_rotated = max(map(len, texts)) * _POINTS_PER_TICK_CHARACTER > tick_spacing_points
    ax.set_xticks(
        np.add.outer(panel_starts, np.arange(0, columns.height, stride)).ravel(),
        texts * len(panel_starts),
        rotation=90 if is_rotated else 0,
        **style.get_literal_text_properties(),
    )

    if state_map.panel_labels[panel_name].count():
        prefix = f"{panel_name} = " if len(panel_starts) <= 2 else "third = "
        top_axis = ax.secondary_xaxis("top")
        top_axis.set_ticks(
            panel_starts + (columns.height - 1) / 2,
            [
                prefix + text
                for text in style.format_row_labels(state_map.panel_labels, _MAX_COLUMN_LABEL_LENGTH)
            ],
            **style.get_literal_text_properties(),
        )
        top_axis.tick_params(length=0)
        top_axis.spines["top"].set_visible(False)
