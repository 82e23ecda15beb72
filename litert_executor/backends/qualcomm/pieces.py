"""The pieces of a compiled signature: each is one graph in one of Qualcomm's context binaries."""

from typing import Any, NamedTuple

from flatbuffers import flexbuffers

from litert_executor.graph.editing import text
from litert_executor.graph.outline import DISPATCHED


class Piece(NamedTuple):
    name: str  # of its graph: qnn_partition_N
    binary: slice  # of the .tflite file
    inputs: list[int]  # tensors of the signature's subgraph
    outputs: list[int]

    @property
    def number(self) -> int:
        return int(self.name.rpartition("_")[2])


def piece_of(model: Any, operator: Any) -> Piece | None:
    """The compiled piece behind an operation.

    None for an operation that was not compiled. Other vendors' pieces have the same form.
    """
    if text(model.operatorCodes[operator.opcodeIndex].customCode or "") != DISPATCHED:
        return None
    options = flexbuffers.Loads(bytes(operator.customOptions))
    binary = slice(options["bytecode_offset"], options["bytecode_offset"] + options["bytecode_size"])
    return Piece(options["name"], binary, list(operator.inputs), list(operator.outputs))


def pieces_of(model: Any, signature: Any) -> list[Piece]:
    return [piece for one in model.subgraphs[signature.subgraphIndex].operators if (piece := piece_of(model, one))]
