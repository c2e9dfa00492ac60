"""Gridworld problems from TOML files."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stateworth.array_types import IntArray
from stateworth.errors import InputError, make_unknown_name_error
from stateworth.limits import MAX_ABS_REWARD
from stateworth.messages import truncate_repr
from stateworth.problems.grids import (
    CARDINAL_MOVES,
    EMPTY_SYMBOL,
    START_SYMBOL,
    WALL_SYMBOL,
    Grid,
    build_slippery_problem,
    check_slippery_grid_size,
    to_symbol_array,
    with_deterministic_policy,
)
from stateworth.problems.mdp import DEFAULT_GAMMA, Problem
from stateworth.validation import parse_float

_TOP_LEVEL_KEYS = ("map", "cells", "policy", "gamma", "slip", "step_reward")
_CELL_KEYS = ("reward", "terminal")
_ARROWS = ["^", ">", "v", "<"]  # In the order of CARDINAL_MOVES.


class _CellTypes(NamedTuple):
    """The contents of the [cells] table."""

    symbol_rewards: dict[str, float]  # The reward for arriving in a cell, for every defined symbol.
    terminal_symbols: str


def from_toml(path: Path) -> Problem:
    """Read a slippery gridworld from the TOML file `path`.

    The key "map" is required. The keys "cells", "policy", "gamma", "slip" and "step_reward" are optional.

    Raises:
        InputError: The file cannot be read, is not valid TOML, or has an unknown key or an invalid value.
    """
    file_name = path.name
    document = _read_document(path)
    _check_keys(document, _TOP_LEVEL_KEYS, file_name)
    step_reward = _parse_reward(f"step_reward in {file_name}", document.get("step_reward", 0))
    cell_types = _parse_cell_types(document.get("cells", {}), step_reward, file_name)
    grid = Grid(_parse_rows(document, "map", file_name), cell_types.terminal_symbols, CARDINAL_MOVES)
    _check_map(grid, cell_types, file_name)
    slip = parse_float(f"slip in {file_name}", document.get("slip", 0), 0, 1)
    gamma = parse_float(f"gamma in {file_name}", document.get("gamma", DEFAULT_GAMMA), 0, 1)
    problem = build_slippery_problem(file_name, grid, slip, step_reward, cell_types.symbol_rewards, gamma)
    if "policy" not in document:
        return problem
    policy_rows = _parse_rows(document, "policy", file_name)
    return with_deterministic_policy(problem, _parse_arrows(policy_rows, grid, file_name))


def _read_document(path: Path) -> dict[str, object]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct the file.") from None


def _check_keys(table: Mapping[str, object], valid_keys: Sequence[str], location: str) -> None:
    for key in table:
        if key not in valid_keys:
            raise make_unknown_name_error("key", key, valid_keys, location)


def _parse_reward(name: str, value: object) -> float:
    return parse_float(name, value, -MAX_ABS_REWARD, MAX_ABS_REWARD)


def _parse_cell_types(cells: object, step_reward: float, file_name: str) -> _CellTypes:
    """Parse the [cells] table. A symbol that has no reward of its own gets `step_reward`."""
    if not isinstance(cells, dict):
        raise InputError(
            f"'cells' in {file_name} must be a table, not {truncate_repr(cells)}. "
            "Start it with the line [cells]."
        )
    symbol_rewards = {}
    terminal_symbols = ""
    for symbol, definition in cells.items():
        location = f"cell {symbol!r} of {file_name}"
        if len(symbol) != 1 or symbol == WALL_SYMBOL:
            raise InputError(f"The name of {location} must be a single character other than {WALL_SYMBOL}.")
        if not isinstance(definition, dict):
            raise InputError(
                f"The definition of {location} must be a table, such as {{ reward = 10, terminal = true }}, "
                f"not {truncate_repr(definition)}."
            )
        _check_keys(definition, _CELL_KEYS, location)
        symbol_rewards[symbol] = _parse_reward(
            f"The reward of {location}", definition.get("reward", step_reward)
        )
        is_terminal = definition.get("terminal", False)
        if not isinstance(is_terminal, bool):
            raise InputError(
                f"'terminal' in {location} must be true or false, not {truncate_repr(is_terminal)}."
            )
        if is_terminal and symbol == START_SYMBOL:
            raise InputError(f"'terminal' in {location} must be false, because episodes start in that cell.")
        if is_terminal:
            terminal_symbols += symbol
    return _CellTypes(symbol_rewards, terminal_symbols)


def _parse_rows(document: Mapping[str, object], key: str, file_name: str) -> list[str]:
    """Return the nonblank lines of the string `document[key]`, without whitespace."""
    text = document.get(key)
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InputError(
            f'{file_name} must define {key!r} as a string with one line for each row: {key} = """...""".'
        )
    rows = ["".join(line.split()) for line in text.splitlines() if line.strip()]
    width = len(rows[0])
    for row_number, row in enumerate(rows, 1):
        if len(row) != width:
            raise InputError(
                f"Row {row_number} of the {key} in {file_name} has {len(row)} cells, but row 1 has {width}. "
                "All rows must have the same length."
            )
    return rows


def _check_map(grid: Grid, cell_types: _CellTypes, file_name: str) -> None:
    """Raise `InputError` if `grid` is too large, has an undefined symbol, or has no non-terminal cell."""
    check_slippery_grid_size(file_name, len(grid.cell_symbols))
    defined_symbols = [EMPTY_SYMBOL, WALL_SYMBOL, START_SYMBOL, *cell_types.symbol_rewards]
    is_undefined = ~np.isin(grid.cell_symbols, defined_symbols)
    if is_undefined.any():
        cell_index = int(is_undefined.argmax())
        raise InputError(
            f"The map in {file_name} has the undefined symbol {str(grid.cell_symbols[cell_index])!r} in "
            f"{_format_cell_location(grid, cell_index)}. Use . for an empty cell, # for a wall or S for a "
            "start cell, or define the symbol under [cells]."
        )
    if not grid.is_nonterminal.any():
        raise InputError(f"The map in {file_name} has no non-terminal cell. Add a '.' or an 'S'.")


def _parse_arrows(policy_rows: list[str], grid: Grid, file_name: str) -> IntArray:
    """Return the action index of the arrow in `policy_rows` for each non-terminal cell of `grid`."""
    height, width = len(policy_rows), len(policy_rows[0])
    if (height, width) != (grid.height, grid.width):
        raise InputError(
            f"The policy in {file_name} is {height} by {width}, but the map is {grid.height} by "
            f"{grid.width}. The policy must have one character for each cell."
        )
    symbols = to_symbol_array([row.replace("V", "v") for row in policy_rows])
    arrow_mask = symbols[grid.nonterminal_cells, None] == _ARROWS  # Indexed by [non-terminal cell, action].
    cells_without_arrow = grid.nonterminal_cells[~arrow_mask.any(axis=1)]
    if len(cells_without_arrow):
        location = _format_cell_location(grid, cells_without_arrow[0])
        raise InputError(
            f"The policy in {file_name} has no arrow in {location}. Use one of {' '.join(_ARROWS)}."
        )
    return arrow_mask.argmax(axis=1)


def _format_cell_location(grid: Grid, cell_index: int) -> str:
    row_index, column_index = divmod(cell_index, grid.width)
    return f"row {row_index + 1}, column {column_index + 1}"
