"""Studies on a real Dask cluster, whose worker processes run on the loopback interface."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor
from functools import partial

import numpy as np
import pytest
from distributed import Client, LocalCluster

import stateworth as sw

GRID = "slippery-grid"


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


class WorkerKillingExecutor(Executor):
    """Forwards tasks to the cluster of `client`, and kills one of its workers at task `kill_at_count`."""

    def __init__(self, client, kill_at_count):
        self.submitted_count = 0
        self._client = client
        self._executor = client.get_executor(pure=False)
        self._kill_at_count = kill_at_count

    def submit(self, function, *arguments):
        self.submitted_count += 1
        if self.submitted_count == self._kill_at_count:
            worker_pids = self._client.run(os.getpid).values()
            os.kill(max(worker_pids), signal.SIGKILL)
        return self._executor.submit(function, *arguments)


def test_simulate_and_estimate_match_local_results(client, tmp_path):
    expected_log = sw.simulate(GRID, episodes=150_000, workers=1).table
    actual_log = sw.simulate(GRID, episodes=150_000, executor=client).table
    assert actual_log.equals(expected_log)

    for index, chunk in enumerate(expected_log.iter_slices(200_003)):
        chunk.write_parquet(tmp_path / f"{index}.parquet")
    expected = sw.estimate(expected_log, gamma=0.9).table
    actual = sw.estimate(tmp_path / "*.parquet", gamma=0.9, executor=client).table
    assert np.allclose(actual.to_numpy(), expected.to_numpy(), rtol=0, atol=1e-9)


def test_compare_is_bit_identical_after_worker_failure(client):
    def clipped_td(V, S, R, S_next, discount, alpha):
        V[S] += alpha * (min(R, 5.0) + discount * V[S_next] - V[S])

    run_study = partial(sw.compare, GRID, [clipped_td, "mc"], runs=512, steps=250_000, by_state=True)
    task_count = 32
    killing_executor = WorkerKillingExecutor(client, kill_at_count=task_count // 2)
    expected = run_study(workers=1)
    for executor in (client, killing_executor):
        actual = run_study(executor=executor)
        assert actual.table.equals(expected.table)
        assert actual.curves.equals(expected.curves)
    assert killing_executor.submitted_count == task_count


def test_lost_scheduler_prints_one_line():
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        arguments = ["simulate", GRID, "--episodes", "1e9", "--format", "csv"]
        command = [sys.executable, "-m", "stateworth", *arguments, "--scheduler", cluster.scheduler_address]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        while process.poll() is None and not cluster.scheduler.tasks:
            time.sleep(0.05)
    try:
        _, stderr = process.communicate(timeout=60)
    finally:
        process.kill()
    _heading, message = stderr.splitlines()
    assert "Dask scheduler" in message
    assert "was lost" in message
    assert process.returncode == 1
