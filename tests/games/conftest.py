import pytest

import stateworth as sw


@pytest.fixture(scope="session")
def backgammon_player():
    return sw.train("backgammon", episodes=30_000, evaluation_episodes=200)


@pytest.fixture(scope="session")
def tic_tac_toe_player():
    return sw.train("tic-tac-toe")
