"""Estimates for the Arm kernels without a chip: qemu counts a matmul's instructions, and llvm-mca times its loops."""

import collections
import functools
import importlib.metadata
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import huggingface_hub

from benchmarks.arm_matmuls import XNNPACK
from benchmarks.harness import Benchmark, Record, Row, Run
from benchmarks.worker import ROOT

_FOLDER = ROOT / "build" / "arm"
_MCA, _DISASSEMBLER = "llvm-mca-19", "llvm-mc-19"
_TARGET = ["-mtriple=aarch64", "-mattr=+dotprod,+i8mm,+fullfp16"]
_ROWS = (1, 4, 8, 16)
_BITS = (8, 4)
_ITERATIONS = 50  # of a loop, in llvm-mca
_LEAST_SHARE = 0.002  # of a matmul's instructions, in a loop that is timed. The rest go at the mean rate of those.
_MULTIPLY = re.compile(r"(sdot|smmla|smlal2?)\s+v")
_CALL = re.compile(r"(bl|blr|ret)\b")  # llvm-mca gives a call 100 cycles


class Core(NamedTuple):
    name: str
    emulated: str  # qemu's processor, by which XNNPACK picks its kernels
    model: str  # llvm-mca's
    kernels: tuple[str, ...]


# In LLVM 19 cortex-a72, cortex-a76 and cortex-x1 get the model of the Cortex-A57, and cortex-x2 to cortex-x4 that of
# the Neoverse N2, which has half their vector pipes. So a core takes the model of the Neoverse that is derived from it.
# apple-m1 to apple-m4 get the model of the A7.
_CORES = (
    Core("Cortex-A53", "cortex-a53", "cortex-a53", ("neon",)),
    Core("Cortex-A72", "cortex-a72", "cortex-a57", ("neon",)),
    Core("Cortex-A55", "cortex-a55", "cortex-a55", ("neon_dot",)),
    Core("Cortex-A76", "cortex-a76", "neoverse-n1", ("neon_dot",)),
    Core("Cortex-A710", "cortex-a710", "neoverse-n2", ("neon_i8mm", "neon_dot")),
    Core("Cortex-X1", "cortex-a76", "neoverse-v1", ("neon_dot",)),
    Core("Cortex-X3", "cortex-a710", "neoverse-v2", ("neon_i8mm", "neon_dot")),
    Core("Apple", "cortex-a76", "apple-m1", ("neon_dot",)),
)


class Loop(NamedTuple):
    """Adjacent instructions that ran equally often."""

    times: int
    encodings: list[int]


class Timing(NamedTuple):
    """The cycles of one iteration of a loop."""

    cycles: float
    # If no instruction waited for another. XNNPACK is compared by these, since its long chains of `sdot` suffer most
    # from the models, which do not know that a core forwards a sum to the next `sdot`.
    least_cycles: float
    multiply_cycles: float  # of its integer multiplications alone, at the core's peak


class Arm(Benchmark):
    """Estimates of the Arm kernels' cycles and instructions, beside XNNPACK's, for a matmul of the model's hidden size.

    It needs Debian's llvm-19, and what `make arm-python` needs.
    """

    flags: ClassVar = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}

    def measure(self, run: Run) -> dict[str, Any]:
        for program in (_MCA, _DISASSEMBLER, "cc"):
            if not shutil.which(program):
                sys.exit(f"{program} is not on the PATH. Install Debian's llvm-19 and gcc.")
        exporting_all = os.environ | {"CFLAGS": "-fvisibility=default"}  # arm_matmuls.py calls `linear_run` itself
        subprocess.run([sys.executable, "-m", "tools.arm_python", _FOLDER], cwd=ROOT, env=exporting_all, check=True)
        plugin = build_counter(_FOLDER)
        run.versions |= _versions()

        size = _hidden_size(run.arguments.model)
        count = functools.cache(functools.partial(_count, plugin, size))

        def estimates(core: Core) -> dict[str, dict[str, list[dict[str, float]]]]:
            found: dict[str, Any] = {name: {f"int{bits}": [] for bits in _BITS} for name in (*core.kernels, XNNPACK)}
            for (name, bits, _), loops in count(core.emulated, (*core.kernels, XNNPACK)).items():
                found[name][f"int{bits}"].append(estimate(loops, core.model))
            return found

        cores = {core.name: run.step(core.name, functools.partial(estimates, core)) for core in _CORES}
        return {"size": size, "rows": _ROWS, "cores": cores}

    def rows(self, record: Record) -> list[Row]:
        rows = []
        for bits, (core, kernels) in itertools.product(_BITS, record.samples["cores"].items()):
            theirs = kernels[XNNPACK][f"int{bits}"]
            weight_bytes = record.samples["size"] ** 2 * bits / 8
            for name in [name for name in kernels if name != XNNPACK]:
                ours = kernels[name][f"int{bits}"]
                shares = [f"{100 * one['multiply_cycles'] / one['cycles']:.0f}" for one in ours]
                row = {
                    "Weights": f"int{bits}",
                    "Core": core,
                    "Kernel": f"`{name}`",
                    "Share of the peak, %": " / ".join(shares),
                    "Instructions over XNNPACK's": _ratios(ours, theirs, "instructions"),
                    "Least cycles over XNNPACK's": _ratios(ours, theirs, "least_cycles"),
                    "One row, bytes a cycle": f"{weight_bytes / ours[0]['cycles']:.1f}",
                }
                rows.append(row)
        return rows


def _ratios(ours: Sequence[dict[str, float]], theirs: Sequence[dict[str, float]], figure: str) -> str:
    return " / ".join(f"{one[figure] / other[figure]:.2f}" for one, other in zip(ours, theirs, strict=True))


def _hidden_size(model: str) -> int:
    config = Path(model, "config.json")
    if not config.exists():
        config = Path(huggingface_hub.hf_hub_download(model, config.name))
    return json.loads(config.read_text())["hidden_size"]


def _versions() -> dict[str, str]:
    tools = _FOLDER / "host" / "bin"
    programs: dict[str, str | Path] = {
        "gcc": tools / "aarch64-conda-linux-gnu-gcc",
        "qemu": tools / "qemu-execve-aarch64",
        "llvm-mca": _MCA,
    }
    versions = {name: re.findall(r"\d+\.\d+\.\d+", _output([path, "--version"]))[0] for name, path in programs.items()}
    return versions | {"LiteRT": importlib.metadata.version("ai-edge-litert")}


def build_counter(folder: Path) -> Path:
    plugin = folder / "counter.so"
    source = Path(__file__).with_name("arm_counter.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", plugin, source], check=True)
    return plugin


def _count(plugin: Path, size: int, cpu: str, kernels: Sequence[str]) -> dict[tuple[str, int, int], list[Loop]]:
    """All that each matmul runs on that processor, by its kernel, bits and rows."""
    cases = list(itertools.product(kernels, _BITS, _ROWS))
    program = Path(__file__).with_name("arm_matmuls.py")
    command: list[str | Path] = [_FOLDER / "python", program, str(size), json.dumps(cases)]
    variables = os.environ | {"QEMU_CPU": cpu, "QEMU_PLUGIN": str(plugin)}
    reports = _output(command, env=variables).strip().split("\n\n")
    return dict(zip(cases, map(loops_of, reports), strict=True))


def loops_of(report: str) -> list[Loop]:
    """Reads what arm_counter.c printed."""
    counts: collections.Counter[tuple[int, int]] = collections.Counter()
    for line in report.splitlines():
        address, encoding, count = map(int, line.split())
        counts[address, encoding] += count
    loops: list[Loop] = []
    following = None
    for (address, encoding), count in sorted(counts.items()):
        if (address, count) != following:
            loops.append(Loop(count, []))
        loops[-1].encodings.append(encoding)
        following = (address + 4, count)
    return loops


def estimate(loops: Sequence[Loop], model: str) -> dict[str, float]:
    """The number of instructions, and the fields of `Timing` for all of them on one of llvm-mca's models."""
    instructions = sum(loop.times * len(loop.encodings) for loop in loops)
    timed = [loop for loop in loops if loop.times * len(loop.encodings) >= _LEAST_SHARE * instructions]
    timings = [(loop.times, _timing(tuple(loop.encodings), model)) for loop in timed]
    scale = instructions / sum(loop.times * len(loop.encodings) for loop in timed)
    return {
        "instructions": instructions,
        "cycles": round(scale * sum(times * timing.cycles for times, timing in timings)),
        "least_cycles": round(scale * sum(times * timing.least_cycles for times, timing in timings)),
        "multiply_cycles": round(sum(times * timing.multiply_cycles for times, timing in timings)),
    }


@functools.cache
def _timing(encodings: tuple[int, ...], model: str) -> Timing:
    machine_code = " ".join(hex(byte) for encoding in encodings for byte in encoding.to_bytes(4, "little"))
    assembly = _output([_DISASSEMBLER, "--disassemble", "-triple=aarch64", "-mattr=+all"], input=machine_code)
    lines = [line for line in map(str.strip, assembly.splitlines()) if not _CALL.match(line)]
    options = [f"-mcpu={model}", f"-iterations={_ITERATIONS}", "-json", "-resource-pressure=0"]
    report = json.loads(_output([_MCA, *_TARGET, *options], input="\n".join(lines)))
    (region,) = report["CodeRegions"]
    details = zip(region["Instructions"], region["InstructionInfoView"]["InstructionList"], strict=True)
    multiply_cycles = sum(detail["RThroughput"] for text, detail in details if _MULTIPLY.match(text))
    summary = region["SummaryView"]
    return Timing(summary["TotalCycles"] / _ITERATIONS, summary["BlockRThroughput"], multiply_cycles)


def _output(command: Sequence[str | Path], **options: Any) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout
