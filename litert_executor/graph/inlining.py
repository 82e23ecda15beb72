"""Replaces each composite operation by its decomposition, so that a graph holds only LiteRT's own operations."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from litert_executor.graph.dataflow import PatternError
from litert_executor.graph.editing import SignatureEditor, kind_of

_DEEPEST = 8  # composites within composites


def inline_composites(graph: SignatureEditor, content: memoryview) -> None:
    """`content` is the .tflite file that the signature was read from."""
    packed = schema.Model.GetRootAs(content)
    read = functools.cache(lambda index: schema.SubGraphT.InitFromObj(packed.Subgraphs(index)))
    graph.subgraph.operators = list(_inlined(graph, graph.subgraph.operators, read, _DEEPEST))


def _inlined(graph: SignatureEditor, operators: Sequence[Any], read: Callable[[int], Any], depth: int) -> Iterator[Any]:
    for operator in operators:
        if kind_of(graph.model, operator) != schema.BuiltinOperator.STABLEHLO_COMPOSITE:
            yield operator
            continue
        inner = read(operator.builtinOptions2.decompositionSubgraphIndex)
        if not depth or len({*inner.inputs, *inner.outputs}) < len(inner.inputs) + len(inner.outputs):
            raise PatternError("a composite operation is nested too deeply, or passes a tensor through")
        places = {-1: -1} | dict(
            zip([*inner.inputs, *inner.outputs], [*operator.inputs, *operator.outputs], strict=True)
        )
        places |= {index: graph.add(copy.copy(one)) for index, one in enumerate(inner.tensors) if index not in places}
        steps = [copy.copy(step) for step in inner.operators]
        for step in steps:
            step.inputs, step.outputs = ([places[index] for index in side] for side in (step.inputs, step.outputs))
        yield from _inlined(graph, steps, read, depth - 1)
