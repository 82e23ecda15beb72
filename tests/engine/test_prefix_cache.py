import itertools
import mmap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.backends.kv_cache import Block, BlockPool, KvCache, KvSpec
from litert_executor.executor.batch import common_prefix_length
from tests.conversations.test_conversation import user
from tests.tiny import random_tokens

LETTERS = {"regex": "[A-Z]{4}", "hide_format": True}
BLOCK_BYTES = 64 * 2 * 2 * 2 * 8 * 4  # tokens, layers, keys and values, KV heads, head size, float32


def holding(grouped, blocks):
    """A model whose prefix cache has room for so many blocks."""
    return lx.load(grouped.bundle, threads=1, context=512, prefix_cache_mb=(blocks + 0.5) * BLOCK_BYTES / 1e6)


def cached(result):
    return len(result.prompt_tokens) + len(result.tokens) - 1


def blocks_in_use(llm):
    """Counted in the allocator, whoever holds them."""
    return sum(len(slab.blocks) for slab in llm.executor.backend.pool._slabs)


@given(st.lists(st.integers(0, 1), max_size=200), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
@example([1] * 30, [0], [1])
def test_common_prefix_ends_at_the_first_difference(common, one, other):
    first, second = common * 9 + one, common * 9 + other
    length = common_prefix_length(first, second)
    assert first[:length] == second[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]


def test_200_conversations_stay_under_the_limit_and_every_answer_is_right(grouped):
    with holding(grouped, 20) as llm:
        chats, sizes = [llm.conversation() for _ in range(200)], []
        for text in ("a", "b"):
            prompts = [grouped.chat_tokens([*chat.messages, user(f"{n:03}{text}")]) for n, chat in enumerate(chats)]
            expected = {}
            for length in set(map(len, prompts)):
                alike = [prompt for prompt in prompts if len(prompt) == length]
                expected |= zip(map(tuple, alike), grouped.greedy_batch(alike, 2), strict=True)
            for number, (chat, prompt) in enumerate(zip(chats, prompts, strict=True)):
                assert chat.send(f"{number:03}{text}", max_tokens=2, ignore_eos=True).tokens == expected[tuple(prompt)]
                sizes.append(blocks_in_use(llm) - len(llm.executor.state.kv_cache.blocks))
    assert max(sizes) == 20


def test_batch_stays_under_the_limit_by_preempting_and_every_answer_is_right(grouped, passes):
    prompts, sizes = [random_tokens(10, seed) for seed in range(8)], []
    with holding(grouped, 3) as llm:
        commit = llm.executor.runner.commit
        llm.executor.runner.commit = lambda *given: sizes.append(blocks_in_use(llm)) or commit(*given)
        results = llm.generate_batch(prompts, max_tokens=90, ignore_eos=True)
    assert [result.tokens for result in results] == grouped.greedy_batch(prompts, 90)
    assert (max(map(len, passes)), max(sizes)) == (4, 3 + 2)  # the longest sequence's two blocks are free


def test_least_recently_used_conversation_is_evicted_first(grouped):
    with holding(grouped, 2) as llm:
        chats = [llm.conversation(name * 10) for name in "ABC"]
        firsts = [chat.send("a", **LETTERS) for chat in chats]
        llm.generate([7], max_tokens=1)
        assert chats[1].send("b", **LETTERS).stats.reused_tokens == cached(firsts[1])
        assert chats[0].send("b", **LETTERS).stats.reused_tokens < 10


def test_waiting_stream_outlasts_an_idle_conversation_that_was_used_later(grouped):
    prompt = random_tokens(40)
    with holding(grouped, 1) as llm:
        stream = llm.stream(prompt, max_tokens=20, ignore_eos=True, drafter="none")
        next(stream)
        chat = llm.conversation()
        chat.send("a", **LETTERS)
        llm.generate([7], max_tokens=1)
        assert not chat._session.state.tokens
        llm._engine.on_prefill = lambda *_: pytest.fail("it was prefilled again")
        assert list(stream)[-1].result.tokens == grouped.greedy(prompt, 20)


def test_conversation_longer_than_the_limit_is_whole_while_it_runs_alone_and_then_keeps_its_start(grouped):
    with holding(grouped, 1) as llm:
        chat = llm.conversation()
        first = chat.send("x" * 150, **LETTERS)
        assert chat.send("b", **LETTERS).stats.reused_tokens == cached(first)
        llm.generate([7], max_tokens=1)
        assert chat.send("b", **LETTERS).stats.reused_tokens == 64
        fork = chat.fork()
        assert fork.send("c", max_tokens=3).tokens == grouped.answer(grouped.chat_tokens(fork.messages[:-1]), 3)


def test_forks_and_a_common_system_prompt_are_stored_once(grouped):
    with holding(grouped, 100) as llm:
        chats = [llm.conversation("x" * 130) for _ in range(5)]
        assert {cached(chat.send(str(number), **LETTERS)) // 64 for number, chat in enumerate(chats)} == {2}
        chats += [chat.fork() for chat in chats]
        llm.generate([7], max_tokens=1)
        assert llm._engine.cache.size == (2 + 5) * BLOCK_BYTES


def test_plain_graphs_copy_nothing_between_the_turns_of_conversations_that_fit_together(converted, monkeypatch):
    with lx.load(converted["a16w8"].bundle, threads=1) as llm:
        streams = [llm.stream(random_tokens(length, length), regex="[A-Z]{12}") for length in (50, 5)]
        for stream in streams:
            next(stream)
        monkeypatch.setattr(Block, "tensors", lambda *_: pytest.fail("one was swapped"))
        # Once one has ended, the other may move to a smaller cache.
        turns = itertools.takewhile(lambda piece: not piece.result, map(next, itertools.cycle(streams)))
        assert len(list(turns)) > 4


def test_closed_and_dropped_conversations_and_finished_calls_keep_nothing(grouped):
    with holding(grouped, 100) as llm:
        chats, stream = [llm.conversation(name) for name in "ABC"], llm.stream([9], ignore_eos=True)
        next(stream)
        for chat in chats:
            chat.send("a", **LETTERS)
        del chat, chats[0]
        chats[0].close()
        chats[1].close()  # while its state is the executor's
        assert llm._engine.cache.size
        stream.close()
        llm.generate_batch([[7], [8]], max_tokens=9)
        llm.generate([8], max_tokens=9)
        assert (llm._engine.cache.size, blocks_in_use(llm)) == (0, 1)


def test_memory_of_blocks_goes_back_to_the_system_between_allocations_that_stay():
    def megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

    pool = BlockPool([KvSpec(4, 64, np.dtype(np.float32))] * 2)
    caches, staying, before = [KvCache(pool) for _ in range(500)], [], megabytes()
    for cache in caches:
        cache.write(0, [np.ones((64, 4, 64), np.float32)] * 2)
        staying.append(bytes(2000))
    assert megabytes() - before > 60
    for cache in caches:
        cache.truncate(0)
    assert megabytes() - before < 5


@given(st.lists(st.tuples(st.integers(0, 99), st.floats(0, 1), st.integers(1, 150), st.booleans()), max_size=8))
def test_cache_holds_what_was_written_to_it_whatever_its_forks_write(steps):
    pool = BlockPool([KvSpec(2, 3, np.dtype(np.int16))] * 2)
    caches, contents = [KvCache(pool)], [np.zeros((2, 0, 2, 3), np.int16)]
    for seed, (place, share, count, forks) in enumerate(steps):
        index = place % len(caches)
        length = int(share * contents[index].shape[1])
        if forks:
            caches.append(caches[index].fork(length))
            contents.append(contents[index])
            index = -1
        rows = np.random.default_rng(seed).integers(0, 999, (2, count, 2, 3), np.int16)
        caches[index].truncate(length)
        caches[index].write(length, list(rows))
        contents[index] = np.concatenate([contents[index][:, :length], rows], axis=1)
    for cache, content in zip(caches, contents, strict=True):
        np.testing.assert_array_equal(cache.read(content.shape[1]), content)


def test_quantized_cache_keeps_its_type_when_it_is_swapped_out_and_can_be_reused_in_part(converted):
    with lx.load(converted["a16w8"].bundle, threads=1) as llm:
        chat, other = llm.conversation(), llm.conversation("s" * 80)
        chat.send("x" * 60, max_tokens=1)
        other.send("y", max_tokens=1)
        state = chat._session.state
        assert state.kv_cache.slots is None
        assert {part.dtype for part in state.kv_cache.read(state.length)} == {np.dtype(np.int16)}
        assert llm.generate([*state.tokens[:23], 5], max_tokens=1).stats.reused_tokens == 23
