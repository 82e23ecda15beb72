import asyncio
import concurrent.futures
import contextvars
import signal
import threading
import time

import pytest

import litert_executor as lx
from litert_executor.engine import scheduler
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
        wait_for(lambda: llm._engine.scheduler._lock.waiting())
        cancel.set()
        assert (second.result(60).finish_reason, second.result().tokens, first.done()) == ("cancelled", [], False)
        go_on.set()
        assert first.result().tokens == grouped.greedy([5], 4)


def test_lock_serves_threads_in_the_order_that_they_came():
    lock, served = FairLock(), []

    def line_up():
        for number in range(6):
            pool.submit(lock.run, lambda number=number: lock.run(lambda: served.append(number)))
            wait_for(lambda number=number: len(lock.waiting()) == number + 1)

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
        results = pool.map(work, range(4))
        started.wait()
        llm.generate([5], max_tokens=50)
        llm.close()
        assert len(list(results)) == 4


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


def order_of_passes(llm, monkeypatch, calls):
    """Starts the calls in threads, all waiting before the first pass. Gives the number of the call behind each pass."""
    order, step, lock = [], llm._engine.step, llm._engine.scheduler._lock
    monkeypatch.setattr(
        llm._engine, "step", lambda request: order.append(threads[threading.get_ident()]) or step(request)
    )
    threads, futures = {}, []

    def run(number):
        threads[threading.get_ident()] = number
        return calls[number]()

    def line_up():
        for number in range(len(calls)):
            futures.append(pool.submit(run, number))
            wait_for(lambda: len(lock.waiting()) == len(futures))

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        lock.run(line_up)
    return order, [future.result() for future in futures]


PLAIN = {"drafter": "none", "ignore_eos": True}


def test_long_prompt_gives_way_between_its_chunks(grouped, monkeypatch, short_turns):
    long, short = random_tokens(96), [5]
    with lx.load(grouped.bundle, threads=1) as llm:
        calls = [lambda prompt=prompt: llm.generate(prompt, max_tokens=3, **PLAIN).tokens for prompt in (long, short)]
        order, answers = order_of_passes(llm, monkeypatch, calls)
    assert answers == [grouped.greedy(long, 3), grouped.greedy(short, 3)]
    assert order == [0] + [1] * 3 + [0] * 7  # six chunks in all: none is run twice


def test_calls_finish_in_order_of_arrival_but_give_way_to_a_stream(grouped, monkeypatch, short_turns):
    with lx.load(grouped.bundle, threads=1) as llm:
        calls = [lambda: llm.generate([5], max_tokens=3, **PLAIN)] * 2
        assert order_of_passes(llm, monkeypatch, calls)[0] == [0, 0, 0, 1, 1, 1]
        calls[1] = lambda: list(llm.stream([6], max_tokens=1, **PLAIN))
        monkeypatch.delattr(llm._engine, "step")
        assert order_of_passes(llm, monkeypatch, calls)[0] == [0, 1, 0, 0]


def test_prefill_that_could_not_be_kept_is_not_interrupted(grouped, monkeypatch, short_turns):
    """Or two such would undo each other's work for ever."""
    with lx.load(grouped.bundle, threads=1, prefix_cache_mb=0) as llm:
        calls = [lambda seed=seed: llm.generate(random_tokens(48, seed), max_tokens=1) for seed in range(2)]
        assert order_of_passes(llm, monkeypatch, calls)[0] == [0, 0, 0, 1, 1, 1]


def test_contested_turn_outlasts_a_costly_swap(grouped, monkeypatch):
    with lx.load(grouped.bundle, threads=1) as llm:
        monkeypatch.setattr(scheduler, "_LONGEST_TURN", 1e6)
        llm._engine.cache.swap_seconds = 1e4
        calls = [lambda: list(llm.stream([5], max_tokens=4, **PLAIN))] * 2
        assert order_of_passes(llm, monkeypatch, calls)[0] == [0] * 4 + [1] * 4


def test_async_stream_goes_on_during_the_prefill_of_another(grouped, short_turns):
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
