"""For a device without Python: writes each signature's raw inputs to a folder, and checks the device's raw outputs."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from litert_executor.backends.litert.buffer import Buffer
from litert_executor.backends.litert.graph import Signature
from litert_executor.bundle import contract
from litert_executor.check import decoding
from litert_executor.check.golden import Comparator, Golden, Sketches, sketch_guesses
from litert_executor.check.report import Case
from litert_executor.check.signatures import SignatureRunner
from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
from litert_executor.store import storage


def require_empty(folder: Path) -> None:
    with storage.explaining_failure(folder), storage.scratch_folder(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Error(f"{folder} is not an empty folder. Give --dump a new one, so that no old outputs are judged.")


def require_outputs(folder: Path) -> None:
    if not any(folder.glob("*/outputs/*.raw")):
        raise Error(
            f"{folder} has no SIGNATURE/outputs/NAME.raw. Run the inputs from --dump, and put the outputs there."
        )


def dump_inputs(runner: SignatureRunner, golden: Golden, folder: Path) -> None:
    index = {}
    with storage.explaining_failure(folder), storage.scratch_folder(folder) as scratch:
        partial = scratch / "dump"
        for section, signature, _ in _samples(runner, golden, math.inf):
            index[signature.name] = {
                "graph": f"{section}.tflite",
                "inputs": _describe(signature.inputs),
                "outputs": _describe(signature.outputs),
            }
            for side in ("inputs", "outputs"):
                (partial / signature.name / side).mkdir(parents=True)
            for name, buffer in signature.inputs.items():
                (partial / signature.name / "inputs" / f"{name}.raw").write_bytes(buffer.fetch().tobytes())
        (partial / "index.json").write_text(json.dumps({"format_version": 1, "signatures": index}, indent=1))
        partial.replace(folder)


def check_outputs(runner: SignatureRunner, golden: Golden, tolerance: float, folder: Path) -> Iterator[Case]:
    for _, signature, difference in _samples(runner, golden, tolerance):
        yield Case("device outputs", signature.name, _load_outputs(signature, folder) or difference())


def _describe(buffers: Mapping[str, Buffer]) -> dict[str, Any]:
    return {name: {"shape": buffer.shape, "type": buffer.dtype.name} for name, buffer in buffers.items()}


def _samples(
    runner: SignatureRunner, golden: Golden, tolerance: float
) -> Iterator[tuple[str, Signature, Callable[[], str | None]]]:
    """Runs each signature of the main model, and then the drafter's step in each cache size.

    After each run it yields the section, the signature, and a function that checks the outputs that it holds by then.
    """
    comparator = Comparator(golden.trace, tolerance)
    for probe in map(runner.half_padded, runner.pipelines):
        runner.run(probe, with_noise=True)
        yield contract.MAIN, probe.pipeline.main, functools.partial(runner.difference, probe, golden, comparator)

    executor = runner.executor
    if executor.has_drafter:
        for root in decoding.draft_roots(executor, golden).values():
            guesses = decoding.draft_at(executor, golden.tokens, root, depth=1)
            expected = sketch_guesses(guesses, executor.vocabulary_size)
            drafter = executor.draft_pipelines()[0].drafter
            comparator = Comparator.for_drafter(drafter, golden.drafts or expected, tolerance)
            difference = functools.partial(_draft_difference, executor, comparator, expected, root)
            yield contract.MTP_DRAFTER, drafter, difference


def _draft_difference(executor: Executor, comparator: Comparator, expected: Sketches, root: int) -> str | None:
    guess = executor.draft_pipelines()[0].guesses(1)[0]
    actual = sketch_guesses([guess], executor.vocabulary_size)
    return comparator.difference(actual, expected, [root], "this machine's run")


def _load_outputs(signature: Signature, folder: Path) -> str | None:
    """Reads a device's outputs into the signature's buffers. Returns what is wrong with the files, if anything."""
    for name, buffer in signature.outputs.items():
        path = folder / signature.name / "outputs" / f"{name}.raw"
        try:
            content = path.read_bytes()
        except OSError as error:
            return f"has no output {path}: {error.strerror}"
        size = math.prod(buffer.shape) * buffer.dtype.itemsize
        if len(content) != size:
            return f"has {len(content):,} bytes in {path}, not {size:,}"
        buffer.write(np.frombuffer(content, buffer.dtype).reshape(buffer.shape))
    return None
