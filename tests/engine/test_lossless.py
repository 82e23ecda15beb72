"""Drafts never change the text, and no call depends on how the last one ended."""

import concurrent.futures
import itertools

import pytest

import litert_executor as lx
from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.sequence import TokenSequence
from litert_executor.text.reply_parser import ReplyForm
from tests.scripted import EVERY_DRAFTER, Right, Wrong, make_drafter
from tests.tiny import random_tokens


@pytest.fixture(scope="module")
def each_llm(each):
    with lx.load(each.bundle) as model:
        yield model


@pytest.mark.parametrize("width", [None, 1, 4, 16])
@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_greedy_tokens_are_transformers(each, each_llm, drafter, width):
    for prompt in (random_tokens(1), random_tokens(6) * 3, random_tokens(47)):
        expected = each.greedy(prompt, 45)
        result = each_llm.generate(
            prompt, max_tokens=45, drafter=make_drafter(drafter, prompt + expected), width=width, ignore_eos=True
        )
        assert (result.tokens, result.prompt_tokens, result.finish_reason) == (expected, prompt, "length")
        assert width is None or list(result.stats.passes_by_width) == [width]


def test_string_is_answered_as_transformers_answers_it(each, each_llm):
    text = "hello there"
    prompt = each.chat_tokens(text) if each.tokenizer.chat_template else each.tokenizer(text).input_ids
    result = each_llm.generate(text, max_tokens=30)
    assert (result.prompt_tokens, result.tokens) == (prompt, each.answer(prompt, 30))
    assert each_llm.generate(text, max_tokens=1, raw=True).prompt_tokens == each.tokenizer(text).input_ids


def test_statistics_count_passes_and_drafts(grouped, llm):
    prompt = random_tokens(10)
    text = prompt + grouped.greedy(prompt, 13)
    right, wrong, plain = (
        llm.generate(prompt, max_tokens=13, drafter=drafter, width=width, ignore_eos=True).stats
        for drafter, width in ((Right(text), 4), (Wrong(text), 4), ("none", None))
    )
    assert [(s.decode_passes, s.tokens_per_pass) for s in (right, wrong, plain)] == [(3, 4), (12, 1), (12, 1)]
    assert {d: (a.proposed, a.accepted) for d, a in right.acceptance_by_depth.items()} == dict.fromkeys(
        [1, 2, 3], (3, 3)
    )
    # The last three passes are pruned to the tokens that are still wanted.
    assert vars(wrong.acceptance_by_drafter["Wrong"]) == {"proposed": 9 * 3 + 2 + 1, "accepted": 0}
    assert (plain.acceptance_by_drafter, plain.accelerator, plain.reused_tokens) == ({}, "cpu", 9)
    assert plain.seconds_by_stage.keys() == {"draft", "buffers", "graphs", "accept", "text", "commit"}


def test_context_drafter_saves_passes_on_text_that_repeats(grouped, llm):
    def repeats(seed):
        tokens = grouped.greedy(random_tokens(5, seed), 80)
        return len(set(itertools.pairwise(tokens))) < 70

    prompt = random_tokens(5, next(filter(repeats, range(200))))
    result = llm.generate(prompt, max_tokens=80, drafter="context", width=4, ignore_eos=True)
    assert result.tokens == grouped.greedy(prompt, 80)
    assert result.stats.decode_passes < 79


def test_drafter_is_shown_each_pass(grouped, llm):
    class Watching(Right):
        def start(self, prompt):
            self.seen = list(prompt)

        def observe(self, tree, scores, path):
            self.seen += [tree.tokens[row] for row in path]
            assert scores.logits[path[-1]].argmax() == self.text[len(self.seen)]
            scores.logits[:] = 0  # too late to matter

    prompt = random_tokens(9)
    drafter = Watching(prompt + grouped.greedy(prompt, 20))
    assert (
        prompt + llm.generate(prompt, max_tokens=20, drafter=drafter, width=4, ignore_eos=True).tokens == drafter.text
    )
    assert drafter.seen == drafter.text[:-1]


def _spoiled(root):
    tree = lx.DraftTree([root, 5], [-1, 0])
    tree.parents[1] = 7
    return tree


@pytest.mark.parametrize(
    ("proposal", "error", "cause"),
    [
        (lambda root: None, lx.Error, "Bad proposed None"),
        (lambda root: [root], lx.Error, "Return a DraftTree"),
        (lambda root: lx.DraftTree([root + 1], [-1]), lx.Error, "Root it at the last emitted token"),
        (lambda root: lx.DraftTree.chain([root] * 17), lx.Error, "17 rows.*budget of 16"),
        (lambda root: lx.DraftTree.chain([root, 320]), lx.Error, "Bad's tree holds token id 320"),
        (_spoiled, lx.Error, "parent 7"),
        (lambda root: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_bad_drafter_fails_the_call_and_not_the_next(grouped, llm, proposal, error, cause):
    class Bad:
        def propose(self, sequence, budget):
            return proposal(sequence[-1])

    prompt = random_tokens(12)
    with pytest.raises(error, match=cause):
        llm.generate(prompt, drafter=Bad(), ignore_eos=True)
    assert llm.generate(prompt, max_tokens=10, ignore_eos=True).tokens == grouped.greedy(prompt, 10)


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_abandoned_and_interleaved_streams_each_get_their_own_text(grouped, llm, drafter):
    prompts = [random_tokens(20), random_tokens(20)[:15] + random_tokens(15)]
    expected = [grouped.greedy(prompt, 40) for prompt in prompts]
    abandoned, *streams = (
        llm.stream(prompts[i], max_tokens=40, drafter=make_drafter(drafter, prompts[i] + expected[i]), ignore_eos=True)
        for i in (0, 0, 1)
    )
    next(abandoned)
    results = {}
    while len(results) < 2:
        for index, stream in enumerate(streams):
            if (piece := next(stream, None)) and piece.result:
                results[index] = piece.result.tokens
    assert [results[0], results[1]] == expected


def test_interleaved_streams_prefill_only_their_prompts(grouped, llm, monkeypatch):
    llm.executor.truncate(0)
    monkeypatch.setattr(llm._engine, "on_prefill", lambda count, left: chunks.append(count))
    chunks = []
    prompts = [random_tokens(10), random_tokens(60)]
    pairs = list(itertools.zip_longest(*(llm.stream(prompt, max_tokens=30, ignore_eos=True) for prompt in prompts)))
    results = [piece.result.tokens for pieces in zip(*pairs, strict=True) for piece in pieces if piece and piece.result]
    assert (results, sum(chunks)) == ([grouped.greedy(prompt, 30) for prompt in prompts], 70)


@pytest.mark.parametrize("drafter", ["none", "mtp"])
def test_stream_survives_its_reader_emptying_the_cache(grouped, llm, drafter):
    prompt = random_tokens(10)
    for piece in llm.stream(prompt, max_tokens=20, drafter=drafter, ignore_eos=True):
        llm.executor.truncate(0)
        result = piece.result
    assert result.tokens == grouped.greedy(prompt, 20)


def test_stream_survives_its_reader_using_the_cache_and_putting_it_back(grouped, llm):
    prompt = random_tokens(10)
    for piece in llm.stream(prompt, max_tokens=20, drafter="mtp", ignore_eos=True):
        length = len(llm.executor.tokens)
        llm.executor.prefill([7])
        llm.executor.truncate(length)
        result = piece.result
    assert result.tokens == grouped.greedy(prompt, 20)


def test_drafter_may_use_the_model_itself(grouped, llm):
    class Asking(Right):
        def ahead(self, sequence, count):
            return llm.generate(random_tokens(3), max_tokens=count, drafter="none", ignore_eos=True).tokens

    prompt = random_tokens(10)
    assert llm.generate(prompt, max_tokens=9, drafter=Asking([]), ignore_eos=True).tokens == grouped.greedy(prompt, 9)


def test_threads_get_the_text_that_each_would_get_alone(grouped, llm):
    prompts = [random_tokens(10, seed) for seed in range(4)]

    def last_piece(prompt):
        return list(llm.stream(prompt, max_tokens=30, ignore_eos=True))[-1].result.tokens

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(last_piece, prompts)) == [grouped.greedy(prompt, 30) for prompt in prompts]


def test_plain_quantized_graphs_with_a_fixed_width_repeat_to_the_bit_whatever_is_cached(converted):
    class Recording(Right):
        def observe(self, tree, scores, path):
            self.logits = scores.logits.tobytes()

    def final_logits():
        drafter = Recording([])
        reused = llm.generate(prompt, max_tokens=8, drafter=drafter, width=4, ignore_eos=True).stats.reused_tokens
        return reused, drafter.logits

    prompt = random_tokens(45)
    with lx.load(converted["a16w8"].bundle) as llm:
        _, cold = final_logits()
        assert final_logits() == (32, cold)
        llm.generate(prompt[:21], max_tokens=1)
        llm.generate([*prompt[:40], 7], max_tokens=5)
        assert final_logits() == (16, cold)
        llm.generate([*prompt[:27], *[7] * 22], max_tokens=1)  # whole chunks, of which the second is shared in part
        assert final_logits() == (16, cold)


def test_each_character_is_put_down_to_the_drafter_of_its_token_though_a_stop_string_holds_it_back(grouped):
    tokens = grouped.tokenizer("the cat sat").input_ids
    with lx.load(grouped.bundle) as llm:
        sequence = TokenSequence(
            [5], GenerateOptions(stop=["cab", "sat on"], max_tokens=len(tokens)), ReplyForm(), llm._engine.language, 99
        )
    pieces = []
    for begin in range(0, len(tokens), 3):
        sequence.extend(tokens[begin : begin + 3], ["x", "y"])
        pieces.append(sequence.take_piece())
    assert [piece.text for piece in pieces] == ["the ", "cat ", "sat"]
    assert "".join(name or "-" for piece in pieces for name in piece.drafted_by) == "xxxy-xy-xy-"
