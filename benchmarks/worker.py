"""One engine in a process of its own, so that its threads, its memory and what it learns stay its own.

The two ends exchange lines of JSON. The worker imports only the standard library before its engine.
"""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self, TypedDict

ROOT = Path(__file__).parent.parent
OURS = "litert-executor"
LLAMA = "llama.cpp"
IK_LLAMA = "ik_llama.cpp"
LITERT_LM = "LiteRT-LM"
OPENVINO = "OpenVINO"
PEERS = (LITERT_LM, OPENVINO, LLAMA, IK_LLAMA)

_CLASSES = {
    OURS: ("benchmarks.workloads", "Ours"),
    LLAMA: ("benchmarks.peers", "LlamaCpp"),
    IK_LLAMA: ("benchmarks.peers", "IkLlamaCpp"),
    LITERT_LM: ("benchmarks.peers", "LiteRtLm"),
    OPENVINO: ("benchmarks.peers", "OpenVino"),
}

Figures = dict[str, Any]


class Request(TypedDict):
    """A prompt as every engine gets it."""

    tokens: list[int]
    text: str  # of those tokens, for an engine that takes no ids
    answer_length: int  # the tokens that we draw for it, a stop token included. The peers draw as many.


@dataclasses.dataclass(frozen=True)
class Contestant:
    """An engine with a model file and settings."""

    engine: str  # OURS, or one of PEERS
    file: Path
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # the keywords of the engine's class
    python: Path = Path(sys.executable)
    checkout: Path = ROOT  # where `litert_executor` comes from
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


class Worker:
    """The parent's end. The worker waits on its input between calls, so it takes no time from another engine."""

    def __init__(self, contestant: Contestant, threads: int) -> None:
        self._engine = contestant.engine
        checkout = str(contestant.checkout.absolute())
        settings = contestant.settings | {"file": str(contestant.file.absolute()), "threads": threads}
        self._process = subprocess.Popen(
            [contestant.python.absolute(), "-m", "benchmarks.worker", self._engine, checkout, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | contestant.environment | {"PYTHONPATH": checkout},
        )
        self.start_up = self._receive()

    def call(self, method: str, keywords: dict[str, Any]) -> Figures:
        print(json.dumps([method, keywords]), file=self._process.stdin, flush=True)
        return self._receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()

    def _receive(self) -> Figures:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"The worker for {self._engine} ended with status {self._process.wait()}. Its error is above.")
        return json.loads(line)


def memory_bytes(field: str) -> int:
    """A field of Linux's /proc/self/status. `getrusage` would count the parent's memory at the fork."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[field].split()[0])


def main(engine_name: str, checkout: str, settings: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what an engine prints must not pass for a reply
    sys.path.insert(0, checkout)
    os.chdir(checkout)

    module, name = _CLASSES[engine_name]
    engine = getattr(importlib.import_module(module), name)(**json.loads(settings))
    start = time.perf_counter()
    engine.load()
    load_seconds = time.perf_counter() - start
    engine.warm_up()
    print(json.dumps({"version": engine.version, "load_seconds": load_seconds}), file=replies)

    for line in sys.stdin:
        method, keywords = json.loads(line)
        figures = getattr(engine, method)(**keywords)
        figures.setdefault("peak_bytes", memory_bytes("VmHWM"))
        print(json.dumps(figures), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
