from itertools import pairwise

import pytest

from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log


@pytest.fixture(scope="session")
def decode_episodes():
    """Return a function that lists a log's episodes, each as a list of (state, reward, next state).

    The next state of a terminated step is None. A state that spans several columns is a tuple.
    """

    def decode_log(log):
        labels = [row[0] if len(row) == 1 else row for row in log.states.rows()]

        def decode_step(episodes, t):
            next_state = None if episodes.terminated[t] else labels[episodes.next_state[t]]
            return labels[episodes.state[t]], episodes.reward[t], next_state

        decoded = []
        for load_partition in log.partitions:
            episodes = load_partition()
            for start, stop in pairwise(episodes.offsets):
                decoded.append([decode_step(episodes, t) for t in range(start, stop)])
        return decoded

    return decode_log


@pytest.fixture
def read_csv_log(tmp_path):
    """Return a function that reads CSV text as a log. In text with no newline, spaces separate the rows."""

    def read_text(text, actions=False, cut_off="continue", **options):
        path = tmp_path / "log.csv"
        path.write_text(text if "\n" in text else "\n".join(text.split()))
        return read_log(path, LogOptions(**options), with_actions=actions, truncation_mode=cut_off)

    return read_text


@pytest.fixture
def read_csv_episodes(read_csv_log, decode_episodes):
    """Return a function that reads CSV text as `read_csv_log` does, and decodes its episodes."""
    return lambda text, **options: decode_episodes(read_csv_log(text, **options))
