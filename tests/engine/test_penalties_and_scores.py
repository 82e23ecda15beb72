import collections

import numpy as np
import pytest
import scipy.special
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.sampling.processors import with_repetition_penalty
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.tiny import CONTEXT, random_tokens

every_drafter = pytest.mark.parametrize("drafter", EVERY_DRAFTER)


def log_probabilities(model, tokens):
    return scipy.special.log_softmax(model.logits(tokens))


@every_drafter
@pytest.mark.parametrize("penalty", [0.6, 1.5])
def test_repetition_penalty_and_bias_give_transformers_tokens(grouped, llm, drafter, penalty):
    prompt, bias = random_tokens(20), {1: -100.0, 7: 3.0, 8: 4.0}
    settings = {"repetition_penalty": penalty, "sequence_bias": [[[token], value] for token, value in bias.items()]}
    ids = torch.tensor([prompt])
    text = grouped.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=60, **settings)[0].tolist()
    result = llm.generate(
        prompt, max_tokens=60, drafter=make_drafter(drafter, text), repetition_penalty=penalty, logit_bias=bias
    )
    assert prompt + result.tokens == text != prompt + grouped.greedy(prompt, 60)


@every_drafter
@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1), (-2, 0.7)])
def test_each_row_is_penalised_for_the_drafts_accepted_before_it_in_its_pass(
    grouped, llm, drafter, presence, frequency
):
    prompt, tokens, bias = random_tokens(5), [], dict.fromkeys(range(10, 16), 30)  # few tokens, so that they recur
    for _ in range(30):
        logits = grouped.logits(prompt + tokens).copy()
        logits[list(bias)] += 30
        for token, count in collections.Counter(tokens).items():
            logits[token] -= presence + frequency * count
        tokens.append(int(logits.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    result = llm.generate(prompt, max_tokens=30, drafter=make_drafter(drafter, prompt + tokens), **options)
    assert result.tokens == tokens
    assert drafter != "right" or result.stats.decode_passes == 2


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
@pytest.mark.parametrize("temperature", [0, 1, 1e300])
def test_extreme_penalty_still_draws(llm, penalty, temperature):
    result = llm.generate([5, 6, 7], max_tokens=9, repetition_penalty=penalty, temperature=temperature, ignore_eos=True)
    assert len(result.tokens) == 9


@every_drafter
def test_logprobs_are_the_models_own_whatever_shapes_the_draw(grouped, llm, drafter):
    prompt, options = random_tokens(9), {"temperature": 0.8, "seed": 1, "repetition_penalty": 2, "max_tokens": 20}
    text = prompt + llm.generate(prompt, drafter="none", **options).tokens
    result = llm.generate(prompt, drafter=make_drafter(drafter, text), logprobs=3, **options)
    assert [one.token for one in result.logprobs] == result.tokens == text[9:]
    for end, one in enumerate(result.logprobs, start=9):
        expected = log_probabilities(grouped, text[:end])
        assert one.logprob == pytest.approx(expected[one.token], abs=2e-3)
        assert list(one.top) == np.argsort(-expected)[:3].tolist()
        assert list(one.top.values()) == pytest.approx(expected[list(one.top)], abs=2e-3)


def test_logprobs_are_given_only_on_request_and_end_with_a_stop_string(llm):
    assert llm.generate([5], max_tokens=2).logprobs is None
    result = llm.generate(
        [5], logit_bias={"70": 100}, stop=llm.generate([5], logit_bias={70: 100}, max_tokens=3).text, logprobs=True
    )
    assert [(one.token, one.top) for one in result.logprobs] == [(70, {})] * 3


@pytest.mark.parametrize("count", [1, 2, 17, 18, CONTEXT - 9])
def test_score_is_transformers_log_likelihood_of_each_token(grouped, llm, count):
    prompt, tokens = random_tokens(10), random_tokens(count, seed=1)
    expected = grouped.model(torch.tensor([prompt + tokens])).logits[0, 9:-1].log_softmax(-1)[range(count), tokens]
    scored = llm.score(tokens, prompt=prompt)
    assert [one.token for one in scored] == tokens
    np.testing.assert_allclose([one.logprob for one in scored], expected, atol=2e-3)


def test_text_is_scored_alone_or_as_an_answer(each):
    with lx.load(each.bundle) as llm:
        tokens = each.tokenizer("the cat").input_ids
        alone = llm.score("the cat")
        assert [one.token for one in alone] == tokens[1:]
        assert alone[-1].logprob == pytest.approx(log_probabilities(each, tokens[:-1])[tokens[-1]], abs=2e-3)
        whole = each.tokenizer("the cat sat").input_ids
        assert tokens + [one.token for one in llm.score(" sat", prompt="the cat", raw=True)] == whole
        assert each.text(tokens + [one.token for one in llm.score("s", prompt="the cat", raw=True)]) == "the cats"


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {"prompt": "a"}, "no token to score"),
        ([5] * 200, {}, "holds 128"),
        ([5, 320], {}, "token id 320"),
        (5, {}, "whole numbers"),
    ],
)
def test_bad_text_to_score_is_refused(llm, text, options, cause):
    with pytest.raises(lx.Error, match=cause):
        llm.score(text, **options)


@given(st.lists(st.floats(-50, 50, width=32), min_size=1, max_size=9), st.floats(0.1, 5))
def test_repetition_penalty_treats_each_sign_as_transformers_does(logits, penalty):
    ids, scores = torch.arange(len(logits))[None], torch.tensor([logits])
    expected = transformers.RepetitionPenaltyLogitsProcessor(penalty)(ids, scores)[0]
    np.testing.assert_allclose(
        with_repetition_penalty(np.array(logits, np.float32), penalty), expected, rtol=1e-5, atol=1e-30
    )


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_repetition_penalty_leaves_logits_whose_differences_are_finite(penalty):
    low, high = with_repetition_penalty(np.array([-2, 2], np.float32), penalty).astype(np.float32)
    assert 1e36 < high - low < np.inf
