import pickle
import subprocess
import sys
from datetime import date

import polars as pl
import pytest

from stateworth import InputError
from stateworth.tables import text_blocks
from stateworth.tables.expressions import compile_expression, find_expression_columns
from stateworth.tables.readers import open_chunks

CSV_TEXT = """\
name,amount,done,bases,outs,net,net profit,due,closed,id,clock,missing,flag
a b,1.5,true,001,3,1,10,3/9/2024,3/14/2024,1234567890123456789,9:30,NA,t
NA,-2,false,010,12,2,20,10/13/2024,,1234567890123456788,10:00,10,f
001,1200,,1,,3,nan,1/1/2024,1/1/2024,7,23:00,9,t
"""


@pytest.fixture
def csv_path(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(CSV_TEXT)
    return path


def evaluate_expression(source, text, date_format=None):
    chunks = open_chunks(source)
    expression = pickle.loads(pickle.dumps(compile_expression(text, chunks, date_format)))
    return [value for chunk in chunks for value in expression.evaluate(chunk.read_columns())]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("amount / 2", [0.75, -1, 600]),
        ("name in ('NA', '001')", [0, 1, 1]),
        ("not done", [0, 1, 1]),
        ("coalesce(done, true)", [1, 0, 1]),
        ("flag = 1", [1, 0, 1]),
        ("flag * 2 + (net > 1)", [2, 1, 3]),
        ("done = true", [1, 0, 0]),
        ("-1", [-1, -1, -1]),
        ("1 / 2", [0.5, 0.5, 0.5]),
        ("net // 2", [0, 1, 1]),
        ("bases = '001'", [1, 0, 0]),
        ("bases = '001' or bases > 5", [1, 1, 0]),
        ("OUTS = 3", [1, 0, None]),
        ("outs in (-1, 12.0)", [0, 1, None]),
        ("outs IS NOT NULL", [1, 1, 0]),
        ('"net profit" is null', [0, 0, 1]),
        ("(outs > 3) is null", [0, 0, 1]),
        ('2 * "net profit"', [20, 40, None]),
        ("`net profit` > net", [1, 1, None]),
        ("outs between net and 9", [1, 0, None]),
        ("outs not between 1 and 9", [0, 1, None]),
        ("least(outs, bases)", [1, 10, 1]),
        ("coalesce(outs, -1)", [3, 12, -1]),
        ("if(done, amount, 0)", [1.5, 0, 0]),
        ("case when net = 1 then outs when done then 1 else 0.5 end", [3, 0.5, 0.5]),
        ("case bases when '001' then 1 else 0 end", [1, 0, 0]),
        ("name = bases", [0, 0, 0]),
        ("name < 'b'", [1, 1, 1]),
        ("net / 3000000.0", pytest.approx([1 / 3e6, 2 / 3e6, 1e-6], rel=1e-15, abs=0)),
        ("power(10, outs)", [1e3, 1e12, None]),
        ("(net * 4000000000) * 4000000000", [1.6e19, 3.2e19, 4.8e19]),
        ("id = 1234567890123456789", [1, 0, 0]),
        ("id % 2", [1, 0, 1]),
        ("round(amount / 7, 1)", [0.2, -0.3, 171.4]),
        ("log(net * 4, 2) >= 3", [0, 1, 1]),
        ("cast(bases as int) + try_cast(net as int)", [2, 12, 4]),
        ("try_cast(missing as double)", [None, 10, 9]),
        ("substr(bases, 2, 1) = '1'", [0, 1, 0]),
        ("left(bases, net) || 'x'", ["0x", "01x", "1x"]),
        ("left(bases, 2) > 0", [0, 1, 1]),
        ("name not like 'a%' and name ~ 'N'", [0, 1, 0]),
        ("nullif(missing, 'NA') > outs", [None, 0, None]),
        ("closed > due", [1, None, 0]),
        ("coalesce(closed, due) >= '3/10/2024'", [1, 1, 0]),
        ("due = '3/9/2024'", [1, 0, 0]),
        ("due = '2024-03-09'", [1, 0, 0]),
        ("due > date '2024-03-09'", [0, 1, 0]),
        ("due + interval '5 days' = closed", [1, None, 0]),
        ("closed - due > interval '2 days'", [1, None, 0]),
        ("extract(month from due) + date_part('day', due)", [12, 23, 2]),
        ("length(due)", [8, 10, 8]),
        ("clock < '10:00'", [1, 0, 0]),
        ("clock < time '10:00:00'", [1, 0, 0]),
    ],
)
def test_expression_gives_each_operand_its_type(csv_path, text, expected):
    assert evaluate_expression(csv_path, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("day >= '2024-01-02'", [0, 1]),
        ("day = '2024-01-01'", [1, 0]),
        ("x * x", [1.6e19, 1]),
        ("x = '1'", [0, 1]),
    ],
)
def test_expression_reads_typed_columns_as_it_reads_text(text, expected):
    frame = pl.DataFrame({"day": [date(2024, 1, 1), date(2024, 1, 2)], "x": [4_000_000_000, 1]})
    assert evaluate_expression(frame, text) == expected
    assert evaluate_expression(frame.cast(pl.String), text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 * net profit", "double quotes"),
        ("(2 * net profit)", "double quotes"),
        ("else net", "neither a column nor"),
        ("net; outs", "neither a column nor"),
        ("name = 'a", "not closed"),
        ("(missing) > (net)", r"row 2 .*'missing' is 'NA'"),
        ("nett + 1", "Did you mean 'net'"),
        ("due > 'soon'", "'soon' is not an unambiguous date"),
        ("unknown_function(net)", "Cannot evaluate"),
        ("(" * 900 + "1" + ")" * 900, "neither a column nor"),
    ],
    ids=lambda value: value[:20],
)
def test_expression_reports_invalid_input(csv_path, text, message):
    with pytest.raises(InputError, match=message):
        evaluate_expression(csv_path, text)


@pytest.mark.parametrize(
    "template",
    [
        "amount in (select amount from read_csv('{path}'))",
        "amount in ( /* */ SELECT amount from read_csv('{path}'))",
        "exists (with t as (select * from read_csv('{path}')) select * from t)",
        "sum(amount)",
        "lag(amount) over (order by name)",
    ],
)
def test_compile_expression_rejects_cross_row_expression(csv_path, template):
    with pytest.raises(InputError, match="depends on other rows"):
        compile_expression(template.format(path=csv_path), open_chunks(csv_path), None)


def test_column_has_one_type_in_all_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 16)
    path = tmp_path / "table.csv"
    path.write_text("a,b\n" + "10,9\n" * 20 + "x,y\n" * 20)
    with pytest.raises(InputError, match=r"row 22 .*'x'"):
        evaluate_expression(path, "a > b")


def test_evaluate_condition_treats_null_as_false(csv_path):
    [chunk] = open_chunks(csv_path)
    expression = compile_expression("outs > 1", [chunk], None)
    assert expression.evaluate_condition(chunk.read_columns()).tolist() == [True, True, False]


def test_find_expression_columns_lists_names_in_order():
    assert find_expression_columns('b + "a b" * b > extract(day from c)') == ("b", "a b", "c")


def test_numeric_constant_does_not_import_parser():
    code = (
        "import sys; from stateworth.tables.expressions import compile_expression; "
        "compile_expression('-1.5', [], None); sys.exit('sqlglot' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
