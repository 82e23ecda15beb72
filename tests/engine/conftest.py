import pytest

from litert_executor.backends.cpu import kernel
from litert_executor.engine import scheduler
from litert_executor.executor.model_runner import ModelRunner


@pytest.fixture(params=["fused", "plain"])
def fused_or_plain(request, monkeypatch):
    """Runs a test on our kernels, and again on the plain graphs."""
    if request.param == "plain":
        monkeypatch.setattr(kernel, "obstacle", lambda: "there is no compiler")


@pytest.fixture
def short_turns(monkeypatch):
    """Requests give way after each pass, in place of the clock."""
    monkeypatch.setattr(scheduler, "_TURN_SECONDS", 0)


@pytest.fixture
def passes(monkeypatch):
    """Each pass of the main model, as a list of its items' first token, rows and `Scored`."""
    forward, seen = ModelRunner.forward, []

    def watched(runner, batch, rows=None):
        seen.append([((state.tokens or tree.tokens)[0], len(tree), scored) for state, tree, scored in batch])
        return forward(runner, batch, rows)

    monkeypatch.setattr(ModelRunner, "forward", watched)
    return seen
