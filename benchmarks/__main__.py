"""Runs a benchmark and records its result as JSON, or makes the manual's tables from those records."""

import argparse
import datetime
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import litert_executor as lx
from benchmarks import (
    arm,
    contention,
    conversion,
    drafting,
    heads,
    hybrids,
    images,
    npu,
    quantized_sources,
    same_file,
    speed,
    tables,
)
from benchmarks.harness import Benchmark, Record, Run, hardware, release
from benchmarks.worker import LITERT_LM, LLAMA, OPENVINO, ROOT

_KINDS: list[type[Benchmark]] = [
    speed.Decoding,
    speed.Documents,
    speed.Batching,
    speed.Conversations,
    speed.Passes,
    speed.Structured,
    hybrids.Hybrids,
    same_file.SameFile,
    same_file.Gemma4,
    images.Images,
    contention.Contention,
    drafting.Drafters,
    drafting.Training,
    heads.Heads,
    heads.Learning,
    heads.Imported,
    drafting.Blend,
    conversion.Quantization,
    conversion.Conversion,
    npu.Compiled,
    npu.Traffic,
    npu.Accuracy,
    quantized_sources.Gguf,
    arm.Arm,
]
BENCHMARKS = {kind.__name__.lower(): kind() for kind in _KINDS}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def _existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text)


_NUMBER: dict[str, Any] = {"type": _positive, "metavar": "N"}
FLAGS: dict[str, dict[str, Any]] = {
    "model": {"help": "a hub name or a checkpoint's folder"},
    "quantize": {"choices": ["int8", "int4"], "help": "of our bundle; llama.cpp gets Q8_0 or Q4_0"},
    "bundle": {"type": _existing, "metavar": "BUNDLE", "help": "of that model, in place of its default conversion"},
    "threads": _NUMBER | {"help": "for every engine"},
    "rounds": {"type": int, "metavar": "N", "help": "0 only prepares the files and the caches"},
    "prompts": {"type": _existing, "metavar": "PROMPTS", "help": "JSON lines in Spec-Bench's format"},
    "count": _NUMBER | {"help": "of prompts"},
    "characters": _NUMBER | {"help": "leave out longer prompts"},
    "max_tokens": _NUMBER | {"help": "of an answer"},
    "lengths": _NUMBER | {"nargs": "+", "help": "in tokens"},
    "long_prompt": _NUMBER | {"help": "in tokens"},
    "peers": {"nargs": "*", "choices": [LLAMA, LITERT_LM, OPENVINO], "help": "the engines to compare with"},
    "ik_llama": {"type": _existing, "metavar": "PROGRAM", "help": "ik_llama.cpp's llama-batched-bench, as a peer"},
    "llama_converter": {"type": _existing, "metavar": "SCRIPT", "help": "llama.cpp's convert_hf_to_gguf.py"},
    "geometries": {"nargs": "+", "metavar": "NAME", "help": "of the random models; a JSON config gives another"},
    "tokenizer": {"metavar": "MODEL", "help": "whose tokenizer the random models get"},
    "flash_attention": {"choices": ["on", "off", "both"], "help": "in llama.cpp; of both, the faster counts"},
    "lookup": _NUMBER | {"nargs": 2, "help": "the length of a match and the most drafts, in the peers' prompt lookup"},
    "drafters": {"nargs": "*", "metavar": "NAME", "help": "to measure too"},
    "temperatures": {"nargs": "+", "type": float, "metavar": "T", "help": "to sample at"},
    "baseline": {"type": _existing, "metavar": "CHECKOUT", "help": "of an earlier release, with its kernels built"},
    "alone": _NUMBER | {"help": "of the prompts that are compared with --baseline"},
    "conversations": _NUMBER | {"help": "to keep open"},
    "prefix_cache_mb": _NUMBER | {"help": "for those conversations"},
    "minutes": {"nargs": "+", "type": float, "metavar": "N", "help": "of each training run"},
    "starts": {"nargs": "+", "metavar": "HEAD", "help": "values of train-drafter's --from, or `nothing`"},
    "heads": {"type": _existing, "nargs": "+", "metavar": "HEAD", "required": True, "help": "two files of heads"},
    "widths": _NUMBER | {"nargs": "+", "help": "of the verify passes"},
    "compiled": {"type": _existing, "nargs": "+", "required": True, "help": "bundles for Qualcomm's chips"},
    "at_once": _NUMBER | {"help": "requests in a batch, for one more row; 1 leaves that out"},
    "in_litert_lm": {"type": _existing, "metavar": "BUNDLE", "help": "with the same head, for LiteRT-LM to decode"},
    "plain": {"nargs": "*", "choices": ["logits", "widths"], "help": "what to compare in the plain graphs too"},
    "ggufs": {"type": _existing, "nargs": "+", "metavar": "GGUF", "required": True, "help": "files of --model"},
    "bundles": {"type": _existing, "nargs": "*", "metavar": "BUNDLE", "help": "to compare, such as a16w8"},
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    if arguments.name == "tables":
        records = tables.read_records(tables.RESULTS)
        for page in tables.PAGES:
            page.write_text(tables.filled(page.read_text(), BENCHMARKS, records))
        return

    benchmark = BENCHMARKS[arguments.name]
    defaults = _defaults(benchmark)
    settings = {name: getattr(arguments, name) for name in defaults}
    # More rounds of the same run add to those that it has.
    run = Run(arguments, {name: value for name, value in settings.items() if name != "rounds"})
    samples = benchmark.measure(run)
    if settings.get("rounds", 1) < 1:
        return

    record = Record(
        benchmark=arguments.name,
        model=benchmark.subject(arguments),
        release=release(lx.__version__, ROOT),
        hardware=hardware(arguments.threads),
        command=_command(arguments.name, settings, defaults),
        date=datetime.date.today().isoformat(),
        settings={name: _without_folders(value) for name, value in settings.items()},
        versions=run.versions,
        samples=samples,
    )
    print(f"Wrote {record.write(arguments.results)}.", file=sys.stderr)
    print(tables.captioned_table(BENCHMARKS, [record]))


def _defaults(benchmark: Benchmark) -> dict[str, Any]:
    """The flags of a benchmark that its record keeps."""
    return benchmark.model_flags | {"threads": len(os.sched_getaffinity(0))} | benchmark.flags


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="name", metavar="NAME", required=True)
    for name, benchmark in BENCHMARKS.items():
        summary = benchmark.__doc__.splitlines()[0] if benchmark.__doc__ else None
        command = commands.add_parser(
            name, help=summary, description=benchmark.__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        for flag, default in _defaults(benchmark).items():
            command.add_argument(_spelled(flag), default=default, **FLAGS[flag])
        command.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for models and steps")
        command.add_argument("--results", type=Path, default=tables.RESULTS, help="the folder for the record")
        command.add_argument("--again", action="store_true", help="measure anew what an earlier run has finished")
    commands.add_parser("tables", help="Rewrite the tables of the README and of docs/performance.md.")
    return parser


def _command(name: str, settings: dict[str, Any], defaults: dict[str, Any]) -> str:
    """The command that repeats a run."""
    words = ["python", "-m", "benchmarks", name]
    for flag, value in settings.items():
        if value != defaults[flag]:
            values = value if isinstance(value, list) else [value]
            words += [_spelled(flag), *(str(_without_folders(one)) for one in values)]
    return shlex.join(words)


def _without_folders(value: Any) -> Any:
    """A record names a file, but not where it lay."""
    if isinstance(value, list):
        return [_without_folders(one) for one in value]
    if isinstance(value, Path) or (isinstance(value, str) and Path(value).exists()):
        return Path(value).resolve().name
    return value


def _spelled(flag: str) -> str:
    return "--" + flag.replace("_", "-")


if __name__ == "__main__":
    main()
