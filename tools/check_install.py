"""Checks an installed wheel: the stored bundles must give transformers' tokens, on our kernels.

A quantized one must also give the scalar reference's logits in every instruction set of this processor.

Run this file with the wheel's Python. Its folder does not hold the package, so the checkout's is not imported.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import litert_executor as lx
from litert_executor.backends.cores import performance_cores
from litert_executor.backends.cpu import kernel

ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "tests" / "data"
QUANTIZED = STORED / "format_2_tied_int4.litertlm"  # it has int8 matrices too


def check(name: str) -> None:
    expected = json.loads((STORED / f"{name}.json").read_bytes())
    with lx.load(STORED / f"{name}.litertlm", threads=2) as llm:
        if not isinstance(llm.executor.runner.backend, kernel.CpuBackend):
            sys.exit(f"{name} does not run on our kernels: {kernel.obstacle()}.")
        tokens = llm.generate(expected["prompt"], max_tokens=len(expected["tokens"])).tokens
    if tokens != expected["tokens"]:
        sys.exit(f"{name} gives {tokens}, and not {expected['tokens']}.")


def check_instruction_sets() -> None:
    logits = {}
    for name in kernel.instruction_sets():
        with mock.patch.object(kernel, "instruction_set", return_value=name), lx.load(QUANTIZED, threads=2) as llm:
            logits[name] = llm.executor.prefill(list(range(2, 23))).tobytes()
    differing = [name for name, found in logits.items() if found != logits[kernel.REFERENCE]]
    if differing:
        sys.exit(f"The kernels for {' and '.join(differing)} do not give the scalar reference's logits.")


def main() -> None:
    package = Path(lx.__file__).resolve().parent
    if package.parent == ROOT:
        sys.exit(f"{sys.executable} imports the checkout. Use a Python that has the wheel installed.")
    with tempfile.TemporaryDirectory(suffix=" José 日本", ignore_cleanup_errors=True) as cache:
        os.environ["LITERT_EXECUTOR_CACHE"] = cache  # as under a user's name, which LiteRT on Windows may misread
        for name in ("format_1", "format_2", "format_2"):  # the last load finds its graphs in the cache folder
            check(name)
        check_instruction_sets()
    print(f"{package} runs on the {kernel.instruction_set()} kernels, by default on {performance_cores()} threads.")


if __name__ == "__main__":
    main()
