"""The benchmark of a machine that other processes want too."""

import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import psutil

from benchmarks import speed
from benchmarks.harness import Benchmark, Record, Round, Row, Run, median, release
from benchmarks.worker import Contestant, Figures, Worker

_OURS = "ours"
_ONE_THREAD = "one thread"
_BASELINE = "baseline"
_PROMPT_TOKENS = 128
_BUSY_COUNTS = (0, 1, 2)
# It says when it has started, and it ends if the benchmark is killed.
_BUSY_LOOP = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""


class Contention(Benchmark):
    """Prefill and plain decoding beside no, one and two busy processes, and the share of a core that those keep."""

    flags: ClassVar = {"baseline": None, "max_tokens": 64, "rounds": 3}

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        ours = speed._ours(arguments, options={"drafter": "none", "ignore_eos": True})
        contestants = {_OURS: ours, _ONE_THREAD: ours}
        if arguments.baseline:
            contestants[_BASELINE] = speed._baseline(arguments, ours)
        rounds = [
            run.step(f"Round {number + 1}", functools.partial(_play, run, contestants, number))
            for number in range(arguments.rounds)
        ]
        if arguments.baseline and rounds:
            run.versions[_BASELINE] = release(rounds[0][f"{_BASELINE}: 0"]["version"], arguments.baseline)
        return {"rounds": rounds}

    def rows(self, record: Record) -> list[Row]:
        rounds = record.samples["rounds"]
        threads = record.settings["threads"]
        titles = {_OURS: str(threads), _ONE_THREAD: "1"}
        if _BASELINE in record.versions:
            titles[_BASELINE] = f"{threads}, in release {record.versions[_BASELINE]}"
        rows = []
        for count in _BUSY_COUNTS:
            for name, title in titles.items():
                figure = functools.partial(median, rounds, f"{name}: {count}")
                row = {
                    "Busy processes": str(count),
                    "Threads": title,
                    "Prefill, tokens/s": f"{figure('prompt_tokens', per='prefill_seconds'):,.0f}",
                    "Decoding, tokens/s": f"{figure('decode_tokens', per='decode_seconds'):,.1f}",
                }
                if count:
                    row["A busy process's share of a core"] = f"{figure('busy_cores') / count:.0%}"
                rows.append(row)
        return rows


def _play(run: Run, contestants: Mapping[str, Contestant], number: int) -> Round:
    """One round, in new processes. Its labels are "CONTESTANT: BUSY PROCESSES"."""
    played = {}
    with contextlib.ExitStack() as stack:
        workers = [
            (name, stack.enter_context(Worker(contestant, 1 if name == _ONE_THREAD else run.arguments.threads)))
            for name, contestant in contestants.items()
        ]
        for count in _BUSY_COUNTS:
            prompt = [10 + count + index for index in range(_PROMPT_TOKENS)]  # no prefix of it is cached
            first = (number + count) % len(workers)  # nobody always goes first
            with _busy_processes(count) as busy:
                for name, worker in workers[first:] + workers[:first]:
                    played[f"{name}: {count}"] = _answer_beside(busy, worker, prompt, run.arguments.max_tokens)
    return played


def _answer_beside(busy: Sequence[psutil.Process], worker: Worker, prompt: list[int], max_tokens: int) -> Figures:
    def busy_seconds() -> float:
        return sum(times.user + times.system for times in (process.cpu_times() for process in busy))

    start = time.perf_counter()
    busy_before = busy_seconds()
    figures = worker.call("answer", {"prompts": [prompt], "max_tokens": max_tokens})
    busy_cores = (busy_seconds() - busy_before) / (time.perf_counter() - start)
    kept = {name: figures[name] for name in ("prompt_tokens", "prefill_seconds", "decode_tokens", "decode_seconds")}
    return kept | {"busy_cores": busy_cores, "version": worker.start_up["version"]}


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[list[psutil.Process]]:
    """Each has a session of its own, so that Linux schedules it as another app."""
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            command = [sys.executable, "-c", _BUSY_LOOP]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
            stack.callback(process.kill)
            assert process.stdout
            process.stdout.readline()
            processes.append(psutil.Process(process.pid))
        yield processes
