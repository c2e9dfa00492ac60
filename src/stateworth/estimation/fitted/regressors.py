"""Fitted value iteration with a scikit-learn-style regressor."""

import copy
import inspect
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from stateworth.approximation.column_encoder import (
    DENSE_RESOLUTION,
    MISSING_CODE,
    CategoricalColumn,
    ColumnEncoder,
    EncodedRows,
)
from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.estimation.fitted.return_scale import ReturnScale
from stateworth.estimation.fitted.training import TrainingData
from stateworth.estimation.fitted.transitions import compute_lambda_returns, repeat_for_steps
from stateworth.messages import truncate_repr
from stateworth.runtime.parallel import raise_if_cancelled

_MAX_INDICATOR_COUNT = 100  # For each categorical column. The less frequent categories have no indicator.
_ITERATION_COUNT = 5
_MAX_RESAMPLED_COUNT = 100_000  # Resampling by weight does not enlarge the training rows beyond this.
_MAX_TRUNCATED_ITERATION_COUNT = 50
_TARGET_TOLERANCE = 2e-3  # Relative to the standard deviation of the targets.


@runtime_checkable
class Regressor(Protocol):
    """The methods of a scikit-learn regressor. `sample_weight` is passed only if `fit` declares it."""

    def fit(self, X: FloatArray, y: FloatArray, /, **options: FloatArray) -> object: ...

    def predict(self, X: FloatArray, /) -> FloatArray: ...


@dataclass(frozen=True)
class RegressorPredictor:
    """A fitted regressor, with the encoder of its inputs and the range of its values."""

    regressor: Regressor
    encoder: ColumnEncoder
    return_scale: ReturnScale

    def predict(self, encoded: EncodedRows) -> FloatArray:
        """Return the value of each row of `encoded`."""
        values = np.array(self.regressor.predict(_build_design_matrix(self.encoder, encoded)), float).ravel()
        if len(values) != len(encoded.codes) or not np.isfinite(values).all():
            raise InputError(
                f"`regressor` must predict one finite number for each row, "
                f"but {truncate_repr(self.regressor)} did not."
            )
        return values.clip(self.return_scale.min_value, self.return_scale.max_value)


def fit_regressor(
    template: Regressor, encoder: ColumnEncoder, data: TrainingData, lambda_: float, rng: np.random.Generator
) -> RegressorPredictor:
    """Fit a copy of `template` to the lambda-returns of the steps with a positive weight.

    The first fit is to Monte Carlo returns, and each later fit is to the lambda-returns of the previous fit.
    If episodes are truncated, the iteration continues until the mean and the standard deviation of the
    targets converge.
    """
    transitions, seed = data.transitions, int(rng.integers(2**31))
    steps, options = _select_training_steps(template, repeat_for_steps(transitions, transitions.weight), rng)
    inputs = _build_design_matrix(encoder, data.encoded.select_rows(transitions.row[steps]))
    constant_values = np.full(len(data.encoded.codes), data.return_scale.mean)
    targets = compute_lambda_returns(transitions, constant_values, 1)[steps]
    has_truncation = transitions.is_truncated.any()
    for iteration in range(1, _MAX_TRUNCATED_ITERATION_COUNT + 1):
        raise_if_cancelled()
        predictor = RegressorPredictor(_copy_with_seed(template, seed), encoder, data.return_scale)
        predictor.regressor.fit(inputs, targets, **options)
        previous_targets = targets
        targets = compute_lambda_returns(transitions, predictor.predict(data.encoded), lambda_)[steps]
        # Individual predictions of tree models vary between iterations, so only two moments are compared.
        changes = targets - previous_targets
        moment_change = max(abs(changes.mean()), abs(targets.std() - previous_targets.std()))
        is_changing = has_truncation and moment_change > _TARGET_TOLERANCE * targets.std()
        if not is_changing and (lambda_ == 1 or iteration >= _ITERATION_COUNT):
            break
    return predictor


def _select_training_steps(
    regressor: Regressor, weights: FloatArray, rng: np.random.Generator
) -> tuple[IntArray, dict[str, FloatArray]]:
    """Return the steps to fit `regressor` to, given the weight of each step, and the keywords for `fit`.

    If `fit` has no `sample_weight`, as in a pipeline, steps are repeated by systematic resampling.
    """
    steps = np.flatnonzero(weights)
    if np.ptp(weights[steps]) == 0:
        return steps, {}
    if "sample_weight" in inspect.signature(regressor.fit).parameters:
        return steps, {"sample_weight": weights[steps]}
    cumulative = np.cumsum(weights)
    count = max(len(steps), round(min(cumulative[-1], _MAX_RESAMPLED_COUNT)))
    return np.searchsorted(
        cumulative, (np.arange(1, count + 1) - rng.random()) * (cumulative[-1] / count)
    ), {}


def _copy_with_seed(template: Regressor, seed: int) -> Regressor:
    """Return a copy of `template` in which each `random_state` parameter that is None is set from `seed`."""
    regressor = copy.deepcopy(template)
    if hasattr(regressor, "get_params") and hasattr(regressor, "set_params"):
        unset_names = [name for name, value in regressor.get_params().items() if value is None]
        regressor.set_params(**{name: seed for name in unset_names if name.endswith("random_state")})
    return regressor


def _build_design_matrix(encoder: ColumnEncoder, encoded: EncodedRows) -> FloatArray:
    """Return the standardized numbers, with indicators of the categories and of missing values."""
    blocks = []
    for column, dense, codes in zip(encoder.columns, encoded.dense.T, encoded.codes.T, strict=True):
        if isinstance(column, CategoricalColumn):
            blocks.append(codes[:, None] == np.arange(1, min(column.code_count, _MAX_INDICATOR_COUNT + 1)))
        else:
            blocks.append(dense * DENSE_RESOLUTION)
        if column.has_missing:
            blocks.append(codes == MISSING_CODE)
    return np.column_stack(blocks).astype(float)
