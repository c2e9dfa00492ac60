"""Conversion of Gymnasium observations to states."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

MASK_SEPARATOR = " with mask "


class MaskedState(NamedTuple):
    """A state with the actions that `info["action_mask"]` allowed in it.

    A control method learns separate action values for each mask, so an action never changes availability.
    """

    state: Hashable
    mask: bytes  # 1 or 0 for each entry of the environment's mask, flattened.
    action_indices: tuple[int, ...]  # The allowed actions, as indices into `EnvProblem.actions`.


def strip_action_mask(state: Hashable) -> Hashable:
    """Return `state` without its action mask, if it has one."""
    return state.state if type(state) is MaskedState else state


def flatten_action_mask(mask: object) -> bytes:
    """Return 1 or 0 for each entry of `mask`: an array, or a tuple of arrays."""
    if hasattr(mask, "astype"):
        return bytes(mask.astype(bool).tobytes())
    if isinstance(mask, list | tuple):
        return b"".join(map(flatten_action_mask, mask))
    return bytes([bool(mask)])


def format_masked_label(state: object, mask: bytes) -> str:
    """Return the label of a state that occurs with several masks, such as "3 with mask 0110"."""
    return f"{to_hashable_state(state)}{MASK_SEPARATOR}{''.join(map(str, mask))}"


def list_observation_columns(dimension_count: int) -> list[str]:
    """Return the column name of each component of a flattened continuous observation."""
    return [f"observation_{dimension}" for dimension in range(dimension_count)]


def to_hashable_state(observation: object) -> Any:
    """Return `observation` as a Python scalar or nested tuples. The `str` of the result is its state label.

    Arrays and lists become tuples, a mapping becomes its values in key order, and a boolean becomes 0 or 1.
    """
    if hasattr(observation, "tolist"):
        observation = observation.tolist()
    if isinstance(observation, Mapping):
        observation = [observation[key] for key in sorted(observation)]
    if isinstance(observation, list | tuple):
        return tuple(map(to_hashable_state, observation))
    return int(observation) if isinstance(observation, bool) else observation
