"""The engines, each in every setting that may be its best, and how they take turns."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks.exports import EVERY_LITERT_LM_RECIPE, LITERT_LM, LLAMA, OPENVINO, OURS, export, openvino_python
from benchmarks.worker import Worker

Request = Mapping[str, Any]
Runs = Sequence[Mapping[str, Mapping[str, float]]]  # for each request, by contestant

PEERS = (LITERT_LM, LLAMA, OPENVINO)
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    LLAMA: {LLAMA: {"flash_attention": False}, f"{LLAMA}, flash attention": {"flash_attention": True}},
    OPENVINO: {OPENVINO: {}},
}


@dataclasses.dataclass(frozen=True)
class Contestant:
    engine: str  # one of PEERS, or OURS
    worker: Worker
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Arena(contextlib.ExitStack):
    """Starts workers for one model, with the same threads and context, and ends them."""

    def __init__(self, model: str, folder: Path, threads: int, context: int) -> None:
        super().__init__()
        self._model, self._folder, self._shared = model, folder, {"threads": threads, "context": context}

    def start(self, name: str, bundle: Path | None = None, **settings: Any) -> Contestant:
        """`name` is an export's."""
        bundle = bundle or export(name, self._model, self._folder, context=self._shared["context"]).bundle
        engine = LITERT_LM if name in EVERY_LITERT_LM_RECIPE else name
        python = openvino_python(self._folder) if name == OPENVINO else sys.executable
        return Contestant(engine, self.enter_context(Worker(engine, bundle, python, **self._shared, **settings)))

    def peers(self, names: Iterable[str]) -> dict[str, Contestant]:
        """Without drafts."""
        settings = [(name, *one) for name in names for one in SETTINGS.get(name, {name: {}}).items()]
        return {label: self.start(name, **given) for name, label, given in settings}


def take_turns(contestants: Mapping[str, Contestant], requests: Sequence[Request], title: str) -> Runs:
    order, runs = list(contestants.items()), []
    for request in tqdm(requests, title):
        runs.append({name: one.worker.ask(**request, **one.options) for name, one in order})
        if len(counts := {run["prompt_tokens"] for run in runs[-1].values()}) > 1:
            sys.exit(f"The engines saw prompts of different lengths, {counts}, so the comparison would be unfair.")
        order.append(order.pop(0))  # nobody always goes first
    return runs


def rate(runs: Runs, name: str, amount: str = "decode_tokens", per: str = "decode_seconds") -> float:
    return sum(run[name][amount] for run in runs) / (sum(run[name][per] for run in runs) or float("nan"))


def by_engine(contestants: Mapping[str, Contestant]) -> dict[str, list[str]]:
    names = {engine: [name for name, one in contestants.items() if one.engine == engine] for engine in (*PEERS, OURS)}
    return {engine: found for engine, found in names.items() if found}
