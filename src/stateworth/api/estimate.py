"""The public function `estimate`."""

from dataclasses import replace
from datetime import date

from stateworth import methods
from stateworth.api.arguments import record_arguments, resolve_log_gamma
from stateworth.api.transition_counter import make_transition_counter
from stateworth.episodes import TruncationMode
from stateworth.errors import InputError
from stateworth.estimation.inputs import (
    EstimationInput,
    load_estimation_input,
    parse_estimation_settings,
)
from stateworth.estimation.state_values import estimate_state_values
from stateworth.estimation.table_model import TableModel
from stateworth.logs.columns import ColumnResolver
from stateworth.logs.inference import infer_schema
from stateworth.logs.options import ColumnNames, LogOptions
from stateworth.logs.schema import LogSchema
from stateworth.messages import format_argument
from stateworth.results.estimate import Estimate
from stateworth.runtime.parallel import TaskExecutor
from stateworth.tables.snapshots import open_with_snapshot
from stateworth.tables.table import TableChunk
lazy from stateworth.estimation.fitted_values import estimate_fitted_values
lazy from stateworth.estimation.group_differences import estimate_group_differences
lazy from stateworth.estimation.removal import estimate_removal_effects
lazy from stateworth.offline.action_values import estimate_action_values
lazy from stateworth.offline.dataset import build_offline_dataset
lazy from stateworth.offline.findings import collect_findings
lazy from stateworth.offline.policy_values import estimate_policy_values

# For each parameter: the parameters that it excludes, and the reason.
_INCOMPATIBLE_PARAMETERS = {
    "credit": (
        ("by_action", "policy", "horizon", "removal", "versus"),
        "a TD error compares the behavior policy's values of whole returns at consecutive states",
    ),
    "removal": (
        ("by_action", "policy", "versus", "features"),
        "a removal effect belongs to one discrete state in the behavior policy's Markov chain",
    ),
    "versus": (("by_action", "policy", "features"), "it compares the tables of state values of groups"),
    "features": (("by_action", "policy"), "action values and target policies need discrete states"),
    "player": (("by_action", "policy"), "the value of one player's action depends on both players' policies"),
    "horizon": (
        ("by_action", "policy"),
        "action values and target policies are estimated for whole episodes",
    ),
}


@record_arguments
def estimate(
    log: object,
    method: str | methods.Method = "auto",
    *,
    gamma: float | None = None,
    cut_off: TruncationMode = "continue",
    level: float = 0.95,
    by_action: bool = False,
    policy: object = None,
    credit: bool = False,
    horizon: int | None = None,
    removal: bool = False,
    versus: str | None = None,
    features: ColumnNames = None,
    regressor: object = None,
    seed: int = 0,
    workers: int | None = None,
    executor: TaskExecutor | None = None,
    episode: ColumnNames = None,
    order: ColumnNames = None,
    state: ColumnNames = None,
    action: str | None = None,
    reward: str | float | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    complete: str | None = None,
    as_of: str | float | date | None = None,
    cluster: ColumnNames = None,
    where: str | None = None,
    successes: str | None = None,
    failures: str | None = None,
    end_time: ColumnNames = None,
    duplicates: str | None = None,
    similar_labels: str | None = None,
    weight: str | float | None = None,
    propensity: str | float | None = None,
    next_state: ColumnNames = None,
    path: str | None = None,
    elapsed: str | None = None,
    outcome: str | None = None,
    player: str | None = None,
    by: ColumnNames = None,
    history: int = 0,
    encoding: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
) -> Estimate:
    """Estimate the value of each state from a log of episodes, with confidence intervals.

    A value is the expected discounted sum of future rewards. By default it is the value under the behavior
    policy, which generated the log. `by_action` and `policy` need an action column, and assume that the
    logged state contains everything that influenced the choice of action.

    A log has one of three layouts. With *transitions*, each row has a state and its next state. With
    *events*, the next state is that of the episode's next row. With *paths*, each row is a whole episode. A
    reward belongs to the step that leaves the row's state.

    A column parameter that is None is inferred from the usual column names, some of which are listed below.
    Case, spaces and punctuation are ignored. "" means that the log has no such column. Several columns are a
    list or a comma-separated string. An expression is SQL over one row, such as "next_state = 'paid'".
    An inferred column whose values contradict its role is an error. Check the result's `reading`, which says
    how the log was interpreted and marks the inferred columns.

    Args:
        log: A file path, a glob pattern, a directory of Parquet files, "-" for standard input, or a list of
            them; a Polars, pandas or Arrow table; a list of sequences of states; or the result of `simulate`.
            A file may be CSV or other delimited text, Parquet, Feather, JSON, Excel or XES, also compressed.
        method: A method object, or its name with optional parameters, such as "td:step=0.1".
            "auto" is batch TD, shifted toward Monte Carlo as far as the two disagree significantly.
            "batch-td" solves the log's empirical model, and assumes that the state is Markov.
            "mc" averages first-visit returns, and "batch-mc" averages the returns of all visits.
            "wis" is weighted importance sampling, and requires `policy`.
            "td", "mc" with another step size, and custom rules learn from the episodes in the log's order,
            and give no intervals.
        gamma: The discount factor, from 0 to 1. The default is 1, or the `gamma` of a simulation.
        cut_off: How to handle a truncated episode. "continue" bootstraps from the estimated value of its last
            state, "drop" removes the episode, and "end" treats it as terminated.
        level: The confidence level of the intervals, strictly between 0 and 1.
        by_action: Whether to estimate a value for each action in each state: the return from taking it once
            and then following the policy. Without `policy`, `method` must be "auto", "mc", "batch-mc" or
            "batch-td". With `policy`, it must be "auto" or "batch-td".
        policy: A target policy to evaluate instead of the behavior policy: "uniform"; a file or table with
            the state columns, "action" and optionally "probability"; a mapping from each state to an action
            or to action probabilities; or a result that holds a policy. It follows the behavior policy in
            states that it omits. `method` must be "auto", "batch-td" or "wis". The values are biased upward
            if the policy was selected using the same log.
        credit: Whether the table is the log's own rows, with the added columns "value", "next_value" and
            "td_error" = reward + gamma * next_value - value. It cannot be combined with `by_action` or
            `policy`.
        horizon: The number of steps whose rewards count. None is the whole episode.
        removal: Whether the table has each state's removal effect: the fraction of an episode's expected
            return that is lost if entering the state ends the episode with no further reward.
        versus: A column whose groups are compared. The table then has each group's value minus that of the
            baseline group, which is the first in sorted order.
        features: Columns to fit a value function of, in place of `state`. Numeric columns are numbers, and
            the others are categories. The table then has the log's rows with out-of-fold values.
        regressor: With `features`, a scikit-learn-style regressor to fit to lambda-returns, in place of the
            built-in neural network.
        seed: The seed of the random projections that approximate the variances in a large log. With
            `features`, it also determines the folds and the training.
        workers: The number of threads. None is one for each core.
        executor: A `concurrent.futures` executor or a Dask client to use instead of local threads. Its
            workers must be able to read the log's files at the same paths.
        episode: The columns that identify an episode ("episode", "case", "session", "user"). In a log of
            transitions without one, an episode runs until it terminates, is truncated, or the next row does
            not start in its next state.
        order: The columns of numbers, dates or times that order the rows of an episode ("step", "t",
            "timestamp"). Without one, the rows keep their order in the log.
        state: The columns that make up the state ("state", "observation", "status", "page").
        action: The column of the action ("action", "treatment", "decision").
        reward: The column or expression of the reward ("reward", "payoff", "converted"), or a constant.
        terminated: The column or expression that is true if the step ends its episode ("terminated", "done").
            An empty next state also ends an episode.
        truncated: The column or expression that is true if the log stops before the episode has ended
            ("truncated", "timeout", "censored"). `terminated` takes precedence.
        complete: The column or expression that is evaluated on the last row of each episode: true means that
            the episode is terminated, and false that it is truncated. Unlike `terminated`, it never splits an
            episode.
        as_of: The time at which the log was exported. The default is its latest timestamp.
            A truncated episode has waited in its last state until then.
        cluster: The columns that identify the independent unit of the intervals, such as the customer who has
            several episodes. It must be constant within an episode. With "", each episode is independent.
            It is inferred from a person column ("user", "customer") beside the episode column.
        where: The column or expression that is true for the rows to read. Other rows are ignored.
        successes: For paths, the column or expression of the number of journeys that converted
            ("total_conversions"). Each has the reward 1, or `reward` if that is given.
        failures: For paths, the column or expression of the number of journeys that did not convert
            ("total_null"). Without one, `weight` is the number of all journeys.
        end_time: With `elapsed`, the column of the time at which an event ended ("end_time" beside
            "start_time"). An episode then lasts until its latest end time.
        duplicates: "drop" removes each row that is identical to an earlier row of its episode, and "keep"
            keeps it. By default such rows are kept, but files that overlap are an error.
        similar_labels: "merge" treats labels that differ only in letter case as one, and "keep" keeps every
            label exactly as written. By default such labels are an error.
        weight: The column or expression of the frequency weight, which is the number of times that the
            episode occurred ("weight"; for paths also "count"). It must be constant within an episode.
        propensity: The column or expression of the behavior policy's probability of the logged action
            ("propensity", "action_probability"). Without one, importance sampling uses the action frequencies
            in each state. If it varies within a state and action, the steps are weighted by its inverse.
        next_state: One column for each column of `state` ("next_state", or "next_" and the state's name).
        path: The column that holds a whole episode, as a list or as text such as "search > social > email"
            ("path", "journey"). The row's reward belongs to the last step.
        elapsed: A unit that makes the reward the time until the episode's next event, so that a value is the
            remaining time: "microseconds", "milliseconds", "seconds", "minutes", "hours", "days", "weeks",
            "months" or "years". With a minus sign, as in "-days", time is a cost.
        outcome: The column or expression of the episode's final result, repeated on its rows. It is the
            reward of the last step only.
        player: The column of the player to move, in a two-player constant-sum game. Rewards, outcomes and
            values are those of the row's player.
        by: The columns that split the log into groups, each of which is estimated separately. A column that
            changes during an episode belongs in `state`.
        history: The number of previous states to include in the state, up to 32. They become the columns
            "state_lag1", "state_lag2" and so on, which are null before the start of an episode.
        encoding: The encoding of a text file that is not UTF-8, such as "cp1252".
        date_format: The format of ambiguous dates, such as "%d/%m/%Y", or the unit of numeric times, such as
            "seconds" for Unix time.
        decimal: The decimal separator, "." or ",", if a column of numbers such as 1,234 is ambiguous.
        sheet: The name or number of the sheet in a workbook. The default is the largest visible sheet.

    Returns:
        An `Estimate`. Its `table` has a row for each state, or for each state and action, with the labels,
        "value", the confidence limits "low" and "high", and sample sizes. A value is null if the log does not
        determine it. With `policy`, "no_evidence" is the fraction of the policy's future steps for which the
        log has no data, and "effective_episodes" is a state's effective sample size under importance
        sampling. Its `overall` has the expected return of a whole episode in each group, and its `findings`
        are diagnostics with advice.

    Raises:
        InputError: An argument is invalid, `method` does not support `by_action` or `policy`, or the log
            cannot be read.
    """
    options = LogOptions(
        episode=episode,
        order=order,
        state=state,
        action=action,
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        complete=complete,
        as_of=as_of,
        cluster=cluster,
        where=where,
        successes=successes,
        failures=failures,
        end_time=end_time,
        duplicates=duplicates,
        similar_labels=similar_labels,
        weight=weight,
        propensity=propensity,
        next_state=next_state,
        path=path,
        elapsed=elapsed,
        outcome=outcome,
        player=player,
        features=features,
        by=by,
        history=history,
        encoding=encoding,
        date_format=date_format,
        decimal=decimal,
        sheet=sheet,
    )
    gamma = resolve_log_gamma(gamma, log)
    settings = parse_estimation_settings(gamma, cut_off, level, seed, workers, executor, horizon)
    parsed_method = methods.method(method)
    has_policy = policy is not None
    _check_combinations(
        by_action=by_action,
        policy=has_policy,
        credit=credit,
        horizon=horizon is not None,
        removal=removal,
        versus=versus is not None,
        features=bool(features),
        player=bool(player),
    )
    if regressor is not None and not features:
        raise InputError("`regressor` fits a value function of columns. Name the columns with `features`.")
    _validate_method(parsed_method, by_action, has_policy)
    chunks, reopen_log = open_with_snapshot(log, encoding=encoding, decimal=decimal, sheet=sheet)
    grouped_options = _add_group_column(options, chunks[0], versus)
    if features:
        result = estimate_fitted_values(chunks, options, settings, parsed_method, credit, regressor)
    elif versus is not None or removal:
        if versus is not None:
            result = estimate_group_differences(chunks, options, settings, parsed_method, versus)
        else:
            result = estimate_removal_effects(chunks, options, settings, parsed_method)
        result = _attach_table_model(result, infer_schema(chunks, grouped_options, with_actions=False))
    else:
        inputs = load_estimation_input(chunks, options, settings, with_actions=by_action or has_policy)
        if by_action or has_policy:
            result = _estimate_with_actions(inputs, parsed_method, policy, by_action)
            result = _attach_table_model(result, inputs.log.schema, by_action=by_action)
        else:
            result = estimate_state_values(inputs, parsed_method, credit)
    return replace(result, transition_counter=make_transition_counter(reopen_log, grouped_options, settings))


def _add_group_column(options: LogOptions, chunk: TableChunk, name: str | None) -> LogOptions:
    """Return `options` with the column `name`, unless it is None, as the last column of `by`."""
    if name is None:
        return options
    return replace(options, by=[*ColumnResolver(chunk, options).resolve_columns("by"), name])


def _attach_table_model(result: Estimate, schema: LogSchema, *, by_action: bool = False) -> Estimate:
    """Return `result` with a model that looks rows up in its table, unless it has a model."""
    if result.model is not None:
        return result
    return replace(result, model=TableModel.from_estimate(result, schema, by_action=by_action))


def _estimate_with_actions(
    inputs: EstimationInput, method: methods.Method, policy: object, by_action: bool
) -> Estimate:
    """Estimate the values of the target `policy` or, if it is None, the behavior policy's action values."""
    data = build_offline_dataset(inputs)
    if policy is not None:
        report = estimate_policy_values(data, policy, method, by_action)
    else:
        report = estimate_action_values(data, method)
    label_columns = report.table.columns[: data.log.states.width]
    group_column_count = data.group_labels.width
    return Estimate(
        command="estimate",
        title=report.title,
        summary=report.summary,
        findings=collect_findings(data, report.findings),
        table=report.table,
        overall=report.overall,
        state_columns=tuple(label_columns[group_column_count:]),
        group_columns=tuple(label_columns[:group_column_count]),
        level=data.level,
        reading=data.log.description,
    )


def _check_combinations(**is_given: bool) -> None:
    """Raise `InputError` if two of the given parameters cannot be combined."""
    for name, (other_names, reason) in _INCOMPATIBLE_PARAMETERS.items():
        for other_name in other_names:
            if is_given[name] and is_given[other_name]:
                raise InputError(f"`{name}` cannot be combined with `{other_name}`, because {reason}.")


def _validate_method(method: methods.Method, by_action: bool, has_policy: bool) -> None:
    """Raise `InputError` if `method` cannot estimate the requested kind of value."""
    argument = format_argument("method", method.label)
    if method.is_control:
        raise InputError(
            f"{argument} is a control method, so it cannot estimate values from a log. Use 'auto', 'mc', "
            "'td', 'batch-td' or 'batch-mc'. To find a better policy, use improve."
        )
    if method.off_policy_estimator == "importance-sampling":
        if not has_policy:
            raise InputError(f"{argument} evaluates a target policy. Specify one with `policy`.")
        if by_action:
            raise InputError(
                f"{argument} estimates only state values. Remove `by_action=True`, or use `method='auto'`."
            )
    if has_policy and method.off_policy_estimator is None:
        raise InputError(
            f"{argument} cannot evaluate a target policy. With `policy`, use 'auto', 'batch-td' or 'wis'."
        )
    if by_action and not method.batch_targets:
        raise InputError(
            f"{argument} cannot estimate action values. With `by_action=True`, use 'auto', 'mc', 'batch-mc' "
            "or 'batch-td'."
        )
