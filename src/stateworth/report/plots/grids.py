"""The plot of a grid world, with values as colors and the policy as arrows."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from stateworth.array_types import FloatArray
from stateworth.grid_layout import GridLayout
from stateworth.report.formatting import format_label
from stateworth.report.grid_cells import (
    EMPTY_SYMBOL,
    WALL_SYMBOL,
    Move,
    build_value_matrix,
    find_most_probable_moves,
    get_grid_shape,
)
from stateworth.report.plots import style
from stateworth.report.spec import DEFAULT_PLOT_WIDTH, GridValues, PlotSpec

_BACKGROUND_COLORMAP = ListedColormap(["#d9d9d9", "#4d4d4d"])  # A cell with no value, and a wall.

# Sizes in inches.
_WIDE_PLOT_WIDTH = 7.5
_HORIZONTAL_MARGIN = 1.4
_VERTICAL_MARGIN = 0.9
_MIN_GRID_HEIGHT = 0.9
_MAX_GRID_HEIGHT = 6.5

_WIDE_COLUMN_COUNTS = range(9, 41)  # With these column counts, a wider plot makes space for cell text.
_MAX_ASPECT_RATIO = 7  # A more elongated grid is stretched, to leave space for the colorbar.
_LARGE_GRID_SIDE = 100  # A side of at least this many cells has longer tick labels, so it gets fewer ticks.

# Sizes in points.
_MIN_CELL_SIZE_FOR_ARROWS = 6
_MIN_CELL_SIZE_FOR_VALUES = 22
_MIN_CELL_SIZE_FOR_STATE_NUMBERS = 30
_MIN_SYMBOL_FONT_SIZE = 4

# Lengths as fractions of a cell. A cell that has both a value and arrows shows the arrows above the value.
_VALUE_ROW_OFFSET = 0.27
_ARROW_ROW_OFFSET = -0.14
_ARROW_LENGTH = 0.66
_ARROW_LENGTH_ABOVE_VALUE = 0.36
_TIED_ARROW_SCALE = 0.66
_CORNER_COLUMN_OFFSET = -0.35
_CORNER_ROW_OFFSET = -0.32
_STATE_NUMBER_OFFSET = 0.45  # From the center of the cell to the top right corner of the text.

_MAX_SYMBOL_COUNT = 500


def build_grid_plot(title: str, grid: GridValues, colorbar_label: str = "value") -> PlotSpec:
    """Return a plot of `grid` whose size follows the shape of its layout."""
    row_count, column_count = get_grid_shape(grid.layout)
    is_wide = column_count in _WIDE_COLUMN_COUNTS and row_count < column_count
    width = _WIDE_PLOT_WIDTH if is_wide else DEFAULT_PLOT_WIDTH
    grid_height = (width - _HORIZONTAL_MARGIN) * row_count / column_count
    height = float(np.clip(grid_height, _MIN_GRID_HEIGHT, _MAX_GRID_HEIGHT)) + _VERTICAL_MARGIN

    def draw_plot(ax: Axes) -> None:
        draw_grid(ax, grid.layout, grid.to_dict(), grid.policy, key=colorbar_label)

    return PlotSpec(title, draw_plot, height, width)


def draw_grid(
    ax: Axes,
    layout: GridLayout,
    values: Mapping[int, float | None],
    policy: pl.DataFrame | None = None,
    limits: tuple[float, float] | None = None,
    *,
    key: str | None = "value",
) -> AxesImage:
    """Draw state values on the cells of a grid world, and optionally a policy as arrows.

    Walls are dark gray, and other cells with no value are light gray. The top right corner of a cell shows
    its state number. Numbers, arrows and cell symbols are omitted if the cells are too small for them.

    Args:
        ax: The Matplotlib axes to draw on.
        layout: The grid: the `layout` attribute of a problem or a result.
        values: A mapping from state to value. The cell in row r and column c is state r * column_count + c.
        policy: A table of state, action[, probability]. Its most probable actions are drawn as arrows, or
            all its rows if it has no probabilities.
        limits: The minimum and maximum of the color scale, which several grids can share. The default
            is the range of `values`.
        key: The label of the colorbar, or None for no colorbar.

    Returns:
        The image of the values, from which a shared colorbar can be made.
    """
    row_count, column_count = get_grid_shape(layout)
    matrix = build_value_matrix(layout, values)
    symbols = np.array(layout.rows).view("U1").reshape(row_count, column_count)
    background = np.ma.masked_where(~np.isnan(matrix), symbols == WALL_SYMBOL)
    ax.imshow(background, cmap=_BACKGROUND_COLORMAP, vmin=0, vmax=1, interpolation="nearest")
    image = style.draw_matrix(ax, matrix, limits)
    _style_grid_axes(ax, row_count, column_count)
    if key is not None:
        style.add_colorbar(ax, image, key)

    width_points, height_points = style.get_size_in_points(ax)
    cell_size_points = min(width_points / column_count, height_points / row_count)
    if cell_size_points >= _MIN_CELL_SIZE_FOR_ARROWS:
        moves_by_state = find_most_probable_moves(layout, policy)
        has_value_text = False
        if cell_size_points >= _MIN_CELL_SIZE_FOR_VALUES:
            row_offset = _VALUE_ROW_OFFSET if moves_by_state else 0
            has_value_text = style.annotate_cells(ax, image, matrix, cell_size_points, row_offset)
        _draw_arrows(ax, image, matrix, moves_by_state, has_value_text=has_value_text)
        _draw_symbols(ax, image, matrix, symbols, cell_size_points)
    if cell_size_points >= _MIN_CELL_SIZE_FOR_STATE_NUMBERS:
        _draw_state_numbers(ax, image, matrix, symbols, cell_size_points)
    return image


def _style_grid_axes(ax: Axes, row_count: int, column_count: int) -> None:
    grid_aspect = column_count / row_count
    cell_aspect = np.clip(1, grid_aspect / _MAX_ASPECT_RATIO, grid_aspect * _MAX_ASPECT_RATIO)
    ax.set(xlabel="column", ylabel="row", aspect=cell_aspect)
    max_tick_intervals = 12 if max(row_count, column_count) < _LARGE_GRID_SIDE else 5
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(max_tick_intervals, integer=True, min_n_ticks=1))


def _draw_arrows(
    ax: Axes,
    image: AxesImage,
    matrix: FloatArray,
    moves_by_state: Mapping[int, list[Move]],
    *,
    has_value_text: bool,
) -> None:
    arrows = [(state, move) for state, moves in moves_by_state.items() for move in moves if move != (0, 0)]
    if not arrows:
        return
    states = np.array([state for state, _ in arrows])
    directions = np.array([move for _, move in arrows])
    is_only_move = np.array([[len(moves_by_state[state]) == 1] for state, _ in arrows])

    # Points and vectors are (row, column) pairs.
    full_length = _ARROW_LENGTH_ABOVE_VALUE if has_value_text else _ARROW_LENGTH
    lengths = full_length * np.where(is_only_move, 1, _TIED_ARROW_SCALE)
    vectors = directions / np.linalg.norm(directions, axis=1, keepdims=True) * lengths
    row_offset = _ARROW_ROW_OFFSET if has_value_text else 0.0
    centers = np.column_stack(np.unravel_index(states, matrix.shape)) + np.array([row_offset, 0])
    # A single arrow is centered on its cell. Tied arrows all start at the center.
    tails = np.where(is_only_move, centers - vectors / 2, centers)

    tail_rows, tail_columns = tails.T
    row_components, column_components = vectors.T
    ax.quiver(
        tail_columns,
        tail_rows,
        column_components,
        row_components,
        color=style.choose_text_colors(image, matrix.flat[states]),
        angles="xy",
        scale_units="xy",
        scale=1,
        units="x",
        width=0.035 if has_value_text else 0.07,
        headwidth=4.5,
        headlength=4,
        headaxislength=3.6,
    )


def _draw_state_numbers(
    ax: Axes, image: AxesImage, matrix: FloatArray, symbols: NDArray[np.str_], cell_size_points: float
) -> None:
    """Draw the state number in the top right corner of each cell that is not a wall."""
    states = np.flatnonzero(symbols != WALL_SYMBOL)
    for state, color in zip(
        states.tolist(), style.choose_text_colors(image, matrix.flat[states]), strict=True
    ):
        row, column = divmod(state, matrix.shape[1])
        ax.text(
            column + _STATE_NUMBER_OFFSET,
            row - _STATE_NUMBER_OFFSET,
            str(state),
            color=color,
            alpha=0.8,
            fontsize=min(8, 0.18 * cell_size_points),
            ha="right",
            va="top",
            in_layout=False,
        )


def _draw_symbols(
    ax: Axes, image: AxesImage, matrix: FloatArray, symbols: NDArray[np.str_], cell_size_points: float
) -> None:
    """Draw each symbol in the top left corner of its cell, or in the center if the cell has no value."""
    corner_font_size = min(9, 0.28 * cell_size_points)
    center_font_size = min(15, 0.7 * cell_size_points)
    has_symbol = (symbols != EMPTY_SYMBOL) & (symbols != WALL_SYMBOL)
    for row, column in np.argwhere(has_symbol)[:_MAX_SYMBOL_COUNT]:
        has_value = not np.isnan(matrix[row, column])
        font_size = corner_font_size if has_value else center_font_size
        if font_size < _MIN_SYMBOL_FONT_SIZE:
            continue
        [color] = style.choose_text_colors(image, matrix[row, [column]])
        ax.text(
            column + _CORNER_COLUMN_OFFSET if has_value else column,
            row + _CORNER_ROW_OFFSET if has_value else row,
            format_label(symbols[row, column]),
            color=color,
            fontsize=font_size,
            fontweight="bold",
            ha="center",
            va="center",
            in_layout=False,
            **style.get_literal_text_properties(),
        )
