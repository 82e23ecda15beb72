import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import math
import signal
import threading
import time
import types
import weakref

import pytest

import litert_executor as lx
from litert_executor.engine import results
from litert_executor.engine.fair_lock import FairLock
from litert_executor.executor.pipeline import Pipeline
from tests.scripted import EVERY_DRAFTER, make_drafter
from tests.tiny import random_tokens
from tests.waiting import wait_for


@pytest.fixture
def on_pass(monkeypatch):
    """Calls a function, from another thread, inside each pass of the main model. Gives the list of passes."""

    def install(function):
        run, passes = Pipeline.run, []

        def watched(*arguments):
            passes.append(1)
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pool.submit(function, len(passes)).result()
            return run(*arguments)

        monkeypatch.setattr(Pipeline, "run", watched)
        return passes

    return install


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
@pytest.mark.parametrize("at", [1, 3, 4, 6], ids=["first chunk", "third chunk", "last chunk", "decoding"])
def test_no_pass_begins_after_a_cancel_and_the_next_call_is_sound(grouped, llm, on_pass, drafter, at):
    prompt, cancel = random_tokens(64), threading.Event()
    expected = grouped.greedy(prompt, 60)
    options = {"max_tokens": 60, "ignore_eos": True, "drafter": make_drafter(drafter, prompt + expected)}
    with lx.load(grouped.bundle, threads=1) as fresh:
        passes = on_pass(lambda number: number == at and cancel.set())
        result = fresh.generate(prompt, cancel=cancel, **options)
        assert (result.finish_reason, len(passes), bool(result.tokens)) == ("cancelled", at, at >= 4)
        assert result.tokens == expected[: len(result.tokens)]
        assert fresh.generate(prompt, **options).tokens == expected


def test_call_that_waits_for_its_turn_can_be_cancelled(grouped, llm):
    inside, go_on, cancel = threading.Event(), threading.Event(), threading.Event()

    class Holding(lx.Drafter):
        def propose(self, sequence, budget):
            inside.set()
            assert go_on.wait(60)
            return lx.DraftTree.chain(sequence[-1:])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first = pool.submit(llm.generate, [5], max_tokens=4, drafter=Holding(), ignore_eos=True)
        assert inside.wait(60)
        second = pool.submit(llm.generate, [6], cancel=cancel)
        wait_for(lambda: len(llm._engine.loop._readers) == 2)
        cancel.set()
        assert (second.result(60).finish_reason, second.result().tokens, first.done()) == ("cancelled", [], False)
        go_on.set()
        assert first.result().tokens == grouped.greedy([5], 4)


def test_lock_serves_threads_in_the_order_that_they_came():
    lock, served = FairLock(), []

    def line_up():
        for number in range(6):
            pool.submit(lock.run, lambda number=number: lock.run(lambda: served.append(number)))
            wait_for(lambda number=number: lock.waiting() == number + 1)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        lock.run(line_up)
    assert served == list(range(6))


@pytest.mark.parametrize("drafter", ["auto", "lookahead"])
def test_eight_threads_get_the_text_that_each_would_get_alone(grouped, llm, drafter):
    def work(number):
        options = {"max_tokens": 6, "temperature": number % 2, "seed": number, "drafter": drafter}
        chat = llm.conversation("s" * (number % 3))
        first = chat.send(f"q{number}", **options).text
        second = "".join(piece.text for piece in chat.stream("more", **options))
        scored = [round(one.logprob, 1) for one in llm.score([5, 6, number])]
        return (
            first,
            second,
            list(llm.stream(random_tokens(9, number), **options | {"max_tokens": 40}))[-1].result.tokens,
            scored,
        )

    alone = list(map(work, range(8)))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, list(range(8)) * 3)) == alone * 3


def test_closing_under_running_threads_ends_them_with_errors(grouped):
    llm, started = lx.load(grouped.bundle, threads=1), threading.Barrier(5)

    def work(number):
        started.wait()
        with pytest.raises(lx.Error, match="closed"):
            while True:
                list(llm.conversation().stream(str(number), max_tokens=30))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        ended = pool.map(work, range(4))
        started.wait()
        llm.generate([5], max_tokens=50)
        llm.close()
        assert len(list(ended)) == 4


@pytest.mark.parametrize("drafter", EVERY_DRAFTER)
def test_async_streams_run_side_by_side_and_off_the_event_loop(grouped, llm, monkeypatch, drafter):
    prompts, run, threads = [random_tokens(9, seed) for seed in range(3)], Pipeline.run, set()
    monkeypatch.setattr(Pipeline, "run", lambda *given: threads.add(threading.current_thread()) or run(*given))

    async def text(prompt):
        chosen = make_drafter(drafter, prompt + grouped.greedy(prompt, 30))
        return "".join(
            [piece.text async for piece in llm.astream(prompt, max_tokens=30, drafter=chosen, ignore_eos=True)]
        )

    async def all_texts():
        return await asyncio.gather(*map(text, prompts))

    assert asyncio.run(all_texts()) == [grouped.text(grouped.greedy(prompt, 30)) for prompt in prompts]
    assert threads and threading.main_thread() not in threads


def test_cancelling_the_task_ends_the_prefill_and_leaves_the_history_as_it_was(grouped, on_pass):
    async def cancelled(chat):
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(anext(chat.astream("x" * 90)))

        async def cancel():
            task.cancel()
            await asyncio.wait([task])

        passes = on_pass(lambda number: number == 2 and asyncio.run_coroutine_threadsafe(cancel(), loop).result())
        await asyncio.wait([task])
        return task.cancelled(), passes

    with lx.load(grouped.bundle) as llm:
        was_cancelled, passes = asyncio.run(cancelled(chat := llm.conversation()))
    assert (was_cancelled, len(passes), chat.messages) == (True, 2, [])


def together(llm, calls):
    """Starts the calls in threads, all waiting before the first pass. Returns their results."""
    loop, futures = llm._engine.loop, []

    def line_up():
        for call in calls:
            futures.append(pool.submit(call))
            wait_for(lambda: len(loop._readers) == len(futures))

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        loop.lock.run(line_up)
    return [future.result() for future in futures]


PLAIN = {"drafter": "none", "ignore_eos": True}


def test_threads_share_passes_and_a_long_prompt_holds_up_no_short_one(grouped, passes):
    long, short = [9, *random_tokens(95)], [5]
    with lx.load(grouped.bundle, threads=1) as llm:
        calls = [lambda prompt=prompt: llm.generate(prompt, max_tokens=3, **PLAIN).tokens for prompt in (long, short)]
        assert together(llm, calls) == [grouped.greedy(long, 3), grouped.greedy(short, 3)]
    rows = [{first: count for first, count, _ in items} for items in passes]
    assert rows[:4] == [{9: 16}, {5: 1, 9: 15}, {5: 1, 9: 15}, {5: 1, 9: 15}]
    assert sum(one[9] for one in rows) == 96 + 2  # no token is run twice


def test_stream_gets_a_row_in_every_pass_while_another_prompt_is_read_and_its_reader_is_away(converted, passes):
    """The prefill signature has 32 rows, and the widest verify signature 16."""
    with lx.load(converted["chatty"].bundle, threads=1) as llm, concurrent.futures.ThreadPoolExecutor(1) as pool:
        stream = llm.stream([5], regex="[A-Z]{40}", drafter="none")
        next(stream)
        passes.clear()
        pool.submit(llm.generate, [9] * 120, max_tokens=1).result()
        assert [[(first, count) for first, count, _ in items] for items in passes[:8]] == [[(5, 1), (9, 15)]] * 8


def test_stream_runs_only_so_far_ahead_of_its_reader(grouped, passes):
    with lx.load(grouped.bundle, threads=1) as llm, concurrent.futures.ThreadPoolExecutor(1) as pool:
        stream = llm.stream([5], regex="[A-Z]{60}", drafter="none")
        first = next(stream)
        passes.clear()
        pool.submit(llm.generate, [9], max_tokens=50, **PLAIN).result()
        assert sum(first == 5 for items in passes for first, _, _ in items) == 16
        assert first.text + "".join(piece.text for piece in stream) == llm.generate([5], regex="[A-Z]{60}").text


def test_requests_that_cannot_share_a_pass_take_turns(grouped, passes, short_turns):
    with lx.load(grouped.bundle, threads=1) as llm:
        calls = [lambda token=token: llm.generate([token], max_tokens=6, width=1, **PLAIN).tokens for token in (5, 6)]
        assert together(llm, calls) == [grouped.greedy([5], 6), grouped.greedy([6], 6)]
    assert [first for ((first, _, _),) in passes][2:8] == [6, 5] * 3


def test_prefill_that_could_not_be_kept_is_not_interrupted(grouped, passes, short_turns):
    """Or two such would undo each other's work for ever."""
    with lx.load(grouped.bundle, threads=1, prefix_cache_mb=0) as llm:
        together(llm, [lambda token=token: llm.generate([token] * 48, max_tokens=1) for token in (5, 6)])
    assert [first for ((first, _, _),) in passes] == [5, 5, 5, 6, 6, 6]


def test_interrupt_of_a_waiting_caller_spoils_no_other_request(grouped, on_pass):
    def interrupt(number):
        if number == 8:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert was_interrupted.wait(60)

    was_interrupted = threading.Event()
    with lx.load(grouped.bundle, threads=1) as llm, concurrent.futures.ThreadPoolExecutor(1) as pool:
        stream = llm.stream([5], max_tokens=40, **PLAIN)
        pool.submit(next, stream).result()
        on_pass(interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([6], max_tokens=40, **PLAIN)
        was_interrupted.set()
        assert list(stream)[-1].result.tokens == grouped.greedy([5], 40)


def test_error_of_a_drafter_reaches_only_its_own_caller(grouped, llm):
    class Failing(lx.Drafter):
        def propose(self, sequence, budget):
            raise LookupError("its own")

    def fails():
        with pytest.raises(LookupError, match="its own"):
            llm.generate([6], drafter=Failing(), ignore_eos=True)

    calls = [lambda: llm.generate([5], max_tokens=20, **PLAIN).tokens, fails]
    assert together(llm, calls)[0] == grouped.greedy([5], 20)


def test_text_that_spoils_a_pass_fails_only_its_own_call(grouped, llm, monkeypatch):
    def run(pipeline, batch):
        if any(state.tokens[:1] == [6] and state.length > 3 for state, _, _ in batch):
            raise lx.AcceleratorError("beyond float16")
        return usual(pipeline, batch)

    def fails():
        with pytest.raises(lx.AcceleratorError, match="beyond float16"):
            llm.generate([6], **PLAIN)

    usual = Pipeline.run
    monkeypatch.setattr(Pipeline, "run", run)
    calls = [lambda: llm.generate([5], max_tokens=20, **PLAIN).tokens, fails]
    assert together(llm, calls)[0] == grouped.greedy([5], 20)


def test_async_stream_goes_on_during_the_prefill_of_another(grouped):
    async def read(name, prompt):
        async for _ in llm.astream(prompt, max_tokens=20, regex="[A-Z]{20}", drafter="none"):
            order.append(name)

    async def both():
        tasks = asyncio.gather(read("long", random_tokens(100)), read("short", [5]))
        await asyncio.sleep(0)  # both ask for a turn
        have_asked.set()
        await tasks

    with lx.load(grouped.bundle, threads=1) as llm:
        order, have_asked = [], threading.Event()
        llm._engine.on_prefill = lambda *_: have_asked.wait()
        asyncio.run(both())
    assert order[0] == "short"


def test_50_waiting_async_streams_take_none_of_the_apps_threads_and_can_be_cancelled(grouped, llm):
    go_on, cancel = threading.Event(), threading.Event()

    class Holding(lx.Drafter):
        def propose(self, sequence, budget):
            assert go_on.wait(60)
            return lx.DraftTree.chain(sequence[-1:])

    async def result(**options):
        return [piece async for piece in llm.astream([5], max_tokens=3, **options)][-1].result

    async def run():
        asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
        tasks = [asyncio.create_task(result(drafter=Holding())) for _ in range(50)]
        last = asyncio.create_task(result(cancel=cancel))
        await asyncio.sleep(0.05)
        await asyncio.wait_for(asyncio.to_thread(cancel.set), 30)
        assert (await asyncio.wait_for(last, 30)).finish_reason == "cancelled"
        assert not any(task.done() for task in tasks)
        go_on.set()
        return await asyncio.gather(*tasks)

    assert [one.tokens for one in asyncio.run(run())] == [grouped.greedy([5], 3)] * 50


def test_async_stream_raises_what_its_drafter_raised_in_the_context_of_its_task(llm):
    name = contextvars.ContextVar("name")

    class Failing(lx.Drafter):
        def propose(self, sequence, budget):
            raise LookupError(name.get())

    async def read():
        name.set("the task's")
        return [piece async for piece in llm.astream([5], drafter=Failing(), ignore_eos=True)]

    with pytest.raises(LookupError, match="the task's"):
        asyncio.run(read())


def test_signal_handler_of_a_thread_that_waits_takes_that_threads_place_in_the_queue():
    lock, order, handling = FairLock(), [], threading.Event()

    def hold():
        wait_for(lock.waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert handling.wait(60)
        time.sleep(0.05)  # in which a handler that skipped the queue would get ahead
        order.append("holder")

    usual = signal.signal(signal.SIGUSR1, lambda *_: handling.set() or lock.run(lambda: order.append("handler")))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(lock.run, hold)
        wait_for(lambda: lock._tickets)
        lock.run(lambda: order.append("waiter"))
    signal.signal(signal.SIGUSR1, usual)
    assert order == ["holder", "handler", "waiter"]


def test_streams_that_cannot_be_kept_are_prefilled_twice_at_most(grouped):
    with lx.load(grouped.bundle, threads=1, prefix_cache_mb=0) as llm:
        chunks = []
        llm._engine.on_prefill = lambda count, left: chunks.append(count)
        streams = [llm.stream(random_tokens(50, seed), regex="[A-Z]{20}", drafter="none") for seed in range(2)]
        assert len(list(zip(*streams, strict=False))) > 10
    assert sum(chunks) <= 4 * 50


def test_async_streams_that_cannot_be_kept_are_prefilled_twice_at_most(grouped):
    async def read_in_turns():
        first, second = (llm.astream([token] * 50, regex="[A-Z]{60}", drafter="none") for token in (5, 6))
        async for _ in first:
            await anext(second, None)

    with lx.load(grouped.bundle, threads=1, prefix_cache_mb=0) as llm:
        chunks = []
        llm._engine.on_prefill = lambda count, left: chunks.append(count)
        asyncio.run(read_in_turns())
    assert sum(chunks) <= 2 * 50 + 2 * (50 + 60)


def test_caller_that_cannot_join_a_batch_waits_for_one_of_its_prompts_at_most(grouped, passes, short_turns):
    with lx.load(grouped.bundle, threads=1, prefix_cache_mb=0) as llm:
        batch = [[token] for token in range(10, 30)]
        together(
            llm, [lambda: llm.generate_batch(batch, max_tokens=5, **PLAIN), lambda: llm.generate([5], max_tokens=1)]
        )
    firsts = [first for ((first, _, _),) in passes]
    assert set(firsts[: firsts.index(5)]) == {10}


def test_drafter_in_the_engines_thread_can_fork_its_conversation_and_is_refused_a_change(llm):
    class Meddling(lx.Drafter):
        def propose(self, sequence, budget):
            assert chat.fork().messages == []
            chat.rewind(0)

    def send():
        with pytest.raises(lx.Error, match="Use a fork"):
            chat.send("a", drafter=Meddling(), ignore_eos=True)

    chat = llm.conversation()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        stream = llm.stream([5], regex="[A-Z]{60}")
        next(stream)
        pool.submit(send).result(60)
    stream.close()


def test_time_goes_to_other_requests_or_to_no_stage_but_never_to_the_wrong_one(grouped, monkeypatch):
    class Slow(lx.Drafter):
        def propose(self, sequence, budget):
            clock[0] += 1
            return lx.DraftTree.chain(sequence[-1:])

    clock = [0.0]
    monkeypatch.setattr(results, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    with lx.load(grouped.bundle, threads=1) as llm, concurrent.futures.ThreadPoolExecutor(1) as pool:
        llm.executor.runner.graph_seconds = math.inf  # so that no lap finds real time inside the graphs
        stream = llm.stream([5], regex="[A-Z]{30}", drafter="none")
        next(stream)
        pool.submit(llm.generate, [6], max_tokens=4, drafter=Slow(), ignore_eos=True).result()
        clock[0] += 100  # the reader's
        stages = list(stream)[-1].result.stats.seconds_by_stage
    assert {stage: seconds for stage, seconds in stages.items() if seconds} == {"other_requests": 3}


@pytest.mark.parametrize("name", ["grouped", "a16w8"])
def test_neither_a_failed_call_nor_a_waiting_stream_keeps_the_back_end_alive(converted, name):
    class Failing(lx.Drafter):
        def propose(self, sequence, budget):
            raise LookupError

    gc.disable()
    try:
        failed, closed = (lx.load(converted[name].bundle, threads=1) for _ in range(2))
        backends = [weakref.ref(llm.executor.backend) for llm in (failed, closed)]
        with contextlib.suppress(LookupError):
            failed.generate([5], drafter=Failing(), ignore_eos=True)
        stream = closed.stream([5], regex="[A-Z]{30}")
        next(stream)
        closed.close()
        del failed
        assert [backend() for backend in backends] == [None, None]
    finally:
        gc.enable()
