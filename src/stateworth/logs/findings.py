"""Findings and errors about the rows and labels of a log."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import polars as pl

from stateworth.errors import InputError
from stateworth.logs.anomalies import AnomalyCounts, AnomalyKind
from stateworth.messages import format_count, format_list
from stateworth.results.base import Finding
from stateworth.tables.labels import normalize_labels

type RowDescriber = Callable[[int], str]  # Returns the location of a row, given its index in the log.


class _FindingTemplate(NamedTuple):
    message: str  # A format string with the fields `rows`, such as "3 rows", and `location`.
    advice: str


# With these anomalies, no estimate would be valid.
_ERROR_TEMPLATES: dict[AnomalyKind, str] = {
    "uneven-weight": (
        "The weight changes within an episode, in {location}. A weight is the number of times that a whole "
        "episode occurred. If the column has another meaning, use `weight=''`."
    ),
    "uneven-cluster": (
        "The cluster changes within an episode, in {location}. Set `cluster` to a column that is constant in "
        "each episode, or use `cluster=''` to treat the episodes as independent."
    ),
    "overlap": (
        "The files appear to overlap: {location} is identical to a row of the same episode in another file. "
        "To read such rows once, use `duplicates='drop'`. If each file numbers its own episodes, add the "
        "column 'file' to `episode`. If both rows are real steps, use `duplicates='keep'`."
    ),
    "unordered-overlap": (
        "The files appear to overlap: the rows of the episode in {location} are identical to its rows in an "
        "earlier file. To read such rows once, add a step or time column as `order` and use "
        "`duplicates='drop'`, or remove the copies. If each file numbers its own episodes, add the column "
        "'file' to `episode`. If the rows are real steps, use `duplicates='keep'`."
    ),
    "third-player": (
        "`player` has more than two values in the episode of {location}, but a game must have two players. "
        "Set `player` to the column of the side or team, and exclude rows of neither side with `where`."
    ),
    "no-next-player": (
        "The player to move in the next state of {location} is unknown, because no row continues that "
        "episode. Give that player in a column named 'next_' followed by the name of `player`, or specify "
        "`episode` and `order`."
    ),
    "end-before-start": (
        "The end time is before the start time in {location}. Correct it, or use `end_time=''` to ignore the "
        "end times."
    ),
    "backward-time": (
        "Time runs backward after {location}, so the elapsed time would be negative. "
        "Set `order` to the time column."
    ),
}
_FINDING_TEMPLATES: dict[AnomalyKind, _FindingTemplate] = {
    "duplicates": _FindingTemplate(
        "Duplicates: {rows} identical to an earlier row of the same episode, first in {location}. "
        "All were kept.",
        "If the export duplicated them, use `duplicates='drop'`.",
    ),
    "dropped-duplicates": _FindingTemplate(
        "Duplicates: {rows} identical to an earlier row of the same episode, first in {location}. "
        "They were dropped.",
        "To read them as steps, use `duplicates='keep'`.",
    ),
    "open-episodes": _FindingTemplate(
        "Open episodes: the log has no end flag, and {rows} where an episode stops in a non-final state near "
        "the end of the log, first in {location}. Those episodes were read as truncated.",
        "To specify which episodes are finished, use `complete`. If all are, use `complete='true'`.",
    ),
    "ties": _FindingTemplate(
        "Ties: {rows} with the same order value as the previous row, first in {location}. "
        "Tied rows were kept in file order.",
        "If that is not the true order, add a column that breaks ties, as in `order='time,step'`. "
        "If several files use the same ids for different episodes, add the column 'file' to `episode`.",
    ),
    "broken-chain": _FindingTemplate(
        "Mismatched next states: {rows} whose next state is not the state of the episode's next row, "
        "first in {location}. The next states were used as written.",
        "Check `episode` and `order`, and whether rows are missing.",
    ),
    "after-end": _FindingTemplate(
        "Reused episode ids: {rows} with the id of an episode that had already ended, first in {location}. "
        "Each started a new episode.",
        "If ids should not be reused, check `episode`, `order`, `terminated` and `truncated`.",
    ),
    "shared-id": _FindingTemplate(
        "Episode ids in more than one group: {rows} where an id continues in another group, "
        "first in {location}. Each group was read as a separate log.",
        "If the column changes during an episode, add it to `state` instead of `by`.",
    ),
    "imputed-player": _FindingTemplate(
        "Unknown next players: {rows} at the end of a truncated episode, first in {location}. Whether the "
        "player changed there was imputed from the frequency of a change in similar transitions.",
        "Give the next player in a column named 'next_' followed by the name of `player`.",
    ),
    "unused-reward": _FindingTemplate(
        "Unused rewards: {rows} with a reward at the end of a truncated episode, first in {location}. The "
        "next state is unknown, so the state's estimated value replaces that reward and all later ones.",
        "To include these rewards, add a next-state column, or use `cut_off='end'`.",
    ),
}

_SINGLE_LETTER_PATTERN = r"^\pL?$"  # It also matches the empty string.


def report_anomalies(partition_counts: list[AnomalyCounts], locate_row: RowDescriber) -> tuple[Finding, ...]:
    """Return one finding for each kind of anomaly in the log.

    Args:
        partition_counts: The anomalies of each partition.
        locate_row: Describes the location of a row, given its index in the log.

    Raises:
        InputError: If an anomaly leaves no valid estimate, such as a weight that changes within an episode.
    """
    findings = []
    for kind in [*_ERROR_TEMPLATES, *_FINDING_TEMPLATES]:
        counts = [anomalies[kind] for anomalies in partition_counts if kind in anomalies]
        if not counts:
            continue
        location = locate_row(min(count.first_row_index for count in counts))
        if kind in _ERROR_TEMPLATES:
            raise InputError(_ERROR_TEMPLATES[kind].format(location=location))
        template = _FINDING_TEMPLATES[kind]
        row_count = sum(count.row_count for count in counts)
        message = template.message.format(rows=format_count(row_count, "row"), location=location)
        findings.append(Finding(kind, message, template.advice, row_count))
    return tuple(findings)


def find_similar_labels(states: pl.DataFrame) -> Iterator[Finding]:
    """Yield a finding for each text column of `states` with labels that differ only in formatting.

    The labels "1" and "1.0" are separate states, which is probably a mistake. Single letters are exempt,
    because "a" and "A" are often meant to differ.
    """
    for column in states:
        if column.dtype != pl.String:
            continue
        labels = column.alias("label").unique(maintain_order=True)
        normalized = normalize_labels(labels).str.normalize("NFKC").str.to_lowercase().str.strip_chars(". ")
        similar = labels.filter(normalized.is_duplicated() & ~normalized.str.contains(_SINGLE_LETTER_PATTERN))
        if not similar.is_empty():
            yield Finding(
                "similar-labels",
                f"Labels of {column.name!r} differ only in case or formatting, and were read as separate "
                f"states: {format_list(map(repr, similar))}.",
                "If they are the same state, spell them identically.",
                len(similar),
            )
