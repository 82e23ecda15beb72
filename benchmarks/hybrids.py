"""The benchmark of hybrid models, whose layers keep a convolution's inputs or a recurrent state beside the KV cache."""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks import exports, random_models
from benchmarks.conversion import cost_of
from benchmarks.harness import Benchmark, Record, Round, Row, Run, cached, median
from benchmarks.speed import PEER_FLAGS, best_settings, checked, context_for, number
from benchmarks.worker import IK_LLAMA, LLAMA, OURS, Contestant, Request, Worker

_IK_LLAMA_LACKS = ("lfm2",)  # in build 4840
_TOKEN_IDS = (10, 256)  # every vocabulary has these
_TREE_TURNS = 12


class Hybrids(Benchmark):
    """Decoding, prefill, a tree's cost and the memory to convert, with random weights in hybrids' geometries.

    Each engine reads a long prompt once, and then goes on decoding in --count turns of --max-tokens. With --rounds 0
    it only converts the models and has llama.cpp read the long prompts, which needs no quiet machine.
    """

    model_flags: ClassVar = {}
    flags: ClassVar = PEER_FLAGS | {
        "geometries": list(random_models.GEOMETRIES),
        "tokenizer": Benchmark.model_flags["model"],
        "llama_converter": None,
        "lengths": [450, 8000],
        "count": 6,
        "max_tokens": 16,
        "long_prompt": 512,
        "rounds": 1,
    }

    def subject(self, arguments: argparse.Namespace) -> str:
        return "Random weights"

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        if set(arguments.peers) - {LLAMA}:
            sys.exit(f"Of --peers, only {LLAMA} runs hybrids here.")
        if min(arguments.lengths) <= _half_of_answer(arguments):
            sys.exit("Each of --lengths must be over half of --count times --max-tokens. Raise it, or lower those.")
        models = [_RandomModel(arguments, geometry) for geometry in arguments.geometries]
        samples: dict[str, Any] = {model.name: {"conversion": model.convert()} for model in models}
        for model in models:
            samples[model.name]["prefill"] = _time_prefill(run, model)
            decoding = {f"{length:,}": _time_decoding(run, model, length) for length in arguments.lengths}
            samples[model.name]["decoding"] = decoding
        return samples

    def rows(self, record: Record) -> list[Row]:
        rows = []
        for name, samples in record.samples.items():
            own_rows = []
            for length, rounds in samples["decoding"].items():
                title = f"Plain decoding at {length} cached tokens"
                own_rows.append(_speed_row(title, rounds, "decode_tokens", "decode_seconds"))
            title = f"Prefill of {record.settings['long_prompt']:,}"
            own_rows.append(_speed_row(title, samples["prefill"], "prompt_tokens", "prefill_seconds"))
            for length, rounds in samples["decoding"].items():
                ratio = median(rounds, OURS, "tree_seconds", per="row_seconds")
                title = f"A pass of 4 rows with its commit, over a pass of one, at {length} cached tokens"
                own_rows.append({"Task": title, "Ours": f"{ratio:.2f}×"})
            gigabytes = samples["conversion"]["peak_bytes"] / 1e9
            own_rows.append({"Task": "Memory to convert", "Ours": f"{gigabytes:.2f} GB"})
            rows += [{"Geometry": name} | row for row in own_rows]
        return rows


class _RandomModel:
    """The files of one geometry. Each is made when it is first needed, and kept in the benchmarks' folder."""

    def __init__(self, arguments: argparse.Namespace, geometry: str) -> None:
        self.name = Path(geometry).name.removesuffix(".json")
        self._arguments = arguments
        self._config = random_models.config_of(geometry)
        self._home = arguments.folder / f"random-{self.name}"
        self._bundle = self._home / "int8.litertlm"

    def checkpoint(self) -> Path:
        folder = self._home / "checkpoint"
        if not folder.exists():
            random_models.write_checkpoint(self._config, self._arguments.tokenizer, folder)
        return folder

    def convert(self) -> dict[str, float]:
        """Makes our bundle, and returns what that cost. The figures are kept for as long as the bundle is."""
        figures = self._home / "int8.json"
        if not self._bundle.exists():
            figures.unlink(missing_ok=True)
        command = exports.our_command(str(self.checkpoint()), self._bundle, "int8")
        return cached(figures, functools.partial(cost_of, command))

    def gguf_file(self, engine: str) -> Path:
        path = self._home / ("Q8_0.gguf" if engine == LLAMA else f"Q8_0-{engine}.gguf")
        if not path.exists():
            exports.convert_with_llama_cpp(self._arguments.llama_converter, self.checkpoint(), path, engine)
        return path

    def contestants(self, context: int) -> dict[str, Contestant]:
        """We, and each peer that runs this architecture in each of its settings."""
        arguments = self._arguments
        found = {OURS: Contestant(OURS, self._bundle, {"options": {"drafter": "none", "ignore_eos": True}})}
        if LLAMA in arguments.peers:
            found |= exports.llama_settings(arguments, self.gguf_file(LLAMA), context)
        if arguments.ik_llama and self._config["model_type"] not in _IK_LLAMA_LACKS:
            found[IK_LLAMA] = exports.ik_llama(arguments, self.gguf_file(IK_LLAMA), context)
        return found


def _time_prefill(run: Run, model: _RandomModel) -> list[Round]:
    # Each draws two tokens, since ik_llama.cpp's program cannot stop after one.
    requests = [_random_request(run.arguments.long_prompt, answer_length=2, seed=seed) for seed in (1, 2)]
    jobs = [{"requests": [request]} for request in requests]
    contestants = model.contestants(context_for(requests))
    return checked(run.take_turns(f"{model.name}, prefill", contestants, "generate", jobs), OURS)


def _time_decoding(run: Run, model: _RandomModel, length: int) -> list[Round]:
    """The turns begin below `length` cached tokens, and end as far above it."""
    arguments = run.arguments
    title = f"{model.name}, {length:,} cached"
    steps = arguments.count * arguments.max_tokens
    request = _random_request(length - _half_of_answer(arguments), answer_length=1 + steps, seed=0)
    contestants = model.contestants(context_for([request]))
    ik_llama = contestants.pop(IK_LLAMA, None)
    job = {"prompt": request["tokens"], "steps": arguments.max_tokens}
    if not arguments.rounds:
        for contestant in contestants.values():
            if contestant.engine == LLAMA:
                with Worker(contestant, arguments.threads) as worker:
                    worker.call("decode_further", job)

    last_call = (OURS, "time_trees", {"count": _TREE_TURNS})
    rounds = run.take_turns(title, contestants, "decode_further", [job] * arguments.count, last_call=last_call)
    if ik_llama:  # its program cannot pause, so it has one long turn
        alone = run.take_turns(f"{title}, {IK_LLAMA}", {IK_LLAMA: ik_llama}, "generate", [{"requests": [request]}])
        rounds = [others | own for others, own in zip(rounds, alone, strict=True)]
    return rounds


def _half_of_answer(arguments: argparse.Namespace) -> int:
    return arguments.count * arguments.max_tokens // 2


def _random_request(length: int, answer_length: int, seed: int) -> Request:
    tokens = np.random.default_rng(seed).integers(*_TOKEN_IDS, length).tolist()
    return Request(tokens=tokens, text="", answer_length=answer_length)


def _speed_row(task: str, rounds: list[Round], tokens: str, seconds: str) -> Row:
    best = best_settings(rounds, seconds)
    speeds = {engine: median(rounds, label, tokens, per=seconds) for engine, label in best.items()}
    ours = speeds.pop(OURS)
    row = {"Task": f"{task}, tokens/s", "Ours": number(ours)}
    for peer, speed in speeds.items():
        row |= {peer: number(speed), f"Over {peer}": f"{ours / speed:.2f}×"}
    return row
