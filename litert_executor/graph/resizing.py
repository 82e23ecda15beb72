"""Gives a number of slots to a graph whose exporter left that open, by a placeholder or by a dynamic dimension."""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray

from litert_executor.graph.dataflow import PatternError
from litert_executor.graph.editing import SignatureEditor, constant, kind_of, needed_for

_MAX_RANK = 8  # an integer constant of more values is no shape


def replace_placeholder(graph: SignatureEditor, placeholder: int, slots: int) -> None:
    """Rewrites every size that is a multiple of the placeholder, which is a prime so that no other size is one."""

    def resized(sizes: object) -> list[int]:
        found = np.ravel(np.asarray(sizes, np.int64))
        return np.where((found > 0) & (found % placeholder == 0), found // placeholder * slots, found).tolist()

    for tensor in graph.tensors:
        old_shape = [] if tensor.shape is None else list(tensor.shape)
        tensor.shape = resized(old_shape)
        tensor.shapeSignature = None
        data = graph.model.buffers[tensor.buffer].data
        if data is None:
            continue
        if tensor.shape != old_shape:
            tensor.buffer = constant(graph.model, _truncated(data, old_shape, tensor.shape, placeholder)).buffer
        elif tensor.type == schema.TensorType.INT32 and math.prod(old_shape) <= _MAX_RANK:
            sizes = np.array(resized(np.frombuffer(data, np.int32)), np.int32)
            tensor.buffer = constant(graph.model, sizes).buffer
    for operator in graph.subgraph.operators:
        if getattr(operator.builtinOptions, "newShape", None) is not None:
            operator.builtinOptions.newShape = resized(operator.builtinOptions.newShape)


def _truncated(data: Any, old_shape: list[int], shape: list[int], placeholder: int) -> NDArray[np.uint8]:
    """The bytes of a constant that has a value for each slot, such as its number, for the first slots only."""
    if any(new != old != placeholder for old, new in zip(old_shape, shape, strict=True)):
        raise PatternError("it has a constant that is several times as long as its cache")
    return np.frombuffer(data, np.uint8).reshape(*old_shape, -1)[tuple(map(slice, shape))]


def fix_dynamic_sizes(graph: SignatureEditor, slots: int) -> None:
    """Fixes the shapes of a one-row graph. Only the slots can vary in it, and sizes that a reshape makes of them."""
    for tensor in graph.tensors:
        if tensor.shapeSignature is not None and len(tensor.shapeSignature):
            tensor.shape = [slots if size == -1 else int(size) for size in tensor.shapeSignature]
    kept = []
    for operator in graph.subgraph.operators:
        kind = kind_of(graph.model, operator)
        given = graph.tensors[operator.inputs[0]]
        result = graph.tensors[operator.outputs[0]]
        if kind == Kind.SHAPE:
            sizes = np.array(given.shape, np.int32 if result.type == schema.TensorType.INT32 else np.int64)
            result.buffer = constant(graph.model, sizes).buffer
            continue
        if kind == Kind.RESHAPE:
            if result.shapeSignature is not None and list(result.shapeSignature).count(-1) == 1:
                axis = list(result.shapeSignature).index(-1)
                result.shape[axis] = slots * math.prod(given.shape) // math.prod(result.shape)
            operator.inputs = [operator.inputs[0], graph.constant(np.array(result.shape, np.int32))]
        kept.append(operator)
    for tensor in graph.tensors:
        tensor.shapeSignature = None
    graph.subgraph.operators = kept
    graph.subgraph.operators, _ = needed_for(graph.subgraph, graph.subgraph.outputs)
