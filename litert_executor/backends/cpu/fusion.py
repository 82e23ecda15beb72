"""Derives the CPU's graph from a bundle's plain one, so that no bundle needs to hold an operation of ours."""

import json
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from ai_edge_litert import schema_py_generated as schema

from litert_executor.backends.cpu.attention_fusion import fuse_attention
from litert_executor.backends.cpu.fused_graph import OUTLINE_KEY, NotFusableError
from litert_executor.backends.cpu.kernel import Recipe
from litert_executor.backends.cpu.matmul_fusion import Packed, fuse_linears
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.graph import outline
from litert_executor.graph.dataflow import PatternError
from litert_executor.graph.editing import (
    SignatureEditor,
    add_signature,
    model_beside,
    needed_for,
    read_signatures,
    without_unused,
)
from litert_executor.graph.writer import pack_tflite


def write_fused(bundle: Bundle, section: str, file: BinaryIO, recipe: Recipe) -> None:
    bundle.copy(section, None)  # so that damage is reported as such
    ports = outline.signature_ports(bundle, section)
    if section == contract.MAIN:  # the operation reads any number of slots, so one size's signatures serve them all
        names = {shape: name for name, one in ports.items() if (shape := one.shape())}
        shapes = contract.shapes_to_run(names)
        context = max(shape.slots for shape in shapes)
        runs = {names[shape]: names[contract.Shape(shape.role, shape.rows, context)] for shape in shapes}
    else:
        reduced = [name for name, one in ports.items() if contract.DRAFT_LOGITS in one.outputs]
        runs = {name: name for name in reduced or ports}

    source, content = bundle.mapped(section)
    plain = read_signatures(content, set(runs.values()).__contains__)
    fused = model_beside(plain)
    # The plain weights' pages go as each is packed, so that the process never holds two copies of the model.
    packed = Packed(lambda: source.madvise(mmap.MADV_DONTNEED)) if recipe.has_linears else None
    for signature in plain.signatureDefs:
        _add_fused(fused, SignatureEditor(plain, signature), packed)
    write_outlined(
        fused, {name: [runs[name], ports[name].input_shapes(), list(ports[name].outputs)] for name in runs}, file
    )


def write_outlined(model: Any, described: Mapping[str, Sequence[object]], file: BinaryIO) -> None:
    """Writes a model with our own operations, and with the outline that `FusedGraph` reads."""
    fused = without_unused(model)
    fused.metadata = [schema.MetadataT(OUTLINE_KEY, len(fused.buffers))]
    fused.buffers.append(schema.BufferT(data=json.dumps(described).encode()))
    pack_tflite(fused, file, inline_bytes=0)  # LiteRT gives a custom operation only constants that are aligned


def _add_fused(model: Any, graph: SignatureEditor, packed: Packed | None) -> None:
    name = graph.signature.signatureKey.decode()
    try:
        fuse_attention(graph)
        if packed is not None:
            fuse_linears(graph, packed)
    except (PatternError, ValueError, LookupError) as error:  # the last two: other shapes, or other numbers of operands
        raise NotFusableError(f"{name} has operations of an unknown form ({error})") from error
    outputs = {port: index for port, index in graph.ports("outputs").items() if not contract.cache_of_slice(port)}
    _, needed = needed_for(graph.subgraph, outputs.values())
    inputs = {port: index for port, index in graph.ports("inputs").items() if index in needed}
    if any(map(contract.is_cache, inputs)):
        raise NotFusableError(f"{name} reads a cache outside its attention")
    add_signature(model, name, graph.subgraph, inputs, outputs)
