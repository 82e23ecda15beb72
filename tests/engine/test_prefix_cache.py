import mmap
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import litert_executor as lx
from litert_executor.engine import prefix_cache
from litert_executor.engine.session import Session
from litert_executor.engine.snapshot import Snapshot, shared_length
from tests.conversations.test_conversation import LETTERS, prefilled, user
from tests.tiny import random_tokens

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, keys and values, KV heads, head size, float32

pytestmark = pytest.mark.usefixtures("small_blocks")


def holding(grouped, tokens):
    """A model whose snapshots have room for so many tokens."""
    return lx.load(grouped.bundle, threads=1, prefix_cache_mb=(tokens + 0.5) * TOKEN_BYTES / 1e6)


def cached(result):
    return len(result.prompt_tokens) + len(result.tokens) - 1


@given(st.lists(st.integers(0, 1), max_size=200), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
@example([1] * 30, [0], [1])
def test_shared_length_is_that_of_the_common_prefix(common, one, other):
    first, second = common * 9 + one, common * 9 + other
    length = shared_length(first, second)
    assert first[:length] == second[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]


def test_200_conversations_stay_under_the_limit_and_every_answer_is_right(grouped):
    with holding(grouped, 1000) as llm:
        chats, sizes = [llm.conversation() for _ in range(200)], []
        for text in ("a", "b"):
            prompts = [grouped.chat_tokens([*chat.messages, user(f"{n:03}{text}")]) for n, chat in enumerate(chats)]
            expected = {}
            for length in set(map(len, prompts)):
                alike = [prompt for prompt in prompts if len(prompt) == length]
                expected |= zip(map(tuple, alike), grouped.greedy_batch(alike, 2), strict=True)
            for number, (chat, prompt) in enumerate(zip(chats, prompts, strict=True)):
                assert chat.send(f"{number:03}{text}", max_tokens=2, ignore_eos=True).tokens == expected[tuple(prompt)]
                sizes.append(llm._engine.cache.size)
    assert 950 * TOKEN_BYTES < max(sizes) <= 1000 * TOKEN_BYTES


def test_least_recently_used_conversation_is_evicted_first(grouped):
    with holding(grouped, 100) as llm:
        chats = [llm.conversation(name * 10) for name in "ABC"]
        firsts = [chat.send("a", **LETTERS) for chat in chats]
        llm.generate([7], max_tokens=1)
        assert 2 * cached(firsts[0]) < 100 < 3 * cached(firsts[0]) - 16
        assert [bool(chat._session.snapshot) for chat in chats] == [False, True, True]
        assert chats[1].send("b", **LETTERS).stats.reused_tokens == cached(firsts[1])
        assert chats[0].send("b", **LETTERS).stats.reused_tokens < 10


def test_waiting_stream_outlasts_an_idle_conversation_that_was_used_later(grouped):
    prompt = random_tokens(40)
    with holding(grouped, 70) as llm:
        next(stream := llm.stream(prompt, max_tokens=20, ignore_eos=True, drafter="none"))
        stream_length = llm.executor.length
        (chat := llm.conversation()).send("a", **LETTERS)
        (other := llm.conversation("s")).send("a", **LETTERS)
        llm.generate([7], max_tokens=1)
        assert (chat._session.snapshot, len(other._session.snapshot.tokens)) == (None, 70 - stream_length)
        llm._engine.on_prefill = lambda *_: pytest.fail("it was prefilled again")
        assert list(stream)[-1].result.tokens == grouped.greedy(prompt, 20)


def test_conversation_longer_than_the_limit_keeps_its_start(grouped):
    with holding(grouped, 20) as llm:
        (chat := llm.conversation()).send("x" * 30, **LETTERS)
        llm.generate([7], max_tokens=1)
        assert chat.send("b", **LETTERS).stats.reused_tokens == 20
        fork = chat.fork()
        assert llm._engine.cache.size == 20 * TOKEN_BYTES
        assert fork.send("c", max_tokens=3).tokens == grouped.answer(grouped.chat_tokens(fork.messages[:-1]), 3)


def test_forks_and_a_common_system_prompt_are_stored_once(grouped):
    with holding(grouped, 10_000) as llm:
        chats = [llm.conversation("x" * 64) for _ in range(5)]
        lengths = [cached(chat.send(str(number), **LETTERS)) for number, chat in enumerate(chats)]
        llm.generate([7], max_tokens=1)
        chats += [chat.fork() for chat in chats]
        common = shared_length(*(grouped.chat_tokens(chat.messages) for chat in chats[:2])) // 8 * 8
        assert llm._engine.cache.size == (common + sum(length - common for length in lengths)) * TOKEN_BYTES


def test_swap_copies_only_the_blocks_that_have_changed(grouped, monkeypatch):
    with holding(grouped, 10_000) as llm:
        first, second = (llm.conversation("x" * 48) for _ in range(2))
        before = cached(first.send("a", **LETTERS))
        second.send("b", **LETTERS)
        reads, kept, read, restore = [], [], llm.executor.read_entries, llm.executor.restore
        monkeypatch.setattr(llm.executor, "restore", lambda *given: kept.append(given[1]) or restore(*given))
        after = first.send("c", **LETTERS)
        monkeypatch.setattr(llm.executor, "read_entries", lambda *given: reads.append(given[0]) or read(*given))
        llm.generate([7], max_tokens=1)
    assert len(prefilled(after)) == len(after.prompt_tokens) - before
    assert kept == [shared_length(*(grouped.chat_tokens(chat.messages) for chat in (first, second))) // 8 * 8]
    assert reads == list(range(before // 8 * 8, cached(after), 8))


def test_closed_and_dropped_conversations_and_finished_calls_keep_nothing(grouped):
    with holding(grouped, 10_000) as llm:
        chats, stream = [llm.conversation(name) for name in "ABC"], llm.stream([9], ignore_eos=True)
        next(stream)
        for chat in chats:
            chat.send("a", **LETTERS)
        del chat, chats[0]
        chats[0].close()
        chats[1].close()  # while the executor holds its entries
        assert llm._engine.cache.size
        stream.close()
        llm.generate([7], max_tokens=9)
        llm.generate([8], max_tokens=9)
        assert llm._engine.cache.size == 0


def test_memory_of_snapshots_goes_back_to_the_system_between_allocations_that_stay():
    def megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

    entries, sessions, staying = [np.ones((16, 4, 64), np.float32)] * 8, [Session() for _ in range(500)], []
    before = megabytes()
    for session in sessions:
        session.snapshot = Snapshot.of(list(range(16)), entries, entries, 0)
        staying.append(bytes(2000))
    assert megabytes() - before > 60
    for session in sessions:
        session.close()
    assert megabytes() - before < 5


def waiting_stream(llm, seed):
    """One that has 20 tokens cached."""
    next(stream := llm.stream(random_tokens(20, seed), regex="[A-Z]{30}", drafter="none"))
    return stream


def test_turn_may_end_only_while_every_unfinished_request_can_be_kept(grouped):
    with holding(grouped, 40) as llm:
        (chat := llm.conversation()).send("a", **LETTERS)  # which is idle, and so does not count
        streams, may_end = [], []
        for seed in range(3):
            streams.append(waiting_stream(llm, seed))
            may_end.append(llm._engine.cache.can_swap_out())
    assert (may_end, chat._session.snapshot) == ([True, True, False], None)


def test_cost_of_a_swap_is_a_moving_average_that_starts_at_the_first(grouped, monkeypatch):
    with holding(grouped, 100) as llm:
        chats = [llm.conversation(system) for system in "abc"]
        chats[0].send("a", **LETTERS)
        for chat, seconds, average in ((chats[1], 8, 8), (chats[2], 4, 7)):
            clock = types.SimpleNamespace(perf_counter=iter([100, 100 + seconds]).__next__)
            monkeypatch.setattr(prefix_cache, "time", clock)
            chat.send("a", **LETTERS)
            assert llm._engine.cache.swap_seconds == average


def test_request_that_is_swapped_out_takes_the_room_of_the_one_that_comes_in_before_any_other(grouped):
    with holding(grouped, 45) as llm:
        first, second, third = streams = [waiting_stream(llm, seed) for seed in range(3)]
        llm._engine.on_prefill = lambda *_: pytest.fail("one was prefilled again")
        for stream in (second, first, third, *streams):
            next(stream)


def test_stream_takes_the_room_of_an_older_one_where_only_one_fits(grouped):
    with holding(grouped, 25) as llm:
        older, newer = waiting_stream(llm, 0), waiting_stream(llm, 1)
        llm.generate([7], max_tokens=1)
        llm._engine.on_prefill = lambda *_: pytest.fail("it was prefilled again")
        assert next(newer) and older


def test_blocks_that_are_kept_already_take_no_room_again(grouped):
    with holding(grouped, 100) as llm:
        idle, chat = llm.conversation("i"), llm.conversation()
        for one, text in [(idle, "a"), (chat, "x" * 28)] * 2:
            one.messages = one.messages[: one is idle]
            one.send(text, **LETTERS)
        llm.generate([7], max_tokens=1)
        assert idle._session.snapshot and chat._session.snapshot


def test_snapshot_is_the_sessions_own_whoever_has_the_cache_and_has_a_hidden_state_only_if_whole(grouped):
    with holding(grouped, 30) as llm:
        first, second, cache = llm.conversation(), llm.conversation("x" * 20), llm._engine.cache
        results = [chat.send("a", **LETTERS) for chat in (first, second)]
        for chat, result in zip((first, second), results, strict=True):
            snapshot = cache.snapshot(chat._session)
            assert (snapshot.tokens, snapshot.hidden_state.shape) == (result.prompt_tokens + result.tokens[:-1], (48,))
        llm.generate([7], max_tokens=1)
        assert (len(second._session.snapshot.tokens), second._session.snapshot.hidden_state) == (30, None)


@given(st.integers(1, 30), st.integers(1, 30))
def test_entries_come_back_from_their_blocks_as_they_were(length, kept):
    entries = [np.arange(length * size, dtype=np.int16).reshape(length, 1, size) for size in (2, 3)]
    snapshot = Snapshot.of(list(range(length)), entries, entries, 0)
    assert sum(block.size for block in snapshot.blocks) == length * 10
    assert [part.tolist() for part in snapshot.cut(kept).entries()] == [part[:kept].tolist() for part in entries]
    assert snapshot.cut(kept).tokens == list(range(length))[:kept]


def test_snapshot_of_a_quantized_cache_has_its_type_and_can_be_restored_in_part(converted):
    with lx.load(converted["a16w8"].bundle, threads=1) as llm:
        chat, other = llm.conversation(), llm.conversation("s")
        chat.send("x" * 30, max_tokens=1)
        other.send("y", max_tokens=1)
        assert {part.dtype for part in chat._session.snapshot.entries()} == {np.dtype(np.int16)}
        prompt = chat._session.snapshot.tokens[:23]
        assert llm.generate([*prompt, 5], max_tokens=1).stats.reused_tokens == 23
