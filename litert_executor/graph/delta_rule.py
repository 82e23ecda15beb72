"""Writes out LiteRT-LM's custom operator for Gated DeltaNet in builtin ones, so that plain LiteRT can run one row."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.graph.builder import Builder
from litert_executor.graph.editing import SignatureEditor, text

_NAME = "gated_delta_update"
_OPTIONS = {Kind.ADD: schema.AddOptionsT, Kind.SUB: schema.SubOptionsT, Kind.MUL: schema.MulOptionsT}


def lower_delta_rule(graph: SignatureEditor) -> None:
    builder = Builder(graph)
    with builder.rewriting() as operators:
        for operator in operators:
            if text(graph.model.operatorCodes[operator.opcodeIndex].customCode or "") == _NAME:
                _lower(builder, operator)
            else:
                builder.append(operator)


def _lower(builder: Builder, operator: Any) -> None:
    graph = builder.graph
    queries, keys, values, beta, log_decay, state = operator.inputs
    result, next_state = operator.outputs
    _, heads, key_size, value_size = builder.shape(state)
    key_heads = builder.size(keys) // key_size

    def grouped(tensor: int, *sizes: int) -> int:
        """[key_heads, group, *sizes], where a group is the heads that share a key."""
        return builder.reshape(tensor, [key_heads, builder.size(tensor) // (key_heads * sizes[0] * sizes[1]), *sizes])

    def apply(kind: int, left: int, right: int) -> int:
        shape = np.broadcast_shapes(builder.shape(left), builder.shape(right))
        return graph.run(kind, [left, right], graph.tensor(shape), _OPTIONS[kind]())

    def read(memory: int, vectors: int) -> int:
        operands = [apply(Kind.MUL, memory, vectors), builder.constant(np.array([2], np.int32))]
        summed = graph.tensor([key_heads, heads // key_heads, 1, value_size])
        return graph.run(Kind.SUM, operands, summed, schema.ReducerOptionsT(keepDims=True))

    keys = grouped(keys, key_size, 1)
    decay = graph.run(Kind.EXP, [log_decay], graph.tensor(builder.shape(log_decay)))
    decayed = apply(Kind.MUL, grouped(state, key_size, value_size), grouped(decay, 1, 1))
    error = apply(Kind.SUB, grouped(values, 1, value_size), read(decayed, keys))
    delta = apply(Kind.MUL, error, grouped(beta, 1, 1))
    updated = apply(Kind.ADD, decayed, apply(Kind.MUL, keys, delta))
    builder.reshape_into(read(updated, grouped(queries, key_size, 1)), result)
    builder.reshape_into(updated, next_state)
