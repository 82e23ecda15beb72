"""Cuts a graph between its layers into parts that a compiler has the memory for, and joins what it makes of them.

A part has every signature, so they still share its weights. Joined, a signature runs one compiled piece after another.
"""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from litert_executor.backends.qualcomm.pieces import piece_of
from litert_executor.bundle.conformance import Ports
from litert_executor.graph.editing import SignatureEditor, add_signature, empty_model, kind_of, read_signatures, text
from litert_executor.graph.writer import write_tflite

_ALIGNMENT = 4096  # of a compiled binary in the file


def cut(source: Path, most_bytes: float) -> list[Path]:
    """Parts with about `most_bytes` of weights or fewer, beside `source`. If one would do, that is `source` itself."""
    if (count := math.ceil(source.stat().st_size / most_bytes)) == 1:
        return [source]
    model, _ = _read(source)
    graphs = [SignatureEditor(model, signature) for signature in model.signatureDefs]
    part_of_weight = _shared_out(graphs, count)
    parts = [empty_model() for _ in range(max(part_of_weight.values()) + 1)]
    for part in parts:
        part.operatorCodes, part.buffers = model.operatorCodes, model.buffers
    for graph in graphs:
        _cut_signature(graph, part_of_weight, parts)
    paths = [source.with_name(f"{source.stem}_part_{number}.tflite") for number in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        used = {tensor.buffer for subgraph in part.subgraphs for tensor in subgraph.tensors}
        part.buffers = [buffer if index in used else schema.BufferT() for index, buffer in enumerate(model.buffers)]
        write_tflite(part, path)
    return paths


def join(parts: Sequence[Path], signatures: dict[str, Ports], output: Path) -> None:
    """Joins compiled parts into one graph.

    `parts` are compiled, and `signatures` are those of the graph that they were cut from.
    """
    whole, binaries = empty_model(), dict[tuple[Path, int], memoryview]()
    graphs = {name: (SignatureEditor.new(whole, name), dict[str, int]()) for name in signatures}
    pieces: list[tuple[Any, tuple[Path, int], str]] = []  # each operation, its binary, and its name in there
    for path in parts:
        model, content = _read(path)
        shifts = len(whole.buffers), len(whole.operatorCodes)
        whole.buffers, whole.operatorCodes = whole.buffers + model.buffers, whole.operatorCodes + model.operatorCodes
        whole.metadata = [schema.MetadataT(entry.name, entry.buffer + shifts[0]) for entry in model.metadata]
        for signature in model.signatureDefs:
            for operator in _append(SignatureEditor(model, signature), *graphs[text(signature.signatureKey)], *shifts):
                if piece := piece_of(whole, operator):
                    binary = path, piece.binary.start
                    binaries[binary] = content[piece.binary]
                    pieces.append((operator, binary, piece.name))
    for name, (graph, ports) in graphs.items():
        for side, names in (("inputs", signatures[name].inputs), ("outputs", signatures[name].outputs)):
            graph.set_ports(side, {port: ports[port] for port in names})

    end = 0
    for _ in range(2):  # the binaries follow the model, whose size is known once it has been written
        starts = {}
        for binary, content in binaries.items():
            starts[binary] = end + -end % _ALIGNMENT
            end = starts[binary] + len(content)
        for operator, binary, name in pieces:
            operator.customOptions = _dispatch_options(name, starts[binary], len(binaries[binary]))
        write_tflite(whole, output)
        end = output.stat().st_size
    with output.open("r+b") as file:
        for binary, content in binaries.items():
            file.seek(starts[binary])
            file.write(content)


def _read(path: Path) -> tuple[Any, memoryview]:
    content = np.memmap(path, np.uint8, "r").data
    return read_signatures(content, lambda name: True), content


def _weight(graph: SignatureEditor, operator: Any) -> int | None:
    is_linear = kind_of(graph.model, operator) == schema.BuiltinOperator.FULLY_CONNECTED
    return graph.tensors[operator.inputs[1]].buffer if is_linear else None


def _shared_out(graphs: Sequence[SignatureEditor], count: int) -> dict[int, int]:
    """The part of each linear layer's weights, by their buffer. A cut comes before the first one after a softmax."""
    graph = max(graphs, key=lambda one: len(one.subgraph.operators))
    sizes = {
        weight: len(graph.model.buffers[weight].data)
        for operator in graph.subgraph.operators
        if (weight := _weight(graph, operator))
    }
    parts, part, done, follows_attention = {}, 0, 0, False
    for operator in graph.subgraph.operators:
        follows_attention |= kind_of(graph.model, operator) == schema.BuiltinOperator.SOFTMAX
        if weight := _weight(graph, operator):
            part += follows_attention and done >= (part + 1) * sum(sizes.values()) / count
            parts[weight], done, follows_attention = part, done + sizes[weight], False
    return parts


def _cut_signature(graph: SignatureEditor, part_of_weight: dict[int, int], parts: Sequence[Any]) -> None:
    inputs, outputs = graph.ports("inputs"), graph.ports("outputs")
    names = {index: name for name, index in [*inputs.items(), *outputs.items()]}
    part, maker, operators = 0, dict[int, int](), [list[Any]() for _ in parts]
    for operator in graph.subgraph.operators:
        part = max(part, part_of_weight.get(_weight(graph, operator) or 0, 0))
        is_slice = len(operator.inputs) == 1 and operator.outputs[0] in names  # it may be rounded at the graph's end
        home = maker.get(operator.inputs[0], part) if is_slice else part
        operators[home].append(operator)
        maker |= dict.fromkeys(operator.outputs, home)
    reads = [{index for operator in own for index in operator.inputs} for own in operators]
    reads[0] |= {*inputs.values()}.difference(*reads)  # those that nothing reads must stay too
    for number, own in enumerate(operators):
        if own:
            taken = [index for index in reads[number] if index in inputs.values() or maker.get(index, number) < number]
            wanted = {*outputs.values()}.union(*reads[number + 1 :])
            given = [index for index in wanted if maker.get(index) == number]
            subgraph = copy.copy(graph.subgraph)
            subgraph.operators = own
            ports = ({names.get(index, f"t{index}"): index for index in sorted(side)} for side in (taken, given))
            add_signature(parts[number], text(graph.signature.signatureKey), subgraph, *ports)


def _append(
    part: SignatureEditor, whole: SignatureEditor, ports: dict[str, int], buffers: int, codes: int
) -> list[Any]:
    """Returns the operations that it added. `ports` has those of the parts so far, and gains this one's."""
    own = part.ports("inputs") | part.ports("outputs")
    indices = {-1: -1} | {index: ports[name] for name, index in own.items() if name in ports}
    for index, tensor in enumerate(part.tensors):
        if index not in indices:
            tensor.buffer += buffers if tensor.buffer else 0
            indices[index] = whole.add(tensor)
    ports |= {name: indices[index] for name, index in own.items()}
    for operator in part.subgraph.operators:
        operator.inputs, operator.outputs = ([indices[i] for i in side] for side in (operator.inputs, operator.outputs))
        operator.opcodeIndex += codes
    whole.subgraph.operators += part.subgraph.operators
    return part.subgraph.operators


def _dispatch_options(name: str, offset: int, size: int) -> list[int]:
    """The options of a compiled piece. They have one length whatever the numbers."""
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.UInt("bytecode_offset", offset, byte_width=8)
        builder.UInt("bytecode_size", size, byte_width=8)
        builder.String("name", name)
    return list(builder.Finish())
