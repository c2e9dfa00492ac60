"""Validation of user-defined update rules, their selection functions and their custom parameters."""

import ast
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from types import CodeType, FunctionType

from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.methods.memory import Memory
from stateworth.methods.signature import (
    SELECTION_SIGNATURE,
    ActionValues,
    ControlStorage,
    CustomParameter,
    Rule,
    SelectionFunction,
    adapt_function,
    describe_rule,
    get_optional_parameters,
    get_rule_signature,
    parse_parameters,
)
from stateworth.validation import parse_bool, parse_float

type _Definition = ast.FunctionDef | ast.Lambda


def parse_user_rule(function: object, is_control: bool) -> FunctionType:
    """Return `function` after checking that it can serve as an update rule.

    Raises:
        InputError: If it is not a plain function, has the wrong parameters, or returns a computed value.
    """
    if not isinstance(function, FunctionType):
        raise InputError(f"A rule must be a plain Python function, not {truncate_repr(function)}.")
    get_optional_parameters(function, is_control)  # Raises if the signature is invalid.
    if _returns_computed_value(function.__code__):
        table_name = get_rule_signature(is_control).required[0]
        entry = "Q[S][A]" if is_control else "V[S]"
        raise InputError(
            f"The return value of {describe_rule(function)} is not used. "
            f"Update {table_name} in place, as in {entry} += ..."
        )
    return function


def get_custom_defaults(rule: Rule, is_control: bool, select: object = None) -> dict[str, float]:
    """Return the default of each custom parameter of `rule` and of its selection function `select`.

    Raises:
        InputError: If `select` is invalid, or the two functions give a parameter different defaults.
    """
    declared = parse_parameters(rule, get_rule_signature(is_control))
    defaults = {name: default for name, default in declared.items() if default is not None}
    if select is None:
        return defaults
    if not isinstance(select, FunctionType):
        raise InputError(f"`select` must be one plain Python function, not {truncate_repr(select)}.")
    for name, default in parse_parameters(select, SELECTION_SIGNATURE).items():
        if default is None:
            continue
        if name in get_rule_signature(is_control).optional:
            raise InputError(f"{name} is not available to `select`. Rename it in {describe_rule(select)}.")
        if defaults.setdefault(name, default) != default:
            raise InputError(
                f"The parameter {name} has the default {defaults[name]} in {describe_rule(rule)}, and "
                f"{default} in {describe_rule(select)}. Give both the same default, or different names."
            )
    return defaults


def parse_custom_values(defaults: Mapping[str, float], given: Mapping[str, object]) -> dict[str, float]:
    """Return the value of each custom parameter. It has the type of its default, if that loses nothing."""
    values: dict[str, float] = {}
    for name, default in defaults.items():
        if isinstance(default, bool):
            values[name] = parse_bool(name, given.get(name, default))
            continue
        value = given.get(name, default)
        number = value if isinstance(value, float) and math.isinf(value) else parse_float(name, value)
        is_integer = isinstance(default, Integral) and number.is_integer()
        values[name] = int(number) if is_integer else float(number)
    return values


def adapt_selection_function(
    select: SelectionFunction, custom_parameters: Sequence[CustomParameter]
) -> SelectionFunction:
    """Return `select` with the full signature of `adapt_function`, and with a check of its result."""
    call_select = adapt_function(select, SELECTION_SIGNATURE, custom_parameters)
    # Compiled code can raise only a constant message.
    message = (
        f"`select`, {describe_rule(select)}, returned an action that the state does not have. It must "
        "return an integer A from 0 to len(Q[S]) - 1 for which Q[S][A] is not minus infinity."
    )

    def select_valid_action(
        Q: ActionValues, S: int, epsilon: float, luck: int,
        memory: Memory | None, storage: ControlStorage, values: Sequence[float],
    ) -> int:  # fmt: skip
        A = call_select(Q, S, epsilon, luck, memory, storage, values)
        if not 0 <= A < len(Q[S]) or int(A) != A or Q[S][int(A)] == -math.inf:
            raise InputError(message)
        return int(A)

    return select_valid_action


@lru_cache(maxsize=64)  # A sweep validates the same function once for each combination.
def _returns_computed_value(code: CodeType) -> bool:
    """Return whether the function returns arithmetic or a table entry, which suggests a missing assignment.

    This is only a diagnostic, so a function whose source is unavailable, as after `exec`, is accepted.
    """
    try:
        file_lines, _ = inspect.findsource(code)
        module = ast.parse("".join(file_lines))
    except OSError, SyntaxError:
        return False
    # Several lambdas on one line can match `code`. Reject the rule only if each returns a computed value.
    definitions = list(_find_definitions(module, code))
    return bool(definitions) and all(
        any(map(_is_computed_value, _find_returned_expressions(definition))) for definition in definitions
    )


def _find_definitions(module: ast.Module, code: CodeType) -> Iterator[_Definition]:
    """Yield the definitions in `module` that have the name and the first line of `code`."""
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda):
            if code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
                yield node
        elif isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_node = node.decorator_list[0] if node.decorator_list else node
            if first_node.lineno == code.co_firstlineno:
                yield node


def _find_returned_expressions(definition: _Definition) -> Iterator[ast.expr]:
    """Yield the expressions that `definition` returns, ignoring returns in nested functions."""
    if isinstance(definition, ast.Lambda):
        yield definition.body
        return
    stack: list[ast.AST] = list(definition.body)
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Return) and node.value is not None:
            yield node.value
        elif not isinstance(node, ast.FunctionDef):
            stack.extend(ast.iter_child_nodes(node))


def _is_computed_value(expression: ast.expr) -> bool:
    if isinstance(expression, ast.IfExp):
        return _is_computed_value(expression.body) or _is_computed_value(expression.orelse)
    # A call is accepted: `return other_rule(V, ...)` may update the table.
    return isinstance(expression, ast.BinOp | ast.Subscript)
