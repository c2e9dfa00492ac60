import polars as pl
import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def log():
    """Three episodes. By batch TD, V(b) = (2 + 4 + 9) / 3 = 5 and V(a) = 1 + V(b) = 6."""
    rows = [
        (1, 0, "phone", "a", "x", 0),
        (1, 1, "phone", "b", "x", 2),
        (2, 0, "phone", "a", "x", 2),
        (2, 1, "phone", "b", "y", 4),
        (3, 0, "desktop", "b", "y", 9),
    ]
    return pl.DataFrame(rows, ["episode", "step", "device", "state", "action", "reward"], orient="row")
