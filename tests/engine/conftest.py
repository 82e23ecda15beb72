import pytest

from litert_executor.engine import scheduler, snapshot


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a tiny context has many."""
    monkeypatch.setattr(snapshot, "BLOCK_TOKENS", 8)


@pytest.fixture
def short_turns(monkeypatch):
    """One pass a turn whenever another waits, in place of the clock."""
    monkeypatch.setattr(scheduler, "_LONGEST_TURN", 0)
