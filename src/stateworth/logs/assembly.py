"""Assembly of the rows of a partition into episodes: sorting, splitting, and linking to next states."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BitsArray, BoolArray, IntArray
from stateworth.episodes import Episodes, TruncationMode
from stateworth.logs.anomalies import (
    AnomalyCounts,
    AnomalyMasks,
    count_anomalies,
    find_copied_episodes,
    find_inconsistent_rows,
    find_repeated_rows,
)
from stateworth.logs.export_censoring import ExportCensoring, add_waits, get_times, sample_linked_rows
from stateworth.logs.open_episodes import EventSample, OpenEpisodeRule, sample_events
from stateworth.logs.outcomes import OutcomeCounts, add_outcomes
from stateworth.logs.pipeline import Loader
from stateworth.logs.players import link_players
from stateworth.logs.row_checks import RowCheck, SortedRows
from stateworth.logs.rows import NO_CLUSTER, PartitionRows, find_run_ends, find_run_starts, shift_to_next_row
from stateworth.logs.schema import LogSchema
from stateworth.logs.sorting import sort_rows
from stateworth.logs.timestamps import get_microseconds_per_unit
from stateworth.runtime.rng import hash_integer_pairs


class AssemblyConfig(NamedTuple):
    """The settings that are common to all partitions of a log.

    Attributes:
        schema: The schema of the log.
        state_group: The group of each state, as an integer. It is None if the log has no groups.
        is_contiguous: Whether the rows of every episode are consecutive in the log. The episodes then keep
            their order. Otherwise they are sorted by id.
        truncation_mode: With "end", the last event of a truncated episode is a terminated step.
        end_timestamp: The time at which observation ended, in microseconds, if the rows have timestamps.
        ungrouped_code: For each state code, a code that ignores the group columns.
        file_offsets: The index in the log of the first row of each file.
        files_share_first_id: Whether two files start with the same episode id.
        row_checks: The checks that the rows must pass.
        event_sample_fraction: The fraction of the events to sample for `open_episodes`, or 0 for no sample.
        open_episode_rule: Identifies the truncated episodes of a log with no end flag.
        marks_termination: Whether the log has an end flag, an empty next state or a terminal state label.
        row_sample_fraction: The fraction of the rows to sample for `export_censoring`, or 0 for no sample.
        export_censoring: Set if the reward is not the elapsed time, and `end_timestamp` truncated episodes.
    """

    schema: LogSchema
    state_group: IntArray | None
    is_contiguous: bool
    truncation_mode: TruncationMode
    end_timestamp: float
    ungrouped_code: IntArray
    file_offsets: IntArray
    files_share_first_id: bool
    row_checks: tuple[RowCheck, ...]
    event_sample_fraction: float
    open_episode_rule: OpenEpisodeRule | None
    marks_termination: bool
    row_sample_fraction: float
    export_censoring: ExportCensoring | None

    @property
    def adds_censored_waits(self) -> bool:
        """Whether a truncated episode ends with a self-transition that lasts until `end_timestamp`."""
        has_waits = bool(self.schema.elapsed_unit) or self.export_censoring is not None
        return has_waits and self.truncation_mode == "continue"


class Partition(NamedTuple):
    """Whole episodes, and the rows of the log that they came from.

    In a log of events, the last row of a truncated episode is a *truncation row*. Its next state is unknown,
    so it is not a step: it only provides the next state of the step before it. There are no truncation rows
    if `AssemblyConfig.adds_censored_waits` is true.

    Attributes:
        episodes: The episodes.
        step_row_index: For each step, the index of its row in the log. Consecutive indices are a range.
        truncation_row_index: The index in the log of each truncation row that follows a step.
        truncated_step_index: For each of those rows, the index in `episodes` of the step that leads to it.
    """

    episodes: Episodes
    step_row_index: IntArray | range
    truncation_row_index: IntArray
    truncated_step_index: IntArray


class PartitionSummary(NamedTuple):
    """What the reader needs to know about a partition.

    Attributes:
        step_count: The number of steps.
        truncated_count: The number of truncated episodes, including those with one row and so no step.
        anomalies: The anomalies in the rows.
        failed_rows: For the index of each row check that failed, the index in the log of its first row.
        event_sample: The events that `AssemblyConfig.event_sample_fraction` requests.
        outcome_counts: The properties of the outcomes.
        row_sample: The rows that `AssemblyConfig.row_sample_fraction` requests, if their times were parsed.
        max_length: The number of rows of the longest episode, if the partition has times. Otherwise it is 0.
    """

    step_count: int
    truncated_count: int
    anomalies: AnomalyCounts
    failed_rows: dict[int, int]
    event_sample: EventSample | None
    outcome_counts: OutcomeCounts
    row_sample: pl.DataFrame | None
    max_length: int


def assemble_episodes(
    config: AssemblyConfig, load_rows: Loader[PartitionRows]
) -> tuple[Partition, PartitionSummary]:
    """Assemble the rows that `load_rows` returns into episodes. This is a task for `StageRunner`."""
    schema = config.schema
    rows, is_id_end, is_reordered = sort_rows(load_rows(), config.state_group, config.is_contiguous)
    file_index = _find_file_indices(rows, config)
    masks = find_repeated_rows(rows, is_id_end, file_index, schema)
    masks |= find_copied_episodes(rows, is_id_end, file_index, schema)
    anomalies: AnomalyCounts = {}
    if schema.duplicates == "drop" and (is_duplicate := masks.get("duplicates")) is not None:
        anomalies = count_anomalies({"dropped-duplicates": is_duplicate}, rows.row_index)
        id_index = np.cumsum(is_id_end) - is_id_end
        rows, is_id_end, is_reordered = (
            rows.select_rows(~is_duplicate),
            find_run_ends(id_index[~is_duplicate]),
            True,
        )
        masks = find_repeated_rows(rows, is_id_end, None, schema)
    failed_rows = _run_row_checks(rows, is_id_end, config)

    event_sample = None
    if config.event_sample_fraction and rows.timestamp is not None:
        state = config.ungrouped_code[rows.state] if schema.by else rows.state
        event_sample = sample_events(state, rows.timestamp, is_id_end, config.event_sample_fraction)
    if (is_open := _find_open_episodes(rows, is_id_end, config)) is not None:
        rows = replace(rows, truncated=is_open)
        masks["open-episodes"] = is_open

    is_episode_end = is_id_end | rows.terminated | rows.truncated
    if schema.next_state:
        rows, is_episode_end, link_masks = _link_transitions(rows, is_episode_end, config)
    else:
        rows, link_masks = _link_events(rows, is_episode_end, config)
    masks |= link_masks | find_inconsistent_rows(rows, is_id_end, is_episode_end, schema)
    if schema.player:
        rows, player_masks = link_players(rows, is_episode_end, schema)
        masks |= player_masks
    anomalies |= count_anomalies(masks, rows.row_index)
    outcome_counts: OutcomeCounts = {}
    if schema.outcome:
        rows, outcome_counts = add_outcomes(rows, is_episode_end, config.truncation_mode)

    row_sample, max_length = None, 0
    if config.export_censoring is not None:
        if rule := config.open_episode_rule:
            is_abandoned = rows.terminated & ~rule.is_final_state[config.ungrouped_code[rows.state]]
            # An episode that stops in a non-final state counts as terminated only after this wait.
            rows = replace(rows, wait=is_abandoned * (config.end_timestamp - rule.min_timestamp))
        rows = add_waits(rows, is_episode_end, is_id_end, config.end_timestamp, config.export_censoring)
    elif config.row_sample_fraction and (time := get_times(rows, schema)) is not None:
        row_sample = sample_linked_rows(rows, time, is_episode_end, config.row_sample_fraction)
        max_length = int(np.diff(np.flatnonzero(is_episode_end), prepend=-1).max())

    is_truncation = is_episode_end & ~rows.terminated
    truncated_count = int(
        np.count_nonzero(is_truncation if rows.weight is None else rows.weight[is_truncation])
    )
    partition = _build_partition(rows, is_episode_end, config)
    step_count = len(partition.step_row_index)
    if not is_reordered and step_count == len(rows):
        # A range saves 8 bytes for each step.
        partition = partition._replace(step_row_index=range(rows.row_index[0], rows.row_index[-1] + 1))
    return partition, PartitionSummary(
        step_count,
        truncated_count,
        anomalies,
        failed_rows,
        event_sample,
        outcome_counts,
        row_sample,
        max_length,
    )


def _find_file_indices(rows: PartitionRows, config: AssemblyConfig) -> IntArray | None:
    if len(config.file_offsets) == 1:
        return None
    return np.searchsorted(config.file_offsets, rows.row_index, side="right") - 1


def _run_row_checks(rows: PartitionRows, is_id_end: BoolArray, config: AssemblyConfig) -> dict[int, int]:
    """Return `PartitionSummary.failed_rows`."""
    data = SortedRows(
        rows=rows,
        schema=config.schema,
        is_id_end=is_id_end,
        group=None if config.state_group is None else config.state_group[rows.state],
        ungrouped_code=config.ungrouped_code,
        file_index=_find_file_indices(rows, config),
        files_share_first_id=config.files_share_first_id,
    )
    return {
        check_index: int(rows.row_index[positions].min())
        for check_index, check in enumerate(config.row_checks)
        if (positions := check.find_rows(data)) is not None and len(positions)
    }


def _find_open_episodes(
    rows: PartitionRows, is_id_end: BoolArray, config: AssemblyConfig
) -> BoolArray | None:
    """Return the last rows of the episodes that are inferred to be truncated, or None if no rule applies."""
    is_open = None
    if rows.end_timestamp is not None and not config.schema.has_end_flag and config.truncation_mode != "end":
        is_open = is_id_end & np.isnan(rows.end_timestamp)
        if is_open.sum() == is_id_end.sum():  # The last event of an episode is evidently given no end time.
            is_open = None
    if (rule := config.open_episode_rule) and rows.timestamp is not None:
        is_final = rule.is_final_state[config.ungrouped_code[rows.state]]
        is_stopped_early = is_id_end & ~is_final & (rows.timestamp >= rule.min_timestamp)
        is_open = is_stopped_early if is_open is None else is_open | is_stopped_early
    return is_open


def _link_transitions(
    rows: PartitionRows, is_episode_end: BoolArray, config: AssemblyConfig
) -> tuple[PartitionRows, BoolArray, AnomalyMasks]:
    """End an episode at each terminal next state and, if there is no episode column, at each chain break.

    A chain break is a row whose next state is not the state of the next row.

    Returns:
        The rows, with `terminated` completed and a valid code in every `next_state`; the updated
        `is_episode_end`; and the chain breaks within episodes.
    """
    assert rows.next_state is not None
    schema = config.schema
    state_key, next_state_key = rows.get_transition_keys()
    is_chain_break = next_state_key != np.roll(state_key, -1)
    terminated = rows.terminated | (rows.next_state < 0)
    is_episode_end = is_episode_end | terminated
    if not schema.episode:
        is_episode_end |= is_chain_break
    if schema.is_count_table and rows.weight is not None:
        is_episode_end |= find_run_ends(rows.weight)
    if rows.complete is not None:
        terminated |= is_episode_end & rows.complete
    if (schema.features or (schema.outcome and schema.episode)) and not config.marks_termination:
        # An outcome or a `truncated` flag implies that the other episodes are finished.
        terminated |= is_episode_end & ~rows.truncated
    rows = replace(rows, terminated=terminated, next_state=np.maximum(rows.next_state, 0))
    return rows, is_episode_end, {"broken-chain": is_chain_break & ~is_episode_end}


def _link_events(
    rows: PartitionRows, is_episode_end: BoolArray, config: AssemblyConfig
) -> tuple[PartitionRows, AnomalyMasks]:
    """Link each event to the next row. The last event of an episode terminates it, unless a flag says not.

    Returns:
        The rows, with `next_state`, `terminated` and `reward` completed, and the anomalies in their rewards.
    """
    schema = config.schema
    if config.truncation_mode == "end":
        terminated = is_episode_end
    elif rows.complete is not None:
        terminated = rows.terminated | (is_episode_end & rows.complete)
    elif schema.terminated:
        terminated = rows.terminated
    else:
        terminated = is_episode_end & ~rows.truncated
    next_state = np.roll(rows.state, -1)
    rows = replace(rows, next_state=next_state, terminated=terminated)
    if rows.timestamp is None or not schema.elapsed_unit:
        return rows, {"unused-reward": is_episode_end & ~terminated & (rows.reward != 0)}

    microseconds_per_unit = get_microseconds_per_unit(schema.elapsed_unit)
    elapsed = np.where(is_episode_end, 0.0, np.diff(rows.timestamp, append=0) / microseconds_per_unit)
    masks: AnomalyMasks = {}
    if rows.end_timestamp is not None:
        masks["end-before-start"] = rows.end_timestamp < rows.timestamp
        start_rows = find_run_starts(is_episode_end)
        episode_end = np.fmax.reduceat(np.fmax(rows.end_timestamp, rows.timestamp), start_rows)
        elapsed[is_episode_end] = (episode_end - rows.timestamp[is_episode_end]) / microseconds_per_unit
    if config.adds_censored_waits:
        censored_rows = np.flatnonzero(is_episode_end & ~terminated)
        next_state[censored_rows] = rows.state[censored_rows]
        elapsed[censored_rows] = (
            config.end_timestamp - rows.timestamp[censored_rows]
        ) / microseconds_per_unit
    reward = 0 - elapsed if schema.is_elapsed_cost else elapsed  # Negation would turn 0.0 into -0.0.
    return replace(rows, reward=reward), masks | {"backward-time": elapsed < 0}


def _build_partition(rows: PartitionRows, is_episode_end: BoolArray, config: AssemblyConfig) -> Partition:
    """Return the episodes of the linked `rows`, without truncation rows and episodes of weight 0."""
    id_hash = _hash_episode_ids(rows, is_episode_end)
    cluster_hash = _hash_cluster_ids(rows, is_episode_end, id_hash)
    is_every_row_linked = config.schema.next_state or config.adds_censored_waits
    is_truncation_row = (
        np.zeros(len(rows), bool) if is_every_row_linked else is_episode_end & ~rows.terminated
    )
    is_step = ~is_truncation_row
    if rows.weight is not None:
        is_step &= rows.weight != 0

    truncation_row_index: IntArray = np.empty(0, int)
    truncated_step_index: IntArray = np.empty(0, int)
    if not is_step.all():
        precedes_truncation_row = is_step & ~is_episode_end & np.roll(is_truncation_row, -1)
        truncation_row_index = rows.row_index[shift_to_next_row(precedes_truncation_row)]
        truncated_step_index = np.flatnonzero(precedes_truncation_row[is_step])
        # An episode has no steps at all if its first row is not one.
        is_episode_start = shift_to_next_row(is_episode_end)
        has_steps = is_step[is_episode_start]
        id_hash = id_hash[has_steps]
        cluster_hash = None if cluster_hash is None else cluster_hash[has_steps]
        is_episode_end = (is_episode_end | precedes_truncation_row)[is_step]
        rows = rows.select_rows(is_step)

    assert rows.reward is not None and rows.next_state is not None  # Linking has completed both.
    offsets = np.concatenate([[0], np.flatnonzero(is_episode_end) + 1])
    episodes = Episodes(
        state=rows.state,
        reward=rows.reward,
        next_state=rows.next_state,
        terminated=rows.terminated,
        offsets=offsets,
        action=rows.action,
        propensity=rows.propensity,
        weight=None if rows.weight is None else rows.weight[offsets[:-1]],
        id_hash=id_hash,
        cluster_hash=cluster_hash,
        changes_player=rows.changes_player,
        wait=rows.wait,
        follow_up=rows.follow_up,
    )
    return Partition(episodes, rows.row_index, truncation_row_index, truncated_step_index)


def _hash_cluster_ids(rows: PartitionRows, is_episode_end: BoolArray, id_hash: BitsArray) -> BitsArray | None:
    """Return a hash of each episode's cluster id. An episode with no cluster id is a cluster of its own.

    If the rows of an episode have several inferred cluster ids, the largest is used.
    """
    if rows.cluster_id is None:
        return None
    cluster_id = np.maximum.reduceat(rows.cluster_id, find_run_starts(is_episode_end))
    return np.where(
        cluster_id == NO_CLUSTER, ~id_hash, hash_integer_pairs(cluster_id, np.zeros_like(cluster_id))
    )


def _hash_episode_ids(rows: PartitionRows, is_episode_end: BoolArray) -> BitsArray:
    """Return a hash for each episode, of its id and the number of earlier episodes with that id.

    In a log with no ids, the index of the episode's first row serves as its id.
    """
    start_indices = find_run_starts(is_episode_end)
    ids = (rows.row_index if rows.episode_id is None else rows.episode_id)[start_indices]
    episode_index = np.arange(len(ids))
    is_new_id = shift_to_next_row(find_run_ends(ids))
    first_index_with_id = np.maximum.accumulate(np.where(is_new_id, episode_index, 0))
    return hash_integer_pairs(ids, episode_index - first_index_with_id)
