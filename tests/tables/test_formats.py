"""Each file format gives the values that follow from the log by hand."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile
from compression import zstd
from datetime import date, datetime, time

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth import InputError
from stateworth.tables import text_blocks
from stateworth.tables.policies import read_policy
from stateworth.tables.readers import read_table

EVENTS = [
    ("a", "open", "2024-03-14T08:00:00Z"),
    ("a", "review", "2024-03-14T09:00:00Z"),
    ("a", "close", "2024-03-14T12:00:00Z"),
    ("b", "open", "2024-03-15T09:00:00Z"),
    ("b", "review", "2024-03-15T12:00:00Z"),
    ("b", "close", "2024-03-15T19:00:00Z"),
]
EVENT_LOG = pl.DataFrame(EVENTS, ["case", "activity", "timestamp"], orient="row")
EVENT_CSV = EVENT_LOG.write_csv().encode()
EXPECTED_HOURS = {"open": (4 + 10) / 2, "review": (3 + 7) / 2}


def estimate_values(source, **options):
    table = sw.estimate(source, "batch-mc", **options).table
    return dict(zip(table[:, 0], table["value"], strict=True))


def assert_expected_hours(source, **options):
    values = estimate_values(source, elapsed="hours", **options)
    assert {state: values[state] for state in EXPECTED_HOURS} == pytest.approx(EXPECTED_HOURS)


def write_to_bytes(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_xes():
    event = '<event><string key="concept:name" value="{}"/><date key="time:timestamp" value="{}"/></event>'
    traces = [
        f'<trace><string key="concept:name" value="{case}"/>'
        + "".join(event.format(*row[1:]) for row in EVENTS if row[0] == case)
        + "</trace>"
        for case in "ab"
    ]
    return f'<?xml version="1.0" encoding="UTF-8"?><log xes.version="1.0">{"".join(traces)}</log>'.encode()


EVENT_PARQUET = write_to_bytes(EVENT_LOG.write_parquet, compression="gzip")
CONTENT_BY_FILE_NAME = {
    "log.csv.gz": gzip.compress(EVENT_CSV),
    "log.csv.bz2": bz2.compress(EVENT_CSV),
    "log.csv.xz": lzma.compress(EVENT_CSV),
    "log.csv.zst": zstd.compress(EVENT_CSV),
    "log.csv.zip": make_zip({"data/log.csv": EVENT_CSV, "__MACOSX/data/._log.csv": b"\0"}),
    "parquet.zip": make_zip({"log.parquet": EVENT_PARQUET}),
    "log.jsonl.zst": zstd.compress(EVENT_LOG.write_ndjson().encode()),
    "log.parquet.gzip": EVENT_PARQUET,
    "log.parquet.gz": gzip.compress(EVENT_PARQUET),
    "log.feather": write_to_bytes(EVENT_LOG.write_ipc, compression="lz4"),
    "utf16.csv": EVENT_CSV.decode().encode("utf-16"),
    "utf16-be.csv.gz": gzip.compress(("\ufeff" + EVENT_CSV.decode()).encode("utf-16-be")),
    "utf32.csv": EVENT_CSV.decode().encode("utf-32"),
    "log.xes": make_xes(),
    "log.xes.gz": gzip.compress(make_xes()),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, file_name="log.csv"):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_estimate_reads_file_format(write_file, file_name):
    if ".xes" in file_name:
        pytest.importorskip("r4pm")
    assert_expected_hours(write_file(CONTENT_BY_FILE_NAME[file_name], file_name))


def test_estimate_reads_standard_input(write_file, monkeypatch):
    with write_file(EVENT_CSV).open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        assert_expected_hours("-")


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_estimate_reads_partition_columns(tmp_path, pattern):
    for (case,), rows in EVENT_LOG.partition_by("case", as_dict=True, include_key=False).items():
        rows.write_parquet(tmp_path / "year=2024" / f"case={case}%2F1" / "0.parquet", mkdir=True)
    (tmp_path / "_SUCCESS").touch()
    assert_expected_hours(tmp_path / pattern)
    assert sw.estimate(tmp_path / pattern, elapsed="hours", by="case").table[
        "case"
    ].unique().sort().to_list() == [
        "a/1",
        "b/1",
    ]


def test_estimate_rejects_delta_table(tmp_path):
    EVENT_LOG.write_parquet(tmp_path / "0.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="deleted rows"):
        sw.estimate(tmp_path)


@pytest.mark.parametrize(
    ("content", "file_name", "message"),
    [
        (EVENT_PARQUET, "log.csv", "is not text"),
        (bz2.compress(EVENT_CSV), "log.csv", "is not text"),
        (make_zip({"a.csv": "", "b.csv": ""}), "log.zip", "a.csv, b.csv"),
        (make_xes()[:-200], "log.xes", "incomplete"),
        (b"\xff\xfe\xfd", "log.xlsx", "Cannot read"),
        ("episode,state,reward\n1,a,1\n1,b,2,,9\n\n", "log.csv", "more cells in row 3"),
        ('episode,state,"reward\n1,a,1\n', "log.csv", "quote in the header"),
        ('episode,"state,reward\n1,"a",1\n1,b,1\n', "log.csv", "quote"),
        ('"episode,state,reward\n' + "1,a,1\n" * 30_000, "log.csv", "quote in the header"),
    ],
    ids=range(9),
)
def test_estimate_names_cause_without_encoding_advice(write_file, content, file_name, message):
    with pytest.raises(InputError, match=message) as error:
        sw.estimate(write_file(content, file_name))
    assert "`encoding" not in str(error.value)


def test_encoding_advice_gives_right_value(write_file):
    path = write_file("episode,state,reward\n1,café,2\n".encode("cp1252"))
    with pytest.raises(InputError, match="`encoding='cp1252'`"):
        sw.estimate(path)
    assert estimate_values(path, encoding="cp1252") == {"café": 2}


def test_estimate_reads_cell_that_starts_like_zlib(write_file):
    assert estimate_values(write_file("state,episode,reward\nx^2,1,3\n")) == {"x^2": 3}


def test_estimate_reads_savetxt_header(tmp_path):
    path = tmp_path / "log.csv"
    rows = [[0, 1, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0], [1, 1, 3, 1]]
    np.savetxt(path, rows, delimiter=",", header="state,action,reward,done")
    assert list(estimate_values(path).values()) == [2, 2]


def test_estimate_reads_json_key_that_first_appears_in_later_block(write_file, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 100)
    records = [{"episode": episode, "state": "a", "reward": 4} for episode in range(20)]
    records.append({"episode": 20, "state": "a", "reward": 0, "truncated": True})
    path = write_file("\n".join(map(json.dumps, records)), "log.jsonl")
    assert estimate_values(path) == {"a": 4}


def test_estimate_reads_list_of_sequences_as_paths():
    assert estimate_values([["a", "b", "c"], ("a", "c")], reward="1") == {"a": 1, "b": 1, "c": 1}
    assert estimate_values([np.array([1, 2]), [2]], reward="1", gamma=0.5) == {1: 0.5, 2: 1}


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_estimate_reads_one_element_arrays_as_labels(library):
    observations = list(np.array([[0], [1], [0], [1]], "float32"))
    columns = {"state": observations, "reward": [0.0, 1, 0, 3], "done": [0, 1, 0, 1]}
    frame = pytest.importorskip(library).DataFrame(columns)
    assert estimate_values(frame) == {0: 2, 1: 2}


@pytest.mark.parametrize("rows", ["start,1.0,1,2\n1,,1,3", "0.0,1,1,2\n1.0,,1,3"])
def test_logs_and_transition_tables_match_integers_alike(write_file, rows):
    path = write_file("state,next_state,probability,reward\n" + rows)
    assert sorted(estimate_values(path).values()) == [3, 5]
    assert sorted(sw.solve(path, gamma=1).table["value"]) == pytest.approx([3, 5])


def test_policy_file_needs_no_reading_option(write_file):
    for probability in ("1.000", '"1,000"'):
        policy = read_policy(write_file(f"state,action,probability\na,left,{probability}\n"))
        assert policy["probability"].to_list() == [1]
    with pytest.raises(InputError, match=r"^[^`]*Save the file as UTF-8"):
        read_policy(write_file("state,action\ncafé,left\n".encode("cp1252")))


@pytest.fixture
def workbook(tmp_path):
    pytest.importorskip("python_calamine")
    return pytest.importorskip("xlsxwriter").Workbook(tmp_path / "log.xlsx")


def add_sheet(workbook, rows):
    sheet = workbook.add_worksheet()
    formats = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm", time: "hh:mm"}
    for row_index, row in enumerate(rows):
        for column_index, cell in enumerate(row):
            cell_format = workbook.add_format({"num_format": formats.get(type(cell), "General")})
            sheet.write(row_index, column_index, cell, cell_format)
    return sheet


def test_workbook_combines_date_and_time_cells(workbook):
    rows = [[1, "close", date(2024, 1, 3), time(9)], [1, "open", date(2024, 1, 1), time(17)]]
    add_sheet(workbook, [["case", "activity", "date", "time"], *rows])
    workbook.close()
    assert estimate_values(workbook.filename, elapsed="hours")["open"] == pytest.approx(40)


def test_workbook_reads_visible_sheet_at_full_precision(workbook):
    header = ["episode", "state", "reward"]
    add_sheet(workbook, [header, [1, "a", 1.2e-10], [2, "b", "5"]])
    add_sheet(workbook, [header, *[[episode, "hidden", 1] for episode in range(9)]]).hide()
    workbook.close()
    assert estimate_values(workbook.filename) == pytest.approx({"a": 1.2e-10, "b": 5}, abs=0, rel=1e-12)
    assert estimate_values(workbook.filename, sheet=2) == {"hidden": 1}


@pytest.mark.parametrize(
    ("defect", "message"), [("error", "the error #N/A"), ("merge", "part of a merged cell")]
)
def test_workbook_rejects_invalid_cell_only_in_used_column(workbook, defect, message):
    sheet = add_sheet(workbook, [["episode", "state", "reward", "flag"], [1, "a", 1], [1, "b", 2]])
    if defect == "error":
        sheet.write_formula("D3", "=NA()", None, "#N/A")
    else:
        sheet.merge_range("D2:D3", "yes")
    workbook.close()
    assert estimate_values(workbook.filename) == {"a": 3, "b": 2}
    with pytest.raises(InputError, match=f"row 3 .*'flag' is {message}"):
        sw.estimate(workbook.filename, terminated="flag")


def test_workbook_keeps_timestamp_at_midnight(workbook):
    timestamps = [datetime(2024, 1, 1), datetime(2024, 1, 1, 6)]
    add_sheet(workbook, [["id", "time"], *enumerate(timestamps)])
    workbook.close()
    assert read_table(workbook.filename).frame["time"].to_list() == timestamps
