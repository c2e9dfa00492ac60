"""The actions that an environment allows in a state, according to Gymnasium's `info["action_mask"]`."""

from collections.abc import Hashable, Sequence
from functools import reduce

import numpy as np

from stateworth.array_types import BoolArray
from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.observations import MaskedState, flatten_action_mask
from stateworth.problems.mdp import Environment, EnvProblem


class ActionMaskReader:
    """Converts the masks of one run of `problem` on `env`.

    A Discrete space has a mask entry for each action. A MultiDiscrete space has one for each value of each
    component, in a tuple of arrays or in one concatenated array.
    """

    def __init__(self, problem: EnvProblem, env: Environment) -> None:
        self._problem_name = problem.name
        component_sizes = getattr(getattr(env, "action_space", None), "nvec", len(problem.actions))
        self._component_ends = np.cumsum(component_sizes, dtype=np.int64)
        self._action_indices_by_mask: dict[bytes, tuple[int, ...]] = {}
        self._latest_masked_states: dict[Hashable, MaskedState] = {}

    def attach_mask(self, state: Hashable, mask: object, truncated: bool) -> Hashable:
        """Return the non-terminal `state` with `mask`. `truncated` is whether the episode ends in it.

        Raises:
            InputError: If `mask` has the wrong length, or allows no action although the episode continues.
        """
        if mask is None:
            return state
        entries = flatten_action_mask(mask)
        if (action_indices := self._action_indices_by_mask.get(entries)) is None:
            action_indices = self._action_indices_by_mask[entries] = self._find_action_indices(entries, mask)
        if action_indices:
            masked_state = self._latest_masked_states[state] = MaskedState(state, entries, action_indices)
            return masked_state
        if truncated:  # Some environments clear the mask when an episode ends.
            return self._latest_masked_states.get(state, state)
        raise InputError(
            f"The action_mask of {self._problem_name} allows no action in state {truncate_repr(state)}, "
            "where the episode continues. Allow an action, or return terminated=True."
        )

    def _find_action_indices(self, entries: bytes, mask: object) -> tuple[int, ...]:
        if len(entries) != self._component_ends[-1]:
            raise InputError(
                f"The action_mask of {self._problem_name} must have {self._component_ends[-1]:,} entries, "
                f"not {len(entries):,}: {truncate_repr(mask)}."
            )
        component_masks = np.split(np.frombuffer(entries, bool), self._component_ends[:-1])
        return tuple(np.flatnonzero(reduce(np.logical_and.outer, component_masks)).tolist())


def get_allowed_action_indices(state: Hashable, action_count: int) -> Sequence[int]:
    """Return the indices of the actions that the mask of `state` allows, or all of them if it has no mask."""
    return state.action_indices if type(state) is MaskedState else range(action_count)


def build_availability_matrix(states: Sequence[Hashable], action_count: int) -> BoolArray:
    """Return whether each action is allowed, by state and action."""
    is_available = np.ones((len(states), action_count), bool)
    for row, state in zip(is_available, states, strict=True):
        if type(state) is MaskedState:
            row[:] = False
            row[list(state.action_indices)] = True
    return is_available
