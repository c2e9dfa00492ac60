import csv
import errno
import io
import json

import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stateworth import InputError
from stateworth.tables.readers import read_table
from stateworth.tables.writers import check_writable, write_table

FILE_FORMATS = ["csv", "parquet", "json"]
FORMULA_PREFIXES = "=+-@\t\r"
FRAME = pl.DataFrame({"state": ["a", "b"], "value": [0.1 + 0.2, -1e-300]})


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_write_table_round_trips_batches_at_full_precision(tmp_path, file_format):
    path = tmp_path / f"output.{file_format}"
    write_table([FRAME.clear(), FRAME, FRAME], path, file_format)
    expected = FRAME["value"].to_list() * 2
    actual = read_table(path).parse_numbers("value").tolist()
    assert actual == expected
    assert list(tmp_path.iterdir()) == [path]


def test_write_table_writes_json_as_array_of_records():
    stream = io.BytesIO()
    write_table([FRAME, FRAME], stream, "json")
    assert json.loads(stream.getvalue()) == FRAME.to_dicts() * 2


@settings(max_examples=60)
@given(st.lists(st.text("'=+-@ \t\r\n\",;a1日", max_size=5), min_size=1, max_size=8))
@example(["=1+1", "'=1+1", "@x", "+a", "-a", "'tis", " a ", "' a '", "", "'-1"])
def test_write_table_escapes_csv_formulas_reversibly(tmp_path_factory, labels):
    path = tmp_path_factory.mktemp("labels") / "output.csv"
    write_table([pl.DataFrame({"=label": labels, "index": range(len(labels))})], path, "csv")
    assert read_table(path).frame["=label"].to_list() == labels
    with path.open(newline="", encoding="utf-8") as file:
        for cell, _ in csv.reader(file):
            is_signed_number = cell[1:].replace(",", "", 1).isdigit()
            assert cell[0] not in FORMULA_PREFIXES or is_signed_number


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_write_table_preserves_existing_file_on_failure(tmp_path, file_format):
    def generate_failing_batches():
        yield FRAME
        raise InputError("second batch failed")

    path = tmp_path / "output"
    path.write_text("original")
    with pytest.raises(InputError, match=r"^second batch failed$"):
        write_table(generate_failing_batches(), path, file_format)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "original"


@pytest.mark.parametrize("file_format", FILE_FORMATS)
@pytest.mark.parametrize(
    ("error_number", "expected_error"), [(errno.ENOSPC, OSError), (errno.EPIPE, BrokenPipeError)]
)
def test_write_table_propagates_stream_error(file_format, error_number, expected_error):
    class FailingStream(io.RawIOBase):
        def write(self, data):
            raise OSError(error_number, "simulated failure")

    with pytest.raises(expected_error, match="simulated failure"):
        write_table([FRAME], FailingStream(), file_format)


def test_check_writable_leaves_no_file(tmp_path):
    check_writable(tmp_path / "output.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("relative_path", [".", "missing_directory/output.csv"])
def test_check_writable_rejects_unwritable_path(tmp_path, relative_path):
    with pytest.raises(InputError, match="Cannot write"):
        check_writable(tmp_path / relative_path)
