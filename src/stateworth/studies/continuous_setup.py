"""The preparation of linear methods for a problem with continuous states.

A probe is a short run of the uniform random policy. It shows the scale of the observations and rewards.
"""

import math
from collections.abc import Hashable
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray
from stateworth.engine.env_policies import make_policy_sampler
from stateworth.engine.env_runner import TransitionRecorder, open_env_run
from stateworth.engine.linear.feature_maps import FeatureMap, build_box_features, build_function_features
from stateworth.engine.linear.learners import check_observation
from stateworth.errors import InputError
from stateworth.methods.base import Method
from stateworth.methods.features import FeatureSpec
from stateworth.methods.step_validation import make_reward_error
from stateworth.observations import strip_action_mask
from stateworth.problems.mdp import Action, Bounds, EnvProblem

_PROBE_STEP_COUNT = 4_000
_PROBE_TIME_LIMIT = 500  # An unstable system would otherwise drift far from the states that matter.
_PROBE_RUN_INDEX = 2**32  # No study has this run, so the probe has its own random stream.
_TAIL_PROBABILITY = 0.005  # The observed range of a component omits this fraction at each end.
# A declared range that is this many times as wide as the observed range is taken to be a placeholder.
_MAX_DECLARED_WIDTH_RATIO = 12
# A trained policy reaches states that the random policy does not, so the observed range is widened.
_ESTIMATED_WIDTH_RATIO = 2
_MAX_PLAUSIBLE_WIDTH = 1e4  # For the declared range of a component that was constant in the probe.


class Probe(NamedTuple):
    """The results of a probe."""

    observations: list[object]  # As the environment returned them.
    bounds: Bounds  # The finite range that features are scaled to.
    is_estimated: BoolArray  # For each component, whether `bounds` differ from the declared bounds.
    rewards: FloatArray


def check_linear_method(method: Method, problem: EnvProblem) -> None:
    """Raise `InputError` unless `method` can learn on the continuous states of `problem`."""
    method.check_has_no_network(problem.name)
    prefix = f"{problem.name} has continuous states, so"
    if not method.is_control:
        raise InputError(
            f"{prefix} it has no exact values to score {method.label} against. Use a control method, such as "
            "'sarsa:lambda=0.9'."
        )
    if not method.supports_features:
        raise InputError(
            f"{prefix} {method.label}, which learns only a table, does not apply. Use sarsa, expected-sarsa, "
            "q-learning, double-q or mc-control."
        )
    for is_unsupported, requirement in (
        (method.features and method.features.kind == "matrix", "`features` cannot be a matrix"),
        (not isinstance(method.initial, float), "`initial` must be one number"),
        (method.rule_config.ucb, "ucb cannot count the visits to a state. Use epsilon or temperature"),
    ):
        if is_unsupported:
            raise InputError(f"In the method {method.label}: {prefix} {requirement}.")


def check_has_no_state_table(problem: EnvProblem, by_state: bool, by_action: bool) -> None:
    """Raise `InputError` if a table by state is requested for the continuous states of `problem`."""
    if by_state or by_action:
        raise InputError(
            f"{problem.name} has continuous states, so there is no table by state. "
            f"Omit `{'by_action' if by_action else 'by_state'}=True`."
        )


def with_default_features(method: Method) -> Method:
    """Return `method`, with tile coding if it has no features."""
    return method if method.features else method.with_attributes(features=FeatureSpec("tiles"))


def build_continuous_features(method: Method, probe: Probe) -> FeatureMap:
    """Return the features of the linear `method` on the problem of `probe`."""
    if method.features and method.features.function:
        return build_function_features(method, probe.observations)
    return build_box_features(method, probe.bounds, probe.is_estimated)


def make_empty_probe(problem: EnvProblem) -> Probe:
    """Return a probe of no steps, which suffices for built-in features on a problem with a step function."""
    assert problem.bounds is not None
    return Probe([], problem.bounds, np.zeros(len(problem.bounds.low), bool), np.zeros(0))


def probe_problem(problem: EnvProblem, seed: int) -> Probe:
    """Run a probe of `problem`.

    Raises:
        InputError: If an observation has the wrong size, or an observation or a reward is not finite.
    """
    assert problem.bounds is not None
    recorder = TransitionRecorder()
    observations: list[object] = []
    time_limit = min(problem.time_limit or _PROBE_TIME_LIMIT, _PROBE_TIME_LIMIT)
    probed_problem = replace(problem, policy=None, time_limit=time_limit)
    with open_env_run(probed_problem, seed, _PROBE_RUN_INDEX) as env_run:
        sample_action = make_policy_sampler(probed_problem, env_run)

        def select_action(state: Hashable) -> Action:
            observations.append(deepcopy(env_run.get_observation(state)))  # The environment may reuse it.
            return sample_action(state)

        env_run.run_until(_PROBE_STEP_COUNT, "steps", select_action, recorder.record_transition)
    states = list(map(strip_action_mask, recorder.state))
    for state, reward in zip(states, recorder.reward, strict=True):
        check_observation(state, len(problem.bounds.low), f"An observation of {problem.name}")
        if not math.isfinite(reward):
            raise make_reward_error(state, reward)
    # The bounds of a step function were chosen for the features, and not only to contain every state.
    bounds = problem.bounds if problem.dynamics else _select_bounds(problem.bounds, np.array(states, float))
    return Probe(
        observations, bounds, np.not_equal(bounds, problem.bounds).any(axis=0), np.array(recorder.reward)
    )


@np.errstate(all="ignore")  # The width of declared bounds may overflow.
def _select_bounds(declared: Bounds, samples: FloatArray) -> Bounds:
    """Return the `declared` range of each component, or a range around `samples` if that is implausible."""
    low, high = np.quantile(samples, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], axis=0)
    # A component that rarely changes, such as a flag, has equal quantiles.
    low, high = np.where(low < high, [low, high], [samples.min(axis=0), samples.max(axis=0)])
    max_width = np.where(low < high, _MAX_DECLARED_WIDTH_RATIO * (high - low), _MAX_PLAUSIBLE_WIDTH)
    declared_width = declared.high - declared.low
    is_plausible = (declared_width > 0) & (declared_width <= max_width)
    is_plausible &= (declared.low <= low) & (high <= declared.high)
    center = (low + high) / 2
    radius = np.where(low < high, _ESTIMATED_WIDTH_RATIO * (high - low) / 2, np.maximum(abs(center), 1))
    return Bounds(*np.where(is_plausible, declared, [center - radius, center + radius]))
