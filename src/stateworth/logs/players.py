"""The steps of a two-player game after which the other player moves."""

from dataclasses import replace

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.logs.anomalies import AnomalyMasks
from stateworth.logs.rows import PartitionRows, find_run_starts
from stateworth.logs.schema import LogSchema

# With no episode column, more chain breaks than this fraction of the steps mean that the rows are shuffled.
_MAX_CHAIN_BREAK_FRACTION = 0.25


def link_players(
    rows: PartitionRows, is_episode_end: BoolArray, schema: LogSchema
) -> tuple[PartitionRows, AnomalyMasks]:
    """Set `changes_player` in the linked `rows` of a partition, and find the anomalies in their players.

    The next player is in the row's next-player cell or, if that is absent or empty, in the episode's next
    row. The last transition of a truncated episode may have neither. Dropping that transition would
    overestimate the probability of termination, so its change of player is imputed.
    """
    assert rows.player_id is not None
    masks: AnomalyMasks = {}
    if schema.episode:
        masks["third-player"] = _find_third_players(rows.player_id, is_episode_end)

    changes_player = (rows.player_id != np.roll(rows.player_id, -1)) & ~is_episode_end
    is_known = ~is_episode_end
    if rows.changes_player is not None and rows.has_next_player is not None:
        is_logged = rows.has_next_player & ~rows.terminated
        changes_player = np.where(is_logged, rows.changes_player, changes_player)
        is_known |= is_logged
    is_unknown = ~(is_known | rows.terminated)
    if schema.next_state and is_unknown.any():
        is_shuffled = not schema.episode and is_unknown.mean() > _MAX_CHAIN_BREAK_FRACTION
        if is_shuffled or not is_known.any():
            masks["no-next-player"] = is_unknown
        else:
            probability = _estimate_change_probability(rows, changes_player, is_known)[is_unknown]
            assert rows.next_state is not None
            order = np.lexsort([rows.next_state[is_unknown], rows.state[is_unknown]])
            # Systematic sampling gives each pair of states its expected number of changes, up to rounding.
            change_counts = np.floor(probability[order].cumsum() + 0.5)
            changes_player[np.flatnonzero(is_unknown)[order]] = np.diff(change_counts, prepend=0) > 0
            masks["imputed-player"] = is_unknown.copy()
            masks["imputed-player"][is_unknown] = (probability > 0) & (probability < 1)
    return replace(rows, changes_player=changes_player), masks


def _find_third_players(player_id: IntArray, is_episode_end: BoolArray) -> BoolArray:
    """Return whether each row's player has neither the smallest nor the largest id in its episode."""
    first_rows = find_run_starts(is_episode_end)
    lengths = np.diff(first_rows, append=len(player_id))
    min_id, max_id = (
        np.repeat(extreme.reduceat(player_id, first_rows), lengths) for extreme in (np.minimum, np.maximum)
    )
    return (player_id != min_id) & (player_id != max_id)


def _estimate_change_probability(
    rows: PartitionRows, changes_player: BoolArray, is_known: BoolArray
) -> FloatArray:
    """Return, for each row, the frequency of a change of player among the similar rows where `is_known`.

    Those are the rows with the same state and next state, or else the same next state, or else all rows.
    """
    weight = is_known * (1.0 if rows.weight is None else rows.weight)
    steps = pl.DataFrame(
        {"state": rows.state, "next": rows.next_state, "weight": weight, "change": weight * changes_player}
    )
    frequency = (pl.sum("change") / pl.sum("weight")).fill_nan(None)
    probability = pl.coalesce(frequency.over("state", "next"), frequency.over("next"), frequency, 1.0)
    return steps.select(probability).to_series().to_numpy()
