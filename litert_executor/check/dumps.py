"""For a device without Python: each signature's raw inputs go to a folder, and its raw outputs are judged."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from litert_executor.backends.litert.graph import Signature
from litert_executor.bundle import contract
from litert_executor.check import calls, sketches
from litert_executor.check.comparison import Judge, judge_of_drafts
from litert_executor.check.golden import Golden
from litert_executor.check.report import Case
from litert_executor.check.signature_runner import Rig
from litert_executor.check.signatures import difference
from litert_executor.errors import Error
from litert_executor.store import storage

_INDEX = "index.json"


class _Sample(NamedTuple):
    """A signature that holds its inputs."""

    section: str
    signature: Signature
    difference: Callable[[], str | None]  # of the outputs that it holds when this is called


def check_can_dump(folder: Path) -> None:
    with storage.explaining_failure(folder), storage.scratch_folder(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Error(f"{folder} is not an empty folder. Give --dump a new one, so that no old outputs are judged.")


def dump(rig: Rig, golden: Golden, folder: Path) -> None:
    index = {}
    with storage.explaining_failure(folder), storage.scratch_folder(folder) as scratch:
        for section, signature, _ in _samples(rig, golden, math.inf):
            sides = {"inputs": signature.inputs, "outputs": signature.outputs}
            index[signature.name] = {"graph": f"{section}.tflite"} | {
                side: {name: {"shape": buffer.shape, "type": buffer.dtype.name} for name, buffer in buffers.items()}
                for side, buffers in sides.items()
            }
            for side in sides:
                (scratch / "dump" / signature.name / side).mkdir(parents=True)
            for name, buffer in signature.inputs.items():
                (scratch / "dump" / signature.name / "inputs" / f"{name}.raw").write_bytes(buffer.fetch().tobytes())
        (scratch / "dump" / _INDEX).write_text(json.dumps({"format_version": 1, "signatures": index}, indent=1))
        (scratch / "dump").replace(folder)


def check_has_outputs(folder: Path) -> None:
    if not any(folder.glob("*/outputs/*.raw")):
        raise Error(
            f"{folder} has no SIGNATURE/outputs/NAME.raw. Run the inputs from --dump, and put the outputs there."
        )


def check_outputs(rig: Rig, golden: Golden, tolerance: float, folder: Path) -> Iterator[Case]:
    for _, signature, differs in _samples(rig, golden, tolerance):
        yield Case("device outputs", signature.name, _load_outputs(signature, folder) or differs())


def _samples(rig: Rig, golden: Golden, tolerance: float) -> Iterator[_Sample]:
    judge, executor = Judge(golden.trace, tolerance), rig.executor
    for probe in map(rig.padded, rig.pipelines):
        rig.run(probe, with_litter=True)
        yield _Sample(contract.MAIN, probe.pipeline.main, lambda at=probe: difference(rig, at, golden, judge))  # type: ignore[misc]
    for root in calls.roots(executor, golden).values() if executor.has_drafter else ():
        calls.advance(executor, golden.tokens[:root], keep=root)
        expected = sketches.of_guesses(calls.chain(executor, [golden.tokens[root]]), executor.vocabulary_size)

        def differs(expected: sketches.Sketches = expected, root: int = root) -> str | None:
            found = sketches.of_guesses([executor.draft_pipelines()[0].guesses(1)[0]()], executor.vocabulary_size)
            judge = judge_of_drafts(golden.drafts or expected, tolerance, executor.draft_pipelines()[0].drafter)
            return judge.difference(found, expected, [root], "this machine's run")

        yield _Sample(contract.MTP_DRAFTER, executor.draft_pipelines()[0].drafter, differs)


def _load_outputs(signature: Signature, folder: Path) -> str | None:
    """Reads a device's outputs into the signature's buffers. Returns what is wrong with the files, if anything."""
    for name, buffer in signature.outputs.items():
        path, size = (
            folder / signature.name / "outputs" / f"{name}.raw",
            math.prod(buffer.shape) * buffer.dtype.itemsize,
        )
        try:
            content = path.read_bytes()
        except OSError as error:
            return f"has no output {path}: {error.strerror}"
        if len(content) != size:
            return f"has {len(content):,} bytes in {path}, not {size:,}"
        buffer.write(np.frombuffer(content, buffer.dtype).reshape(buffer.shape))
    return None
