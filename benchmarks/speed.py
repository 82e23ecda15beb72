"""The benchmarks of speed and memory on the CPU."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import litert_executor as lx
from benchmarks import exports, prompts
from benchmarks.harness import Benchmark, Record, Round, Row, Run, median
from benchmarks.worker import LLAMA, OURS, PEERS, Contestant, Request
from litert_executor.bundle import contract

PEER_FLAGS: dict[str, Any] = {"peers": [LLAMA], "ik_llama": None, "flash_attention": "both"}
_CONTEXT_STEP = 256
_SHORT_CONTEXT = 2048
_AT_ONCE = "at once"
_ONE_BY_ONE = "one by one"
_BASELINE = "baseline"
_MIXED_REQUESTS = 9
_MIXED_TOKENS = 12

_NOTES = [
    "Maria Lopez, 34, is a nurse in Seville. Her email is maria@example.com, and she does not own a car.",
    "Tom Baker is a 58-year-old baker from Leeds who drives a van. Write to tom@example.org.",
    "Yuki Sato (yuki@example.net) teaches in Osaka, is 41, and has a small car.",
    "From Lagos comes Ade Bello, an engineer of 27 without a car: ade@example.com.",
]
_FIELDS: dict[str, Any] = {
    **{name: {"type": "string", "maxLength": 40} for name in ("full_name", "occupation", "home_city", "email_address")},
    "age_in_years": {"type": "integer", "minimum": 0, "maximum": 130},
    "owns_a_car": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}


class Decoding(Benchmark):
    """Decoding speed on short prompts with each drafter, and prefill speed, beside the peers."""

    flags: ClassVar = PEER_FLAGS | {
        "lookup": [3, 3],
        "drafters": ["context", "lookahead", "mtp"],
        "prompts": None,
        "count": 12,
        "characters": 400,
        "max_tokens": 96,
        "long_prompt": 384,
        "rounds": 3,
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        requests = prompts.requests(arguments, prompts.question_tokens(arguments))
        context = max(context_for(requests), _SHORT_CONTEXT)
        contestants = exports.peers(arguments, context) | _drafters(arguments, ["none", *arguments.drafters, "auto"])
        rounds = run.take_turns("Decoding", contestants, "generate", _one_each(requests))

        # Each draws two tokens, since ik_llama.cpp's program cannot stop after one.
        documents = prompts.requests(arguments, prompts.document_tokens(arguments, arguments.long_prompt, 2))
        jobs = _one_each([{**request, "answer_length": 2} for request in documents])
        prefilling = {label: one for label, one in contestants.items() if one.engine != OURS or label == "none"}
        return {
            "rounds": checked(rounds, "none"),
            "prefill": checked(run.take_turns("Prefill", prefilling, "generate", jobs), "none"),
            "bandwidth": run.take_turns(
                "Bandwidth", {OURS: _ours(arguments)}, "time_bandwidth", [{}] * arguments.count
            ),
            "weight_bytes": lx.Bundle.open(exports.our_bundle(arguments)).sections[contract.MAIN].size,
        }

    def rows(self, record: Record) -> list[Row]:
        samples = record.samples
        speeds = self._speeds(record)
        peers = {peer: speeds.pop(peer) for peer in PEERS if peer in speeds}
        rows = [_beside_peers(f"Decoding, {_title(drafter)}", speed, peers) for drafter, speed in speeds.items()]
        for row, drafter in zip(rows, speeds, strict=True):
            row["Tokens per pass"] = number(median(samples["rounds"], drafter, "decode_tokens", per="decode_passes"))
        bandwidth = median(samples["bandwidth"], OURS, "bandwidth", per="turns")
        share = median(samples["bandwidth"], OURS, "speed", per="bandwidth") * samples["weight_bytes"]
        rows[0]["Share of the bandwidth"] = f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s"

        prefill = samples["prefill"]
        best = best_settings(prefill, "prefill_seconds")
        speeds = {
            engine: median(prefill, label, "prompt_tokens", per="prefill_seconds") for engine, label in best.items()
        }
        return [*rows, _beside_peers(f"Prefill of {record.settings['long_prompt']}", speeds.pop("none"), speeds)]

    def headlines(self, record: Record) -> dict[str, str]:
        speeds = self._speeds(record)
        rivals = {peer: speeds[peer] for peer in PEERS if peer in speeds} | {"without drafts": speeds["none"]}
        return {f"Decoding {record.model}": f"{speeds['auto']:.0f} tokens/s: {_as_fast_as(speeds['auto'], rivals)}"}

    @staticmethod
    def _speeds(record: Record) -> dict[str, float]:
        rounds = record.samples["rounds"]
        best = best_settings(rounds, "decode_seconds")
        return {engine: median(rounds, label, "decode_tokens", per="decode_seconds") for engine, label in best.items()}


class Documents(Benchmark):
    """Prefill, decoding, memory and the whole answer's time on long prompts, beside the peers."""

    flags: ClassVar = PEER_FLAGS | {
        "lookup": [3, 3],
        "drafters": [],
        "lengths": [4000],
        "prompts": None,
        "count": 1,
        "max_tokens": 128,
        "rounds": 3,
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        samples = {}
        for length in arguments.lengths:
            requests = prompts.requests(arguments, prompts.document_tokens(arguments, length, arguments.count))
            peers = exports.peers(arguments, context_for(requests))
            contestants = peers | _drafters(arguments, [*arguments.drafters, "auto"])
            rounds = run.take_turns(f"{length:,} tokens", contestants, "generate", _one_each(requests))
            samples[f"{length:,}"] = checked(rounds, "auto")
        return samples

    def rows(self, record: Record) -> list[Row]:
        count = record.settings["count"]
        return [
            {
                "Tokens of prompt and answer": f"{length} + {median(rounds, label, 'answer_tokens') / count:.0f}",
                "Engine": _title(engine),
                "Prefill, tokens/s": number(median(rounds, label, "prompt_tokens", per="prefill_seconds")),
                "Decoding, tokens/s": number(median(rounds, label, "decode_tokens", per="decode_seconds")),
                "Whole answer, s": number(median(rounds, label, "seconds") / count),
                "Peak memory, MB": number(median(rounds, label, "peak_bytes") / 1e6),
            }
            for length, rounds in record.samples.items()
            for engine, label in best_settings(rounds, "seconds").items()
        ]

    def headlines(self, record: Record) -> dict[str, str]:
        length, rounds = list(record.samples.items())[-1]
        best = best_settings(rounds, "seconds")
        seconds = {
            engine: median(rounds, label, "seconds") / record.settings["count"] for engine, label in best.items()
        }
        figure = f"{seconds['auto']:.1f} s"
        rivals = {peer: 1 / seconds[peer] for peer in PEERS if peer in seconds}
        if rivals:
            figure += f": {_as_fast_as(1 / seconds['auto'], rivals)}"
        return {f"A whole answer of {record.model} to a {length}-token document, prefill included": figure}


class Batching(Benchmark):
    """Many requests at once, beside the same one by one, the peers' batches and an earlier release."""

    flags: ClassVar = PEER_FLAGS | {
        "baseline": None,
        "prompts": None,
        "count": 16,
        "characters": 200,
        "max_tokens": 64,
        "alone": 6,
        "long_prompt": 2000,
        "rounds": 3,
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        if set(arguments.peers) - {LLAMA}:
            sys.exit(f"Of --peers, only {LLAMA} runs batches here.")
        requests = prompts.requests(arguments, prompts.question_tokens(arguments))
        ours = _ours(arguments)
        contestants = {_AT_ONCE: _ours(arguments, is_batched=True), _ONE_BY_ONE: ours}
        contestants |= exports.peers(arguments, context_for(requests), sequences=len(requests))
        rounds = run.take_turns("Batches", contestants, "generate", [{"requests": requests}])
        are_equal = [
            together == alone
            for played in rounds
            for together, alone in zip(played[_AT_ONCE]["answers"], played[_ONE_BY_ONE]["answers"], strict=True)
        ]
        samples: dict[str, Any] = {"batches": checked(rounds, _ONE_BY_ONE)}
        samples["greedy"] = {"requests": len(are_equal), "equal": sum(are_equal)}

        releases = {OURS: ours}
        if arguments.baseline:
            releases[_BASELINE] = _baseline(arguments, ours)
            rounds = run.take_turns("Alone", releases, "generate", _one_each(requests[: arguments.alone]))
            samples["alone"] = checked(rounds, OURS)

        (long_prompt,) = prompts.document_tokens(arguments, arguments.long_prompt)
        job: dict[str, Any] = {"long_prompt": long_prompt}
        samples["pause"] = run.take_turns("Pausing a stream", releases, "pause_stream", [job], most_rounds=1)

        shortest = sorted((request["tokens"] for request in requests), key=len)[:_MIXED_REQUESTS]
        job = {"prompts": shortest, "max_tokens": _MIXED_TOKENS}
        samples["mixed"] = run.take_turns("Mixed requests", {OURS: ours}, "mix_requests", [job], most_rounds=1)
        return samples

    def rows(self, record: Record) -> list[Row]:
        samples = record.samples
        release = f"Release {record.versions.get(_BASELINE)}"
        rows = []

        speeds = self._speeds(record)
        count = record.settings["count"]
        prompt = median(samples["batches"], _AT_ONCE, "prompt_tokens") / count
        answer = median(samples["batches"], _AT_ONCE, "answer_tokens") / count
        title = f"{count} requests at once, of {prompt:.0f} prompt and {answer:.0f} answer tokens on average, tokens/s"
        for rival, speed in self._rivals(speeds).items():
            rows.append(_comparison(title, speeds[_AT_ONCE], rival, speed))

        if "alone" in samples:
            ours, theirs = (median(samples["alone"], one, "answer_tokens", per="seconds") for one in (OURS, _BASELINE))
            rows.append(_comparison("One request alone, tokens/s", ours, release, theirs))

        pauses = {label: 1e3 * figures["pause_seconds"] for label, figures in samples["pause"][0].items()}
        title = f"A stream's longest pause while a {record.settings['long_prompt']:,}-token prompt is read, ms"
        rows.append(_comparison(title, pauses[OURS], release, pauses.get(_BASELINE)))

        mixed = samples["mixed"][0][OURS]
        for kind, counts in (("Greedy", samples["greedy"]), ("Seeded, constrained and cancelled", mixed)):
            title = f"{kind} answers that equal those alone"
            rows.append({"Figure": title, "Ours": f"{counts['equal']} of {counts['requests']}"})
        return rows

    def headlines(self, record: Record) -> dict[str, str]:
        speeds = self._speeds(record)
        title = f"{record.settings['count']} requests at once to {record.model}, prefill included"
        return {title: f"{speeds[_AT_ONCE]:.0f} tokens/s: {_as_fast_as(speeds[_AT_ONCE], self._rivals(speeds))}"}

    @staticmethod
    def _speeds(record: Record) -> dict[str, float]:
        rounds = record.samples["batches"]
        best = best_settings(rounds, "seconds")
        return {engine: median(rounds, label, "answer_tokens", per="seconds") for engine, label in best.items()}

    @staticmethod
    def _rivals(speeds: dict[str, float]) -> dict[str, float]:
        batches = {f"{peer}'s batch": speeds[peer] for peer in PEERS if peer in speeds}
        return {_ONE_BY_ONE: speeds[_ONE_BY_ONE]} | batches


class Conversations(Benchmark):
    """Load time, the time to a turn's first token, and the memory of many open conversations."""

    flags: ClassVar = {"long_prompt": 1500, "conversations": 200, "prefix_cache_mb": 100, "rounds": 3}

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        job = {"history_tokens": arguments.long_prompt}
        turns = run.take_turns("Turns", {OURS: _ours(arguments)}, "time_turns", [job])
        limited = {OURS: _ours(arguments, prefix_cache_mb=arguments.prefix_cache_mb)}
        job = {"count": arguments.conversations}
        return {"turns": turns, "memory": run.take_turns("Memory", limited, "hold_conversations", [job], most_rounds=1)}

    def rows(self, record: Record) -> list[Row]:
        settings = record.settings
        times = {
            "load_seconds": "A warm load",
            "cold_seconds": f"From `send` to the first token, after {settings['long_prompt']:,} uncached tokens",
            "next_seconds": "The same in the next turn",
            "switched_seconds": "The same after another conversation's turn",
            "restored_seconds": "The same after `restore` into a model just loaded, which is included",
        }
        many = f"{settings['conversations']} open conversations with `prefix_cache_mb={settings['prefix_cache_mb']}`"
        sizes = {
            "added_bytes": f"The most memory that {many} add",
            "left_bytes": "What is left of that once they are closed",
            "peak_bytes": "The peak of that whole process, with the weights",
        }
        cells = {title: f"{1e3 * median(record.samples['turns'], OURS, key):,.0f} ms" for key, title in times.items()}
        cells |= {title: f"{median(record.samples['memory'], OURS, key) / 1e6:,.0f} MB" for key, title in sizes.items()}
        return [{"Figure": title, "Value": cell} for title, cell in cells.items()]


class Passes(Benchmark):
    """What a pass costs by its rows and the cached tokens, with fused attention and in the bundle's plain graphs."""

    flags: ClassVar = {"lengths": [300, 2000], "rounds": 3}

    def measure(self, run: Run) -> dict[str, Any]:
        ways = {"Fused attention": _ours(run.arguments), "Plain graphs": _ours(run.arguments, has_plain_graphs=True)}
        return {
            f"{length:,}": run.take_turns(f"{length:,} cached", ways, "time_passes", [{"cached_tokens": length}])
            for length in run.arguments.lengths
        }

    def rows(self, record: Record) -> list[Row]:
        unit = median(next(iter(record.samples.values())), "Fused attention", "1")
        rows = []
        for length, rounds in record.samples.items():
            for way, figures in rounds[0].items():
                widths = filter(str.isdigit, figures)
                costs = {f"Width {width}": number(median(rounds, way, width) / unit) for width in widths}
                rows.append({"Graphs": way, "Cached tokens": length} | costs)
        return rows


class Structured(Benchmark):
    """Decoding speed under a JSON schema, beside free text."""

    flags: ClassVar = {"max_tokens": 128, "rounds": 3}

    def measure(self, run: Run) -> dict[str, Any]:
        contestants = {}
        for drafter in ("none", "auto"):
            options = {"drafter": drafter, "isolated": True}
            contestants[f"{drafter}: free"] = _ours(run.arguments, options=options)
            contestants[f"{drafter}: schema"] = _ours(run.arguments, options=options | {"json_schema": _SCHEMA})
        texts = [f"{note}\n\nGive this person's details as JSON." for note in _NOTES]
        jobs = [{"prompts": [text], "max_tokens": run.arguments.max_tokens} for text in texts]
        return {"rounds": _without_tokens(run.take_turns("Records", contestants, "answer", jobs))}

    def rows(self, record: Record) -> list[Row]:
        def decoded(drafter: str, form: str, per: str) -> float:
            return median(record.samples["rounds"], f"{drafter}: {form}", "decode_tokens", per=per)

        rows = []
        for drafter in ("none", "auto"):
            ratio = decoded(drafter, "schema", "decode_seconds") / decoded(drafter, "free", "decode_seconds")
            row = {"Drafter": _title(drafter), "Speed with the schema, over free text": f"{ratio:.2f}×"}
            row["Tokens per pass in free text"] = number(decoded(drafter, "free", "decode_passes"))
            row["With the schema"] = number(decoded(drafter, "schema", "decode_passes"))
            rows.append(row)
        return rows


def _ours(arguments: argparse.Namespace, **settings: Any) -> Contestant:
    return Contestant(OURS, exports.our_bundle(arguments), settings)


def _drafters(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Contestant]:
    return {name: _ours(arguments, options={"drafter": name}) for name in names}


def _baseline(arguments: argparse.Namespace, ours: Contestant) -> Contestant:
    """An earlier release on the same bundle. Its cache folder is its own, so neither evicts the other's graphs."""
    if not (arguments.baseline / "litert_executor").is_dir():
        sys.exit(f"--baseline must be a checkout of this project, but {arguments.baseline} has no litert_executor/.")
    cache = str((arguments.folder / "baseline-cache").absolute())
    return dataclasses.replace(ours, checkout=arguments.baseline, environment={"LITERT_EXECUTOR_CACHE": cache})


def _one_each(requests: Sequence[Request]) -> list[dict[str, Any]]:
    return [{"requests": [request]} for request in requests]


def context_for(requests: Sequence[Request]) -> int:
    """The peers take memory for their whole context, so they get no more than the requests need."""
    longest = max(len(request["tokens"]) + request["answer_length"] for request in requests)
    return _CONTEXT_STEP * math.ceil((longest + 1) / _CONTEXT_STEP)


def checked(rounds: list[Round], ours: str) -> list[Round]:
    """The rounds without their tokens, if every contestant read the same prompts with the same model."""
    for played in rounds:
        expected = played[ours]
        for label, figures in played.items():
            if figures["prompt_tokens"] != expected["prompt_tokens"]:
                sys.exit(f"{label} read {figures['prompt_tokens']} tokens and we {expected['prompt_tokens']}: unfair.")
            if "first_tokens" in figures and len(expected["answers"]) >= 4:  # fewer may all be near ties
                pairs = zip(figures["first_tokens"], expected["answers"], strict=True)
                agreed = sum([token] == answer[:1] for token, answer in pairs)
                if agreed < len(expected["answers"]) / 2:
                    sys.exit(f"{label} begins only {agreed} answers as we do, so its export must be wrong.")
    return _without_tokens(rounds)


def _without_tokens(rounds: list[Round]) -> list[Round]:
    """A record holds no text, since the prompts may not be ours to publish."""
    for played in rounds:
        for figures in played.values():
            figures.pop("answers", None)
            figures.pop("first_tokens", None)
    return rounds


def best_settings(rounds: Sequence[Round], seconds: str) -> dict[str, str]:
    """For each engine, the label of the setting in which it took the least time."""
    labels: dict[str, list[str]] = {}
    for label in rounds[0]:
        labels.setdefault(label.partition(":")[0], []).append(label)
    return {engine: min(own, key=lambda label: median(rounds, label, seconds)) for engine, own in labels.items()}


def _beside_peers(task: str, ours: float, peers: dict[str, float]) -> Row:
    row = {"Task": task, "Ours": number(ours)} | {peer: number(speed) for peer, speed in peers.items()}
    return row | {"Over the better peer": f"{ours / max(peers.values()):.2f}×"} if peers else row


def _comparison(title: str, ours: float, rival: str, theirs: float | None) -> Row:
    row = {"Figure": title, "Ours": number(ours)}
    if theirs is None:
        return row
    return row | {"Against": rival, "Theirs": number(theirs), "Ratio": f"{ours / theirs:.2f}×"}


def _as_fast_as(speed: float, rivals: dict[str, float]) -> str:
    first, *others = [f"{speed / theirs:.1f}× as {rival}" for rival, theirs in rivals.items()]
    return ", ".join([first.replace(" as ", " as fast as ", 1), *others])


def _title(engine_or_drafter: str) -> str:
    return engine_or_drafter if engine_or_drafter in PEERS else f'`"{engine_or_drafter}"`'


def number(value: float) -> str:
    """With three significant digits, or all those before the point."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"
