"""The public names: their types, their errors and the small members."""

import dataclasses
import importlib.metadata
import pickle
import re

import mypy.api
import pytest
import safetensors.numpy

import litert_executor as lx
from litert_executor.engine.options import GenerateOptions, Keywords
from tests import command
from tests.tiny import CONTEXT, random_tokens


def test_every_option_is_typed_and_in_the_manual():
    names = {field.name for field in dataclasses.fields(GenerateOptions) if field.init}
    assert names == Keywords.__annotations__.keys()
    assert names <= set(re.findall(r"`(\w+)`", (command.ROOT / "docs" / "api.md").read_text()))


@pytest.mark.slow
def test_mypy_finds_a_wrong_option_of_each_call(tmp_path, monkeypatch):
    calls = ["llm.generate", "llm.stream", "llm.astream", "llm.tokenize", "chat.send", "chat.stream", "chat.astream"]
    options = ["max_tokens=None, stop='x', drafter=Own(), logit_bias={1: 2}", "max_token=1", "temperature='hot'"]
    head = [
        "import litert_executor as lx",
        "class Own:",
        "    def propose(self, tokens: object, rows: int) -> lx.DraftTree: ...",
        "def use(llm: lx.Model, chat: lx.Conversation) -> None:",
    ]
    lines = [*head, *(f"    {call}('a', {option})" for call in calls for option in options)]
    (tmp_path / "app.py").write_text("\n".join(lines))
    monkeypatch.chdir(command.ROOT)
    report = mypy.api.run([str(tmp_path / "app.py"), "--disable-error-code=empty-body"])[0]
    wrong = {lines[int(number) - 1] for number in re.findall(r"app\.py:(\d+): error", report)}
    assert wrong == {line for line in lines[len(head) :] if options[0] not in line}


def test_errors_have_classes_and_figures_and_survive_pickling(grouped, llm, tmp_path, cache):
    (damaged := tmp_path / "damaged.litertlm").write_bytes(grouped.bundle.read_bytes()[:5000])
    (empty := tmp_path / "empty").mkdir()
    for step, kind, figures in [
        (lambda: llm.generate("a", top_p=2), lx.OptionError, {"option": "top_p"}),
        (lambda: llm.generate("a", widht=2), lx.OptionError, {"option": "widht"}),
        (lambda: llm.generate("a", width=3), lx.OptionError, {"option": "width"}),
        (lambda: llm.generate("a", regex="("), lx.OptionError, {"option": "regex"}),
        (lambda: llm.generate("a", logit_bias={1: 101}), lx.OptionError, {"option": "logit_bias"}),
        (lambda: llm.generate([320]), lx.OptionError, {"option": "prompt"}),
        (lambda: llm.generate([0.5]), lx.OptionError, {"option": "prompt"}),
        (lambda: lx.load(grouped.bundle, threads=0), lx.OptionError, {"option": "threads"}),
        (lambda: lx.load(grouped.bundle, prefix_cache_mb=-1), lx.OptionError, {"option": "prefix_cache_mb"}),
        (lambda: lx.convert(empty, tmp_path / "o", cache_sizes=[0]), lx.OptionError, {"option": "cache_sizes"}),
        (lambda: llm.generate([5] * 200), lx.ContextFullError, {"tokens": 200, "context": CONTEXT}),
        (lambda: llm.generate("a" * 10**6), lx.ContextFullError, {"tokens": None, "context": CONTEXT}),
        (
            lambda: llm.conversation().send("x" * 200),
            lx.ContextFullError,
            {"tokens": len(grouped.chat_tokens("x" * 200)), "context": CONTEXT},
        ),
        (lambda: lx.load(damaged), lx.BundleError, {"path": damaged}),
        (lambda: lx.load(tmp_path / "no.litertlm"), lx.BundleError, {"path": tmp_path / "no.litertlm"}),
        (lambda: lx.load(grouped.bundle, "npu"), lx.AcceleratorError, {"accelerator": "npu"}),
        (lambda: lx.load(empty), lx.ConversionError, {"source": str(empty)}),
    ]:
        with pytest.raises(kind) as caught:
            step()
        copy = pickle.loads(pickle.dumps(error := caught.value))
        assert isinstance(error, lx.Error)
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), figures)


def test_version_is_that_of_the_package():
    assert lx.__version__ == importlib.metadata.version("litert-executor")


def test_tokenize_gives_the_prompt_of_that_call_and_detokenize_its_text(grouped, llm):
    messages = [{"role": "system", "content": "é"}, {"role": "user", "content": "the"}]
    for prompt, options, expected in [
        ("the", {}, grouped.chat_tokens("the")),
        ("the", {"raw": True}, grouped.tokenizer("the").input_ids),
        (messages, {}, grouped.chat_tokens(messages)),
        ([5, 6], {}, [5, 6]),
    ]:
        result = llm.generate(prompt, max_tokens=1, **options)
        assert llm.tokenize(prompt, **options) == result.prompt_tokens == expected
        assert llm.detokenize(expected) == grouped.tokenizer.decode(expected)
    assert len(llm.tokenize("x" * 500, raw=True)) == 500 > llm.context == CONTEXT
    for step in (lambda: llm.detokenize([320]), lambda: llm.tokenize([-1]), lambda: llm.tokenize("a", rav=True)):
        with pytest.raises(lx.OptionError):
            step()


def test_without_max_tokens_the_text_runs_to_a_stop_or_the_end_of_the_context(grouped, llm):
    result = llm.generate([5], max_tokens=None, ignore_eos=True)
    assert (result.tokens, result.finish_reason) == (grouped.greedy([5], CONTEXT), "context")
    assert llm.generate(random_tokens(3), max_tokens=None, regex="abc").finish_reason == "stop"
    chat = llm.conversation(drop_oldest=True)
    assert {chat.send("a", max_tokens=None, ignore_eos=True).finish_reason for _ in range(2)} == {"context"}


def test_save_without_the_cache_keeps_the_messages_alone(grouped, llm, tmp_path):
    (chat := llm.conversation()).send("a", max_tokens=3)
    chat.save(tmp_path / "chat", cache=False)
    assert {name: one.size for name, one in safetensors.numpy.load_file(tmp_path / "chat").items()} == {"tokens": 0}
    with lx.load(grouped.bundle) as fresh:
        assert (restored := fresh.restore(tmp_path / "chat")).messages == chat.messages
        assert restored.send("b", max_tokens=3).tokens == chat.send("b", max_tokens=3).tokens
