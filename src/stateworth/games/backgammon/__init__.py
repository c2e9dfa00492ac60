"""Cubeless backgammon: 1 point for a win, 2 for a gammon and 3 for a backgammon."""

from itertools import product

from stateworth.games.backgammon import features, rules
from stateworth.games.backgammon.notation import BackgammonNotation
from stateworth.games.game import Game

_NOTATION = BackgammonNotation()
_ROLLS = [(max(dice), min(dice)) for dice in product(range(1, 7), repeat=2)]

BACKGAMMON: Game = Game(
    name="backgammon",
    start=_NOTATION.parse_state("4HPwATDgc/ABMA", rules.STATE_SIZE),
    list_afterstates=rules.list_afterstates,
    get_result=rules.get_result,
    rolls=_ROLLS,
    first_rolls=[(high, low) for high, low in _ROLLS if high != low],
    encode_state=features.encode_state,
    feature_count=rules.STATE_SIZE,
    max_feature=rules.CHECKER_COUNT,
    outcomes=(-3, -2, -1, 1, 2, 3),
    winning_result=1,
    method="td:lambda=0.3",
    episodes=1_000_000,
    hidden=160,
    step=0.04,
    epsilon=0,  # The dice provide enough exploration.
    max_afterstates=rules.MAX_AFTERSTATE_COUNT,
    notation=_NOTATION,
)
