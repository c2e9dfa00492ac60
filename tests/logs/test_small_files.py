"""Logs of so many small files that the reader merges them into chunks."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import stateworth as sw
from stateworth.tables.small_files import MIN_FILE_COUNT


def write_files(directory, file_format, get_episode=lambda file_index: file_index):
    """Write one episode to each file, in partitions by parity, and return the whole log."""
    frames = []
    for file_index in range(MIN_FILE_COUNT):
        columns = {"step": [0, 1], "state": ["a", "b"], "reward": [1, file_index]}
        frame = pl.DataFrame({"episode": get_episode(file_index), **columns})
        path = directory / f"parity={file_index % 2}" / f"{file_index}.{file_format}"
        path.parent.mkdir(exist_ok=True)
        getattr(frame, f"write_{file_format}")(path)
        frames.append(frame.with_columns(parity=pl.lit(str(file_index % 2))))
    return pl.concat(frames)


@pytest.mark.parametrize("file_format", ["csv", "parquet", "ndjson"])
def test_small_files_equal_one_table(tmp_path, file_format):
    log = write_files(tmp_path, file_format)

    actual = sw.estimate(tmp_path / "*" / f"*.{file_format}", "mc", by="parity")

    assert_frame_equal(actual.table, sw.estimate(log, "mc", by="parity").table)
    assert f"{MIN_FILE_COUNT - 1} more files" in actual.reading


def test_error_gives_row_in_original_file(tmp_path):
    write_files(tmp_path, "csv")
    (tmp_path / "parity=0" / "40.csv").write_text(
        "Title\nepisode,step,state,reward\n\n40,0,a,1\n40,1,b,oops\n"
    )
    with pytest.raises(sw.InputError, match=r"row 5 of \S+40\.csv"):
        sw.estimate(tmp_path / "*" / "*.csv")


def test_ids_that_restart_in_each_file_raise_and_advice_separates_them(tmp_path):
    write_files(tmp_path, "csv", get_episode=lambda file_index: 1)
    glob = tmp_path / "*" / "*.csv"
    with pytest.raises(sw.InputError, match="`episode='file,episode'`"):
        sw.estimate(glob)
    actual = sw.estimate(glob, "mc", episode="file,episode").overall["value"].item()
    assert actual == pytest.approx(1 + (MIN_FILE_COUNT - 1) / 2)
