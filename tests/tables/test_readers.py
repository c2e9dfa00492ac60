import gzip
from pathlib import Path

import pytest

from stateworth import InputError
from stateworth.tables import text_blocks
from stateworth.tables.readers import read_table

STANDARD_CSV = "name,amount,done\na b,1.5,true\nNA,-2,false\n001,1200,true\n"

CSV_VARIANTS = {
    "standard": STANDARD_CSV,
    "semicolons": STANDARD_CSV.replace(",", ";").replace(".", ","),
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "pipes": STANDARD_CSV.replace(",", "|"),
    "byte-order mark": "\ufeff" + STANDARD_CSV,
    "crlf": STANDARD_CSV.replace("\n", "\r\n"),
    "cr": STANDARD_CSV.replace("\n", "\r"),
    "padded cells": STANDARD_CSV.replace(",", " , "),
    "padded quotes": STANDARD_CSV.replace("a b,", '"a b" , ').replace("1200", ' "1,200.00"'),
    "empty rows": "\n" + STANDARD_CSV.replace("\n", "\n\n,,\n"),
    "title": "Export, 3 May\n\n" + STANDARD_CSV,
    "comment": "# Export, all rows, 3 May\n" + STANDARD_CSV,
    "title with delimiters": "Export,,\n,,\n" + STANDARD_CSV,
    "delimiter directive": "sep=;\n" + STANDARD_CSV.replace(",", ";"),
    "trailing delimiters": "name,amount,done\na b,1.5,true,\nNA,-2,false,\n001,1200,true,\n",
    "row numbers": ",name,amount,done\n0,a b,1.5,1\n1,NA,-2,0\n2,001,1200,1\n",
    "spreadsheet formats": 'Name,AMOUNT,Done\na b,$1.50,Yes\nNA,(2),\n001,"1,200",y',
}


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file, and reads the file as a table."""

    def write_and_read(content, file_name="table.csv", **options):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return write_and_read


def assert_standard_values(table):
    """Assert that `table` parses to the values in STANDARD_CSV."""
    assert table.parse_labels("name").to_list() == ["a b", "NA", "001"]
    assert table.parse_numbers("amount").tolist() == [1.5, -2, 1200]
    assert table.parse_booleans("done").tolist() == [True, False, True]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_table_detects_csv_variant(read_content, variant):
    assert_standard_values(read_content(CSV_VARIANTS[variant]))


def test_read_table_decompresses_gzip(read_content):
    assert_standard_values(read_content(gzip.compress(STANDARD_CSV.encode()), "table.csv.gz"))


def test_read_table_applies_encoding(read_content):
    assert_standard_values(read_content(STANDARD_CSV.encode("utf-16"), encoding="utf-16"))
    table = read_content("a,b\ncafé,1".encode("cp1252"), encoding="cp1252")
    assert table.frame["a"][0] == "café"


@pytest.mark.parametrize("file_name", ["array.json", "lines.json", "lines.jsonl", "object.json"])
def test_read_table_detects_json_structure(read_content, file_name):
    frame = read_content(STANDARD_CSV).frame
    content_by_file_name = {
        "array.json": frame.write_json(),
        "lines.json": frame.write_ndjson(),
        "lines.jsonl": frame.write_ndjson(),
        "object.json": f'{{"rows": {frame.write_json()}}}',
    }
    assert_standard_values(read_content(content_by_file_name[file_name], file_name))


def test_read_table_selects_sheet_and_skips_title(tmp_path):
    xlsxwriter = pytest.importorskip("xlsxwriter")
    pytest.importorskip("python_calamine")
    path = tmp_path / "workbook.xlsx"
    rows = [
        ["Export"],
        [],
        ["name", "amount", "done"],
        ["a b", 1.5, True],
        ["NA", -2, False],
        ["001", 1200, True],
    ]
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Cover").write_column(0, 0, ["notes", 1, "NA"])
        data_sheet = workbook.add_worksheet("Data")
        for row_index, row in enumerate(rows, 1):
            data_sheet.write_row(row_index, 1, row)

    largest_sheet = read_table(path)
    assert_standard_values(largest_sheet)
    assert largest_sheet.locator(0).startswith("row 5 of")
    assert read_table(path, sheet="cover").frame["notes"].to_list() == ["1", "NA"]
    with pytest.raises(InputError, match=r"Unknown `sheet` 'Date'.*Did you mean 'Data'"):
        read_table(path, sheet="Date")


def test_read_table_keeps_quote_inside_unquoted_cell(read_content):
    table = read_content('a,b\n5" pipe,1\n"x, y",2\n')
    assert table.frame["a"].to_list() == ['5" pipe', "x, y"]


def test_read_table_splits_blocks_outside_quotes(read_content, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 40)
    table = read_content("a,b\n" + '"x\ny\nz",1\n' * 30)
    assert table.frame["a"].to_list() == ["x\ny\nz"] * 30


def test_read_table_preserves_row_numbers_across_blocks(read_content, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 40)
    table = read_content("Title\na,b\n" + "x,1\n\n" * 30 + "x,one\n")
    with pytest.raises(InputError, match="row 63 of"):
        table.parse_numbers("b")


@pytest.mark.parametrize(
    ("content", "options", "expected_message"),
    [
        ("", {}, "is empty"),
        ("a,b\nx,1\ny,1,5\nz,2\n", {}, "more cells in row 3"),
        ("a,b,b\nx,1,2\n", {}, "More than one column"),
        ('a,b\nx,"1,234"\n', {}, "row 2 .*`decimal=','`"),
        ("a;b\nx;1.234\n", {}, "row 2 .*`decimal=','`"),
        ("a,b\nx,1.5\n", {"decimal": ","}, "row 2 .*Expected a number"),
        ("a,b\nx,1", {"decimal": ";"}, "Unknown `decimal` ';'"),
        ("a,b\ncafé,1".encode("cp1252"), {}, "`encoding='cp1252'`"),
        ("a,b\nx,1".encode("utf-16-le"), {}, "`encoding='utf-16'`"),
        ("a,b\nx,1", {"encoding": "klingon"}, "Unknown `encoding` 'klingon'"),
        ("a,b\nx,1", {"file_name": "x.parquet"}, "Cannot read"),
        ("a,b\nx,1", {"file_name": "x.csv.gz"}, "Cannot read"),
        ("[{", {"file_name": "x.json"}, "JSON"),
    ],
)
def test_read_table_rejects_invalid_file(read_content, content, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_content(content, **options).parse_numbers("b")


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("missing.csv", "no file"),
        (str(Path(__file__).parent), "is a directory"),
        (3, "type int"),
        ([], "type list"),
    ],
)
def test_read_table_rejects_invalid_source(source, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_table(source)


def test_read_table_rejects_url(tmp_path):
    with pytest.raises(InputError, match="only local files"):
        read_table((tmp_path / "table.csv").as_uri())


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1234), (",", 1.234)])
def test_parse_numbers_applies_decimal_mark(read_content, decimal, expected):
    actual = read_content('a,b\nx,"1,234"\n', decimal=decimal).parse_numbers("b")[0]
    assert actual == expected
