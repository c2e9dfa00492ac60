import json
from pathlib import Path

import polars as pl
import pytest


@pytest.fixture(autouse=True)
def model_file(working_directory, run_cli):
    Path("log.csv").write_text("episode,state,reward\n1,a,1\n1,b,2\n2,b,4\n")
    assert run_cli("estimate log.csv -m batch-td -o model.npz").exit_code == 0


def test_predict_combines_files_and_counts_unseen_states(run_cli):
    Path("1.csv").write_text("id,state\n007,b\n008,z\n")
    pl.DataFrame({"state": ["a"], "size": [2]}).write_parquet("2.parquet")
    output = run_cli("predict model.npz 1.csv 2.parquet --format json -o out.parquet -o out.html")
    rows = json.loads(output.stdout)
    assert [(row["id"], row["size"], row["value"]) for row in rows] == [
        ("007", None, 3),
        ("008", None, None),
        (None, 2, 4),
    ]
    assert list(rows[0])[-3:] == ["value", "low", "high"]
    assert pl.read_parquet("out.parquet")["value"].to_list() == [3, None, 4]
    assert "In 1 of 3 rows, the state is unseen" in output.stderr


def test_predict_accepts_file_without_rows(run_cli):
    Path("empty.csv").write_text("state\n")
    assert run_cli("predict model.npz empty.csv -o out.csv -o out.html").exit_code == 0
    assert Path("out.csv").read_text() == "state,value,low,high\n"


def test_solve_accepts_model_file_without_log(run_cli):
    Path("log.csv").unlink()
    assert json.loads(run_cli("solve model.npz --overall --format json").stdout) == [{"value": 3.5}]


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("predict model.npz log.csv -o log.csv", "one of the inputs"),
        ("predict log.csv model.npz", "not a model"),
        ("predict missing.npz log.csv", "Cannot read missing.npz"),
        ("solve cliff -o out.npz", "solve has none"),
    ],
)
def test_model_file_error_has_exit_code_2(run_cli, command_line, expected_text):
    output = run_cli(command_line)
    assert output.exit_code == 2
    assert expected_text in output.stderr
