"""Run every command and code block in the manual, and the example scripts."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from stateworth import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS_WITHOUT_FIGURE = ["demo", "new_rule"]
SCRIPTS_WITH_FIGURE = [
    "windy",
    "cliff",
    "cliff_steps",
    "maximization_bias",
    "n_step",
    "td_lambda",
    "true_online",
    "tracking",
    "dyna",
    "state_aggregation",
    "n_step_aggregation",
    "mountain_car",
    "mountain_car_values",
]
SETUP_PROGRAMS = ["pip", "make", "python3", "."]  # The manual's commands for these programs are not run.

CODE_BLOCK_PATTERN = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```", re.DOTALL | re.MULTILINE)
LOCAL_LINK_PATTERN = re.compile(r"\]\((?P<path>[\w./-]*)#?(?P<anchor>[\w-]*)\)")
HEADING_PATTERN = re.compile(r"^#+ (.*)", re.MULTILINE)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Work in a temporary directory that has the sample logs, with the example modules importable."""
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("MPLBACKEND", "agg")


def run_shell_block(code):
    """Run each `stateworth` command in `code`, and assert that it succeeds."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if not words:
            continue
        program, *arguments = words
        if program != "stateworth":
            assert program in SETUP_PROGRAMS, f"Unknown program in the command: {line}"
            continue
        with pytest.raises(SystemExit) as exit_info:
            cli.main(arguments)
        assert exit_info.value.code == 0, line


def find_anchors(page):
    """Return the anchor of each heading of `page`, as GitHub generates it."""
    headings = HEADING_PATTERN.findall(page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "--figures", "figures"])
    runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_blocks_run(page):
    namespace = {"__name__": "__main__"}  # The Python blocks of a page share their variables.
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            run_shell_block(code)
        elif language == "toml":
            # The block starts with a comment that names the file which later blocks read: "# maze.toml".
            file_name = code.split()[1]
            Path(file_name).write_text(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for path, anchor in LOCAL_LINK_PATTERN.findall(page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in find_anchors(target)


@pytest.mark.parametrize("name", SCRIPTS_WITHOUT_FIGURE + SCRIPTS_WITH_FIGURE)
def test_example_prints_table_and_saves_figure(name, monkeypatch, capsys):
    run_example(name, monkeypatch)
    decimal_numbers = re.findall(r"\d\.\d", capsys.readouterr().out)
    assert len(decimal_numbers) > 10
    assert Path(f"figures/{name}.png").exists() == (name in SCRIPTS_WITH_FIGURE)


def test_example_lesson_matches_original_results_within_sampling_error(monkeypatch, capsys):
    run_example("lesson", monkeypatch)
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]

    def parse_row(label):
        """Return the numbers on the first line that starts with `label`."""
        line = next(line for line in lines if line.startswith(label))
        return [float(word) for word in line.removeprefix(label).split()]

    # Each tolerance is four standard errors of the difference between two simulations of that size.
    assert parse_row("Fraction of episodes that revisit a cell:") == pytest.approx([0.330], abs=0.013)
    assert parse_row("expected_td_near_pit") == pytest.approx([-2.59, 0.37], abs=0.07)

    expected_biases = [-4.63, -4.25, -2.78, -1.52, -0.64, -0.13]
    assert parse_row("goal reward only")[:6] == pytest.approx(expected_biases, abs=0.2)
    _, _, bias_at_50_episodes, *_, sd_at_50_episodes = parse_row("backward updates")
    assert [bias_at_50_episodes, sd_at_50_episodes] == pytest.approx([0.02, 2.77], abs=0.5)

    assert parse_row("td:step=n^-0.85")[-3:] == pytest.approx([0.379, 0.260, 0.204], rel=0.2)
    assert parse_row("two_phase_td")[-1] == pytest.approx(0.297, rel=0.2)

    expected_values_by_sweep = [-1, -1.9, -3.94, -4.61, -3.03, -2.88, -2.37]
    assert parse_row("V(13) after each of 12 exact sweeps:")[:7] == expected_values_by_sweep
    assert len(list(Path("figures").glob("*.png"))) == 6
