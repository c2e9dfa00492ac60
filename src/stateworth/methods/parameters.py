"""Parsing of the parameters that prediction and control methods have in common."""

from stateworth.errors import InputError
from stateworth.methods import prediction
from stateworth.methods.signature import Rule
from stateworth.validation import parse_choice, parse_float, parse_int


def parse_visits(visits: object) -> str:
    """Return the Monte Carlo variant that `visits` names: "first" or "every"."""
    return parse_choice("visits", visits, prediction.MONTE_CARLO_RULES)


def parse_trace(trace: object) -> str:
    """Return the kind of eligibility trace that `trace` names."""
    return parse_choice("trace", trace, prediction.TD_LAMBDA_RULES)


def parse_hidden(hidden: object) -> int | None:
    """Return the number of hidden units as a positive integer, or None if `hidden` is None."""
    return None if hidden is None else parse_int("hidden", hidden)


def parse_lambda(lambda_: object) -> float:
    """Return the trace decay parameter `lambda_` as a float from 0 to 1."""
    return parse_float("lambda", lambda_, 0, 1)


def parse_n_and_lambda(n: object, lambda_: object) -> tuple[int, float]:
    """Return the parsed `n` and `lambda_`. Raise `InputError` if both n > 1 and lambda_ > 0."""
    step_count = parse_int("n", n)
    trace_decay = parse_lambda(lambda_)
    if step_count > 1 and trace_decay:
        raise InputError(
            f"n={step_count} and lambda={trace_decay:g} specify different multi-step targets. Give only one."
        )
    return step_count, trace_decay


def select_multi_step_rule(n: int, lambda_: float, trace: str) -> Rule | None:
    """Return the TD(lambda) or n-step prediction rule for these parameters, or None for a one-step target."""
    if lambda_:
        return prediction.TD_LAMBDA_RULES[trace]
    return prediction.n_step_td if n > 1 else None
