"""Whatever happens to a model in between, each answer is the one that a fresh model gives."""

import concurrent.futures
import contextlib
import functools
import itertools
import sys
import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import litert_executor as lx
from litert_executor.speculation.registry import BUILT_IN
from tests.conversations.test_conversation import assistant, user
from tests.tiny import random_tokens

_PACKAGE = lx.__path__[0]


@contextlib.contextmanager
def interrupted_at(moment, kind=KeyboardInterrupt):
    """Raises at that line or call within the library. Gives a list that is filled if it came to that."""
    events, raised = itertools.count(), []

    def trace(frame, event, argument):
        # Python swallows an exception in a finalizer, or in a generator expression that it drops.
        if not frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_code.co_name in ("_destroy", "<genexpr>"):
            return None
        if event in ("call", "line") and next(events) == moment:
            raise kind
        return trace

    sys.settrace(trace)
    try:
        yield raised
    except kind:
        raised.append(moment)
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # within a generator that is dropped
def test_interrupt_at_any_line_leaves_the_history_as_it_was_and_serves_other_threads(grouped):
    options = {"max_tokens": 2, "drafter": "none", "ignore_eos": True}
    with lx.load(grouped.bundle, threads=1) as llm, concurrent.futures.ThreadPoolExecutor(1) as pool:
        chat, other = llm.conversation(), llm.conversation("s")
        chat.send("a", **options)
        history = list(chat.messages)
        expected = [grouped.greedy(grouped.chat_tokens([*one.messages, user("b")]), 2) for one in (chat, other)]

        def answers():
            tokens = [one.send("b", **options).tokens for one in (chat, other)]
            chat.rewind()
            other.rewind()
            return tokens

        for moment in itertools.count():
            with interrupted_at(moment) as raised:
                chat.send("b", **options)
            if len(chat.messages) > 2 and not raised:
                break
            assert chat.messages == history, moment
            assert pool.submit(answers).result(30) == expected, moment
    assert moment > 1000


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("name", "megabytes"), [("int8", 512), ("int8", 0.02), ("int8", 0), ("a16w8", 512), ("qwen3_5 int4", 0.2)]
)
def test_any_interleaving_of_calls_batches_streams_forks_cancels_and_exceptions(converted, name, megabytes):
    """a16w8 runs plain graphs, which give one text only at a fixed width without drafts."""
    bundle, places = converted[name].bundle, st.integers(0, 99)
    drafters = st.sampled_from(["none"] if name == "a16w8" else BUILT_IN)
    prompts = st.builds(lambda length, seed: random_tokens(80)[:length] + random_tokens(3, seed), *[places] * 2)
    sampling = {"max_tokens": 8, "temperature": 0.8, "seed": 1, "ignore_eos": True, "logprobs": 2}
    llm, fresh = lx.load(bundle, threads=1, prefix_cache_mb=megabytes), lx.load(bundle, threads=1)

    @functools.cache
    def alone(prompt):
        fresh.executor.truncate(0)
        return fresh.generate(prompt, drafter="none", **sampling)

    def let_the_engine_evict():
        """Only the engine's passes evict. An interrupt may cut that short, and the executor's own calls never do it."""
        if llm._engine.cache.size > megabytes * 1e6:
            llm.generate([5], max_tokens=1)

    @contextlib.contextmanager
    def interrupted(moment, kind=KeyboardInterrupt):
        with interrupted_at(moment, kind) as raised:
            yield raised
        if raised:
            let_the_engine_evict()

    def check(result, count=8):
        expected = alone(tuple(result.prompt_tokens))
        assert (result.tokens, result.logprobs) == (expected.tokens[:count], expected.logprobs[:count])

    class Steps(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.streams, self.chats = [], [(llm.conversation("s"), [{"role": "system", "content": "s"}])]

        @rule(prompt=prompts, drafter=drafters)
        def generate(self, prompt, drafter):
            check(llm.generate(prompt, drafter=drafter, **sampling))

        @rule(batch=st.lists(prompts, max_size=6), drafter=drafters, moment=st.none() | st.integers(0, 9000))
        def generate_batch(self, batch, drafter, moment):
            with interrupted(moment) as raised:
                results = llm.generate_batch(batch, drafter=drafter, **sampling)
            if not raised:
                assert [result.prompt_tokens for result in results] == batch
                for result in results:
                    check(result)

        @rule(calls=st.lists(st.tuples(prompts, drafters, st.none() | st.integers(1, 4)), min_size=2, max_size=4))
        def stream_from_threads(self, calls):
            def read(prompt, drafter, cancel_after):
                cancel = threading.Event()
                for count, piece in enumerate(llm.stream(prompt, drafter=drafter, cancel=cancel, **sampling), 1):
                    if count == cancel_after:
                        cancel.set()
                    result = piece.result
                return result

            with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
                results = list(pool.map(read, *zip(*calls, strict=True)))
            for result in results:
                check(result, len(result.tokens) if result.finish_reason == "cancelled" else 8)

        @rule(prompt=prompts, drafter=drafters)
        def open_stream(self, prompt, drafter):
            cancel = threading.Event()
            self.streams.append((llm.stream(prompt, drafter=drafter, cancel=cancel, **sampling), cancel, []))
            self.read(len(self.streams) - 1, 1)

        @precondition(lambda self: self.streams)
        @rule(place=places, count=st.integers(1, 4))
        def read(self, place, count):
            stream, cancel, pieces = self.streams[place % len(self.streams)]
            pieces += itertools.islice(stream, count)
            if result := pieces[-1].result:
                check(result, len(result.tokens) if cancel.is_set() else 8)
                assert "".join(piece.text for piece in pieces) == result.text
                del self.streams[place % len(self.streams)]

        @precondition(lambda self: self.streams)
        @rule(place=places, abandons=st.booleans())
        def cancel(self, place, abandons):
            self.streams[place % len(self.streams)][1].set()
            if abandons:
                self.streams.pop(place % len(self.streams))

        @rule(place=places, text=st.sampled_from("ab"), drafter=drafters, moment=st.none() | st.integers(0, 3000))
        def send(self, place, text, drafter, moment):
            chat, history = self.chats[place % len(self.chats)]
            if len(llm.tokenize([*history, user(text)])) > 100:
                chat.rewind()
                del history[-2:]
            with interrupted(moment, MemoryError) as raised:
                result = chat.send(text, drafter=drafter, **sampling)
            if not raised:
                assert result.prompt_tokens == llm.tokenize([*history, user(text)])
                check(result)
                history += [user(text), assistant(result.text)]

        @rule(place=places)
        def fork(self, place):
            chat, history = self.chats[place % len(self.chats)]
            self.chats.append((chat.fork(), list(history)))

        @rule(prompt=prompts, drafter=drafters, moment=st.integers(0, 3000))
        def fail(self, prompt, drafter, moment):
            with interrupted(moment):
                llm.generate(prompt, drafter=drafter, **sampling)

        @precondition(lambda self: name != "a16w8")  # a stream that loses its entries there is rounded anew
        @rule(share=st.floats(0, 1), token=st.integers(2, 9))
        def use_the_executor(self, share, token):
            llm.executor.truncate(int(share * (llm.executor.length - 1)) if llm.executor.length else 0)
            llm.executor.prefill([token])
            let_the_engine_evict()

        @invariant()
        def histories_are_true_and_the_limit_holds(self):
            assert all(chat.messages == history for chat, history in self.chats)
            assert llm._engine.cache.size <= megabytes * 1e6

    with llm, fresh:
        run_state_machine_as_test(Steps, settings=settings(max_examples=12, stateful_step_count=30))
