"""Follows values through a signature's operations, and replaces some by ours."""

import collections
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import OperatorCodeT
from numpy.typing import NDArray

from litert_executor.graph.editing import SignatureEditor, kind_of

MOVES = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.SLICE)  # they change no value


class PatternError(Exception):
    """The graph is not as our converter writes it."""


class Source(NamedTuple):
    """Where a tensor's values were computed."""

    tensor: int
    places: NDArray[np.int32]  # of each value, in that tensor laid flat


class Dataflow:
    """Tensors go by their indices."""

    def __init__(self, graph: SignatureEditor) -> None:
        self.graph, self.inputs = graph, {index: name for name, index in graph.ports("inputs").items()}
        self.makers = {index: operator for operator in graph.subgraph.operators for index in operator.outputs}
        self.users: dict[int, list[Any]] = collections.defaultdict(list)
        for operator in graph.subgraph.operators:
            for index in set(operator.inputs):
                self.users[index].append(operator)

    def shape(self, tensor: int) -> tuple[int, ...]:
        return tuple(map(int, self.graph.tensors[tensor].shape))

    def size(self, tensor: int) -> int:
        return math.prod(self.shape(tensor))

    def kind(self, tensor: int) -> int | None:
        """The kind of the operation that makes a tensor."""
        return kind_of(self.graph.model, self.makers[tensor]) if tensor in self.makers else None

    def operands(self, tensor: int, *kinds: int) -> list[int]:
        """The inputs of the operation that makes a tensor, which must be of one of these kinds."""
        options = self.makers[tensor].builtinOptions if tensor in self.makers else None
        if self.kind(tensor) not in kinds or getattr(options, "fusedActivationFunction", None):
            raise PatternError(f"tensor {tensor} comes from an operation of kind {self.kind(tensor)}")
        return list(self.makers[tensor].inputs)

    def results(self, tensor: int) -> list[int]:
        """The outputs of the operations that read a tensor."""
        return [operator.outputs[0] for operator in self.users[tensor]]

    def values(self, tensor: int, dtype: Any) -> NDArray[Any]:
        """The values of a constant, laid flat."""
        if (data := self.graph.model.buffers[self.graph.tensors[tensor].buffer].data) is None:
            raise PatternError(f"tensor {tensor} is not a constant")
        return np.frombuffer(data, dtype)

    def integers(self, tensor: int) -> list[int]:
        return self.values(tensor, np.int32).tolist()

    def unshaped(self, tensor: int) -> int:
        return self.unmoved(tensor, (Kind.RESHAPE,))

    def unmoved(self, tensor: int, kinds: Collection[int] = MOVES) -> int:
        """The tensor in which its values were computed, before any operations of these kinds."""
        while self.kind(tensor) in kinds:
            tensor = self.makers[tensor].inputs[0]
        return tensor

    def source(self, tensor: int) -> Source:
        if self.kind(tensor) not in MOVES:
            return Source(tensor, np.arange(self.size(tensor), dtype=np.int32).reshape(self.shape(tensor)))
        earlier = self.source(self.makers[tensor].inputs[0])
        return Source(earlier.tensor, self.moved(earlier.places, tensor))

    def moved(self, values: NDArray[np.int32], tensor: int) -> NDArray[np.int32]:
        """What the move that makes `tensor` would make of `values`."""
        shape, kind = self.shape(tensor), self.kind(tensor)
        if kind == Kind.RESHAPE:
            return values.reshape(shape)
        given = self.integers(self.makers[tensor].inputs[1])
        if kind == Kind.TRANSPOSE:
            return values.transpose(given)
        return values[tuple(slice(begin, begin + size) for begin, size in zip(given, shape, strict=True))]

    def input_behind(self, tensor: int) -> str | None:
        """The signature's input that the tensor only repeats or rearranges, if there is one."""
        return self.inputs.get(self.unmoved(tensor, (*MOVES, Kind.CONCATENATION)))

    def replace(self, result: int, operation: str, plan: NDArray[np.int32], operands: list[int]) -> None:
        """Has one of our operations make `result`."""
        graph, like = self.graph, f"like_{'_'.join(map(str, self.shape(result)))}"
        if like not in graph.ports("inputs"):
            graph.add_port("inputs", like, graph.tensor(self.shape(result)))
        if operation not in (names := [code.customCode for code in graph.model.operatorCodes]):
            graph.model.operatorCodes.append(OperatorCodeT(Kind.CUSTOM, operation, builtinCode=Kind.CUSTOM))
        operator = self.makers[result]
        operator.opcodeIndex = [*names, operation].index(operation)
        operator.builtinOptionsType, operator.builtinOptions = 0, None
        operator.inputs = [graph.constant(plan), graph.ports("inputs")[like], *operands]
