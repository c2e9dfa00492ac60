"""Reversible escaping of CSV cells, which prevents formula injection and preserves whitespace.

Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe. Text that is empty or has
leading or trailing whitespace, which a reader would strip, is enclosed in apostrophes. Both patterns skip
existing apostrophes, so escaped text is escaped again and `unescape_cells` is an exact inverse.
"""

import polars as pl

_FORMULA = r"^'*[=+\-@]"
_NUMBER = r"^[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"
_EMPTY_OR_PADDED = r"^'*(\s|$)|\s'*$"
_ENCLOSED_IN_APOSTROPHES = r"(?s)^'.*'$"
_POSSIBLY_ESCAPABLE = r"^(['=+\-@\s]|$)|[\s']$"


def needs_escaping(text: pl.Series) -> bool:
    """Return whether `escape_cells` might change any cell of `text`. This is faster than escaping."""
    return bool(text.str.contains(_POSSIBLY_ESCAPABLE).any())


def escape_cells(text: pl.Expr) -> pl.Expr:
    """Return `text` with apostrophes added to formulas and to empty or padded cells."""
    text = pl.when(text.str.contains(_EMPTY_OR_PADDED)).then("'" + text + "'").otherwise(text)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(is_formula).then("'" + text).otherwise(text)


def unescape_cells(text: pl.Expr) -> pl.Expr:
    """Return `text` without the apostrophes that `escape_cells` adds."""
    text = pl.when(text.str.contains(_FORMULA)).then(text.str.strip_prefix("'")).otherwise(text)
    is_enclosed = text.str.contains(_ENCLOSED_IN_APOSTROPHES) & text.str.contains(_EMPTY_OR_PADDED)
    return pl.when(is_enclosed).then(text.str.strip_prefix("'").str.strip_suffix("'")).otherwise(text)
