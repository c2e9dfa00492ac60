import pytest

from stateworth.estimation.fitted import training


@pytest.fixture
def short_training(monkeypatch):
    """Train each network on a quarter of the default number of blocks, which is faster and less accurate."""
    for name in ("_BLOCK_COUNT", "_MIN_BLOCK_COUNT"):
        monkeypatch.setattr(training, name, getattr(training, name) // 4)
