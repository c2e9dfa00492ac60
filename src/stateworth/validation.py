"""Parsing and validation of arguments.

Each parser accepts a Python value or its text, and raises `InputError` if the value is invalid. The argument
`name` is the subject of the error message: a parameter name, or a phrase such as "A reward".
"""

import math
from collections.abc import Iterable
from importlib import import_module
from numbers import Real
from types import ModuleType

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import truncate_repr

PROBABILITY_TOLERANCE = 1e-5  # The allowed |sum - 1| of probabilities, which a file may have rounded.

_TRUE_WORDS = ("true", "yes", "1")
_FALSE_WORDS = ("false", "no", "0")


def parse_choice[T: str](name: str, value: object, choices: Iterable[T]) -> T:
    """Return the item of the lowercase `choices` that equals `value`, ignoring case."""
    by_text: dict[str, T] = {choice: choice for choice in choices}
    if (choice := by_text.get(str(value).lower())) is None:
        raise make_unknown_name_error(_format_subject(name), value, by_text)
    return choice


def parse_bool(name: str, value: object) -> bool:
    """Return `value` as a boolean. It may be true or false, yes or no, or 1 or 0."""
    return parse_choice(name, value, _TRUE_WORDS + _FALSE_WORDS) in _TRUE_WORDS


def parse_float(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a finite float from `minimum` to `maximum`, inclusive."""
    try:
        parsed = float(value) if isinstance(value, Real | str) and not isinstance(value, bool) else math.nan
    except ValueError, OverflowError:
        parsed = math.nan
    if math.isfinite(parsed) and minimum <= parsed <= maximum:
        return parsed
    if maximum < math.inf:
        bounds = f" from {minimum:,} to {maximum:,}"
    else:
        bounds = f" of at least {minimum:,}" if minimum > -math.inf else ""
    raise InputError(f"{_format_subject(name)} must be a finite number{bounds}, not {truncate_repr(value)}.")


def parse_int(name: str, value: object, minimum: int = 1, maximum: int = 2**63 - 1) -> int:
    """Return `value` as an integer from `minimum` to `maximum`, inclusive. "1e6" and 2.0 are integers."""
    try:
        text = str(value)
        parsed = int(text) if text.isdecimal() else parse_float(name, value)
    except ValueError:
        parsed = math.nan
    if not minimum <= parsed <= maximum or parsed != int(parsed):
        raise InputError(
            f"{_format_subject(name)} must be an integer from {minimum:,} to {maximum:,}, "
            f"not {truncate_repr(value)}."
        )
    return int(parsed)


def parse_seed(seed: object) -> int:
    """Return `seed` as an unsigned 64-bit integer."""
    return parse_int("seed", seed, 0, 2**64 - 1)


def parse_confidence_level(level: object) -> float:
    """Return `level` as a float strictly between 0 and 1."""
    if not 0 < (parsed := parse_float("level", level)) < 1:
        raise InputError(f"`level` must be between 0 and 1, such as 0.95, not {truncate_repr(level)}.")
    return parsed


def matches_keyword(value: object, keyword: str) -> bool:
    """Return whether `value` is the lowercase string `keyword`, ignoring case and surrounding spaces."""
    return isinstance(value, str) and value.strip().lower() == keyword


def import_optional_module(module_name: str, extra: str, feature: str) -> ModuleType:
    """Import `module_name`, or raise an error that says to install the `extra` that `feature` requires."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{feature} needs the {extra} extra. In a clone of stateworth, run: pip install '.[{extra}]'"
        ) from error


def _format_subject(name: str) -> str:
    return f"`{name}`" if name.isidentifier() else name
