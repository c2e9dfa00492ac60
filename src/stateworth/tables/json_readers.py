"""Readers for JSON and JSON Lines."""

import codecs
import re
from collections.abc import Callable
from functools import partial

import polars as pl

from stateworth.tables.memory_readers import split_frame
from stateworth.tables.table import RowLocator, TableChunk
from stateworth.tables.text_blocks import TextBlock, translate_decoding_errors

_JSON_LINES_START = rb"\s*\{[^\n]*\}\s*\n\s*\{"


def open_json_chunks(file_name: str, blocks: list[TextBlock], chunk_row_count: int) -> list[TableChunk]:
    """Return the records in `blocks`. JSON Lines is parsed by block, and other JSON is parsed whole."""
    if len(blocks) == 1 or not re.match(_JSON_LINES_START, _load_text(file_name, blocks[0].load)):
        frame = _parse_json(b"".join(_load_text(file_name, block.load) for block in blocks))
        return split_frame(frame, RowLocator(file_name, first_row_number=1), chunk_row_count)

    # A key may first appear in any block.
    schemas = [
        pl.scan_ndjson(data, infer_schema_length=None).collect_schema() if data.strip() else None
        for data in (_load_text(file_name, block.load) for block in blocks)
    ]
    columns = tuple(dict.fromkeys(column for schema in schemas for column in schema or ()))
    return [
        TableChunk(
            RowLocator(file_name, first_row_number=block.line_offset + 1),
            columns,
            partial(_load_json_lines_columns, block.load, schema),
        )
        for block, schema in zip(blocks, schemas, strict=True)
        if schema
    ]


def _load_text(file_name: str, load_block: Callable[[], bytes]) -> bytes:
    data = load_block().removeprefix(codecs.BOM_UTF8)
    with translate_decoding_errors(file_name):
        data.decode()  # A wrong encoding would otherwise be reported as invalid JSON.
    return data


def _load_json_lines_columns(
    load_block: Callable[[], bytes], schema: pl.Schema, columns: list[str]
) -> pl.DataFrame:
    """Parse `columns` of one block. A column that is not in the block's `schema` is null."""
    dtypes = {column: schema.get(column, pl.Null()) for column in columns}
    return pl.read_ndjson(load_block().removeprefix(codecs.BOM_UTF8), schema=dtypes)


def _parse_json(data: bytes) -> pl.DataFrame:
    """Parse an array of records, JSON Lines, an object with an array of records, or an object of columns."""
    try:
        if re.match(_JSON_LINES_START, data):
            frame = pl.read_ndjson(data, infer_schema_length=None)
        else:
            frame = pl.read_json(data, infer_schema_length=None)
    except pl.exceptions.ComputeError as error:
        raise ValueError(f"it is not valid JSON with an object for each row ({error})") from None

    is_single_object = frame.height == 1 and data.lstrip().startswith(b"{")
    if not is_single_object:
        return frame
    array_fields = [field for field in frame if field.dtype == pl.List]
    for field in array_fields:
        if (records := field.explode()).dtype == pl.Struct:
            return records.struct.unnest()
    return frame.explode(pl.selectors.all()) if len(array_fields) == frame.width else frame
