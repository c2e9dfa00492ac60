"""Parsing of an SQL expression to a sqlglot syntax tree, and conversion of a tree to a Polars expression."""

import re

import polars as pl
from sqlglot import ErrorLevel, TokenType, exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.generators.postgres import PostgresGenerator
from sqlglot.parsers.postgres import PostgresParser

from stateworth.errors import InputError
from stateworth.messages import truncate_repr

_MAX_EXPRESSION_LENGTH = 2_000
# Polars can read a file in a subquery. It has its own SQL parser, so its input is checked too.
_SUBQUERY = re.compile(r"\(\s*(--|/\*|(select|with|from|table|values)\b)", re.IGNORECASE)


class _PolarsDialect(Postgres):
    """The SQL of Polars. Function calls are left as they are written, for Polars to interpret."""

    class Tokenizer(Postgres.Tokenizer):
        IDENTIFIERS = ['"', "`"]
        KEYWORDS = {**Postgres.Tokenizer.KEYWORDS, "//": TokenType.DIV}
        COMMANDS = set()

    class Parser(PostgresParser):
        FUNCTIONS = {
            name: PostgresParser.FUNCTIONS[name]
            for name in ("COALESCE", "IFNULL", "NULLIF", "LEAST", "GREATEST", "IF")
        }
        FUNCTION_PARSERS = {
            name: PostgresParser.FUNCTION_PARSERS[name]
            for name in ("CAST", "TRY_CAST", "EXTRACT", "DATE_PART", "POSITION", "SUBSTRING", "TRIM")
        }
        NO_PAREN_FUNCTIONS = {}

    class Generator(PostgresGenerator):
        TRANSFORMS = {
            node_type: transform
            for node_type, transform in PostgresGenerator.TRANSFORMS.items()
            if node_type is not exp.TryCast
        }


def parse_sql(text: str) -> exp.Expr:
    """Return the syntax tree of the expression `text`.

    Raises:
        InputError: `text` is too long, is not one valid expression, or has a subquery or a window function.
    """
    if len(text) > _MAX_EXPRESSION_LENGTH:
        raise InputError(
            f"An SQL expression may have at most {_MAX_EXPRESSION_LENGTH:,} characters, not {len(text):,}."
        )
    try:
        tree, *other_trees = _PolarsDialect().parse_into(exp.Condition, text) or [None]
    except ParseError as error:
        tokens = [details["highlight"] for details in error.errors if details.get("highlight")]
        raise _make_syntax_error(text, f"the syntax is invalid at {(tokens or [text])[0]!r}") from None
    except SqlglotError:
        raise _make_syntax_error(text, "a quote or a comment is not closed") from None
    except RecursionError:
        raise _make_syntax_error(text, "it is nested too deeply") from None
    if tree is None or other_trees or tree.find(exp.Alias, exp.Aliases):
        raise _make_syntax_error(text, "an operator is missing")
    if tree.find(exp.Query, exp.Values, exp.Table, exp.Window, exp.Star):
        raise make_cross_row_error(text)
    return tree


def get_column_name(column: exp.Column) -> str:
    """Return the name of `column`. There are no tables, so a period is part of the name."""
    return ".".join(part.name for part in column.parts)


def list_columns(tree: exp.Expr) -> tuple[str, ...]:
    """Return the distinct column names in `tree`, from left to right."""
    return tuple(dict.fromkeys(map(get_column_name, tree.find_all(exp.Column, bfs=False))))


def convert_to_polars(tree: exp.Expr, text: str) -> pl.Expr:
    """Return `tree` as a Polars expression. Errors quote `text`, the expression that `tree` is part of."""
    sql = _PolarsDialect().generate(tree, comments=False, unsupported_level=ErrorLevel.IGNORE)
    if _SUBQUERY.search(sql):
        raise make_cross_row_error(text)
    return pl.sql_expr(sql)


def make_cross_row_error(text: str) -> InputError:
    """Return the error for the expression `text`, whose value in one row depends on other rows."""
    return InputError(
        f"The expression {text!r} depends on other rows. Subqueries, aggregates and window functions are not "
        "supported: add the result to the table as a column instead."
    )


def _make_syntax_error(text: str, reason: str) -> InputError:
    return InputError(
        f"{truncate_repr(text)} is neither a column nor an SQL expression: {reason}. Enclose a column name "
        'in double quotes if it has a space or is an SQL keyword, as in "net profit".'
    )
