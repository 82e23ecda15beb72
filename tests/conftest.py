import concurrent.futures
import dataclasses
import os

import hypothesis
import pytest

import litert_executor as lx
from litert_executor.runtime.device import create_environment
from tests import command, heads, tiny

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
    """Every tiny checkpoint in float, and one in int8. Each is converted once a run.

    The grouped one has a trained MTP head, and the others have random ones.
    """
    folder = tmp_path_factory.mktemp("tiny")
    models = {}
    for kind in tiny.KINDS:
        checkpoint = tiny.save_checkpoint(folder / kind, kind)
        save_head = heads.save_trained_head if kind == "grouped" else heads.save_random_head
        head = save_head(checkpoint, folder / f"{kind}.safetensors")
        models[kind] = tiny.Converted(checkpoint, folder / f"{kind}.litertlm", head)
    models["int8"] = dataclasses.replace(models["grouped"], bundle=folder / "int8.litertlm")

    def convert(name):
        model, quantize = models[name], "int8" if name == "int8" else "none"
        flags = ["--quantize", quantize, "--mtp", model.head, *tiny.SHAPE_FLAGS]
        command.run("convert", model.checkpoint, "-o", model.bundle, *flags)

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
