"""The fit of a value function to a log with feature columns, and its diagnostics."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.approximation.column_encoder import ColumnEncoder, EncodedRows
from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.fitted.extrapolation import fit_extrapolation
from stateworth.estimation.fitted.model import Predictions, Predictor, ValueFunction
from stateworth.estimation.fitted.networks import build_embedding_layout
from stateworth.estimation.fitted.regressors import Regressor, fit_regressor
from stateworth.estimation.fitted.return_scale import fit_return_scale
from stateworth.estimation.fitted.small_samples import estimate_code_variances
from stateworth.estimation.fitted.stacking import compute_candidate_weights
from stateworth.estimation.fitted.training import TrainingData, count_blocks, train_network
from stateworth.estimation.fitted.transitions import (
    FOLD_COUNT,
    FeatureEpisodes,
    Transitions,
    build_transitions,
    compute_lambda_returns,
    compute_step_mean,
    compute_training_weights,
    repeat_for_steps,
    sum_by_cluster,
)
from stateworth.estimation.inputs import EstimationSettings
from stateworth.runtime.parallel import map_ordered

# The candidate lambdas in increasing order, with their prior weights.
_PRIOR_WEIGHTS = {0.0: 0.55, 0.7: 0.35, 1.0: 0.1}
_MIN_CANDIDATE_WEIGHT = 0.02  # A candidate with less weight is omitted from the model.
_CHUNK_ROW_COUNT = 1 << 16


class HeldOutErrors(NamedTuple):
    """The root mean square of (return - out-of-fold value) for the model, Monte Carlo and a constant.

    The return of a truncated episode is completed by the out-of-fold value of Monte Carlo (lambda = 1).
    """

    model: float
    monte_carlo: float
    constant: float


@dataclass(frozen=True)
class ValueFit:
    """A fitted value function and its diagnostics.

    Attributes:
        value_function: The fitted value function.
        transitions: The training steps.
        out_of_fold: For each feature row, the prediction of the predictors that were not trained on its
            cluster.
        lambda_weights: The weight of each lambda in `value_function`.
        errors: The errors on held-out episodes.
        permutation_effects: For each column, the mean squared change in value when it is permuted.
    """

    value_function: ValueFunction
    transitions: Transitions
    out_of_fold: Predictions
    lambda_weights: dict[float, float]
    errors: HeldOutErrors
    permutation_effects: FloatArray


def fit_value_function(
    encoder: ColumnEncoder,
    encoded: EncodedRows,
    episodes: FeatureEpisodes,
    sample_rows: IntArray,
    settings: EstimationSettings,
    lambda_: float | None,
    regressor: Regressor | None,
) -> ValueFit:
    """Fit the expected return as a function of the feature columns.

    Args:
        encoder: The encoding of the columns.
        encoded: The feature rows to which `episodes` refers.
        episodes: The steps.
        sample_rows: Random feature rows, on which the mean variance and the permutation effects are measured.
        settings: The confidence level, the seed, the threads or the executor, and the gamma of `episodes`.
        lambda_: The trace decay, from 0 for TD(0) to 1 for Monte Carlo. None chooses it from held-out
            episodes.
        regressor: A scikit-learn-style regressor to use in place of the network. It is not modified.

    Raises:
        InputError: If the log has too few steps, or if its values are undetermined.
    """
    row_count, workers = len(encoded.codes), settings.workers
    transitions = build_transitions(episodes, row_count, settings.seed)
    return_scale, segment_returns = fit_return_scale(transitions, row_count)
    layout = build_embedding_layout(encoder, encoded, transitions)
    data = TrainingData(transitions, encoded, layout, return_scale, segment_returns)
    # Monte Carlo is always fitted, as the reference for the held-out error.
    lambdas = list(_PRIOR_WEIGHTS) if lambda_ is None else sorted({float(lambda_), 1.0})
    predictors = _fit_predictors(data, encoder, lambdas, regressor, settings)

    row_folds = _assign_row_folds(transitions, row_count)
    candidate_values = _predict_out_of_fold(encoded, predictors, row_folds, workers)
    weights, errors, mean_error_variance = _weight_candidates(
        data, episodes, candidate_values, is_automatic=lambda_ is None
    )
    rng = np.random.default_rng(settings.seed)
    extrapolation = fit_extrapolation(data, episodes, weights, candidate_values, settings.gamma, rng)
    del candidate_values
    selected = np.flatnonzero(weights)
    value_function = ValueFunction(
        encoder=encoder,
        return_scale=return_scale,
        predictors=[predictors[i] for i in selected],
        weights=weights[selected].tolist(),
        independent_count=transitions.independent_count,
        level=settings.level,
        min_variance=mean_error_variance,
        extrapolation=extrapolation,
    )
    sample = encoded.select_rows(sample_rows)
    effects = _compute_permutation_effects(value_function, sample)
    value_function = replace(
        value_function,
        mean_variance=float(value_function.compute_fold_values(sample)[1].mean()),
        code_variances=estimate_code_variances(encoder, encoded, transitions, effects, errors.model),
    )
    out_of_fold = value_function.predict_encoded(encoded, row_folds, workers)
    lambda_weights = {lambdas[i]: float(weights[i]) for i in selected}
    return ValueFit(value_function, transitions, out_of_fold, lambda_weights, errors, effects)


def _fit_predictors(
    data: TrainingData,
    encoder: ColumnEncoder,
    lambdas: list[float],
    regressor: Regressor | None,
    settings: EstimationSettings,
) -> list[tuple[Predictor, ...]]:
    """Return, for each of `lambdas`, one predictor for each held-out fold."""
    block_count, executor = count_blocks(data.transitions), settings.executor
    tasks = list(product(lambdas, range(FOLD_COUNT)))
    with progress.track_task("Fitting", len(tasks) * block_count) as report_progress:
        # Only a network trains in blocks (see `training`), and another process cannot call `report_progress`.
        reports_blocks = regressor is None and executor is None
        report_block = report_progress if reports_blocks else progress.ignore_progress
        fit_predictor = partial(_fit_predictor, data, encoder, regressor, settings.seed, report_block)
        predictors = []
        for predictor in map_ordered(fit_predictor, tasks, settings.workers, executor):
            predictors.append(predictor)
            report_progress(0 if reports_blocks else block_count)
    return list(batched(predictors, FOLD_COUNT, strict=True))


def _fit_predictor(
    data: TrainingData,
    encoder: ColumnEncoder,
    regressor: Regressor | None,
    seed: int,
    report_progress: progress.ProgressCallback,
    task: tuple[float, int],
) -> Predictor:
    """Fit the predictor of `task`, which is a lambda and the fold to hold out."""
    lambda_, held_out_fold = task
    weight = compute_training_weights(data.transitions, held_out_fold, seed)
    fold_data = data._replace(transitions=data.transitions._replace(weight=weight))
    rng = np.random.default_rng([seed, held_out_fold, round(1000 * lambda_)])
    if regressor is None:
        return train_network(fold_data, lambda_, rng, report_progress)
    return fit_regressor(regressor, encoder, fold_data, lambda_, rng)


def _assign_row_folds(transitions: Transitions, row_count: int) -> IntArray:
    """Return the fold of a step that leaves each row, or else of a step that reaches it, or else 0."""
    row_folds, step_folds = np.zeros(row_count, np.int8), repeat_for_steps(transitions, transitions.fold)
    row_folds[transitions.next_row] = step_folds
    row_folds[transitions.row] = step_folds
    return row_folds


def _predict_out_of_fold(
    encoded: EncodedRows, predictors: list[tuple[Predictor, ...]], row_folds: IntArray, workers: int | None
) -> FloatArray:
    """Return the out-of-fold value of each row, with the shape (candidate count, row count)."""

    def write_chunk(start: int) -> None:
        chunk_folds = row_folds[start : start + _CHUNK_ROW_COUNT]
        for fold in np.unique(chunk_folds):
            rows = start + np.flatnonzero(chunk_folds == fold)
            fold_rows = encoded.select_rows(rows)
            values[:, rows] = [candidate[fold].predict(fold_rows) for candidate in predictors]

    values = np.empty((len(predictors), len(row_folds)))
    list(map_ordered(write_chunk, range(0, len(row_folds), _CHUNK_ROW_COUNT), workers))
    return values


def _weight_candidates(
    data: TrainingData, episodes: FeatureEpisodes, candidate_values: FloatArray, *, is_automatic: bool
) -> tuple[FloatArray, HeldOutErrors, float]:
    """Return the weight of each candidate, the held-out errors, and the variance of the mean signed error.

    The last candidate is Monte Carlo. Unless `is_automatic`, the first candidate has all the weight.
    """
    transitions, is_logged = data.transitions, episodes.is_logged

    def compute_error(values: FloatArray | float) -> float:
        mean_square = compute_step_mean(transitions, (returns - values) ** 2 * is_logged)
        return (mean_square / compute_step_mean(transitions, is_logged)) ** 0.5

    returns = compute_lambda_returns(transitions, candidate_values[-1], 1)
    weights = np.eye(len(candidate_values))[0]
    if is_automatic:
        prior_weights = np.array(list(_PRIOR_WEIGHTS.values()))
        weights = compute_candidate_weights(transitions, returns, candidate_values, prior_weights)
        weights[weights < _MIN_CANDIDATE_WEIGHT] = 0
        weights /= weights.sum()
    mean_return = compute_step_mean(transitions, returns * is_logged) / compute_step_mean(
        transitions, is_logged
    )
    values = np.einsum("c,cr->r", weights, candidate_values)[transitions.row]
    errors = HeldOutErrors(
        model=compute_error(values),
        monte_carlo=compute_error(candidate_values[-1, transitions.row]),
        constant=compute_error(mean_return),
    )
    influences = (
        sum_by_cluster(transitions, returns - values)
        / sum_by_cluster(transitions, np.ones(len(values))).sum()
    )
    return weights, errors, float((influences**2 / transitions.copy_count).sum())


def _compute_permutation_effects(value_function: ValueFunction, sample: EncodedRows) -> FloatArray:
    """Return the mean squared change in value when each column of `sample` is permuted.

    The rows of `sample` must be in random order, because the permutation is a cyclic shift by one row.
    """
    values = value_function.compute_fold_values(sample)[0].mean(axis=0)
    effects = np.zeros(sample.codes.shape[1])
    for column in range(len(effects)):
        permuted = sample._replace(dense=sample.dense.copy(), codes=sample.codes.copy())
        for inputs in (permuted.dense, permuted.codes):
            inputs[:, column] = np.roll(inputs[:, column], 1)
        effects[column] = np.mean(
            (value_function.compute_fold_values(permuted)[0].mean(axis=0) - values) ** 2
        )
    return effects
