"""The benchmark of GGUF files: each here, with its own integers, and in llama.cpp."""

import argparse
import functools
import subprocess
import sys
from pathlib import Path
from typing import Any, ClassVar

from benchmarks import conversion, exports, prompts
from benchmarks.harness import Benchmark, Record, Row, Run, digest, median
from benchmarks.worker import LLAMA, OURS, Contestant
from litert_executor.executor.npu_executor import PlainExecutor

_OWN_RECIPES = ("int8", "int4")
_TIMED_PROMPTS = 4
_PREFILLED_TOKENS = 384
_CONTEXT = 1024  # llama.cpp's


class Gguf(Benchmark):
    """The distance from float and the speed of GGUF files, here and in llama.cpp, beside our own recipes."""

    flags: ClassVar = {"ggufs": None, "prompts": None, "count": 24, "characters": 400, "max_tokens": 64, "rounds": 3}

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        plain_decoding = {"options": {"drafter": "none", "ignore_eos": True}}
        contestants = {}  # by "WEIGHTS: ENGINE"
        for file in arguments.ggufs:
            contestants[f"{file.stem}: {OURS}"] = Contestant(OURS, _bundle_of(file, arguments), plain_decoding)
            settings = {"context": _CONTEXT, "flash_attention": False}
            contestants[f"{file.stem}: {LLAMA}"] = Contestant(LLAMA, file, settings)
        for kind in _OWN_RECIPES:
            contestants[f"Our {kind}: {OURS}"] = Contestant(OURS, exports.our_bundle(arguments, kind), plain_decoding)

        distances = _distances(run, contestants)
        questions = prompts.requests(arguments, prompts.question_tokens(arguments)[:_TIMED_PROMPTS])
        documents = prompts.requests(arguments, prompts.document_tokens(arguments, _PREFILLED_TOKENS))

        def timed(title: str, requests: list[Any], length: int) -> list[dict[str, Any]]:
            jobs = [{"requests": [request | {"answer_length": length}]} for request in requests]
            rounds = run.take_turns(title, contestants, "generate", jobs)
            return [{label: _only_numbers(figures) for label, figures in one.items()} for one in rounds]

        return {
            "distances": distances,
            "decoding": timed("Decoding", questions, arguments.max_tokens),
            "prefill": timed("Prefill", documents, 2),
        }

    def rows(self, record: Record) -> list[Row]:
        samples = record.samples
        rows = []
        for label, distance in samples["distances"].items():
            weights, _, engine = label.rpartition(": ")
            decoding = median(samples["decoding"], label, "decode_tokens", per="decode_seconds")
            prefill = median(samples["prefill"], label, "prompt_tokens", per="prefill_seconds")
            rows.append(
                {
                    "Weights": weights,
                    "Engine": "Ours" if engine == OURS else engine,
                    "Mean KL from float": f"{distance['divergence']:.3g}",
                    "Same top token": f"{distance['agreement']:.1%}",
                    "KL in plain graphs": f"{distance['plain']:.3g}" if "plain" in distance else "",
                    "Decoding, tokens/s": f"{decoding:,.0f}",
                    f"Prefill of {_PREFILLED_TOKENS}, tokens/s": f"{prefill:,.0f}",
                    "File, MB": f"{distance['bytes'] / 1e6:,.0f}",
                }
            )
        return rows


def _bundle_of(file: Path, arguments: argparse.Namespace) -> Path:
    """Converts a GGUF file once, with the default options."""
    path = arguments.folder / "gguf" / f"{file.stem}-{digest([file.resolve(), file.stat().st_mtime])}.litertlm"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "litert_executor", "convert", file, "-o", path], check=True)
    return path


def _distances(run: Run, contestants: dict[str, Contestant]) -> dict[str, dict[str, float]]:
    """Every contestant scores the float model's own answers."""
    answers = functools.cache(lambda: conversion.float_answers(run.arguments))

    def measured(contestant: Contestant) -> dict[str, float]:
        file = contestant.file
        size = {"bytes": file.stat().st_size}
        if contestant.engine == LLAMA:
            logits = conversion.llama_logits(file, answers(), run.arguments.threads)
            return conversion.distance(answers(), logits) | size
        fused = conversion.distance(answers(), conversion.our_logits(file, answers()))
        plain = conversion.distance(answers(), conversion.our_logits(file, answers(), PlainExecutor))
        return fused | size | {"plain": plain["divergence"]}

    return {label: run.step(label, functools.partial(measured, one)) for label, one in contestants.items()}


def _only_numbers(figures: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if not isinstance(value, list)}
