"""Folds the rows of a pass into the shape that Hexagon stores without padding.

Hexagon keeps an activation in tiles that are 8 high. A tensor [1, T, C] is one high, so it takes eight times its size
of the on-chip memory, and a large model's MLP spills from 32 rows on. As [1, 8, T / 8, C] it fills the tiles.

This also avoids a fault of QAIRT 2.51. Left to itself, it lays out 16 rows as 8 by 2 in a norm, and reads them as
4 by 4 in the linear layer that follows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.bundle import contract
from litert_executor.graph.builder import Builder
from litert_executor.graph.dataflow import Dataflow
from litert_executor.graph.editing import ABSENT, SignatureEditor, copy_with, kind_of

TILE_HEIGHT = 8
# The logits have their rows on the height axis ("upright"). QAIRT 2.51 spills more than this many in that layout.
_MAX_UPRIGHT_LOGITS = 1 << 21
# Larger logits have their rows on the batch axis, if the vocabulary is a multiple of this.
# With another vocabulary, such as Qwen's, that layout takes the compiler far longer.
_ROUND_VOCABULARY = 1 << 14
_UNARY = (Kind.ABS, Kind.DEQUANTIZE, Kind.GELU, Kind.LOGISTIC, Kind.QUANTIZE, Kind.RSQRT, Kind.TANH)
_BINARY = (Kind.ADD, Kind.DIV, Kind.MAXIMUM, Kind.MUL, Kind.SUB)
_REDUCTIONS = (Kind.MEAN, Kind.REDUCE_MAX, Kind.SUM)
_Layout = Callable[[int, int], tuple[int, ...]]  # from the rows and the columns to a shape


def fold_rows(graph: SignatureEditor) -> None:
    """Runs each operator that treats rows alike on folded tensors. The results and the ports do not change."""
    builder = Builder(graph)
    layouts = _logits_layouts(Dataflow(graph))
    twins: dict[int, int] = {}  # each tensor's folded form
    reshape = functools.cache(builder.reshape)

    def fold(tensor: int, layout: _Layout) -> int:
        if not _is_foldable(builder, tensor):
            return tensor
        return reshape(twins.get(tensor, tensor), layout(*builder.shape(tensor)[-2:]))

    with builder.rewriting() as operators:
        for operator in operators:
            if not _treats_rows_alike(builder, operator):
                builder.append(operator)
                continue
            (output,) = operator.outputs
            layout = layouts.get(output, _folded_shape)
            inputs = [fold(tensor, layout) for tensor in operator.inputs]
            rows = builder.shape(operator.inputs[0] if _is_reduction(builder, operator) else output)[-2]
            twins[output] = builder.like(output, layout(rows, builder.size(output) // rows))
            builder.append(_on_folded(builder, operator, inputs, twins[output]))
            builder.reshape_into(twins[output], output)  # this is dropped if every reader takes the twin


def _logits_layouts(flow: Dataflow) -> dict[int, _Layout]:
    """Returns the layout of the logits. For large logits, it also covers every tensor after the LM head.

    In the folded layout, QAIRT 2.51 would copy the logits through memory.
    """
    tensor = flow.graph.ports("outputs").get(contract.LOGITS)
    if tensor is None:
        return {}
    if flow.size(tensor) <= _MAX_UPRIGHT_LOGITS or flow.shape(tensor)[-1] % _ROUND_VOCABULARY:
        return {tensor: _upright_shape}
    layouts: dict[int, _Layout] = {}
    while flow.kind(tensor) in (*_UNARY, *_BINARY):
        layouts[tensor] = _batch_shape
        tensor = flow.producers[tensor].inputs[0]
    return layouts


def _folded_shape(rows: int, columns: int) -> tuple[int, ...]:
    return 1, TILE_HEIGHT, rows // TILE_HEIGHT, columns


def _upright_shape(rows: int, columns: int) -> tuple[int, ...]:
    return 1, rows, 1, columns


def _batch_shape(rows: int, columns: int) -> tuple[int, ...]:
    return rows, 1, 1, columns


def _is_foldable(builder: Builder, tensor: int) -> bool:
    if tensor == ABSENT or builder.is_constant(tensor):
        return False
    shape = builder.shape(tensor)
    return len(shape) in (2, 3) and math.prod(shape[:-2]) == 1 and shape[-2] % TILE_HEIGHT == 0


def _is_reduction(builder: Builder, operator: Any) -> bool:
    return kind_of(builder.graph.model, operator) in _REDUCTIONS


def _treats_rows_alike(builder: Builder, operator: Any) -> bool:
    kind = kind_of(builder.graph.model, operator)
    first = operator.inputs[0]
    if kind in _BINARY:
        fits = [_is_foldable(builder, tensor) or _is_one_row(builder.shape(tensor)) for tensor in operator.inputs]
        return all(fits) and any(_is_foldable(builder, tensor) for tensor in operator.inputs)
    if not _is_foldable(builder, first):
        return False
    if kind in _REDUCTIONS:
        return builder.integers(operator.inputs[1]) in ([-1], [len(builder.shape(first)) - 1])
    if kind == Kind.FULLY_CONNECTED:
        weight = operator.inputs[1]
        return builder.is_constant(weight) and builder.shape(weight)[-1] == builder.shape(first)[-1]
    return kind in _UNARY


def _is_one_row(shape: Sequence[int]) -> bool:
    return len(shape) <= 3 and math.prod(shape[:-1]) == 1


def _on_folded(builder: Builder, operator: Any, inputs: list[int], output: int) -> Any:
    """A copy of the operator for tensors of rank 4."""
    options = operator.builtinOptions
    if _is_reduction(builder, operator):
        inputs = [inputs[0], builder.constant(np.array([3], np.int32))]
        options = copy_with(options, keepDims=True)
    elif kind_of(builder.graph.model, operator) == Kind.FULLY_CONNECTED:
        options = copy_with(options, keepNumDims=True)
    return copy_with(operator, inputs=inputs, outputs=[output], builtinOptions=options)
