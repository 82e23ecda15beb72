"""Stand-ins for per-layer embeddings. Stock LiteRT-LM (0.18) speculates only with a model that has them.

The three signatures that stock runs get an input that they never read, and a section of zeros fills it.
"""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litert_executor.bundle import contract
from litert_executor.bundle.contract import Shape
from litert_executor.bundle.options import ConvertOptions

_INT32, _INT8, _FLOAT = schema.TensorType.INT32, schema.TensorType.INT8, schema.TensorType.FLOAT32
_OPERATORS = (schema.BuiltinOperator.MUL, schema.BuiltinOperator.RESHAPE, schema.BuiltinOperator.EMBEDDING_LOOKUP)


def add_unused_inputs(main: Any, options: ConvertOptions, head_size: int) -> None:
    context, first_width = options.context, options.widths[0]
    rows_by_signature = {
        contract.main_signature(Shape(role, rows, context), context=context, first_width=first_width): rows
        for role, rows in options.stock_passes(head_size)
    }
    for signature in main.signatureDefs:
        if (rows := rows_by_signature.get(signature.signatureKey)) is not None:
            subgraph = main.subgraphs[signature.subgraphIndex]
            name = f"{signature.signatureKey}_{contract.PER_LAYER_EMBEDDINGS}"
            subgraph.inputs.append(len(subgraph.tensors))
            signature.inputs.append(schema.TensorMapT(contract.PER_LAYER_EMBEDDINGS, len(subgraph.tensors)))
            subgraph.tensors.append(schema.TensorT([1, rows, 1, 1], _FLOAT, name=name, hasRank=True))


def stub_embedder(options: ConvertOptions, head_size: int, vocabulary_size: int) -> Any:
    """Stock does not run this graph, but reads its table by token id. So there is one, in int8 and of full length."""
    model = schema.ModelT(version=3, subgraphs=[], signatureDefs=[], buffers=[schema.BufferT()])
    model.operatorCodes = [schema.OperatorCodeT(code, builtinCode=code) for code in _OPERATORS]

    def constant(values: Any, kind: int) -> Any:
        model.buffers.append(schema.BufferT(data=values.reshape(-1).view(np.uint8)))
        return schema.TensorT(list(values.shape), kind, len(model.buffers) - 1, name="constant")

    table = constant(np.zeros((vocabulary_size, 1), np.int8), _INT8)
    table.quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
    for role, rows in options.stock_passes(head_size):
        name = contract.stage_signature("per_layer_embedder", role, rows, first_width=options.widths[0])
        tensors = [
            schema.TensorT([1, rows], _INT32, name=contract.TOKEN_IDS),
            constant(np.zeros(1, np.int32), _INT32),  # stock may pad with -1, which is no row of the table
            schema.TensorT([1, rows], _INT32, name="zeros"),
            constant(np.array([rows], np.int32), _INT32),
            schema.TensorT([rows], _INT32, name="flat"),
            table,
            schema.TensorT([rows, 1], _FLOAT, name="found"),
            constant(np.array([1, rows, 1, 1], np.int32), _INT32),
            schema.TensorT([1, rows, 1, 1], _FLOAT, name=contract.EMBEDDINGS),
        ]
        # Each operator takes the last one's result and the constant after it.
        operators = [schema.OperatorT(code, [2 * i, 2 * i + 1], [2 * i + 2]) for i, code in enumerate((0, 1, 2, 1))]
        ports = [schema.TensorMapT(contract.TOKEN_IDS, 0)], [schema.TensorMapT(contract.EMBEDDINGS, 8)]
        model.signatureDefs.append(schema.SignatureDefT(*ports, name, len(model.subgraphs)))
        model.subgraphs.append(schema.SubGraphT(tensors, [0], [8], operators, name))
    return model
