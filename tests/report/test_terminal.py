import polars as pl
import pytest
from report.result_builders import GRID_LAYOUT, MARKUP_LABELS, build_estimate, build_solution, build_study
from rich.cells import cell_len

import stateworth as sw
from stateworth.report.terminal import replace_unencodable_characters


def get_second_paragraph(result):
    return repr(result).split("\n\n")[1]


def test_repr_starts_with_summary_and_ends_with_findings():
    lines = repr(build_estimate()).splitlines()
    assert lines[:2] == ["Values of <i>log</i>", "The best state is <b>x</b>."]
    assert lines[-1] == "Note: </script> has few episodes. Log more."


def test_repr_shows_labels_verbatim_in_aligned_columns():
    header, *rows = get_second_paragraph(build_estimate()).splitlines()
    assert [row.split("  ")[0] for row in rows] == MARKUP_LABELS
    assert all(cell_len(row) == cell_len(header) for row in rows)


def test_repr_escapes_control_characters():
    text = "a\x1b[2J\r\n\x9b\u202eb"
    finding = sw.Finding("thin", message=text, advice=text)
    estimate = build_estimate({text: [text]}, title=text, summary=(text,), findings=(finding,))
    assert repr(estimate).count(r"a\x1b[2J\r\n\x9b\u202eb") == 6


def test_repr_shows_grid_with_arrows():
    grid = get_second_paragraph(build_solution())
    expected = [["S", "1.50", "→", "4.25", "→", "G"], ["-2.00", "↑", "#", "9.00", "↑"]]
    assert [line.split() for line in grid.splitlines()] == expected
    ascii_grid = replace_unencodable_characters(grid + "日", "ascii")
    assert ascii_grid.split()[-5:] == ["-2.00", "^", "#", "9.00", "^\\u65e5"]


def test_repr_shows_no_arrows_for_uniform_policy():
    policy = pl.DataFrame({"state": 0, "action": list(GRID_LAYOUT.moves), "probability": 0.25})
    assert set("↑→↓←").isdisjoint(repr(build_solution(policy=policy)))


def test_repr_of_long_estimate_keeps_most_visited_rows():
    text = repr(build_estimate({"state": [f"s{index}" for index in range(1000)]}))
    assert "s999 " in text
    assert "s960 " in text
    assert "s959 " not in text
    assert "40 most visited of 1,000 rows" in text
    assert ".save(" in text


def test_repr_with_credit_does_not_interpret_column_names_of_log():
    def format_rows(low_name, high_name, visits_name):
        log = {"episode": range(60), "state": ["a"] * 60, "reward": [index / 7 for index in range(60)]}
        log |= {low_name: [0.5] * 60, high_name: [900.5] * 60, visits_name: range(60)}
        _, *rows = get_second_paragraph(sw.estimate(pl.DataFrame(log), credit=True)).splitlines()
        return [row.split() for row in rows]

    assert format_rows("low", "high", "visits") == format_rows("x", "y", "z")


def test_repr_of_long_study_keeps_last_checkpoint_of_each_method():
    text = repr(build_study(["mc", "td"], checkpoints=range(1, 501)))
    rows = [line.split() for line in text.splitlines()]
    assert [row[0] for row in rows if row[1:2] == ["500"]] == ["mc", "td"]
    assert "20 of 500 checkpoints" in text


def test_repr_of_study_does_not_build_state_table():
    study = build_study(build_state_table=lambda: pytest.fail("the state table was built"))
    assert "rms" in repr(study)


def test_repr_of_simulation_generates_only_first_batch():
    def generate_batches():
        yield pl.DataFrame({"step": range(100)})
        pytest.fail("the second batch was generated")

    simulation = sw.Simulation(command="simulate", title="Log", generate_batches=generate_batches)
    assert "first 40 steps" in repr(simulation)
