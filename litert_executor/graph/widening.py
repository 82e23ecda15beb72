"""Turns the graph of one row into one of several, over the same weights.

A tensor that depends on the row gets the rows as its first axis. Its axes of size 1 are dropped, and a reshape is
put off until an operation needs it, so that the products come out in the plain form that `fuse_linears` knows.
"""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.graph import outline
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, kind_of

Dimensions = tuple[int, ...]
_ELEMENTWISE = """
    ABS ADD CAST COS DEQUANTIZE DIV EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER GREATER_EQUAL HARD_SWISH LESS
    LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW QUANTIZE RELU RELU6
    ROUND RSQRT SELECT_V2 SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH
"""


class Batch:
    """Tensors go by their indices in the one-row graph, which are also good in the new `graph`."""

    def __init__(self, flow: Dataflow, rows: int, opaque: Collection[int]) -> None:
        """The makers of the `opaque` tensors are copied with each row's operands laid flat."""
        scratch = copy.copy(flow.graph.model)
        scratch.subgraphs, scratch.signatureDefs = [], []
        self.graph = SignatureEditor.new(scratch, "batch")
        self.graph.tensors += flow.graph.tensors
        self._flow, self._rows, self._opaque = flow, rows, opaque
        self._made: dict[int, int] = {}  # of each tensor that depends on the row: one with all the rows, in any shape
        self._unpicked: tuple[dict[int, int], int, int] = {}, 0, 0  # the same before `pick`, its rows, and the place
        self._views: dict[tuple[int, Dimensions], int] = {}
        self._constants: dict[Dimensions, int] = {}

    def take(self, port: str, tensor: int, shape: Dimensions) -> None:
        """Gives the graph an input that has `tensor` for each row."""
        self._made[tensor] = self._like(tensor, shape)
        self.graph.add_port("inputs", port, self._made[tensor])

    def pick(self, place: int) -> None:
        """From now on, only the row at `place`, a tensor of shape [1], is worked out."""
        self._unpicked, self._made, self._rows = (self._made, self._rows, place), {}, 1

    def output(self, tensor: int) -> int:
        """A tensor of shape [1, 1, N] for each row, as [1, rows, N]."""
        return self._view(self.made(tensor), (1, self._rows, self._flow.size(tensor)))

    def made(self, tensor: int) -> int:
        if tensor not in self._made:
            (wide, rows, place), size = self._unpicked, self._flow.size(tensor)
            operands = [self._view(wide[tensor], (rows, size)), place]
            self._made[tensor] = self.graph.run(
                Kind.GATHER, operands, self._like(tensor, (1, size)), schema.GatherOptionsT()
            )
        return self._made[tensor]

    def add(self, operator: Any) -> None:
        kind = kind_of(self.graph.model, operator)
        if not any(map(self._varies, operator.inputs)):
            self.graph.subgraph.operators.append(copy.copy(operator))
        elif operator.outputs[0] in self._opaque:
            operands = [self._flat(tensor) for tensor in operator.inputs]
            self._copy(operator, operands, (self._flow.size(operator.outputs[0]),))
        elif rule := _RULES.get(kind):
            rule(self, operator)
        else:
            raise PatternError(f"it has the operation {outline.operator_name(kind)}, which we cannot widen")

    def _reshape(self, operator: Any) -> None:
        self._made[operator.outputs[0]] = self.made(operator.inputs[0])

    def _elementwise(self, operator: Any) -> None:
        shape = self._flow.shape(operator.outputs[0])
        axes = _wide_axes(shape)
        self._copy(operator, [self._along(tensor, len(shape), axes) for tensor in operator.inputs], _of(shape, axes))

    def _select(self, operator: Any) -> None:
        if len({self._flow.shape(tensor) for tensor in operator.inputs}) > 1:
            raise PatternError("it selects whole rows")
        self._copy(operator, [self._flat(tensor) for tensor in operator.inputs], (self._flow.size(operator.inputs[0]),))

    def _by_last_axis(self, operator: Any) -> None:
        """A product with weights, or a softmax."""
        rows, *others = self._first_varies(operator)
        size = self._flow.shape(others[0] if others else rows)[-1]
        count, result = self._rows * self._flow.size(rows) // size, operator.outputs[0]
        operands = [self._view(self.made(rows), (count, size)), *others]
        self._copy(operator, operands, self._flow.shape(result)[-1:], count)

    def _look_up(self, operator: Any) -> None:
        kind, options = kind_of(self.graph.model, operator), operator.builtinOptions
        table, places = operator.inputs[::-1] if kind == Kind.EMBEDDING_LOOKUP else operator.inputs
        if self._varies(table) or any(getattr(options, name, None) for name in ("axis", "batchDims")):
            raise PatternError("it gathers from something other than the rows of a table")
        depth = self._flow.shape(places)[-1:] if kind == Kind.GATHER_ND else ()
        count = self._rows * self._flow.size(places) // math.prod(depth)
        flat = self._view(self.made(places), (count, *depth))
        operands = [flat if tensor == places else tensor for tensor in operator.inputs]
        self._copy(operator, operands, self._flow.shape(table)[math.prod(depth) :], count)

    def _reduce(self, operator: Any) -> None:
        tensor, reduced = self._first_varies(operator)
        shape = self._flow.shape(tensor)
        axes, gone = _wide_axes(shape), {axis % len(shape) for axis in self._flow.integers(reduced)}
        if not (places := [1 + place for place, axis in enumerate(axes) if axis in gone]):
            return self._reshape(operator)
        result = tuple(1 if axis in gone else shape[axis] for axis in axes)
        self._copy(operator, [self._along(tensor, len(shape), axes), self._integers(*places)], result)
        self.graph.subgraph.operators[-1].builtinOptions = schema.ReducerOptionsT(keepDims=True)
        return None

    def _transpose(self, operator: Any) -> None:
        tensor, order = self._first_varies(operator)
        shape = self._flow.shape(tensor)
        axes = _wide_axes(shape)
        if (moved := [axis for axis in self._flow.integers(order) if axis in axes]) == axes:
            return self._reshape(operator)
        operands = [self._along(tensor, len(shape), axes), self._integers(0, *(1 + axes.index(one) for one in moved))]
        return self._copy(operator, operands, _of(shape, moved))

    def _slice(self, operator: Any) -> None:
        tensor, begin, _ = self._first_varies(operator)
        self._cut(tensor, operator.outputs[0], self._flow.integers(begin), self._flow.shape(operator.outputs[0]))

    def _split(self, operator: Any) -> None:
        kind, inputs = kind_of(self.graph.model, operator), operator.inputs
        tensor = inputs[1 if kind == Kind.SPLIT else 0]
        shape, begin = self._flow.shape(tensor), 0
        given = (
            [operator.builtinOptions.axis]
            if kind == Kind.UNPACK
            else self._flow.integers(inputs[-(kind != Kind.SPLIT)])
        )
        axis = given[0] % len(shape)
        for part in operator.outputs:
            count = self._flow.size(part) * shape[axis] // math.prod(shape)
            corner = [begin * (one == axis) for one in range(len(shape))]
            self._cut(tensor, part, corner, (*shape[:axis], count, *shape[axis + 1 :]))
            begin += count

    def _cut(self, tensor: int, result: int, begin: Sequence[int], sizes: Dimensions) -> None:
        axes = _wide_axes(self._flow.shape(tensor))
        shape = self._rows, *_of(sizes, axes)
        operands = [self._along(tensor, len(sizes), axes), self._integers(0, *(begin[axis] for axis in axes))]
        self._made[result] = self.graph.run(Kind.SLICE, [*operands, self._integers(*shape)], self._like(result, shape))

    def _join(self, operator: Any) -> None:
        """A concatenation, or a stack."""
        result, shape = operator.outputs[0], self._flow.shape(operator.outputs[0])
        outer = self._rows, *filter((1).__ne__, shape[: operator.builtinOptions.axis % len(shape)])
        inner = self._rows * math.prod(shape) // math.prod(outer)
        parts = [(self._flat(one), inner * self._flow.size(one) // math.prod(shape)) for one in operator.inputs]
        operands = [self._view(part, (*outer, size)) for part, size in parts]
        options = schema.ConcatenationOptionsT(axis=len(outer))
        self._made[result] = self.graph.run(Kind.CONCATENATION, operands, self._like(result, (*outer, inner)), options)

    def _broadcast(self, operator: Any) -> None:
        tensor, _ = self._first_varies(operator)
        shape = self._flow.shape(operator.outputs[0])
        axes = _wide_axes(shape)
        wanted = self._integers(self._rows, *_of(shape, axes))
        self._copy(operator, [self._along(tensor, len(shape), axes), wanted], _of(shape, axes))

    def _multiply(self, operator: Any) -> None:
        shape = self._flow.shape(operator.outputs[0])
        axes = [axis for axis, size in enumerate(shape) if size != 1 or axis >= len(shape) - 2]
        operands = [
            self._along(tensor, len(shape), axes)
            if self._varies(tensor) or len(self._flow.shape(tensor)) > len(axes) + 1
            else tensor
            for tensor in operator.inputs
        ]
        self._copy(operator, operands, _of(shape, axes))

    def _update_cache(self, operator: Any) -> None:
        """Writes all the rows at once, from the first row's slot on."""
        cache, entry, corner = operator.inputs
        whole, one = self._flow.shape(cache), self._flow.shape(entry)
        if self._varies(cache) or len(axes := [axis for axis in range(len(one)) if one[axis] != whole[axis]]) != 1:
            raise PatternError("it updates something other than one slot of a cache")
        before, after = one[: axes[0]], one[axes[0] + 1 :]
        operands = [self._view(self.made(entry), (self._rows, math.prod(before), math.prod(after)))]
        turned = self._like(entry, (math.prod(before), self._rows, math.prod(after)))
        self.graph.run(Kind.TRANSPOSE, [*operands, self._integers(1, 0, 2)], turned)
        bounds = [self._view(self.made(corner), (self._rows * len(one),)), self._integers(0), self._integers(len(one))]
        update = copy.copy(operator)
        first = self.graph.run(Kind.SLICE, bounds, self._like(corner, (len(one),)))
        update.inputs = [cache, self._view(turned, (*before, self._rows, *after)), first]
        self.graph.subgraph.operators.append(update)

    def _varies(self, tensor: int) -> bool:
        return tensor in self._made or tensor in self._unpicked[0]

    def _first_varies(self, operator: Any) -> list[int]:
        if any(map(self._varies, operator.inputs[1:])):
            raise PatternError("it has weights, bounds or axes that depend on the row")
        return list(operator.inputs)

    def _copy(self, operator: Any, operands: list[int], shape: Dimensions, rows: int | None = None) -> None:
        (result,), same = operator.outputs, copy.copy(operator)
        self._made[result] = self._like(result, (rows or self._rows, *shape))
        same.inputs, same.outputs = operands, [self._made[result]]
        self.graph.subgraph.operators.append(same)

    def _along(self, tensor: int, rank: int, axes: Sequence[int]) -> int:
        """A tensor as it is broadcast to `rank` axes, with only these of them: after the rows, if it has any."""
        own = self._flow.shape(tensor)
        shape = _of((1,) * (rank - len(own)) + own, axes)
        return (
            self._view(self.made(tensor), (self._rows, *shape)) if self._varies(tensor) else self._view(tensor, shape)
        )

    def _flat(self, tensor: int) -> int:
        """A tensor as [rows, size]. If it is the same for each row, it is repeated."""
        shape = self._rows, self._flow.size(tensor)
        if self._varies(tensor):
            return self._view(self.made(tensor), shape)
        operands = [self._view(tensor, (1, shape[1])), self._integers(self._rows, 1)]
        return self.graph.run(Kind.TILE, operands, self._like(tensor, shape))

    def _view(self, tensor: int, shape: Dimensions) -> int:
        given = self.graph.tensors[tensor]
        if tuple(given.shape) == shape:
            return tensor
        if (tensor, shape) not in self._views:
            self._views[tensor, shape] = view = self._like(tensor, shape)
            if self.graph.model.buffers[given.buffer].data is None:
                self.graph.run(Kind.RESHAPE, [tensor, self._integers(*shape)], view)
            else:
                self.graph.tensors[view].buffer = given.buffer
        return self._views[tensor, shape]

    def _like(self, tensor: int, shape: Dimensions) -> int:
        new = copy.copy(self.graph.tensors[tensor])
        new.shape, new.shapeSignature, new.buffer = list(shape), None, 0
        return self.graph.add(new)

    def _integers(self, *values: int) -> int:
        if values not in self._constants:
            self._constants[values] = self.graph.constant(np.array(values, np.int32))
        return self._constants[values]


def _wide_axes(shape: Dimensions) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _of(shape: Dimensions, axes: Sequence[int]) -> Dimensions:
    """These axes of a shape. Where there are none, one of size 1, so that a row's scalar broadcasts as it stands."""
    return tuple(shape[axis] for axis in axes) or (1,)


_RULES: dict[int, Callable[[Batch, Any], None]] = {
    getattr(Kind, name): rule
    for names, rule in {
        _ELEMENTWISE: Batch._elementwise,
        "RESHAPE SQUEEZE EXPAND_DIMS": Batch._reshape,
        "SELECT": Batch._select,
        "FULLY_CONNECTED SOFTMAX": Batch._by_last_axis,
        "EMBEDDING_LOOKUP GATHER GATHER_ND": Batch._look_up,
        "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": Batch._reduce,
        "TRANSPOSE": Batch._transpose,
        "SLICE": Batch._slice,
        "SPLIT SPLIT_V UNPACK": Batch._split,
        "CONCATENATION PACK": Batch._join,
        "BROADCAST_TO": Batch._broadcast,
        "BATCH_MATMUL": Batch._multiply,
        "DYNAMIC_UPDATE_SLICE": Batch._update_cache,
    }.items()
    for name in names.split()
}
