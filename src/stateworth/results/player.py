"""The result of `train` on a game."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, override

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.games.catalog import find_game
from stateworth.games.game import Game
from stateworth.games.value_function import ValueFunction
from stateworth.messages import format_list, truncate_repr
from stateworth.numerics.intervals import SamplingError, compute_confidence_interval
from stateworth.report.spec import PlotSpec, ReportSpec
from stateworth.results.base import Result
from stateworth.results.move_ranking import (
    MoveRanking,
    build_move_plot,
    build_move_section,
    build_move_table,
)
from stateworth.results.value_tables import build_overall_section
from stateworth.tables.archives import (
    decode_frame,
    encode_frame,
    is_archive_path,
    open_archive,
    write_archive,
)
from stateworth.tables.paths import find_input_files
from stateworth.validation import matches_keyword, parse_bool, parse_int, parse_seed
lazy from stateworth.games.kernels import compute_results
lazy from stateworth.games.matches import Strategy, StreamKeys, play_match, select_function_moves
lazy from stateworth.games.moves import (
    evaluate_moves,
    select_best_moves,
    select_random_moves,
)
lazy from stateworth.games.network import Network
lazy from stateworth.games.table import Table
lazy from stateworth.results.game_prediction import predict_states

PLAYER_KIND = "player"  # Identifies a player in a model file.
DEFAULT_MATCH_LENGTH = 2000
MAX_MATCH_LENGTH = 100_000_000

_CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Player(Result):
    """The state values of a game, learned by self-play, and the greedy policy of those values.

    Calling a player is the same as `act`. A state is in the notation of the game.

    Attributes:
        table: The opening moves: the best move for each first roll, or every move if the game has no dice.
        overall: One row: value (the mean points per game against the opponent), and its 95% interval low and
            high.
        episodes: The number of training games, including those of the player from which training resumed.
        value_function: The table or the network.
    """

    value_function: ValueFunction
    overall: pl.DataFrame
    episodes: int

    @property
    def game(self) -> Game:
        """The game that the player learned."""
        return self.value_function.game

    @cached_property
    def table(self) -> pl.DataFrame:
        start = self.game.notation.export_state(self.game.start_state)
        if not self.game.has_dice:
            return self.rank_moves(start).table
        rolls = np.unique(self.game.first_roll_table, axis=0)
        best_moves = pl.concat(self.rank_moves(start, roll).table.head(1) for roll in rolls)
        return best_moves.insert_column(0, pl.Series("dice", [_format_roll(roll) for roll in rolls]))

    @property
    @override
    def input_files(self) -> tuple[Path, ...]:
        return tuple(find_input_files(self.arguments.get("opponent"), self.arguments.get("resume")))

    def predict(self, states: object) -> pl.DataFrame:
        """Return the expected points of the player who is about to roll or move, in each of `states`.

        Args:
            states: One state, a list or an array of states, or a table or file with the column "state".

        Returns:
            The states or rows with the added column value. A network also adds win, the probability of a win.
            The value is null for a state that a table has not seen, and a `UserWarning` gives the count.

        Raises:
            InputError: If a state is illegal.
        """
        prediction = predict_states(self.value_function, states, {})
        for finding in prediction.findings:
            warnings.warn(str(finding), stacklevel=2)
        return prediction.table

    def act(self, state: object, dice: object = None, *, search: bool = False) -> object:
        """Return the state after the best move, with the opponent to move, in the same form as `state`.

        Args:
            state: A state in which the game is not over.
            dice: The roll, such as (3, 1). Omit it if the game has no dice.
            search: Whether to look one roll ahead, at the opponent's best reply to each of the best 8 moves.

        Raises:
            InputError: If `state` or `dice` is illegal, or the game is over.
        """
        moves = evaluate_moves(
            self.value_function, *self._parse_turn(state, dice), search=parse_bool("search", search)
        )
        return self.game.notation.export_state(moves.afterstates[np.argmax(moves.priorities)], state)

    __call__ = act

    def rank_moves(self, state: object, dice: object = None, *, search: bool = False) -> MoveRanking:
        """Return every legal move with its value, and a diagram of the board. See `act` for arguments."""
        states, rolls = self._parse_turn(state, dice)
        moves = evaluate_moves(self.value_function, states, rolls, search=parse_bool("search", search))
        [label] = self.game.notation.format_states(states)
        roll_text = _format_roll(rolls[0])
        return MoveRanking(
            command="predict",
            title=f"Moves in {self.game.name} from {label}" + (f" with {roll_text}" if roll_text else ""),
            arguments={
                "model": self,
                "rows": label,
                "moves": True,
                "dice": roll_text or None,
                "search": search,
            },
            table=build_move_table(self.value_function, states[0], rolls[0], moves),
            board=tuple(self.game.notation.draw_board(states[0])),
        )

    def play_match(
        self,
        opponent: object = "random",
        *,
        episodes: int = DEFAULT_MATCH_LENGTH,
        search: bool = False,
        seed: int = 0,
    ) -> pl.DataFrame:
        """Play `episodes` games against `opponent`, moving first in every other game.

        Args:
            opponent: "random", a player, its .npz file, or a function with the signature and result of `act`.
            episodes: The number of games. A truncated game counts as 0 points.
            search: Whether this player looks one roll ahead, as in `act`.
            seed: The random seed.

        Returns:
            One row, as in `overall`.
        """
        points = play_match(
            self.game,
            partial(select_best_moves, self.value_function, search=parse_bool("search", search)),
            resolve_strategy("opponent", opponent, self.game),
            StreamKeys.from_seed(parse_seed(seed)).matches,
            parse_int("episodes", episodes, 2, MAX_MATCH_LENGTH),
        )
        return summarize_points(self.game, points)

    @override
    def write_model(self, stream: BinaryIO) -> None:
        header = {
            "kind": PLAYER_KIND,
            "game": self.game.name,
            "title": self.title,
            "summary": self.summary,
            "arguments": {
                name: value if isinstance(value, str | int | float) else None
                for name, value in self.arguments.items()
            },
            "episodes": self.episodes,
            "is_network": self.value_function.hidden_unit_count > 0,
            "dimensions": _get_dimensions(self.game),
        }
        write_archive(
            stream, header, {"overall": encode_frame(self.overall), **self.value_function.to_arrays()}
        )

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            build_main_sections=lambda max_row_count: [build_move_section(self.table, max_row_count)],
            iter_plots=self._iter_plots,
            overall=build_overall_section(self.overall),
        )

    def _iter_plots(self) -> Iterator[PlotSpec]:
        yield build_move_plot(f"Opening moves in {self.game.name}", self.table)

    def _parse_turn(self, state: object, dice: object) -> tuple[IntArray, IntArray]:
        """Return `state` and `dice`, each as an array of one row."""
        states = self.game.notation.parse_state(state, self.game.start_state.size)[None]
        if not np.isnan(compute_results(self.game, states)[0]):
            raise InputError(f"The game is over in the state {truncate_repr(state)}, so there is no move.")
        return states, _parse_roll(self.game, dice)[None]


def _format_roll(roll: IntArray) -> str:
    return ",".join(map(str, roll.tolist()))


def _parse_roll(game: Game, dice: object) -> IntArray:
    """Return the roll of `game` that equals `dice`, or else the first that is a permutation of `dice`."""
    if not game.has_dice:
        if dice is not None:
            raise InputError(f"{game.name} has no dice, but `dice` is {truncate_repr(dice)}. Omit it.")
        return game.roll_table[0]
    rolls = np.concatenate([game.roll_table, game.first_roll_table])
    try:
        numbers = np.array(dice.split(",") if isinstance(dice, str) else dice, np.float64).reshape(
            rolls.shape[1]
        )
        matches = [
            *rolls[(rolls == numbers).all(axis=1)],
            *rolls[(np.sort(rolls) == np.sort(numbers)).all(axis=1)],
        ]
        return matches[0]
    except TypeError, ValueError, IndexError:
        examples = format_list((repr(_format_roll(roll)) for roll in np.unique(rolls, axis=0)), 3)
        raise InputError(
            f"`dice` must be a roll of {game.name} ({examples}), not {truncate_repr(dice)}."
        ) from None


def summarize_points(game: Game, points: FloatArray) -> pl.DataFrame:
    """Return the mean of `points`, in which NaN counts as 0, and its confidence interval."""
    points, game_count = np.nan_to_num(points), len(points)
    bound = max(game.outcomes[-1], np.abs(points).max())
    # The term in `bound` allows for one extreme result that was not observed, so the width is never 0.
    variance = (points.var(ddof=1) + bound**2 / game_count) / game_count
    error = SamplingError(np.array([variance]), np.zeros(1), np.array([game_count - 1.0]))
    mean = np.array([points.mean()])
    low, high = np.clip(compute_confidence_interval(mean, error, _CONFIDENCE_LEVEL), -bound, bound)
    return pl.DataFrame({"value": mean, "low": low, "high": high})


def resolve_player(name: str, source: object, game: Game) -> Player:
    """Return `source` as a player of `game`, loading it if it is a path. `name` is its parameter name."""
    if is_archive_path(source):
        with open_archive(source) as (header, arrays):
            if header["kind"] != PLAYER_KIND:
                raise InputError(
                    f"`{name}` must be a player that train saved, but {source} holds an estimate."
                )
            return read_player(source, header, arrays, game)
    if not isinstance(source, Player):
        raise InputError(f"`{name}` must be a player or its .npz file, not {truncate_repr(source)}.")
    if source.game.name != game.name or _get_dimensions(source.game) != _get_dimensions(game):
        raise InputError(
            f"`{name}` is a player of {source.game.name}, which differs from this {game.name} game."
        )
    return source


def resolve_strategy(name: str, source: object, game: Game) -> Strategy:
    """Return the strategy that `source`, the value of the parameter `name`, specifies."""
    if source is None or matches_keyword(source, "random"):
        return partial(select_random_moves, game)
    if isinstance(source, Player) or is_archive_path(source):
        return partial(select_best_moves, resolve_player(name, source, game).value_function)
    if callable(source):
        return partial(select_function_moves, game, source)
    raise InputError(
        f"`{name}` must be 'random', a player, its .npz file or a function, not {truncate_repr(source)}."
    )


def read_player(
    path: str | os.PathLike[str], header: dict, arrays: Mapping[str, np.ndarray], game: Game | None
) -> Player:
    """Return the player in the model file `path`, for `game` or else for the built-in game that it names."""
    name = truncate_repr(header["game"])
    game = game or find_game(header["game"])
    if game is None:
        raise InputError(
            f"{path} holds a player of the game {name}, whose rules are not in the file. In Python, pass the "
            "Game to load as `game`."
        )
    if header["game"] != game.name:
        raise InputError(f"{path} holds a player of {name}, not of {game.name!r}.")
    if header["dimensions"] != _get_dimensions(game):
        raise InputError(
            f"{path} holds a player of a version of {name} with other states, features or outcomes."
        )
    return Player(
        command="train",
        title=str(header["title"]),
        summary=tuple(map(str, header["summary"])),
        # An argument that was not saved, such as a function, becomes a placeholder in a report's command.
        arguments={name: object() if value is None else value for name, value in header["arguments"].items()},
        value_function=(Network if header["is_network"] else Table).from_arrays(game, arrays),
        overall=decode_frame(arrays["overall"]),
        episodes=parse_int("The number of training games", header["episodes"]),
    )


def _get_dimensions(game: Game) -> list[float]:
    """Return the sizes and outcomes that two games must share for a value function to apply to both."""
    return [game.start_state.size, game.feature_count, game.max_feature, *game.outcomes]
