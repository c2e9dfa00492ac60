"""Reading of one sheet of an Excel or OpenDocument workbook, preserving the types of its cells."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
lazy import python_calamine

from stateworth.errors import make_unknown_name_error
from stateworth.tables.delimited import SAMPLE_ROW_COUNT, find_header_index, make_unique_column_names
from stateworth.tables.labels import cast_integral_floats, format_labels
from stateworth.tables.memory_readers import split_frame
from stateworth.tables.table import RowLocator, TableChunk
from stateworth.validation import import_optional_module

if TYPE_CHECKING:
    from python_calamine import CalamineSheet


def open_sheet_chunks(
    path: Path, name: str, sheet: str | int | None, chunk_row_count: int
) -> list[TableChunk]:
    """Return the rows below the header of one sheet. A column with an error or a merged cell is invalid.

    Args:
        path: The workbook.
        name: The name of the workbook in messages.
        sheet: The sheet's name, ignoring case, or its number from 1. None selects the visible sheet with the
            most cells.
        chunk_row_count: The maximum number of rows in a chunk.

    Raises:
        InputError: The sheet does not exist, or the excel extra is not installed.
    """
    import_optional_module("python_calamine", "excel", "Reading a workbook")
    has_merge_support = path.suffix.lower() != ".ods"
    worksheet = _load_sheet(path, name, sheet, has_merge_support)
    rows = worksheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    sample_rows = [_format_cells(row).to_list() for row in rows[:SAMPLE_ROW_COUNT]]
    first_data_index = find_header_index(sample_rows) + 1
    # Empty columns to the left of the table are not part of it.
    first_column_index = (worksheet.start or (0, 0))[1]
    column_names = make_unique_column_names(sample_rows[first_data_index - 1][first_column_index:])
    locator = RowLocator(f"{name}, sheet {worksheet.name!r}", first_row_number=first_data_index + 1)

    columns = {}
    column_errors = {}
    merged_ranges = worksheet.merged_cell_ranges if has_merge_support else []
    for column_index, column in enumerate(column_names, first_column_index):
        cells = [row[column_index] for row in rows[first_data_index:]]
        columns[column] = _convert_cells(cells)
        for row_index, cell in enumerate(cells):
            if isinstance(cell, python_calamine.CellError):
                column_errors[column] = (
                    f"In {locator(row_index)}, column {column!r} is the error {cell.value}. Correct the "
                    "formula, or clear the cell."
                )
                break
        for (top, left), (bottom, right) in merged_ranges:
            # Only the top left cell of a range has a value.
            first_empty_row = top + 1 if column_index == left else top
            if left <= column_index <= right and first_data_index <= top and first_empty_row <= bottom:
                column_errors[column] = (
                    f"In {locator(first_empty_row - first_data_index)}, column {column!r} is part of a "
                    "merged cell. Unmerge the cells, and enter a value in each."
                )
                break
    chunks = split_frame(pl.DataFrame(columns), locator, chunk_row_count)
    return [replace(chunk, column_errors=column_errors) for chunk in chunks]


def _load_sheet(path: Path, name: str, sheet: str | int | None, has_merge_support: bool) -> CalamineSheet:
    with python_calamine.CalamineWorkbook.from_path(path) as workbook:
        if sheet is None:
            sheet_names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.visible == python_calamine.SheetVisibleEnum.Visible
                and metadata.typ == python_calamine.SheetTypeEnum.WorkSheet
            ]
        else:
            sheet_names = [_resolve_sheet_name(sheet, workbook.sheet_names, name)]
        if not sheet_names:
            raise ValueError("it has no visible worksheet. Select a hidden sheet with `sheet`")
        candidates = (
            workbook.get_sheet_by_name(sheet_name, load_merged_cells=has_merge_support)
            for sheet_name in sheet_names
        )
        return max(candidates, key=lambda candidate: candidate.height * candidate.width)


def _resolve_sheet_name(sheet: str | int, sheet_names: list[str], workbook_name: str) -> str:
    """Return the item of `sheet_names` that `sheet` selects. A name takes precedence over a number."""
    names_by_key = {str(number): name for number, name in enumerate(sheet_names, 1)}
    names_by_key |= {name.lower(): name for name in sheet_names}
    if (name := names_by_key.get(str(sheet).lower())) is None:
        raise make_unknown_name_error("`sheet`", sheet, sheet_names, workbook_name)
    return name


def _convert_cells(cells: Sequence[object]) -> pl.Series:
    """Return `cells` with the dtype that they all have, or else as text at full precision."""
    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types and cell_types <= {int, float}:
        return cast_integral_floats(pl.Series(cells, dtype=pl.Float64))  # Every number is stored as a float.
    if cell_types and cell_types <= {date, datetime}:  # A timestamp at midnight is read as a date.
        datetimes = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
        return pl.Series(datetimes, dtype=pl.Datetime("ms"))
    if cell_types in ({bool}, {time}, {timedelta}):
        return pl.Series(cells)
    return _format_cells(cells)


def _format_cells(cells: Sequence[object]) -> pl.Series:
    text = format_labels(
        cell.value if isinstance(cell, python_calamine.CellError) else cell for cell in cells
    )
    return text.str.strip_chars().replace("", None)
