"""Row-wise SQL expressions, such as `next_outs = 3`.

Compile an expression once for a source, and evaluate the result on each chunk, in any process:

    expression = compile_expression("shipped > due", chunks, date_format)
    table = expression.add_column(chunk.read_columns(expression.columns))
    is_late = table.parse_booleans(expression.text)
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import polars as pl

from stateworth.array_types import BoolArray
from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.tables.column_types import TypedColumn
from stateworth.tables.table import Table, TableChunk
lazy from stateworth.tables import sql_parser, sql_typing

_NUMERIC_CONSTANT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Expression:
    """A compiled expression. It is picklable.

    Attributes:
        text: The expression as the user wrote it.
        columns: The columns that it reads, spelled as in `text`. `TableChunk.read_columns` accepts them.
        inputs: The typed column for each column name in `formula`.
        formula: The Polars expression over `inputs`.
    """

    text: str
    columns: tuple[str, ...]
    inputs: dict[str, TypedColumn]
    formula: pl.Expr

    def evaluate(self, table: Table) -> pl.Series:
        """Return the value for each row of `table`, which must have `columns`, as a series named `text`.

        Raises:
            InputError: A cell does not fit the type of its column, or an operation fails.
        """
        inputs = pl.DataFrame(height=table.frame.height).with_columns(
            column.parse_cells(table).alias(name) for name, column in self.inputs.items()
        )
        with _translate_evaluation_errors(self.text):
            values = inputs.with_columns(value=self.formula)["value"].alias(self.text)
        table.locator.check_date_range(values)
        return values

    def add_column(self, table: Table) -> Table:
        """Return `table` with the result of `evaluate` in a column named `text`, for its parsing methods."""
        return replace(table, frame=table.frame.with_columns(self.evaluate(table)))

    def evaluate_condition(self, table: Table) -> BoolArray:
        """Return whether the expression is true in each row of `table`. Null counts as false."""
        return replace(table, frame=self.evaluate(table).to_frame()).parse_booleans(self.text)


def find_expression_columns(text: str) -> tuple[str, ...]:
    """Return `Expression.columns` for the expression `text`, without reading any data.

    Raises:
        InputError: `text` is not one valid SQL expression, or contains a subquery or a window function.
    """
    if _NUMERIC_CONSTANT.fullmatch(text):
        return ()
    return sql_parser.list_columns(sql_parser.parse_sql(text))


def compile_expression(text: str, chunks: Sequence[TableChunk], date_format: str | None) -> Expression:
    """Parse the SQL expression `text`, and give each of its columns one type for all `chunks`.

    Args:
        text: An SQL expression over the cells of one row. Use `Table.parse_booleans` or
            `Table.parse_numbers` instead if it is the name of a column, which may contain spaces.
        chunks: All chunks of the source. Usually only the first is read.
        date_format: The `strptime` format of dates. None infers it.

    Raises:
        InputError: `text` is invalid, names an unknown column, or depends on other rows.
    """
    if _NUMERIC_CONSTANT.fullmatch(text):
        return Expression(text, columns=(), inputs={}, formula=pl.lit(float(text), pl.Float64))
    with _translate_evaluation_errors(text):
        tree = sql_parser.parse_sql(text)
        columns = sql_parser.list_columns(tree)
        formula, inputs = sql_typing.TypeResolver(text, chunks, date_format).compile_tree(tree)
    return Expression(text, columns, inputs, formula)


@contextmanager
def _translate_evaluation_errors(text: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, UnicodeError, RecursionError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot evaluate {truncate_repr(text)}: {reason}.") from None
