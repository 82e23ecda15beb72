import asyncio
import concurrent.futures
import threading

import pytest

import litert_executor as lx
from litert_executor.decoding.fair_lock import FairLock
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
        wait_for(lambda: llm._runner.turns._lock.is_wanted)
        cancel.set()
        assert (second.result(60).finish_reason, second.result().tokens, first.done()) == ("cancelled", [], False)
        go_on.set()
        assert first.result().tokens == grouped.greedy([5], 4)


def test_lock_serves_threads_in_the_order_that_they_came():
    lock, served = FairLock(), []

    def serve(number):
        with lock.held(), lock.held():
            served.append(number)

    with concurrent.futures.ThreadPoolExecutor(6) as pool, lock.held():
        for number in range(6):
            pool.submit(serve, number)
            wait_for(lambda number=number: len(lock._queue) == number + 2)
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
