"""The result of `train` on continuous states: the greedy policy of a linear action-value function."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import BinaryIO, ClassVar, Self, Unpack, cast, override

import numpy as np
import polars as pl

from stateworth.approximation.bases import (
    MAX_TILED_DIMENSION_COUNT,
    Basis,
    BasisKind,
    build_basis,
    compile_evaluation_kernel,
)
from stateworth.array_types import BoolArray, FloatArray
from stateworth.errors import InputError
from stateworth.messages import format_list, truncate_repr
from stateworth.observations import flatten_action_mask, list_observation_columns
from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import Curve, PlotSpec, ReportSpec, TableSection
from stateworth.results.policy import LINEAR_POLICY_KIND, Policy
from stateworth.results.prediction import PredictionOptions, predict_table
from stateworth.results.value_model import ModelData, ModelOutput, RowOptions
from stateworth.tables.archives import decode_frame, encode_frame, write_archive
from stateworth.tables.table import Table
lazy from stateworth.report.plots.curves import YAxis, build_learning_curve_plot

_MAX_TILING_COUNT = 1024


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearActionValues:
    """The function q(s, a) = w_a . x(s). It implements `ValueModel`.

    Attributes:
        basis_kind: The encoder that computes x(s).
        basis: The parameters of that encoder.
        bounds: The low and the high limit of each component of an observation, which `basis` is scaled to.
        is_estimated: For each component, whether its limits were estimated.
        function: The user's function from an observation to x(s), or None.
        weights: By feature and action index.
        actions: The label of each action: an integer, or the text of a list for a MultiDiscrete space.
    """

    kind: ClassVar[str] = LINEAR_POLICY_KIND
    needs_whole_episodes: ClassVar[bool] = False

    basis_kind: BasisKind
    basis: Basis
    bounds: FloatArray
    is_estimated: BoolArray
    function: Callable[[object], object] | None = None
    weights: FloatArray
    actions: tuple[int | str, ...]

    @cached_property
    def _input_length(self) -> int:
        return len(self.basis.low) or self.basis.feature_count

    @property
    def table(self) -> pl.DataFrame:
        """The range of each component of an observation that the features are scaled to."""
        low, high = self.bounds
        return pl.DataFrame({"column": list_observation_columns(len(low)), "minimum": low, "maximum": high})

    def select_action(
        self, observation: object, allowed_indices: Sequence[int] | None = None
    ) -> tuple[int, float]:
        """Return the index and the value of the best action, or of the best among `allowed_indices`.

        Raises:
            InputError: If `observation` has the wrong size, or is not finite.
        """
        components = observation if self.function is None else self.function(observation)
        Q = np.empty((1, len(self.actions)))
        try:
            inputs = np.array(components, float, order="C").reshape(1, self._input_length)
        except TypeError, ValueError:
            index = -1
        else:
            index = compile_evaluation_kernel(self.basis_kind)(self.basis, self.weights, inputs, Q)
        if index < 0:
            subject = "An observation" if self.function is None else "A feature vector"
            raise InputError(
                f"{subject} must consist of {self._input_length:,} finite numbers, "
                f"not {truncate_repr(components)}."
            )
        if allowed_indices is not None:
            index = max(allowed_indices, key=Q.item)
        return index, Q.item(index)

    def predict(self, rows: Table, options: RowOptions) -> ModelOutput:
        """Return the greedy action and its value for each of `rows`. See `LinearPolicy.predict`."""
        names = [name for name in rows.frame.columns if name.startswith("observation_")]
        dimension_count = len(self.is_estimated)
        expected_names = list_observation_columns(dimension_count)
        if (given_count := len(names) or rows.frame.width) != dimension_count:
            raise InputError(
                f"An observation has {dimension_count:,} components, but {rows.name} has {given_count:,}. "
                f"Give only those components, or name their columns {format_list(expected_names)}."
            )
        names = expected_names if names else rows.frame.columns
        observations = np.column_stack([rows.parse_numbers(name) for name in names]).astype(float, order="C")
        if self.function is None:
            Q = np.empty((len(observations), len(self.actions)))
            compile_evaluation_kernel(self.basis_kind)(self.basis, self.weights, observations, Q)
            indices, values = Q.argmax(axis=1), Q.max(axis=1)
        else:
            indices, values = np.reshape(list(map(self.select_action, observations)), (-1, 2)).T
        return ModelOutput(
            pl.DataFrame({"action": pl.Series(self.actions).gather(indices.astype(int)), "value": values})
        )

    def convert_to_table(self, rows: object) -> object:
        """Return one observation, or an array or list of them, as a table. Other `rows` are unchanged."""
        if not isinstance(rows, np.ndarray | list | tuple):
            return rows
        try:
            observations = np.array(rows, float)
        except OverflowError, TypeError, ValueError:  # For example, a list of files.
            return rows
        if observations.size == len(self.is_estimated):
            observations = observations.reshape(1, -1)
        observations = np.atleast_1d(observations)
        component_count = math.prod(observations.shape[1:])
        observations = observations.reshape(len(observations), component_count)
        return pl.DataFrame(observations, list_observation_columns(component_count), orient="row")

    def to_data(self) -> ModelData:
        """Return the state of the function, or raise `InputError` if its features are the user's code."""
        if self.function is not None:
            raise InputError(
                "A .npz file holds no code, so it cannot store a policy whose `features` is a function. Use "
                "pickle, or built-in features."
            )
        metadata = {
            "basis": self.basis_kind,
            "resolution": self.basis.resolution,
            "tilings": 1 if self.basis_kind == "fourier" else self.basis.max_active_count,
            "actions": self.actions,
        }
        return ModelData(
            metadata, {"bounds": self.bounds, "is_estimated": self.is_estimated, "weights": self.weights}
        )

    @classmethod
    def from_data(cls, data: ModelData) -> Self:
        """Invert `to_data`. Compiled code does not check indices, so every size is verified here."""
        bounds, weights = (np.array(data.arrays[name], float, order="C") for name in ("bounds", "weights"))
        match data.metadata:
            case {
                "basis": "tiles" | "hashed-tiles" | "fourier" as kind,
                "resolution": int(resolution),
                "tilings": int(tiling_count),
                "actions": [*actions],
            } if (
                (kind != "fourier") <= resolution < 2**31
                and 0 < tiling_count <= _MAX_TILING_COUNT
                and bounds.ndim == 2
                and bounds.size
                and np.isfinite(bounds).all()
                and (bounds[0] < bounds[1]).all()
                and (kind == "fourier" or bounds.shape[1] <= MAX_TILED_DIMENSION_COUNT)
                and set(map(type, actions)) in ({int}, {str})
            ):
                low, high = bounds
                is_estimated = data.arrays["is_estimated"].astype(bool).reshape(len(low))
                basis = build_basis(kind, low, high, resolution, tiling_count, is_estimated)
            case _:
                raise ValueError("invalid features, bounds or actions")
        if weights.shape != (basis.feature_count, len(actions)) or not np.isfinite(weights).all():
            raise ValueError("invalid weights")
        return cls(
            basis_kind=kind,
            basis=basis,
            bounds=bounds,
            is_estimated=is_estimated,
            weights=weights,
            actions=cast(tuple[int | str, ...], tuple(actions)),
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LinearPolicy(Policy):
    """The greedy policy of a linear action-value function. Calling it is the same as `act`.

    Attributes:
        table: One evaluation episode: step, observation_0, observation_1, ..., action, and its learned value.
        overall: One row: value, low and high, for the mean discounted return of the evaluation episodes.
        episode_return: Like `overall`, for the undiscounted return, which is Gymnasium's score.
        model: The action-value function.
    """

    model: LinearActionValues = field()

    @override
    def act(self, observation: object, action_mask: object = None) -> object:
        """Select the greedy action.

        Args:
            observation: A Gymnasium observation, or the components of a continuous state.
            action_mask: The `info["action_mask"]` of the observation, which limits the choice.

        Returns:
            The action, which for a Gymnasium environment is the argument of `env.step`.

        Raises:
            InputError: If `observation` has the wrong size or is not finite, or `action_mask` is invalid.
        """
        model = self.model
        allowed_indices = None if action_mask is None else self._find_allowed_indices(action_mask)
        action = model.actions[model.select_action(observation, allowed_indices)[0]]
        return np.array(json.loads(action)) if type(action) is str else action

    __call__ = act

    def predict(self, rows: object, **options: Unpack[PredictionOptions]) -> pl.DataFrame:
        """Return `rows` with the added columns "action", which is the greedy action, and its "value".

        Args:
            rows: An array or a list of observations, or a table or file. A table must have the columns
                observation_0, observation_1, ..., or else one column for each component, in order.
            **options: The options of `stateworth.predict`.

        Raises:
            InputError: If a column is missing, or a cell is not a finite number.
        """
        return predict_table(self.model, self.model.convert_to_table(rows), options)

    @override
    def write_model(self, stream: BinaryIO) -> None:
        metadata, arrays = self.model.to_data()
        assert self.episode_return is not None
        frames = {"table": self.table, "overall": self.overall, "episode_return": self.episode_return}
        header = {"kind": self.model.kind, "model": metadata, "title": self.title, "summary": self.summary}
        write_archive(
            stream, header, {**arrays, **{name: encode_frame(frame) for name, frame in frames.items()}}
        )

    @classmethod
    def from_archive(cls, header: dict, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `write_model`. The caller reports any exception as a damaged file."""
        return cls(
            command="train",
            title=str(header["title"]),
            summary=tuple(map(str, header["summary"])),
            table=decode_frame(arrays["table"]),
            overall=decode_frame(arrays["overall"]),
            episode_return=decode_frame(arrays["episode_return"]),
            model=LinearActionValues.from_data(ModelData(header["model"], arrays)),
        )

    @override
    def build_report_spec(self) -> ReportSpec:
        section = TableSection("An evaluation episode", self.table)
        return replace(
            super().build_report_spec(),
            label_columns=("step",),
            build_main_sections=lambda max_row_count: [limit_rows(section, max_row_count)],
        )

    @override
    def _iter_plots(self) -> Iterator[PlotSpec]:
        yield build_learning_curve_plot(
            "Learned values along an evaluation episode",
            [Curve("greedy action", self.table["step"], self.table["value"])],
            unlabeled_curves=[],
            lower_bound=None,
            x_label="steps",
            y_axis=YAxis("value", is_error=False),
        )

    def _find_allowed_indices(self, action_mask: object) -> list[int]:
        """Return the indices of the actions that `action_mask` allows, as `engine.action_masks` reads it."""
        actions = self.model.actions
        sizes = [len(actions)]
        if isinstance(actions[0], str) and isinstance(actions[-1], str):  # A MultiDiscrete space.
            sizes = (np.ravel(json.loads(actions[-1])) - np.ravel(json.loads(actions[0])) + 1).tolist()
        entries = np.frombuffer(flatten_action_mask(action_mask), bool)
        is_allowed = reduce(np.logical_and.outer, np.split(entries, np.cumsum(sizes)[:-1]))
        if len(entries) != sum(sizes) or not is_allowed.any():
            raise InputError(
                f"`action_mask` must have {sum(sizes):,} entries and allow an action, "
                f"not {truncate_repr(action_mask)}."
            )
        return np.flatnonzero(is_allowed).tolist()
