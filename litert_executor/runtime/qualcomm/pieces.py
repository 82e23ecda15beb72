"""The pieces of a compiled signature: each is one graph in one of Qualcomm's context binaries."""

from typing import Any, NamedTuple

from flatbuffers import flexbuffers

from litert_executor.runtime.graph_editing import text
from litert_executor.runtime.outline import DISPATCHED


class Piece(NamedTuple):
    name: str  # of its graph: qnn_partition_N
    binary: slice  # of the .tflite file
    inputs: list[int]  # tensors of the signature's subgraph
    outputs: list[int]

    @property
    def number(self) -> int:
        return int(self.name.rpartition("_")[2])


def pieces_of(model: Any, signature: Any) -> list[Piece]:
    pieces = []
    for operator in model.subgraphs[signature.subgraphIndex].operators:
        if text(model.operatorCodes[operator.opcodeIndex].customCode or "") == DISPATCHED:
            options = flexbuffers.Loads(bytes(operator.customOptions))
            binary = slice(options["bytecode_offset"], options["bytecode_offset"] + options["bytecode_size"])
            pieces.append(Piece(options["name"], binary, list(operator.inputs), list(operator.outputs)))
    return pieces
