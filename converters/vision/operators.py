"""Writes a vision graph's operators straight from a checkpoint's weights. Tensors go by their indices.

Nothing is traced, so a graph of any size takes seconds, and only its quantized weights are in memory.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import ArrayLike
from torch import Tensor

from converters.checkpoint.weights import Weight
from converters.quantize.recipe import to_int8
from litert_executor.bundle import contract
from litert_executor.errors import Error
from litert_executor.graph.builder import Builder
from litert_executor.graph.editing import ABSENT, SignatureEditor, quantization

_SCORES_AT_ONCE = 1 << 20  # of attention. With more, they would not stay in a processor's cache.
_BINARY = {
    "+": (Kind.ADD, schema.AddOptionsT),
    "-": (Kind.SUB, schema.SubOptionsT),
    "*": (Kind.MUL, schema.MulOptionsT),
    "/": (Kind.DIV, schema.DivOptionsT),
    "max": (Kind.MAXIMUM, schema.MaximumMinimumOptionsT),
    "min": (Kind.MINIMUM, schema.MaximumMinimumOptionsT),
}


class Value:
    """A float tensor, with which arithmetic writes operators."""

    def __init__(self, ops: "Operators", index: int) -> None:
        self.ops = ops
        self.index = index
        self.shape = ops.builder.shape(index)

    def __add__(self, other: "Value | ArrayLike") -> "Value":
        return self._with("+", other)

    def __sub__(self, other: "Value | ArrayLike") -> "Value":
        return self._with("-", other)

    def __mul__(self, other: "Value | ArrayLike") -> "Value":
        return self._with("*", other)

    def __truediv__(self, other: "Value | ArrayLike") -> "Value":
        return self._with("/", other)

    def at_least(self, other: "Value | ArrayLike") -> "Value":
        return self._with("max", other)

    def at_most(self, other: "Value | ArrayLike") -> "Value":
        return self._with("min", other)

    def each(self, kind: int, options: Any = None) -> "Value":
        """Applies an operator of one operand."""
        return self.ops.run(kind, [self], self.shape, options)

    def reshape(self, *shape: int) -> "Value":
        rest = math.prod(self.shape) // -math.prod(shape) if -1 in shape else 0
        return Value(self.ops, self.ops.builder.reshape(self.index, [rest if size < 0 else size for size in shape]))

    def transpose(self, *order: int) -> "Value":
        return self.ops.run(Kind.TRANSPOSE, [self, self.ops.integers(order)], [self.shape[axis] for axis in order])

    def narrow(self, axis: int, begin: int, size: int) -> "Value":
        return Value(self.ops, self.ops.builder.narrow(self.index, axis % len(self.shape), begin, size))

    def reduce(self, kind: int, axis: int) -> "Value":
        """The axis stays, with size 1."""
        axis %= len(self.shape)
        shape = [1 if own == axis else size for own, size in enumerate(self.shape)]
        return self.ops.run(kind, [self, self.ops.integers([axis])], shape, schema.ReducerOptionsT(keepDims=True))

    def rows_at(self, indices: "Value") -> "Value":
        """`indices` are whole numbers in float, [count]."""
        whole = self.ops.run(Kind.CAST, [indices], indices.shape, kind=TensorType.INT32)
        return self.ops.run(Kind.GATHER, [self, whole], [*indices.shape, *self.shape[1:]], schema.GatherOptionsT())

    def _with(self, name: str, other: "Value | ArrayLike") -> "Value":
        right = other if isinstance(other, Value) else self.ops.constant(other)
        kind, options = _BINARY[name]
        return self.ops.run(kind, [self, right], np.broadcast_shapes(self.shape, right.shape), options())


class Operators:
    """One signature. Weights go by their names in the checkpoint, without `.weight` and `.bias`."""

    def __init__(self, model: Any, name: str, weights: Mapping[str, Weight], *, is_quantized: bool) -> None:
        self.graph = SignatureEditor.new(model, name)
        self.builder = Builder(self.graph)
        self._weights = weights
        self._is_quantized = is_quantized

    def input(self, port: str, shape: Sequence[int]) -> Value:
        kind = TensorType.INT32 if port == contract.PATCH_POSITIONS else TensorType.FLOAT32
        given = Value(self, self.graph.tensor(shape, kind))
        self.graph.add_port("inputs", port, given.index)
        return given.each(Kind.CAST) if kind == TensorType.INT32 else given

    def output(self, port: str, value: Value) -> None:
        self.graph.add_port("outputs", port, value.index)

    def run(
        self,
        operator: int,
        operands: Sequence[Value],
        shape: Sequence[int],
        options: Any = None,
        kind: int = TensorType.FLOAT32,
    ) -> Value:
        result = self.graph.tensor(shape, kind)
        return Value(self, self.graph.run(operator, [operand.index for operand in operands], result, options))

    def constant(self, values: ArrayLike) -> Value:
        return Value(self, self.builder.constant(np.atleast_1d(np.asarray(values, np.float32))))

    def integers(self, values: Sequence[int]) -> Value:
        return Value(self, self.builder.constant(np.array(values, np.int32)))

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        return Value(self, self.builder.concatenate([value.index for value in values], axis % len(values[0].shape)))

    def has(self, name: str) -> bool:
        return name in self._weights

    def read(self, name: str) -> Tensor:
        if name not in self._weights:
            raise Error(f"The checkpoint's vision encoder lacks the weight {name}. Restore the checkpoint's own files.")
        return self._weights[name].rows()

    def linear(self, name: str, x: Value, *, is_exact: bool = False) -> Value:
        bias = self.read(f"{name}.bias") if self.has(f"{name}.bias") else None
        return self.project(x, self.read(f"{name}.weight"), bias, is_exact=is_exact)

    def project(self, x: Value, matrix: Tensor, bias: Tensor | None = None, *, is_exact: bool = False) -> Value:
        """x [rows, inputs] times a matrix [outputs, inputs], which is in int8 unless it `is_exact` or the graph is."""
        if self._is_quantized and not is_exact:
            rows = to_int8(matrix)
            weights = self.graph.constant(rows.values.numpy())
            self.graph.tensors[weights].quantization = quantization(rows.scales)
        else:
            weights = self.graph.constant(matrix.numpy())
        operands = [x.index, weights, ABSENT if bias is None else self.constant(bias).index]
        options = schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=True)
        result = self.graph.tensor([x.shape[0], len(matrix)])
        return Value(self, self.graph.run(Kind.FULLY_CONNECTED, operands, result, options))

    def rms_norm(self, x: Value, epsilon: float) -> Value:
        """It first divides by the row's largest value, so that no square overflows an NPU's float16."""
        peak = x.each(Kind.ABS).reduce(Kind.REDUCE_MAX, -1).at_least(1.0)
        small = x / peak
        variance = (small * small).reduce(Kind.MEAN, -1) + self.constant(epsilon) / peak / peak
        return small * variance.each(Kind.RSQRT)

    def layer_norm(self, name: str, x: Value, epsilon: float) -> Value:
        normed = self.rms_norm(x - x.reduce(Kind.MEAN, -1), epsilon)
        return normed * self.read(f"{name}.weight") + self.read(f"{name}.bias")

    def activation(self, name: str, x: Value) -> Value:
        if name not in ("gelu", "gelu_pytorch_tanh"):
            raise Error(f"The vision encoder's activation is {name!r}, which is not supported. Use --text-only.")
        return x.each(Kind.GELU, schema.GeluOptionsT(approximate=name != "gelu"))

    def attention(self, queries: Value, keys: Value, values: Value, mask: Value | None) -> Value:
        """All rows see each other. The operands are [rows, heads, head size], and `mask` [rows] is added to scores."""
        rows, heads, size = queries.shape
        group = heads // keys.shape[1]
        queries, keys, values = queries.transpose(1, 0, 2), keys.transpose(1, 2, 0), values.transpose(1, 0, 2)
        step = max(_SCORES_AT_ONCE // rows**2, 1) if group == 1 else 1
        results = []
        for first in range(0, heads, step):
            count = min(step, heads - first)
            own_keys, own_values = (one.narrow(0, first // group, count) for one in (keys, values))
            scores = self._batch_matmul(queries.narrow(0, first, count), own_keys)
            weights = (scores if mask is None else scores + mask).each(Kind.SOFTMAX, schema.SoftmaxOptionsT(1.0))
            results.append(self._batch_matmul(weights, own_values))
        return self.concatenate(results, 0).transpose(1, 0, 2).reshape(rows, heads * size)

    def _batch_matmul(self, left: Value, right: Value) -> Value:
        shape = [*left.shape[:-1], right.shape[-1]]
        return self.run(Kind.BATCH_MATMUL, [left, right], shape, schema.BatchMatMulOptionsT())
