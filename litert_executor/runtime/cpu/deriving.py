"""Derives the CPU's graph from a bundle's plain one, so that no bundle needs to hold an operation of ours."""

import json
import mmap
from typing import Any, BinaryIO

from ai_edge_litert import schema_py_generated as schema

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.runtime import outline
from litert_executor.runtime.cpu.attentions import fuse_attention
from litert_executor.runtime.cpu.dataflow import PatternError
from litert_executor.runtime.cpu.fused_graph import OUTLINE_KEY, NotFusableError
from litert_executor.runtime.cpu.kernel import Recipe
from litert_executor.runtime.cpu.linears import Packed, fuse_linears
from litert_executor.runtime.graph_editing import (
    SignatureEditor,
    add_signature,
    empty_model,
    needed_for,
    read_signatures,
)
from litert_executor.runtime.tflite_writer import pack_tflite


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

    with bundle.path.open("rb") as opened:
        source, place = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ), bundle.sections[section]
    plain, fused = (
        read_signatures(memoryview(source)[place.begin :][: place.size], set(runs.values()).__contains__),
        empty_model(),
    )
    # The plain weights' pages go as each is packed, so that the process never holds two copies of the model.
    packed = Packed(lambda: source.madvise(mmap.MADV_DONTNEED)) if recipe.has_linears else None
    for signature in plain.signatureDefs:
        _add_fused(fused, SignatureEditor(plain, signature), packed)
    used = {tensor.buffer for subgraph in fused.subgraphs for tensor in subgraph.tensors}
    fused.buffers = [buffer if index in used else schema.BufferT() for index, buffer in enumerate(plain.buffers)]
    fused.operatorCodes = plain.operatorCodes

    described = {name: [runs[name], ports[name].input_shapes(), list(ports[name].outputs)] for name in runs}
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
