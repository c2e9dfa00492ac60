"""The result of `train`."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any, BinaryIO, override

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.grid_layout import GridLayout
from stateworth.observations import (
    MASK_SEPARATOR,
    flatten_action_mask,
    format_masked_label,
    to_hashable_state,
)
from stateworth.report.spec import GridValues, LabeledValues, PlotSpec, ReportSpec
from stateworth.results.base import Result
from stateworth.results.value_tables import build_overall_section, iter_grid_or_value_plots
from stateworth.runtime.parallel import check_not_forked
from stateworth.tables.archives import is_archive_path, open_archive
from stateworth.tables.labels import align_labels, format_labels, strip_zero_fraction
from stateworth.tables.policies import read_policy
lazy from stateworth.report.plots.values import MAX_DOT_PLOT_ROW_COUNT, build_dot_plot
lazy from stateworth.results.linear_policy import LinearPolicy

LINEAR_POLICY_KIND = "linear-policy"  # Identifies a `LinearPolicy` in a model file.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Policy(Result):
    """A deterministic policy, learned by `train` or read by `load`. Calling it is the same as `act`.

    Attributes:
        table: A row for each state: state, action (the greedy action) and value (the learned value). A
            policy from `load` has no value column. With `by_action=True`, there is a row for each state and
            action, and the column probability is 1 for the greedy action and 0 for the others.
        overall: One row whose value is the policy's expected return from the start. It is exact if the
            problem has a transition table, estimated with the interval low and high if not, and null for a
            policy from `load`.
        episode_return: Like `overall`, for the undiscounted return of an episode up to the time limit, which
            is the score that Gymnasium reports. None for a policy from `load`.
        layout: The grid, or None if the problem is not a grid world.
        title: A one-line description.
        summary: The conclusions, one sentence in each item.
        findings: The diagnostics, each a `Finding`.
        command: The name of the function that returned the result.
        arguments: The keyword arguments of that function that reproduce the result.
    """

    table: pl.DataFrame = field()
    overall: pl.DataFrame
    episode_return: pl.DataFrame | None = None
    layout: GridLayout | None = None

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Policy:
        """Read a policy from a file.

        Args:
            path: A table of state, action[, probability], or the .npz file of a `LinearPolicy`.

        Returns:
            The policy that takes the most probable action of each state, or the first of those that are tied.

        Raises:
            InputError: If the file cannot be read, or does not hold a valid policy.
        """
        check_not_forked()
        if is_archive_path(path):
            with open_archive(path) as (header, arrays):
                if header["kind"] != LINEAR_POLICY_KIND:
                    raise InputError(f"{path} holds a model that is not a policy. Read it with load.")
                return LinearPolicy.from_archive(header, arrays)
        rows = read_policy(path).sort("probability", descending=True, maintain_order=True)
        table = rows.unique("state", keep="first", maintain_order=True).select("state", "action")
        return cls(
            command="train",
            title=f"Policy loaded from {path}",
            arguments={"policy": path},
            table=table.with_columns(_restore_action_dtype(table["action"])),
            overall=pl.DataFrame({"value": [None]}, schema={"value": pl.Float64}),
        )

    def act(self, observation: object, action_mask: object = None) -> Any:
        """Select the action for a state.

        Args:
            observation: A Gymnasium observation, or the label of a state.
            action_mask: The `info["action_mask"]` of the observation. It is needed only if training saw the
                observation with several masks.

        Returns:
            The action, which for a Gymnasium environment is the argument of `env.step`. A label such as
            "(0, 1)" is returned as a tuple, and "[0, 1]", the label of a MultiDiscrete action, as an array.

        Raises:
            InputError: If `table` has no row for the state.
        """
        label = str(to_hashable_state(observation))
        if action_mask is not None:
            masked_label = format_masked_label(observation, flatten_action_mask(action_mask))
            label = masked_label if masked_label in self._action_by_state else label
        if label not in self._action_by_state:
            # The table may write the same label differently, such as 1.0 for 1.
            known_labels = pl.Series(list(self._action_by_state))
            label = align_labels(format_labels([observation]), known_labels).item()
        if label not in self._action_by_state:
            raise self._make_missing_state_error(label)
        action = self._action_by_state[label]
        return np.array(action) if isinstance(action, list) else action

    __call__ = act

    @override
    def write_model(self, stream: BinaryIO) -> None:
        raise InputError(
            "A .npz file holds a policy for continuous states, but this policy is a table of states. "
            "Save it as .csv or .parquet."
        )

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            iter_plots=self._iter_plots,
            overall=build_overall_section(self.overall),
            grid=self._get_grid_values(),
        )

    @property
    def _greedy_rows(self) -> pl.DataFrame:
        return self.table.filter(probability=1) if "probability" in self.table.columns else self.table

    @cached_property
    def _action_by_state(self) -> dict[str, object]:
        rows = self._greedy_rows
        actions = {label: _parse_sequence_label(label) for label in rows["action"].unique()}
        states = rows["state"].cast(pl.String)
        return {state: actions[label] for state, label in zip(states, rows["action"], strict=True)}

    def _make_missing_state_error(self, label: str) -> InputError:
        message = f"The policy has no action for state {label}"
        if any(state.startswith(label + MASK_SEPARATOR) for state in self._action_by_state):
            return InputError(
                f"{message} alone, because the action depends on the mask. Pass info['action_mask'] as "
                "`action_mask`. It must be a mask that training saw in that state."
            )
        if "value" in self.table.columns:
            return InputError(f"{message}, which is terminal or which training never reached.")
        return InputError(f"{message}, because its file has no row for that state.")

    def _get_grid_values(self) -> GridValues | None:
        if self.layout is None:
            return None
        rows = self._greedy_rows
        return GridValues(self.layout, rows["state"], rows["value"], policy=rows)

    def _iter_plots(self) -> Iterator[PlotSpec]:
        if "value" in self.table.columns:
            yield from iter_grid_or_value_plots(
                self.title, self._greedy_rows.drop("probability", strict=False), self._get_grid_values()
            )
        else:
            counts = self.table.group_by("action", maintain_order=True).len().head(MAX_DOT_PLOT_ROW_COUNT)
            state_counts = LabeledValues(counts.select("action"), counts["len"])
            yield build_dot_plot("Number of states by action", state_counts, x_label="states")


def _parse_sequence_label(label: object) -> object:
    """Return the tuple, or the list of integers, whose text is exactly `label`, and otherwise `label`."""
    if isinstance(label, str) and label.startswith(("(", "[")):
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(label)
            if str(value) == label and (isinstance(value, tuple) or np.array(value).dtype.kind == "i"):
                return value
    return label


def _restore_action_dtype(actions: pl.Series) -> pl.Series:
    """Convert the text of `actions` to booleans or numbers, if that loses no information, as in "007"."""
    if actions.is_in(["true", "false"]).all():
        return actions == "true"
    for dtype in (pl.Int64, pl.Float64):
        numbers = actions.cast(dtype, strict=False)
        if strip_zero_fraction(numbers.cast(pl.String)).equals(strip_zero_fraction(actions)):
            return numbers
    return actions
