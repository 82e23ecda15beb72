"""The demo model, from the hub."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import huggingface_hub
import litert_lm
import numpy as np
import pytest
import torch

import litert_executor as lx
from converters.packing.litert_lm_template import template_for_litert_lm
from litert_executor import plugin
from litert_executor.store.prompt_files import BUILT_IN, read_prompts
from tests import command
from tests.demo_model import NAME, shared_cache
from tests.litert_lm_runtime import litert_lm_reply, npu_engine
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.tiny import Converted

pytestmark = pytest.mark.slow
TEXTS = [prompt.text for prompt in read_prompts(str(BUILT_IN))]
LONG = "\n\n".join(TEXTS * 2) + "\n\nWhich of these texts is about a library?"  # over 1,000 tokens


@pytest.fixture(scope="module", autouse=True)
def _shared_cache(tmp_path_factory):
    with shared_cache(tmp_path_factory):
        yield


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("real") / "float.litertlm"
    command.run("convert", NAME, "-o", bundle, "--quantize", "none", "--cache-sizes", 2048)
    yield Converted(NAME, bundle)
    bundle.unlink()


@pytest.fixture(scope="module")
def real_llm(real):
    with lx.load(real.bundle) as model:
        yield model


@pytest.mark.parametrize(
    "text",
    [TEXTS[4], *(pytest.param(text, marks=pytest.mark.extended) for text in (TEXTS[7], LONG))],
    ids=["maths", "code", "long"],
)
def test_float_bundle_gives_transformers_tokens_with_every_drafter(real, real_llm, text):
    prompt = real.chat_tokens(text)
    expected = real.answer(prompt, 40)
    for drafter in EVERY_DRAFTER:
        result = real_llm.generate(text, max_tokens=40, drafter=make_drafter(drafter, prompt + expected))
        assert (result.prompt_tokens, result.tokens, result.text) == (prompt, expected, real.text(expected))


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_characters_of_several_tokens_are_streamed_whole(real, real_llm, drafter):
    line = "naïve 日本語 🧑‍🚀\n"
    text = real.tokenizer(line * 6).input_ids
    pieces = real_llm.stream(line * 4, raw=True, max_tokens=len(text) // 3, drafter=make_drafter(drafter, text))
    assert "".join(piece.text for piece in pieces) == line * 2


def test_bundle_records_the_commit_that_the_hubs_files_come_from(real):
    commit = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(NAME, "config.json")).commit_hash
    assert json.loads(command.run("inspect", real.bundle, "--json")[0])["revision"] == commit


def test_bundles_own_head_is_not_replaced_unasked(real, tmp_path):
    assert "Give --mtp" in command.refusal("convert", real.bundle, "-o", tmp_path / "m.litertlm")


@pytest.mark.extended
@pytest.mark.parametrize("speculating", [False, True])
def test_litert_lm_npu_executor_gives_our_greedy_text(real, real_llm, speculating):
    with npu_engine(real.bundle, enable_benchmark=True, enable_speculative_decoding=speculating) as engine:
        for text in (TEXTS[2], TEXTS[11]):
            ours = real_llm.generate(text, max_tokens=32)
            assert litert_lm_reply(engine, text, 32) == (ours.text, len(ours.prompt_tokens))


@pytest.mark.extended
def test_default_bundle_mostly_picks_the_float_models_token_and_has_a_good_head(real):
    """Floors against a broken recipe or head. The benchmarks give the figures."""
    agreed = []
    with lx.load(NAME) as llm:
        for text in TEXTS[::2]:
            prompt = real.chat_tokens(text)
            answer = real.answer(prompt, 48)
            llm.executor.truncate(0)
            llm.executor.prefill(prompt)
            expected = real.model(torch.tensor([prompt + answer])).logits[0, len(prompt) :].argmax(-1).tolist()
            for token, true in zip(answer, expected, strict=True):
                agreed.append(llm.executor.verify(lx.DraftTree([token], [-1])).logits[0].argmax() == true)
                llm.executor.commit([0])
        assert llm.generate(TEXTS[10], drafter="context").stats.tokens_per_pass > 1.2
        with_head = [llm.generate(text, drafter="mtp", width=4, max_tokens=64).stats for text in TEXTS[1::2]]
        assert sum(s.decode_tokens for s in with_head) / sum(s.decode_passes for s in with_head) > 1.6
        assert llm.generate(TEXTS[6], drafter="lookahead", lookahead_unseeded=True).stats.tokens_per_pass > 1.1
    assert np.mean(agreed) > 0.9


def test_default_bundle_has_one_text_whatever_the_drafter_the_threads_the_cache_and_the_batch():
    texts = [TEXTS[7], TEXTS[0], "\n".join(TEXTS)]
    with lx.load(NAME, threads=1) as one, lx.load(NAME, threads=2) as two:
        for sampling in ({}, {"temperature": 0.8, "seed": 3}):
            options = {"max_tokens": 32, "logprobs": 0, **sampling}
            expected = [one.generate(text, drafter="none", **options).logprobs for text in texts]
            for llm, drafter in ((one, "auto"), (one, "context"), (two, "mtp")):
                assert [llm.generate(text, drafter=drafter, **options).logprobs for text in texts] == expected
            assert [result.logprobs for result in two.generate_batch(texts, **options)] == expected


@pytest.mark.extended
def test_long_prefill_shows_progress_only_at_a_terminal():
    arguments = ["generate", NAME, LONG, "--max-tokens", "2"]
    assert "Prefill" not in command.run(*arguments)[1]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([*command.COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert re.search(r"Prefill: +0%.* 0/1\d\d\d ", os.read(screen, 1 << 16).decode(errors="replace"))
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shared_environment", r"Expected (\[.*\]), and one pass gave \1"),
        ("streaming_chat", r"\([1-9]\d+ tokens of the history were already cached"),
        ("json_extraction", r'"destination": ".*",\n  "pier": \d+,\n  "takes_cars": (true|false)'),
        ("batch_answers", r"France: .*Paris"),
        ("custom_drafter", r"47 passes without drafts, and 3 with them"),
    ],
)
def test_example_runs(real, name, expected):
    example = Path(__file__).parent.parent / "examples" / f"{name}.py"
    done = subprocess.run([sys.executable, example, real.bundle], capture_output=True, text=True, check=True)
    assert re.search(expected, done.stdout), done.stdout


QUESTIONS = ("What is the capital of France? Answer in one sentence.", "And of Italy?", "And of Spain?")


def replies(api, real, backend, template=None):
    settings = {"sampler_config": api.SamplerConfig(top_k=1), "chat_template": template, "max_output_tokens": 200}
    with api.Engine(str(real.bundle), backend=backend) as engine, engine.create_conversation(**settings) as chat:
        return [str(chat.send_message(question)) for question in QUESTIONS]


@pytest.mark.extended
def test_plugin_gives_litert_lm_text_over_several_turns(real):
    """LiteRT-LM never feeds the model the line break after a reply's stop token, so here the template writes none."""
    source = real.tokenizer.chat_template.replace("+ '\n'}}", "+ ('' if message['role'] == 'assistant' else '\n')}}")
    template = template_for_litert_lm(source, {}, has_start_token=False)
    ours = replies(plugin, real, plugin.Backend.CPU(), template)
    assert ours == replies(litert_lm, real, litert_lm.Backend.NPU(litert_dispatch_lib_dir=""), template)
    assert "Paris" in ours[0]


def test_plugin_gives_transformers_text_with_the_models_own_template(real):
    history = []
    for question, reply in zip(QUESTIONS, replies(plugin, real, plugin.Backend.CPU()), strict=True):
        history.append({"role": "user", "content": question})
        assert reply == real.text(real.answer(real.chat_tokens(history), 200))
        history.append({"role": "assistant", "content": reply})
