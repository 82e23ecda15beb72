"""The section with per-layer embeddings. Stock LiteRT-LM (0.18) does not run it, but reads its int8 tables by token id.

Stock speculates only with a model that has such embeddings. So for any other, the three signatures that stock runs get
an input that they never read, and a table of zeros fills it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from converters.geometry import Geometry
from converters.stage_graphs import embedder_rows
from drafters.errors import Error
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Shape
from litert_executor.bundle.options import ConvertOptions
from litert_executor.runtime.graph_editing import SignatureEditor, constant, empty_model

_OPERATOR, _INT32 = schema.BuiltinOperator, schema.TensorType.INT32


def add_unused_inputs(main: Any, options: ConvertOptions, geometry: Geometry) -> None:
    context, first_width = options.context, options.widths[0]
    rows_by_signature = {
        contract.main_signature(Shape(role, rows, context), context=context, first_width=first_width): rows
        for role, rows in geometry.stock_passes(options)
    }
    for signature in main.signatureDefs:
        if (rows := rows_by_signature.get(signature.signatureKey)) is not None:
            editor = SignatureEditor(main, signature)
            editor.add_port("inputs", contract.PER_LAYER_EMBEDDINGS, editor.tensor([1, rows, 1, 1]))


def per_layer_embedder(text_model: Any, options: ConvertOptions, geometry: Geometry) -> Any:
    """Each layer has a table of its own: all in one could pass 2 GB."""
    model, signatures = empty_model(), embedder_rows("per_layer_embedder", options, geometry)
    if not geometry.per_layer:
        _add_lookups(model, signatures, [constant(model, np.zeros((geometry.vocabulary, 1), np.int8), [1.0])])
        return model

    embedding = text_model.embed_tokens_per_layer
    if len(embedding.weight) < geometry.vocabulary:
        raise Error("The checkpoint's vocab_size_per_layer_input is below its vocab_size, which is not supported.")
    parts = embedding.weight.split(geometry.per_layer[1], dim=1)
    rounded = [constant(model, *_in_int8((part * embedding.embed_scale).numpy())) for part in parts]
    if options.quantize == "none":
        _add_lookups(model, {contract.STOCK_TABLES: 1}, rounded)  # first, since that is where stock looks
        _add_lookups(model, signatures, [constant(model, (part * embedding.embed_scale).numpy()) for part in parts])
    else:
        _add_lookups(model, signatures, rounded)
    return model


def _in_int8(table: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = np.abs(table).max(axis=1).clip(min=1e-12) / 127
    return np.round(table / scales[:, None]).astype(np.int8), scales


def _add_lookups(model: Any, signatures: Mapping[str, int], tables: Sequence[Any]) -> None:
    size = tables[0].shape[1]
    for name, rows in signatures.items():
        graph = SignatureEditor.new(model, name)
        graph.add_port("inputs", contract.TOKEN_IDS, tokens := graph.tensor([1, rows], _INT32))
        least = graph.constant(np.zeros(1, np.int32))  # stock may pad with -1, which is no row of a table
        tokens = _reshaped(
            graph, graph.run(_OPERATOR.MAXIMUM, [tokens, least], graph.tensor([1, rows], _INT32)), [rows]
        )
        found = [
            graph.run(_OPERATOR.EMBEDDING_LOOKUP, [tokens, graph.add(table)], graph.tensor([rows, size]))
            for table in tables
        ]
        joined = graph.tensor([rows, len(tables) * size])
        graph.run(_OPERATOR.CONCATENATION, found, joined, schema.ConcatenationOptionsT(axis=1))
        graph.add_port("outputs", contract.EMBEDDINGS, _reshaped(graph, joined, [1, rows, len(tables), size]))


def _reshaped(graph: SignatureEditor, tensor: int, shape: list[int]) -> int:
    inputs = [tensor, graph.constant(np.array(shape, np.int32))]
    return graph.run(_OPERATOR.RESHAPE, inputs, graph.tensor(shape, graph.tensors[tensor].type))
