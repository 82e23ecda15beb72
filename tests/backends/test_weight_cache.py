import concurrent.futures
import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import ai_edge_litert
import pytest

import litert_executor as lx
from litert_executor.backends.cpu import kernel
from litert_executor.backends.cpu.fused_graph import MATRICES_KEY
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import Graph
from litert_executor.bundle import contract
from tests import command
from tests.tiny import random_tokens

PROMPT = random_tokens(20)


def assert_runs(model, bundle=None):
    with lx.load(bundle or model.bundle) as llm:
        assert llm.generate(PROMPT, max_tokens=40, ignore_eos=True).tokens == model.greedy(PROMPT, 40)


def files(cache):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in cache.rglob("*") if path.is_file()}


def our_log(caplog):
    """torch logs a warning when the first test imports it."""
    return [record for record in caplog.records if record.name.startswith("litert_executor")]


def test_warm_load_writes_nothing(grouped, cache, caplog):
    assert_runs(grouped)
    before = files(cache)
    assert_runs(grouped)
    assert files(cache) == before
    assert sorted(path.suffix for path in before) == [".tflite"] * 3 + [".xnnpack"] * 2
    assert not our_log(caplog)


@pytest.mark.parametrize(
    "pattern", ["*decode*.xnnpack", "*drafter*.xnnpack", "*decode*.tflite", "*embedder.tflite", "*drafter*.tflite"]
)
@pytest.mark.parametrize(
    "spoil", [lambda data: b"", lambda data: data[:999], lambda data: data[:-9000] + bytes(4000) + data[-5000:]]
)
def test_damaged_file_is_rebuilt(grouped, cache, caplog, pattern, spoil):
    assert_runs(grouped)
    (path,) = cache.rglob(pattern)
    damaged = spoil(path.read_bytes())
    path.write_bytes(damaged)
    assert_runs(grouped)
    (path,) = cache.rglob(pattern)
    assert path.read_bytes() != damaged
    assert "damaged" in caplog.text


def sizes(cache):
    return {path.name: path.stat().st_size for path in cache.glob("weights/*/*")}


def test_cache_folder_holds_no_quantized_matrix(converted, cache):
    bundle = lx.Bundle.open(converted["int8"].bundle)
    lx.load(bundle.path).close()
    (graph,) = cache.rglob("*decode*")
    matrices = json.loads(Graph(Device.create(create_environment(), "cpu", 1), graph).metadata(MATRICES_KEY))
    section = bundle.read(contract.MAIN)
    weights = [section[offset : offset + size] for _, ((offset, size), *_) in matrices]
    assert len(weights) > 4 and not any(matrix[:64] in graph.read_bytes() for matrix in weights)
    assert not list(cache.rglob("*.xnnpack"))


def test_bundle_in_the_cache_folder_gives_its_embeddings_without_a_copy(converted, cache):
    model = converted["int8"]
    with lx.load(model.bundle) as llm:
        expected = llm.generate(PROMPT, max_tokens=9, ignore_eos=True).tokens
    assert list(cache.rglob("*embedder*"))
    shutil.rmtree(cache)

    ours = cache / "bundles" / "model-0123456789abcdef" / "model.litertlm"
    ours.parent.mkdir(parents=True)
    shutil.copy(model.bundle, ours)
    with lx.load(ours) as llm:
        assert llm.generate(PROMPT, max_tokens=9, ignore_eos=True).tokens == expected
    assert not list(cache.rglob("*embedder*"))


def test_loaded_model_outlives_its_bundle_being_overwritten_in_place(converted, tmp_path, cache):
    path = shutil.copy(converted["int8"].bundle, tmp_path / "m.litertlm")
    with lx.load(converted["int8"].bundle) as reference, lx.load(path) as llm:
        path.write_bytes(b"")
        found, expected = (one.generate(PROMPT, max_tokens=9, ignore_eos=True).tokens for one in (llm, reference))
    assert found == expected


def test_graphs_of_another_revision_of_the_kernels_are_removed(grouped, cache, monkeypatch):
    assert_runs(grouped)
    before = sizes(cache)
    monkeypatch.setattr(kernel, "_REVISION", kernel._REVISION + 1)
    assert_runs(grouped)
    after = sizes(cache)
    assert len(after) == len(before) and after.keys() & before.keys() == {"tf_lite_embedder.tflite"}


def test_bundle_replaced_in_place_does_not_get_the_old_weights(converted, tmp_path, cache):
    path = tmp_path / "m.litertlm"
    for name in ("grouped", "llama3"):
        shutil.copy(converted[name].bundle, path)
        os.utime(path, (0, 0))
        assert_runs(converted[name], path)


def test_other_litert_versions_pack_anew_and_old_entries_go(grouped, cache, monkeypatch):
    for version in range(5):
        monkeypatch.setattr(ai_edge_litert, "__version__", str(version))
        lx.load(grouped.bundle).close()
        assert len(list(cache.rglob("*decode*.xnnpack"))) == min(version + 1, 3)
        size = sum(path.stat().st_size for path in next(cache.glob("weights/*")).iterdir())
        monkeypatch.setenv("LITERT_EXECUTOR_CACHE_GB", str(3.01 * size / 1e9))


def test_bundle_loads_where_the_cache_folder_cannot_be_made(grouped, cache, caplog):
    cache.write_text("a file is in the way")
    assert_runs(grouped)
    assert "LITERT_EXECUTOR_CACHE" in caplog.text


def test_full_disk_leaves_no_packed_weights_and_the_bundle_loads(grouped, cache, caplog, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert_runs(grouped)
    assert "No space left" in caplog.text
    assert not list(cache.rglob("*.xnnpack"))


def test_read_only_cache_is_still_used(grouped, cache, caplog, monkeypatch):
    """Permissions do not stop root, so the calls that write are refused instead."""

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    assert_runs(grouped)
    for module, name in ((os, "utime"), (os, "mkdir"), (tempfile, "mkdtemp"), (Path, "unlink")):
        monkeypatch.setattr(module, name, refuse)
    assert_runs(grouped)
    assert not our_log(caplog)


def test_processes_that_fill_the_cache_at_once_all_succeed(grouped, cache):
    def tokens(_):
        out, err = command.run("generate", grouped.bundle, "hi", "--max-tokens", 9, "--json")
        assert err == ""
        return json.loads(out)["tokens"]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens, range(4))) == [grouped.answer(grouped.chat_tokens("hi"), 9)] * 4


def test_folders_that_are_not_ours_are_never_cleared_away(grouped, cache, monkeypatch):
    monkeypatch.setenv("LITERT_EXECUTOR_CACHE_GB", "0")
    theirs = [cache / "weights" / f"{number:016x}" for number in range(12)]
    for folder in theirs:
        folder.mkdir(parents=True)
    assert_runs(grouped)
    assert all(folder.is_dir() for folder in theirs)


@pytest.mark.parametrize("name", ["~nobody-of-this-name/cache", os.fsdecode(b"caf\xe9"), "two\nlines", 'a "b" \\ #=c'])
def test_bundle_loads_whatever_the_cache_folder_is_called(grouped, tmp_path, monkeypatch, caplog, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LITERT_EXECUTOR_CACHE", name)
    assert_runs(grouped)
    assert (r"caf\xe9" in caplog.text) == name.startswith("caf")
