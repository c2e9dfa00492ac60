"""Formatting of values for error messages, diagnostics and summaries.

A message writes a parameter of a public function in backticks: `gamma`, or with a value, `cut_off='end'`.
Python callers see the backticked text unchanged. The command translates it to --gamma or --cut-off end.
"""

import math
from collections.abc import Iterable
from itertools import islice

_MAX_REPR_LENGTH = 100

# C0 and C1 controls, Unicode line separators, and bidirectional overrides and isolates.
_CONTROL_CODE_POINTS = [*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_CONTROL_ESCAPES = {code_point: ascii(chr(code_point))[1:-1] for code_point in _CONTROL_CODE_POINTS}


def format_argument(name: str, value: str | float | bool) -> str:
    """Return the keyword argument `name=value` in backticks, the form that the command translates."""
    return f"`{name}={value!r}`"


def format_count(count: float, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1: "1,200 rows"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_estimate(
    value: float | None, low: float | None, high: float | None, level: float = 0.95, unit: str = ""
) -> str:
    """Return `value` and its confidence interval as text: "3.2 days (95% interval 2.9 to 3.5)".

    The interval is omitted if `low` or `high` is missing. A missing `value` gives "undetermined". An infinite
    limit is spelled out: "69 days (95% interval 64 to infinity)".
    """
    if value is None or math.isnan(value):
        return "undetermined"
    text = f"{_format_float(value)} {unit}".rstrip()
    if low is None or high is None or not low < high:
        return text
    return f"{text} ({level * 100:g}% interval {_format_float(low)} to {_format_float(high)})"


def _format_float(value: float) -> str:
    return f"{value:.4g}".replace("inf", "infinity")


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` items separated by commas, followed by "..." if there are more."""
    texts = [str(item) for item in islice(items, max_count + 1)]
    return ", ".join(texts[:max_count]) + (", ..." if len(texts) > max_count else "")


def truncate_repr(value: object) -> str:
    """Return `repr(value)` as one line of bounded length."""
    try:
        text = repr(value).replace("\n", " ")
    except ValueError:  # Python limits the number of digits in an integer's text.
        return "an integer too large to print"
    return text if len(text) <= _MAX_REPR_LENGTH else f"{text[: _MAX_REPR_LENGTH - 3]}..."


def escape_control_characters(text: str) -> str:
    """Return `text` with escape sequences in place of characters that control a terminal or end a line."""
    return text.translate(_CONTROL_ESCAPES)
