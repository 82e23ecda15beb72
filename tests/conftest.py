import concurrent.futures
import os

import hypothesis
import pytest

import litert_executor as lx
from litert_executor.runtime.device import create_environment
from tests import command, tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITERT_EXECUTOR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder for one test."""
    monkeypatch.setenv("LITERT_EXECUTOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def converted(tmp_path_factory, _private_cache):
    """Every tiny checkpoint in float, and one in int8. Each is converted once a run."""
    folder = tmp_path_factory.mktemp("tiny")
    models = {
        kind: tiny.Converted(tiny.save_checkpoint(folder / kind, kind), folder / f"{kind}.litertlm")
        for kind in tiny.KINDS
    }
    models["int8"] = tiny.Converted(folder / "grouped", folder / "int8.litertlm")

    def convert(name):
        quantize = "int8" if name == "int8" else "none"
        command.run(
            "convert", models[name].checkpoint, "-o", models[name].bundle, "--quantize", quantize, *tiny.SHAPE_FLAGS
        )

    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count(), 4)) as pool:
        list(pool.map(convert, models))
    return models


@pytest.fixture(scope="session")
def grouped(converted):
    return converted["grouped"]


@pytest.fixture(scope="session", params=list(tiny.KINDS))
def each(request, converted):
    """Each float bundle in turn."""
    return converted[request.param]


@pytest.fixture(scope="session")
def llm(grouped):
    """Shared by all tests, so each also shows that a call does not depend on the one before."""
    with lx.load(grouped.bundle, threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def environment():
    return create_environment()
