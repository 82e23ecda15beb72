"""What all benchmarks share: interleaved rounds, steps that resume, and the record of a run."""

import abc
import argparse
import contextlib
import dataclasses
import hashlib
import json
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from tqdm import tqdm

from benchmarks.worker import OURS, ROOT, Contestant, Figures, Worker

Round = dict[str, Figures]  # each contestant's figures, added up over the round's jobs
Row = dict[str, str]  # a table's cells, by their headings
Call = tuple[str, str, dict[str, Any]]  # a contestant's label, its engine's method, and the keywords
_Result = TypeVar("_Result")

_SOURCE_FOLDERS = ("benchmarks", "converters", "drafters", "litert_executor")
_VECTOR_EXTENSIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "AVX-512 VNNI",
    "asimddp": "dot products",
    "i8mm": "i8mm",
}


@dataclasses.dataclass
class Record:
    """One file of results. A measured record has `samples`, and a transcribed one has its table's `rows`."""

    benchmark: str
    model: str
    release: str
    hardware: str
    command: str = ""
    date: str = ""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)  # of the other engines
    samples: dict[str, Any] = dataclasses.field(default_factory=dict)
    transcribed_from: str = ""
    rows: list[Row] = dataclasses.field(default_factory=list)
    headlines: dict[str, str] = dataclasses.field(default_factory=dict)

    def write(self, folder: Path) -> Path:
        path = folder / f"{self.benchmark}-{self.model.replace(' ', '-')}.json"
        fields = {name: value for name, value in dataclasses.asdict(self).items() if value}
        rounded = json.loads(json.dumps(fields), parse_float=lambda digits: round(float(digits), 6))
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n")
        return path


class Run:
    """One run of a benchmark. Each finished step is kept on disk, so the same command goes on after a kill."""

    def __init__(self, arguments: argparse.Namespace, settings: Mapping[str, Any]) -> None:
        """A step is reused only with the same `settings`, source code and hardware."""
        self.arguments = arguments
        self.versions: dict[str, str] = {}
        self.folder = arguments.folder / "steps" / digest([settings, _source_digest(), hardware(arguments.threads)])

    def step(self, name: str, work: Callable[[], _Result]) -> _Result:
        """What `work` returns, which must be JSON."""
        path = self.folder / f"{digest(name)}.json"
        if self.arguments.again:
            path.unlink(missing_ok=True)
        elif path.exists():
            print(f"{name}: kept from an earlier run. --again measures it anew.", file=sys.stderr)
        return cached(path, work)

    def take_turns(
        self,
        title: str,
        contestants: Mapping[str, Contestant],
        method: str,
        jobs: Sequence[dict[str, Any]],
        most_rounds: int | None = None,
        last_call: Call | None = None,
    ) -> list[Round]:
        """Has each contestant call its engine's `method` with each job's keywords, in turn, once a round.

        Every round starts new processes, so no KV cache and nothing that a drafter has learned carries over.
        One contestant may end it with a `last_call`, which finds the engine as the jobs have left it.
        """
        rounds = []
        count = min(self.arguments.rounds, most_rounds or self.arguments.rounds)
        if not count:
            self._play(title, contestants, method, [], 0, None)  # a first load fills the caches on disk
        for number in range(count):
            name = f"{title}, round {number + 1}"
            played = self.step(name, lambda: self._play(name, contestants, method, jobs, number, last_call))  # noqa: B023
            for label, contestant in contestants.items():
                version = played[label].pop("version")
                if contestant.engine != OURS:
                    self.versions[contestant.engine] = version
                elif contestant.checkout != ROOT:
                    self.versions["baseline"] = release(version, contestant.checkout)
            rounds.append(played)
        return rounds

    def _play(
        self,
        title: str,
        contestants: Mapping[str, Contestant],
        method: str,
        jobs: Sequence[dict[str, Any]],
        number: int,
        last_call: Call | None,
    ) -> Round:
        with contextlib.ExitStack() as stack:
            workers = {
                label: stack.enter_context(Worker(contestant, self.arguments.threads))
                for label, contestant in contestants.items()
            }
            totals = {label: dict(worker.start_up) for label, worker in workers.items()}
            labels = list(workers)
            for turn, job in enumerate(tqdm(jobs, title), start=number):
                first = turn % len(labels)  # nobody always goes first
                for label in labels[first:] + labels[:first]:
                    _add(totals[label], workers[label].call(method, job))
            if last_call:
                label, last_method, keywords = last_call
                _add(totals[label], workers[label].call(last_method, keywords))
        return totals


class Benchmark(abc.ABC):
    """A subclass's name, in lower case, is its command, and its docstring is its help."""

    flags: ClassVar[dict[str, Any]] = {}  # those of `__main__.FLAGS` that it takes, with their defaults
    model_flags: ClassVar[dict[str, Any]] = {  # the same, for those that choose the model
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "quantize": "int8",
        "bundle": None,
    }

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def subject(self, arguments: argparse.Namespace) -> str:
        """What the record calls the model."""
        model = Path(arguments.model).name.removesuffix("-Instruct")
        return model if arguments.quantize == "int8" else f"{model} {arguments.quantize}"

    @abc.abstractmethod
    def measure(self, run: Run) -> dict[str, Any]:
        """The samples for the record."""

    @abc.abstractmethod
    def rows(self, record: Record) -> list[Row]:
        """The record's rows in the manual's table."""

    def headlines(self, record: Record) -> dict[str, str]:
        """The record's rows in the README's table."""
        return {}


def _add(totals: Figures, figures: Figures) -> None:
    for name, value in figures.items():
        if name in totals and name != "peak_bytes":  # the latest peak is the highest
            totals[name] += value
        else:
            totals[name] = value


def median(rounds: Sequence[Round], label: str, figure: str, per: str | None = None) -> float:
    """The median over the rounds of a contestant's figure, or of its quotient by another."""
    if per is None:
        return statistics.median(one[label][figure] for one in rounds)
    return statistics.median(one[label][figure] / one[label][per] for one in rounds)


def cached(path: Path, work: Callable[[], _Result]) -> _Result:
    """The JSON in a file, which `work` gives if the file is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(work()))
        partial.replace(path)
    return json.loads(path.read_text())


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def _source_digest() -> str:
    files = [path for folder in _SOURCE_FOLDERS for path in sorted((ROOT / folder).rglob("*"))]
    return digest([path.read_text() for path in files if path.suffix in (".py", ".c", ".h", ".jsonl")])


def release(version: str, checkout: Path) -> str:
    """A version, with the checkout's commit if git knows it."""
    done = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=checkout, capture_output=True, text=True)
    return version if done.returncode else f"{version} ({done.stdout.strip()})"


def hardware(threads: int) -> str:
    """The processor, with the vector extensions that decide which kernels run."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    details = [name for flag, name in _VECTOR_EXTENSIONS.items() if flag in flags]
    if "cpu family" in cpu:  # a virtual machine may hide the generation from the name
        details.insert(0, f"family {cpu['cpu family']}, model {cpu['model']}")
    count = "1 thread" if threads == 1 else f"{threads} threads"
    return f"{count} of {cpu.get('model name', platform.machine())} ({', '.join(details)})"
