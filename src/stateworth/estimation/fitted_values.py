"""The result of `estimate` with `features`: a value function of columns. `estimation.fitted` fits it."""

import numpy as np
import polars as pl

from stateworth import methods
from stateworth.approximation.column_encoder import fit_column_encoder
from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.estimation.fitted import diagnostics
from stateworth.estimation.fitted.censored_waits import split_waits
from stateworth.estimation.fitted.feature_model import FEATURE_SCHEMA, FeatureModel, to_value_columns
from stateworth.estimation.fitted.findings import diagnose_fit
from stateworth.estimation.fitted.fitting import ValueFit, fit_value_function
from stateworth.estimation.fitted.log_steps import collect_episodes
from stateworth.estimation.fitted.model import Predictions
from stateworth.estimation.fitted.regressors import Regressor
from stateworth.estimation.fitted.start_value import estimate_start_value
from stateworth.estimation.fitted.transitions import FeatureEpisodes
from stateworth.estimation.inputs import EstimationSettings
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import ParsedLog, read_log
from stateworth.messages import format_argument, format_count, format_estimate, format_list, truncate_repr
from stateworth.results.estimate import Estimate
from stateworth.results.fitted import FittedEstimate
from stateworth.tables.table import append_columns

_SAMPLE_ROW_COUNT = 4096  # The importances and the partial dependence are measured on this many rows.


def estimate_fitted_values(
    source: object,
    options: LogOptions,
    settings: EstimationSettings,
    method: methods.Method,
    credit: bool,
    regressor: object,
) -> Estimate:
    """Fit the expected return as a function of the columns `options.features`.

    The arguments are those of `estimate`, which documents them.

    Raises:
        InputError: If an argument cannot be combined with `features`, or if the log cannot be read.
    """
    lambda_ = _get_lambda(method)
    _validate_options(options, settings)
    if regressor is not None and (isinstance(regressor, type) or not isinstance(regressor, Regressor)):
        raise InputError(
            f"`regressor` must be an object with `fit` and `predict` methods, not {truncate_repr(regressor)}."
        )
    log = read_log(
        source,
        options,
        truncation_mode=settings.truncation_mode,
        workers=settings.workers,
        executor=settings.executor,
    )
    features = log.read_features(settings.workers)
    log_episodes = episodes = collect_episodes(features, log.constant_sum, settings)
    frame, columns, row_count = features.frame, features.columns, features.source_row_count
    if log.has_censored_waits and episodes.is_truncated.any():
        frame, episodes = split_waits(frame, episodes)
    encoder, encoded = fit_column_encoder(frame, np.bincount(episodes.row, minlength=frame.height) > 0)
    sample_rows = _sample_rows(log_episodes, settings.seed)
    sample = features.frame[sample_rows]
    # The rows of the log, their features and their encoding are each large, so at most two are in memory.
    del features, frame
    fit = fit_value_function(encoder, encoded, episodes, sample_rows, settings, lambda_, regressor)
    del encoded

    effects = fit.permutation_effects[: len(columns)]
    importances = pl.DataFrame(list(columns), FEATURE_SCHEMA, orient="row")
    model = FeatureModel(
        fit.value_function, importances.with_columns(importance=effects / (effects.sum() or 1))
    )
    predictions = Predictions._make(column[:row_count] for column in fit.out_of_fold)
    added_columns = to_value_columns(predictions)
    if credit:
        credit_columns = _compute_td_errors(log, log_episodes, fit.out_of_fold.value)
        added_columns += credit_columns.head(row_count).get_columns()
    start_value = estimate_start_value(fit, episodes)
    title = "Value and TD error of each step" if credit else "Expected return from each row"
    return FittedEstimate(
        command="estimate",
        title=f"{title}, in {log.reward_unit}" if log.reward_unit else title,
        summary=_describe_fit(log, log_episodes, fit, start_value, settings, method),
        findings=(*log.findings, *diagnose_fit(fit, episodes, predictions, is_automatic=lambda_ is None)),
        overall=pl.DataFrame([start_value], ["value", "low", "high"], orient="row").fill_nan(None),
        state_columns=tuple(sample.columns),
        level=settings.level,
        reading=log.description,
        model=model,
        lambda_weights=fit.lambda_weights,
        errors=pl.DataFrame({"predictor": ["model", "monte-carlo", "constant"], "rmse": list(fit.errors)}),
        importances=model.table.drop("date_format").sort("importance", descending=True, maintain_order=True),
        partial_dependence={
            name: diagnostics.compute_partial_dependence(model, sample, name) for name in sample.columns
        },
        calibration=diagnostics.compute_calibration(fit, episodes),
        example_episode=diagnostics.build_example_episode(fit, episodes, log.constant_sum),
        table=append_columns(log.read_rows(), added_columns),
    )


def _get_lambda(method: methods.Method) -> float | None:
    """Return the lambda that `method` fixes, or None for "auto".

    Raises:
        InputError: If `method` has a parameter, such as a step size, that only a table of values can use.
    """
    lambda_ = method.lambda_ if isinstance(method, methods.TD) else 0
    supported = [
        (methods.Auto(), None),
        (methods.MonteCarlo(), 1),
        (methods.MonteCarlo(visits="every"), 1),
        (methods.BatchMonteCarlo(), 1),
        (methods.BatchTD(), 0),
        (methods.TD(lambda_=lambda_), lambda_),
    ]
    for candidate, candidate_lambda in supported:
        if candidate.with_label(method.label) == method:
            return candidate_lambda
    raise InputError(
        f"{format_argument('method', method.label)} updates a table of values. With `features`, a method "
        "only sets lambda: use 'auto', 'mc', 'td', or a lambda such as 'td:lambda=0.8'."
    )


def _validate_options(options: LogOptions, settings: EstimationSettings) -> None:
    if options.by:
        raise InputError(
            "`features` cannot be combined with `by`, because one function is fitted to all rows. List the "
            "group columns in `features`, or fit one group with `where`."
        )
    for name in options.features or ():
        if isinstance(name, str) and name.startswith("^") and name.endswith("$"):
            raise InputError(f"Rename the column {name!r} of `features`, which Polars treats as a regex.")
    if settings.horizon is not None:
        raise InputError(
            f"`features` cannot be combined with {format_argument('horizon', settings.horizon)}, because "
            "each number of remaining steps would need its own function. For near rewards, lower `gamma`."
        )


def _sample_rows(episodes: FeatureEpisodes, seed: int) -> IntArray:
    """Return the feature rows of random steps, which are sampled in proportion to their weights."""
    rng, lengths = np.random.default_rng(seed), np.diff(episodes.offsets)
    step_weights = episodes.weight * lengths
    selected = rng.choice(len(lengths), _SAMPLE_ROW_COUNT, p=step_weights / step_weights.sum())
    return episodes.row[episodes.offsets[selected] + rng.integers(lengths[selected])]


def _compute_td_errors(log: ParsedLog, episodes: FeatureEpisodes, values: FloatArray) -> pl.DataFrame:
    """Return next_value and td_error for each feature row. They are null for a row that is not a step."""
    V_next = values[episodes.next_row]
    next_value, td_error = np.full((2, len(values)), np.nan)
    td_error[episodes.row] = episodes.reward + episodes.discount * V_next - values[episodes.row]
    next_value[episodes.row] = np.where(episodes.discount < 0, log.constant_sum - V_next, V_next)
    last_rows = episodes.row[episodes.offsets[1:] - 1]
    next_value[last_rows[~episodes.is_truncated]] = 0
    if log.has_censored_waits:  # The length and the next state of a censored wait are unknown.
        next_value[last_rows[episodes.is_truncated]] = td_error[last_rows[episodes.is_truncated]] = np.nan
    return pl.DataFrame({"next_value": next_value, "td_error": td_error}, nan_to_null=True)


def _describe_fit(
    log: ParsedLog,
    episodes: FeatureEpisodes,
    fit: ValueFit,
    start_value: tuple[float, float, float],
    settings: EstimationSettings,
    method: methods.Method,
) -> tuple[str, ...]:
    """Return the sentences of the summary, which a saved model also keeps."""
    episode_count = format_count(float(episodes.weight.sum()), "episode")
    if episodes.has_clusters:
        episode_count += f" in {format_count(len(np.unique(episodes.cluster_hash)), 'cluster')}"
    step_count = format_count(float((episodes.weight * np.diff(episodes.offsets)).sum()), "step")
    weights = format_list(
        f"{weight:.0%} on lambda {lambda_:g}" for lambda_, weight in fit.lambda_weights.items()
    )
    start_estimate = format_estimate(*start_value, settings.level, log.reward_unit)
    return (
        f"The expected return of an episode is {start_estimate}.",
        f"Fitted a function of {format_count(len(log.schema.features), 'feature')} to {episode_count} with "
        f"{step_count}, at gamma {settings.gamma:g}. The value of each row is out-of-fold.",
        f"On held-out episodes, the RMS error against the returns is {fit.errors.model:.4g}. It is "
        f"{fit.errors.monte_carlo:.4g} for Monte Carlo, and {fit.errors.constant:.4g} for a constant.",
        f"Method: {method.label}, with a weight of {weights}.",
    )
