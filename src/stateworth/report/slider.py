"""The data of an HTML page's checkpoint slider: each method's mean estimates on the grid.

A study is a result of `compare`. Its checkpoints are the episode or step counts at which it has estimates.
"""

from typing import NamedTuple, TypedDict

import numpy as np
import polars as pl
from matplotlib.colors import to_hex

from stateworth.grid_layout import GridLayout
from stateworth.report.formatting import GRID_SIGNIFICANT_DIGITS, choose_decimals, format_label
from stateworth.report.grid_cells import build_value_matrix, get_grid_shape
from stateworth.report.plots.style import COLORMAP, MAX_PLOTTED_MAGNITUDE
from stateworth.report.row_selection import select_evenly_spaced
from stateworth.report.spec import SliderSpec

# These limits bound the size of the page.
MAX_CELL_COUNT = 2_500
MAX_METHOD_COUNT = 11
MAX_CHECKPOINT_COUNT = 200
MAX_VALUE_COUNT = 100_000

_PALETTE_SIZE = 64
_MAX_DECIMALS = 20  # JavaScript's toFixed() accepts a limited number of decimals.

type CellValues = list[float | None]  # One for each cell, in row-major order.


class MethodData(TypedDict):
    """The estimates of one method."""

    name: str
    grids: list[CellValues]  # One for each checkpoint.


class SliderData(TypedDict):
    """The JSON object that templates/page.js reads."""

    checkpointUnit: str
    checkpoints: list[int]
    columnCount: int
    cellSymbols: list[str]
    colorLimits: list[float]
    palette: list[str]
    decimals: int
    exactValues: CellValues
    methods: list[MethodData]


class SliderContent(NamedTuple):
    """The slider's section of the page."""

    data: SliderData | None  # None if the study is too large.
    truncation_note: str


def build_slider_content(slider: SliderSpec) -> SliderContent:
    """Return the data of `slider` within the size limits, and a sentence that says what is omitted."""
    row_count, column_count = get_grid_shape(slider.layout)
    cell_count = row_count * column_count
    if slider.estimates is None or cell_count > MAX_CELL_COUNT:
        return SliderContent(None, "The grids are omitted because the study is too large.")

    methods = slider.select_best_methods(MAX_METHOD_COUNT)
    all_checkpoints = slider.estimates["checkpoint"].unique().sort()
    max_checkpoint_count = min(MAX_CHECKPOINT_COUNT, MAX_VALUE_COUNT // (cell_count * len(methods)))
    checkpoints = select_evenly_spaced(all_checkpoints, max_checkpoint_count)
    estimates = slider.estimates.filter(
        pl.col("method").is_in(methods), pl.col("checkpoint").is_in(checkpoints.implode())
    )

    subset_descriptions = []
    if len(methods) < slider.method_count:
        subset_descriptions.append(f"{len(methods):,} of {slider.method_count:,} methods")
    if len(checkpoints) < len(all_checkpoints):
        subset_descriptions.append(f"{len(checkpoints):,} of {len(all_checkpoints):,} checkpoints")
    note = f"The grids show only {' and '.join(subset_descriptions)}." if subset_descriptions else ""
    return SliderContent(_build_slider_data(slider, estimates, methods, checkpoints.to_list()), note)


def _build_slider_data(
    slider: SliderSpec, estimates: pl.DataFrame, methods: list[str], checkpoints: list[int]
) -> SliderData:
    # The color limits come from the exact values if known, so that a diverging method cannot widen them.
    scale_values = estimates["exact" if estimates["exact"].count() else "mean"].drop_nulls()
    low = min(scale_values, default=0.0)
    high = max(scale_values, default=1.0)
    decimals = choose_decimals([*scale_values, *estimates["mean"].clip(low, high)], GRID_SIGNIFICANT_DIGITS)

    tables = estimates.partition_by("method", "checkpoint", as_dict=True)
    method_data = [
        MethodData(
            name=format_label(method),
            grids=[
                _build_cell_values(slider.layout, tables[method, checkpoint], "mean", decimals)
                for checkpoint in checkpoints
            ],
        )
        for method in methods
    ]
    _, column_count = get_grid_shape(slider.layout)
    return SliderData(
        checkpointUnit=slider.checkpoint_unit,
        checkpoints=checkpoints,
        columnCount=column_count,
        cellSymbols=[format_label(symbol) for row in slider.layout.rows for symbol in row],
        colorLimits=[low, high],
        palette=[to_hex(color) for color in COLORMAP(np.linspace(0, 1, _PALETTE_SIZE))],
        decimals=min(decimals, _MAX_DECIMALS),
        exactValues=_build_cell_values(slider.layout, estimates, "exact", decimals),
        methods=method_data,
    )


def _build_cell_values(layout: GridLayout, table: pl.DataFrame, column: str, decimals: int) -> CellValues:
    """Return `column` rounded for each cell, with None in place of NaN and infinity, which JSON lacks."""
    matrix = build_value_matrix(layout, dict(table.select("state", column).iter_rows()))
    return [
        round(value, decimals) if abs(value) < MAX_PLOTTED_MAGNITUDE else None
        for value in matrix.ravel().tolist()
    ]
