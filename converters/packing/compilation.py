"""Compiles a bundle's main model and drafter for one chip, ahead of time, through LiteRT. It needs no torch."""

import dataclasses
import importlib.util
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.aot.aot_compile import aot_compile

from converters.packing import partitioning
from converters.packing.pack import pack, unpack
from converters.reports import Reports
from litert_executor.backends import chips, intel
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import Graph, Signature
from litert_executor.backends.qualcomm import compiler, sdk
from litert_executor.backends.qualcomm.attention import tile_attention
from litert_executor.backends.qualcomm.folding import fold_rows
from litert_executor.bundle import conformance, contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import STATIC
from litert_executor.errors import Error
from litert_executor.executor.stages import Embedder
from litert_executor.graph import outline
from litert_executor.graph.compatibility import check_runnable
from litert_executor.graph.editing import SignatureEditor, kind_of, read_signatures, text
from litert_executor.graph.writer import rewrite_tflite, write_tflite

# The most weights in one part of the main model. Qualcomm's compiler takes about three times that for each signature.
_PART_BYTES = {chips.QUALCOMM.name: 400e6}
# OpenVINO's CPU device would otherwise round to bfloat16, and quantize activations, where the processor can.
_STAND_IN_FLAGS = {
    "intel_openvino_graph_backends": "cpu",
    "intel_openvino_configs_map": "INFERENCE_PRECISION_HINT=f32,DYNAMIC_QUANTIZATION_GROUP_SIZE=0",
}
_MOST_QUALCOMM_SLOTS = 8192  # the largest cache for which its compiler has been seen to finish
_PROBED_TOKENS = 8
_PROBED_OPERATORS = (schema.BuiltinOperator.ADD, schema.BuiltinOperator.MUL, schema.BuiltinOperator.FULLY_CONNECTED)


def compile_bundle(bundle: Bundle, chip: chips.Chip, shared_from: str | None, output: Path, reports: Reports) -> None:
    """Writes the compiled bundle to `output`, and its working files beside it.

    With `shared_from`, the path from the output's final folder to `bundle`, the signatures share their weights.
    """
    manifest = bundle.manifest()
    if manifest.soc is not None:
        raise Error(f"{bundle.path} is compiled for {manifest.soc} already. Give the bundle that it was compiled from.")
    sections = [section for section in bundle.graphs() if section not in contract.MTP_GRAPHS]
    if check_runnable(bundle):  # it has a drafter that can run
        sections = bundle.graphs()
    graph_compiler = _GraphCompiler(chip, manifest.quantize, output.parent, shares_weights=bool(shared_from))
    graphs = unpack(bundle, sections, output.parent)
    tiled_signatures = []
    if chip.vendor is chips.QUALCOMM and manifest.quantize in STATIC:
        reports.send(progress="shaping the graphs for Hexagon")
        for section in graphs.keys() & contract.ACCELERATED:
            tiled_signatures += shape_for_hexagon(graphs[section])
    chips.check_bundle(bundle, chip, tiled_signatures)
    if chip.vendor is chips.QUALCOMM:
        _warn_of_long_context(bundle, reports)
    if chip.vendor is chips.QUALCOMM and manifest.quantize not in STATIC:
        reports.send(progress="measuring the activations")
        _check_fits_float16(bundle, graphs, chip)

    for section in contract.ON_ACCELERATOR:
        if section in graphs:
            _compile_section(bundle, section, graphs[section], graph_compiler, reports)

    reports.send(progress="packing the bundle")
    manifest = dataclasses.replace(
        manifest,
        soc=chip.name,
        tiled_signatures=sorted(tiled_signatures),
        traffic={name: dict(counts) for name, counts in graph_compiler.traffic.items()} or None,
        shared_from={"path": shared_from, "checksum": bundle.graphs_checksum()} if shared_from else None,
    )
    pack(bundle.texts(), manifest, graphs, output)
    for name, coverage in outline.coverage(Bundle.open(output)).items():
        if not coverage.pieces:
            remedy = "--mtp none" if name.startswith(contract.LITERT_LM_DRAFTER) else "--quantize a16w8"
            raise Error(f"The compiler for {chip.name} took no operation of {name}. Convert the model with {remedy}.")


def shape_for_hexagon(path: Path) -> list[str]:
    """Rewrites an a16w8 or a16w4 graph in forms that spill less. Returns the signatures whose masks are tiled."""
    tiled_signatures = []
    with rewrite_tflite(path) as model:
        for signature in model.signatureDefs:
            graph = SignatureEditor(model, signature)
            if tile_attention(graph):
                tiled_signatures.append(text(signature.signatureKey))
            fold_rows(graph)
    return tiled_signatures


class _GraphCompiler:
    """Compiles .tflite files for one chip. The constructor raises if the vendor's SDK is missing."""

    def __init__(self, chip: chips.Chip, quantize: str, scratch: Path, *, shares_weights: bool) -> None:
        self.chip = chip
        self.traffic = defaultdict[str, Counter[str]](Counter)  # by signature; only Qualcomm's compiler reports it
        self._shares_weights = shares_weights
        if chip.vendor is chips.QUALCOMM:
            sdk.check_chip(chip, quantize)
            self._qualcomm_libraries = sdk.compiler_libraries(scratch / "sdk")
        else:
            _check_sdk(chip)

    def compile(self, graph: Path) -> Path:
        """Returns the compiled file."""
        if self.chip.vendor is not chips.QUALCOMM:
            return _aot_compile(graph, self.chip)
        compiled = graph.with_suffix(".compiled")
        traffic = compiler.compile_graph(
            graph, compiled, self.chip, self._qualcomm_libraries, shares_weights=self._shares_weights
        )
        for name, counts in traffic.items():
            self.traffic[name].update(counts)
        return compiled


def _compile_section(
    bundle: Bundle, section: str, graph: Path, graph_compiler: _GraphCompiler, reports: Reports
) -> None:
    """Replaces the file `graph` by its compiled form. A large main model is compiled in parts."""
    max_bytes = _PART_BYTES.get(graph_compiler.chip.vendor.name)
    parts = partitioning.split(graph, max_bytes) if max_bytes and section == contract.MAIN else [graph]
    compiled = []
    for number, part in enumerate(parts, start=1):
        detail = f", part {number} of {len(parts)}" if len(parts) > 1 else ""
        reports.send(progress=f"compiling {section}{detail}")
        compiled.append(graph_compiler.compile(part))
        part.unlink()
    if len(compiled) == 1:
        compiled[0].replace(graph)
        return
    partitioning.join(compiled, outline.signature_ports(bundle, section), graph)
    for part in compiled:
        part.unlink()


def _warn_of_long_context(bundle: Bundle, reports: Reports) -> None:
    shapes = conformance.main_shapes(outline.signature_ports(bundle, contract.MAIN))
    slots = max(shape.slots for shape in shapes.values())
    if slots > _MOST_QUALCOMM_SLOTS:
        reports.send(
            warning=f"Qualcomm's compiler may not finish for a cache of {slots:,} slots. If it does not, convert the "
            f"checkpoint with --context {_MOST_QUALCOMM_SLOTS}."
        )


def _check_sdk(chip: chips.Chip) -> None:
    if chip.vendor is chips.INTEL:
        intel.check_openvino()
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it would send telemetry
    is_in_environment = chip.vendor is chips.GOOGLE and os.environ.get("GOOGLE_TENSOR_COMPILER_LIB")
    if not (chip.name == chips.STAND_IN or is_in_environment or importlib.util.find_spec(chip.vendor.sdk)):
        raise Error(
            f"Compiling for {chip.name} needs its vendor's SDK, which is missing. Install it with "
            f"`pip install {chip.vendor.package}`, or use --soc {chips.STAND_IN}, a stand-in that runs anywhere."
        )


def _aot_compile(graph: Path, chip: chips.Chip) -> Path:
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


def _check_fits_float16(bundle: Bundle, graphs: dict[str, Path], chip: chips.Chip) -> None:
    """Refuses a graph that was not converted for an NPU, if it would overflow there.

    The norms of a16w8 and a16w4 cannot overflow, and `convert` has measured all their tensors.
    """
    peak = _largest_activation(bundle, graphs)
    if peak > chips.FLOAT16_MAX:
        remedy = "Use the CPU of that chip."
        if sdk.has_int16_attention(chip):
            remedy = "Convert the checkpoint with --quantize a16w8, whose graphs keep inside that range."
        raise Error(
            f"A tensor of {bundle.path} reaches {peak:,.0f}, and {chip.name} computes in float16, which ends at "
            f"{chips.FLOAT16_MAX:,.0f}. {remedy}"
        )


def _largest_activation(bundle: Bundle, graphs: dict[str, Path]) -> float:
    """Returns the largest magnitude that `decode` computes for a few tokens, each at position 0.

    A norm squares the residual stream, which is largest at a text's first token.
    """
    signatures = outline.signature_ports(bundle, contract.MAIN)
    decode_ports = conformance.largest_decode(signatures)
    name = next(name for name, ports in signatures.items() if ports is decode_ports)
    probed = graphs[contract.MAIN].with_suffix(".probed")
    weight_cache = probed.with_suffix(".packed")  # keeps XNNPACK's copy of the weights out of memory
    _write_with_intermediates(graphs[contract.MAIN], name, probed)

    device = Device.create(create_environment(), "cpu", None)
    decode = Graph(device, probed, str(weight_cache)).bind(name)
    embedders = {
        port: Embedder(Graph(device, graphs[section]))
        for port, section in contract.EMBEDDERS.items()
        if port in decode.inputs and section in graphs
    }
    _set_position_zero(decode)
    peaks = []
    vocabulary_size = decode.outputs[contract.LOGITS].shape[-1]
    for token in range(1, vocabulary_size, max(vocabulary_size // _PROBED_TOKENS, 1)):
        for port, embedder in embedders.items():
            embeddings, _ = embedder.run([token])
            decode.inputs[port].write(embeddings)
        decode.run()
        peaks += [np.abs(buffer.fetch()).max() for buffer in decode.outputs.values()]
    probed.unlink()
    weight_cache.unlink(missing_ok=True)
    return float(max(peaks))


def _write_with_intermediates(source: Path, name: str, output: Path) -> None:
    """Writes one signature, with the float results of its additions, multiplications and linear layers as outputs."""
    model = read_signatures(np.memmap(source, np.uint8, "r").data, lambda other: other == name)
    graph = SignatureEditor(model, model.signatureDefs[0])
    ports = graph.ports("outputs")
    for operator in graph.subgraph.operators:
        result = operator.outputs[0]
        is_float = graph.tensors[result].type == schema.TensorType.FLOAT32
        if is_float and kind_of(model, operator) in _PROBED_OPERATORS and result not in ports.values():
            ports[f"result_{result}"] = result
    graph.set_ports("outputs", ports)
    write_tflite(model, output)


def _set_position_zero(decode: Signature) -> None:
    """Fills the rope and the masks for position 0, where nothing rotates and the row sees only itself."""
    for port, buffer in decode.inputs.items():
        if port in contract.ROPES:
            buffer.write(1 if port.endswith("cos") else 0)
        elif port in contract.MASKS:
            with buffer.editing() as mask:
                mask[..., :-1] = contract.MASKED
