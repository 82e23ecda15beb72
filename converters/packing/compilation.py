"""Compiles a bundle's main model and drafter for one chip, ahead of time, through LiteRT. It needs no torch."""

import dataclasses
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from ai_edge_litert.aot.aot_compile import aot_compile

from converters.packing.pack import pack, unpack
from converters.reports import Reports
from drafters.errors import Error
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.executor.admission import admit
from litert_executor.runtime import chips, intel, outline

_QUALCOMM_SCORE_BYTES = 1 << 20
# OpenVINO's CPU device would otherwise round to bfloat16, and quantize activations, where the processor can.
_STAND_IN_FLAGS = {
    "intel_openvino_graph_backends": "cpu",
    "intel_openvino_configs_map": "INFERENCE_PRECISION_HINT=f32,DYNAMIC_QUANTIZATION_GROUP_SIZE=0",
}


def compile_bundle(bundle: Bundle, chip: chips.Chip, output: Path, reports: Reports) -> None:
    """Writes the bundle to `output`, and its working files beside it."""
    manifest = bundle.manifest()
    if manifest.soc is not None:
        raise Error(f"{bundle.path} is compiled for {manifest.soc} already. Give the bundle that it was compiled from.")
    kept = [name for name in bundle.graphs() if name not in contract.MTP_GRAPHS]
    kept += contract.MTP_GRAPHS if admit(bundle) else ()
    if chip.vendor is chips.QUALCOMM and (warning := _qualcomm_warning(bundle)):
        reports.send(warning=warning)
    _check_sdk(chip)
    graphs = unpack(bundle, kept, output.parent)
    for section in (section for section in contract.ACCELERATED if section in graphs):
        reports.send(progress=f"compiling {section}")
        graphs[section] = _compiled(graphs[section], chip)
    reports.send(progress="packing the bundle")
    pack(bundle.texts(), dataclasses.replace(manifest, soc=chip.name), graphs, output)
    if untaken := [name for name, one in outline.coverage(Bundle.open(output)).items() if not one.pieces]:
        remedy = "--mtp none" if untaken[0].startswith(contract.STOCK_DRAFTER) else "--quantize a16w8"
        raise Error(f"The compiler for {chip.name} took no operation of {untaken[0]}. Convert the model with {remedy}.")


def _qualcomm_warning(bundle: Bundle) -> str | None:
    """Users have reported garbage from these chips where one layer's attention scores, in 16 bits, pass 1 MiB."""
    sizes, ports = outline.attention_sizes(bundle, contract.MAIN), outline.signature_ports(bundle, contract.MAIN)
    name = max(sizes, key=sizes.__getitem__)
    if 2 * sizes[name] <= _QUALCOMM_SCORE_BYTES or not (shape := ports[name].shape()):
        return None
    heads = sizes[name] // (shape.rows * (shape.slots + shape.rows))
    fitting = [rows for rows in (4, 8, 16, 32) if 2 * heads * rows * (shape.slots + rows) <= _QUALCOMM_SCORE_BYTES]
    remedy = f"--prefill-lengths {fitting[-1]} and no wider --widths" if fitting else "a smaller --context"
    return (
        f"The attention scores of {name} take {2 * sizes[name] / 2**20:.1f} MiB. Above 1 MiB, Qualcomm chips have been "
        f"reported to give garbage. Convert with {remedy}, or run `check` on the chip."
    )


def _check_sdk(chip: chips.Chip) -> None:
    if chip.vendor is chips.INTEL:
        intel.check_openvino()
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it would send telemetry
    is_given = chip.vendor.name == "google" and os.environ.get("GOOGLE_TENSOR_COMPILER_LIB")
    if not (chip.name == chips.STAND_IN or is_given or importlib.util.find_spec(chip.vendor.sdk)):
        raise Error(
            f"Compiling for {chip.name} needs its vendor's SDK, which is missing. Install it with "
            f"`pip install {chip.vendor.package}`, or use --soc {chips.STAND_IN}, a stand-in that runs anywhere."
        )


def _compiled(graph: Path, chip: chips.Chip) -> Path:
    tempfile.tempdir = str(graph.parent)  # the compiler leaves copies of the graph, and its log, in this folder
    flags: dict[str, Any] = _STAND_IN_FLAGS if chip.name == chips.STAND_IN else {}
    try:
        result = aot_compile(str(graph), graph.with_suffix(""), target=chip.target, keep_going=False, **flags)
    except (ValueError, FileNotFoundError) as error:
        log = re.search(r"See (.*) for details", str(error))
        lines = Path(log[1]).read_text(errors="replace").splitlines() if log else [str(error)]
        print(*lines, sep="\n", file=sys.stderr)
        raise Error(
            f"LiteRT could not compile {graph.stem} for {chip.name}. Check the vendor's SDK, and that there is enough "
            "memory. --verbose shows the compiler's whole log, which ends:\n" + "\n".join(lines[-5:])
        ) from None
    graph.unlink()
    return result.models[0].path
