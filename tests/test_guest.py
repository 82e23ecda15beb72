"""The library inside an app: it leaves the process as it found it, whatever the app does."""

import gc
import multiprocessing
import os
import stat
import subprocess
import sys
import textwrap
import threading

import pytest

import litert_executor as lx
from litert_executor.backends.litert.c_api import IS_LITERT_2_3
from litert_executor.backends.litert.graph import Graph
from litert_executor.store import cache as cache_folder
from tests import command
from tests.backends.test_logs import XNNPACK_LINE

PREAMBLE = "import os, sys, threading\nimport litert_executor as lx\nbundle = sys.argv[1]\n"


def app(script, bundle, *arguments, **settings):
    """What a program prints to stdout and to stderr, less the one line with which XNNPACK announces itself."""
    program = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script), str(bundle), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(command.ROOT)}
    done = subprocess.run(program, capture_output=True, text=True, timeout=120, env=environment, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr.replace(XNNPACK_LINE, "", 1)


def test_forked_child_can_exit_close_generate_or_load_again(grouped):
    script = """
        def child(work):
            if not (process := os.fork()):
                work()
                sys.exit(0)
            assert os.waitpid(process, 0)[1] == 0

        def generate(llm):
            print(llm.generate([5], max_tokens=4).tokens, flush=True)

        two, one = lx.load(bundle, threads=2), lx.load(bundle, threads=1)
        generate(two)
        for work in (lambda: None, two.close, lambda: generate(one), lambda: generate(lx.load(bundle, threads=2))):
            child(work)
        child(lambda: generate(two))
        generate(two)
    """
    assert app(script, grouped.bundle)[0].splitlines() == [str(grouped.greedy([5], 4))] * 5


def test_forked_child_is_told_that_it_has_lost_the_accelerator(converted):
    script = """
        llm = lx.load(bundle, "npu")
        if not (process := os.fork()):
            try:
                llm.generate([5])
            except lx.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    out, err = app(script, converted["a16w8 compiled"].bundle)
    assert "loaded before the process forked" in out
    assert len(err.splitlines()) <= (0 if IS_LITERT_2_3 else 1)  # in 2.4, Intel's dispatch library announces itself


def test_child_that_was_forked_during_a_pass_is_told_so_and_its_parent_goes_on(grouped):
    script = """
        llm, inside, go_on = lx.load(bundle, threads=1), threading.Event(), threading.Event()
        chat = llm.conversation()

        class Holding(lx.Drafter):
            def start(self, prompt):
                inside.set()
                go_on.wait()

            def propose(self, sequence, budget):
                return lx.DraftTree.chain(sequence[-1:])

        (thread := threading.Thread(target=chat.send, args=["a"], kwargs={"drafter": Holding()})).start()
        inside.wait()
        if not (process := os.fork()):
            for call in (llm.generate, chat.send):
                try:
                    call("b")
                except lx.Error as error:
                    print(error, flush=True)
            llm.close()
            os._exit(0)
        assert os.waitpid(process, 0)[1] == 0
        go_on.set()
        thread.join()
        print(len(chat.messages))
    """
    first, second, messages = app(script, grouped.bundle)[0].splitlines()
    assert "forked while another thread was using the model" in first == second
    assert messages == "2"


def test_every_line_that_the_app_writes_to_stderr_arrives_and_only_xnnpacks_of_litert(grouped):
    script = r"""
        import ctypes, subprocess
        libc, loaded, children, count = ctypes.CDLL(None), threading.Event(), [], 0
        libc.__cxa_atexit(libc.perror, last := ctypes.c_char_p(b"exit handler"), None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(last))

        def write():
            global count
            while not loaded.wait(0.002) or not count:
                count += 1
                os.write(2, b"INFO: [app.cc:1] descriptor\n")
                libc.fputs(b"stream\n", ctypes.c_void_p.in_dll(libc, "stderr"))
                children.append(subprocess.Popen(["sh", "-c", "sleep 0.5; echo child >&2"]))

        lx.load(bundle).close()  # XNNPACK writes its line in three parts, which another thread's could separate
        (thread := threading.Thread(target=write)).start()
        lx.load(bundle).close()
        llm = lx.load(bundle)
        llm.generate("hi", max_tokens=9)
        loaded.set()
        thread.join()
        for child in children:
            child.wait()
        print(count)
    """
    count, written = app(script, grouped.bundle)
    *lines, last = written.splitlines()
    assert sorted(lines) == sorted(["INFO: [app.cc:1] descriptor", "stream", "child"] * int(count))
    assert last.startswith("exit handler")


def test_descriptors_signals_environment_and_module_names_are_left_alone(grouped, tmp_path):
    (tmp_path / "drafters.py").write_text("OWN = True")
    (tmp_path / "converters.py").write_text("OWN = True")
    script = """
        import signal
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return sorted(os.listdir("/proc/self/fd")), handlers, dict(os.environ), threading.active_count()

        before, os.dup2 = state(), None
        with lx.load(bundle) as llm:
            llm.conversation().send("hi", regex="[a-z]{9}", max_tokens=20)
            assert state()[1:] == before[1:]  # LiteRT has its own files open
        assert state() == before
        import converters, drafters
        print(drafters.OWN, converters.OWN)
    """
    assert app(script, grouped.bundle, cwd=tmp_path) == ("True True\n", "")


def test_model_starts_the_threads_that_were_asked_for(grouped):
    """LiteRT would say nothing if it did not know our options, and run on one thread."""
    script = """
        from litert_executor.executor.npu_executor import PlainExecutor
        from litert_executor.backends.litert.device import create_environment

        for threads in (1, 4):
            before = len(os.listdir("/proc/self/task"))
            executor = PlainExecutor(create_environment(), lx.Bundle.open(bundle), "cpu", threads)
            started = len(os.listdir("/proc/self/task")) - before
        print(started)
    """
    assert int(app(script, grouped.bundle)[0]) >= 3


def test_threads_that_share_passes_neither_hold_up_the_exit_nor_are_cut_short_by_it(grouped):
    script = """
        llm, started = lx.load(bundle, threads=1), threading.Barrier(5)

        def answer(calls):
            started.wait()
            tokens = [llm.generate([5], max_tokens=30, ignore_eos=True).tokens for _ in range(calls)]
            os.write(1, f"{tokens[-1]}\\n".encode())

        for calls in (5, 5, 10**9, 10**9):
            threading.Thread(target=answer, args=[calls], daemon=calls > 5).start()
        started.wait()
    """
    assert app(script, grouped.bundle)[0].splitlines() == [str(grouped.greedy([5], 30))] * 2


def test_exit_handler_from_before_the_load_can_send_and_save(grouped, llm, tmp_path):
    script = """
        import asyncio, atexit

        async def read():
            return [piece async for piece in chat.astream("c", max_tokens=2)]

        atexit.register(lambda: (chat.send("b", max_tokens=2), asyncio.run(read()), chat.save(sys.argv[2])))
        (chat := lx.load(bundle).conversation()).send("a", max_tokens=2)
    """
    assert app(script, grouped.bundle, tmp_path / "chat") == ("", "")
    assert [message["content"] for message in llm.restore(tmp_path / "chat").messages[::2]] == ["a", "b", "c"]


def test_save_keeps_the_mode_and_writes_through_a_link(llm, tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    (dangling := tmp_path / "dangling").symlink_to("new")
    for path in (private, link, dangling):
        llm.conversation(path.name).save(path)
    assert (stat.S_IMODE(private.stat().st_mode), link.is_symlink(), dangling.is_symlink()) == (0o600, True, True)
    assert [llm.restore(tmp_path / name).messages[0]["content"] for name in ("private", "new")] == ["link", "dangling"]


def test_too_little_memory_is_named_at_whichever_step_of_the_load_it_shows(converted):
    script = """
        import resource
        lx.load(bundle, threads=1).close()
        for spare in range(0, 64 << 20, 1 << 18):
            if not (process := os.fork()):
                size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + spare
                resource.setrlimit(resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))
                try:
                    lx.load(bundle, threads=2)
                except lx.Error as error:
                    print(repr(error), flush=True)
                    os._exit(1)
                os._exit(0)
            if not os.waitpid(process, 0)[1]:
                break
    """
    messages = app(script, converted["int8"].bundle)[0].splitlines()
    assert messages and all("AcceleratorError" in message and "memory" in message for message in messages), messages


def _evict():
    for entry in cache_folder.entries():
        cache_folder.remove(entry.path)


def test_load_survives_another_process_evicting_at_every_step(grouped, cache, monkeypatch, caplog):
    def after_eviction(method):
        def run(*arguments):
            (process := multiprocessing.get_context("fork").Process(target=_evict)).start()
            process.join()
            return method(*arguments)

        return run

    for name in ("_load", "_compile"):
        monkeypatch.setattr(Graph, name, after_eviction(getattr(Graph, name)))
    with lx.load(grouped.bundle, threads=1) as llm:
        assert cache_folder.entries() and not caplog.text
        _evict()
        assert not cache_folder.entries()
        assert llm.generate([5], max_tokens=4).tokens == grouped.greedy([5], 4)


def test_executor_outlives_its_model(grouped):
    executor = lx.load(grouped.bundle).executor
    gc.collect()
    assert executor.prefill([5]).argmax() == grouped.greedy([5], 1)[0]


def _chain(links, link, name=lambda index: ({}, f"#/$defs/a{index}")):
    definitions = {f"a{index}": name(index)[0] | link({"$ref": name(index + 1)[1]}) for index in range(links)}
    return {"$defs": definitions | {f"a{links}": name(links)[0] | {"type": "null"}}, "$ref": name(0)[1]}


@pytest.mark.parametrize(
    ("link", "levels"),
    [
        (lambda next_: next_, 1),
        (lambda next_: {"type": "object", "properties": {"x": next_}}, 3),
        (lambda next_: {"type": "array", "items": next_}, 2),
        (lambda next_: {"anyOf": [next_, {"type": "null"}]}, 3),
        (lambda next_: {"allOf": [next_, {"type": "null"}]}, 3),
    ],
)
def test_chain_of_references_works_up_to_the_stated_limit_and_is_refused_beyond(llm, link, levels):
    results = []
    thread = threading.Thread(
        target=lambda: results.append(llm.generate("a", json_schema=_chain(995 // levels, link), max_tokens=1))
    )
    thread.start()
    thread.join()
    assert results[0].text in 'n{["'
    anchored = _chain(5000, link, lambda index: ({"$anchor": f"a{index}"}, f"#a{index}"))
    for schema in (_chain(1000, link), anchored):
        with pytest.raises(lx.OptionError, match="the limit is 1,000"):
            llm.generate("a", json_schema=schema)


def test_many_references_side_by_side_or_in_a_cycle_are_no_chain(llm):
    definitions = {f"a{i}": {"type": "array", "items": {"$ref": "#/$defs/a0"}} for i in range(1200)}
    schema = {"$defs": definitions, "anyOf": [{"$ref": f"#/$defs/a{i}"} for i in range(300)]}
    assert llm.generate("a", json_schema=schema, max_tokens=1).text == "["
