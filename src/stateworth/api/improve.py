"""The public function `improve`."""

from datetime import date

from stateworth.api.arguments import record_arguments, resolve_log_gamma
from stateworth.episodes import TruncationMode
from stateworth.errors import InputError
from stateworth.estimation.inputs import load_estimation_input, parse_estimation_settings
from stateworth.logs.options import ColumnNames, LogOptions
from stateworth.messages import format_argument
from stateworth.offline.calibration import FOLD_COUNT
from stateworth.offline.dataset import build_offline_dataset
from stateworth.offline.findings import check_improvement, collect_findings
from stateworth.offline.improvement import improve_policy
from stateworth.offline.result_tables import build_changes_table, build_comparison_table, build_policy_table
from stateworth.offline.summaries import summarize_improvement
from stateworth.results.improvement import Improvement


@record_arguments
def improve(
    log: object,
    *,
    gamma: float | None = None,
    cut_off: TruncationMode = "continue",
    level: float = 0.95,
    seed: int = 0,
    workers: int | None = None,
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
    by: ColumnNames = None,
    history: int = 0,
    encoding: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
) -> Improvement:
    """Find a better policy from a log with actions, and estimate its value on held-out episodes.

    The search is policy iteration in the log's empirical model, with each advantage shrunk to correct for
    selection bias. A state changes only to an action that was logged there, and only if the risk of a loss is
    small. Other states keep the behavior policy, which generated the log. The value of the result is
    estimated by 5-fold cross-fitting, and the changes are withdrawn if that shows a significant loss. A log
    or group with fewer than 10 episodes or clusters is not changed.

    The logged state must contain everything that influenced the choice of action. The log cannot verify this.

    Args:
        log: A log with an action column, in any form that `estimate` accepts.
        gamma: The discount factor, from 0 to 1. With 1, no change creates a non-terminating cycle.
            The default is 1, or the `gamma` of a simulation.
        cut_off: How to handle a truncated episode. "continue" bootstraps from the estimated value of its last
            state, "drop" removes the episode, and "end" treats it as terminated.
        level: The confidence level of the intervals and of the tests that a change must pass, strictly
            between 0 and 1.
        seed: The seed that assigns the episodes to folds.
        workers: The number of threads. None is one for each core.
        elapsed: A unit of time, as in `estimate`, but with a required sign: "-days" minimizes the time, and
            "+days" maximizes it.
        by: The columns that split the log into groups. Each group gets its own policy.
        history: The number of previous states to include in the state. In the policy, a previous state before
            the start of an episode has the label "(start)".
        episode, order, state, action, reward, terminated, truncated, weight, propensity, next_state, path:
            The columns of the log. See `estimate`.
        complete, as_of, cluster: Which episodes are truncated, and which are dependent. See `estimate`.
        where, outcome, successes, failures, end_time, duplicates, similar_labels: See `estimate`.
        encoding, date_format, decimal, sheet: How to parse the file. See `estimate`.

    Returns:
        An `Improvement`, which is valid as the `policy` argument of other functions. Its `table` has the
        state columns, "action" and "probability". Its `overall` has the expected return per episode of the
        "logged" and the "improved" policy, with confidence limits. Its `changes` has a row for each changed
        state: first those whose most frequent action changes, each part in descending order of gain.
        Its `summary` begins "No gain is shown" unless the confidence
        interval of the gain lies above 0.

    Raises:
        InputError: An argument is invalid, the log cannot be read, or it has no action column.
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
        by=by,
        history=history,
        encoding=encoding,
        date_format=date_format,
        decimal=decimal,
        sheet=sheet,
    )
    gamma = resolve_log_gamma(gamma, log)
    settings = parse_estimation_settings(gamma, cut_off, level, seed, workers)
    if elapsed is not None and not str(elapsed).startswith(("+", "-")):
        raise InputError(
            f"{format_argument('elapsed', str(elapsed))} needs a sign, because improve maximizes the return. "
            f"Use {format_argument('elapsed', f'-{elapsed}')} if less time is better, or "
            f"{format_argument('elapsed', f'+{elapsed}')} if more time is better."
        )

    data = build_offline_dataset(load_estimation_input(log, options, settings, with_actions=True), FOLD_COUNT)
    improvement = improve_policy(data, workers)
    table = build_policy_table(data, improvement.update)
    return Improvement(
        command="improve",
        title="Improved policy",
        summary=summarize_improvement(data, improvement),
        findings=collect_findings(data, check_improvement(data, improvement)),
        table=table,
        overall=build_comparison_table(data, improvement),
        changes=build_changes_table(data, improvement.update),
        state_columns=tuple(table.columns[: data.log.states.width]),
        level=data.level,
        reading=data.log.description,
    )
