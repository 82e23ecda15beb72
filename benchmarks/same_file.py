"""The benchmarks of files in LiteRT-LM's own layout, beside LiteRT-LM on the very same file."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks import exports, gemma4_bundle, prompts
from benchmarks.conversion import cost_of
from benchmarks.harness import Benchmark, Record, Round, Row, Run, median
from benchmarks.speed import checked, context_for, number
from benchmarks.worker import LITERT_LM, OURS, Contestant, Request

_SHORT_PROMPT = 100  # tokens
_EXPORTED_CONTEXT = 2048
# Each program loads the file with an empty cache folder, and draws one token.
_FIRST_LOADS = {
    OURS: """
import os, sys
os.environ["LITERT_EXECUTOR_CACHE"] = sys.argv[2]
import litert_executor
litert_executor.load(sys.argv[1]).generate("w5 w6", raw=True, max_tokens=1)
""",
    LITERT_LM: """
import sys, litert_lm
litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
engine = litert_lm.Engine(sys.argv[1], cache_dir=sys.argv[2])
session = engine.create_session(apply_prompt_template=False, max_output_tokens=1)
session.run_prefill(["w5 w6"])
session.run_decode()
""",
}


class SameFile(Benchmark):
    """Decoding of the file that LiteRT-LM's exporter makes of a checkpoint."""

    flags: ClassVar = {"prompts": None, "count": 12, "characters": 400, "max_tokens": 96, "rounds": 3}

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        file = exports.litert_lm_file(arguments, "default", _EXPORTED_CONTEXT)
        arguments.bundle = file
        requests = prompts.requests(arguments, prompts.question_tokens(arguments))
        contestants = _contestants(file, _EXPORTED_CONTEXT, ["none", "auto"])
        return {"rounds": checked(run.take_turns("Decoding", contestants, "generate", _jobs(requests)), "none")}

    def rows(self, record: Record) -> list[Row]:
        speeds = _speeds(record.samples["rounds"], "decode")
        row = {f'`"{name}"`, over {LITERT_LM}': f"{speeds[name] / speeds[LITERT_LM]:.1f}×" for name in ("none", "auto")}
        return [row | {'`"auto"`, over `"none"`': f"{speeds['auto'] / speeds['none']:.2f}×"}]


class Gemma4(Benchmark):
    """Decoding, prefill and the first load of random weights in the layout of Google's published Gemma 4 E2B."""

    model_flags: ClassVar = {}
    flags: ClassVar = {"count": 3, "max_tokens": 32, "long_prompt": 1024, "rounds": 3}

    def subject(self, arguments: argparse.Namespace) -> str:
        return "Random weights"

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        file = arguments.folder / "random-gemma4" / "e2b.litertlm"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            gemma4_bundle.write_bundle(gemma4_bundle.Geometry(), file)
        samples: dict[str, Any] = {"bytes": file.stat().st_size}
        tasks = {
            "decode": [_request(_SHORT_PROMPT, arguments.max_tokens, seed) for seed in range(arguments.count)],
            "prefill": [_request(arguments.long_prompt, 2, seed=0)],
        }
        for task, requests in tasks.items():
            drafters = ["none", "auto"] if task == "decode" else ["none"]
            contestants = _contestants(file, context_for(requests), drafters, ignore_eos=True)
            samples[task] = checked(run.take_turns(task.title(), contestants, "generate", _jobs(requests)), "none")
        if arguments.rounds:
            samples["first_load"] = run.step("First load", lambda: _first_loads(file))
        return samples

    def rows(self, record: Record) -> list[Row]:
        decode, prefill = (_speeds(record.samples[task], task) for task in ("decode", "prefill"))
        ours, theirs = (record.samples["first_load"][engine] for engine in (OURS, LITERT_LM))
        figures = {
            "Plain decoding, tokens/s": (decode["none"], decode[LITERT_LM]),
            '`"auto"`, whose random drafter is never right, tokens/s': (decode["auto"], decode[LITERT_LM]),
            f"Prefill of {record.settings['long_prompt']:,}, tokens/s": (prefill["none"], prefill[LITERT_LM]),
            "The first load and one token, seconds": (ours["seconds"], theirs["seconds"]),
            "Its peak of resident memory, GB": (ours["resident_bytes"] / 1e9, theirs["resident_bytes"] / 1e9),
            "The same without mapped files, GB": (ours["peak_bytes"] / 1e9, theirs["peak_bytes"] / 1e9),
        }
        return [
            {"Figure": title, "Ours": number(own), LITERT_LM: number(other), "Ratio": f"{own / other:.2f}×"}
            for title, (own, other) in figures.items()
        ]


def _contestants(file: Path, context: int, drafters: list[str], **options: Any) -> dict[str, Contestant]:
    """Our engine with each drafter, and LiteRT-LM. That pays for every slot, so it gets only `context` of them."""
    ours = {name: Contestant(OURS, file, {"options": {"drafter": name, **options}}) for name in drafters}
    return ours | {LITERT_LM: Contestant(LITERT_LM, file, {"context": context})}


def _jobs(requests: list[Request]) -> list[dict[str, Any]]:
    return [{"requests": [request]} for request in requests]


def _request(length: int, answer_length: int, seed: int) -> Request:
    tokens = np.random.default_rng(seed).integers(10, gemma4_bundle.Geometry.vocabulary, length).tolist()
    return Request(tokens=tokens, text=" ".join(map(gemma4_bundle.word, tokens)), answer_length=answer_length)


def _speeds(rounds: list[Round], task: str) -> dict[str, float]:
    """Tokens a second, by contestant."""
    tokens = "decode_tokens" if task == "decode" else "prompt_tokens"
    return {label: median(rounds, label, tokens, per=f"{task}_seconds") for label in rounds[0]}


def _first_loads(file: Path) -> dict[str, dict[str, float]]:
    costs = {}
    for engine, program in _FIRST_LOADS.items():
        with tempfile.TemporaryDirectory(dir=file.parent) as cache:
            costs[engine] = cost_of([sys.executable, "-c", program, file, cache])
    return costs
