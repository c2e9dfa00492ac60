"""Unrolling of loops over a state's actions, when the action count is known at compile time.

Numba optimizes each function separately before inlining it, so a loop over an array remains a loop. A loop
over a tuple is unrolled, because the length is part of the tuple's type. Unrolling halves a step's cost.

The built-in rules call `max`, `greedy` and `expected` on a row of Q. This module copies a rule with those
global names bound to specialized versions, so that the rule's source stays in textbook form.
`numba.extending.overload` is unsuitable: it selects an implementation by argument type, and an array's type
does not include its length. An overload of `max` would also affect all other Numba code in the process.
"""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import cast

from stateworth.methods import control, planning
from stateworth.methods.exploration import expected, greedy
from stateworth.methods.signature import Rule
from stateworth.runtime.intrinsics import row_to_tuple

MAX_UNROLLED_ACTION_COUNT = 16

_ROW_FUNCTIONS: tuple[Callable[..., object], ...] = (max, expected, greedy)


def get_unrolled_action_count(action_count: int) -> int:
    """Return `action_count` if it is small enough to unroll. Otherwise return 0, which means any count."""
    return action_count if action_count <= MAX_UNROLLED_ACTION_COUNT else 0


def specialize_row_function[T](function: Callable[..., T], action_count: int) -> Callable[..., T]:
    """Return a version of `function` that compiles to faster code.

    Args:
        function: A function whose first argument is a row of Q.
        action_count: The length of the row, which is then converted to a tuple. With 0, the row remains an
            array, and only `max` is replaced, by `_compute_row_max`.
    """

    def call_with_tuple(q: Sequence[float], *arguments: object) -> T:
        return function(row_to_tuple(q, action_count), *arguments)

    if action_count:
        return call_with_tuple
    if function is max:
        return cast(Callable[..., T], _compute_row_max)
    return _copy_with_globals(function, {"max": _compute_row_max})


def specialize_function(function: Rule, action_count: int) -> Rule:
    """Return a copy of the built-in `function` with `_ROW_FUNCTIONS` specialized for `action_count`.

    Its callees from the modules of the control and planning rules are specialized as well.
    """
    overrides = {item.__name__: specialize_row_function(item, action_count) for item in _ROW_FUNCTIONS}
    for name in function.__code__.co_names:
        callee = function.__globals__.get(name)
        if isinstance(callee, FunctionType) and callee.__module__ in (control.__name__, planning.__name__):
            overrides[name] = specialize_function(callee, action_count)
    return _copy_with_globals(function, overrides)


def _compute_row_max(q: Sequence[float]) -> float:
    """Return `max(q)` for a long row. Four independent accumulators let the processor overlap comparisons."""
    max0 = max1 = max2 = max3 = q[0]
    for block in range(len(q) // 4):
        max0 = max(max0, q[4 * block])
        max1 = max(max1, q[4 * block + 1])
        max2 = max(max2, q[4 * block + 2])
        max3 = max(max3, q[4 * block + 3])
    for index in range(len(q) // 4 * 4, len(q)):
        max0 = max(max0, q[index])
    return max(max(max0, max1), max(max2, max3))


def _copy_with_globals(function: Callable[..., object], overrides: Mapping[str, object]) -> FunctionType:
    namespace = {**function.__globals__, **overrides}
    return FunctionType(function.__code__, namespace, function.__name__, None, function.__closure__)
