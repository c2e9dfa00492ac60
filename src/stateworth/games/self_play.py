"""TD(lambda) by self-play on afterstates, for any `Game` and any `ValueFunction`.

Each player moves to the afterstate that has the lowest value for the other player. After a game, the states
are updated from last to first, each toward its lambda-return (Sutton and Barto, sections 12.1 and 16.1):

    G_t = -((1 - lambda) V(S_t+1) + lambda G_t+1)

The sign changes because the players alternate. After an exploratory move, TD uses the target -V(S') of the
greedy afterstate S', so that it learns the values of greedy play. Monte Carlo always uses the game's result.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.games.game import Game
from stateworth.games.kernels import build_checked_rules, compile_game_loop
from stateworth.games.value_function import KernelFunctions, StepSize, ValueFunction, copy_state
from stateworth.progress import ProgressCallback
from stateworth.runtime.intrinsics import select_branchless
from stateworth.runtime.jit import i64, u64
from stateworth.runtime.parallel import raise_if_cancelled
from stateworth.runtime.rng import get_random_bits
from stateworth.runtime.vectors import allocate_aligned

# Compiled code ignores Ctrl-C, so it returns at the end of the game in which it reaches this many moves.
_MOVES_PER_CALL = 30_000


class TrainingSettings(NamedTuple):
    """The parameters of one training run."""

    hidden_unit_count: int  # 0 for a table.
    step_size: StepSize
    lambda_: float
    is_monte_carlo: bool
    episode_count: int  # The total number of training games. A network's step size decays to 0 over them.


class _Buffers(NamedTuple):
    states: IntArray  # By move: the state before it. Row 0 is the initial state.
    target_afterstates: IntArray  # By move, if `is_bootstrapped`: the greedy (TD) or played (MC) afterstate.
    is_bootstrapped: BoolArray  # By move: whether the target is -V(target afterstate), in place of G_t.
    afterstates: IntArray
    scores: FloatArray  # By afterstate: its approximate value, from `score_states`.
    returns: FloatArray  # (1, output count): the next state's lambda-return, encoded like `outputs`.
    target: FloatArray
    outputs: FloatArray  # (output count,): the outputs of the value function for the updated state.


def sample_index(bits: int, count: int) -> int:
    """Map the high 32 of the 64 random `bits` to an integer below `count`. `bits` may be an array."""
    return (bits >> u64(32)) * u64(count) >> u64(32)


def get_winning_result(game: Game, hidden_unit_count: int) -> float:
    """Return the minimum result, for the player who moves, at which a terminal move is always greedy."""
    if game.winning_result is not None:
        return game.winning_result
    return game.outcomes[-1] if hidden_unit_count else math.inf


def train_by_self_play(
    value_function: ValueFunction,
    settings: TrainingSettings,
    key: int,
    episodes: range,
    report_progress: ProgressCallback,
) -> None:
    """Update `value_function` in place on the games with the indices `episodes` in the random stream `key`.

    Raises:
        InputError: If a function of the game is invalid, or the weights diverge.
    """
    game = value_function.game
    state_size, output_count = game.start_state.size, len(value_function.output_weights)
    buffers = _Buffers(
        allocate_aligned((game.max_moves + 1, state_size), np.int8),
        np.zeros((game.max_moves, state_size), np.int8),
        np.zeros(game.max_moves, np.bool_),
        allocate_aligned((game.max_afterstates, state_size), np.int8),
        np.zeros(game.max_afterstates, np.float32),
        np.zeros((1, output_count), np.float32),
        np.zeros(output_count, np.float32),
        np.zeros(output_count, np.float32),
    )
    buffers.states[0] = game.start_state
    kernel = _compile_training(game, value_function.build_kernel_functions, value_function.hidden_unit_count)
    episode = episodes.start
    while episode < episodes.stop:
        raise_if_cancelled()
        data = value_function.get_kernel_data(settings.step_size, _MOVES_PER_CALL + game.max_moves)
        next_episode = kernel(data, buffers, settings, u64(key), episode, episodes.stop)
        report_progress(next_episode - episode)
        episode = next_episode
    if not all(np.isfinite(array).all() for array in value_function.to_arrays().values()):
        raise InputError(
            f"The values diverged within {episode:,} games at the step size {settings.step_size.scale:g}. "
            "Give the method a smaller step."
        )


@lru_cache(64)
def _compile_training(
    game: Game, build_kernel_functions: Callable[[Game, int], KernelFunctions], hidden_unit_count: int
) -> Callable[..., int]:
    evaluate_states, score_states, update_state, encode_result = build_kernel_functions(
        game, hidden_unit_count
    )
    list_afterstates, get_result = build_checked_rules(game)
    state_size, max_moves, epsilon = game.start_state.size, game.max_moves, game.epsilon
    roll_count, first_roll_count = len(game.roll_table), len(game.first_roll_table)
    rolls = np.concatenate([game.roll_table, game.first_roll_table])
    winning_result = get_winning_result(game, hidden_unit_count)

    def select_greedy_move(data: object, buffers: _Buffers, count: int) -> int:
        if count == 1:
            return 0
        score_states(data, buffers.afterstates, count, buffers.scores)
        best_index, best_score = 0, math.inf
        for index in range(count):
            result = get_result(buffers.afterstates[u64(index)])
            if -result >= winning_result:
                return index
            value = buffers.scores[u64(index)] if math.isnan(result) else result
            best_index = select_branchless(value < best_score, index, best_index)
            best_score = min(value, best_score)
        return best_index

    def play_game(data: object, buffers: _Buffers, is_monte_carlo: bool, key: int) -> int:
        """Fill the history in `buffers`, and return the number of moves."""
        move = 0
        while True:
            bits = get_random_bits(key, move)
            roll = (
                sample_index(bits, roll_count)
                if move
                else u64(roll_count) + sample_index(bits, first_roll_count)
            )
            count = list_afterstates(buffers.states[move], rolls[roll], buffers.afterstates)
            index = greedy_index = select_greedy_move(data, buffers, count)
            if (bits & u64(0xFFFFFFFF)) < epsilon * 2.0**32:
                index = i64(sample_index(get_random_bits(bits, 0), count))
            copy_state(buffers.afterstates[index], buffers.states[move + 1], state_size)
            is_last = move + 1 == max_moves or not math.isnan(get_result(buffers.afterstates[index]))
            target_index = index if is_monte_carlo else greedy_index
            buffers.is_bootstrapped[move] = is_last or index != target_index
            if buffers.is_bootstrapped[move]:
                copy_state(buffers.afterstates[target_index], buffers.target_afterstates[move], state_size)
            move += 1
            if is_last:
                return move

    def learn_from_game(
        data: object, buffers: _Buffers, move_count: int, lambda_: float, completed_fraction: float
    ) -> None:
        G, target, V = buffers.returns[0], buffers.target, buffers.outputs
        for move in range(move_count - 1, -1, -1):
            if buffers.is_bootstrapped[move]:
                result = get_result(buffers.target_afterstates[move])
                if math.isnan(result):
                    evaluate_states(data, buffers.target_afterstates[move:], 1, buffers.returns)
                else:
                    encode_result(result, G)
            for output in range(len(G)):
                next_return = G[len(G) - 1 - output]
                target[output] = 0 if math.isnan(next_return) else -next_return  # NaN is an unvisited state.
            update_state(data, buffers.states[move:], target, V, completed_fraction)
            for output in range(len(G)):
                G[output] = V[output] + lambda_ * (target[output] - V[output])

    def train_episodes(
        data: object, buffers: _Buffers, settings: TrainingSettings, key: int, episode: int, stop: int
    ) -> int:
        total_move_count = 0
        while episode < stop and total_move_count < _MOVES_PER_CALL:
            move_count = play_game(data, buffers, settings.is_monte_carlo, get_random_bits(key, episode))
            learn_from_game(data, buffers, move_count, settings.lambda_, episode / settings.episode_count)
            total_move_count += move_count
            episode += 1
        return episode

    return compile_game_loop(game, train_episodes)
