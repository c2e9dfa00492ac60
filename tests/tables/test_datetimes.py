from datetime import datetime

import polars as pl
import pytest

from stateworth import InputError
from stateworth.tables import readers
from stateworth.tables.column_types import resolve_date_format
from stateworth.tables.readers import open_chunks, read_table

EPOCH = datetime(1970, 1, 1)


def parse_datetimes(cells, date_format=None):
    durations = read_table(pl.DataFrame({"timestamp": cells})).parse_sort_key("timestamp", date_format)
    return [EPOCH + duration for duration in durations]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-14 15:00",
        "2024-03-14T15:00:00.000Z",
        "2024-03-14T17:00:00+02:00",
        "2024-03-14 15:00:00 UTC",
        "2024/03/14 15:00:00",
        "14.03.2024 15:00",
        "14/03/2024 15:00",
        "3/14/24 3:00 PM",
        "14 Mar 2024 15:00",
        "14-Mar-24 15:00",
        "March 14, 2024 3:00 PM",
    ],
)
def test_parse_sort_key_infers_datetime_formats(cell):
    expected = [datetime(2024, 3, 14, 15), datetime(2024, 3, 15)]
    actual = parse_datetimes([cell, "2024-03-15"])
    assert actual == expected


def test_parse_sort_key_rejects_ambiguous_day_and_month():
    with pytest.raises(InputError, match=r"row 1 .*`date_format='%d/%m/%Y'`"):
        parse_datetimes(["01/01/2024", "01/02/2024"])


def test_parse_sort_key_infers_day_first_from_other_cells():
    assert parse_datetimes(["01/02/2024", "13/02/2024"])[0] == datetime(2024, 2, 1)


def test_parse_sort_key_extends_date_format_with_time():
    assert parse_datetimes(["01/02/2024 06:00"], date_format="%m/%d/%Y") == [datetime(2024, 1, 2, 6)]


def test_parse_sort_key_reports_invalid_cell():
    with pytest.raises(InputError, match=r"row 1 .*'soon'"):
        parse_datetimes(["2024-01-01", "soon"])


@pytest.mark.parametrize(
    ("cell", "date_format"),
    [
        ("14/03/2024 15:00:01.2", "%d/%m/%Y %H:%M:%S.%f"),
        ("2024-03-14 15:00:01,25", "%Y-%m-%d %H:%M:%S,%f"),
        ("20240314150001200", "%Y%m%d%H%M%S%f"),
        ("14/03/2024 15", "%d/%m/%Y %H"),
        ("14/03/2024 3 PM", "%d/%m/%Y %I %p"),
        ("2024 074", "%Y %j"),
        ("03/2024", "%m/%Y"),
        ("Thu Mar 14 15:00:01 2024", "%c"),
        ("14/03/2024 15:00 GMT", "%d/%m/%Y %H:%M %Z"),
    ],
)
def test_date_format_matches_strptime(cell, date_format):
    assert parse_datetimes([cell], date_format) == [datetime.strptime(cell, date_format)]


def test_date_format_rejects_ambiguous_time_zone():
    cells = ["14/03/2024 15:00 CST"]
    with pytest.raises(InputError, match="abbreviation in `date_format`"):
        parse_datetimes(cells, "%d/%m/%Y %H:%M %Z")
    assert parse_datetimes(cells, "%d/%m/%Y %H:%M CST") == [datetime(2024, 3, 14, 15)]


@pytest.mark.parametrize(("last_cell", "expected_month"), [("13/02/2024", 2), ("02/13/2024", 1)])
def test_resolve_date_format_reads_later_chunks(monkeypatch, last_cell, expected_month):
    monkeypatch.setattr(readers, "CHUNK_ROW_COUNT", 1)
    frame = pl.DataFrame({"day": ["01/02/2024", "03/04/2024", last_cell]})
    chunks = open_chunks(frame)
    date_format = resolve_date_format(chunks, "day", frame["day"], None)
    [duration] = chunks[0].read_columns().parse_sort_key("day", date_format)
    assert (EPOCH + duration).month == expected_month


def test_refine_sort_key_orders_nanoseconds_and_distant_years():
    cells = ["1000-01-01", "1000-01-02", "2024-01-01 00:00:00", "2024-01-01 00:00:00.000000002"]
    cells += ["2024-01-01 00:00:00.00000001", "2024-01-01 00:00:00.000001", "9999-12-30", "9999-12-31"]

    def compute_keys(column):
        table = read_table(pl.DataFrame({"time": column}))
        return table.refine_sort_key("time", table.parse_sort_key("time")).tolist()

    keys = compute_keys(cells)
    assert keys == sorted(set(keys))
    assert compute_keys(pl.Series(cells[3:5]).str.to_datetime(time_unit="ns")) == keys[3:5]
