"""The signature of an update rule: a plain function that receives one step and updates a table in place.

The required parameters are `V, S, R, S_next, discount` for prediction, and `Q, S, A, R, S_next, discount`
for control. `discount` is gamma, or 0 if the step terminated the episode, so no rule needs a special case
for terminal states. A rule may then declare any of these optional parameters, by name:

    alpha     the step size for this visit to S, or to (S, A)
    ended     whether this step terminated or truncated the episode
    memory    storage that persists between steps; see the `memory` module

A control rule may also declare:

    A_next    the next action, which is then selected before the update
    epsilon   the exploration probability in S_next
    luck      31 random bits, for tie-breaking
    Q1, Q2    the two tables of Double Q-learning, with the shape of Q, swapped at random on each step
    pi        the probability of each action in S_next, under the policy that the agent follows
    counts    the number of times that each action was taken, by state and action, including this step
    tables    the rule's own tables, by table index, state and action

A selection function chooses the actions of a user's control rule. It has the required parameters `Q, S`,
returns an action index, and may declare `epsilon`, `luck`, `memory`, `counts` and `tables`.

Any other parameter of a user's function must have a default number. It is a custom parameter, whose value is
given to the method like `step`.

The same function runs compiled on arrays, and uncompiled on the dictionaries of an online learner.
"""

import inspect
from collections.abc import Callable, Hashable, MutableSequence, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol

from stateworth.errors import InputError, make_unknown_name_error
from stateworth.methods.exploration import Probabilities

# In a user's rule, S_next is this index after a terminating step, and the tables hold 0 there. It is negative
# so that it also indexes a user's own array with one entry for each state.
TERMINAL_STATE = -1


class Table[T](Protocol):
    """A mutable lookup table: an array in compiled code, and a dictionary or list in an online learner."""

    def __getitem__(self, key: Any, /) -> T: ...

    def __setitem__(self, key: Any, value: T, /) -> None: ...


type State = Hashable  # An integer index in compiled code.
type StateValues = Table[float]  # V[S]
type ActionValues = Sequence[MutableSequence[float]]  # Q[S][A], where S and A are integer indices.
type Rule = Callable[..., None]
type SelectionFunction = Callable[..., int]
type CustomParameter = tuple[str, str]  # The name, and the name of the type: "float", "int" or "bool".


class ControlStorage(NamedTuple):
    """The optional arguments of a control rule that only some methods allocate."""

    pi: Probabilities
    counts: list[list[float]]
    tables: list[list[list[float]]]


class RuleSignature(NamedTuple):
    """The parameter names of one kind of function."""

    required: tuple[str, ...]  # Passed by position, so a function may rename them.
    optional: tuple[str, ...]  # Matched by name.


_PREDICTION_SIGNATURE = RuleSignature(
    required=("V", "S", "R", "S_next", "discount"),
    optional=("alpha", "ended", "memory"),
)
_CONTROL_SIGNATURE = RuleSignature(
    required=("Q", "S", "A", "R", "S_next", "discount"),
    optional=("alpha", "ended", "memory", "A_next", "epsilon", "luck", "Q1", "Q2", *ControlStorage._fields),
)
SELECTION_SIGNATURE = RuleSignature(
    required=("Q", "S"),
    optional=("epsilon", "luck", "memory", "counts", "tables"),
)


def get_rule_signature(is_control: bool) -> RuleSignature:
    """Return the parameter names of control rules if `is_control`, and otherwise of prediction rules."""
    return _CONTROL_SIGNATURE if is_control else _PREDICTION_SIGNATURE


def describe_rule(rule: Callable[..., object]) -> str:
    """Return the name and line number of `rule`, for an error message."""
    return f"the rule {rule.__name__} (line {rule.__code__.co_firstlineno})"


def get_optional_parameters(rule: Rule, is_control: bool) -> tuple[str, ...]:
    """Return the names of the optional and custom parameters that `rule` declares, in declaration order."""
    return tuple(parse_parameters(rule, get_rule_signature(is_control)))


def parse_parameters(function: Callable[..., object], signature: RuleSignature) -> dict[str, float | None]:
    """Map each parameter of `function` after the required ones to its default if it is custom, else to None.

    Raises:
        InputError: If a required parameter is missing, or another is unknown and has no default number.
    """
    parameters = list(inspect.signature(function).parameters.values())
    names = [parameter.name for parameter in parameters]
    required_count = len(signature.required)
    are_all_positional_or_keyword = all(item.kind is item.POSITIONAL_OR_KEYWORD for item in parameters)
    has_required = len(names) >= required_count and set(names[:required_count]).isdisjoint(signature.optional)
    if not (are_all_positional_or_keyword and has_required):
        raise InputError(
            f"The parameters of {describe_rule(function)} must be {', '.join(signature.required)}, followed "
            f"by optional parameters such as {signature.optional[0]}, not ({', '.join(names)}). No parameter "
            "may be keyword-only, positional-only or variadic."
        )
    defaults: dict[str, float | None] = {}
    for parameter in parameters[required_count:]:
        name = parameter.name
        if name not in signature.optional and not isinstance(parameter.default, Real):
            error = make_unknown_name_error("parameter", name, signature.optional, describe_rule(function))
            raise InputError(f"{error} A parameter of your own needs a default number, as in {name}=0.5.")
        defaults[name] = None if name in signature.optional else parameter.default
    return defaults


def adapt_to_full_signature(
    rule: Rule, is_control: bool, custom_parameters: Sequence[CustomParameter] = ()
) -> Rule:
    """Return `adapt_function` for the signature of a control rule or a prediction rule."""
    return adapt_function(rule, get_rule_signature(is_control), custom_parameters)


def adapt_function[T](
    function: Callable[..., T], signature: RuleSignature, custom_parameters: Sequence[CustomParameter]
) -> Callable[..., T]:
    """Wrap `function` so that it accepts every parameter of `signature`. One loop can then call any rule.

    The wrapper takes the fields of `ControlStorage`, if `signature` has any, as the one argument `storage`.
    Its last argument, `values`, is a sequence of floats with the value of each of `custom_parameters`.
    """
    expressions = {
        name: f"storage.{name}" if name in ControlStorage._fields else name for name in signature.optional
    }
    wrapper_parameters = dict.fromkeys(text.partition(".")[0] for text in expressions.values())
    for index, (name, type_name) in enumerate(custom_parameters):
        expressions[name] = f"{type_name}(values[{index}])"
    arguments = [*signature.required, *(expressions[name] for name in parse_parameters(function, signature))]
    # Numba needs fixed argument lists, so the wrapper is generated. Its source contains only the names in
    # `signature`, never a user's text.
    source = f"lambda {', '.join([*signature.required, *wrapper_parameters])}, values: "
    return eval(f"{source}function({', '.join(arguments)})", {"function": function, "__name__": __name__})
