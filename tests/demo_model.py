"""The real model that the slow tests share."""

import contextlib
import os

import pytest

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def shared_cache(tmp_path_factory):
    """Gives every file and every parallel worker the same cache folder, so that `lx.load(NAME)` converts once a run."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITERT_EXECUTOR_CACHE", str(folder / "demo-cache"))
        yield
