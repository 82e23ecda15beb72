"""Runs Qualcomm's compiler through LiteRT's plugin, and reads what it made: the pieces, and their memory traffic."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from litert_executor.backends.chips import Chip, compile_failure
from litert_executor.backends.litert.c_api import LITERT_FOLDER
from litert_executor.graph.editing import read_signatures, text
from litert_executor.graph.outline import DISPATCHED

Traffic = dict[str, dict[str, int]]  # by signature, the bytes that one run has "moved", and "spilled" among them
_BYTE_COUNT = re.compile(r"\b(spill|write_total|read_total)_bytes=(\d+)")
_SUMMARY = "DDR bandwidth summary"


class Piece(NamedTuple):
    """A compiled part of a signature: one graph in one of Qualcomm's context binaries."""

    name: str  # of its graph: qnn_partition_N
    binary: slice  # of the .tflite file
    inputs: list[int]  # tensors of the signature's subgraph
    outputs: list[int]

    @property
    def number(self) -> int:
        return int(self.name.rpartition("_")[2])


def compile_graph(source: Path, output: Path, chip: Chip, libraries: Path, *, shares_weights: bool) -> Traffic:
    """Compiles a graph for a Qualcomm chip.

    LiteRT 2.3's `aot_compile` would drop the vendor's flags and its log, so this runs the program behind it.
    """
    flags = {
        "cmd": "apply",
        "model": source,
        "o": output,
        "err": "--",
        "soc_manufacturer": "Qualcomm",
        "soc_model": chip.model,
        "libs": LITERT_FOLDER / "vendors" / "qualcomm" / "compiler",
        "qualcomm_log_level": "info",
        "qualcomm_enable_weight_sharing": str(shares_weights).lower(),
    }
    program = LITERT_FOLDER / "tools" / "apply_plugin_main"
    command = [str(program), *(f"--{name}={value}" for name, value in flags.items())]
    search_path = filter(None, [str(libraries), str(LITERT_FOLDER), os.environ.get("LD_LIBRARY_PATH")])
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(search_path)}
    # The vendor logs to stdout and LiteRT to stderr. In one pipe, they would cut each other's lines.
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    log = (done.stdout + done.stderr).decode(errors="replace")
    print(log, file=sys.stderr)
    if done.returncode:
        raise compile_failure(source.stem, chip, log.splitlines())
    return _traffic(output, done.stdout.decode(errors="replace"))


def piece_of(model: Any, operator: Any) -> Piece | None:
    """The piece behind an operator, or None if it was not compiled. Other vendors' pieces have the same form."""
    if text(model.operatorCodes[operator.opcodeIndex].customCode or "") != DISPATCHED:
        return None
    options = flexbuffers.Loads(bytes(operator.customOptions))
    binary = slice(options["bytecode_offset"], options["bytecode_offset"] + options["bytecode_size"])
    return Piece(options["name"], binary, list(operator.inputs), list(operator.outputs))


def pieces_of(model: Any, signature: Any) -> list[Piece]:
    pieces = (piece_of(model, operator) for operator in model.subgraphs[signature.subgraphIndex].operators)
    return [piece for piece in pieces if piece]


def _traffic(compiled: Path, log: str) -> Traffic:
    """Sums the log's summaries, one for each piece in the order of their numbers. Another SDK may write none."""
    summaries = [{kind: int(size) for kind, size in _BYTE_COUNT.findall(part)[:3]} for part in log.split(_SUMMARY)[1:]]
    model = read_signatures(np.memmap(compiled, np.uint8, "r").data)
    pieces = {text(signature.signatureKey): pieces_of(model, signature) for signature in model.signatureDefs}
    if len(summaries) != sum(map(len, pieces.values())) or any(len(summary) < 3 for summary in summaries):
        return {}

    def total(name: str, kind: str) -> int:
        return sum(summaries[piece.number][kind] for piece in pieces[name])

    return {
        name: {"moved": total(name, "read_total") + total(name, "write_total"), "spilled": total(name, "spill")}
        for name in pieces
    }
