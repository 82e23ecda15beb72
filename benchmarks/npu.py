"""The benchmarks of bundles for Qualcomm's chips. Their figures are a compiler's and an emulator's, not a chip's."""

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from tqdm import tqdm

import litert_executor as lx
from benchmarks import conversion, exports, prompts
from benchmarks.harness import Benchmark, Record, Row, Run
from benchmarks.metering import Costs, Meter, drafter_of, recipe_of
from litert_executor.bundle import conformance, contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.executor.model_runner import narrowest
from litert_executor.graph.outline import signature_ports

_Counts = dict[str, int]  # of "tokens", "passes", "steps" of the drafter, "bytes", and plain decoding's "plain_bytes"
_PAUSE_SHARE = 0.1  # of a pass's time. LiteRT-LM gives out the tokens of one pass in far less.


class Compiled(Benchmark):
    """The memory traffic of each pass of compiled bundles, by Qualcomm's compiler's own count."""

    flags: ClassVar = {"compiled": None}

    def subject(self, arguments: argparse.Namespace) -> str:
        """A comparison of contexts has a record of its own."""
        contexts = {Costs(path).sizes[-1] for path in arguments.compiled}
        return super().subject(arguments) + (", by context" if len(contexts) > 1 else "")

    def measure(self, run: Run) -> dict[str, Any]:
        bundles = []
        for costs in map(Costs, run.arguments.compiled):
            passes = [
                {"role": shape.role.value, "rows": shape.rows, "slots": shape.slots, **costs.traffic[name]}
                for name, shape in costs.shapes.items()
                if shape.role is not Role.PREFILL
            ]
            bundles.append({"chip": costs.chip, "recipe": costs.recipe, "passes": passes})
        return {"bundles": bundles}

    def rows(self, record: Record) -> list[Row]:
        rows = []
        for bundle in record.samples["bundles"]:
            passes = {Shape(Role(one["role"]), one["rows"], one["slots"]): one for one in bundle["passes"]}
            sizes = sorted({shape.slots for shape in passes})
            for slots in sizes:
                plain = passes[Shape(Role.DECODE, 1, slots)]["moved"]
                row = {"Chip": bundle["chip"], "Bundle": f"{bundle['recipe']}, a context of {sizes[-1]:,}"}
                row |= {"Slots": f"{slots:,}", "One row, MB": f"{plain / 1e6:,.0f}"}
                for shape, counts in passes.items():
                    if shape.slots == slots and shape.role is Role.VERIFY and shape.rows > 4:
                        row[f"{shape.rows} rows over one"] = f"{counts['moved'] / plain:.2f}×"
                    elif shape.slots == slots and shape.role is Role.CHUNK:
                        row[f"Prefill of {shape.rows}, MB a token"] = f"{counts['moved'] / shape.rows / 1e6:.1f}"
                rows.append(row)
        return rows


class Traffic(Benchmark):
    """Memory traffic for each token on a Qualcomm chip, by its compiler's own count.

    --bundle decodes the text on the CPU. It has the drafter and the widest pass of --compiled, in any quantization.
    Each pass and each call of the drafter is charged the bytes that it moves in --compiled. The drafters get those as
    their prices, where on a chip they would have its times.

    Plain decoding is of one request at a time, in the same runtime: LiteRT-LM's always has the largest cache.
    """

    flags: ClassVar = {
        "prompts": None,
        "count": 12,
        "characters": 4000,
        "max_tokens": 128,
        "compiled": None,
        "drafters": ["lookahead"],
        "at_once": 4,
        "in_litert_lm": None,
    }

    def subject(self, arguments: argparse.Namespace) -> str:
        imported = lx.Bundle.open(arguments.compiled[0]).manifest().imported_drafter
        return super().subject(arguments) + (f", {imported['kind']}" if imported else "")

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        samples = {}
        for costs in map(Costs, arguments.compiled):
            if costs.chip in samples:
                sys.exit(f"Two of --compiled are for {costs.chip}. Give one bundle for each chip.")
            ways: dict[str, Callable[[], _Counts]] = {
                f'`"{drafter}"`': functools.partial(_count_traffic, arguments, costs, drafter, 1)
                for drafter in ("auto", *arguments.drafters)
            }
            if arguments.at_once > 1:
                in_batches = functools.partial(_count_traffic, arguments, costs, "auto", arguments.at_once)
                ways[f'`"auto"`, {arguments.at_once} requests at once'] = in_batches
            samples[costs.chip] = {name: run.step(f"{costs.chip}, {name}", count) for name, count in ways.items()}
            if arguments.in_litert_lm:
                shapes = conformance.main_shapes(signature_ports(lx.Bundle.open(arguments.in_litert_lm), contract.MAIN))
                if shapes["verify"].rows != costs.shapes["verify"].rows:
                    sys.exit("--in-litert-lm and --compiled must have the same narrowest width.")
                chain = run.step("LiteRT-LM", functools.partial(_count_litert_lm_passes, arguments))
                samples[costs.chip]["LiteRT-LM's chain"] = _charge_litert_lm(chain, costs)
        return samples

    def rows(self, record: Record) -> list[Row]:
        return [
            {
                "Chip": chip,
                "Drafter": name,
                "Tokens per pass": f"{counts['tokens'] / counts['passes']:.2f}",
                "Calls of the drafter per pass": f"{counts['steps'] / counts['passes']:.2f}",
                "MB a token": f"{counts['bytes'] / counts['tokens'] / 1e6:,.0f}",
                "Plain decoding's over that": f"{counts['plain_bytes'] / counts['bytes']:.2f}×",
            }
            for chip, ways in record.samples.items()
            for name, counts in ways.items()
        ]


def _count_traffic(arguments: argparse.Namespace, costs: Costs, drafter: str, at_once: int) -> _Counts:
    texts = prompts.questions(arguments)
    path = exports.our_bundle(arguments)
    with lx.load(path, threads=arguments.threads) as llm:
        if llm.executor.widths[-1] != max(costs.passes(0)) or drafter_of(lx.Bundle.open(path)) != costs.drafter:
            sys.exit("--bundle and --compiled must have the same widest pass, and the same kind of drafter.")
        meter = Meter(costs)
        with meter.watching(llm.executor.runner):
            for first in tqdm(range(0, len(texts), at_once), drafter):
                batch = texts[first : first + at_once]
                for result in llm.generate_batch(batch, drafter=drafter, max_tokens=arguments.max_tokens):
                    start = len(result.prompt_tokens)
                    lengths = range(start, start + result.stats.decode_tokens)
                    meter.counts["tokens"] += len(lengths)
                    meter.counts["plain_bytes"] += sum(costs.passes(length)[1] for length in lengths)
    return {"steps": 0, **meter.counts}


def _count_litert_lm_passes(arguments: argparse.Namespace) -> _Counts:
    """Decodes in LiteRT-LM's NPU executor, on the CPU. It reports no passes, so this counts its stream's pauses."""
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    settings = {
        "backend": litert_lm.Backend.NPU(litert_dispatch_lib_dir=""),
        "speculative_decoding_config": litert_lm.SpeculativeDecodingConfig(litert_lm.SpeculativeDecodingMode.ON),
    }
    greedy = litert_lm.SamplerConfig(top_k=1)
    gaps: list[float] = []  # before each token but an answer's first
    with litert_lm.Engine(str(arguments.in_litert_lm), **settings) as engine:
        for text in tqdm(prompts.questions(arguments), "LiteRT-LM"):
            with engine.create_conversation(max_output_tokens=arguments.max_tokens, sampler_config=greedy) as chat:
                times = [time.perf_counter() for _ in chat.send_message_async(text)]
            gaps += [later - earlier for earlier, later in itertools.pairwise(times)]
    pause = _PAUSE_SHARE * statistics.quantiles(gaps, n=10)[-1]  # more than a tenth of the gaps are passes
    if sum(pause / 2 < gap < 2 * pause for gap in gaps) > len(gaps) / 50:
        sys.exit("LiteRT-LM's passes cannot be told from its pauses. Run this on a quiet machine.")
    return {"tokens": len(gaps), "passes": sum(gap > pause for gap in gaps)}


def _charge_litert_lm(chain: _Counts, costs: Costs) -> _Counts:
    """It runs one width on the largest cache, after a step of the head for each draft."""
    steps = chain["passes"] * (costs.shapes["verify"].rows - 1)
    moved = {name: counts["moved"] for name, counts in costs.traffic.items()}
    return chain | {
        "steps": steps,
        "bytes": chain["passes"] * moved["verify"] + steps * moved[contract.LITERT_LM_DRAFTER],
        "plain_bytes": chain["tokens"] * moved["decode"],
    }


class Accuracy(Benchmark):
    """The distance from float of a16w8 and a16w4 bundles: on Qualcomm's emulator if compiled, or else on the CPU."""

    flags: ClassVar = {"bundles": [], "prompts": None, "count": 24, "characters": 400, "max_tokens": 64}

    def subject(self, arguments: argparse.Namespace) -> str:
        """The emulator can score only a few prompts, so its runs have a record of their own."""
        is_compiled = any(lx.Bundle.open(path).manifest().soc for path in arguments.bundles)
        return super().subject(arguments) + (", compiled" if is_compiled else "")

    def measure(self, run: Run) -> dict[str, Any]:
        answers = functools.cache(lambda: conversion.float_answers(run.arguments))

        def compare(path: Path) -> dict[str, Any]:
            bundle = lx.Bundle.open(path)
            shapes = conformance.main_shapes(signature_ports(bundle, contract.MAIN))
            sizes = {shape.slots for shape in shapes.values()}
            longest = max(len(answer.prompt) + len(answer.tokens) for answer in answers())
            return conversion.distance(answers(), conversion.our_logits(path, answers())) | {
                "recipe": recipe_of(bundle),
                "chip": bundle.manifest().soc,
                "cache_sizes": sorted(size for size in sizes if size <= narrowest(longest, sizes)),
            }

        return {"bundles": [run.step(str(path), functools.partial(compare, path)) for path in run.arguments.bundles]}

    def rows(self, record: Record) -> list[Row]:
        return [
            {
                "Recipe": figures["recipe"],
                "Runs on": f"The emulator of {figures['chip'].split('-')[1].upper()}" if figures["chip"] else "The CPU",
                "Cache sizes that ran": ", ".join(map(str, figures["cache_sizes"])),
                "Mean KL from float": f"{figures['divergence']:.2g}",
                "Same top token": f"{figures['agreement']:.1%}",
                "Positions": f"{figures['positions']:,}",
            }
            for figures in record.samples["bundles"]
        ]
