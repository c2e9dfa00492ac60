import dataclasses
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stateworth as sw
from stateworth.cli.translation import translate_keywords
from stateworth.messages import format_argument


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`gamma`", "--gamma"),
        ("`cut_off='end'`", "--cut-off end"),
        ("`by_action=True`", "--by-action"),
        ("`by_action=False`", "no --by-action"),
        ("`weight=''`", "--weight ''"),
        ("`elapsed='-days'`", "--elapsed=-days"),
        ("`methods`", "--method"),
        ("`method='td:step=0.1|0.2'`", "--method 'td:step=0.1|0.2'"),
        ("`executor`", "--scheduler"),
        ("`order='date,time'`", "--order date,time"),
        ("`tolerance=1e-06`", "--tolerance 1e-06"),
        ("`reward=-1`", "--reward=-1"),
        ("`state='a`b'`", "--state 'a`b'"),
        ("Set `gamma=0.9` or `time_limit`.", "Set --gamma 0.9 or --time-limit."),
    ],
)
def test_translate_keywords_gives_flags(message, expected):
    assert translate_keywords(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "`dask scheduler`",
        "`step`",
        "`keep_runs=True`",
        "`runs=range(38, 39)`",
        "`log`",
        "gamma",
        r"`state='\x'`",
    ],
)
def test_translate_keywords_keeps_other_text(message):
    assert translate_keywords(message) == message


@given(st.text() | st.text("`'\"\\ -$a"))
def test_translate_keywords_quotes_any_string_for_shell(value):
    expected = [f"--reward={value}"] if value.startswith("-") else ["--reward", value]
    actual = shlex.split(translate_keywords(format_argument("reward", value)))
    assert actual == expected


def test_error_names_keyword_in_python_and_flag_in_command(run_cli):
    with pytest.raises(sw.InputError, match="`tolerance` must"):
        sw.solve("cliff", tolerance=-1)
    assert "Error: --tolerance must" in run_cli("solve cliff --tolerance -1").stderr


def test_result_names_keywords_in_python_and_flags_in_command(run_cli, monkeypatch):
    result = dataclasses.replace(
        sw.estimate({"episode": [1], "state": ["`gamma`"], "reward": [1]}),
        summary=("Summary with `gamma=0.5`.",),
        reading="Description with `order`.",
        findings=(sw.Finding("cut-off", "Message with `truncated`.", "Advice with `cut_off='end'`."),),
    )
    for expected in ["with `gamma=0.5`.", "with `order`.", "with `truncated`.", "with `cut_off='end'`."]:
        assert expected in repr(result)

    monkeypatch.setitem(vars(sw), "estimate", lambda **_: result)
    report = run_cli("estimate log.csv -o report.html")
    table = run_cli("estimate log.csv --format csv")
    for actual in [report.stdout + report.stderr, table.stderr, Path("report.html").read_text("utf-8")]:
        for expected in ["with --gamma 0.5.", "with --order.", "with --truncated.", "with --cut-off end."]:
            assert expected in actual
    # The labels in a table are data, and are not translated.
    assert "`gamma`" in report.stdout
    assert "`gamma`" in table.stdout


def test_save_hint_names_method_in_python_and_flag_in_command(run_cli):
    python_text = repr(sw.solve("slippery-grid:size=8"))
    command_text = run_cli("solve slippery-grid:size=8").stdout
    assert ".save(" in python_text
    assert "-o FILE" not in python_text
    assert "-o FILE" in command_text
    assert ".save(" not in command_text
