import dataclasses
import html
import inspect
import io
import json
import re
import shlex
import socket
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import stateworth as sw
from stateworth.cli.commands import COMMANDS
from stateworth.cli.options import LOG_OPTIONS
from stateworth.logs.options import LogOptions

MARKUP_LABELS = ["<b>x</b>", "</script>", "$5 and $6", "[red]", "=1+1", "_x", "日本"]


def test_help_shows_examples_without_importing_large_libraries(start_python):
    help_text, import_log = start_python("-X", "importtime", "-m", "stateworth", "--help").communicate()
    assert all(f"stateworth {name} " in help_text for name in COMMANDS)
    assert "click" in import_log
    assert not re.search("numpy|polars|numba|rich|matplotlib|jinja2", import_log)


def test_subcommand_help_does_not_import_large_libraries(start_python):
    _, import_log = start_python("-X", "importtime", "-m", "stateworth", "estimate", "--help").communicate()
    assert "click" in import_log
    assert not re.search("numpy|polars|pydantic|rich", import_log)


def test_text_output_does_not_import_plotting_libraries(start_python):
    process = start_python(
        "-X", "importtime", "-m", "stateworth", "solve", "slippery-grid", "-o", "values.csv"
    )
    _, import_log = process.communicate()
    assert process.returncode == 0
    assert not re.search(r"\| +(matplotlib|jinja2)", import_log)


def test_version_option_prints_version(run_cli):
    assert run_cli("--version") == (0, f"stateworth {sw.__version__}\n", "")


def test_help_examples_run(run_cli):
    for name, command in COMMANDS.items():  # In this order, `simulate` writes the log that the others read.
        assert command.example_arguments in run_cli(f"{name} --help").stdout
        output = run_cli(f"{name} {command.example_arguments} --workers 1")
        assert output.exit_code == 0, output.stderr
        assert output.stdout.strip()


@pytest.mark.parametrize("name", COMMANDS)
def test_options_match_function_parameters(name):
    command = COMMANDS[name]
    parameters = inspect.signature(getattr(sw, name)).parameters.keys()
    expected = parameters - {"gamma", "seed", "workers", "executor", "keep_runs"}
    expected -= {"axes", "terminal", "regressor"}  # They go with objects that only Python callers can pass.
    actual = {*command.arguments, *command.options} - {"overall", "scheduler"}
    assert actual == expected
    assert ("scheduler" in command.options) == ("executor" in parameters)


def test_log_options_match_log_options_class():
    assert {*LOG_OPTIONS, "player", "features"} == {field.name for field in dataclasses.fields(LogOptions)}


def test_format_option_writes_only_table_to_stdout(run_cli):
    expected = sw.solve("slippery-grid", gamma=0.5)
    output = run_cli("solve slippery-grid --gamma 0.5 --format csv")
    actual_table = pl.read_csv(io.StringIO(output.stdout))
    assert_frame_equal(actual_table, expected.table, check_exact=True, check_dtypes=False)
    assert expected.title in output.stderr

    output = run_cli("solve slippery-grid --gamma 0.5 --format json --overall -o overall.json")
    assert json.loads(output.stdout) == expected.overall.to_dicts()
    assert json.loads(Path("overall.json").read_text()) == expected.overall.to_dicts()


def test_estimate_combines_logs_and_prints_findings_to_stderr(run_cli):
    Path("a.csv").write_text("episode,state,reward\n1,A,1\n")
    Path("b.csv").write_text("episode,state,reward\n2,A,4\n")
    rows = json.loads(run_cli("estimate a.csv b.csv --format json").stdout)
    assert rows[0]["value"] == pytest.approx(2.5)
    output = run_cli("estimate a.csv b.csv")
    assert "Note: " in output.stderr
    assert "Note: " not in output.stdout


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("slove cliff", "Did you mean 'solve'"),
        ("solve cliff --gama 1", "--gamma"),
        ("solve clif", "Did you mean 'cliff'"),
        ("solve cliff --gamma 2", "--gamma"),
        ("solve cliff --gamma nan", "finite number"),
        ("solve cliff --format jsn", "Did you mean 'json'"),
        ("solve cliff --workers 0", "--workers"),
        ("simulate cliff --episodes 1.5", "integer"),
        ("simulate cliff --overall", "--overall"),
        ("compare cliff -m sarsaa --episodes 1", "Did you mean 'sarsa'"),
        ("compare cliff --change 500", "N=PROBLEM"),
        ("compare cliff --change slippery-grid:slip=0", "integer"),
        ("compare cliff --change 5000=cliff", "A count in --change must be below"),
        ("compare", "Missing argument"),
        ("estimate missing.csv", "missing.csv"),
    ],
)
def test_invalid_input_exits_2_with_one_message(run_cli, command_line, expected_text):
    output = run_cli(command_line)
    assert output.exit_code == 2
    assert output.stdout == ""
    assert output.stderr.count("Error: ") == 1
    assert expected_text in output.stderr


def test_output_does_not_overwrite_changed_problem(run_cli):
    sw.problem("random-walk").table.write_csv("later.csv")
    original_text = Path("later.csv").read_text()
    assert run_cli("compare random-walk --gamma 1 --change 5=later.csv -o later.csv").exit_code == 2
    assert Path("later.csv").read_text() == original_text


def test_repeated_option_is_rejected(run_cli):
    output = run_cli("estimate log.csv --state device --state page")
    assert output.exit_code == 2
    assert "--state" in output.stderr
    assert "more than once" in output.stderr


@pytest.mark.parametrize(
    "command_line",
    [
        "compare slippery-grid -m mc -m td:step=0.1|0.2 --runs 5 --episodes 20 --at 5,20 --seed 3",
        "simulate slippery-grid --steps 1e2 --time-limit 3 --seed 4",
        "solve slippery-grid --optimal --by-action --gamma 0.5",
        "compare cliff -m sarsa -m q-learning --runs 3 --episodes 5 --by-action",
        "compare random-walk -m td:step=0.1 -m td:step=0.2 --runs 3 --episodes 5 --by-state",
        "compare random-walk -m td:step=0.1|0.2 --runs 3 --episodes 9 --sweep-score mean "
        "--change 6=random-walk:left_reward=2 --change 3=random-walk:left_reward=-1",
        "train cliff -m sarsa --episodes 20 --seed 2 --by-action",
        "estimate log.csv --gamma 0.9 --level 0.8 --cut-off drop -m batch-td",
        "estimate log.csv --credit --history 1",
        "estimate log.csv --by-action",
        "improve log.csv --gamma 0.9",
    ],
)
def test_reproduction_command_gives_same_table(run_cli, command_line):
    sw.simulate("slippery-grid", episodes=50, policy="uniform").save("log.csv")
    expected = run_cli(f"{command_line} --format csv -o report.html")
    assert expected.exit_code == 0
    page = Path("report.html").read_text("utf-8")
    _, *arguments = shlex.split(html.unescape(re.search("<code>(.*)</code>", page)[1]))
    actual = run_cli("", *arguments, "--format", "csv")
    assert actual.stdout == expected.stdout


def test_saved_policy_can_be_loaded_and_plotted(run_cli):
    run_cli("solve slippery-grid --optimal -o policy.csv")
    sw.Policy.load("policy.csv").save("policy.html")
    assert "Number of states by action" in Path("policy.html").read_text("utf-8")


@pytest.mark.parametrize("extension", ["csv", "parquet", "json"])
def test_labels_round_trip_through_saved_log_and_policy(run_cli, extension):
    next_states = [*MARKUP_LABELS[1:], "end"]
    transitions = pl.DataFrame(
        {
            "state": MARKUP_LABELS,
            "action": MARKUP_LABELS,
            "next_state": next_states,
            "probability": 1,
            "reward": 1,
        }
    )
    transitions.write_parquet("problem.parquet")
    run_cli(f"solve problem.parquet --optimal -o policy.{extension}")
    run_cli(f"simulate problem.parquet --policy policy.{extension} --episodes 60 -o log.{extension}")
    rows = json.loads(run_cli(f"estimate log.{extension} --format json").stdout)
    expected = {label: len(MARKUP_LABELS) - index for index, label in enumerate(MARKUP_LABELS)}
    actual = {row["state"]: row["value"] for row in rows}
    assert actual == pytest.approx(expected)


def test_scheduler_option_gives_same_study_as_local_run(run_cli):
    distributed = pytest.importorskip("distributed")
    command_line = "compare slippery-grid -m td --runs 8 --episodes 10 --format csv"
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        actual = run_cli(f"{command_line} --scheduler {cluster.scheduler_address}")
        assert cluster.scheduler.n_tasks > 0
    assert actual.stdout == run_cli(command_line).stdout


def test_scheduler_option_reports_unreachable_scheduler(run_cli, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("stateworth.cli.dispatch.CONNECTION_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        _, port = non_listening_socket.getsockname()
        output = run_cli(f"simulate cliff --steps 1 --scheduler tcp://127.0.0.1:{port}")
    assert output.exit_code == 2
    assert output.stderr.startswith("Error: No Dask scheduler")
    assert output.stderr.count("\n") == 1


def test_scheduler_option_rejects_cluster_without_workers(run_cli):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        output = run_cli("compare random-walk --scheduler", cluster.scheduler_address)
    assert output.exit_code == 2
    assert "no workers" in output.stderr
