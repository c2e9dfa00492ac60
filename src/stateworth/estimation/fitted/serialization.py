"""The conversion of a `ValueFunction` to plain arrays and JSON-compatible metadata, and back."""

from collections.abc import Mapping
from itertools import batched
from typing import TypedDict

import numpy as np

from stateworth.approximation.column_encoder import (
    MAX_CATEGORY_COUNT,
    CategoricalColumn,
    ColumnEncoder,
    NumericColumn,
)
from stateworth.approximation.matmul import WIDTH_MULTIPLE
from stateworth.approximation.mlp import count_parameters, view_as_network
from stateworth.array_types import FloatArray
from stateworth.errors import InputError
from stateworth.estimation.fitted.extrapolation import WEIGHT_SCALE, Extrapolation
from stateworth.estimation.fitted.model import ValueFunction
from stateworth.estimation.fitted.networks import NetworkPredictor, compute_code_offsets
from stateworth.estimation.fitted.return_scale import ReturnScale
from stateworth.estimation.fitted.transitions import FOLD_COUNT
from stateworth.runtime.vectors import allocate_aligned


class ColumnMetadata(TypedDict):
    name: str
    has_missing: bool
    categories: list[str] | None  # None for a numeric column.


class ModelMetadata(TypedDict):
    columns: list[ColumnMetadata]
    weights: list[float]
    mean_variance: float
    min_variance: float
    independent_count: float
    level: float
    extrapolation_threshold: float | None


def to_arrays(model: ValueFunction) -> tuple[dict[str, np.ndarray], ModelMetadata]:
    """Return the state of `model` as numeric arrays, and metadata that is valid JSON.

    Raises:
        InputError: If `model` was fitted with the user's regressor, whose state is not plain data.
    """
    networks = [p.network for folds in model.predictors for p in folds if isinstance(p, NetworkPredictor)]
    if not networks:
        raise InputError(
            "A model that was fitted with `regressor` cannot be saved as .npz, because a regressor is not "
            "plain data. Pickle the estimate, or fit it without `regressor`."
        )
    if model.extrapolation is not None:
        networks.append(model.extrapolation.weight_predictor.network)
    arrays = {
        "parameters": np.array([network.parameters for network in networks]),
        "embeddings": np.array([network.embeddings for network in networks]),
        **{f"code_variances_{index}": variances for index, variances in model.code_variances.items()},
        "whitening": model.encoder.whitening,
        "return_scale": np.array(model.return_scale, float),
    }
    columns: list[ColumnMetadata] = []
    for index, column in enumerate(model.encoder.columns):
        categories = column.categories if isinstance(column, CategoricalColumn) else None
        columns.append({"name": column.name, "has_missing": column.has_missing, "categories": categories})
        if isinstance(column, NumericColumn):
            arrays[f"knots_{index}"] = np.array([column.knots, column.knot_inputs])
    return arrays, {
        "columns": columns,
        "weights": list(model.weights),
        "mean_variance": model.mean_variance,
        "min_variance": model.min_variance,
        "independent_count": model.independent_count,
        "extrapolation_threshold": None if model.extrapolation is None else model.extrapolation.threshold,
        "level": model.level,
    }


def from_arrays(arrays: Mapping[str, np.ndarray], metadata: ModelMetadata) -> ValueFunction:
    """Return the model that `to_arrays` converted. Its predictions are bit-identical.

    Raises:
        LookupError, TypeError, ValueError: If an entry is absent or NaN, or if the shapes are inconsistent.
    """
    for name, array in arrays.items():
        if np.isnan(array).any():
            raise ValueError(f"the array {name!r} has NaN")
    if not 0 < metadata["level"] < 1:
        raise ValueError(f"the confidence level is {metadata['level']}")
    columns = [_build_column(arrays, index, column) for index, column in enumerate(metadata["columns"])]
    encoder = ColumnEncoder(columns, arrays["whitening"].reshape(len(columns), len(columns)))
    is_logistic, *numbers = arrays["return_scale"].reshape(len(ReturnScale._fields)).tolist()
    return_scale = ReturnScale(bool(is_logistic), *numbers)
    code_offsets = compute_code_offsets(encoder)
    parameters, embeddings = arrays["parameters"], arrays["embeddings"]
    # Kernels do not check array bounds, so every shape is validated here.
    threshold, width = metadata["extrapolation_threshold"], embeddings.shape[-1]
    predictor_count = FOLD_COUNT * len(metadata["weights"])
    count = predictor_count + (threshold is not None)
    expected_shapes = (count, count_parameters(len(columns), width)), (count, code_offsets[-1], width)
    if (
        (parameters.shape, embeddings.shape) != expected_shapes
        or width % WIDTH_MULTIPLE
        or not width * predictor_count
    ):
        raise ValueError(f"the shapes {parameters.shape} and {embeddings.shape} do not match its columns")
    networks = [
        view_as_network(*map(_copy_aligned, layers)) for layers in zip(parameters, embeddings, strict=True)
    ]
    predictors = [
        NetworkPredictor(network, code_offsets, return_scale) for network in networks[:predictor_count]
    ]
    extrapolation = None
    if threshold is not None:
        extrapolation = Extrapolation(
            NetworkPredictor(networks[-1], code_offsets, WEIGHT_SCALE), float(threshold)
        )
    return ValueFunction(
        encoder=encoder,
        return_scale=return_scale,
        predictors=list(batched(predictors, FOLD_COUNT, strict=True)),
        weights=list(map(float, metadata["weights"])),
        independent_count=float(metadata["independent_count"]),
        level=float(metadata["level"]),
        mean_variance=float(metadata["mean_variance"]),
        min_variance=float(metadata["min_variance"]),
        code_variances={
            index: arrays[name].reshape(column.code_count)
            for index, column in enumerate(columns)
            if (name := f"code_variances_{index}") in arrays
        },
        extrapolation=extrapolation,
    )


def _copy_aligned(array: FloatArray) -> FloatArray:
    copy = allocate_aligned(array.shape, np.float32)
    copy[...] = array
    return copy


def _build_column(
    arrays: Mapping[str, np.ndarray], index: int, metadata: ColumnMetadata
) -> NumericColumn | CategoricalColumn:
    if (categories := metadata["categories"]) is not None:
        if len({category for category in categories if isinstance(category, str)}) < len(categories):
            raise ValueError(f"the column {metadata['name']!r} has an invalid or repeated category")
        return CategoricalColumn(metadata["name"], metadata["has_missing"], list(categories))
    knots, knot_inputs = arrays[f"knots_{index}"].astype(float)
    if knots.ndim != 1 or not 0 < len(knots) < MAX_CATEGORY_COUNT:
        raise ValueError(f"the knots of the column {metadata['name']!r} have the shape {knots.shape}")
    return NumericColumn(metadata["name"], metadata["has_missing"], knots, knot_inputs)
