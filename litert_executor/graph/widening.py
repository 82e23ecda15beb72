"""Widens a graph that takes one row into one that takes several, over the same weights.

A tensor that depends on the row gets the rows as its first axis, and loses its axes of size 1. A reshape is put off
until an operator needs it, so that the matmuls come out in the plain form that `fuse_matmuls` matches.
"""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.graph import outline
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, copy_with, kind_of, model_beside

Dimensions = tuple[int, ...]
_ELEMENTWISE = """
    ABS ADD CAST COS DEQUANTIZE DIV EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER GREATER_EQUAL HARD_SWISH LESS
    LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW QUANTIZE RELU RELU6
    ROUND RSQRT SELECT_V2 SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH
"""


class _Narrowing(NamedTuple):
    """A `Widener`'s state from before `keep_one_row`."""

    widened: dict[int, int]
    rows: int
    row_index: int  # the tensor that says which row to keep


class Widener:
    """Builds the wide `graph`, one operator at a time.

    Tensors go by their indices in the one-row graph, which are also valid in the wide one.
    """

    def __init__(self, flow: Dataflow, rows: int, opaque: Collection[int]) -> None:
        """The producers of the `opaque` tensors follow no rule: they are copied with operands of shape [rows, size]."""
        self.graph = SignatureEditor.new(model_beside(flow.graph.model), "batch")
        self.graph.tensors += flow.graph.tensors
        self._flow = flow
        self._rows = rows
        self._opaque = opaque
        self._widened: dict[int, int] = {}  # for each tensor that depends on the row: one with all rows, in any shape
        self._narrowing = _Narrowing({}, 0, 0)
        self._views: dict[tuple[int, Dimensions], int] = {}
        self._constants: dict[Dimensions, int] = {}

    def add_input(self, port: str, tensor: int, shape: Dimensions) -> None:
        """Gives the graph an input of that shape, which holds `tensor` for each row."""
        self._widened[tensor] = self._like(tensor, shape)
        self.graph.add_port("inputs", port, self._widened[tensor])

    def add_operator(self, operator: Any) -> None:
        kind = kind_of(self.graph.model, operator)
        if not any(map(self._varies, operator.inputs)):
            self.graph.subgraph.operators.append(copy.copy(operator))
        elif operator.outputs[0] in self._opaque:
            operands = [self._flat(tensor) if self._varies(tensor) else tensor for tensor in operator.inputs]
            self._copy(operator, operands, (self._flow.size(operator.outputs[0]),))
        elif kind in _RULES:
            _RULES[kind](self, operator)
        else:
            raise PatternError(f"it has the operation {outline.operator_name(kind)}, which we cannot widen")

    def keep_one_row(self, row_index: int) -> None:
        """Makes all later operators compute only one row. `row_index` is a tensor of shape [1]."""
        self._narrowing = _Narrowing(self._widened, self._rows, row_index)
        self._widened = {}
        self._rows = 1

    def output(self, tensor: int) -> int:
        """The wide form of a [1, 1, N] tensor, as [1, rows, N]."""
        return self._view(self.widened(tensor), (1, self._rows, self._flow.size(tensor)))

    def widened(self, tensor: int) -> int:
        """The tensor that holds `tensor` for each row that is still computed."""
        if tensor not in self._widened:  # it is from before `keep_one_row`
            size = self._flow.size(tensor)
            all_rows = self._view(self._narrowing.widened[tensor], (self._narrowing.rows, size))
            operands = [all_rows, self._narrowing.row_index]
            one_row = self._like(tensor, (1, size))
            self._widened[tensor] = self.graph.run(Kind.GATHER, operands, one_row, schema.GatherOptionsT())
        return self._widened[tensor]

    # The rules. Each widens one family of operators.

    def _reshape(self, operator: Any) -> None:
        self._widened[operator.outputs[0]] = self.widened(operator.inputs[0])

    def _elementwise(self, operator: Any) -> None:
        shape = self._flow.shape(operator.outputs[0])
        axes = _kept_axes(shape)
        operands = [self._with_axes(tensor, len(shape), axes) for tensor in operator.inputs]
        self._copy(operator, operands, _sizes(shape, axes))

    def _select(self, operator: Any) -> None:
        if len({self._flow.shape(tensor) for tensor in operator.inputs}) > 1:
            raise PatternError("it selects whole rows")
        operands = [self._flat(tensor) for tensor in operator.inputs]
        self._copy(operator, operands, (self._flow.size(operator.inputs[0]),))

    def _by_last_axis(self, operator: Any) -> None:
        """A matmul with weights, or a softmax."""
        tensor, *weights = self._inputs_if_only_first_varies(operator)
        size = self._flow.shape(weights[0] if weights else tensor)[-1]
        vectors = self._rows * self._flow.size(tensor) // size
        operands = [self._view(self.widened(tensor), (vectors, size)), *weights]
        self._copy(operator, operands, self._flow.shape(operator.outputs[0])[-1:], vectors)

    def _gather(self, operator: Any) -> None:
        kind = kind_of(self.graph.model, operator)
        table, indices = reversed(operator.inputs) if kind == Kind.EMBEDDING_LOOKUP else operator.inputs
        if self._varies(table) or any(getattr(operator.builtinOptions, name, None) for name in ("axis", "batchDims")):
            raise PatternError("it gathers from something other than the rows of a table")
        index_shape = self._flow.shape(indices)[-1:] if kind == Kind.GATHER_ND else ()
        indexed_axes = math.prod(index_shape)
        lookups = self._rows * self._flow.size(indices) // indexed_axes
        flat_indices = self._view(self.widened(indices), (lookups, *index_shape))
        operands = [flat_indices if tensor == indices else tensor for tensor in operator.inputs]
        self._copy(operator, operands, self._flow.shape(table)[indexed_axes:], lookups)

    def _reduce(self, operator: Any) -> None:
        tensor, axes_tensor = self._inputs_if_only_first_varies(operator)
        shape = self._flow.shape(tensor)
        axes = _kept_axes(shape)
        reduced = {axis % len(shape) for axis in self._flow.integers(axes_tensor)}
        wide_reduced = [1 + index for index, axis in enumerate(axes) if axis in reduced]
        if wide_reduced:
            operands = [self._with_axes(tensor, len(shape), axes), self._integers(*wide_reduced)]
            keeping_axes = copy_with(operator, builtinOptions=schema.ReducerOptionsT(keepDims=True))
            self._copy(keeping_axes, operands, tuple(1 if axis in reduced else shape[axis] for axis in axes))
        else:
            self._reshape(operator)

    def _transpose(self, operator: Any) -> None:
        tensor, order_tensor = self._inputs_if_only_first_varies(operator)
        shape = self._flow.shape(tensor)
        axes = _kept_axes(shape)
        order = [axis for axis in self._flow.integers(order_tensor) if axis in axes]
        if order != axes:
            wide_order = [1 + axes.index(axis) for axis in order]
            operands = [self._with_axes(tensor, len(shape), axes), self._integers(0, *wide_order)]
            self._copy(operator, operands, _sizes(shape, order))
        else:
            self._reshape(operator)

    def _slice(self, operator: Any) -> None:
        tensor, begin, _ = self._inputs_if_only_first_varies(operator)
        result = operator.outputs[0]
        self._add_slice(tensor, result, self._flow.integers(begin), self._flow.shape(result))

    def _split(self, operator: Any) -> None:
        kind = kind_of(self.graph.model, operator)
        tensor = operator.inputs[1 if kind == Kind.SPLIT else 0]
        if kind == Kind.UNPACK:
            axis = operator.builtinOptions.axis
        else:
            axis = self._flow.integers(operator.inputs[0 if kind == Kind.SPLIT else -1])[0]
        shape = self._flow.shape(tensor)
        axis %= len(shape)
        begin = [0] * len(shape)
        for part in operator.outputs:
            length = self._flow.size(part) * shape[axis] // math.prod(shape)
            self._add_slice(tensor, part, begin, (*shape[:axis], length, *shape[axis + 1 :]))
            begin[axis] += length

    def _concatenate(self, operator: Any) -> None:
        """A concatenation or a stack. Each part is flattened from the joining axis on, and joined along that."""
        result = operator.outputs[0]
        shape = self._flow.shape(result)
        leading = shape[: operator.builtinOptions.axis % len(shape)]
        outer = (self._rows, *(size for size in leading if size != 1))
        inner = self._rows * math.prod(shape) // math.prod(outer)
        parts = [self._flat(tensor) for tensor in operator.inputs]
        lengths = [inner * self._flow.size(tensor) // math.prod(shape) for tensor in operator.inputs]
        operands = [self._view(part, (*outer, length)) for part, length in zip(parts, lengths, strict=True)]
        self._widened[result] = self._like(result, (*outer, inner))
        options = schema.ConcatenationOptionsT(axis=len(outer))
        self.graph.run(Kind.CONCATENATION, operands, self._widened[result], options)

    def _broadcast(self, operator: Any) -> None:
        tensor, _ = self._inputs_if_only_first_varies(operator)
        shape = self._flow.shape(operator.outputs[0])
        axes = _kept_axes(shape)
        wide_shape = self._integers(self._rows, *_sizes(shape, axes))
        self._copy(operator, [self._with_axes(tensor, len(shape), axes), wide_shape], _sizes(shape, axes))

    def _batch_matmul(self, operator: Any) -> None:
        shape = self._flow.shape(operator.outputs[0])
        axes = [axis for axis, size in enumerate(shape) if size != 1 or axis >= len(shape) - 2]
        operands = []
        for tensor in operator.inputs:
            needs_view = self._varies(tensor) or len(self._flow.shape(tensor)) > len(axes) + 1
            operands.append(self._with_axes(tensor, len(shape), axes) if needs_view else tensor)
        self._copy(operator, operands, _sizes(shape, axes))

    def _update_cache(self, operator: Any) -> None:
        """Writes all the rows' keys or values at once, from the first row's slot on."""
        cache, update, begin = operator.inputs
        cache_shape = self._flow.shape(cache)
        shape = self._flow.shape(update)
        slot_axes = [axis for axis, size in enumerate(shape) if size != cache_shape[axis]]
        if self._varies(cache) or len(slot_axes) != 1:
            raise PatternError("it updates something other than one slot of a cache")
        before = shape[: slot_axes[0]]
        after = shape[slot_axes[0] + 1 :]

        rows_first = self._view(self.widened(update), (self._rows, math.prod(before), math.prod(after)))
        rows_as_slots = self._like(update, (math.prod(before), self._rows, math.prod(after)))
        self.graph.run(Kind.TRANSPOSE, [rows_first, self._integers(1, 0, 2)], rows_as_slots)

        begins = self._view(self.widened(begin), (self._rows * len(shape),))
        operands = [begins, self._integers(0), self._integers(len(shape))]
        first_begin = self.graph.run(Kind.SLICE, operands, self._like(begin, (len(shape),)))

        wide_update = self._view(rows_as_slots, (*before, self._rows, *after))
        self.graph.subgraph.operators.append(copy_with(operator, inputs=[cache, wide_update, first_begin]))

    # What the rules are built from.

    def _varies(self, tensor: int) -> bool:
        """Whether a tensor depends on the row."""
        return tensor in self._widened or tensor in self._narrowing.widened

    def _inputs_if_only_first_varies(self, operator: Any) -> list[int]:
        if any(map(self._varies, operator.inputs[1:])):
            raise PatternError("it has weights, bounds or axes that depend on the row")
        return list(operator.inputs)

    def _copy(self, operator: Any, operands: list[int], shape: Dimensions, rows: int | None = None) -> None:
        """Adds a copy of an operator, with these operands and a result of shape [rows, *shape]."""
        (result,) = operator.outputs
        self._widened[result] = self._like(result, (rows or self._rows, *shape))
        self.graph.subgraph.operators.append(copy_with(operator, inputs=operands, outputs=[self._widened[result]]))

    def _add_slice(self, tensor: int, result: int, begin: Sequence[int], sizes: Dimensions) -> None:
        axes = _kept_axes(self._flow.shape(tensor))
        shape = (self._rows, *_sizes(sizes, axes))
        operands = [
            self._with_axes(tensor, len(sizes), axes),
            self._integers(0, *(begin[axis] for axis in axes)),
            self._integers(*shape),
        ]
        self._widened[result] = self.graph.run(Kind.SLICE, operands, self._like(result, shape))

    def _with_axes(self, tensor: int, rank: int, axes: Sequence[int]) -> int:
        """A tensor padded to `rank` axes, as for broadcasting, of which only `axes` stay. Any rows come first."""
        shape = self._flow.shape(tensor)
        kept = _sizes((1,) * (rank - len(shape)) + shape, axes)
        if self._varies(tensor):
            return self._view(self.widened(tensor), (self._rows, *kept))
        return self._view(tensor, kept)

    def _flat(self, tensor: int) -> int:
        """A tensor as [rows, size]. If it is the same for each row, it is repeated."""
        size = self._flow.size(tensor)
        if self._varies(tensor):
            return self._view(self.widened(tensor), (self._rows, size))
        operands = [self._view(tensor, (1, size)), self._integers(self._rows, 1)]
        return self.graph.run(Kind.TILE, operands, self._like(tensor, (self._rows, size)))

    def _view(self, tensor: int, shape: Dimensions) -> int:
        """A tensor of the wide graph in another shape. A constant shares its buffer, and needs no RESHAPE."""
        original = self.graph.tensors[tensor]
        if tuple(original.shape) == shape:
            return tensor
        if (tensor, shape) not in self._views:
            view = self._views[tensor, shape] = self._like(tensor, shape)
            if self.graph.model.buffers[original.buffer].data is None:
                self.graph.run(Kind.RESHAPE, [tensor, self._integers(*shape)], view)
            else:
                self.graph.tensors[view].buffer = original.buffer
        return self._views[tensor, shape]

    def _like(self, tensor: int, shape: Dimensions) -> int:
        """A new tensor with the type and quantization of `tensor`."""
        return self.graph.add(copy_with(self.graph.tensors[tensor], shape=list(shape), shapeSignature=None, buffer=0))

    def _integers(self, *values: int) -> int:
        if values not in self._constants:
            self._constants[values] = self.graph.constant(np.array(values, np.int32))
        return self._constants[values]


def _kept_axes(shape: Dimensions) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _sizes(shape: Dimensions, axes: Sequence[int]) -> Dimensions:
    """The sizes of these axes. Without any it is (1,), so that a row's scalar still broadcasts."""
    return tuple(shape[axis] for axis in axes) or (1,)


_RULES: dict[int, Callable[[Widener, Any], None]] = {
    getattr(Kind, name): rule
    for names, rule in {
        _ELEMENTWISE: Widener._elementwise,
        "RESHAPE SQUEEZE EXPAND_DIMS": Widener._reshape,
        "SELECT": Widener._select,
        "FULLY_CONNECTED SOFTMAX": Widener._by_last_axis,
        "EMBEDDING_LOOKUP GATHER GATHER_ND": Widener._gather,
        "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": Widener._reduce,
        "TRANSPOSE": Widener._transpose,
        "SLICE": Widener._slice,
        "SPLIT SPLIT_V UNPACK": Widener._split,
        "CONCATENATION PACK": Widener._concatenate,
        "BROADCAST_TO": Widener._broadcast,
        "BATCH_MATMUL": Widener._batch_matmul,
        "DYNAMIC_UPDATE_SLICE": Widener._update_cache,
    }.items()
    for name in names.split()
}
