"""Loading of the rows of a chunk that a schema selects, with the values of its expressions."""

from dataclasses import replace

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.logs.schema import LogSchema
from stateworth.tables.table import Table, TableChunk

# The columns that `load_table` adds to a log of paths with outcome counts.
JOURNEY_REWARD = "journey_reward"
JOURNEY_COUNT = "journey_count"


def load_table(chunk: TableChunk, schema: LogSchema, *, include_other_columns: bool = False) -> Table:
    """Return the rows of `chunk` that satisfy `schema.where`, with a column for each expression.

    If the schema has `successes`, each path has two rows: one for its successes and one for its failures.
    """
    table = chunk.read_columns(schema.required_columns, include_other_columns=include_other_columns)
    if schema.where:
        condition = schema.expressions.get(schema.where)
        is_selected = condition.evaluate_condition(table) if condition else table.parse_booleans(schema.where)
        table = take_rows(table, np.flatnonzero(is_selected))
    for expression in schema.expressions.values():
        table = expression.add_column(table)
    return _split_outcomes(table, schema) if schema.successes else table


def take_rows(table: Table, indices: IntArray) -> Table:
    """Return the rows of `table` at `indices`, which errors still locate in the source."""
    offsets = table.locator.row_offsets
    locator = table.locator._replace(row_offsets=indices if offsets is None else offsets[indices])
    return replace(table, frame=table.frame[indices], locator=locator)


def _split_outcomes(table: Table, schema: LogSchema) -> Table:
    successes = table.parse_numbers(schema.successes)
    table.reject_cells(schema.successes, successes < 0, "A number of journeys cannot be negative.")
    if schema.failures:
        failures = table.parse_numbers(schema.failures)
        table.reject_cells(schema.failures, failures < 0, "A number of journeys cannot be negative.")
    else:
        failures = table.parse_numbers(schema.weight) - successes
        table.reject_cells(schema.successes, failures < 0, f"It exceeds the total in {schema.weight!r}.")

    rewards = np.zeros((len(successes), 2))
    # A mean such as revenue / conversions is undefined for a path with no success, so it is not parsed.
    converted_rows = np.flatnonzero(successes)
    rewards[converted_rows, 0] = (
        take_rows(table, converted_rows).parse_numbers(schema.reward) if schema.reward else 1
    )
    table = take_rows(table, np.repeat(np.arange(len(successes)), 2))
    counts = pl.Series(JOURNEY_COUNT, np.column_stack([successes, failures]).ravel())
    return replace(table, frame=table.frame.with_columns(pl.Series(JOURNEY_REWARD, rewards.ravel()), counts))
