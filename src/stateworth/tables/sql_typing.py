"""Resolution of the type of each operand in the syntax tree of an SQL expression.

Every cell of a text file is a string, so an operator determines how its columns are parsed: `outs = 3` needs
numbers, and `bases = '001'` needs text. Where the operator accepts several types, as in `shipped > due`, the
cells determine the type.

A *leaf* of an operand is a node whose value the operand can return unchanged. The leaves of
`coalesce(a, b + 1)` are `a` and `b + 1`. All leaves of the operands of one comparison get the same type.
"""

import re
from collections.abc import Iterator, Sequence

import polars as pl
from sqlglot import exp

from stateworth.errors import InputError
from stateworth.tables.coercion import CellParseError
from stateworth.tables.column_types import (
    ColumnSample,
    TypedColumn,
    ValueType,
    can_parse_column,
    get_value_type,
    resolve_date_format,
    sample_column,
)
from stateworth.tables.datetimes import to_epoch_durations
from stateworth.tables.sql_parser import convert_to_polars, get_column_name, make_cross_row_error
from stateworth.tables.table import TableChunk

_EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In)
_INEQUALITIES = (exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between)
_ARITHMETIC_OPERATORS = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Pow, exp.Neg)
_TEXT_OPERATORS = (exp.Like, exp.ILike, exp.RegexpLike, exp.RegexpILike, exp.DPipe, exp.StrPosition, exp.Trim)

_MATH_FUNCTIONS = re.compile(r"abs|cbrt|ceil(ing)?|div|exp|floor|ln|log(10|2|1p)?|pow(er)?|sign|sqrt")
_SLICING_FUNCTIONS = re.compile(r"left|right|split_part|substr(ing)?")  # Their later arguments are numbers.
_TEXT_FUNCTIONS = re.compile(
    r"\w*length|\w+s_with|[lr]trim|concat(_ws)?|initcap|lower|regexp_like|replace|reverse|strpos|strptime|upper"
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MAX_INTEGER_DIGITS = 19

# A comparison has the first of these types that one of its leaves has.
_TYPE_PRECEDENCE = (ValueType.DATETIME, ValueType.BOOLEAN, ValueType.NUMBER, ValueType.TEXT)
_DTYPES = {
    ValueType.DATETIME: pl.Datetime("us"),
    ValueType.NUMBER: pl.Int64(),
    ValueType.BOOLEAN: pl.Boolean(),
    ValueType.TEXT: pl.String(),
}


class TypeResolver:
    """Rewrites the syntax tree of the expression `text` in place, so that it refers to typed columns."""

    def __init__(self, text: str, chunks: Sequence[TableChunk], date_format: str | None) -> None:
        self._text = text
        self._chunks = chunks
        self._date_format = date_format
        self._samples: dict[tuple[str, str | None], ColumnSample] = {}
        self._input_names: dict[TypedColumn, str] = {}
        self._input_dtypes: dict[str, pl.DataType] = {}

    def compile_tree(self, tree: exp.Expr) -> tuple[pl.Expr, dict[str, TypedColumn]]:
        """Return `tree` as a Polars expression, and the typed column for each column name in it."""
        root = exp.Paren(this=tree)  # A node can be replaced only if it has a parent.
        for literal in list(root.find_all(exp.Literal)):
            # Polars reads 0.1 as a decimal of limited precision, and 0.1e0 as a float.
            is_large_integer = literal.name.isdigit() and len(literal.name) > _MAX_INTEGER_DIGITS
            if (
                literal.is_number
                and "e" not in literal.name.lower()
                and ("." in literal.name or is_large_integer)
            ):
                literal.set("this", f"{literal.name}e0")
        self._unify_operands([tree])
        formula = convert_to_polars(root, self._text)
        if not formula.meta.is_row_separable(schema=pl.Schema(self._input_dtypes)):
            raise make_cross_row_error(self._text)
        return formula, {name: column for column, name in self._input_names.items()}

    def _resolve_operator(self, node: exp.Expr) -> None:
        """Give each operand of the operator or function call `node` the type that `node` requires."""
        operands = list(node.iter_expressions())
        function_name = node.name.lower() if isinstance(node, exp.Anonymous) else ""
        if isinstance(node, _EQUALITIES + _INEQUALITIES):
            self._unify_operands(operands, is_equality=isinstance(node, _EQUALITIES))
        elif isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
            self._resolve_null_test(node)
        elif isinstance(node, exp.Connector | exp.Not | exp.Is):
            self._convert_operands(operands, ValueType.BOOLEAN)
        elif isinstance(node, _ARITHMETIC_OPERATORS) or _MATH_FUNCTIONS.fullmatch(function_name):
            self._resolve_arithmetic(node)
        elif isinstance(node, exp.Mod) or function_name in ("mod", "round"):
            # These operations cannot overflow, so integers are not converted to floats.
            self._convert_operands(operands, ValueType.NUMBER)
        elif isinstance(node, exp.TryCast):
            self._convert_operands([node.this], ValueType.TEXT)  # An invalid cell must give null.
        elif isinstance(node, exp.Cast):
            self._convert_operands([node.this], _get_cast_type(node.to))
        elif isinstance(node, _TEXT_OPERATORS) or _TEXT_FUNCTIONS.fullmatch(function_name):
            self._convert_operands(operands, ValueType.TEXT)
        elif isinstance(node, exp.Substring) or _SLICING_FUNCTIONS.fullmatch(function_name):
            self._convert_operands(operands[:1], ValueType.TEXT)
            self._convert_operands(operands[1:], None)
        elif not isinstance(node, exp.Interval):
            self._convert_operands(operands, None)

    def _resolve_null_test(self, node: exp.Is) -> None:
        is_numeric = _is_column(node.this) and self._get_sample(node.this).value_type == ValueType.NUMBER
        self._convert_operands([node.this], ValueType.TEXT)  # Any cell is valid text.
        if is_numeric:  # NumPy writes a missing number as "nan".
            node.set("this", exp.Nullif(this=exp.Lower(this=node.this), expression=exp.Literal.string("nan")))

    def _resolve_arithmetic(self, node: exp.Expr) -> None:
        """Convert the operands of `node` to Float64, except for dates and durations."""
        for operand in list(node.iter_expressions()):
            leaves = list(self._resolve_leaves(operand))
            types = {self._get_leaf_type(leaf) for leaf in leaves if not isinstance(leaf, exp.Null)}
            if isinstance(node, exp.Add | exp.Sub) and (
                ValueType.DATETIME in types or (operand.is_string and _ISO_DATE.match(operand.name))
            ):
                self._convert_leaves(leaves, ValueType.DATETIME)
            elif ValueType.OTHER in types:
                self._convert_leaves(leaves, None)
            else:
                cast = operand.replace(_make_cast(exp.null(), "DOUBLE"))
                cast.set("this", operand)  # Not a copy, because `leaves` are nodes of `operand`.
                self._convert_leaves(leaves, ValueType.NUMBER)

    def _resolve_leaves(self, operand: exp.Expr) -> Iterator[exp.Expr]:
        """Yield the leaves of `operand`, after resolving the types in its conditions and operators."""
        branches: list[exp.Expr | None]
        if _is_column(operand):
            yield operand
            return
        if isinstance(operand, exp.Paren | exp.Coalesce | exp.Least | exp.Greatest | exp.Nullif):
            branches = list(operand.iter_expressions())
        elif isinstance(operand, exp.If):
            self._convert_operands([operand.this], ValueType.BOOLEAN)
            branches = [operand.args.get("true"), operand.args.get("false")]
        elif isinstance(operand, exp.Case):
            clauses = operand.args["ifs"]
            if operand.this:
                self._unify_operands([operand.this, *(clause.this for clause in clauses)], is_equality=True)
            else:
                self._convert_operands([clause.this for clause in clauses], ValueType.BOOLEAN)
            branches = [*(clause.args.get("true") for clause in clauses), operand.args.get("default")]
        else:
            if not operand.is_number:
                self._resolve_operator(operand)
            yield operand
            return
        for branch in filter(None, branches):
            yield from self._resolve_leaves(branch)

    def _convert_operands(self, operands: list[exp.Expr], value_type: ValueType | None) -> None:
        leaves = [leaf for operand in operands for leaf in self._resolve_leaves(operand)]
        self._convert_leaves(leaves, value_type)

    def _unify_operands(self, operands: list[exp.Expr], *, is_equality: bool = False) -> None:
        """Convert the leaves of `operands` to one type."""
        leaves = [leaf for operand in operands for leaf in self._resolve_leaves(operand)]
        self._convert_leaves(leaves, self._select_common_type(leaves, is_equality))

    def _select_common_type(self, leaves: list[exp.Expr], is_equality: bool) -> ValueType | None:
        strings = [leaf.name for leaf in leaves if leaf.is_string]
        text_columns = [leaf for leaf in leaves if _is_column(leaf) and self._get_sample(leaf).is_text]
        types = {self._get_leaf_type(leaf) for leaf in leaves if not leaf.is_string}
        fixed_types = {
            self._get_leaf_type(leaf) for leaf in leaves if not leaf.is_string and leaf not in text_columns
        }
        common_type = next((candidate for candidate in _TYPE_PRECEDENCE if candidate in types), None)
        if ValueType.BOOLEAN in types and ValueType.NUMBER in fixed_types:
            return ValueType.NUMBER
        if fixed_types & {ValueType.DATETIME, ValueType.BOOLEAN}:
            return common_type
        if ValueType.NUMBER in fixed_types:
            has_word = not all(map(_is_number, strings))
            has_label_column = is_equality and not self._can_parse(text_columns, ValueType.NUMBER)
            has_constant = any(leaf.is_number for leaf in leaves)
            return ValueType.TEXT if has_word or (has_label_column and not has_constant) else ValueType.NUMBER

        # Every leaf is text. A quoted number is text too, and labels of any form can be tested for equality.
        if strings and common_type != ValueType.DATETIME:
            return ValueType.TEXT
        if is_equality and not (
            all(map(_ISO_DATE.match, strings))
            and ValueType.TEXT not in fixed_types
            and self._can_parse(text_columns, common_type)
        ):
            return ValueType.TEXT
        return common_type

    def _can_parse(self, columns: list[exp.Expr], value_type: ValueType | None) -> bool:
        return all(
            can_parse_column(self._make_typed_column(column, value_type), self._get_sample(column).table)
            for column in columns
        )

    def _convert_leaves(self, leaves: list[exp.Expr], value_type: ValueType | None) -> None:
        """Replace each of `leaves` with a node of `value_type`. With None, each column has its own type."""
        date_format = self._date_format
        has_time_of_day = False
        if value_type == ValueType.DATETIME:
            # A quoted date has the same order of day and month as the column that it is compared with.
            columns = [self._make_typed_column(leaf, value_type) for leaf in leaves if _is_column(leaf)]
            date_format = next(filter(None, (column.date_format for column in columns)), date_format)
            has_time_of_day = any(isinstance(leaf, exp.Cast) and leaf.to.is_type("time") for leaf in leaves)

        for leaf in leaves:
            if _is_column(leaf):
                converted = self._make_input(leaf, value_type)
            elif leaf.is_string and value_type == ValueType.DATETIME:
                converted = self._parse_datetime_literal(leaf.name, date_format)
            elif value_type == ValueType.NUMBER and self._get_leaf_type(leaf) in (
                ValueType.TEXT,
                ValueType.BOOLEAN,
            ):
                converted = _make_cast(leaf.copy(), "DOUBLE")
            else:
                continue
            leaf.replace(_make_cast(converted, "TIME") if has_time_of_day else converted)

    def _make_input(self, leaf: exp.Expr, value_type: ValueType | None) -> exp.Expr:
        """Return a node that refers to the column `leaf`, parsed as `value_type`."""
        sample = self._get_sample(leaf)
        if value_type == ValueType.NUMBER and sample.value_type == ValueType.BOOLEAN:
            return _make_cast(self._add_input(leaf, ValueType.BOOLEAN), "DOUBLE")
        if value_type == ValueType.DATETIME and isinstance(leaf.parent, exp.Cast) and not sample.is_text:
            value_type = None  # The date of a timestamp is that in its own time zone.
        node = self._add_input(leaf, value_type)
        if value_type == ValueType.BOOLEAN and not isinstance(leaf.parent, exp.Coalesce):
            return exp.Coalesce(this=node, expressions=[exp.false()])  # An empty cell is false.
        return node

    def _add_input(self, leaf: exp.Expr, value_type: ValueType | None) -> exp.Expr:
        column = self._make_typed_column(leaf, value_type)
        # Polars quotes this name in its errors. The prefix makes it unique, and prevents a regex: ^...$.
        name = self._input_names.setdefault(column, f"{len(self._input_names) + 1}: {column.name}")
        self._input_dtypes[name] = _DTYPES.get(column.value_type, self._get_sample(leaf).labels.dtype)
        return exp.column(name, quoted=True)

    def _make_typed_column(self, leaf: exp.Expr, value_type: ValueType | None) -> TypedColumn:
        name, null_text = _get_column_key(leaf)
        sample = self._get_sample(leaf)
        value_type = value_type or (sample.value_type if sample.is_text else ValueType.OTHER)
        if value_type != ValueType.DATETIME:
            return TypedColumn(name, value_type, null_text=null_text)
        date_format = resolve_date_format(self._chunks, name, sample.labels, self._date_format)
        return TypedColumn(name, value_type, date_format, null_text)

    def _get_sample(self, leaf: exp.Expr) -> ColumnSample:
        key = _get_column_key(leaf)
        if key not in self._samples:
            self._samples[key] = sample_column(self._chunks, *key)
        return self._samples[key]

    def _get_leaf_type(self, leaf: exp.Expr) -> ValueType:
        if _is_column(leaf):
            return self._get_sample(leaf).value_type
        if leaf.is_number:
            return ValueType.NUMBER
        if isinstance(leaf, exp.Interval):
            return ValueType.OTHER
        inputs = pl.LazyFrame(schema=self._input_dtypes)
        return get_value_type(
            inputs.select(value=convert_to_polars(leaf, self._text)).collect_schema()["value"]
        )

    def _parse_datetime_literal(self, text: str, date_format: str | None) -> exp.Expr:
        try:
            duration = to_epoch_durations(pl.Series([text]), None if _ISO_DATE.match(text) else date_format)
        except CellParseError:
            raise InputError(
                f"In the expression {self._text!r}, {text!r} is not an unambiguous date or time. Write it as "
                "'2024-03-14' or '2024-03-14 15:00'."
            ) from None
        [iso_text] = duration.cast(pl.Int64).cast(pl.Datetime("us")).dt.to_string("iso:strict")
        return _make_cast(exp.Literal.string(iso_text), "TIMESTAMP")


def _is_column(node: exp.Expr) -> bool:
    """Return whether `node` is a column, or a column with a marker for missing values: nullif(a, 'NA')."""
    if isinstance(node, exp.Nullif):
        return isinstance(node.this, exp.Column) and node.expression.is_string
    return isinstance(node, exp.Column)


def _get_column_key(node: exp.Expr) -> tuple[str, str | None]:
    """Return the name of the column `node`, and its marker for missing values."""
    if isinstance(node, exp.Column):
        return get_column_name(node), None
    return get_column_name(node.this), node.expression.name


def _get_cast_type(target: exp.DataType) -> ValueType | None:
    """Return the type to parse an operand as, before it is cast to `target`."""
    if target.is_type(*exp.DataType.TEXT_TYPES):
        return ValueType.TEXT
    if target.is_type(*exp.DataType.TEMPORAL_TYPES):
        return ValueType.DATETIME
    if target.is_type(*exp.DataType.NUMERIC_TYPES):
        return ValueType.NUMBER
    return ValueType.BOOLEAN if target.is_type("boolean") else None


def _make_cast(node: exp.Expr, type_name: str) -> exp.Cast:
    return exp.Cast(this=node, to=exp.DataType.build(type_name))


def _is_number(text: str) -> bool:
    return pl.Series([text]).cast(pl.Float64, strict=False)[0] is not None
