import json
import pickle
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import stateworth as sw

VERSION_1_FILE = Path(__file__).parent / "data" / "model-version-1.npz"  # The `log` fixture, by batch TD.


def save_with_changes(*, header=None, **arrays):
    """Copy the sample file to "changed.npz", with the given header keys and arrays replaced."""
    with np.load(VERSION_1_FILE) as archive:
        text = json.dumps(json.loads(archive["header"].tobytes()) | (header or {}))
        np.savez("changed.npz", **dict(archive) | arrays | {"header": np.frombuffer(text.encode(), np.uint8)})
    return "changed.npz"


def test_load_reads_format_version_1():
    assert sw.predict(VERSION_1_FILE, {"state": ["b", "a"]})["value"].to_list() == pytest.approx([5, 6])
    assert sw.solve(VERSION_1_FILE, optimal=True).table["value"].to_list() == pytest.approx([7.5, 6.5])


@pytest.mark.parametrize("options", [{"by": "device", "history": 1}, {"by_action": True}, {"credit": True}])
def test_loaded_estimate_predicts_prints_and_saves(log, options):
    estimate = sw.estimate(log, **options)
    estimate.save("first.npz")
    sw.load("first.npz").save("second.npz")
    loaded = pickle.loads(pickle.dumps(sw.load("second.npz")))
    assert_frame_equal(loaded.predict(log), estimate.predict(log), check_exact=True)
    assert_frame_equal(loaded.overall, estimate.overall, check_exact=True)
    assert_frame_equal(sw.problem(loaded).table, sw.problem(estimate).table, check_exact=True)
    assert estimate.summary[0] in repr(loaded)
    assert "reward" not in loaded.table


@pytest.mark.parametrize(
    "labels",
    [
        pl.Series([1, 2], dtype=pl.UInt8),
        pl.Series([0.1, 0.2], dtype=pl.Float32),
        ["007", "=\0\n"],
        [False, True],
        [date(2024, 1, 1), date(2024, 1, 2)],
        [datetime(2024, 1, day, tzinfo=ZoneInfo("Asia/Tokyo")) for day in (1, 2)],
        [timedelta(1), timedelta(2)],
        [Decimal("1.10"), Decimal("2.00")],
    ],
)
def test_save_keeps_types_of_labels(labels):
    log = pl.DataFrame({"episode": [1, 2], "state": labels, "reward": [3, 4]})
    estimate = sw.estimate(log)
    estimate.save("model.npz")
    assert_frame_equal(sw.load("model.npz").table, estimate.table, check_exact=True)
    assert sw.predict("model.npz", log)["value"].to_list() == [3, 4]


def test_load_rejects_damaged_file():
    content = VERSION_1_FILE.read_bytes()
    for damaged_content in (content[:-30], content[:200] + bytes(20) + content[220:]):
        Path("damaged.npz").write_bytes(damaged_content)
        with pytest.raises(sw.InputError, match=r"damaged\.npz is damaged"):
            sw.load("damaged.npz")


def test_load_rejects_foreign_file():
    np.savez("arrays.npz", weights=np.ones(3))
    Path("text.npz").write_text("state,value\n")
    for name in ("arrays.npz", "text.npz", save_with_changes(header={"format": "other"})):
        with pytest.raises(sw.InputError, match="not a model"):
            sw.load(name)


@pytest.mark.parametrize("header", [{"version": 2}, {"kind": "forest"}])
def test_load_rejects_newer_file(header):
    with pytest.raises(sw.InputError, match="Upgrade"):
        sw.load(save_with_changes(header=header))


def test_load_rejects_file_larger_than_memory(monkeypatch):
    name = save_with_changes(padding=np.zeros(10**6, np.uint8))
    monkeypatch.setattr("stateworth.limits.get_total_memory", lambda: 10**6)
    with pytest.raises(sw.InputError, match="memory"):
        sw.load(name)


def test_load_does_not_unpickle():
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (Path("created"),)

    with pytest.raises(sw.InputError, match="damaged"):
        sw.load(save_with_changes(overall=np.array([FileCreator()])))
    assert not Path("created").exists()


def test_failed_save_keeps_existing_file(working_directory):
    Path("model.npz").write_text("old")
    with pytest.raises(sw.InputError, match="solve has none"):
        sw.solve("cliff").save("model.npz")
    assert [path.read_text() for path in working_directory.iterdir()] == ["old"]
