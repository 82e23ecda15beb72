"""Ways in which other speculative decoders have failed their users.

Prompts at the borders of chunks and caches, and an absent NPU, are in tests/executor; sampling is in test_sampling.py.
"""

import functools
import itertools
import random
import types

import pytest

import litert_executor as lx
from litert_executor.executor.model_runner import ModelRunner
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.proposers import auto
from litert_executor.speculation.widths import PassCosts
from tests.scripted import EVERY_DRAFTER, Right, make_drafter
from tests.tiny import CONTEXT, random_tokens

END = 1  # <|im_end|>
every_drafter = pytest.mark.parametrize("drafter", EVERY_DRAFTER)


@functools.cache
def stopping_at(model, index):
    """A prompt whose answer has its first stop token at `index`, and that answer, running on past it."""
    prompts = [random_tokens(6, seed) for seed in range(10_000)]
    answers = zip(prompts, model.greedy_batch(prompts, index + 1), strict=True)
    prompt = next(prompt for prompt, tokens in answers if END in tokens and tokens.index(END) == index)
    return prompt, model.greedy(prompt, 20)


@every_drafter
def test_stop_token_inside_accepted_run_ends_the_text(grouped, llm, drafter):
    prompt, tokens = stopping_at(grouped, 2)  # prefill gives token 0, so this is the second draft
    result = llm.generate(prompt, drafter=make_drafter(drafter, prompt + tokens))
    assert (result.tokens, result.text, result.finish_reason) == (tokens[:2], grouped.text(tokens[:2]), "stop")
    assert llm.executor.tokens == prompt + tokens[:2]
    assert drafter != "right" or result.stats.decode_passes == 1


def test_stop_token_from_prefill_gives_an_empty_text(grouped, llm):
    result = llm.generate(stopping_at(grouped, 0)[0])
    assert (result.tokens, result.text, result.finish_reason, result.stats.decode_passes) == ([], "", "stop", 0)


@every_drafter
def test_ignore_eos_treats_the_stop_token_as_any_other(grouped, llm, drafter):
    prompt, tokens = stopping_at(grouped, 2)
    result = llm.generate(prompt, max_tokens=20, drafter=make_drafter(drafter, prompt + tokens), ignore_eos=True)
    assert (result.tokens, result.finish_reason) == (tokens, "length")


@pytest.mark.parametrize("drafter", ["context", "lookahead", "auto", Right([END] * CONTEXT)])
def test_rejected_stop_token_does_not_end_the_text(grouped, llm, drafter):
    prompt = [token for other in range(2, 32) for token in (other, END)]  # here, every match goes on with a stop token
    expected = grouped.greedy(prompt, 30)
    assert END not in expected
    result = llm.generate(prompt, max_tokens=30, drafter=drafter, width=4)
    assert result.tokens == expected
    assert result.stats.acceptance_by_depth[1].proposed > 0


@every_drafter
def test_max_tokens_is_exact_when_every_draft_is_accepted(grouped, llm, drafter):
    prompt = random_tokens(7)
    tokens = grouped.greedy(prompt, 40)
    for count in range(1, 20):
        result = llm.generate(prompt, max_tokens=count, drafter=make_drafter(drafter, prompt + tokens), ignore_eos=True)
        assert (result.tokens, result.finish_reason) == (tokens[:count], "length")


@every_drafter
@pytest.mark.parametrize("width", [None, 4, 16])
@pytest.mark.parametrize("free", [0, 1, 2, 3, 5, 17])
def test_text_runs_to_the_last_slot_and_then_says_context(grouped, llm, drafter, width, free):
    prompt = random_tokens(CONTEXT - free)
    tokens = grouped.greedy(prompt, free + 1)
    result = llm.generate(prompt, drafter=make_drafter(drafter, prompt + tokens), width=width, ignore_eos=True)
    assert (result.tokens, result.finish_reason) == (tokens, "context")
    assert len(llm.executor.tokens) == CONTEXT


def second_turn(grouped, llm, question, reply, drafter):
    history = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "so?"},
    ]
    prompt = grouped.chat_tokens(history)
    expected = grouped.answer(prompt, 8)
    result = llm.generate(history, max_tokens=8, drafter=make_drafter(drafter, prompt + expected))
    assert (result.prompt_tokens, result.tokens) == (prompt, expected)
    assert result.stats.reused_tokens >= len(grouped.chat_tokens(question))


@functools.cache
def question_where(model, fits):
    questions = [str(number) for number in range(10_000, 20_000)]
    answers = model.greedy_batch([model.chat_tokens(question) for question in questions], 6)
    return next(question for question, tokens in zip(questions, answers, strict=True) if fits(tokens, model.text))


def _has_letters_at_2_and_3(tokens, text):
    stop = text(tokens[2:4])
    return END not in tokens and stop.isascii() and len(stop) == 2 and text(tokens).index(stop) == len(text(tokens[:2]))


def _stops_early(tokens, text):
    return END in tokens[2:] and END not in tokens[:2]


@every_drafter
def test_turn_after_a_stop_string_inside_an_accepted_run_is_that_of_a_fresh_model(grouped, llm, drafter):
    question = question_where(grouped, _has_letters_at_2_and_3)
    prompt = grouped.chat_tokens(question)
    tokens = grouped.greedy(prompt, 20)
    first = llm.generate(question, stop=grouped.text(tokens[2:4]), drafter=make_drafter(drafter, prompt + tokens))
    assert (first.text, first.tokens, first.finish_reason) == (grouped.text(tokens[:2]), tokens[:4], "stop")
    assert llm.executor.tokens == prompt + tokens[:3]
    second_turn(grouped, llm, question, first.text, drafter)


@every_drafter
def test_turn_after_a_stop_token_sees_it_exactly_once(grouped, llm, drafter):
    question = question_where(grouped, _stops_early)
    prompt = grouped.chat_tokens(question)
    first = llm.generate(question, drafter=make_drafter(drafter, prompt + grouped.greedy(prompt, 20)))
    assert first.finish_reason == "stop"
    second_turn(grouped, llm, question, first.text, drafter)
    assert llm.executor.tokens.count(END) == 3  # one for each message


@every_drafter
def test_streamed_pieces_join_to_the_decoded_text(grouped, llm, drafter):
    """Random bytes: some form characters across tokens, and most are broken."""
    texts = []
    for seed in range(4):
        prompt = random_tokens(5, seed)
        tokens = grouped.greedy(prompt, 80)
        pieces = list(
            llm.stream(prompt, max_tokens=80, drafter=make_drafter(drafter, prompt + tokens), ignore_eos=True)
        )
        texts.append("".join(piece.text for piece in pieces))
        assert texts[-1] == pieces[-1].result.text == grouped.text(tokens)
        assert all(piece.text and piece.result is None for piece in pieces[:-1])
    assert any("\x7f" < character != "\ufffd" for character in "".join(texts))


def test_auto_stops_paying_for_drafts_that_miss(grouped, monkeypatch):
    """With passes priced as on a CPU without VNNI, in place of the clock."""
    prices = {1: 1.0, 4: 1.4, 16: 4.5}
    monkeypatch.setattr(PassCosts, "prices", lambda self, cost_class: Prices(prices, 0.05))
    monkeypatch.setattr(auto, "time", types.SimpleNamespace(perf_counter=lambda: 0.05 * len(steps)))
    cost = dict.fromkeys(["auto", "context", "none"], 0.0)
    with lx.load(grouped.bundle) as llm:
        draft, steps = ModelRunner.draft, []
        monkeypatch.setattr(ModelRunner, "draft", lambda *arguments: steps.append(1) or draft(*arguments))
        for seed, drafter in itertools.product(range(3), cost):
            prompt = random.Random(seed).sample(range(320), 45)
            result = llm.generate(prompt, max_tokens=50, temperature=100, seed=seed, drafter=drafter, ignore_eos=True)
            cost[drafter] += sum(prices[width] * count for width, count in result.stats.passes_by_width.items())
            cost[drafter] += 0.05 * len(steps)
            steps.clear()
    assert cost["auto"] <= 1.03 * cost["none"]
    assert cost["context"] > 1.04 * cost["none"]


def test_auto_takes_no_step_of_the_head_once_draws_are_close_to_random(llm, monkeypatch):
    draft, lengths = ModelRunner.draft, []
    monkeypatch.setattr(ModelRunner, "draft", lambda *step: lengths.append(len(llm.executor.tokens)) or draft(*step))
    llm.generate([5], max_tokens=100, temperature=100, seed=0, ignore_eos=True)
    assert 0 < max(lengths) < 4
