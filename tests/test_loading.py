"""Checkpoints through `load`: converted once, and never into a broken cache entry."""

import concurrent.futures
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

import litert_executor as lx
from litert_executor.api import loading
from litert_executor.bundle.options import ConvertOptions
from litert_executor.store import hub, storage
from litert_executor.store.cache import in_use
from tests import command
from tests.backends.test_logs import XNNPACK_LINE
from tests.waiting import wait_for


def entries(cache):
    return sorted(path.suffix for path in cache.glob("bundles/*/*") if path.suffix != ".lock")


@pytest.mark.extended
def test_killed_conversion_and_two_at_once_end_in_one_intact_entry(converted, cache, tmp_path):
    model = converted["int8"]
    arguments = ["generate", model.checkpoint, "hi", "--max-tokens", "1", "--json"]
    with subprocess.Popen([*command.COMMAND, *arguments], stderr=subprocess.DEVNULL) as killed:
        wait_for(lambda: list(cache.rglob("main.weights")))
        killed.kill()
    assert ".litertlm" not in entries(cache)

    # An app's own `converters` must not be run, whether it lies in its folder or on its path.
    (tmp_path / "converters").mkdir()
    (tmp_path / "converters" / "__init__.py").write_text("raise SystemExit('the wrong converters')")
    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: command.run(*arguments, **settings), range(2)))
    assert [json.loads(out)["tokens"] for out, _ in runs] == [model.answer(model.chat_tokens("hi"), 1)] * 2
    assert sorted("exporting the decoder" in err for _, err in runs) == [False, True]
    assert entries(cache) == [".litertlm"]
    with lx.load(model.checkpoint) as llm:
        assert llm.executor.context == 2048


@pytest.mark.extended
def test_conversion_that_runs_out_of_disk_leaves_nothing(grouped, cache):
    limited = ["sh", "-c", 'ulimit -f 200; exec "$@"', "sh", *command.COMMAND]  # writes fail past about 100 kB
    done = subprocess.run([*limited, "generate", grouped.checkpoint, "hi"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "File too large" in done.stderr
    assert entries(cache) == []


@pytest.fixture
def conversions(grouped, cache, monkeypatch):
    """Replaces the converter by a copy of a finished bundle, and lists what it was asked for."""
    sources = []
    monkeypatch.setattr(hub, "bundle_in", lambda name, revision: None)

    def copy(source, output, options):
        sources.append(source if options == ConvertOptions() else options)
        shutil.copy(grouped.bundle, output)

    monkeypatch.setattr(loading, "convert_checkpoint", copy)
    return sources


def test_folder_is_converted_again_only_when_it_changes(grouped, conversions, cache, tmp_path):
    folder = shutil.copytree(grouped.checkpoint, tmp_path / "checkpoint")
    for name in (folder, str(folder / ".." / "checkpoint")):
        lx.load(name).close()
    assert conversions == [str(folder)]
    (folder / "model.safetensors").touch()
    lx.load(folder).close()
    assert (len(conversions), entries(cache)) == (2, [".litertlm"])


def test_folder_is_converted_again_when_a_shard_of_any_name_changes(grouped, conversions, tmp_path):
    folder = shutil.copytree(grouped.checkpoint, tmp_path / "checkpoint")
    for content in ("old", "newer"):
        (folder / "part-1.safetensors").write_text(content)
        lx.load(folder).close()
    assert len(conversions) == 2


def test_hub_name_is_converted_once(conversions):
    for _ in range(2):
        lx.load("some/model").close()
    assert conversions == ["some/model"]


def test_each_choice_of_options_is_converted_once_and_all_are_kept(conversions):
    choices = [{"quantize": "int4"}, {"revision": "v1"}, {"revision": "v2"}]
    for options in choices * 2:
        lx.load("some/model", **options).close()
    assert conversions == [ConvertOptions(**options) for options in choices]


def test_one_conversion_serves_every_context_where_attention_is_fused(conversions):
    for context in (64, 4096):
        with lx.load("some/model", context=context) as llm:
            assert llm.context == context
    assert conversions == ["some/model"]


def test_plain_graphs_are_converted_for_the_context(conversions):
    lx.load("some/model", context=64, quantize="a16w8").close()
    assert conversions == [ConvertOptions("a16w8", 64)]


def test_adapter_is_converted_again_when_its_base_changes(grouped, conversions, tmp_path):
    base = shutil.copytree(grouped.checkpoint, tmp_path / "base")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    for _ in range(2):
        lx.load(tmp_path).close()
    (base / "model.safetensors").touch()
    lx.load(tmp_path).close()
    assert len(conversions) == 2


def test_option_that_cannot_apply_is_refused(grouped, conversions, tmp_path):
    for model, options, cause in [
        (grouped.bundle, {"quantize": "int4"}, "whose quantize is fixed"),
        (grouped.checkpoint, {"revision": "main"}, "only a hub name has revisions"),
        ("some/model", {"revision": ""}, "a branch, a tag or a commit"),
        ("some/model", {"quantize": "q4"}, "one of none"),
        ("some/model", {"context": 2048.0}, "whole number"),
    ]:
        with pytest.raises(lx.Error, match=cause):
            lx.load(model, **options)
        with pytest.raises(lx.Error, match=cause.replace("whose quantize is fixed", "cannot be changed")):
            lx.convert(model, tmp_path / "m.litertlm", **options)
    assert not conversions


def test_cache_folder_keeps_what_was_used_last_within_its_limit(grouped, conversions, cache, monkeypatch):
    lx.load("model/a").close()
    shared = sum(path.stat().st_size for path in cache.glob("weights/*/*"))
    monkeypatch.setenv("LITERT_EXECUTOR_CACHE_GB", str((shared + 2.5 * grouped.bundle.stat().st_size) / 1e9))
    for name in "baca":
        lx.load(f"model/{name}").close()
    assert conversions == ["model/a", "model/b", "model/c"]
    assert sorted(path.name[0] for path in cache.glob("bundles/*/")) == ["a", "c"]

    monkeypatch.setenv("LITERT_EXECUTOR_CACHE_GB", "0")
    lx.load("model/d").close()
    assert [path.name[0] for path in cache.glob("bundles/*/")] == ["d"]
    monkeypatch.setenv("LITERT_EXECUTOR_CACHE_GB", "5 GB")
    with pytest.raises(lx.Error, match="LITERT_EXECUTOR_CACHE_GB must be a number"):
        lx.load("model/e")


def test_command_lists_the_cache_folder_and_clears_only_our_idle_entries(grouped, conversions, cache):
    with lx.load("some/model") as llm:
        theirs = cache / "bundles" / "notes"
        theirs.mkdir()
        listing = json.loads(command.run("cache", "--json")[0])
        sizes = {entry["name"].partition("-")[0]: entry["bytes"] for entry in listing["entries"]}
        assert sizes.keys() == {"bundles/model", "weights/entry"}
        assert sizes["bundles/model"] == grouped.bundle.stat().st_size and listing["bytes"] == sum(sizes.values())
        with in_use(next(cache.glob("bundles/model-*/"))):
            assert "Wait for its conversion" in command.run("cache", "--clear", status=2)[1]
        assert "holds 0.00 GB" in command.run("cache", "--clear")[0]
        assert list(cache.glob("*/*/")) == [theirs]
        assert llm.generate([5], max_tokens=5, ignore_eos=True).tokens == grouped.greedy([5], 5)


def test_damaged_cached_bundle_is_converted_again(grouped, conversions, cache, caplog):
    for spoil in (lambda data: data[:5000], lambda data: bytes(len(data))):
        lx.load(grouped.checkpoint).close()
        (path,) = cache.rglob("*.litertlm")
        path.write_bytes(spoil(path.read_bytes()))
    with lx.load(grouped.checkpoint) as llm:
        assert llm.generate([5], max_tokens=5, ignore_eos=True).tokens == grouped.greedy([5], 5)
    assert len(conversions) == 3
    assert "converted again" in caplog.text


def test_cache_folder_that_cannot_be_written_is_named(grouped, cache):
    cache.write_text("a file is in the way")
    with pytest.raises(lx.Error, match="Set LITERT_EXECUTOR_CACHE"):
        lx.load(grouped.checkpoint)


@pytest.mark.parametrize("model", [None, "", 5, "a\0b", "x" * 5000, "./missing", "a/b/c"], ids=lambda m: repr(m)[:9])
def test_name_of_no_model_is_refused(model):
    with pytest.raises(lx.Error):
        lx.load(model)


def test_scratch_folder_of_a_live_writer_is_left_alone(tmp_path):
    target = tmp_path / "file"
    with storage.replacing(target) as first:
        first.write_text("first")
        with storage.replacing(target) as second:
            second.write_text("second")
        with pytest.raises(filelock.Timeout), filelock.FileLock(first.parent / ".lock", timeout=0):
            pass
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(target, "first")]


def test_mistyped_path_says_so_and_leaves_no_entry(cache, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(lx.Error, match="no file or folder modles/smol"):
        lx.load("modles/smol")
    assert not list(cache.glob("bundles/*/"))


@pytest.mark.parametrize("name", ["smol.litertlmm", "models/smol.litertlmm", "smol.litert"])
def test_mistyped_bundle_is_no_such_file_and_no_hub_name(tmp_path, name):
    (tmp_path / "models").mkdir()
    meant = Path(name).with_suffix(".litertlm")
    (tmp_path / meant).touch()
    message = command.refusal("generate", name, "hi", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (
        f"{name} does not exist: there is no such file or folder. Did you mean {meant}?" in message
        and "hub" not in message
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["int8", "grouped"])
def test_first_load_under_any_limit_on_addresses_works_or_names_memory(converted, name):
    script = """
import os, resource, sys
import litert_executor as lx
for spare in [1 << 30, *range(0, 160 << 20, 1 << 20)]:
    if not (process := os.fork()):
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + spare
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        try:
            lx.load(sys.argv[1], threads=2).generate("hi", max_tokens=2)
            print("ran", flush=True)
        except lx.AcceleratorError as error:
            print("memory" if "too little memory" in str(error) else error, flush=True)
        os._exit(0)
    assert not os.waitpid(process, 0)[1], spare
"""
    printed = command.python(script, converted[name].bundle).replace(XNNPACK_LINE, "")
    assert set(printed.splitlines()) == {"ran", "memory"}
