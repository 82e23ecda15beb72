"""All the rest of the product works on such a file, and what cannot is refused by name."""

import concurrent.futures
import errno
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from unittest import mock

import pytest
from ai_edge_litert import schema_py_generated as schema

import litert_executor as lx
from litert_executor import child
from litert_executor.backends.cpu import kernel
from litert_executor.executor import preparation
from tests import command, surgery
from tests.cpu_layout import changes
from tests.scripted import say
from tests.tiny import WITH_TOOLS

pytestmark = pytest.mark.slow
# In the manner of the chat program in LiteRT-LM's Python guide.
CHAT = """
{}
import sys
litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
with litert_lm.Engine(sys.argv[1], backend=litert_lm.Backend.CPU(), cache_dir=sys.argv[2]) as engine:
    with engine.create_conversation(max_output_tokens=12, chat_template={}) as conversation:
        for chunk in conversation.send_message_async("hello"):
            print(chunk["content"][0]["text"], end="")
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def llama(exports):
    return exports("llama")


@pytest.mark.parametrize(
    "template", ["None", repr("{{ bos_token }}{{ messages | length }}:")], ids=["its own", "given"]
)
def test_program_for_litert_lm_prints_the_same_with_only_its_import_changed(llama, tmp_path, template):
    def for_parts(metadata):
        metadata.jinja_prompt_template = metadata.jinja_prompt_template.replace("['content']", "['content'][0]['text']")

    bundle = surgery.as_from_other_exporter(llama.bundle, tmp_path, metadata=for_parts)
    theirs, ours = (
        subprocess.run(
            [sys.executable, "-c", CHAT.format(line, template), bundle, tmp_path], capture_output=True, check=True
        )
        for line in ("import litert_lm", "from litert_executor import plugin as litert_lm")
    )
    assert ours.stdout == theirs.stdout and len(ours.stdout) > 8


@pytest.mark.parametrize("fuses", [True, False])
def test_conversations_take_turns_and_are_restored_with_their_cache(llama, tmp_path, monkeypatch, fuses):
    if not fuses:
        monkeypatch.setattr(kernel, "obstacle", lambda: "there is no compiler")
    with lx.load(llama.bundle) as llm:
        first, second = llm.conversation(), llm.conversation()
        for chat, text in ((first, "one"), (second, "two"), (first, "three")):
            result = chat.send(text, max_tokens=5)
            assert result.tokens == llama.answer(result.prompt_tokens, 5)
        first.save(tmp_path / "chat")
    with lx.load(llama.bundle) as llm:
        result = llm.restore(tmp_path / "chat").send("four", max_tokens=5)
    assert result.tokens == llama.answer(result.prompt_tokens, 5) and result.stats.reused_tokens > 30


def test_structured_output_and_tools_work(llama, tmp_path, monkeypatch):
    def with_tools(metadata):
        metadata.jinja_prompt_template = WITH_TOOLS

    def add(a: int) -> int: ...

    with lx.load(surgery.as_from_other_exporter(llama.bundle, tmp_path, metadata=with_tools)) as llm:
        result = llm.generate("a", regex="the ferry (goes|stays) [a-e]{3}")
        assert re.fullmatch("the ferry (goes|stays) [a-e]{3}", result.text) and result.stats.tokens_per_pass > 1
        say(monkeypatch, llama.tokenizer, '<c>{"name": "add", "arguments": {"a": 2}}</c>')
        assert llm.generate("a", tools=[add]).tool_calls[0]["arguments"] == {"a": 2}


def test_server_answers_as_the_library_does(llama):
    serving = [*command.COMMAND, "serve", llama.bundle, "--port", "0"]
    with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as server, lx.load(llama.bundle) as llm:
        try:
            address = re.search(r"http://[\d.:]+", next(line for line in server.stderr if "Serving" in line))[0]
            body = {"messages": [{"role": "user", "content": "hi"}], "temperature": 0, "max_tokens": 8}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            answer = json.load(direct.open(f"{address}/v1/chat/completions", json.dumps(body).encode()))
        finally:
            server.kill()
        assert answer["choices"][0]["message"]["content"] == llm.generate("hi", max_tokens=8).text


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_commands_inspect_bench_and_check(exports, tmp_path, name):
    change = changes.with_drafter if name == "gemma4" else lambda graphs: None
    bundle = surgery.as_from_other_exporter(exports(name).bundle, tmp_path, change)
    described = json.loads(command.run("inspect", bundle, "--json")[0])
    assert (described["layout"], described["context"], described["mtp"]) == ("CPU/GPU", 128, name == "gemma4")
    (tmp_path / "p").write_text('{"prompt": "a"}')
    report = json.loads(command.run("bench", bundle, "--prompts", tmp_path / "p", "--max-tokens", 8, "--json")[0])
    assert ("mtp" in report["overall"]) == (name == "gemma4") and "lookahead" in report["overall"]
    out, _ = command.run("check", bundle, "--record", tmp_path / "golden")
    assert "fused attention" in out
    assert "CPU/GPU layout" in command.refusal("compile", bundle, "--soc", "intel-cpu", "-o", tmp_path / "m.litertlm")


def test_graphs_are_derived_once_and_again_if_they_are_damaged(llama, cache, monkeypatch):
    children, run = [], child.run
    monkeypatch.setattr(child, "run", lambda *arguments: children.append(arguments) or run(*arguments))
    for _ in range(2):
        lx.load(llama.bundle).close()
    assert len(children) == 1
    (graph,) = cache.rglob("*_fused-*.tflite")
    graph.write_bytes(graph.read_bytes()[:-99])
    with lx.load(llama.bundle) as llm:
        assert len(children) == 2 and llm.generate([5, 6], max_tokens=4).tokens == llama.answer([5, 6], 4)


def test_loads_at_the_same_time_share_one_child_and_a_read_only_entry_needs_none(llama, cache, monkeypatch):
    children, run = [], child.run
    monkeypatch.setattr(child, "run", lambda *arguments: children.append(arguments) or run(*arguments))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: lx.load(llama.bundle).close(), range(3)))
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=OSError(errno.EROFS, "read-only")))
    lx.load(llama.bundle).close()
    assert len(children) == 1


def test_first_load_of_a_large_file_shows_its_steps(llama, cache, monkeypatch, capsys):
    monkeypatch.setattr(preparation, "_SHOWS_PROGRESS_FROM", 0)
    lx.load(llama.bundle).close()
    assert "First load of model.litertlm: deriving graphs" in capsys.readouterr().err
    lx.load(llama.bundle).close()
    assert "First load" not in capsys.readouterr().err


def test_fault_of_the_machine_is_not_blamed_on_the_bundle(llama, cache, monkeypatch):
    faults = {
        "LITERT_EXECUTOR_CACHE_GB must be": lambda patch: patch.setenv("LITERT_EXECUTOR_CACHE_GB", "5GB"),
        "cannot be started": lambda patch: patch.setattr(sys, "executable", None),
        "ended with status -9": lambda patch: patch.setattr(
            child, "command", lambda *given: ["sh", "-c", "kill -9 $$"]
        ),
    }
    for cause, make in faults.items():
        with monkeypatch.context() as patch, pytest.raises(lx.Error, match=cause):
            make(patch)
            lx.load(llama.bundle)
    with lx.load(llama.bundle) as llm:
        assert llm.executor.takes_trees


def test_prefill_near_the_end_of_its_own_cache_takes_the_lengths_that_fit(llama, monkeypatch):
    monkeypatch.setattr(kernel, "obstacle", lambda: "there is no compiler")
    with lx.load(llama.bundle) as llm:
        llm.executor.prefill([5] * 113)
        assert (llm.executor.prefill_chunk([6] * 15), llm.executor.length) == (None, 113 + 4)


def test_bundle_runs_without_a_cache_folder_and_says_so(llama, cache, caplog):
    cache.write_text("a file in its place")
    with lx.load(llama.bundle) as llm:
        assert llm.generate([5, 6], max_tokens=4).tokens == llama.answer([5, 6], 4)
    assert "cannot be written" in caplog.text


def test_bundle_with_media_that_cannot_be_used_runs_as_a_text_model_and_says_so(llama, tmp_path, caplog):
    def with_media(graphs):
        graphs["tf_lite_vision_encoder"] = graphs["tf_lite_audio_adapter"] = graphs[surgery.MAIN]

    with lx.load(surgery.as_from_other_exporter(llama.bundle, tmp_path, with_media)) as llm:
        assert llm.generate([5, 6], max_tokens=4).tokens == llama.answer([5, 6], 4)
    assert "runs as a text model: it lacks a vision adapter" in caplog.text and "sections for audio" in caplog.text


def taking(port, shape, kind=schema.TensorType.FLOAT32):
    return surgery.in_signatures("decode", lambda graph: graph.add_port("inputs", port, graph.tensor(shape, kind)))


def without_weights(graphs):
    changes.weights_apart(graphs)
    del graphs[f"{surgery.MAIN}_weights"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", taking("kv_cache_c_0", [1, 3]), "kv_cache_c_0 as a convolution's window or a recurrence"),
        ("llama", taking("pixel_values", [1, 3]), "pixel_values, which we cannot fill"),
        ("llama", taking("local_mask", [1, 1, 1, 128], schema.TensorType.INT8), "mask_local in int8"),
        ("llama", without_weights, "lacks weights that its tf_lite_prefill_decode section needs"),
        ("llama", surgery.in_signatures("", changes.mask_that_leaks), "its mask does not hide later slots"),
        ("gemma4", lambda graphs: graphs.pop("tf_lite_per_layer_embedder"), "no tf_lite_per_layer_embedder"),
    ],
)
def test_what_cannot_run_is_refused_by_name(exports, tmp_path, name, change, cause):
    with pytest.raises(lx.BundleError, match=cause):
        lx.load(surgery.as_from_other_exporter(exports(name).bundle, tmp_path, change))


def test_other_accelerators_are_refused(llama):
    with pytest.raises(lx.AcceleratorError, match="only on the CPU"):
        lx.load(llama.bundle, accelerator="gpu")


def test_truncated_file_is_refused(llama, tmp_path):
    content = llama.bundle.read_bytes()
    for length in (0, 20, 100, 20_000, len(content) // 2, len(content) - 1):
        (tmp_path / "cut.litertlm").write_bytes(content[:length])
        with pytest.raises(lx.BundleError, match=r"empty|truncated"):
            lx.load(tmp_path / "cut.litertlm")


def test_crash_of_litert_is_an_error_here(llama, cache, monkeypatch):
    crash = "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)"
    monkeypatch.setattr(child, "command", lambda module, arguments: [sys.executable, "-c", crash])
    with pytest.raises(lx.BundleError, match=r"damaged.*LiteRT crashes on its graphs \(Segmentation fault"):
        lx.load(llama.bundle)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ALTERATIONS", "6"))))
def test_altered_file_gives_an_error_or_text_and_never_a_crash(llama, tmp_path, seed):
    """Its graph's tables lie first. A changed weight cannot be seen, since the file has no checksums."""
    section, rng = lx.Bundle.open(llama.bundle).sections[surgery.MAIN], random.Random(seed)
    content = bytearray(shutil.copy(llama.bundle, tmp_path / "m.litertlm").read_bytes())
    for _ in range(1 + seed % 6):
        content[section.begin + rng.randrange(40_000)] ^= 1 << rng.randrange(8)
    (tmp_path / "m.litertlm").write_bytes(content)
    generating = [*command.COMMAND, "generate", tmp_path / "m.litertlm", "hi", "--max-tokens", "30"]
    done = subprocess.run(generating, capture_output=True, text=True)
    assert done.returncode in (0, 2) and "Traceback" not in done.stderr, done.stderr
