"""Sampling of actions from the fixed policy of an environment, subject to its action masks."""

import random
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import accumulate

import polars as pl

from stateworth.engine.action_masks import get_allowed_action_indices
from stateworth.engine.env_runner import ActionSelector, EnvRun
from stateworth.errors import InputError, make_unknown_name_error
from stateworth.messages import format_list
from stateworth.methods.dictionaries import KeyDefaultDict
from stateworth.observations import MaskedState, format_masked_label, strip_action_mask, to_hashable_state
from stateworth.problems.mdp import Action, EnvProblem
from stateworth.problems.policy_arrays import format_array_action


def make_policy_sampler(problem: EnvProblem, env_run: EnvRun) -> ActionSelector:
    """Return a function that samples actions from the policy of `problem`, with the seed of `env_run`."""
    sample_uniform = random.Random(env_run.seed).random
    policy = problem.policy
    actions = problem.actions
    action_count = len(actions)
    if callable(policy):
        return lambda state: _validate_action(problem, state, policy(env_run.get_observation(state)))
    if policy is not None:
        return _make_table_sampler(policy, problem, sample_uniform)

    def sample_uniform_action(state: Hashable) -> Action:
        if type(state) is MaskedState:
            return actions[state.action_indices[int(sample_uniform() * len(state.action_indices))]]
        return actions[int(sample_uniform() * action_count)]

    return sample_uniform_action


def _make_table_sampler(
    policy: pl.DataFrame, problem: EnvProblem, sample_uniform: Callable[[], float]
) -> ActionSelector:
    """Return a function that samples from the table `policy`, conditional on the action being allowed."""
    action_indices = {str(action): index for index, action in enumerate(problem.actions)}
    probabilities_by_label: dict[str, dict[int, float]] = defaultdict(dict)
    for label, action, probability in policy.select("state", "action", "probability").rows():
        probabilities_by_label[label][action_indices[action]] = probability

    def build_distribution(state: Hashable) -> tuple[list[Action], list[float]]:
        label = str(to_hashable_state(strip_action_mask(state)))
        if (
            type(state) is MaskedState
            and format_masked_label(state.state, state.mask) in probabilities_by_label
        ):
            label = format_masked_label(state.state, state.mask)
        if label not in probabilities_by_label:
            raise InputError(f"`policy` has no action for state {label} of {problem.name}. Add a row for it.")
        allowed_indices = get_allowed_action_indices(state, len(problem.actions))
        probabilities = {
            index: probability
            for index, probability in probabilities_by_label[label].items()
            if index in allowed_indices and probability > 0
        }
        if not probabilities:
            raise _make_masked_action_error(problem, state)
        *partial_sums, total = accumulate(probabilities.values())
        return [problem.actions[index] for index in probabilities], [value / total for value in partial_sums]

    distributions = KeyDefaultDict(build_distribution)

    def sample_action(state: Hashable) -> Action:
        actions, cumulative_probabilities = distributions[state]
        return actions[bisect(cumulative_probabilities, sample_uniform())]

    return sample_action


def _validate_action(problem: EnvProblem, state: Hashable, action: object) -> Action:
    """Return the element of `problem.actions` that equals `action`, which the policy returned for `state`."""
    actions = problem.actions
    try:
        index = actions.index(format_array_action(action) if type(actions[0]) is str else action)
    except ValueError:
        raise make_unknown_name_error(
            "action", action, map(str, actions), f"the policy for {problem.name}"
        ) from None
    if type(state) is MaskedState and index not in state.action_indices:
        raise _make_masked_action_error(problem, state)
    return actions[index]


def _make_masked_action_error(problem: EnvProblem, state: Hashable) -> InputError:
    allowed_actions = (
        problem.actions[index] for index in get_allowed_action_indices(state, len(problem.actions))
    )
    return InputError(
        f"`policy` selects an action that the action_mask of {problem.name} forbids in state "
        f"{strip_action_mask(state)}. Choose from: {format_list(allowed_actions)}."
    )
