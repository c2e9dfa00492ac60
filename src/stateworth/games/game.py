"""`Game`: the rules of a game, as the trainer and the players use them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from types import FunctionType

import numpy as np

from stateworth.array_types import IntArray
from stateworth.errors import InputError
from stateworth.games.notation import Notation
from stateworth.messages import truncate_repr
from stateworth.validation import parse_float, parse_int
lazy from stateworth.games.catalog import find_game

MAX_HIDDEN_UNIT_COUNT = 1024  # The network's kernels are unrolled, so compilation time grows with this count.

_MAX_FEATURE_COUNT = 4096
_MAX_OUTCOME_COUNT = 9  # A network's outputs, one fewer than this, must fit in a SIMD vector of 8 floats.
_MAX_BUFFER_ROW_COUNT = 1_000_000
_DEFAULT_HIDDEN_UNIT_COUNT = 64
_DEFAULT_EPSILON = 0.2


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Game:
    """A zero-sum game of perfect information, in which two players move in turn.

    A state is an int8 array. An afterstate is the state after a move, with the other player to move. The
    functions are compiled on first use, so they may use only numbers, NumPy arrays and other plain functions.

    Attributes:
        name: The name in reports and in saved players.
        start: The initial state: integers from -128 to 127.
        list_afterstates: A function `(state, dice, afterstates)` that writes the afterstate of each legal
            move to a row of `afterstates`, and returns the number of rows, which must be at least 1. `dice`
            is an item of `rolls`, as an array. It must not modify `state`.
        get_result: A function `(state)` that returns the points of the player to move if the game is over,
            and otherwise None.
        rolls: The equally likely outcomes of the chance event before each move, each an integer or a tuple of
            integers. Repeat an outcome to make it more likely. By default the game has no chance events.
        first_rolls: The outcomes before the first move, if they differ from `rolls`.
        encode_state: A function `(state, features)` that writes the inputs of a neural network to the
            int8 array `features`, which holds zeros. If None, the values are stored in a table.
        feature_count: The length of `features`.
        max_feature: The largest value of a feature. The smallest is 0. The network treats a feature as a
            category, with separate weights for each of its values.
        outcomes: Increasing results, symmetric about 0, from the worst to the best. For each outcome r after
            the first, the network estimates P(result >= r). A result between two outcomes counts as the
            mixture of those outcomes whose mean is the result.
        winning_result: A move that ends the game with at least this many points for the player who moves is
            preferred to every other move. For a network, the default is the best outcome. For a table, by
            default no move has this priority.
        method: The default method of `train`.
        episodes: The default number of training games.
        hidden: The default number of hidden units, or 0 for a table. If None, it is 64 for a game with
            `encode_state`, and 0 otherwise.
        step: The default initial step size of a network.
        epsilon: The probability of a random move in training. The default is 0.2.
        max_afterstates: The number of rows of `afterstates`.
        max_moves: The number of moves after which a game is truncated.
        notation: Converts states and moves to text, and parses states.

    Raises:
        InputError: If an attribute is invalid.
    """

    name: str
    start: Sequence[int] | IntArray
    list_afterstates: Callable[[IntArray, IntArray, IntArray], int]
    get_result: Callable[[IntArray], float | None]
    rolls: Sequence[int | Sequence[int]] = ((),)
    first_rolls: Sequence[int | Sequence[int]] | None = None
    encode_state: Callable[[IntArray, IntArray], None] | None = None
    feature_count: int = 0
    max_feature: int = 1
    outcomes: Sequence[float] = (-1, 1)
    winning_result: float | None = None
    method: str = "td:lambda=0.5"
    episodes: int = 100_000
    hidden: int | None = None
    step: float = 0.02
    epsilon: float = _DEFAULT_EPSILON
    max_afterstates: int = 1024
    max_moves: int = 2000
    notation: Notation = Notation()

    def __post_init__(self) -> None:
        _check_function("list_afterstates", self.list_afterstates, ("state", "dice", "afterstates"))
        _check_function("get_result", self.get_result, ("state",))
        if self.encode_state is not None:
            _check_function("encode_state", self.encode_state, ("state", "features"))
        has_features = self.encode_state is not None
        hidden = has_features * _DEFAULT_HIDDEN_UNIT_COUNT if self.hidden is None else self.hidden
        vars(self).update(
            name=str(self.name),
            feature_count=parse_int("feature_count", self.feature_count, has_features, _MAX_FEATURE_COUNT),
            episodes=parse_int("episodes", self.episodes),
            hidden=parse_int("hidden", hidden, 0, MAX_HIDDEN_UNIT_COUNT),
            step=parse_float("step", self.step, 0, 1),
            epsilon=parse_float("epsilon", self.epsilon, 0, 1),
            max_afterstates=parse_int("max_afterstates", self.max_afterstates, 1, _MAX_BUFFER_ROW_COUNT),
            max_moves=parse_int("max_moves", self.max_moves, 1, _MAX_BUFFER_ROW_COUNT),
            outcomes=_parse_outcomes(self.outcomes),
            max_feature=parse_int("max_feature", self.max_feature, 1, np.iinfo(np.int8).max),
        )
        if self.winning_result is not None:
            vars(self)["winning_result"] = parse_float("winning_result", self.winning_result)
        if not self.start_state.size:
            raise InputError(f"`start` must have at least one integer, not {truncate_repr(self.start)}.")
        if self.first_roll_table.shape[1] != self.roll_table.shape[1]:
            raise InputError(
                f"The items of `first_rolls` must have the same length as those of `rolls`, "
                f"{self.roll_table.shape[1]}, not {self.first_roll_table.shape[1]}."
            )

    @cached_property
    def start_state(self) -> IntArray:
        """`start` as a flat int8 array."""
        return _parse_integers("start", self.start, np.int8).ravel()

    @cached_property
    def roll_table(self) -> IntArray:
        """`rolls`, with a row for each outcome. It has no columns if the game has no chance events."""
        return _parse_rolls("rolls", self.rolls)

    @cached_property
    def first_roll_table(self) -> IntArray:
        """Like `roll_table`, for the first move."""
        return self.roll_table if self.first_rolls is None else _parse_rolls("first_rolls", self.first_rolls)

    @property
    def has_dice(self) -> bool:
        """Whether a chance event precedes each move."""
        return self.roll_table.shape[1] > 0

    def __reduce__(self) -> tuple[Callable[..., Game | None], tuple[object, ...]]:
        """Pickle a built-in game by name, so that its copies share their compiled kernels."""
        if find_game(self.name) is self:
            return find_game, (self.name,)
        return partial(Game, **{field.name: getattr(self, field.name) for field in fields(self)}), ()

    def __repr__(self) -> str:
        return f"Game({self.name!r})"


def _check_function(name: str, function: object, parameters: tuple[str, ...]) -> None:
    if not isinstance(function, FunctionType) or len(inspect.signature(function).parameters) != len(
        parameters
    ):
        raise InputError(
            f"`{name}` must be a plain function of ({', '.join(parameters)}), not {truncate_repr(function)}."
        )


def _parse_integers(name: str, value: object, dtype: type[np.integer]) -> IntArray:
    bounds = np.iinfo(dtype)
    try:
        array = np.asarray(value, np.float64)
        if ((array == np.round(array)) & (bounds.min <= array) & (array <= bounds.max)).all():
            return array.astype(dtype)
    except OverflowError, TypeError, ValueError:
        pass
    raise InputError(
        f"`{name}` must be an array of integers from {bounds.min:,} to {bounds.max:,}, "
        f"not {truncate_repr(value)}."
    )


def _parse_rolls(name: str, rolls: object) -> IntArray:
    table = _parse_integers(name, rolls, np.int32).astype(np.int64)
    if table.ndim not in (1, 2) or not len(table):
        raise InputError(f"`{name}` must list integers or tuples of integers, not {truncate_repr(rolls)}.")
    return table if table.ndim == 2 else table.reshape(-1, 1)


def _parse_outcomes(outcomes: Sequence[float]) -> tuple[float, ...]:
    values = [parse_float("An item of `outcomes`", item) for item in np.ravel(np.array(outcomes, object))]
    if not 2 <= len(values) <= _MAX_OUTCOME_COUNT or values != sorted({-value for value in values}):
        raise InputError(
            f"`outcomes` must be 2 to {_MAX_OUTCOME_COUNT} increasing numbers that are symmetric about 0, "
            f"such as (-2, -1, 1, 2), not {truncate_repr(outcomes)}."
        )
    return tuple(values)
