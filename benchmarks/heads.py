"""The benchmarks of heads: what one gains over another, what one learns from traffic, and what each pays in speed."""

import argparse
import contextlib
import functools
import json
import random
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from tqdm import tqdm

import litert_executor as lx
from benchmarks import exports, prompts
from benchmarks.harness import Benchmark, Record, Row, Run
from litert_executor.store import storage

_SUPPORT_DESK = "You work at the support desk of a bicycle shop. Answer the customer's message politely and briefly."
_CUSTOMERS = ("Ada", "Bruno", "Carmen", "Dev", "Eun-ji", "Femi", "Greta", "Hugo", "Ines", "Jonas", "Kiri", "Lena")
_ITEMS = ("helmet", "saddle", "front light", "lock", "pump", "chain", "pannier", "child seat", "rear wheel", "jacket")
_TROUBLES = (
    "has not arrived, though it was due {days} days ago",
    "came in the wrong size",
    "stopped working after {days} days",
    "was charged to my card twice",
    "arrived with a crack in it",
    "does not fit my bike",
    "is another colour than in the picture",
    "came without its screws",
)
_WISHES = ("Can I have a refund?", "Please send a new one.", "What should I do?", "Can I bring it to the shop?", "")


class Heads(Benchmark):
    """Tokens per pass of "auto", isolated and greedy, with each of some heads. The first is the baseline.

    --bundle must have the --widths.
    """

    flags: ClassVar = {
        "prompts": None,
        "count": 24,
        "characters": 4000,
        "max_tokens": 128,
        "heads": None,
        "widths": [4],
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        texts = prompts.questions(arguments)

        def measure(head: Path) -> dict[str, float]:
            with _with_head(run, head) as llm:
                ways = {str(width): {"width": width, "isolated": True} for width in arguments.widths}
                return _tokens_per_pass(llm, texts, ways, arguments)

        return {
            head.stem: run.step(storage.file_checksum(head), functools.partial(measure, head))
            for head in arguments.heads
        }

    def rows(self, record: Record) -> list[Row]:
        before, *_, after = record.samples.values()
        return [
            {
                "Prompts": str(record.settings["count"]),
                "Width": width,
                "Head of 0.4": f"{before[width]:.2f}",
                "Shipped head": f"{after[width]:.2f}",
                "Ratio": f"{after[width] / before[width]:.2f}×",
            }
            for width in before
        ]


class Learning(Benchmark):
    """Tokens per pass at width 4 on messages to a shop's support desk, before and after the shipped head learns some.

    The messages are made from a few parts. No message that is measured has both the item and the trouble of one that
    was trained on. --prompts show what the head forgets.
    """

    flags: ClassVar = {"prompts": None, "count": 24, "characters": 4000, "max_tokens": 128, "minutes": [10.0]}
    _TRAINING_MESSAGES = 160
    _WAYS: ClassVar[dict[str, dict[str, Any]]] = {
        '`"mtp"`': {"drafter": "mtp", "width": 4},
        '`"auto"`, isolated': {"isolated": True, "width": 4},
        '`"auto"`': {"width": 4},
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        training, held_out = _support_messages(self._TRAINING_MESSAGES, arguments.count)
        run.folder.mkdir(parents=True, exist_ok=True)
        messages = run.folder / "messages.jsonl"
        answers = run.folder / "answers.jsonl"
        messages.write_text("".join(json.dumps({"messages": one}) + "\n" for one in training))
        bundle = exports.our_bundle(arguments)
        _run(arguments, "generate", bundle, "--batch", messages, "-o", answers, "--max-tokens", arguments.max_tokens)

        def measure(minutes: float) -> dict[str, float]:
            head = run.folder / f"{minutes:g}.safetensors" if minutes else Path(arguments.model)
            if minutes and not head.exists():
                _run(arguments, "train-drafter", arguments.model, "--from", answers, "-o", head, "--minutes", minutes)
            with _with_head(run, head) as llm:
                rates = _tokens_per_pass(llm, held_out, self._WAYS, arguments)
                other = {'`"mtp"` on other prompts': self._WAYS['`"mtp"`']}
                return rates | _tokens_per_pass(llm, prompts.questions(arguments), other, arguments)

        return {
            f"{minutes:g}": run.step(f"{minutes:g} minutes", functools.partial(measure, minutes))
            for minutes in (0.0, *arguments.minutes)
        }

    def rows(self, record: Record) -> list[Row]:
        return [
            {"Minutes of training": minutes} | {title: f"{rate:.2f}" for title, rate in rates.items()}
            for minutes, rates in record.samples.items()
        ]


class Imported(Benchmark):
    """What the drafter in each of --bundles gains over plain decoding, as `litert-executor bench` measures it."""

    model_flags: ClassVar = {}
    flags: ClassVar = {"bundles": [], "max_tokens": 64}

    def subject(self, arguments: argparse.Namespace) -> str:
        return "Several models"

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments

        def bench(bundle: Path) -> dict[str, Any]:
            figures = {}
            for drafter in ("mtp", "auto"):
                flags = ["--drafter", drafter, "--isolated", "--max-tokens", arguments.max_tokens, "--json"]
                report = json.loads(_run(arguments, "bench", bundle, *flags))
                own = report["overall"][drafter]
                figures[drafter] = {name: own[name] for name in ("speedup", "tokens_per_pass", "draft_share")}
            return figures | report["head"] | {"model": Path(lx.Bundle.open(bundle).manifest().source).name}

        return {path.stem: run.step(str(path), functools.partial(bench, path)) for path in arguments.bundles}

    def rows(self, record: Record) -> list[Row]:
        return [
            {
                "Main model": one["model"],
                "Drafter": one["kind"],
                "MB": f"{one['bytes'] / 1e6:.0f}",
                '`"mtp"`: tokens per pass': f"{one['mtp']['tokens_per_pass']:.2f}",
                '`"mtp"`: speed': f"{one['mtp']['speedup']:.2f}×",
                '`"auto"`: speed': f"{one['auto']['speedup']:.2f}×",
                '`"auto"`: time in the drafter': f"{one['auto']['draft_share']:.0%}",
            }
            for one in record.samples.values()
        ]


def _support_messages(training_count: int, held_out_count: int) -> tuple[list[Any], list[Any]]:
    rng = random.Random(0)
    cases = [(item, trouble) for item in _ITEMS for trouble in _TROUBLES]
    rng.shuffle(cases)

    def chat(item: str, trouble: str) -> list[dict[str, str]]:
        what = f"The {item} of order {rng.randint(10_000, 99_999)} {trouble.format(days=rng.randint(2, 20))}."
        text = f"Hello, this is {rng.choice(_CUSTOMERS)}. {what} {rng.choice(_WISHES)}".strip()
        return [{"role": "system", "content": _SUPPORT_DESK}, {"role": "user", "content": text}]

    split = len(cases) * 3 // 4
    training = [chat(*case) for case in rng.choices(cases[:split], k=training_count)]
    return training, [chat(*case) for case in rng.choices(cases[split:], k=held_out_count)]


def _run(arguments: argparse.Namespace, *words: object) -> str:
    """Runs one of our commands, and returns its output. `generate --batch` and `train-drafter` resume."""
    command = [sys.executable, "-m", "litert_executor", *map(str, words), "--threads", str(arguments.threads)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@contextlib.contextmanager
def _with_head(run: Run, head: Path) -> Iterator[lx.Model]:
    run.folder.mkdir(parents=True, exist_ok=True)
    bundle = lx.convert(exports.our_bundle(run.arguments), run.folder / "with-head.litertlm", mtp=head)
    with lx.load(bundle, threads=run.arguments.threads) as llm:
        yield llm
    bundle.unlink()


def _tokens_per_pass(
    llm: lx.Model, texts: Sequence[Any], ways: dict[str, dict[str, Any]], arguments: argparse.Namespace
) -> dict[str, float]:
    """For each way to decode. They take turns on each text, so that it is prefilled once."""
    tokens = dict.fromkeys(ways, 0)
    passes = dict.fromkeys(ways, 0)
    for text in tqdm(texts, "Decoding"):
        for way, options in ways.items():
            stats = llm.generate(text, max_tokens=arguments.max_tokens, **options).stats
            tokens[way] += stats.decode_tokens
            passes[way] += stats.decode_passes
    return {way: tokens[way] / passes[way] for way in ways}
