"""The result of `estimate` for state values: its tables, title, summary and findings."""

from dataclasses import replace

import numpy as np

from stateworth.estimation.findings import collect_findings, format_labels
from stateworth.estimation.inputs import EstimationInput
from stateworth.estimation.result_tables import build_overall_table, build_state_table
from stateworth.estimation.table_model import TableModel
from stateworth.estimation.tabular import TabularFit
from stateworth.logs.reader import ParsedLog
from stateworth.messages import format_count, format_estimate
from stateworth.methods.base import Method
from stateworth.results.estimate import Estimate

_EXTRAPOLATION_KINDS = ("long-waits", "long-episodes")  # The findings of `censoring_limits`.
_MAX_LISTED_GROUP_COUNT = 6


def estimate_state_values(inputs: EstimationInput, method: Method, credit: bool) -> Estimate:
    """Estimate the value of each state of a log under its behavior policy.

    Args:
        inputs: The log and the settings.
        method: A prediction method.
        credit: Whether the result's table is the log with each step's TD error, instead of one row per state.
    """
    log = inputs.log
    state_count = len(log.states)
    fit = inputs.fit_values(method)

    table = build_state_table(log.states, fit)
    label_columns = table.columns[: log.states.width]  # The table renames a label that clashes with a column.
    group_column_count = inputs.group_labels.width
    result = Estimate(
        command="estimate",
        title=_format_title("Expected return from each state", log, inputs.horizon),
        summary=(
            _describe_episode_return(fit, inputs),
            _describe_sample(fit, state_count, inputs.gamma),
            _describe_estimator(fit, state_count, method),
        ),
        findings=(*log.findings, *fit.findings, *collect_findings(fit, log.states, inputs.truncation_mode)),
        table=table,
        overall=build_overall_table(inputs.group_labels, fit),
        state_columns=tuple(label_columns[group_column_count:]),
        group_columns=tuple(label_columns[:group_column_count]),
        level=inputs.level,
        reading=log.description,
    )
    result = replace(result, model=TableModel.from_estimate(result, log.schema))
    if not credit:
        return result

    steps = inputs.compute_td_errors(fit)
    # This table keeps the log's column names, but appends "_" to the names of its added columns.
    label_columns = [f"{name}_" if name in steps.columns[-3:] else name for name in log.states.columns]
    return replace(
        result,
        title=_format_title("State value and TD error of each step", log, inputs.horizon),
        table=steps,
        state_columns=tuple(label_columns[group_column_count:]),
        group_columns=tuple(label_columns[:group_column_count]),
    )


def _format_title(title: str, log: ParsedLog, horizon: int | None) -> str:
    if horizon is not None:
        title += f" over the next {format_count(horizon, 'step')}"
    return f"{title}, in {log.reward_unit}" if log.reward_unit else title


def _describe_episode_return(fit: TabularFit, inputs: EstimationInput) -> str:
    """State the expected return of an episode with its interval and unit, for each of the first groups."""
    log = inputs.log
    subject = "The expected return of an episode"
    if inputs.horizon is not None:
        subject += f" over its first {format_count(inputs.horizon, 'step')}"
    if log.reward_name:
        aggregate = "sum" if inputs.gamma == 1 else "discounted sum"
        subject += f" (the {aggregate} of {log.reward_name!r})"

    group_values = fit.value[len(log.states) :]
    finite_values = group_values[np.isfinite(group_values)]
    if not len(finite_values):
        return f"{subject} could not be estimated."
    estimates = [
        format_estimate(fit.value[node], fit.low[node], fit.high[node], inputs.level, log.reward_unit)
        for node in range(len(log.states), len(fit.value))[:_MAX_LISTED_GROUP_COUNT]
    ]
    if len(group_values) == 1:
        return f"{subject} is {estimates[0]}."

    value_range = f"{finite_values.min():.4g} to {finite_values.max():.4g} {log.reward_unit}".rstrip()
    text = f"{subject} ranges from {value_range} across {format_count(len(finite_values), 'group')}."
    if null_count := len(group_values) - len(finite_values):
        text += f" It could not be estimated in {format_count(null_count, 'other group')}."
    labels = map(format_labels, inputs.group_labels.iter_rows())
    listing = "; ".join(f"{estimate} for {label}" for estimate, label in zip(estimates, labels, strict=False))
    text += f" By {format_labels(tuple(inputs.group_labels.columns))}, it is {listing}."
    if unlisted_count := len(group_values) - len(estimates):
        text += f" The table of overall values has {format_count(unlisted_count, 'more group')}."
    return text


def _describe_sample(fit: TabularFit, state_count: int, gamma: float) -> str:
    states = format_count(np.isfinite(fit.value[:state_count]).sum(), "state value")
    episodes = format_count(float(fit.statistics.episode_counts[state_count:].sum()), "episode")
    steps = format_count(float(fit.statistics.visit_counts[:state_count].sum()), "step")
    if fit.statistics.cluster_counts is not None and len(fit.value) == state_count + 1:
        episodes += f" in {format_count(float(fit.statistics.cluster_counts[-1]), 'cluster')}"
    return f"Estimated {states} from {episodes} with {steps}, at gamma {gamma:g}."


def _describe_estimator(fit: TabularFit, state_count: int, method: Method) -> str:
    """Name `method`. For `auto`, also give the mean weights and the outcome of the Markov test."""
    if fit.markov_z_squared is None or fit.mc_weight is None or np.isnan(fit.value[:state_count]).all():
        return f"Method: {method.label}."
    mc_weight = fit.mc_weight[:state_count][fit.is_determined[:state_count]].mean()
    if fit.markov_z_squared.any():
        outcome = "The two differ significantly, so the state is not Markov."
    elif fit.extrapolation is not None or any(
        finding.kind in _EXTRAPOLATION_KINDS for finding in fit.findings
    ):
        outcome = "Both extrapolate beyond the observed episodes, so Monte Carlo cannot check batch TD."
    else:
        outcome = "The two do not differ significantly."
    return (
        f"Method: {method.label}, with mean weights of {1 - mc_weight:.0%} on batch TD and {mc_weight:.0%} "
        f"on Monte Carlo. {outcome}"
    )
