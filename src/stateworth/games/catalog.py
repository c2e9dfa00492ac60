"""The built-in games. A game's module is imported only when the game is used."""

from collections.abc import Callable

from stateworth.games.game import Game
lazy from stateworth.games.backgammon import BACKGAMMON
lazy from stateworth.games.tic_tac_toe import TIC_TAC_TOE

_GAME_LOADERS: dict[str, Callable[[], Game]] = {
    "backgammon": lambda: BACKGAMMON,
    "tic-tac-toe": lambda: TIC_TAC_TOE,
}
GAME_NAMES = tuple(_GAME_LOADERS)


def find_game(source: object) -> Game | None:
    """Return `source` if it is a game, the built-in game that it names, or else None."""
    if isinstance(source, Game):
        return source
    load_game = (
        _GAME_LOADERS.get(source.strip().lower().replace("_", "-")) if isinstance(source, str) else None
    )
    return load_game() if load_game else None
