"""One pass over a log whose schema is known: parsing, partitioning, assembly, and the checks of its rows."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.episodes import TruncationMode
from stateworth.errors import InputError
from stateworth.logs import open_episodes
from stateworth.logs.assembly import AssemblyConfig, Partition, PartitionSummary, assemble_episodes
from stateworth.logs.chunks import ChunkSummary, ParsedChunk, locate_row, parse_chunk
from stateworth.logs.export_censoring import SAMPLED_ROW_COUNT, ExportCensoring, infer_export_censoring
from stateworth.logs.findings import RowDescriber, report_anomalies
from stateworth.logs.open_episodes import EventSample, OpenEpisodeRule, TimeContext
from stateworth.logs.options import LogOptions
from stateworth.logs.outcomes import infer_constant_sum
from stateworth.logs.partitioning import are_episodes_contiguous, partition_by_id, partition_contiguous
from stateworth.logs.pipeline import Loader, StageRunner
from stateworth.logs.roles import ROLES, has_usual_name
from stateworth.logs.row_checks import GROUP_CHANGES_IN_EPISODE, IDS_RESTART_IN_FILES, RowCheck
from stateworth.logs.schema import LogSchema
from stateworth.logs.timestamps import parse_end_timestamp
from stateworth.logs.vocabulary import Vocabulary, VocabularyBuilder
from stateworth.messages import format_argument, format_count
from stateworth.results.base import Finding
from stateworth.tables.table import TableChunk


class AssembledLog(NamedTuple):
    """The result of a pass.

    Attributes:
        partitions: The loader of each partition that has at least one step.
        vocabulary: The labels of the log.
        states: `vocabulary.states`, with the names of the group and state columns.
        findings: The anomalies in the rows.
        row_count: The number of parsed rows.
        has_censored_waits: See `EpisodeDataset`.
        constant_sum: See `ParsedLog`.
        end_timestamp: The time at which observation ended.
        event_samples: The events of each partition, if the log may have open episodes that no flag marks.
        has_truncation: Whether some episode is truncated.
        row_samples: The rows of each partition, if `export_censoring` may need them.
        max_length: The number of rows of the longest episode, if there are `row_samples`.
        runner: Runs further stages on `partitions`.
    """

    partitions: list[Loader[Partition]]
    vocabulary: Vocabulary
    states: pl.DataFrame
    findings: tuple[Finding, ...]
    row_count: int
    has_censored_waits: bool
    constant_sum: float
    end_timestamp: float
    event_samples: list[EventSample]
    has_truncation: bool
    row_samples: list[pl.DataFrame]
    max_length: int
    runner: StageRunner


@dataclass(frozen=True)
class LogPass:
    """The inputs of a pass. `reader.read_log` documents them."""

    source_chunks: list[TableChunk]
    schema: LogSchema
    options: LogOptions
    truncation_mode: TruncationMode
    runner: StageRunner

    def assemble_log(self) -> AssembledLog:
        """Read the log, and read it again if it proves to have open episodes or censored waits."""
        log = self._run_pass()
        schema = self.schema
        if log.event_samples:
            rule = open_episodes.infer_open_episodes(
                log.event_samples, self._get_time_context(log), self._get_ungrouped_labels(log)
            )
            if rule is None:
                return log
            del log  # This frees its partitions before the next pass.
            return self._run_pass(
                rule, ExportCensoring() if self._may_have_waits and not rule.is_panel else None
            )
        if not (self._may_have_waits and log.has_truncation):
            return log

        timestamp = schema.timestamp or schema.deferred_timestamp
        timed_pass = replace(self, schema=replace(schema, timestamp=timestamp, deferred_timestamp=()))
        if not log.row_samples:
            del log
            return timed_pass.assemble_log()
        context = timed_pass._get_time_context(log)
        censoring = infer_export_censoring(pl.concat(log.row_samples), context, log.max_length, self.options)
        if censoring is None:
            return log
        del log
        return timed_pass._run_pass(export_censoring=censoring)

    @property
    def _may_have_waits(self) -> bool:
        """Whether the log has waiting times that are not its rewards, and that an estimate could use."""
        schema = self.schema
        return (
            schema.layout == "events"
            and self.truncation_mode == "continue"
            and bool(schema.timestamp or schema.deferred_timestamp)
            and not (schema.elapsed_unit or schema.features)
        )

    def _run_pass(
        self,
        open_episode_rule: OpenEpisodeRule | None = None,
        export_censoring: ExportCensoring | None = None,
    ) -> AssembledLog:
        """Read every row. The arguments are the attributes of `AssemblyConfig` that have the same names."""
        schema, runner = self.schema, self.runner
        parsed_chunks, all_summaries, vocabulary = self._parse_chunks()
        summaries = [summary for summary in all_summaries if summary.row_count]
        is_contiguous = are_episodes_contiguous(summaries)
        if _could_merge_episodes(schema, self.options, is_contiguous):
            _check_ids_across_files(schema, summaries)
        if not (vocabulary.has_termination_marker or self.truncation_mode == "end"):
            _check_termination_is_inferable(schema, self.options)
        config = self._configure_assembly(
            summaries, vocabulary, is_contiguous, open_episode_rule, export_censoring
        )

        if is_contiguous:
            partition_rows = partition_contiguous(parsed_chunks, summaries, vocabulary)
        else:
            # Every partition needs rows from every chunk, so the remaining stages run in this process.
            partition_rows = partition_by_id(parsed_chunks, summaries, vocabulary, runner.workers)
            runner = StageRunner(runner.workers, executor=None)
        del parsed_chunks  # This lets each chunk be freed as soon as no partition needs it.

        results = list(
            runner.run_stage("Assembling episodes", partial(assemble_episodes, config), partition_rows)
        )
        partition_summaries = [summary for _, summary in results]
        locate_log_row = partial(self._locate_row, all_summaries)
        findings = self._report_rows(config.row_checks, partition_summaries, locate_log_row)
        outcome_counts = [summary.outcome_counts for summary in partition_summaries]
        constant_sum = infer_constant_sum(outcome_counts, schema, locate_log_row)
        partitions = [load_partition for load_partition, summary in results if summary.step_count > 0]
        if not partitions:
            raise InputError(
                "The log has no steps: every episode has weight 0, or is truncated at its first row."
            )
        column_names = dict(zip(vocabulary.states.columns, schema.by + schema.state_names, strict=True))
        has_truncation = any(summary.truncated_count for summary in partition_summaries)
        return AssembledLog(
            partitions=partitions,
            vocabulary=vocabulary,
            states=vocabulary.states.rename(column_names),
            findings=findings,
            row_count=sum(summary.row_count for summary in summaries),
            has_censored_waits=config.adds_censored_waits and has_truncation,
            constant_sum=constant_sum,
            end_timestamp=config.end_timestamp,
            event_samples=[summary.event_sample for summary in partition_summaries if summary.event_sample],
            has_truncation=has_truncation,
            row_samples=[item.row_sample for item in partition_summaries if item.row_sample is not None],
            max_length=max(summary.max_length for summary in partition_summaries),
            runner=runner,
        )

    def _get_time_context(self, log: AssembledLog) -> TimeContext:
        schema = self.schema
        return TimeContext(
            end_timestamp=log.end_timestamp,
            has_dates=schema.has_dates,
            is_calendar=schema.has_dates or has_usual_name(schema.timestamp[0], "calendar_period"),
            is_simulation=any(has_usual_name(name, "simulated_episode") for name in schema.episode[-1:]),
        )

    def _get_ungrouped_labels(self, log: AssembledLog) -> pl.DataFrame:
        """Return the label of each `AssemblyConfig.ungrouped_code`."""
        schema = self.schema
        labels = log.vocabulary.states[:, len(schema.by) :]
        if schema.by:
            labels = labels[np.unique(_rank_rows(labels), return_index=True)[1]]
        labels.columns = list(schema.get_columns("state") or schema.state_names)
        return labels

    def _parse_chunks(self) -> tuple[list[Loader[ParsedChunk]], list[ChunkSummary], Vocabulary]:
        """Return the loader of each non-empty chunk, the summary of every chunk, and the vocabulary."""
        builder = VocabularyBuilder(self.schema)
        loaders: list[Loader[ParsedChunk]] = []
        summaries: list[ChunkSummary] = []
        first_summary = None
        task = partial(parse_chunk, self.schema)
        for load_chunk, (summary, labels) in self.runner.run_stage(
            "Reading", task, self.source_chunks.copy()
        ):
            summaries.append(summary)
            if summary.row_count == 0:
                continue
            builder.add_labels(labels)
            loaders.append(load_chunk)
            first_summary = first_summary or summary
            if summary.is_temporal_sort_key != first_summary.is_temporal_sort_key:
                raise InputError(
                    f"The columns of {format_argument('order', ','.join(self.schema.order))} hold times in "
                    f"some rows and plain numbers in others: compare {first_summary.locator(0)} with "
                    f"{summary.locator(0)}. Use one format for both."
                )
        if not loaders:
            where = self.schema.where
            reason = f" that satisfy {format_argument('where', where)}" if where else ", only a header"
            raise InputError(f"There are no rows in {describe_source(self.source_chunks)}{reason}.")
        return loaders, summaries, builder.build_vocabulary()

    def _configure_assembly(
        self,
        summaries: list[ChunkSummary],
        vocabulary: Vocabulary,
        is_contiguous: bool,
        open_episode_rule: OpenEpisodeRule | None,
        export_censoring: ExportCensoring | None,
    ) -> AssemblyConfig:
        schema, states = self.schema, vocabulary.states
        end_timestamp = max(summary.latest_timestamp for summary in summaries)
        if (as_of := self.options.as_of) is not None:
            date_format = schema.date_formats[schema.timestamp[-1]]
            end_timestamp = parse_end_timestamp(as_of, end_timestamp, schema.elapsed_unit, date_format)

        *chunk_offsets, row_count = accumulate((summary.row_count for summary in summaries), initial=0)
        file_starts: dict[str, tuple[int, tuple[float, ...]]] = {}
        for offset, summary in zip(chunk_offsets, summaries, strict=True):
            for start in summary.file_starts:
                file_starts.setdefault(start.name, (offset + start.row_index, start.key[:1]))
        file_offsets, first_ids = zip(*file_starts.values(), strict=True)

        may_have_open_episodes = (
            schema.layout == "events"
            and not (schema.has_end_flag or self.options.complete == "" or self.truncation_mode == "end")
            and open_episode_rule is None
            and not schema.outcome  # An episode that has an outcome is finished.
        )
        return AssemblyConfig(
            schema=schema,
            state_group=_rank_rows(states[:, : len(schema.by)]) if schema.by else None,
            is_contiguous=is_contiguous,
            truncation_mode=self.truncation_mode,
            end_timestamp=end_timestamp,
            ungrouped_code=_rank_rows(states[:, len(schema.by) :]) if schema.by else np.arange(states.height),
            file_offsets=np.array(file_offsets),
            files_share_first_id=len(set(first_ids)) < len(first_ids),
            row_checks=self._select_row_checks(),
            event_sample_fraction=open_episodes.SAMPLED_EVENT_COUNT / row_count
            if may_have_open_episodes
            else 0,
            open_episode_rule=open_episode_rule,
            marks_termination=vocabulary.has_termination_marker
            or vocabulary.inferred_terminal_states.height > 0,
            row_sample_fraction=SAMPLED_ROW_COUNT / row_count * self._may_have_waits,
            export_censoring=export_censoring,
        )

    def _select_row_checks(self) -> tuple[RowCheck, ...]:
        schema = self.schema
        checks = [
            check
            for name, role in ROLES.items()
            if name in schema.inferred_roles
            for check in role.row_checks
        ]
        # The id of a person is the same in every file, and `order=''` declares that episodes span files.
        if IDS_RESTART_IN_FILES in checks and (
            self.options.order == "" or has_usual_name(schema.episode[0], "cluster")
        ):
            checks.remove(IDS_RESTART_IN_FILES)
        return (*checks, GROUP_CHANGES_IN_EPISODE)

    def _locate_row(self, chunk_summaries: list[ChunkSummary], row_index: int) -> str:
        for chunk, summary in zip(self.source_chunks, chunk_summaries, strict=True):
            if row_index < summary.row_count:
                return locate_row(chunk, self.schema, summary, row_index)
            row_index -= summary.row_count
        raise IndexError(row_index)

    def _report_rows(
        self, checks: tuple[RowCheck, ...], summaries: list[PartitionSummary], locate_log_row: RowDescriber
    ) -> tuple[Finding, ...]:
        """Return the findings about the rows, or raise `InputError` if a row fails one of `checks`."""
        # Overlapping files also fail the check for restarted ids, whose advice would count their rows twice.
        has_overlap = any(
            {"overlap", "unordered-overlap"} & summary.anomalies.keys() for summary in summaries
        )
        failures = [failure for summary in summaries for failure in summary.failed_rows.items()]
        if failures and not has_overlap:
            check_index, row_index = min(failures)
            raise InputError(checks[check_index].format_error(self.schema, locate_log_row(row_index)))
        return report_anomalies([summary.anomalies for summary in summaries], locate_log_row)


def _rank_rows(labels: pl.DataFrame) -> IntArray:
    """Return the dense rank of each row of `labels`, starting from 0."""
    return labels.to_struct().rank("dense").to_numpy().astype(np.int32) - 1


def _check_termination_is_inferable(schema: LogSchema, options: LogOptions) -> None:
    """Raise `InputError` for transitions between features, in a log that marks no termination."""
    if (
        schema.features
        and schema.next_state
        and not (schema.episode and (schema.truncated or options.outcome))
    ):
        raise InputError(
            "No row marks the end of an episode, and a terminal state cannot be inferred from `features`. "
            "Specify the condition with `terminated`. If every episode is finished at its last row, use "
            "`complete='true'`. If none is, use `complete='false'`."
        )


def _could_merge_episodes(schema: LogSchema, options: LogOptions, is_contiguous: bool) -> bool:
    """Return whether different episodes that have the same id would be read as one."""
    if not schema.episode or schema.by or schema.duplicates:
        return False
    if schema.order:
        return True
    has_end_markers = bool(schema.terminated or schema.next_state)
    is_merge_requested = options.order == ""
    return not (is_contiguous or has_end_markers or is_merge_requested)


def _check_ids_across_files(schema: LogSchema, summaries: list[ChunkSummary]) -> None:
    """Raise `InputError` if two files start with the same episode id and sort keys.

    Such files probably number their episodes independently.
    """
    first_key_by_file: dict[str, tuple[float, ...]] = {}
    for summary in summaries:
        for start in summary.file_starts:
            first_key_by_file.setdefault(start.name, start.key)

    file_by_first_key: dict[tuple[float, ...], str] = {}
    for file_name, first_key in first_key_by_file.items():
        if first_key in file_by_first_key:
            with_file_column = format_argument("episode", ",".join(["file", *schema.episode]))
            raise InputError(
                f"{file_by_first_key[first_key]} and {file_name} start with the same episode id, and no "
                "order column distinguishes their rows. If each file numbers its own episodes, use "
                f"{with_file_column}. If episodes continue from file to file, use `order=''`."
                + (" If the files overlap, use `duplicates='drop'`." if schema.order else "")
            )
        file_by_first_key[first_key] = file_name


def describe_source(source_chunks: list[TableChunk]) -> str:
    """Return the name of the first file, and the number of other files."""
    first_name, *other_names = dict.fromkeys(
        file.name for chunk in source_chunks for file in chunk.locator.files
    )
    if not other_names:
        return first_name
    return f"{first_name} and {format_count(len(other_names), 'more file')}"
