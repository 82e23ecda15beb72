"""Converts one checkpoint for every contestant, and keeps the bundles for later runs."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from converters.source import find_checkpoint
from litert_executor import storage
from litert_executor.cli.prompt_files import BUILT_IN, BenchPrompt, first_of_each, read_prompts

CONTEXT = 2048
OURS, LLAMA, LIGHT = "ours", "llama.cpp", "stock light"
# The exporter's defaults are the best on size and load time; the second is the best that we found on speed. Several
# cache sizes are no option, since stock's CPU executor refuses such a bundle.
STOCK: dict[str, dict[str, object]] = {
    "stock": {"cache_length": CONTEXT},
    "stock tuned": {"cache_length": CONTEXT, "prefill_lengths": [16, 64], "fuse_qkv": True, "fuse_gate_up": True},
}
# The tuned export in the exporter's mode for large models, which needs less memory.
EVERY_STOCK = STOCK | {LIGHT: STOCK["stock tuned"] | {"experimental_lightweight_conversion": True}}
_MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclasses.dataclass(frozen=True)
class Export:
    bundle: Path
    seconds: float
    peak_bytes: int  # of the largest process, with the files that it mapped


def common_arguments(description: str | None, *, prompts: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint or a hub name")
    if prompts:
        parser.add_argument("--prompts", default=str(BUILT_IN), help="JSON lines in Spec-Bench's format")
        parser.add_argument("--limit", type=int, help="run only the first N prompts of each category")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="where bundles are kept")
    return parser


def chosen_prompts(path: str, limit: int | None) -> list[BenchPrompt]:
    """Spec-Bench's chat questions carry MT-Bench's eight category names; they count as one."""
    prompts = read_prompts(path)
    if {prompt.category for prompt in prompts} >= _MT_BENCH:
        prompts = [dataclasses.replace(p, category="chat") if p.category in _MT_BENCH else p for p in prompts]
    return prompts if limit is None else first_of_each(prompts, limit)


def export(name: str, model: str, folder: Path, again: bool = False) -> Export:
    """Each export is a whole process, timed with the checkpoint already on disk."""
    home = folder / f"{Path(model).name}-{storage.short_hash(model)}" / name.replace(" ", "-")
    bundle, record = home / ("model.gguf" if name == LLAMA else "model.litertlm"), home / "costs.json"
    if again or not record.exists():
        checkpoint = str(find_checkpoint(model, on_download=lambda: None))
        home.mkdir(parents=True, exist_ok=True)
        for old in filter(Path.is_file, home.iterdir()):
            old.unlink()
        if name == OURS:
            command = ["litert_executor", "convert", checkpoint, "-o", str(bundle), "--context", str(CONTEXT)]
        elif name == LLAMA:
            command = ["benchmarks.llama_export", checkpoint, str(bundle)]
        else:
            command = ["benchmarks.stock_export", checkpoint, str(home), json.dumps(EVERY_STOCK[name])]
        print(f"Converting for {name}; see {home / 'log.txt'}", file=sys.stderr)
        with (home / "log.txt").open("w") as log:
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log)
            _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(f"The conversion for {name} failed.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        record.write_text(json.dumps([time.perf_counter() - start, peak]))
    return Export(bundle, *json.loads(record.read_text()))
