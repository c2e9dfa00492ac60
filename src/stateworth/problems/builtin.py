"""The built-in problems. Example and figure numbers refer to Sutton and Barto, 2nd edition.

The keyword parameters of each builder are the problem's public settings. A setting may be a Python value or
text from a specification such as "random-walk:states=19", so each builder parses its own.
"""

from collections.abc import Callable
from dataclasses import replace
from math import cos

import numpy as np
import polars as pl

from stateworth.limits import MAX_ABS_REWARD, MAX_STATE_COUNT
from stateworth.problems.builder import Transitions, build_problem, check_problem_size
from stateworth.problems.continuous import from_step_function
from stateworth.problems.grids import (
    CARDINAL_MOVES,
    DIAGONAL_MOVES,
    Grid,
    build_slippery_problem,
    check_slippery_grid_size,
    with_deterministic_policy,
)
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.validation import parse_bool, parse_float, parse_int

_DEFAULT_WALK_STATE_COUNT = 5  # Example 6.2.
_MAX_WALK_STATE_COUNT = MAX_STATE_COUNT - 2  # The two terminal states also count toward the limit.
_MAX_BIAS_ACTION_COUNT = 1_000_000
_WIND_BY_COLUMN = (0, 0, 0, 1, 1, 1, 2, 2, 1, 0)  # Example 6.5.


def build_slippery_grid(*, size: object = 4, slip: object = 0.2) -> Problem:
    """Build a square grid with a goal at the top right and a pit diagonally adjacent to the goal.

    The policy moves right in the top row and in the cell below the pit, and moves up elsewhere.

    Args:
        size: The number of rows and of columns.
        slip: The probability that a move goes in a perpendicular direction.
    """
    width = parse_int("size", size, minimum=2)
    check_slippery_grid_size("slippery-grid", width**2)
    rows = ["G".rjust(width, "."), "P.".rjust(width, ".")] + ["." * width] * (width - 2)
    grid = Grid(rows, terminal_symbols="GP", moves=CARDINAL_MOVES)
    problem = build_slippery_problem(
        "slippery-grid",
        grid,
        slip=parse_float("slip", slip, 0, 1),
        step_reward=-1,
        symbol_rewards={"G": 10, "P": -20},
        gamma=0.9,
    )
    cell_below_pit = _find_cell(grid, "P") + width
    is_moving_right = (grid.nonterminal_cells < width) | (grid.nonterminal_cells == cell_below_pit)
    actions = list(CARDINAL_MOVES)
    action_indices = np.where(is_moving_right, actions.index("right"), actions.index("up"))
    return with_deterministic_policy(problem, action_indices)


def build_random_walk(
    *, states: object = _DEFAULT_WALK_STATE_COUNT, left_reward: object = None, jump: object = 1
) -> Problem:
    """Build a random walk that starts in the middle and gives reward 1 for terminating on the right.

    Args:
        states: The number of non-terminal states.
        left_reward: The reward for terminating on the left. None is 0 for five states (Example 6.2), and
            otherwise -1 (Example 7.1).
        jump: The length of a move is uniform from 1 to `jump`. Example 9.1 has 1,000 states and 100 here.
    """
    state_count = parse_int("states", states, 1, _MAX_WALK_STATE_COUNT)
    max_jump = parse_int("jump", jump, 1, _MAX_WALK_STATE_COUNT)
    check_problem_size("random-walk", state_count + 2, 2 * state_count * max_jump)
    if left_reward is None:
        left_reward = 0 if state_count == _DEFAULT_WALK_STATE_COUNT else -1
    # With an even number of states, Example 9.1 starts to the left of the center.
    start_offset = (state_count - (max_jump > 1)) // 2
    row = "L" + "." * start_offset + "S" + "." * (state_count - 1 - start_offset) + "R"
    moves = {action: CARDINAL_MOVES[action] for action in ("left", "right")}
    grid = Grid([row], terminal_symbols="LR", moves=moves)
    offsets = np.outer([-1, 1], np.arange(1, max_jump + 1)).astype(np.int32)  # By move and jump length.
    next_cells = np.clip(grid.nonterminal_cells[:, None, None] + offsets, 0, state_count + 1)
    rewards = (next_cells > state_count).astype(float)
    rewards[next_cells == 0] = parse_float("left_reward", left_reward, -MAX_ABS_REWARD, MAX_ABS_REWARD)
    probabilities = [1 / max_jump] * max_jump
    return grid.build_problem("random-walk", next_cells, rewards, gamma=1.0, probabilities=probabilities)


def build_cliff_walking() -> Problem:
    """Build Example 6.6, in which a step into the cliff gives reward -100 and returns to the start.

    The cliff cells are never occupied, so they are declared terminal.
    """
    rows = [
        "............",
        "............",
        "............",
        "SCCCCCCCCCCG",
    ]
    grid = Grid(rows, terminal_symbols="CG", moves=CARDINAL_MOVES)
    next_cells = grid.compute_next_cells()
    is_cliff = grid.cell_symbols[next_cells] == "C"
    next_cells[is_cliff] = _find_cell(grid, "S")
    return grid.build_problem("cliff", next_cells, rewards=np.where(is_cliff, -100.0, -1.0), gamma=1.0)


def build_windy_gridworld(*, king: object = False, stochastic: object = False) -> Problem:
    """Build Example 6.5, in which wind shifts each move upward.

    Args:
        king: Whether diagonal moves are available.
        stochastic: Whether a nonzero wind is changed by -1, 0 or 1 cell, with equal probability.
    """
    moves = CARDINAL_MOVES | DIAGONAL_MOVES if parse_bool("king", king) else CARDINAL_MOVES
    rows = [
        "..........",
        "..........",
        "..........",
        "S......G..",
        "..........",
        "..........",
        "..........",
    ]
    grid = Grid(rows, terminal_symbols="G", moves=moves)
    mean_wind = np.array(_WIND_BY_COLUMN)[grid.nonterminal_cells % grid.width]
    wind_offsets = (-1, 0, 1) if parse_bool("stochastic", stochastic) else (0,)
    winds = [np.where(mean_wind > 0, mean_wind + offset, 0) for offset in wind_offsets]
    next_cells = np.stack([grid.compute_next_cells(upward_shift=wind) for wind in winds], axis=2)
    probabilities = [1 / len(winds)] * len(winds)
    return grid.build_problem("windy", next_cells, rewards=-1, gamma=1.0, probabilities=probabilities)


def build_maximization_bias(*, actions: object = 10, reward_sd: object = 1) -> Problem:
    """Build Example 6.7.

    In state A, right terminates and left leads to B, both with reward 0. In state B, every action terminates
    with a normally distributed reward whose mean is -0.1.

    Args:
        actions: The number of actions in state B.
        reward_sd: The standard deviation of the rewards in state B.
    """
    b_action_count = parse_int("actions", actions, 1, _MAX_BIAS_ACTION_COUNT)
    state_labels = ["A", "B", "end"]
    state_a, state_b, terminal_state = range(len(state_labels))
    action_labels = ["left", "right", *(f"b{index}" for index in range(b_action_count))]

    # Each action is available in one state, and has one transition.
    action_indices = np.arange(len(action_labels))
    is_left = action_indices == action_labels.index("left")
    is_in_b = action_indices >= action_labels.index("b0")
    transitions = Transitions(
        state=np.where(is_in_b, state_b, state_a),
        action=action_indices,
        next_state=np.where(is_left, state_b, terminal_state),
        probability=np.ones(len(action_indices)),
        reward=np.where(is_in_b, -0.1, 0),
        terminated=~is_left,
        reward_sd=is_in_b * parse_float("reward_sd", reward_sd, minimum=0),
    )
    problem = build_problem(
        "maximization-bias", pl.Series(state_labels), pl.Series(action_labels), transitions
    )
    start_probabilities = np.zeros(len(state_labels))
    start_probabilities[state_a] = 1
    return replace(problem, start=start_probabilities, gamma=1.0)


def build_gridworld() -> Problem:
    """Build the continuing task of Figure 3.2.

    Every move from A leads to a with reward 10, and every move from B leads to b with reward 5. Any other
    move off the grid gives reward -1.
    """
    rows = [
        ".A.B.",
        ".....",
        "...b.",
        ".....",
        ".a...",
    ]
    grid = Grid(rows, terminal_symbols="", moves=CARDINAL_MOVES)
    next_cells = grid.compute_next_cells()  # No cell is terminal, so its first axis is the cell index.
    is_off_grid = next_cells == grid.nonterminal_cells[:, None]
    rewards = np.where(is_off_grid, -1.0, 0.0)
    for origin, destination, reward in [("A", "a", 10), ("B", "b", 5)]:
        origin_cell = _find_cell(grid, origin)
        next_cells[origin_cell] = _find_cell(grid, destination)
        rewards[origin_cell] = reward
    return grid.build_problem("gridworld", next_cells, rewards, gamma=0.9)


def build_small_gridworld() -> Problem:
    """Build Figure 4.1, in which every step gives reward -1 until one of two terminal corners is reached."""
    rows = [
        "T...",
        "....",
        "....",
        "...T",
    ]
    grid = Grid(rows, terminal_symbols="T", moves=CARDINAL_MOVES)
    return grid.build_problem("small-gridworld", grid.compute_next_cells(), rewards=-1, gamma=1.0)


def build_dyna_maze() -> Problem:
    """Build Example 8.1, in which the only nonzero reward is 1 for reaching the goal."""
    rows = [
        ".......#G",
        "..#....#.",
        "S.#....#.",
        "..#......",
        ".....#...",
        ".........",
    ]
    grid = Grid(rows, terminal_symbols="G", moves=CARDINAL_MOVES)
    return build_slippery_problem(
        "dyna-maze", grid, slip=0.0, step_reward=0, symbol_rewards={"G": 1}, gamma=0.95
    )


def step_mountain_car(state: tuple[float, float], action: int) -> tuple[tuple[float, float], float, bool]:
    """Accelerate to the left (action 0), not at all (1) or to the right (2), as MountainCar-v0 does."""
    position, velocity = state
    velocity = min(max(velocity + ((action - 1) * 0.001 - 0.0025 * cos(3 * position)), -0.07), 0.07)
    position = min(max(position + velocity, -1.2), 0.6)
    if position == -1.2 and velocity < 0:
        velocity = 0.0
    return (position, velocity), -1.0, position >= 0.5 and velocity >= 0


def build_mountain_car() -> EnvProblem:
    """Build Example 10.1, whose state is a position and a velocity. Every step gives reward -1."""
    bounds = [(-1.2, 0.6), (-0.07, 0.07)]
    problem = from_step_function(step_mountain_car, [(-0.6, -0.4), 0], actions=3, bounds=bounds)
    return replace(problem, gamma=1.0)


def _find_cell(grid: Grid, symbol: str) -> int:
    """Return the index of the first cell of `grid` that has `symbol`."""
    return "".join(grid.rows).index(symbol)


BUILTIN_PROBLEMS: dict[str, Callable[..., Problem | EnvProblem]] = {
    "slippery-grid": build_slippery_grid,
    "random-walk": build_random_walk,
    "cliff": build_cliff_walking,
    "windy": build_windy_gridworld,
    "maximization-bias": build_maximization_bias,
    "gridworld": build_gridworld,
    "small-gridworld": build_small_gridworld,
    "dyna-maze": build_dyna_maze,
    "mountain-car": build_mountain_car,
}
