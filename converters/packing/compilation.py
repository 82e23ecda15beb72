"""Compiles a bundle's main model and drafter for one chip, ahead of time, through LiteRT. It needs no torch."""

import collections
import dataclasses
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from ai_edge_litert.aot.aot_compile import aot_compile

from converters.packing import parts
from converters.packing.float16_range import largest_activation
from converters.packing.pack import pack, unpack
from converters.reports import Reports
from litert_executor.backends import chip_limits, chips, intel
from litert_executor.backends.qualcomm import compiler, sdk
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import STATIC
from litert_executor.errors import Error
from litert_executor.graph import outline
from litert_executor.graph.compatibility import admit

_PART_BYTES = {chips.QUALCOMM.name: 400e6}  # its compiler takes about three times the weights, for each signature
# OpenVINO's CPU device would otherwise round to bfloat16, and quantize activations, where the processor can.
_STAND_IN_FLAGS = {
    "intel_openvino_graph_backends": "cpu",
    "intel_openvino_configs_map": "INFERENCE_PRECISION_HINT=f32,DYNAMIC_QUANTIZATION_GROUP_SIZE=0",
}


def compile_bundle(bundle: Bundle, chip: chips.Chip, shared_from: str | None, output: Path, reports: Reports) -> None:
    """Writes the bundle to `output`, and its working files beside it.

    With `shared_from`, the path from its final folder to `bundle`, its signatures share their weights.
    """
    manifest = bundle.manifest()
    if manifest.soc is not None:
        raise Error(f"{bundle.path} is compiled for {manifest.soc} already. Give the bundle that it was compiled from.")
    kept = [name for name in bundle.graphs() if name not in contract.MTP_GRAPHS]
    kept += contract.MTP_GRAPHS if admit(bundle) else ()
    chip_limits.check_bundle(bundle, chip)
    libraries = None
    if chip.vendor is chips.QUALCOMM:
        sdk.check_chip(chip, manifest.quantize)
        libraries = sdk.compiler_libraries(output.parent / "sdk")
    else:
        _check_sdk(chip)
    graphs = unpack(bundle, kept, output.parent)
    if chip.vendor is chips.QUALCOMM and manifest.quantize not in STATIC:
        reports.send(progress="measuring the activations")
        _check_fits_float16(bundle, graphs, chip)

    traffic: dict[str, collections.Counter[str]] = {}
    for section in (section for section in contract.ACCELERATED if section in graphs):
        for counts in _compile_section(bundle, section, graphs[section], chip, libraries, bool(shared_from), reports):
            for name, count in counts.items():
                traffic.setdefault(name, collections.Counter()).update(count)
    reports.send(progress="packing the bundle")
    totals = {name: dict(count) for name, count in traffic.items()}
    origin = {"path": shared_from, "checksum": bundle.graphs_checksum()} if shared_from else None
    manifest = dataclasses.replace(manifest, soc=chip.name, traffic=totals or None, shared_from=origin)
    pack(bundle.texts(), manifest, graphs, output)
    if untaken := [name for name, one in outline.coverage(Bundle.open(output)).items() if not one.pieces]:
        remedy = "--mtp none" if untaken[0].startswith(contract.LITERT_LM_DRAFTER) else "--quantize a16w8"
        raise Error(f"The compiler for {chip.name} took no operation of {untaken[0]}. Convert the model with {remedy}.")


def _compile_section(
    bundle: Bundle, section: str, graph: Path, chip: chips.Chip, libraries: Path | None, shares: bool, reports: Reports
) -> list[dict[str, dict[str, int]]]:
    """Replaces a graph by its compiled form, in parts if it is large. Returns each part's traffic, if known."""
    most = _PART_BYTES.get(chip.vendor.name) if section == contract.MAIN else None
    sources, results, traffic = parts.cut(graph, most) if most else [graph], [], []
    for number, part in enumerate(sources, start=1):
        reports.send(progress=f"compiling {section}" + f", part {number} of {len(sources)}" * (len(sources) > 1))
        if libraries:
            results.append(part.with_suffix(".compiled"))
            traffic.append(compiler.compile_graph(part, results[-1], chip, libraries, shares_weights=shares))
        else:
            results.append(_compiled(part, chip))
        part.unlink()
    if len(results) > 1:
        parts.join(results, outline.signature_ports(bundle, section), graph)
        for result in results:
            result.unlink()
    else:
        results[0].replace(graph)
    return traffic


def _check_fits_float16(bundle: Bundle, graphs: dict[str, Path], chip: chips.Chip) -> None:
    peak = largest_activation(bundle, graphs)
    if peak > chip_limits.FLOAT16_MAX:
        remedy = "Use the CPU of that chip."
        if sdk.has_int16_attention(chip):
            remedy = "Convert the checkpoint with --quantize a16w8, whose graphs keep inside that range."
        raise Error(
            f"A tensor of {bundle.path} reaches {peak:,.0f}, and {chip.name} computes in float16, which ends at "
            f"{chip_limits.FLOAT16_MAX:,.0f}. {remedy}"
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
        raise chips.compile_failure(graph.stem, chip, lines) from None
    return result.models[0].path
