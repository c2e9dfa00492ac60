import dataclasses
import errno
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from report.result_builders import build_estimate, build_simulation, build_sweep_study

import stateworth as sw


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_save_selects_format_by_extension():
    estimate = build_estimate()
    for file_name in ("a.parquet", "a.json", "a.CSV", "a.png"):
        estimate.save(file_name)
    assert_frame_equal(pl.read_parquet("a.parquet"), estimate.table, check_exact=True)
    assert_frame_equal(pl.read_json("a.json"), estimate.table, check_exact=True)
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert not any(line.startswith("=") for line in Path("a.CSV").read_text("utf-8").splitlines())


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("a.hmtl", "Did you mean '.html'"),
        ("a", "extension"),
        ("missing/a.csv", "Cannot write"),
        ("~no-such-user/a.csv", "Cannot write"),
        (3, "must be a path"),
    ],
)
def test_save_rejects_invalid_path(path, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        build_estimate().save(path)
    assert not any(Path().iterdir())


@pytest.mark.parametrize("parameter", ["log", "policy", "problem"])
@pytest.mark.parametrize(
    "input_path",
    ["in/[a].csv", Path("in/../in/[a].csv"), "~/in/[a].csv", "*/*.csv", "symlink.csv", "hardlink.csv"],
)
def test_save_does_not_overwrite_input(parameter, input_path):
    Path("in").mkdir()
    Path("in/[a].csv").write_text("original")
    Path("symlink.csv").symlink_to("in/[a].csv")
    Path("hardlink.csv").hardlink_to("in/[a].csv")
    for output_path in ("in/[a].csv", "symlink.csv"):
        with pytest.raises(sw.InputError, match="one of the inputs"):
            build_estimate(arguments={parameter: input_path}).save(output_path)
    assert Path("in/[a].csv").read_text() == "original"


def test_save_does_not_overwrite_input_of_problem_or_earlier_result():
    original_text = "state,action,next_state,probability,reward\na,x,,1,1\n"
    Path("in").mkdir()
    Path("in/a.csv").write_text(original_text)
    Path("in/log.csv").write_text("episode,state,reward\n1,a,1\n")
    problem = sw.problem("in/a.csv")
    for result in (
        sw.solve(sw.problem(problem, gamma=0.5)),
        sw.solve(sw.problem(problem.table, policy="in/a.csv")),
        sw.solve(problem.table, policy=sw.Policy.load("in/a.csv")),
        sw.estimate(sw.simulate(problem, episodes=3)),
    ):
        with pytest.raises(sw.InputError, match="one of the inputs"):
            result.save("in/a.csv")
    with pytest.raises(sw.InputError, match="one of the inputs"):
        sw.estimate(["in/log.csv"]).save("in/log.csv")
    assert Path("in/a.csv").read_text() == original_text


@pytest.mark.parametrize("file_name", ["old.csv", "old.parquet", "old.json"])
def test_failed_save_leaves_only_original_file(file_name):
    def generate_failing_batches():
        yield build_simulation().table
        raise OSError(errno.ENOSPC, "No space left on device")

    Path(file_name).write_text("old")
    simulation = dataclasses.replace(build_simulation(), generate_batches=generate_failing_batches)
    with pytest.raises(sw.InputError, match=f"{file_name}.?: No space left"):
        simulation.save(file_name)
    assert [path.name for path in Path().iterdir()] == [file_name]
    assert Path(file_name).read_text() == "old"


def test_html_report_is_deterministic():
    build_sweep_study().save("a.html")
    build_sweep_study().save("b.html")
    assert Path("a.html").read_bytes() == Path("b.html").read_bytes()


@pytest.mark.parametrize("label_prefix", ["", "<" * 150], ids=["short labels", "long labels"])
def test_html_report_truncates_large_table(label_prefix):
    build_estimate({"state": [f"{label_prefix}{index}" for index in range(100_000)]}).save("large.html")
    assert Path("large.html").stat().st_size < 5e6
    assert "most visited of 100,000 rows are shown" in Path("large.html").read_text("utf-8")
