"""Runs Qualcomm's compiler through LiteRT's plugin, and reads its count of each signature's memory traffic."""

import os
import re
import subprocess
import sys
from pathlib import Path

import ai_edge_litert
import numpy as np

from litert_executor.backends.chips import Chip, compile_failure
from litert_executor.backends.qualcomm.pieces import pieces_of
from litert_executor.graph.editing import read_signatures, text

Traffic = dict[str, dict[str, int]]  # by signature, the bytes that one run has "moved", and "spilled" among them
_COUNT = re.compile(rb"\b(spill|write_total|read_total)_bytes=(\d+)")
_SUMMARY = b"DDR bandwidth summary"


def compile_graph(source: Path, output: Path, chip: Chip, libraries: Path, *, shares_weights: bool) -> Traffic:
    """Compiles a graph for a Qualcomm chip.

    LiteRT 2.3's `aot_compile` would drop the vendor's flags and its log, so this runs the program behind it.
    """
    litert = Path(ai_edge_litert.__file__).parent
    flags = {
        "cmd": "apply",
        "model": source,
        "o": output,
        "err": "--",
        "soc_manufacturer": "Qualcomm",
        "soc_model": chip.model,
        "libs": litert / "vendors" / "qualcomm" / "compiler",
        "qualcomm_log_level": "info",
        "qualcomm_enable_weight_sharing": str(shares_weights).lower(),
    }
    command = [str(litert / "tools" / "apply_plugin_main"), *(f"--{name}={value}" for name, value in flags.items())]
    search = [str(libraries), str(litert), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(search)}
    # The vendor's log is on stdout. In one pipe with LiteRT's, they would cut each other's lines.
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    print(log := (done.stdout + done.stderr).decode(errors="replace"), file=sys.stderr)
    if done.returncode:
        raise compile_failure(source.stem, chip, log.splitlines())
    return _traffic(output, done.stdout)


def _traffic(compiled: Path, log: bytes) -> Traffic:
    """The log has one summary for each piece, in the order of their numbers. Another SDK's may have none."""
    summaries = [{kind: int(size) for kind, size in _COUNT.findall(part)[:3]} for part in log.split(_SUMMARY)[1:]]
    model = read_signatures(np.memmap(compiled, np.uint8, "r").data, lambda name: True)
    numbers = {text(one.signatureKey): [piece.number for piece in pieces_of(model, one)] for one in model.signatureDefs}
    if len(summaries) != sum(map(len, numbers.values())) or any(len(summary) < 3 for summary in summaries):
        return {}
    return {
        name: {
            "moved": sum(summaries[number][b"read_total"] + summaries[number][b"write_total"] for number in own),
            "spilled": sum(summaries[number][b"spill"] for number in own),
        }
        for name, own in numbers.items()
    }
