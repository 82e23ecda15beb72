import dataclasses
import json
import signal
import subprocess
import sys

import pytest
import safetensors.numpy
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from converters import eager
from litert_executor.api import saved_conversation
from litert_executor.backends.litert.backend import PlainBackend
from tests.conversations.test_conversation import LETTERS, prefilled, user
from tests.tiny import STORED


@pytest.fixture(scope="module")
def file(llm, tmp_path_factory):
    chat = llm.conversation("naïve", drop_oldest=True)
    chat.send("one", **LETTERS)
    chat.save(path := tmp_path_factory.mktemp("saved") / "chat")
    return path


def assert_goes_on(model, chat, new_tokens):
    expected = model.answer(prompt := model.chat_tokens([*chat.messages, user("so")]), 4)
    result = chat.send("so", max_tokens=4, logprobs=0)
    assert result.logprobs[0].logprob == pytest.approx(scipy.special.log_softmax(model.logits(prompt)).max(), abs=1e-4)
    assert (result.tokens, len(prefilled(result))) == (expected, new_tokens or len(result.prompt_tokens))


def test_restored_conversation_needs_no_new_prefill_even_in_other_shapes(grouped, file):
    for llm in (lx.load(grouped.bundle), eager.load(grouped.checkpoint, context=100)):
        with llm:
            chat = llm.restore(file)
            assert (chat.messages[:2], chat.drop_oldest) == (
                [{"role": "system", "content": "naïve"}, user("one")],
                True,
            )
            assert_goes_on(grouped, chat, new_tokens=21)


def test_format_1_opens_whole():
    expected = json.loads((STORED / "conversation_format_1.json").read_text())
    with lx.load(STORED / "format_1.litertlm") as llm:
        chat = llm.restore(STORED / "conversation_format_1.safetensors")
        assert chat.messages == expected["messages"]
        result = chat.send("b", max_tokens=4, logprobs=0)
    with lx.load(STORED / "format_1.litertlm") as llm:  # or it would reuse the very entries that were restored
        fresh = llm.generate(result.prompt_tokens, max_tokens=4, logprobs=0)
    assert (result.stats.reused_tokens, result.tokens) == (expected["cached_tokens"], fresh.tokens)
    assert [one.logprob for one in result.logprobs] == pytest.approx([one.logprob for one in fresh.logprobs], abs=1e-4)


def test_format_1_with_a_longropes_marks_opens_whole():
    """Release 0.2 saved it, after a text that had passed the switch at 128 tokens."""
    bundle = STORED / "format_2_longrope.litertlm"
    with lx.load(bundle, context=256) as llm:
        chat = llm.restore(STORED / "conversation_format_1_longrope.safetensors")
        assert chat.messages[0] == user("AB " * 42)
        result = chat.send("b", max_tokens=6, ignore_eos=True, logprobs=0)
    with lx.load(bundle, context=256) as llm:
        fresh = llm.generate(result.prompt_tokens, max_tokens=6, ignore_eos=True, logprobs=0)
    assert result.stats.reused_tokens > 128 and result.logprobs == fresh.logprobs


def test_other_quantization_keeps_the_history_and_says_that_it_prefills_anew(converted, llm, file, caplog):
    with lx.load(converted["int8"].bundle) as other:
        chat = other.restore(file)
        assert chat.messages == llm.restore(file).messages
        assert chat.send("so", max_tokens=1).stats.reused_tokens == 0
    assert "prefills anew" in caplog.text


def test_rows_that_were_rounded_otherwise_are_prefilled_again_and_give_the_one_text(converted, tmp_path, caplog):
    """The first model stands for a release before fused attention, or for another accelerator."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lx.NpuExecutor, "_backend", lambda executor, bundle: PlainBackend())
        with lx.load(converted["int8"].bundle) as plain:
            (chat := plain.conversation()).send("one", **LETTERS)
            chat.save(tmp_path / "plain")
    with lx.load(converted["int8"].bundle) as llm:
        llm.restore(tmp_path / "plain").save(tmp_path / "fused")
        assert "rounds differently" in caplog.text
    caplog.clear()
    with lx.load(converted["int8"].bundle) as llm:
        result = llm.restore(tmp_path / "fused").send("so", max_tokens=4, logprobs=3)
    with lx.load(converted["int8"].bundle) as llm:
        assert result.logprobs == llm.generate(result.prompt_tokens, max_tokens=4, logprobs=3).logprobs
    assert (len(prefilled(result)), caplog.text) == (21, "")


def test_other_model_is_refused(converted, file):
    with lx.load(converted["llama3"].bundle) as other, pytest.raises(lx.Error, match="from another model: grouped"):
        other.restore(file)


def test_turns_that_were_taken_back_are_not_in_the_file(grouped, llm, tmp_path):
    chat = llm.conversation()
    for text in ("one", "my secret"):
        chat.send(text, **LETTERS)
    chat.rewind()
    chat.save(tmp_path / "chat")
    text = grouped.text(safetensors.numpy.load_file(tmp_path / "chat")["tokens"].tolist())
    assert "one" in text and "my" not in text and b"secret" not in (tmp_path / "chat").read_bytes()


def test_empty_conversation_is_saved_too(grouped, tmp_path):
    with lx.load(grouped.bundle) as llm:
        llm.conversation("s").save(tmp_path / "chat")
        assert_goes_on(grouped, llm.restore(tmp_path / "chat"), new_tokens=None)


@given(place=st.integers(0, 1500) | st.integers(0, 10**5), change=st.integers(0, 255))
def test_any_changed_byte_or_cut_is_refused(llm, file, place, change):
    content = bytearray(file.read_bytes())
    place %= len(content)
    if content[place] == ord(" ") and change:  # the header is padded with blanks
        change = 0
    content[place] ^= change
    (damaged := file.with_name("damaged")).write_bytes(content if change else content[:place])
    with pytest.raises(lx.Error, match=r"damaged|format version"):
        llm.restore(damaged)


def test_later_format_missing_file_and_folder_are_named(llm, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved_conversation, "_FORMAT", dataclasses.replace(saved_conversation._FORMAT, version=2))
        llm.conversation().save(tmp_path / "later")
    for step, cause in [
        (lambda: llm.restore(tmp_path / "later"), "format version 2.*Upgrade"),
        (lambda: llm.restore(tmp_path / "nothing"), "no file"),
        (lambda: llm.restore(STORED / "head_format_1.safetensors"), "not a saved conversation"),
        (lambda: llm.conversation().save(tmp_path), "not a file"),
        (lambda: llm.conversation().save(tmp_path / "no" / "chat"), "cannot be written"),
    ]:
        with pytest.raises(lx.Error, match=cause):
            step()


KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
import litert_executor as lx
from litert_executor.backends.litert.backend import PlainBackend

def half(path, data):
    with path.open("wb") as file:
        file.write(data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

chat = lx.load(sys.argv[1]).conversation("new")
pathlib.Path.write_bytes = half
chat.save(sys.argv[2])
"""


def test_kill_during_a_save_leaves_the_old_file_whole_and_the_next_save_clears_up(grouped, llm, tmp_path):
    llm.conversation("old").save(path := tmp_path / "chat")
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, grouped.bundle, path]).returncode == -signal.SIGKILL
    )
    (chat := llm.restore(path)).save(path)
    assert (chat.messages[0]["content"], list(tmp_path.iterdir())) == ("old", [path])
