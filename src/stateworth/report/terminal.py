"""Rendering of a report as plain text: the summary, the grid if there is one, the tables and the findings."""

import math
from collections.abc import Sequence

from rich.cells import cell_len

from stateworth.messages import escape_control_characters
from stateworth.report.formatting import (
    GRID_SIGNIFICANT_DIGITS,
    choose_decimals,
    compute_decimal_padding,
    format_columns,
    format_label,
    format_number,
)
from stateworth.report.grid_cells import (
    EMPTY_SYMBOL,
    Move,
    build_value_matrix,
    find_most_probable_moves,
    get_grid_shape,
)
from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import GridValues, ReportSpec, TableSection

MAX_ROW_COUNT = 40
MAX_GRID_WIDTH = 120  # Characters.

_MAX_GRID_SIDE = MAX_GRID_WIDTH // 2  # A cell needs at least one character and a separator.
_PYTHON_SAVE_HINT = "To save the whole table, call .save('FILE.csv')."
_ARROW_BY_MOVE = {
    (-1, -1): "↖", (-1, 0): "↑", (-1, 1): "↗",
    (0, -1): "←", (0, 0): "·", (0, 1): "→",
    (1, -1): "↙", (1, 0): "↓", (1, 1): "↘",
}  # fmt: skip
_ASCII_REPLACEMENTS = str.maketrans("↖↑↗←·→↙↓↘…", "`^/<.>,v\\~")


def format_report(
    spec: ReportSpec,
    *,
    overall: bool = False,
    include_findings: bool = True,
    save_hint: str = _PYTHON_SAVE_HINT,
) -> str:
    """Return `spec` as text for a terminal.

    Args:
        spec: The report.
        overall: Whether to show `spec.overall` in place of the grid and the main tables.
        include_findings: Whether to end with the findings.
        save_hint: The sentence below a truncated table that says how to get all its rows.
    """
    paragraphs = [format_heading(spec)]
    sections: Sequence[TableSection]
    if overall:
        sections = [limit_rows(spec.get_overall_section(), MAX_ROW_COUNT)]
    else:
        sections = spec.build_main_sections(MAX_ROW_COUNT)
        if spec.grid is not None:
            paragraphs.append(_format_grid(spec.grid))
    for section in sections:
        lines = [section.title] if len(sections) > 1 else []
        lines += _format_table(section, spec.label_columns)
        if section.truncation_note:
            lines.append(f"{section.truncation_note} {save_hint}")
        paragraphs.append("\n".join(lines))
    if include_findings:
        paragraphs.append("\n".join(format_findings(spec)))
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def format_heading(spec: ReportSpec) -> str:
    """Return the title, the sentences of the summary and the description of the log, one on each line."""
    lines = (spec.title, *spec.summary, spec.log_description)
    return "\n".join(escape_control_characters(line) for line in lines if line)


def format_findings(spec: ReportSpec) -> list[str]:
    """Return one line for each finding (diagnostic) of `spec`."""
    return [
        escape_control_characters(f"Note: {finding.message} {finding.advice}") for finding in spec.findings
    ]


def replace_unencodable_characters(text: str, encoding: str) -> str:
    """Return `text` with ASCII arrows and backslash escapes in place of characters that `encoding` lacks."""
    if not encoding.lower().startswith("utf"):
        text = text.translate(_ASCII_REPLACEMENTS)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _format_table(section: TableSection, label_columns: Sequence[str]) -> list[str]:
    schema = section.table.schema
    columns = []
    for name, texts in format_columns(section.table, label_columns, section.interval_columns).items():
        if schema[name].is_float():
            paddings = compute_decimal_padding(texts)
            texts = [text + " " * padding for text, padding in zip(texts, paddings, strict=True)]
        columns.append(
            _pad_to_equal_width([format_label(name), *texts], align_right=schema[name].is_numeric())
        )
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _pad_to_equal_width(texts: list[str], *, align_right: bool) -> list[str]:
    """Pad `texts` with spaces to the same display width, in which an East Asian character counts twice."""
    width = max(map(cell_len, texts))
    paddings = [" " * (width - cell_len(text)) for text in texts]
    return [
        padding + text if align_right else text + padding
        for text, padding in zip(texts, paddings, strict=True)
    ]


def _format_grid(grid: GridValues) -> str:
    """Return the first map that fits: values and arrows, all arrows, one arrow per cell, or none."""
    row_count, column_count = get_grid_shape(grid.layout)
    if max(row_count, column_count) > _MAX_GRID_SIDE or not grid.has_one_value_per_state:
        return ""
    symbols = [format_label(symbol) for row in grid.layout.rows for symbol in row]
    moves_by_state = find_most_probable_moves(grid.layout, grid.policy)
    arrows = ["".join(map(_get_arrow, moves_by_state.get(state, ()))) for state in range(len(symbols))]
    value_texts = _pad_to_equal_width(_format_cell_values(grid, symbols), align_right=True)
    arrow_texts = _pad_to_equal_width(arrows, align_right=False)

    # The candidates are in descending order of width.
    candidates = []
    for arrow_separator, cell_separator in [(" ", "  "), ("", " ")]:
        cells = [arrow_separator.join(pair) for pair in zip(value_texts, arrow_texts, strict=True)]
        candidates.append(_join_grid_cells(cells, column_count, cell_separator))
    if moves_by_state:
        for max_arrow_count in (None, 1):
            cells = [arrow[:max_arrow_count] or symbol for arrow, symbol in zip(arrows, symbols, strict=True)]
            cells = _pad_to_equal_width(cells, align_right=False)
            candidates.append(_join_grid_cells(cells, column_count, " "))
    for lines in candidates:
        if max(map(cell_len, lines)) <= MAX_GRID_WIDTH:
            return "\n".join(lines)
    return ""


def _format_cell_values(grid: GridValues, symbols: list[str]) -> list[str]:
    """Return each cell's symbol followed by its value. An empty cell that has a value shows no symbol."""
    values = build_value_matrix(grid.layout, grid.to_dict()).ravel().tolist()
    decimals = choose_decimals(values, GRID_SIGNIFICANT_DIGITS)
    return [
        symbol
        if math.isnan(value)
        else f"{symbol.strip(EMPTY_SYMBOL)} {format_number(value, decimals)}".strip()
        for symbol, value in zip(symbols, values, strict=True)
    ]


def _join_grid_cells(cells: list[str], column_count: int, separator: str) -> list[str]:
    row_starts = range(0, len(cells), column_count)
    return [separator.join(cells[start : start + column_count]).rstrip() for start in row_starts]


def _get_arrow(move: Move) -> str:
    row_direction, column_direction = (max(-1, min(1, offset)) for offset in move)
    return _ARROW_BY_MOVE[row_direction, column_direction]
