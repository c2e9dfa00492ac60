"""Validation of the arguments of an online learner's `act` and `update`.

A function call would cost about as much as a TD(0) update. A learner therefore checks only that the reward is
finite. It calls `validate_step_arguments` after catching an exception, to name the invalid argument.
"""

from collections.abc import Sequence
from numbers import Real

from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.validation import parse_bool, parse_float

ARGUMENT_ERRORS = (TypeError, ValueError, OverflowError)  # Exceptions that an invalid argument can cause.


def make_reward_error(state: object, reward: float) -> InputError:
    """Return the error for a `reward` that is infinite or NaN."""
    return InputError(f"The reward after state {state!r} must be a finite number, not {reward}.")


def validate_step_arguments(states: Sequence[object], reward: object = 0.0, **flags: object) -> None:
    """Raise `InputError` for the first invalid argument of a step, and return if all are valid.

    Args:
        states: The state, and the next state if there is one. Each must be hashable.
        reward: Must be a finite number.
        flags: Boolean arguments, by parameter name.
    """
    for state in states:
        try:
            hash(state)
        except TypeError:
            raise InputError(
                f"A state must be hashable, not the {type(state).__name__} {truncate_repr(state)}. "
                "Convert it to a tuple."
            ) from None
    if not isinstance(reward, Real):
        raise InputError(
            f"`reward` must be a number, not the {type(reward).__name__} {truncate_repr(reward)}."
        )
    parse_float(f"The reward after state {states[0]!r}", reward)
    for name, value in flags.items():
        parse_bool(name, value)
