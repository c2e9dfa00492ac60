"""Schedules: a step size or an exploration probability as a function of a count n, which starts at 1.

Estimates converge if sum(alpha_n) is infinite and sum(alpha_n^2) is finite (the Robbins-Monro conditions;
Sutton and Barto, section 2.5). Both conditions hold for alpha_n = n^-p with 1/2 < p <= 1.

The count is the number of updates or visits. For an exploration probability, it may be the episode number.
"""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import NamedTuple, Protocol

from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.methods import migration
from stateworth.validation import parse_float

type ScheduleSpec = float | str | Callable[[int], float]  # A constant, a formula in n, or a function of n.

_NUMBER_PATTERN = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_COUNT_PATTERN = (  # n, (n+9) or (9+n)
    rf"(?:n|\(n\+(?P<right_offset>{_NUMBER_PATTERN})\)|\((?P<left_offset>{_NUMBER_PATTERN})\+n\))"
)
_FORMULA_PATTERNS = (
    rf"(?P<scale>{_NUMBER_PATTERN})/{_COUNT_PATTERN}(?:\^(?P<power>{_NUMBER_PATTERN}))?",  # 10/(n+9)^0.7
    rf"(?:(?P<scale>{_NUMBER_PATTERN})\*)?{_COUNT_PATTERN}\^-(?P<power>{_NUMBER_PATTERN})",  # 0.5*n^-0.7
)
_GEOMETRIC_PATTERN = rf"(?:(?P<scale>{_NUMBER_PATTERN})\*)?(?P<decay>{_NUMBER_PATTERN})\^n"  # 0.5*0.99^n
_EPISODE_VARIABLE = "episode"
_MAX_FORMULA_LENGTH = 100  # Bounds the cost of regular expression matching.
_MAX_COEFFICIENT = 1e9


class ScheduleLookup(Protocol):
    """The values of a schedule, indexed by the count."""

    def __getitem__(self, n: int, /) -> float: ...


class ScheduleTable(NamedTuple):
    """A schedule in a form that Numba compiles.

    Its value at count n is `values[n]` if n < `length`, and otherwise the formula of `Schedule`.
    """

    values: ScheduleLookup
    length: int
    scale: float
    offset: float
    power: float
    decay: float = 1.0


def evaluate_schedule(schedule: tuple[ScheduleLookup, int, float, float, float, float], n: int) -> float:
    """Return the value of `schedule` at count `n`.

    Args:
        schedule: A `ScheduleTable`, or a plain tuple of its fields, which Python unpacks faster.
        n: The count.
    """
    values, length, scale, offset, power, decay = schedule
    if n < length and n >= 0:  # The second test lets Numba omit its handling of negative indices.
        return values[n]
    if power:
        value = scale * (n + offset) ** -power
    else:
        value = scale if decay == 1.0 else scale * decay ** float(n)
    return value if value < 1.0 else 1.0


@dataclass(frozen=True)
class Schedule:
    """The schedule min(1, scale * (n + offset)^-power), min(1, scale * decay^n), or `function(n)`."""

    parameter_name: str  # "step" or "epsilon", for error messages.
    scale: float = 1.0
    offset: float = 0.0
    power: float = 0.0
    function: Callable[[int], float] | None = None
    decay: float = 1.0
    counts_episodes: bool = False  # Whether n is the episode number.

    @property
    def constant(self) -> float | None:
        """The value at every count, or None if the schedule varies."""
        return None if self.power or self.function or self.decay != 1 else self.scale

    def to_table(self) -> ScheduleTable:
        """Return the `ScheduleTable` for uncompiled rules. With a `function`, `values[n]` calls it."""
        length = sys.maxsize if self.function else 0
        return ScheduleTable(self, length, self.scale, self.offset, self.power, self.decay)

    def __getitem__(self, n: int) -> float:
        if self.function is None:
            return evaluate_schedule(self.to_table(), n)
        return parse_float(
            f"The value of the {self.parameter_name} function at n = {n}", self.function(n), 0, 1
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(migration.migrate_attributes("Schedule", state))


def parse_schedule(name: str, value: object) -> Schedule:
    """Return the schedule that `value` specifies.

    Args:
        name: The parameter that `value` was given for.
        value: A number from 0 to 1, a formula such as "1/n", "10/(n+9)^0.7" or "0.99^n", or a function of n.
            For "epsilon", the variable of the formula or the parameter of the function may be `episode`.

    Raises:
        InputError: If `value` is not a number from 0 to 1, a valid formula or a function.
    """
    if isinstance(value, Schedule):
        schedule = value
    elif callable(value):
        parameter_names: list[str] = (
            list(inspect.signature(value).parameters) if isinstance(value, FunctionType) else []
        )
        schedule = Schedule(name, function=value, counts_episodes=parameter_names[:1] == [_EPISODE_VARIABLE])
    else:
        counts_episodes = _EPISODE_VARIABLE in str(value).lower()
        schedule = replace(_parse_formula(name, value), counts_episodes=counts_episodes)
    if schedule.counts_episodes and name != "epsilon":
        raise InputError(
            f"`{name}` must be a function of the update count n. Only `epsilon` can depend on the episode."
        )
    return schedule


def _parse_formula(name: str, value: object) -> Schedule:
    formula = str(value).lower().replace(" ", "").replace(_EPISODE_VARIABLE, "n")
    formula = formula.replace("**", "^").replace("sqrt(n)", "n^0.5")
    if match := re.fullmatch(_GEOMETRIC_PATTERN, formula[:_MAX_FORMULA_LENGTH]):
        scale = parse_float(name, match["scale"] or 1, 0, 1)
        return Schedule(name, scale, decay=parse_float(f"The base in `{name}`", match["decay"], 0, 1))
    for pattern in _FORMULA_PATTERNS:
        if match := re.fullmatch(pattern, formula[:_MAX_FORMULA_LENGTH]):
            scale = parse_float(name, match["scale"] or 1, 0, _MAX_COEFFICIENT)
            power = parse_float(name, match["power"] or 1, 0, _MAX_COEFFICIENT)
            offset = parse_float(
                name, match["right_offset"] or match["left_offset"] or 0, 0, _MAX_COEFFICIENT
            )
            return Schedule(name, scale if power else min(scale, 1.0), offset, power)
    try:
        return Schedule(name, parse_float(name, value, 0, 1))
    except InputError:
        raise InputError(
            f"`{name}` must be a number from 0 to 1 or a formula such as 1/n or n^-0.7, "
            f"not {truncate_repr(value)}."
        ) from None


def __getattr__(name: str) -> type:
    return migration.resolve_renamed_class(__name__, name)
