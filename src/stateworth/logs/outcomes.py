"""The outcome of each episode, which is repeated on its rows and is a reward of its last step only."""

from dataclasses import replace
from typing import Literal

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.episodes import TruncationMode
from stateworth.errors import InputError
from stateworth.logs.anomalies import AnomalyCount, count_anomalies
from stateworth.logs.findings import RowDescriber
from stateworth.logs.rows import PartitionRows, find_run_starts
from stateworth.logs.schema import LogSchema
from stateworth.messages import format_argument

# The properties of rows from which `infer_constant_sum` validates the outcomes of the whole log:
#   uneven: The outcome differs from that of another row of the same episode and player.
#   missing: The row terminates an episode, and its player has no outcome.
#   missing_in_ended_game: The same with players, if every episode is treated as terminated.
#   zero_sum, unit_sum, other_sum: The row ends an episode whose two outcomes sum to 0, 1 or another number.
#   unpaired: The row terminates an episode of two players, in which only one of them has an outcome.
#   score: The outcome is outside [0, 1], so it is not a win flag.
#   fraction: The outcome is strictly between 0 and 1, as the draw of a win flag is.
type OutcomeProperty = Literal[
    "uneven",
    "missing",
    "missing_in_ended_game",
    "zero_sum",
    "unit_sum",
    "other_sum",
    "unpaired",
    "score",
    "fraction",
]
type OutcomeCounts = dict[OutcomeProperty, AnomalyCount]

_SUM_TOLERANCE = 1e-6  # Outcomes such as 0.3 and 0.7 may be stored in single precision.


def add_outcomes(
    rows: PartitionRows, is_episode_end: BoolArray, truncation_mode: TruncationMode
) -> tuple[PartitionRows, OutcomeCounts]:
    """Add the outcome of each terminated episode to the reward of its last row.

    Args:
        rows: The linked rows of a partition, with outcomes. With players, the outcome of the last row's
            player is added.
        is_episode_end: Whether each row is the last of its episode.
        truncation_mode: With "end", a truncated episode receives its outcome too, if it has one.
    """
    assert rows.outcome is not None and rows.reward is not None
    first_rows, last_rows = find_run_starts(is_episode_end), np.flatnonzero(is_episode_end)
    lengths = last_rows - first_rows + 1
    is_last_player = np.ones(len(rows), bool)
    if rows.player_id is not None:
        is_last_player = rows.player_id == np.repeat(rows.player_id[last_rows], lengths)
    outcome, opponent_outcome = (
        np.fmax.reduceat(np.where(mask, rows.outcome, np.nan), first_rows)
        for mask in (is_last_player, ~is_last_player)
    )
    expected = np.where(is_last_player, np.repeat(outcome, lengths), np.repeat(opponent_outcome, lengths))
    counts: OutcomeCounts = count_anomalies({"uneven": rows.outcome < expected}, rows.row_index)

    is_finished = rows.terminated[last_rows] | (truncation_mode == "end")
    masks: dict[OutcomeProperty, BoolArray] = {"missing": np.isnan(outcome) & (truncation_mode != "end")}
    if rows.player_id is not None:
        masks["missing_in_ended_game"] = np.isnan(outcome) & (truncation_mode == "end")
        has_opponent = np.logical_or.reduceat(~is_last_player, first_rows)
        masks |= _classify_outcome_pairs(outcome, opponent_outcome, has_opponent)
    masks = {name: mask & is_finished for name, mask in masks.items()}
    counts |= count_anomalies(masks, rows.row_index[last_rows])

    reward = rows.reward.copy()
    finished_rows: IntArray = last_rows[is_finished]
    reward[finished_rows] += np.nan_to_num(outcome[is_finished])
    return replace(rows, reward=reward), counts


def _classify_outcome_pairs(
    outcome: FloatArray, opponent_outcome: FloatArray, has_opponent: BoolArray
) -> dict[OutcomeProperty, BoolArray]:
    total = outcome + opponent_outcome
    is_zero_sum, is_unit_sum = abs(total) < _SUM_TOLERANCE, abs(total - 1) < _SUM_TOLERANCE
    return {
        "zero_sum": is_zero_sum,
        "unit_sum": is_unit_sum,
        "other_sum": ~(np.isnan(total) | is_zero_sum | is_unit_sum),
        "unpaired": has_opponent & np.isnan(opponent_outcome),
        "score": (outcome < 0) | (outcome > 1),
        "fraction": (outcome > 0) & (outcome < 1),
    }


def infer_constant_sum(
    partition_counts: list[OutcomeCounts], schema: LogSchema, locate_row: RowDescriber
) -> float:
    """Validate the outcomes of a log, and return the sum of its two players' outcomes, or 0 with no players.

    Raises:
        InputError: If an outcome is missing or changes within an episode, or the sum is not always 0 or 1.
    """
    first_rows: dict[OutcomeProperty, int] = {}
    for counts in partition_counts:
        for name, count in counts.items():
            first_rows[name] = min(first_rows.get(name, count.first_row_index), count.first_row_index)
    argument, outcome = format_argument("outcome", schema.outcome), schema.format_operand("outcome")

    if "uneven" in first_rows:
        scope = "for one player within an episode" if schema.player else "within an episode"
        player_advice = "" if schema.player else " If it is the result of the row's player, add `player`."
        raise InputError(
            f"{argument} changes {scope}, as in {locate_row(first_rows['uneven'])}. If it is the reward of "
            f"each step, use {format_argument('reward', schema.outcome)} instead.{player_advice}"
        )
    if "missing" in first_rows:
        raise InputError(
            f"{argument} is empty in the episode that ends in {locate_row(first_rows['missing'])}. If such "
            f"episodes are unfinished, use {format_argument('complete', f'{outcome} IS NOT NULL')}. If an "
            f"empty cell means 0, use {format_argument('outcome', f'coalesce({outcome}, 0)')}. If the "
            f"cells hold text such as NA, write nullif({outcome}, 'NA') in place of {outcome} there."
        )
    if "missing_in_ended_game" in first_rows:
        raise InputError(
            f"With `player` and `cut_off='end'`, every game needs a result, but {argument} is empty in the "
            f"episode that ends in {locate_row(first_rows['missing_in_ended_game'])}. Use "
            "`cut_off='continue'` to estimate the results of unfinished games."
        )
    if "other_sum" in first_rows:
        raise InputError(
            f"With `player`, the two players' values of {argument} must sum to 0 or to 1, but do not in the "
            f"episode that ends in {locate_row(first_rows['other_sum'])}. Give the result of the row's "
            "player, with an expression such as `outcome='team = winner'` or "
            "`outcome='CASE WHEN is_home THEN home_won ELSE 1 - home_won END'`."
        )
    if "zero_sum" in first_rows and "unit_sum" in first_rows:
        raise InputError(
            f"The two players' values of {argument} sum to 1 in the episode that ends in "
            f"{locate_row(first_rows['unit_sum'])}, but to 0 in the episode that ends in "
            f"{locate_row(first_rows['zero_sum'])}. Give each player 0.5 for a draw, with an expression such "
            f"as {format_argument('outcome', f'CASE WHEN is_draw THEN 0.5 ELSE {outcome} END')}."
        )
    for name, constant_sum in _SUM_BY_EVIDENCE:
        if name in first_rows:
            return constant_sum
    if "unpaired" in first_rows:
        raise InputError(
            f"No episode has {argument} for both players, so an outcome of 0 may be a loss or a draw. Repeat "
            "each player's outcome on that player's rows. If the outcomes sum to 0, you can instead use "
            f"{format_argument('reward', f'coalesce({outcome}, 0)')} in place of `outcome`."
        )
    return 0.0


# In order of precedence.
_SUM_BY_EVIDENCE: tuple[tuple[OutcomeProperty, float], ...] = (
    ("zero_sum", 0.0),
    ("unit_sum", 1.0),
    ("score", 0.0),
    ("fraction", 1.0),
)
