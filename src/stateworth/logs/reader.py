"""Reading of a log, from its source to partitions of whole episodes."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray
from stateworth.episodes import Episodes, TruncationMode, get_truncation_mask
from stateworth.logs.assembly import Partition
from stateworth.logs.features import FeatureLog, read_feature_log
from stateworth.logs.findings import find_similar_labels
from stateworth.logs.history import add_history
from stateworth.logs.inference import infer_schema
from stateworth.logs.options import LogOptions
from stateworth.logs.passes import AssembledLog, LogPass, describe_source
from stateworth.logs.pipeline import Loader, StageRunner
from stateworth.logs.schema import LogSchema
from stateworth.logs.td_errors import StateValues, build_td_error_table, read_original_rows
from stateworth.logs.vocabulary import check_states_recur
from stateworth.messages import format_count, format_list
from stateworth.results.base import Finding
from stateworth.runtime.parallel import TaskExecutor
from stateworth.tables.readers import open_chunks
from stateworth.tables.table import TableChunk

_MAX_LISTED_TERMINAL_STATES = 4


@dataclass(frozen=True, kw_only=True)
class ParsedLog:
    """A log that has been read and validated.

    Attributes:
        states: The label of each state: the group columns, then the state columns. Row i has code i.
            With `features`, there is one state for each group, and `read_features` gives the real states.
        actions: The label of each action, if actions were read. Item i has code i.
        findings: The anomalies in the log's rows and labels.
        description: One line that gives the log's layout, its size and the column for each role.
        schema: The column for each role.
        source_chunks: The unparsed chunks, which `compute_td_errors` reads again.
        partition_loaders: The loader of each partition that has at least one step.
        has_censored_waits: See `EpisodeDataset`.
        constant_sum: With `player`, the sum of the two players' outcomes: 0, or 1 for a win flag. See
            `Episodes.changes_player`.
    """

    states: pl.DataFrame
    actions: pl.Series | None
    findings: tuple[Finding, ...]
    description: str
    schema: LogSchema
    source_chunks: list[TableChunk]
    partition_loaders: list[Loader[Partition]]
    has_censored_waits: bool = False
    constant_sum: float = 0.0

    @property
    def group_columns(self) -> tuple[str, ...]:
        """The columns of `states` that identify the group."""
        return self.schema.by

    @property
    def state_columns(self) -> tuple[str, ...]:
        """The other columns of `states`, including those that `history` adds."""
        return tuple(self.states.columns[len(self.schema.by) :])

    @property
    def reward_unit(self) -> str:
        """The unit of time if the reward is elapsed time, such as "days". Otherwise it is empty."""
        return self.schema.elapsed_unit

    @property
    def reward_name(self) -> str:
        """The column or expression that gives the reward. It is empty if the reward is elapsed time."""
        return " + ".join(filter(None, [self.schema.reward or self.schema.successes, self.schema.outcome]))

    @property
    def partitions(self) -> list[Loader[Episodes]]:
        """A picklable function for each partition, which returns the same episodes on every call."""
        return [partial(_load_episodes, load_partition) for load_partition in self.partition_loaders]

    def read_features(self, workers: int | None = None) -> FeatureLog:
        """Read the columns of `features` into memory with `workers` threads. The result is not cached."""
        return read_feature_log(self.source_chunks, self.schema, self.partition_loaders, workers)

    def read_rows(self) -> pl.DataFrame:
        """Return the rows that satisfy `where`, in their original order and with all of their columns.

        `tables.table.append_columns` adds result columns to them.
        """
        return read_original_rows(self.source_chunks, self.schema)

    def compute_td_errors(
        self,
        values: FloatArray,
        gamma: float,
        truncation_mode: TruncationMode = "continue",
        opponent_values: FloatArray | None = None,
    ) -> pl.DataFrame:
        """Return the rows of the log in their original order, with "value", "next_value" and "td_error".

        Args:
            values: The value of each state. NaN marks an undetermined value, which becomes null.
            gamma: The discount factor.
            truncation_mode: With "end", the last step of a truncated episode has a next value of 0.
            opponent_values: With `player`, the value of each state for the player who is not to move. The
                default is `constant_sum - values`, or NaN if `gamma` discounts a nonzero constant sum.
        """
        partitions = (load_partition() for load_partition in self.partition_loaders)
        V = np.asarray(values, float)
        if opponent_values is None:
            opponent_values = (np.nan if self.constant_sum and gamma < 1 else self.constant_sum) - V
        if self.has_censored_waits:
            partitions = (_mask_censored_steps(partition, len(values)) for partition in partitions)
            V, opponent_values = np.append(V, np.nan), np.append(opponent_values, np.nan)
        state_values = StateValues(V, opponent_values)
        return build_td_error_table(
            self.source_chunks, self.schema, partitions, state_values, gamma, truncation_mode
        )


def _mask_censored_steps(partition: Partition, unknown_state: int) -> Partition:
    """Give each censored wait a reward of NaN and the next state `unknown_state`."""
    episodes = partition.episodes
    censored_steps = episodes.offsets[1:][get_truncation_mask(episodes)] - 1
    reward, next_state = episodes.reward.copy(), episodes.next_state.copy()
    reward[censored_steps], next_state[censored_steps] = np.nan, unknown_state
    return partition._replace(episodes=episodes._replace(reward=reward, next_state=next_state))


def _load_episodes(load_partition: Loader[Partition]) -> Episodes:
    return load_partition().episodes


def read_log(
    source: object,
    options: LogOptions,
    *,
    with_actions: bool = False,
    truncation_mode: TruncationMode = "continue",
    workers: int | None = None,
    executor: TaskExecutor | None = None,
) -> ParsedLog:
    """Read and validate a log.

    Args:
        source: A path, a glob, a table in memory, or a list of those.
        options: The column for each role, and the other options for reading.
        with_actions: Whether to require and read the action column, and any propensity column.
        truncation_mode: With "end", the last row of a truncated episode of events or of a path is a
            terminated step. Otherwise that row only provides a next state. A log of transitions is not
            affected.
        workers: The number of threads. None is one for each core.
        executor: Runs the tasks in place of local threads.

    Returns:
        The labels, the partitions of episodes and the findings.

    Raises:
        InputError: If `source` cannot be read, a column is missing or ambiguous, a cell is invalid, or the
            log has no steps.
    """
    source_chunks = open_chunks(
        source, encoding=options.encoding, decimal=options.decimal, sheet=options.sheet
    )
    schema = infer_schema(source_chunks, options, with_actions=with_actions)
    log_pass = LogPass(source_chunks, schema, options, truncation_mode, StageRunner(workers, executor))
    log = log_pass.assemble_log()

    partitions, states, actions = log.partitions, log.states, log.vocabulary.actions
    if options.features is None:
        check_states_recur(states, log.row_count, schema)
    findings = log.findings + (() if schema.similar_labels == "keep" else tuple(find_similar_labels(states)))
    if schema.history:
        partitions, states = add_history(
            partitions, states, schema.state, schema.history, log.has_censored_waits, log.runner
        )
    return ParsedLog(
        states=states,
        actions=None if actions is None else actions.to_series().alias("action"),
        findings=findings,
        description=_describe_log(source_chunks, schema, log),
        schema=schema,
        source_chunks=source_chunks,
        partition_loaders=partitions,
        has_censored_waits=log.has_censored_waits,
        constant_sum=log.constant_sum,
    )


def _describe_log(source_chunks: list[TableChunk], schema: LogSchema, log: AssembledLog) -> str:
    size = format_count(log.row_count, "step" if schema.path else "row")
    details = schema.describe_roles()
    terminal_labels = (" ".join(map(str, row)) for row in log.vocabulary.inferred_terminal_states.iter_rows())
    if terminal_states := format_list(terminal_labels, _MAX_LISTED_TERMINAL_STATES):
        details += f"; terminal states: {terminal_states}"
    if schema.player and schema.outcome:
        details += f"; the players' outcomes sum to {log.constant_sum:g}"
    legend = " A column marked * was inferred." if schema.inferred_roles else ""
    return f"Read {describe_source(source_chunks)} as {schema.layout}, {size} ({details}).{legend}"
