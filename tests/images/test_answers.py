"""After an image, every family gives transformers' prompt, logits and answer, whatever else runs or is cached."""

import numpy as np
import pytest
import torch

import litert_executor as lx
from litert_executor.backends.cpu import kernel
from tests.images.models import SPECIAL_TOKENS, asking, picture
from tests.scripted import make_drafter

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("name", SPECIAL_TOKENS)
WIDE, TALL = picture(90, 50), picture(20, 31, seed=1)
EXACT = {"max_tokens": 8, "ignore_eos": True}


def encoded_tiles(llm):
    return llm.executor.runner.image_encoder.tiles_encoded


@torch.no_grad()
def assert_first_logprobs(model, messages, result):
    expected = model.model(**model.inputs(messages)).logits[0, -1].log_softmax(0)
    top = result.logprobs[0].top
    np.testing.assert_allclose(list(top.values()), expected[list(top)], atol=2e-3)


@every_family
@pytest.mark.parametrize("fuses", [True, False], ids=["fused", "plain"])
def test_prompt_logits_and_answer_are_transformers(vision_models, monkeypatch, name, fuses):
    if not fuses:
        monkeypatch.setattr(kernel, "obstacle", lambda: "there is no compiler")
    model = vision_models(name)
    between = asking("and", WIDE)
    between[0]["content"] += asking("differ?", TALL)[0]["content"]
    with lx.load(model.bundle, threads=1) as llm:
        for messages in (asking("what is it?", WIDE), asking("and this?", TALL), between):
            result = llm.generate(messages, logprobs=20, **EXACT)
            assert (result.prompt_tokens, result.tokens) == model.greedy(messages, 8)
            assert_first_logprobs(model, messages, result)


@every_family
def test_batch_and_every_drafter_give_one_text(vision_models, name):
    model = vision_models(name)
    prompts = [asking("a", WIDE), asking("a", picture(90, 50, seed=2)), asking("a longer question", WIDE)]
    expected = [model.greedy(messages, 8) for messages in prompts]
    with lx.load(model.bundle, threads=1) as llm:
        results = llm.generate_batch([*prompts, "only text"], logprobs=20, **EXACT)
        for messages, result, (_, answer) in zip(prompts, results, expected, strict=False):
            assert result.tokens == answer
            assert_first_logprobs(model, messages, result)
        for drafter in ("none", "auto", "context", "lookahead", "right", "branching"):
            prompt, answer = expected[0]
            assert llm.generate(prompts[0], drafter=make_drafter(drafter, prompt + answer), **EXACT).tokens == answer


@every_family
def test_second_question_encodes_nothing_and_another_image_shares_no_row(vision_models, tmp_path, name):
    model = vision_models(name)
    WIDE.save(tmp_path / "same.webp", lossless=True)
    other = WIDE.copy()
    other.putpixel((89, 49), (0, 0, 0))
    with lx.load(model.bundle, threads=1) as llm:
        assert "tf_lite_vision_encoder" not in llm.executor.graphs.loaded
        tokens = llm.generate(asking("what could this picture show?", WIDE), **EXACT).prompt_tokens
        rows = np.flatnonzero(np.array(tokens) == model.model.config.image_token_id)
        tiles = encoded_tiles(llm)
        second = llm.generate(asking("what could this picture show? Why?", tmp_path / "same.webp"), **EXACT)
        assert second.stats.reused_tokens > rows[-1]

        later = [{"role": "system", "content": "Be brief."}, *asking("why?", WIDE)]
        assert_first_logprobs(model, later, llm.generate(later, logprobs=20, **EXACT))
        assert encoded_tiles(llm) == tiles

        llm.generate(asking("a", WIDE), **EXACT)
        assert llm.generate(asking("a", other), **EXACT).stats.reused_tokens <= rows[0]
        assert encoded_tiles(llm) == 2 * tiles


@pytest.mark.parametrize("name", ["gemma3", "lfm2_vl"])
@pytest.mark.parametrize("cache", [True, False])
def test_conversation_is_restored_with_its_image_after_the_file_is_gone(vision_models, tmp_path, name, cache):
    model = vision_models(name)
    WIDE.save(tmp_path / "photo.png")
    with lx.load(model.bundle, threads=1) as llm:
        chat = llm.conversation()
        chat.send(asking("what could this picture show?", tmp_path / "photo.png"), max_tokens=3)
        (tmp_path / "photo.png").unlink()
        chat.save(tmp_path / "chat", cache=cache)
    with lx.load(model.bundle, threads=1) as llm:
        restored = llm.restore(tmp_path / "chat")
        assert restored.messages == chat.messages
        result = restored.send("why?", logprobs=20, **EXACT)
        assert (encoded_tiles(llm) == 0) == cache
    history = [*asking("what could this picture show?", WIDE), *restored.messages[1:-1]]
    assert_first_logprobs(model, history, result)


def test_pillow_image_is_restored_though_no_file_of_its_size_is_taken(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setattr("litert_executor.images.files.MAX_BYTES", 100)
    with lx.load(smolvlm.bundle) as llm:
        chat = llm.conversation(messages=asking("a", WIDE))
        chat.save(tmp_path / "chat")
        assert llm.restore(tmp_path / "chat").messages == chat.messages


def test_text_that_spells_a_marker_stays_text(smolvlm):
    with lx.load(smolvlm.bundle) as llm:
        plain, spelled = (llm.tokenize(asking(text, TALL)) for text in ("a", "a<image><global-img>"))
    assert [token for token in plain if token >= 320] == [token for token in spelled if token >= 320]


def test_bad_prompts_are_refused_by_name(smolvlm, grouped):
    refusals = {
        "33 images, and 32 are allowed": asking("a", *[b"never read"] * 33),
        "but the context holds 256": asking("a", *[WIDE] * 6),
        "its role must be user": [asking("a", WIDE)[0] | {"role": "system"}],
        "has no field image": [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}],
        "Part 1 of message 0 is not like": asking(None, WIDE),
    }
    with lx.load(smolvlm.bundle) as llm:
        refusals["ids hold no image"] = llm.tokenize(asking("a", WIDE))
        for cause, messages in refusals.items():
            with pytest.raises(lx.Error, match=cause):
                llm.generate(messages)
        assert encoded_tiles(llm) == 0
    with lx.load(grouped.bundle) as llm, pytest.raises(lx.OptionError, match="takes no images"):
        llm.generate(asking("a", WIDE))
