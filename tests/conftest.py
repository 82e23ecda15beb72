"""Nothing here imports torch until a tiny checkpoint is needed, so that tests/npu runs on a lab's device without it."""

import gc
import inspect
import os
import shutil
import sys
from pathlib import Path

import filelock
import hypothesis
import pytest

import litert_executor as lx
from litert_executor.backends.litert.device import create_environment

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")

# No file in these takes long, so a worker that runs out of them does not wait long for the others.
_LAST_FOLDERS = ("bundle", "conversations", "npu", "plugin", "replies", "speculation", "text")


def pytest_addoption(parser):
    group = parser.getgroup("tests/npu")
    group.addoption("--bundle", help="the bundle to check (default: a tiny one, compiled for the stand-in)")
    group.addoption("--accelerator", default="npu", help="cpu, gpu, npu or npu-emulator (default: npu)")
    group.addoption("--golden", help="from `check --record` (default: the bundle's own run on that accelerator)")
    group.addoption("--dispatch-library", help="the folder of the NPU's dispatch library (default: Intel's)")
    group = parser.getgroup("tests/replies")
    group.addoption("--templates", help="a folder of real chat templates that write tool calls, as .jinja files")
    group = parser.getgroup("tests/backends")
    group.addoption("--cross-compiler", help="builds the kernel for another processor (default: cc, with sanitizers)")
    group.addoption("--sanitizers", default="address,undefined", help="for cc to build the kernel with, such as thread")
    group.addoption("--emulator", help="runs what that has built")
    group.addoption("--kernel-library", help="another build of the kernels, for test_instruction_sets.py")
    group.addoption("--instruction-sets", help="that it must have, with commas (default: this processor's)")


def pytest_configure(config):
    config.addinivalue_line("markers", "tiny: uses the catalogue's tiny models, which $TINY_MODELS may hold ready")
    # Each parallel worker gets cores of its own: XNNPACK's threads spin, and crawl when they share one.
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        own = cores[int(worker.removeprefix("gw")) :: workers] or cores
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))
        if torch := sys.modules.get("torch"):  # a named folder's conftest is imported first, and may import it
            torch.set_num_threads(len(own))


def pytest_generate_tests(metafunc):
    """A `chat_template` is each of our own that writes tool calls, and each in the folder of --templates."""
    if "chat_template" in metafunc.fixturenames:
        from tests import chatty

        folder = metafunc.config.getoption("templates")
        real = {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))} if folder else {}
        sources = {name: chatty.template(name) for name in chatty.CALLS} | real
        metafunc.parametrize("chat_template", sources.values(), ids=list(sources))


def pytest_itemcollected(item):
    """`make test-quick` leaves out what converts any model but the two that most tests share."""
    each = item.callspec.params.get("each", "grouped") if hasattr(item, "callspec") else "grouped"
    asks_itself = "converted" in inspect.signature(item.function).parameters
    if each != "grouped" or asks_itself:
        item.add_marker("thorough")
    if "converted" in item.fixturenames:
        item.add_marker("tiny")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The longest files come first, so that the workers end together."""
    items.sort(key=lambda item: (not item.get_closest_marker("slow"), item.path.parent.name in _LAST_FOLDERS))


def pytest_collection_finish():
    """What torch and the other imports have made lives on, so the garbage collector need not walk it again."""
    gc.freeze()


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
    """The tiny models by name. Each is converted once a run, when it is first asked for."""
    from tests.catalogue import Catalogue

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "tiny"
    if archive := os.environ.get("TINY_MODELS"):  # from Bazel
        with filelock.FileLock(f"{folder}.lock"):
            if not folder.exists():  # another worker may have unpacked it
                shutil.unpack_archive(archive, folder)
    return Catalogue(folder)


@pytest.fixture(scope="session")
def grouped(converted):
    return converted["grouped"]


@pytest.fixture(scope="session", params=["grouped", "llama3", "sharp"])
def each(request, converted):
    """Each float bundle of Llama in turn."""
    return converted[request.param]


@pytest.fixture(scope="session")
def llm(grouped):
    """Shared by all tests, so each also shows that a call does not depend on the one before."""
    with lx.load(grouped.bundle, threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def environment():
    return create_environment()
