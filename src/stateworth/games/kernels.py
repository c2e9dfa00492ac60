"""The kernels (loops compiled by Numba) that call a game's functions.

An error in a user-defined game function is converted to an `InputError`.
"""

import math
import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.games.game import Game
from stateworth.games.value_function import KernelFunctions, StepSize, ValueFunction
from stateworth.runtime.jit import Kernel, extract_compilation_cause, i64

_CACHE_SIZE = 64


def compile_game_loop[T](game: Game, loop: Callable[..., T]) -> Callable[..., T]:
    """Return `loop`, which calls the functions of `game`, as a kernel that is compiled on its first call."""
    functions = [
        function for function in (game.list_afterstates, game.get_result, game.encode_state) if function
    ]
    if all(function.__module__.startswith("stateworth.") for function in functions):
        return Kernel(loop, allocates=False)
    kernel = Kernel(loop)

    def run_user_loop(*arguments: object) -> T:
        try:
            return kernel(*arguments)
        except IndexError:  # Only the user's functions are compiled with bounds checks.
            raise InputError(
                f"A function of the game {game.name} uses an index past the end of an array. A state has "
                f"{game.start_state.size:,} elements, `feature_count` is {game.feature_count:,}, and "
                f"`max_afterstates` is {game.max_afterstates:,}."
            ) from None
        except (NumbaError, UnsupportedBytecodeError) as error:
            locations = re.findall(r'File "([^"]*)", line (\d+)', str(error))
            user_files = {function.__code__.co_filename.rpartition("/")[2] for function in functions}
            location = next(
                (
                    f" ({path}, line {line})"
                    for path, line in locations
                    if path.rpartition("/")[2] in user_files
                ),
                "",
            )
            raise InputError(
                f"The game {game.name}{location} cannot be compiled: {extract_compilation_cause(error)}. "
                "Use only numbers, NumPy arrays and other plain functions."
            ) from None

    return run_user_loop


def build_checked_rules(game: Game) -> tuple[Callable[..., int], Callable[[IntArray], float]]:
    """Return `list_afterstates` with a check of its count, and `get_result` with NaN in place of None."""
    list_afterstates, get_result, max_count = game.list_afterstates, game.get_result, game.max_afterstates

    def list_checked_afterstates(state: IntArray, dice: IntArray, afterstates: IntArray) -> int:
        count = i64(list_afterstates(state, dice, afterstates))
        if not 0 < count <= max_count:
            raise InputError(
                "`list_afterstates` must return a count from 1 to `max_afterstates` until `get_result` ends "
                "the game. If a player must pass, list the state with the other player to move."
            )
        return count

    def get_result_or_nan(state: IntArray) -> float:
        result = get_result(state)
        if result is None:
            return math.nan
        return result + 0.0

    return list_checked_afterstates, get_result_or_nan


@lru_cache(_CACHE_SIZE)
def _compile_expansion(game: Game) -> Callable[..., int]:
    list_afterstates, _ = build_checked_rules(game)
    max_count = game.max_afterstates

    def expand_states(
        states: IntArray, dice: IntArray, first_index: int, indptr: IntArray, output: IntArray
    ) -> int:
        for index in range(first_index, len(states)):
            start = indptr[index]
            if start + max_count > len(output):
                return index
            count = list_afterstates(states[index], dice[index], output[start : start + max_count])
            indptr[index + 1] = start + count
        return len(states)

    return compile_game_loop(game, expand_states)


def list_afterstates(game: Game, states: IntArray, dice: IntArray) -> tuple[IntArray, IntArray]:
    """Return the afterstates of the non-terminal `states`, each with its row of `dice`.

    Returns:
        The afterstates, and `indptr`. The afterstates of state i are the rows `indptr[i]:indptr[i + 1]`.
    """
    states, dice = np.array(states, np.int8, order="C"), np.array(dice, np.int64, order="C")
    indptr = np.zeros(len(states) + 1, np.int64)
    output = np.empty((game.max_afterstates + 32 * len(states), states.shape[1]), np.int8)
    index = 0
    while (index := _compile_expansion(game)(states, dice, index, indptr, output)) < len(states):
        output = np.concatenate([output, np.empty_like(output)])
    return output[: indptr[-1]], indptr


@lru_cache(_CACHE_SIZE)
def _compile_results(game: Game) -> Callable[..., None]:
    _, get_result = build_checked_rules(game)

    def fill_results(states: IntArray, results: FloatArray) -> None:
        for index in range(len(states)):
            results[index] = get_result(states[index])

    return compile_game_loop(game, fill_results)


def compute_results(game: Game, states: IntArray) -> FloatArray:
    """Return the points of the player to move in each of `states`, or NaN where the game is not over."""
    results = np.empty(len(states))
    _compile_results(game)(np.ascontiguousarray(states), results)
    return results


@lru_cache(_CACHE_SIZE)
def _compile_evaluation(
    game: Game, build_kernel_functions: Callable[[Game, int], KernelFunctions], hidden_unit_count: int
) -> Callable[..., None]:
    evaluate_states, _, _, encode_result = build_kernel_functions(game, hidden_unit_count)

    def evaluate_groups(
        data: object, states: IntArray, indptr: IntArray, results: FloatArray, outputs: FloatArray
    ) -> None:
        for group in range(len(indptr) - 1):
            start = indptr[group]
            evaluate_states(data, states[start:], indptr[group + 1] - start, outputs[start:])
        for index in range(len(states)):
            if not math.isnan(results[index]):
                encode_result(results[index], outputs[index])

    return compile_game_loop(game, evaluate_groups)


def compute_outputs(
    value_function: ValueFunction, states: IntArray, indptr: IntArray, results: FloatArray
) -> FloatArray:
    """Return the outputs of `value_function` for each of `states`. A terminal state's outputs are exact.

    Args:
        value_function: The table or the network.
        states: A row for each state.
        indptr: Group i is the rows `indptr[i]:indptr[i + 1]`, at most `max_afterstates` of them. A network
            evaluates a group incrementally, which is fastest for the afterstates of one state.
        results: The return value of `compute_results` for `states`.
    """
    outputs = np.empty((len(states), len(value_function.output_weights)), np.float32)
    kernel = _compile_evaluation(
        value_function.game, value_function.build_kernel_functions, value_function.hidden_unit_count
    )
    kernel(
        value_function.get_kernel_data(StepSize(0.0)), np.ascontiguousarray(states), indptr, results, outputs
    )
    return outputs
