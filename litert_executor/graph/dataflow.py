"""Pattern matching on a signature: which operator produces a tensor, which consume it, and where its values lie."""

import collections
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import OperatorCodeT
from numpy.typing import NDArray

from litert_executor.graph.editing import SignatureEditor, kind_of

LAYOUT_OPS = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.SLICE)  # they move values, and change none


class PatternError(Exception):
    """The graph does not have the form that a pass expects."""


class Origin(NamedTuple):
    """The tensor in which another's values were computed, before any layout operators."""

    tensor: int
    indices: NDArray[np.int32]  # in the other's shape: where each value lies in the flattened `tensor`


class Dataflow:
    """A signature's operators as they are when this is made. Tensors go by their indices."""

    def __init__(self, graph: SignatureEditor) -> None:
        self.graph = graph
        self.input_names = {tensor: name for name, tensor in graph.ports("inputs").items()}
        self.producers = {tensor: operator for operator in graph.subgraph.operators for tensor in operator.outputs}
        self._consumers: dict[int, list[Any]] = collections.defaultdict(list)
        for operator in graph.subgraph.operators:
            for tensor in set(operator.inputs):
                self._consumers[tensor].append(operator)

    def shape(self, tensor: int) -> tuple[int, ...]:
        return tuple(map(int, self.graph.tensors[tensor].shape))

    def size(self, tensor: int) -> int:
        return math.prod(self.shape(tensor))

    def kind(self, tensor: int) -> int | None:
        """The kind of the operator that produces a tensor. None for an input or a constant."""
        return kind_of(self.graph.model, self.producers[tensor]) if tensor in self.producers else None

    def operands(self, tensor: int, *kinds: int) -> list[int]:
        """The inputs of a tensor's producer. Raises unless that is one of `kinds`, without a fused activation."""
        kind = self.kind(tensor)
        if kind not in kinds or getattr(self.producers[tensor].builtinOptions, "fusedActivationFunction", None):
            raise PatternError(f"tensor {tensor} comes from an operation of kind {kind}")
        return list(self.producers[tensor].inputs)

    def results(self, tensor: int) -> list[int]:
        """The outputs of the operators that consume a tensor."""
        return [operator.outputs[0] for operator in self._consumers[tensor]]

    def values(self, tensor: int, dtype: Any) -> NDArray[Any]:
        """The values of a constant, flattened."""
        data = self.graph.model.buffers[self.graph.tensors[tensor].buffer].data
        if data is None:
            raise PatternError(f"tensor {tensor} is not a constant")
        return np.frombuffer(data, dtype)

    def integers(self, tensor: int) -> list[int]:
        return self.values(tensor, np.int32).tolist()

    def before(self, tensor: int, kinds: Collection[int] = LAYOUT_OPS) -> int:
        """Follows a tensor back through the first inputs of operators of these kinds."""
        while self.kind(tensor) in kinds:
            tensor = self.producers[tensor].inputs[0]
        return tensor

    def after(self, tensors: Iterable[int]) -> set[int]:
        """These tensors, and all that depend on them."""
        found = set(tensors)
        for operator in self.graph.subgraph.operators:
            if found.intersection(operator.inputs):
                found.update(operator.outputs)
        return found

    def before_reshapes(self, tensor: int) -> int:
        return self.before(tensor, (Kind.RESHAPE,))

    def origin(self, tensor: int) -> Origin:
        if self.kind(tensor) not in LAYOUT_OPS:
            return Origin(tensor, np.arange(self.size(tensor), dtype=np.int32).reshape(self.shape(tensor)))
        earlier = self.origin(self.producers[tensor].inputs[0])
        return Origin(earlier.tensor, self.apply_layout_op(tensor, earlier.indices))

    def apply_layout_op(self, tensor: int, values: NDArray[np.int32]) -> NDArray[np.int32]:
        """Rearranges `values` as the layout operator that produces `tensor` does."""
        shape = self.shape(tensor)
        if self.kind(tensor) == Kind.RESHAPE:
            return values.reshape(shape)
        argument = self.integers(self.producers[tensor].inputs[1])  # the order of the axes, or where a slice begins
        if self.kind(tensor) == Kind.TRANSPOSE:
            return values.transpose(argument)
        return values[tuple(slice(begin, begin + size) for begin, size in zip(argument, shape, strict=True))]

    def replace(self, result: int, operation: str, plan: NDArray[np.int32], operands: list[int]) -> None:
        """Turns the producer of `result` into one of our custom operations.

        LiteRT shows a custom operation only its inputs' shapes, so it also gets an unread input shaped like `result`.
        """
        graph = self.graph
        shape_port = f"like_{'_'.join(map(str, self.shape(result)))}"
        if shape_port not in graph.ports("inputs"):
            graph.add_port("inputs", shape_port, graph.tensor(self.shape(result)))
        codes = graph.model.operatorCodes
        if all(code.customCode != operation for code in codes):
            codes.append(OperatorCodeT(Kind.CUSTOM, operation, builtinCode=Kind.CUSTOM))
        operator = self.producers[result]
        operator.opcodeIndex = [code.customCode for code in codes].index(operation)
        operator.builtinOptionsType = 0
        operator.builtinOptions = None
        operator.inputs = [graph.constant(plan), graph.ports("inputs")[shape_port], *operands]
