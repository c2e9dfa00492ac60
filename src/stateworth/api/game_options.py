"""The check that a call does not mix the keywords of games with those of other problems."""

import os
from collections.abc import Mapping

from stateworth.errors import InputError
from stateworth.games.catalog import GAME_NAMES, find_game
from stateworth.games.game import Game
from stateworth.messages import format_list, truncate_repr
from stateworth.results.player import PLAYER_KIND, Player
from stateworth.tables.archives import is_archive_path, open_archive


def select_game(
    problem: object, *, game_only: Mapping[str, object], not_for_games: Mapping[str, object]
) -> Game | None:
    """Return the game that `problem` is or names, or None if it is another kind of problem.

    Args:
        problem: The first argument of a public function.
        game_only: The keyword arguments that apply only to games.
        not_for_games: The keyword arguments that apply only to other problems. A game has a `gamma` of 1.

    Raises:
        InputError: If an argument that does not apply is given.
    """
    game = find_game(problem)
    if game is None:
        if isinstance(problem, Player) or (is_archive_path(problem) and _holds_player(problem)):
            raise InputError(
                "A player is not a problem. Give the name of its game, and pass the player as `resume` to "
                "continue its training, as `opponent` to play against it, or as `policy` to simulate it."
            )
        reject_arguments(game_only, f"applies only to a game ({format_list(GAME_NAMES)} or a Game)")
    else:
        arguments = {name: value for name, value in not_for_games.items() if name != "gamma" or value != 1}
        reject_arguments(arguments, f"does not apply to the game {game.name}")
    return game


def _holds_player(path: str | os.PathLike[str]) -> bool:
    with open_archive(path) as (header, _):
        return header["kind"] == PLAYER_KIND


def reject_arguments(arguments: Mapping[str, object], reason: str) -> None:
    """Raise `InputError` if any of `arguments` is neither None nor False.

    In the message, `reason` follows the name of the argument.
    """
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InputError(f"`{name}` {reason}, but its value is {truncate_repr(value)}. Omit it.")
