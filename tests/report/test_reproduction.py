from pathlib import Path

import numpy as np
import polars as pl
import pytest
from report.result_builders import build_solution

from stateworth.report.reproduction import format_reproduction_command


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            {
                "log": [Path("my log.csv"), "-b.csv"],
                "state": ("a", "b"),
                "terminated": "outs = 3",
                "workers": 2,
            },
            "stateworth estimate 'my log.csv' ./-b.csv --state a,b --terminated 'outs = 3'",
        ),
        (
            {
                "methods": ["mc", "td:n=1|2"],
                "problem": "cliff",
                "at": np.array([1, 5]),
                "by_state": True,
                "seed": 0,
            },
            "stateworth estimate cliff -m mc -m 'td:n=1|2' --at 1,5 --by-state --seed 0",
        ),
        (
            {"log": pl.DataFrame({"a": [1]}), "gamma": np.float64(0.9)},
            "# log: the DataFrame that was passed in\nstateworth.estimate(log=log, gamma=0.9)",
        ),
        ({"log": "a.csv", "state": ["x,y"]}, "stateworth.estimate(log='a.csv', state=['x,y'])"),
    ],
)
def test_reproduction_command_formats_arguments(arguments, expected):
    assert format_reproduction_command("estimate", arguments) == expected


def test_reproduction_command_omits_seed_of_solve(tmp_path):
    build_solution(arguments={"problem": "cliff", "seed": 0}).save(tmp_path / "report.html")
    assert "<code>stateworth solve cliff</code>" in (tmp_path / "report.html").read_text("utf-8")
