"""The context is chosen at load: texts that are longer than the plain graphs, against transformers."""

import itertools
import json

import numpy as np
import pytest

import litert_executor as lx
from litert_executor.backends.cpu import kernel
from tests import command, families
from tests.catalogue import convert_in_process
from tests.litert_lm_runtime import litert_lm_reply, npu_engine
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.tiny import CONTEXT, STORED, Converted, random_tokens

SWITCH = 128  # the tiny Phi's original length
FEW_SHAPES = (4,), (64,), (CONTEXT,)


def converted_family(folder, family, context, **changes):
    model = Converted(families.save_checkpoint(folder / family, family, **changes), folder / "m.litertlm")
    return model, convert_in_process(model, "none", (context, *FEW_SHAPES))


def greedy_without_cache(model, prompt, count):
    """Each token from transformers' pass over the whole text, which chooses a longrope's factors by its length."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model.logits(tokens).argmax()))
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Converted with no --context. Its sliding window is longer than the plain graphs."""
    changes = {"sliding_window": 2100, "max_position_embeddings": 100_000}
    return converted_family(tmp_path_factory.mktemp("mistral"), "mistral", None, **changes)[0]


@pytest.fixture(scope="module")
def phi(converted):
    with lx.load(converted["phi3"].bundle, threads=1, context=512) as llm:
        yield converted["phi3"], llm


def test_default_is_the_models_own_length_up_to_32768_and_the_graphs_keep_2048(mistral):
    with lx.load(mistral.bundle) as llm:
        assert llm.context == 32_768
    described = json.loads(command.run("inspect", mistral.bundle, "--json")[0])
    assert [described[name] for name in ("context", "cpu_context", "model_context")] == [2048, 32_768, 100_000]


def test_window_that_the_plain_graphs_never_reach_still_slides(mistral):
    with lx.load(mistral.bundle) as llm:
        for tokens in map(random_tokens, (2100, 2101, 4500)):
            llm.executor.truncate(0)
            np.testing.assert_allclose(llm.executor.prefill(tokens), mistral.logits(tokens), atol=2e-3)


def test_litert_lm_runs_a_bundle_whose_window_is_longer_than_its_graphs(mistral):
    text = "The old ferry crosses the river twice a day"
    with npu_engine(mistral.bundle, enable_benchmark=True) as engine:
        reply, _ = litert_lm_reply(engine, text, 12)
    assert reply.strip() == mistral.text(mistral.answer(mistral.chat_tokens(text), 12)).strip()


def test_local_layers_of_gemma_keep_a_window_that_is_longer_than_the_graphs(tmp_path):
    model, _ = converted_family(tmp_path, "gemma3", CONTEXT, sliding_window=300)
    tokens = random_tokens(500)
    with lx.load(model.bundle, context=512) as llm:
        np.testing.assert_allclose(llm.executor.prefill(tokens), model.logits(tokens), atol=1e-3)


def test_without_the_kernel_the_default_is_the_plain_size_and_more_is_refused(mistral, monkeypatch):
    monkeypatch.setattr(kernel, "obstacle", lambda: "it is turned off for a test")
    with lx.load(mistral.bundle) as llm:
        assert llm.context == 2048
        with pytest.raises(lx.ContextFullError, match="convert with --context 4096"):
            llm.generate(random_tokens(2049), max_tokens=1)
    with pytest.raises(lx.OptionError, match=r"at most 2,048 tokens: it runs its plain graphs.*--context 4000"):
        lx.load(mistral.bundle, context=4000)


def test_short_model_keeps_to_its_own_length_and_its_longrope_is_named_for_litert_lm(tmp_path):
    model, reports = converted_family(tmp_path, "phi3", None, max_position_embeddings=512)
    assert "wrong text in LiteRT-LM: it cannot switch a longrope" in reports and "made for" not in reports
    for context in (None, SWITCH):
        with lx.load(model.bundle, context=context) as llm:
            assert llm.context == (context or 512)
            prompt = random_tokens(20)
            assert llm.generate(prompt, max_tokens=20, ignore_eos=True).tokens == model.greedy(prompt, 20)
    command.run("check", model.bundle, "--record", tmp_path / "golden")
    assert "cannot switch a longrope" in command.run("inspect", model.bundle)[0]


@pytest.mark.parametrize("context", [16, 40, 300])
def test_text_ends_where_the_chosen_context_does(grouped, context):
    prompt = random_tokens(context - 5)
    with lx.load(grouped.bundle, context=context) as llm:
        result = llm.generate(prompt, max_tokens=None, ignore_eos=True)
        assert (result.finish_reason, result.tokens) == ("context", grouped.greedy(prompt, 6))
        with pytest.raises(lx.ContextFullError, match=r"load the model with --context \d+") as refusal:
            llm.generate(random_tokens(context + 1), max_tokens=1)
        assert refusal.value.context == context


def test_prompt_beyond_the_models_own_length_gets_no_advice_to_load_more(llm):
    with pytest.raises(lx.ContextFullError, match="Shorten it: the model was made for 2,048"):
        llm.generate(random_tokens(3000), max_tokens=1)


@pytest.mark.parametrize("context", [0, 15, 131_073, 64.0, "64", True])
def test_context_that_is_no_size_is_refused(grouped, context):
    with pytest.raises(lx.OptionError, match="context must be a whole number"):
        lx.load(grouped.bundle, context=context)


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_bundle_of_an_earlier_release_keeps_its_size_and_takes_only_less(name):
    bundle = STORED / f"{name}.litertlm"
    with lx.load(bundle) as llm, lx.load(bundle, context=16) as small:
        size = llm.executor.cache_sizes[-1]
        assert (llm.context, small.context) == (size, 16)
        assert small.generate([5, 6], max_tokens=8).tokens == llm.generate([5, 6], max_tokens=8).tokens
    with pytest.raises(lx.OptionError, match="from an earlier release"):
        lx.load(bundle, context=size + 1)


def test_head_drafts_beyond_the_plain_graphs(grouped):
    prompt = random_tokens(3 * CONTEXT)
    with lx.load(grouped.bundle, context=4 * CONTEXT) as llm:
        result = llm.generate(prompt, max_tokens=100, drafter="mtp", width=16, ignore_eos=True)
    assert result.tokens == grouped.greedy(prompt, 100)
    assert result.stats.decode_passes < 0.9 * result.stats.decode_tokens


def test_head_copies_from_the_latest_tokens(grouped):
    prompt = random_tokens(3 * CONTEXT)
    with lx.load(grouped.bundle, context=4 * CONTEXT) as llm:
        llm.executor.prefill(prompt)
        guess = llm.executor.draft(5, None)
    assert guess.tokens[-CONTEXT:].tolist() == prompt[-CONTEXT:]
    assert 0 < guess.probabilities.sum() <= 1.001


def test_saved_conversation_goes_on_in_a_larger_context(grouped, llm, tmp_path):
    chat = llm.conversation()
    chat.send("the " * 40, max_tokens=8)
    chat.save(tmp_path / "chat")
    with lx.load(grouped.bundle, context=4 * CONTEXT) as large:
        result = large.restore(tmp_path / "chat").send("user " * 80, max_tokens=8, ignore_eos=True)
    assert len(result.prompt_tokens) > CONTEXT and result.stats.reused_tokens > 40
    assert result.tokens == grouped.greedy(result.prompt_tokens, 8)


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_answer_that_passes_a_longropes_switch_is_transformers(phi, drafter):
    model, llm = phi
    prompt = random_tokens(SWITCH - 7)
    expected = greedy_without_cache(model, prompt, 20)
    chosen = make_drafter(drafter, prompt + expected)
    assert llm.generate(prompt, max_tokens=20, drafter=chosen, ignore_eos=True).tokens == expected


def test_each_row_of_a_tree_across_the_switch_has_the_factors_of_its_own_length(phi):
    model, llm = phi
    prefix, chain = random_tokens(SWITCH - 2), [7, 8, 9, 10]
    llm.executor.truncate(0)
    llm.executor.prefill(prefix)
    assert llm.executor.runner.max_depth(llm.executor.state) == 1
    expected = [model.logits(prefix + chain[: row + 1]) for row in range(len(chain))]
    np.testing.assert_allclose(llm.executor.verify(lx.DraftTree.chain(chain)).logits, expected, atol=1e-3)


def test_texts_on_both_sides_of_the_switch_share_a_prefix_and_take_turns(phi):
    model, llm = phi
    prompts = [random_tokens(300)[:length] for length in (300, 100, SWITCH - 3, 200)]
    streams = [llm.stream(prompt, max_tokens=8, drafter="none", ignore_eos=True) for prompt in prompts]
    turns = list(itertools.zip_longest(*streams))
    found = [[piece for piece in pieces if piece][-1].result.tokens for pieces in zip(*turns, strict=True)]
    assert found == [greedy_without_cache(model, prompt, 8) for prompt in prompts]


@pytest.mark.parametrize(("words", "is_past_the_switch"), [(3, False), (60, True)])
def test_saved_conversation_keeps_which_factors_its_cache_has(phi, tmp_path, words, is_past_the_switch):
    model, llm = phi
    chat = llm.conversation()
    chat.send("AB " * words, max_tokens=4)
    chat.save(tmp_path / "chat")
    with lx.load(model.bundle, context=512) as other:
        result = other.restore(tmp_path / "chat").send("CD " * 40, max_tokens=4, ignore_eos=True)
    assert result.stats.reused_tokens > 2 * words if is_past_the_switch else result.stats.reused_tokens == 0
    assert result.tokens == greedy_without_cache(model, result.prompt_tokens, 4)
