"""Appends operators to a signature, and works out the shapes of their results. Tensors go by their indices."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray

from litert_executor.graph.editing import SignatureEditor, copy_with, needed_for


class Builder:
    def __init__(self, graph: SignatureEditor) -> None:
        self.graph = graph
        self._constants: dict[Hashable, int] = {}

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[list[Any]]:
        """Takes all operators out, and yields them. Of those that are appended, the ones that no output needs go."""
        subgraph = self.graph.subgraph
        operators = subgraph.operators
        subgraph.operators = []
        yield operators
        subgraph.operators, _ = needed_for(subgraph, subgraph.outputs)

    def shape(self, tensor: int) -> list[int]:
        return [int(size) for size in self.graph.tensors[tensor].shape]

    def size(self, tensor: int) -> int:
        return math.prod(self.shape(tensor))

    def is_constant(self, tensor: int) -> bool:
        return self._data(tensor) is not None

    def integers(self, tensor: int) -> list[int]:
        return np.frombuffer(self._data(tensor), np.int32).tolist()

    def constant(self, values: NDArray[Any]) -> int:
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = self.graph.constant(values)
        return self._constants[key]

    def like(self, tensor: int, shape: Sequence[int]) -> int:
        """Adds a tensor with another's type and scale."""
        name = f"n{len(self.graph.tensors)}"
        return self.graph.add(copy_with(self.graph.tensors[tensor], shape=list(shape), shapeSignature=None, name=name))

    def append(self, operator: Any) -> None:
        self.graph.subgraph.operators.append(operator)

    def repeat(self, operator: Any, inputs: Sequence[int], shape: Sequence[int]) -> int:
        """Appends a copy of an operator for other inputs, on which its result has this shape."""
        output = self.like(operator.outputs[0], shape)
        self.append(copy_with(operator, inputs=list(inputs), outputs=[output]))
        return output

    def reshape(self, tensor: int, shape: Sequence[int]) -> int:
        return tensor if self.shape(tensor) == list(shape) else self.reshape_into(tensor, self.like(tensor, shape))

    def reshape_into(self, tensor: int, output: int) -> int:
        return self.graph.run(Kind.RESHAPE, [tensor, self._vector(self.shape(output))], output)

    def narrow(self, tensor: int, axis: int, begin: int, size: int) -> int:
        shape = self.shape(tensor)
        if size == shape[axis]:
            return tensor
        begins = [0] * len(shape)
        begins[axis] = begin
        shape[axis] = size
        return self.graph.run(Kind.SLICE, [tensor, self._vector(begins), self._vector(shape)], self.like(tensor, shape))

    def concatenate(self, tensors: Sequence[int], axis: int) -> int:
        if len(tensors) == 1:
            return tensors[0]
        shape = self.shape(tensors[0])
        shape[axis] = sum(self.shape(tensor)[axis] for tensor in tensors)
        output = self.like(tensors[0], shape)
        return self.graph.run(Kind.CONCATENATION, tensors, output, schema.ConcatenationOptionsT(axis))

    def _vector(self, values: Sequence[int]) -> int:
        return self.constant(np.array(values, np.int32))

    def _data(self, tensor: int) -> Any:
        return self.graph.model.buffers[self.graph.tensors[tensor].buffer].data
