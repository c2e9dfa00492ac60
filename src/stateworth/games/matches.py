"""Games between two fixed strategies. The games of a batch are played in lockstep."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth import progress
from stateworth.array_types import BitsArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.games.game import Game
from stateworth.games.kernels import compute_results, list_afterstates
from stateworth.games.self_play import sample_index
from stateworth.messages import truncate_repr
from stateworth.runtime.parallel import raise_if_cancelled
from stateworth.runtime.rng import derive_run_keys, get_random_bits

# A function `(states, dice, bits)` that returns the chosen afterstate of each non-terminal state. `dice` has
# a row for each state, and `bits` has 64 random bits for each state.
type Strategy = Callable[[IntArray, IntArray, BitsArray], IntArray]

BATCH_SIZE = 1024

_PLAYER_LABELS = ("player", "opponent")


class StreamKeys(NamedTuple):
    """The keys of the independent random streams of one run."""

    weights: int
    training: int
    matches: int

    @classmethod
    def from_seed(cls, seed: int, run: int = 0) -> StreamKeys:
        """Return the keys of the run with the index `run`."""
        return cls(*get_random_bits(derive_run_keys(seed, range(run, run + 1)), np.arange(3)).tolist())


class _Moves(NamedTuple):
    """The move with the index `step` in each unfinished game. Side 0 is the player, side 1 the opponent."""

    step: int
    episodes: IntArray
    sides: IntArray
    states: IntArray
    afterstates: IntArray
    rewards: FloatArray  # The result for the side that moved, or NaN if the game is not over.


def _play_games(
    game: Game, strategies: tuple[Strategy, Strategy], key: int, games: range
) -> Iterator[_Moves]:
    """Play the games with the indices `games`. The player moves first if the index is even."""
    episodes = np.arange(games.start, games.stop)
    states = np.tile(game.start_state, (len(episodes), 1))
    for step in range(game.max_moves):
        raise_if_cancelled()
        bits = get_random_bits(get_random_bits(np.uint64(key), episodes), np.array([step]))
        rolls = game.roll_table if step else game.first_roll_table
        dice = rolls[sample_index(bits, len(rolls))]
        sides = (episodes + step) % 2
        afterstates = np.empty_like(states)
        for side, strategy in enumerate(strategies):
            if (is_side := sides == side).any():
                afterstates[is_side] = strategy(states[is_side], dice[is_side], bits[is_side])
        rewards = 0 - compute_results(game, afterstates)
        yield _Moves(step, episodes, sides, states, afterstates, rewards)
        episodes, states = episodes[np.isnan(rewards)], afterstates[np.isnan(rewards)]
        if not len(episodes):
            return


def play_match(game: Game, player: Strategy, opponent: Strategy, key: int, game_count: int) -> FloatArray:
    """Return the points of `player` in each game of the random stream `key`. A truncated game has NaN."""
    points = np.empty(game_count)
    with progress.track_task("Evaluating", game_count) as report_progress:
        for start in range(0, game_count, BATCH_SIZE):
            games = range(start, min(start + BATCH_SIZE, game_count))
            for moves in _play_games(game, (player, opponent), key, games):
                points[moves.episodes] = np.where(moves.sides, -moves.rewards, moves.rewards)
                report_progress(np.isfinite(moves.rewards).sum())
            report_progress(np.isnan(points[games.start : games.stop]).sum())  # The truncated games.
    return points


def build_log(game: Game, player: Strategy, opponent: Strategy, key: int, games: range) -> pl.DataFrame:
    """Return a row for each move of the games with the indices `games`."""
    all_moves = list(_play_games(game, (player, opponent), key, games))
    steps = np.concatenate([np.full(len(moves.episodes), moves.step) for moves in all_moves])
    episodes, sides, states, afterstates, rewards = map(
        np.concatenate, zip(*(moves[1:] for moves in all_moves), strict=True)
    )
    labels = pl.Series(_PLAYER_LABELS)
    columns = {
        "episode": episodes,
        "step": steps,
        "player": labels.gather(sides),
        "state": game.notation.format_states(states),
        "reward": np.nan_to_num(rewards),
        "next_player": labels.gather(1 - sides),
        "next_state": game.notation.format_states(afterstates),
        "terminated": np.isfinite(rewards),
        "truncated": np.isnan(rewards) & (steps == game.max_moves - 1),
    }
    return pl.DataFrame(columns).sort("episode", "step")


def select_function_moves(
    game: Game, function: Callable[..., object], states: IntArray, dice: IntArray, bits: BitsArray
) -> IntArray:
    """Call a user's `function(state, dice)` for each of `states`.

    With `game` and `function` bound, this is a `Strategy`.

    In a game without chance events, the call is `function(state)` if the signature allows it, and otherwise
    `function(state, None)`.

    Raises:
        InputError: If `function` does not return a legal afterstate.
    """
    notation = game.notation
    empty_roll_arguments: tuple[None, ...] = (None,)
    with suppress(TypeError, ValueError):
        inspect.signature(function).bind("state")
        empty_roll_arguments = ()
    returned_states = []
    for state, roll in zip(states, dice.tolist(), strict=True):
        dice_arguments = (roll[0] if len(roll) == 1 else tuple(roll),) if roll else empty_roll_arguments
        returned_states.append(function(notation.export_state(state), *dice_arguments))
    try:
        afterstates = notation.parse_states(returned_states, states.shape[1])
    except InputError as error:
        raise InputError(f"A player function must return the state after its move. {error}") from None
    legal_afterstates, indptr = list_afterstates(game, states, dice)
    is_match = (legal_afterstates == np.repeat(afterstates, np.diff(indptr), axis=0)).all(axis=1)
    for index in np.flatnonzero(~np.logical_or.reduceat(is_match, indptr[:-1]))[:1]:
        roll_text = f" with the dice {tuple(dice[index].tolist())}" if game.has_dice else ""
        raise InputError(
            f"A player function returned {truncate_repr(returned_states[index])} for the state "
            f"{notation.format_states(states[index, None])[0]!r}{roll_text}, which is not a legal move. It "
            "must return the state after its move, with the other player to move."
        )
    return afterstates
