"""Rewrites what LiteRT 2.3's GPU accelerator gets wrong into what means the same."""

import copy
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from litert_executor.bundle import contract
from litert_executor.graph.editing import SignatureEditor, kind_of, text


def safe_for_gpu(model: Any) -> Any:
    for graph in (SignatureEditor(model, signature) for signature in model.signatureDefs):
        _gather(graph)
        _set_hidden_states_apart(graph)
    return model


def _gather(graph: SignatureEditor) -> None:
    """Replaces lookups in a table that is not constant, on which the GPU accelerator crashes."""
    operators, graph.subgraph.operators = graph.subgraph.operators, []
    for operator in operators:
        is_lookup = kind_of(graph.model, operator) == schema.BuiltinOperator.EMBEDDING_LOOKUP
        if is_lookup and graph.model.buffers[graph.tensors[operator.inputs[1]].buffer].data is None:
            options = schema.GatherOptionsT()
            graph.run(schema.BuiltinOperator.GATHER, operator.inputs[::-1], operator.outputs[0], options)
        else:
            graph.subgraph.operators.append(operator)


def _set_hidden_states_apart(graph: SignatureEditor) -> None:
    """Runs the final norm's last step twice: the GPU never writes an output that the LM head also reads."""
    subgraph = graph.subgraph
    for port in graph.signature.outputs:
        index = port.tensorIndex
        if text(port.name).endswith(contract.ACTIVATIONS) and any(index in one.inputs for one in subgraph.operators):
            twin = copy.copy(next(one for one in subgraph.operators if index in one.outputs))
            port.tensorIndex = graph.tensor(graph.tensors[index].shape)
            twin.outputs = [port.tensorIndex]
            subgraph.operators.append(twin)
            subgraph.outputs = [port.tensorIndex if output == index else output for output in subgraph.outputs]
