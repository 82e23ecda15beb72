"""Requests share passes, and each gets the answer that it would get alone."""

import asyncio
import threading

import pytest

import litert_executor as lx
from litert_executor.engine import readers
from litert_executor.engine.options import GenerateOptions
from litert_executor.executor.batch import BatchItem, Scored
from litert_executor.speculation.registry import BUILT_IN
from tests import families
from tests.scripted import Right
from tests.tiny import random_tokens


@pytest.fixture
def load(fused_or_plain):
    return lambda model, **options: lx.load(model.bundle, threads=2, **options)


def varied_prompts(count):
    """Of many lengths. Every other one begins with the same 20 tokens."""
    return [random_tokens(20)[: seed % 2 * 20] + random_tokens(1 + seed * 7 % 23, seed + 1) for seed in range(count)]


@pytest.mark.parametrize("drafter", BUILT_IN)
def test_greedy_batch_gives_transformers_tokens_in_shared_passes(grouped, load, passes, drafter):
    prompts = varied_prompts(20)
    with load(grouped) as llm:
        results = llm.generate_batch(prompts, max_tokens=14, ignore_eos=True, drafter=drafter)
    assert [result.tokens for result in results] == [grouped.greedy(prompt, 14) for prompt in prompts]
    assert max(map(len, passes)) > 2


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_gives_transformers_tokens_in_a_batch(converted, load, passes, family):
    """They have sliding windows, shared caches, an assistant, and a longrope that these texts switch at other times."""
    model, prompts = converted[family], varied_prompts(4)
    with load(model) as llm:
        results = llm.generate_batch(prompts, max_tokens=24, ignore_eos=True, drafter="mtp")
        has_one_state = family in families.HYBRIDS and llm.executor.backend.has_fixed_slots
    assert [result.tokens for result in results] == [model.greedy(prompt, 24) for prompt in prompts]
    assert (max(map(len, passes)) == 1) == has_one_state


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.9, "seed": 3, "logprobs": 3, "repetition_penalty": 1.2},
        {"regex": r"[a-z]{4} is (one|two)\.", "hide_format": True, "temperature": 1, "seed": 1, "logprobs": 0},
        {"json_schema": {"type": "array", "items": {"enum": ["red", "green"]}}, "hide_format": True},
        {"stop": ["e", "t"], "logprobs": 0},
    ],
    ids=["seeded", "regex", "schema", "stop"],
)
@pytest.mark.parametrize("drafter", ["auto", "lookahead"])
def test_quantized_batch_has_the_bits_of_each_request_alone(converted, options, drafter):
    prompts = [f"{'word ' * (number % 5)}{number}" for number in range(18)]
    with lx.load(converted["int8"].bundle, threads=2) as llm:
        results = llm.generate_batch(prompts, max_tokens=20, drafter=drafter, **options)
        alone = [llm.generate(prompt, max_tokens=20, drafter="none", **options) for prompt in prompts]
    for ours, theirs in zip(results, alone, strict=True):
        assert (ours.tokens, ours.text, ours.finish_reason) == (theirs.tokens, theirs.text, theirs.finish_reason)
        assert ours.logprobs == theirs.logprobs


def test_head_drafts_as_well_from_scattered_slots_as_from_its_own(grouped, converted, load):
    for model in (grouped, converted["gemma4"]):
        with load(model) as llm:
            runner, prompt = llm.executor.runner, random_tokens(5) * 3
            llm.executor.prefill(prompt)
            alone = llm.executor.draft(7, None)
            states = [runner.new_state(), runner.new_state()]
            for token in prompt:
                batch = [BatchItem(state, lx.DraftTree.chain([token + n])) for n, state in enumerate(states)]
                runner.activate(states)
                runner.forward(batch)
                for state in states:
                    runner.commit(state, [0])
            assert runner.draft(states[0], 7, None).likeliest(5) == pytest.approx(alone.likeliest(5), abs=1e-3)


def test_common_prefix_is_prefilled_once(grouped, load, passes):
    prompts = [[*random_tokens(70), token] for token in range(2, 6)]
    with load(grouped) as llm:
        results = llm.generate_batch(prompts, max_tokens=4, ignore_eos=True)
    assert [result.tokens for result in results] == grouped.greedy_batch(prompts, 4)
    assert sum(rows for items in passes for _, rows, scored in items if scored is not Scored.ALL) == 70 + 4
    assert max(map(len, passes)) == 4  # in plain graphs, 128 slots hold them only if they share the prefix


def test_sixteen_requests_fill_a_pass_with_their_roots_alone(llm, passes):
    llm.generate_batch([[token] for token in range(2, 18)], max_tokens=5, ignore_eos=True)
    assert [[rows for _, rows, _ in items] for items in passes] == [[1] * 16] * 5


def test_calls_that_must_repeat_exactly_in_plain_quantized_graphs_run_alone(converted, passes):
    options = {"max_tokens": 6, "drafter": "none", "logprobs": 1, "ignore_eos": True}
    with lx.load(converted["a16w8"].bundle, threads=1) as llm:
        results = llm.generate_batch(varied_prompts(4), **options)
        assert [one.logprobs for one in results] == [llm.generate(one, **options).logprobs for one in varied_prompts(4)]
    assert max(map(len, passes)) == 1


def test_cancel_ends_a_batch_with_the_start_of_each_answer(grouped, llm, passes, monkeypatch):
    cancel, prompts = threading.Event(), [[token] for token in range(2, 40)]
    step = llm._engine.step
    monkeypatch.setattr(llm._engine, "step", lambda requests: step(requests) or (len(passes) == 3 and cancel.set()))
    results = llm.generate_batch(prompts, cancel=cancel, ignore_eos=True)
    assert {result.finish_reason for result in results} == {"cancelled"}
    assert [result.tokens for result in results] == grouped.greedy_batch(prompts[:16], 3) + [[]] * 22


def test_results_are_read_only_so_far_ahead_of_a_long_answer(llm, monkeypatch):
    def requests():
        for index in range(40):
            taken.append(index)
            yield llm._engine.request([5], GenerateOptions(max_tokens=1 if index else 100, ignore_eos=True))

    taken = []
    monkeypatch.setattr(readers, "_MAX_AHEAD", 10)
    results = readers.results(llm._engine, requests())
    assert (len(next(results).tokens), len(taken), len(list(results))) == (100, 10, 39)


def test_one_drafter_object_serves_one_request_at_a_time(grouped, llm):
    class Strict(lx.Drafter):
        def start(self, prompt):
            self.prompt = prompt

        def propose(self, sequence, budget):
            assert sequence[: len(self.prompt)] == self.prompt
            return lx.DraftTree.chain(sequence[-1:])

    prompts = [[5], [6], [7]]
    results = llm.generate_batch(prompts, max_tokens=5, ignore_eos=True, drafter=Strict())
    assert [result.tokens for result in results] == grouped.greedy_batch(prompts, 5)


@pytest.mark.parametrize("megabytes", [0.02, 512])
def test_drafter_may_use_the_model_while_others_share_its_pass(grouped, load, megabytes):
    class Asking(Right):
        def propose(self, sequence, budget):
            llm.generate(random_tokens(100), max_tokens=2)
            return super().propose(sequence, budget)

        def observe(self, tree, scores, path):
            llm.generate([9, 9], max_tokens=2)
            assert scores.logits[0].argmax() == self.text[len(self.seen) + 1]
            self.seen += path

    async def answer(prompt, drafter):
        pieces = llm.astream(prompt, max_tokens=20, ignore_eos=True, drafter=drafter)
        return [piece async for piece in pieces][-1].result.tokens

    async def answers():
        drafters = [Asking(prompt + tokens) for prompt, tokens in zip(prompts[:2], expected, strict=False)]
        for drafter in drafters:
            drafter.seen = [0]
        return await asyncio.gather(*map(answer, prompts, [*drafters, "mtp"]))

    prompts = [[5], [6], [7]]
    expected = grouped.greedy_batch(prompts, 20)
    with load(grouped, prefix_cache_mb=megabytes) as llm:
        assert asyncio.run(answers()) == expected


def test_bad_prompt_is_named_before_any_pass(llm, passes):
    with pytest.raises(lx.ContextFullError, match=r"prompts\[2\]: The prompt has 500 tokens") as raised:
        llm.generate_batch(["a", "b", [5] * 500])
    with pytest.raises(lx.OptionError, match="For one prompt, use generate"):
        llm.generate_batch("a text")
    assert (raised.value.tokens, passes, llm.generate_batch([])) == (500, [], [])
