"""Labels that are spelled in several ways, such as "Cart" and "cart"."""

import polars as pl

from stateworth.errors import InputError
from stateworth.messages import format_list

_SINGLE_LETTER_PATTERN = r"^\pL$"

type Respellings = dict[str, dict[str, str]]  # For each column, the label that replaces each variant.


def find_respellings(labels: pl.DataFrame, is_used: pl.Series, mode: str | None) -> Respellings:
    """Return the replacements that give each label of the text columns of `labels` one spelling.

    Labels that differ only in Unicode normalization or in whitespace are the same label. Single letters that
    differ in case, such as "a" and "A", are different labels unless `mode` is "merge".

    Args:
        labels: The distinct labels of states or of actions.
        is_used: Whether each row of `labels` needs a value. Such a row gives the preferred spelling.
        mode: The option `similar_labels`: "merge", "keep" or None.

    Raises:
        InputError: If `mode` is None, and labels that are used differ only in letter case, character
            width or a final period.
    """
    respellings = {}
    for column in labels:
        if column.dtype != pl.String or mode == "keep":
            continue
        variants = pl.DataFrame({"label": column, "is_used": is_used}).drop_nulls().group_by("label").max()
        variants = variants.with_columns(text=_normalize_text(variants["label"]))
        folded_text = pl.col("text").str.normalize("NFKC").str.to_lowercase().str.replace(r"(\pL)\.$", "$1")
        is_exempt = pl.col("text").str.contains(_SINGLE_LETTER_PATTERN) & (mode is None)
        variants = variants.with_columns(key=pl.when(is_exempt).then("text").otherwise(folded_text))
        variants = variants.filter(pl.col("key").is_duplicated())
        if variants.is_empty():
            continue
        variants = variants.sort(~pl.col("is_used"), pl.col("label") != pl.col("text"), "label")
        is_ambiguous = (pl.col("text").n_unique() > 1) & pl.col("is_used").any()
        if (
            mode is None
            and (ambiguous := variants.filter(is_ambiguous.over("key")).sort("key", "label")).height
        ):
            raise InputError(
                f"These labels differ only in letter case, character width or a final period: "
                f"{format_list(map(repr, ambiguous['label']))}. Use "
                "`similar_labels='merge'` if they mean the same, or `similar_labels='keep'` if they differ."
            )
        respellings[column.name] = dict(
            variants.select("label", preferred=pl.first("label").over("key")).iter_rows()
        )
    return respellings


def _normalize_text(labels: pl.Series) -> pl.Series:
    text = labels.str.normalize("NFC").str.replace_all(r"[\s&&[^ ]]", " ")
    # In labels of one width, such as the boards of a game, every space is significant.
    return (
        text if text.str.len_chars().n_unique() == 1 else text.str.strip_chars().str.replace_all("  +", " ")
    )


def apply_respellings(labels: pl.DataFrame, respellings: Respellings) -> pl.DataFrame:
    """Return `labels` with each variant replaced by its preferred spelling."""
    return labels.with_columns(
        pl.col(name).replace(replacements)
        for name, replacements in respellings.items()
        if labels.schema[name] == pl.String
    )
