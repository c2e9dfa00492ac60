"""Test the mapping of tasks onto an executor."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from stateworth.runtime.parallel import map_ordered


def test_map_ordered_raises_if_dask_client_disconnects_with_pending_future():
    stalled_executor = SimpleNamespace(submit=lambda task, item: Future())
    client = SimpleNamespace(status="closed", get_executor=lambda pure: stalled_executor, nthreads=dict)
    with pytest.raises(ConnectionError, match="'closed'"):
        list(map_ordered(abs, [1], executor=client))
