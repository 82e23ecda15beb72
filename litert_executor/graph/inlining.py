"""Replaces each composite operator by its decomposition, so that a graph holds only LiteRT's builtin operators."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from litert_executor.graph.dataflow import PatternError
from litert_executor.graph.editing import ABSENT, SignatureEditor, kind_of, rewired

_MAX_DEPTH = 8  # of composites within composites


def inline_composites(graph: SignatureEditor, content: memoryview) -> None:
    """`content` is the .tflite file that the signature was read from."""
    packed = schema.Model.GetRootAs(content)
    read_subgraph = functools.cache(lambda index: schema.SubGraphT.InitFromObj(packed.Subgraphs(index)))

    def inlined(operators: Sequence[Any], depth: int) -> Iterator[Any]:
        for operator in operators:
            if kind_of(graph.model, operator) != schema.BuiltinOperator.STABLEHLO_COMPOSITE:
                yield operator
                continue
            body = read_subgraph(operator.builtinOptions2.decompositionSubgraphIndex)
            ports = [*body.inputs, *body.outputs]
            if depth == _MAX_DEPTH or len(set(ports)) < len(ports):
                raise PatternError("a composite operation is nested too deeply, or passes a tensor through")
            # For each of the body's tensors, its index in `graph`.
            outer = {ABSENT: ABSENT} | dict(zip(ports, [*operator.inputs, *operator.outputs], strict=True))
            for index, tensor in enumerate(body.tensors):
                if index not in outer:
                    outer[index] = graph.add(copy.copy(tensor))
            yield from inlined([rewired(step, outer) for step in body.operators], depth + 1)

    graph.subgraph.operators = list(inlined(graph.subgraph.operators, 0))
