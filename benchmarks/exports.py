"""Converts one checkpoint for every contestant, and keeps the results for later runs."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.litert_lm_export import exporter_python
from converters.checkpoint.source import find_checkpoint
from litert_executor.store import storage
from litert_executor.store.prompt_files import BUILT_IN, BenchPrompt, first_of_each, read_prompts

CONTEXT = 2048
OURS, LLAMA, OPENVINO, LIGHT = "ours", "llama.cpp", "OpenVINO", "LiteRT-LM light"
# The exporter's defaults are the best on size and load time; the second is the best that we found on speed. Several
# cache sizes are no option, since LiteRT-LM's CPU executor refuses such a bundle.
LITERT_LM, TUNED = "LiteRT-LM", "LiteRT-LM tuned"
LITERT_LM_RECIPES: dict[str, dict[str, object]] = {
    LITERT_LM: {},
    TUNED: {"prefill_lengths": [16, 64, 256], "fuse_qkv": True, "fuse_gate_up": True},
}
# The tuned export in the exporter's mode for large models, which needs less memory.
EVERY_LITERT_LM_RECIPE = LITERT_LM_RECIPES | {
    LIGHT: LITERT_LM_RECIPES[TUNED] | {"experimental_lightweight_conversion": True}
}
RANDOM_QWEN = "random-Qwen3-0.6B"  # stands among the models
OURS_INT4 = "ours int4"
GGUF_TYPES = {LLAMA: "Q8_0", "llama.cpp Q4_K_M": "Q4_K_M", "llama.cpp Q4_0": "Q4_0"}
_FILES = dict.fromkeys(GGUF_TYPES, "model.gguf") | {OPENVINO: "model"}
_MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclasses.dataclass(frozen=True)
class Export:
    bundle: Path
    seconds: float
    peak_bytes: int  # of all its processes together, apart from mapped files


def common_arguments(description: str | None, *, prompts: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"a checkpoint, a hub name or {RANDOM_QWEN}"
    )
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


def openvino_python(folder: Path) -> Path:
    """Its exporter needs another version of transformers, so it has an environment of its own."""
    if not (python := folder / "openvino" / "bin" / "python").exists():
        sys.exit(f"There is no {python}. docs/performance.md says how to install {OPENVINO} there.")
    return python


def export(name: str, model: str, folder: Path, again: bool = False, context: int = CONTEXT) -> Export:
    """Each export is a whole process, timed with the checkpoint already on disk."""
    label = name.replace(" ", "-") + ("" if name in _FILES else f"-{context}")
    home = folder / f"{Path(model).name}-{storage.short_hash(model)}" / label
    bundle, record = home / _FILES.get(name, "model.litertlm"), home / "costs.json"
    if again or not record.exists():
        checkpoint = str(_checkpoint(model, folder))
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(parents=True)
        python = Path(sys.executable)
        if name in (OURS, OURS_INT4):
            command = ["litert_executor", "convert", checkpoint, "-o", str(bundle), "--context", str(context)]
            command += ["--quantize", "int4"] if name == OURS_INT4 else []
        elif name in GGUF_TYPES:
            command = ["benchmarks.llama_export", checkpoint, str(bundle), GGUF_TYPES[name]]
        elif name == OPENVINO:
            python = openvino_python(folder)
            command = ["optimum.commands.optimum_cli", "export", "openvino", "--model", checkpoint, str(bundle)]
            command += ["--task", "text-generation-with-past", "--weight-format", "int8"]
        else:
            python = exporter_python()
            settings = EVERY_LITERT_LM_RECIPE[name] | {"cache_length": context}
            command = ["benchmarks.litert_lm_export", checkpoint, str(home), json.dumps(settings)]
        print(f"Converting for {name}; see {home / 'log.txt'}", file=sys.stderr)
        with (home / "log.txt").open("w") as log:
            start = time.perf_counter()
            child = psutil.Popen([python, "-m", *command], stdout=log, stderr=log)
            peak = _peak_bytes(child)
        if child.returncode:
            sys.exit(f"The conversion for {name} failed.")
        record.write_text(json.dumps([time.perf_counter() - start, peak]))
    return Export(bundle, *json.loads(record.read_text()))


def _peak_bytes(child: psutil.Popen) -> int:
    """Looks 50 times a second until it has ended. The system keeps no peak that leaves mapped files out."""
    peak, processes = 0, list[psutil.Process]()
    for look in itertools.takewhile(lambda _: child.poll() is None, itertools.count()):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = processes if look % 50 else [child, *child.children(recursive=True)]
            sizes = [process.memory_info() for process in processes]
            peak = max(peak, sum(size.rss - getattr(size, "shared", 0) for size in sizes))
        time.sleep(0.02)
    return peak


def _checkpoint(model: str, folder: Path) -> Path:
    if model != RANDOM_QWEN:
        return find_checkpoint(model).folder
    if not (path := folder / model).exists():
        subprocess.run([sys.executable, "-m", "benchmarks.random_qwen", path], check=True)
    return path
