"""Splits a graph between its layers into parts that a compiler has the memory for, and joins the compiled parts.

Each part has every signature, so the signatures still share its weights. In the joined graph, a signature runs one
compiled piece after another. A tensor that passes between parts is a port of both, under one name.
"""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from litert_executor.backends.qualcomm.compiler import piece_of
from litert_executor.bundle.conformance import Ports
from litert_executor.graph.editing import (
    ABSENT,
    SignatureEditor,
    add_signature,
    empty_model,
    kind_of,
    model_beside,
    read_signatures,
    text,
    without_unused,
)
from litert_executor.graph.outline import each
from litert_executor.graph.writer import write_tflite

_MAX_OPERATORS = 9000  # of a signature in one part. The time of Qualcomm's compiler grows faster than their number.
_ALIGNMENT = 4096  # of a compiled binary in the file
_BinaryKey = tuple[Path, int]  # a compiled part, and the binary's offset in it


class _Piece(NamedTuple):
    """An operator that runs compiled code."""

    operator: Any
    binary: _BinaryKey
    name: str  # of its entry point in the binary


def split(source: Path, max_bytes: float) -> list[Path]:
    """Writes parts of about `max_bytes` of weights or fewer, beside `source`. If one would do, returns `source`."""
    content = np.memmap(source, np.uint8, "r").data
    operators = max(subgraph.OperatorsLength() for subgraph in each(schema.Model.GetRootAs(content), "Subgraphs"))
    count = math.ceil(max(len(content) / max_bytes, operators / _MAX_OPERATORS))
    if count == 1:
        return [source]
    model = read_signatures(content)
    graphs = [SignatureEditor(model, signature) for signature in model.signatureDefs]
    part_of_weight = _assign_weights(max(graphs, key=lambda graph: len(graph.subgraph.operators)), count)
    parts = [model_beside(model) for _ in range(max(part_of_weight.values()) + 1)]
    for graph in graphs:
        _split_signature(graph, part_of_weight, parts)
    paths = [source.with_name(f"{source.stem}_part_{number}.tflite") for number in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        write_tflite(without_unused(part), path)
    return paths


def _weight_buffer(graph: SignatureEditor, operator: Any) -> int:
    """Returns the buffer of a linear layer's weight. For any other operator it is 0, the empty buffer."""
    is_linear = kind_of(graph.model, operator) == schema.BuiltinOperator.FULLY_CONNECTED
    return graph.tensors[operator.inputs[1]].buffer if is_linear else 0


def _assign_weights(graph: SignatureEditor, count: int) -> dict[int, int]:
    """Returns the part of each weight buffer. A new part starts only at the first linear layer after a softmax."""
    weights = [_weight_buffer(graph, operator) for operator in graph.subgraph.operators]
    sizes = {weight: len(graph.model.buffers[weight].data) for weight in weights if weight}
    part_of_weight = {}
    part = 0
    assigned_bytes = 0
    follows_softmax = False
    for operator, weight in zip(graph.subgraph.operators, weights, strict=True):
        follows_softmax |= kind_of(graph.model, operator) == schema.BuiltinOperator.SOFTMAX
        if weight:
            if follows_softmax and assigned_bytes >= (part + 1) * sum(sizes.values()) / count:
                part += 1
            part_of_weight[weight] = part
            assigned_bytes += sizes[weight]
            follows_softmax = False
    return part_of_weight


def _split_signature(graph: SignatureEditor, part_of_weight: dict[int, int], parts: Sequence[Any]) -> None:
    """Adds a signature to each part that runs any of its operators."""
    inputs = set(graph.ports("inputs").values())
    outputs = set(graph.ports("outputs").values())
    port_names = {index: name for side in ("inputs", "outputs") for name, index in graph.ports(side).items()}

    operators: list[list[Any]] = [[] for _ in parts]
    producer: dict[int, int] = {}  # the part that computes each tensor
    current = 0
    for operator in graph.subgraph.operators:
        current = max(current, part_of_weight.get(_weight_buffer(graph, operator), 0))
        # New keys and values may be quantized at the graph's very end. That stays in the part that computed them.
        converts_output = len(operator.inputs) == 1 and operator.outputs[0] in port_names
        part = producer.get(operator.inputs[0], current) if converts_output else current
        operators[part].append(operator)
        producer |= dict.fromkeys(operator.outputs, part)

    reads = [{index for operator in own for index in operator.inputs} for own in operators]
    reads[0] |= inputs.difference(*reads)  # inputs that nothing reads must stay too
    for part in (part for part in range(len(parts)) if operators[part]):
        part_inputs = [index for index in reads[part] if index in inputs or producer.get(index, part) < part]
        part_outputs = [index for index in outputs.union(*reads[part + 1 :]) if producer.get(index) == part]
        subgraph = copy.copy(graph.subgraph)
        subgraph.operators = operators[part]
        ports = (
            {port_names.get(index, f"t{index}"): index for index in sorted(side)}
            for side in (part_inputs, part_outputs)
        )
        add_signature(parts[part], text(graph.signature.signatureKey), subgraph, *ports)


def join(parts: Sequence[Path], signatures: dict[str, Ports], output: Path) -> None:
    """Joins compiled parts into one graph. `signatures` are those of the graph that they were split from."""
    whole = empty_model()
    graphs = {name: SignatureEditor.new(whole, name) for name in signatures}
    ports: dict[str, dict[str, int]] = {name: {} for name in signatures}  # of the parts so far, by signature
    binaries: dict[_BinaryKey, memoryview] = {}
    pieces: list[_Piece] = []
    for path in parts:
        content = np.memmap(path, np.uint8, "r").data
        model = read_signatures(content)
        _append_tables(model, whole)
        for signature in model.signatureDefs:
            name = text(signature.signatureKey)
            part = SignatureEditor(model, signature)
            _append_signature(part, graphs[name], ports[name])
            for operator in part.subgraph.operators:
                piece = piece_of(whole, operator)
                if piece:
                    binaries[path, piece.binary.start] = content[piece.binary]
                    pieces.append(_Piece(operator, (path, piece.binary.start), piece.name))
    for name, graph in graphs.items():
        graph.set_ports("inputs", {port: ports[name][port] for port in signatures[name].inputs})
        graph.set_ports("outputs", {port: ports[name][port] for port in signatures[name].outputs})
    _write_with_binaries(whole, pieces, binaries, output)


def _append_tables(part: Any, whole: Any) -> None:
    """Appends a part's buffers and operator codes to the whole's, and renumbers the part's references to them."""
    for subgraph in part.subgraphs:
        for tensor in subgraph.tensors:
            if tensor.buffer:  # 0 is the empty buffer in every model
                tensor.buffer += len(whole.buffers)
        for operator in subgraph.operators:
            operator.opcodeIndex += len(whole.operatorCodes)
    whole.metadata = [schema.MetadataT(entry.name, entry.buffer + len(whole.buffers)) for entry in part.metadata]
    whole.buffers += part.buffers
    whole.operatorCodes += part.operatorCodes


def _append_signature(part: SignatureEditor, whole: SignatureEditor, ports: dict[str, int]) -> None:
    """Moves a part's tensors and operators into the whole. `ports` has the earlier parts', and gains this one's."""
    part_ports = part.ports("inputs") | part.ports("outputs")
    new_index = {ABSENT: ABSENT} | {index: ports[name] for name, index in part_ports.items() if name in ports}
    new_index |= {index: whole.add(tensor) for index, tensor in enumerate(part.tensors) if index not in new_index}
    ports |= {name: new_index[index] for name, index in part_ports.items()}
    for operator in part.subgraph.operators:
        operator.inputs = [new_index[index] for index in operator.inputs]
        operator.outputs = [new_index[index] for index in operator.outputs]
    whole.subgraph.operators += part.subgraph.operators


def _write_with_binaries(model: Any, pieces: list[_Piece], binaries: dict[_BinaryKey, memoryview], path: Path) -> None:
    """Writes the model, and the compiled binaries after it. Their offsets are in the model, so it is written twice."""
    end = 0
    offsets = {}
    for _ in range(2):
        for key, content in binaries.items():
            offsets[key] = math.ceil(end / _ALIGNMENT) * _ALIGNMENT
            end = offsets[key] + len(content)
        for operator, key, name in pieces:
            operator.customOptions = _dispatch_options(name, offsets[key], len(binaries[key]))
        write_tflite(model, path)
        end = path.stat().st_size
    with path.open("r+b") as file:
        for key, content in binaries.items():
            file.seek(offsets[key])
            file.write(content)


def _dispatch_options(name: str, offset: int, size: int) -> list[int]:
    """Encodes the options of a compiled piece. Their length does not depend on the numbers."""
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.UInt("bytecode_offset", offset, byte_width=8)
        builder.UInt("bytecode_size", size, byte_width=8)
        builder.String("name", name)
    return list(builder.Finish())
