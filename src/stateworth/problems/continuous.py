"""Problems with continuous states, defined by a step function.

The function has the form `step(state, action) -> (next_state, reward, terminated)`. A state is a tuple of
floats, and an action is an index. A random function takes a third parameter, `luck`: 31 random bits for
`draw_uniform` and `draw_normal`. Learning compiles the function, and everything else calls it from Python.
"""

import inspect
import math
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import FunctionType

import numpy as np

from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.problems.mdp import Bounds, Dynamics, EnvProblem
from stateworth.runtime.fingerprint import get_referenced_names
from stateworth.validation import parse_int

RANDOM_BIT_COUNT = 31

_MAX_ACTION_COUNT = 100_000


class StepFunctionEnv:
    """`dynamics` with Gymnasium's `reset` and `step`."""

    def __init__(self, dynamics: Dynamics) -> None:
        self._dynamics = dynamics
        self._is_random = takes_random_bits(dynamics.function)
        self._generator = random.Random()
        self.state: tuple[float, ...] = ()

    def reset(self, *, seed: int | None = None) -> tuple[tuple[float, ...], dict[str, object]]:
        if seed is not None:
            self._generator.seed(seed)
        low, high = self._dynamics.start
        self.state = tuple(map(self._generator.uniform, low.tolist(), high.tolist(), strict=True))
        return self.state, {}

    def step(self, action: object, /) -> tuple[tuple[float, ...], float, bool, bool, dict[str, object]]:
        function = self._dynamics.function
        luck = (self._generator.getrandbits(RANDOM_BIT_COUNT),) if self._is_random else ()
        result = function(self.state, action, *luck)
        try:
            components, reward, terminated = result
            state, reward, terminated = tuple(map(float, components)), float(reward), bool(terminated)
        except OverflowError, TypeError, ValueError:
            state = ()
        if len(state) != len(self.state):
            raise InputError(
                f"The step function {function.__name__} must return (next_state, reward, terminated), where "
                f"next_state is a tuple of length {len(self.state)}, not {truncate_repr(result)}."
            )
        self.state = state
        return state, reward, terminated, False, {}


def takes_random_bits(function: Callable[..., object]) -> bool:
    """Return whether the step function `function` has the third parameter, for random bits."""
    return "luck" in inspect.signature(function).parameters


def from_step_function(
    function: Callable[..., object], start: object, /, *, actions: object = None, bounds: object = None
) -> EnvProblem:
    """Build a problem from a step function.

    Args:
        function: The step function, plain or decorated with `numba.njit`.
        start: For each component of the initial state, a number or the (low, high) of a uniform distribution.
        actions: The number of actions.
        bounds: For each component of the state, the (low, high) that features are scaled to.

    Raises:
        InputError: If an argument is invalid, or `function` does not have the required form.
    """
    function = getattr(function, "py_func", function)
    parameters = list(inspect.signature(function).parameters) if isinstance(function, FunctionType) else []
    if not isinstance(function, FunctionType) or len(parameters) < 2 or parameters[2:] not in ([], ["luck"]):
        raise InputError(
            "With `bounds`, the problem must be a plain function step(state, action) or "
            f"step(state, action, luck), not {truncate_repr(function)}."
        )
    if "random" in get_referenced_names(function):
        raise InputError(
            f"The step function {function.__name__} uses a random number generator that `seed` does not "
            "control. Add the parameter luck, and call draw_uniform(luck, 0) or draw_normal(luck, 0)."
        )
    state_bounds = _parse_intervals("bounds", bounds)
    if not (state_bounds.low < state_bounds.high).all():
        raise InputError(f"Each pair of `bounds` must have low < high, not {truncate_repr(bounds)}.")
    action_count = parse_int("actions", actions, 1, _MAX_ACTION_COUNT)
    dynamics = Dynamics(function, state_bounds)
    problem = EnvProblem(
        name=function.__name__,
        open_env=partial(_open_env, dynamics),
        actions=tuple(range(action_count)),
        bounds=state_bounds,
        dynamics=dynamics,
        model_free_reason="its states are continuous",
    )
    problem = with_start(problem, start)
    with problem.open_env() as env:  # Compiled code does not check the form of the result.
        env.reset(seed=0)
        env.step(0)
    return problem


def with_start(problem: EnvProblem, start: object) -> EnvProblem:
    """Return `problem`, which has `dynamics`, with the initial states that `start` specifies."""
    assert problem.dynamics is not None
    start_bounds = _parse_intervals("start", start)
    if len(start_bounds.low) != (dimension_count := len(problem.dynamics.start.low)):
        raise InputError(
            f"`start` must have an entry for each of the {dimension_count} components of a state, "
            f"not {truncate_repr(start)}."
        )
    dynamics = problem.dynamics._replace(start=start_bounds)
    return replace(problem, dynamics=dynamics, open_env=partial(_open_env, dynamics))


def _open_env(dynamics: Dynamics) -> nullcontext[StepFunctionEnv]:
    return nullcontext(StepFunctionEnv(dynamics))


def _parse_intervals(name: str, value: object) -> Bounds:
    """Parse a list whose items are (low, high) pairs or numbers, or the text of numbers such as "-0.5,0"."""
    items = value.split(",") if isinstance(value, str) else value
    try:
        assert isinstance(items, Sequence | np.ndarray)
        low, high = np.array([np.broadcast_to(np.asarray(item, float), 2) for item in items]).T
        is_valid = all(0 <= float(b) - float(a) < math.inf for a, b in zip(low, high, strict=True))
    except AssertionError, OverflowError, TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"`{name}` must list a finite (low, high) pair for each component of the state, such as "
            f"[(-1, 1), (0, 5)], not {truncate_repr(value)}."
        )
    return Bounds(low.copy(), high.copy())
