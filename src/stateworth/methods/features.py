"""The parameters that give a method a linear value function in place of a table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypedDict

import numpy as np
lazy from scipy.sparse import csr_array

from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.methods.grid import Sweepable
from stateworth.validation import parse_bool, parse_choice, parse_int

type FeatureKind = Literal["tiles", "fourier", "aggregate", "matrix", "function"]
type _SparseMatrix = csr_array  # `dataclass` evaluates annotations, but not an alias, so SciPy stays lazy.

_NAMED_KINDS: tuple[FeatureKind, ...] = ("tiles", "fourier", "aggregate")
_KIND_BY_KEY: dict[str, FeatureKind] = {
    "tilings": "tiles",
    "tiles": "tiles",
    "order": "fourier",
    "groups": "aggregate",
}
_MAX_SIZES = {"tilings": 1024, "tiles": 1_000_000, "order": 100_000, "groups": 20_000_000}


class FeatureKeywords(TypedDict, total=False):
    """The keywords of a method that can learn a linear value function. `FeatureSpec` describes them."""

    features: object
    tilings: Sweepable[int]
    tiles: Sweepable[int]
    order: Sweepable[int]
    groups: Sweepable[int]
    anneal: Sweepable[bool]


@dataclass(frozen=True)
class FeatureSpec:
    """The features of a method, before they are applied to a problem. None selects a default.

    Attributes:
        kind: Tile coding, a Fourier basis, state aggregation, or the user's `matrix` or `function`.
        tilings: The number of tilings.
        tiles: The number of tiles along each dimension.
        order: The highest frequency of the Fourier basis along each dimension.
        groups: The number of groups of states or, for continuous states, of intervals along each dimension.
        anneal: Whether the step size and epsilon decrease linearly to 0 at the end of the run.
        function: Returns the feature vector of a state.
        matrix: The feature vectors, with a row for each state.
    """

    kind: FeatureKind
    tilings: int | None = None
    tiles: int | None = None
    order: int | None = None
    groups: int | None = None
    anneal: bool | None = None
    function: Callable[[object], object] | None = None
    matrix: _SparseMatrix | None = field(default=None, compare=False)
    matrix_bytes: tuple[bytes, ...] = field(default=(), repr=False)  # Represents `matrix` in comparisons.


def parse_features(keywords: FeatureKeywords) -> FeatureSpec | None:
    """Return the features that `keywords` specify, or None for a tabular method.

    A key such as `tilings` implies its kind of features.

    Raises:
        InputError: If a value is invalid, or a key belongs to another kind of features.
    """
    given = {key: value for key, value in keywords.items() if value is not None}
    sizes = {
        key: parse_int(key, given[key], 0 if key == "order" else 1, maximum)
        for key, maximum in _MAX_SIZES.items()
        if key in given
    }
    source = given.get("features", next((_KIND_BY_KEY[key] for key in sizes), None))
    if source is None:
        if given:
            raise InputError("anneal has no effect without features. Give features=tiles as well.")
        return None
    kind: FeatureKind
    if isinstance(source, str):
        kind = parse_choice("features", source, _NAMED_KINDS)
    else:
        kind = "function" if callable(source) else "matrix"
    for key in sizes:
        if _KIND_BY_KEY[key] != kind:
            raise InputError(f"{key} applies only to features={_KIND_BY_KEY[key]}. Omit {key}.")
    matrix = parse_feature_matrix(source, "`features`") if kind == "matrix" else None
    arrays = () if matrix is None else (matrix.indptr, matrix.indices, matrix.data)
    return FeatureSpec(
        kind,
        tilings=sizes.get("tilings"),
        tiles=sizes.get("tiles"),
        order=sizes.get("order"),
        groups=sizes.get("groups"),
        anneal=parse_bool("anneal", given["anneal"]) if "anneal" in given else None,
        function=source if callable(source) else None,
        matrix=matrix,
        matrix_bytes=tuple(array.tobytes() for array in arrays),
    )


def parse_feature_matrix(source: object, description: str) -> csr_array:
    """Return a copy of the dense or sparse matrix `source`. `description` names it in an error message."""
    try:
        matrix = csr_array(source if hasattr(source, "tocsr") else np.asarray(source, float), copy=True)
        is_valid = matrix.ndim == 2 and min(matrix.shape) > 0 and np.isfinite(matrix.data).all()
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"{description} must be a matrix of finite numbers, with a row for each state and a column for "
            f"each feature, not {truncate_repr(source)}."
        )
    matrix = matrix.astype(float)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def is_feature_sweep(value: object) -> bool:
    """Return whether `value`, given for `features`, lists several kinds of features and is not one matrix."""
    return isinstance(value, list | tuple) and all(
        isinstance(item, str) or callable(item) or getattr(item, "ndim", 0) == 2 for item in value
    )
