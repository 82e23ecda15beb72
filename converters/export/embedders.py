"""The sections that look tokens up in tables: the embedder, and the per-layer embedder.

LiteRT-LM 0.18 does not run the second, but reads its int8 tables by token id. A model without per-layer embeddings gets
a table of zeros, since LiteRT-LM would not speculate otherwise.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import EMBEDDING, PER_LAYER_EMBEDDING, Weight
from converters.export.store import Rows, Store, Stored
from litert_executor.bundle import contract
from litert_executor.bundle.options import ConvertOptions
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.writer import write_tflite

_OPERATOR, _INT32 = schema.BuiltinOperator, schema.TensorType.INT32
_Rounding = Callable[[Tensor], Rows]


def write_embedder(checkpoint: Checkpoint, options: ConvertOptions, in_int8: _Rounding, path: Path) -> None:
    store, spec = Store(path.with_suffix(".weights")), checkpoint.spec
    chunks = (chunk * spec.embedding_factor for chunk in checkpoint.weights[EMBEDDING].chunks())
    table = store.add(map(Rows if options.quantize == "none" else in_int8, chunks))
    _add_lookups(store.model, _rows("embedder", checkpoint, options), [table], [spec.hidden_size])
    write_tflite(store.finish(), path)


def write_per_layer_embedder(checkpoint: Checkpoint, options: ConvertOptions, in_int8: _Rounding, path: Path) -> None:
    """Writes the graph of per-layer embeddings. Each layer has a table of its own: all in one could pass 2 GB."""
    store, spec = Store(path.with_suffix(".weights")), checkpoint.spec
    signatures, shape = _rows("per_layer_embedder", checkpoint, options), checkpoint.geometry.per_layer or (1, 1)

    def tables(rounding: _Rounding) -> list[Stored]:
        weight = checkpoint.weights[PER_LAYER_EMBEDDING]
        return [store.add(map(rounding, _own_table(weight, layer, spec.per_layer_size))) for layer in range(shape[0])]

    if not spec.per_layer_size:
        zeros = Rows(torch.zeros(spec.vocabulary_size, 1, dtype=torch.int8), torch.ones(1))
        _add_lookups(store.model, signatures, [store.add([zeros])], shape)
    elif options.quantize == "none":
        _add_lookups(
            store.model, {contract.LITERT_LM_TABLES: 1}, tables(in_int8), shape
        )  # LiteRT-LM looks at the first
        _add_lookups(store.model, signatures, tables(Rows), shape)
    else:
        _add_lookups(store.model, signatures, tables(in_int8), shape)
    write_tflite(store.finish(), path)


def _own_table(weight: Weight, layer: int, size: int) -> Iterable[Tensor]:
    return (chunk * size**0.5 for chunk in weight.columns(slice(layer * size, (layer + 1) * size)).chunks())


def _rows(stage: str, checkpoint: Checkpoint, options: ConvertOptions) -> dict[str, int]:
    """The rows of each embedder signature, by its name."""
    return {
        contract.stage_signature(stage, shape.role, shape.rows, first_width=options.widths[0]): shape.rows
        for shape in checkpoint.geometry.shapes(options)
    }


def _add_lookups(model: Any, signatures: Mapping[str, int], tables: Sequence[Stored], shape: Sequence[int]) -> None:
    """Adds the signatures that look tokens up. `shape` is that of one token's embeddings, from all the tables."""
    for name, rows in signatures.items():
        graph = SignatureEditor.new(model, name)
        graph.add_port("inputs", contract.TOKEN_IDS, tokens := graph.tensor([1, rows], _INT32))
        least = graph.constant(np.zeros(1, np.int32))  # LiteRT-LM may pad with -1, which is no row of a table
        tokens = graph.run(_OPERATOR.MAXIMUM, [tokens, least], graph.tensor([1, rows], _INT32))
        tokens = _reshaped(graph, tokens, [rows])
        found = [
            graph.run(_OPERATOR.EMBEDDING_LOOKUP, [tokens, table.add_to(graph)], graph.tensor([rows, shape[-1]]))
            for table in tables
        ]
        joined = graph.tensor([rows, len(tables) * shape[-1]])
        graph.run(_OPERATOR.CONCATENATION, found, joined, schema.ConcatenationOptionsT(axis=1))
        graph.add_port("outputs", contract.EMBEDDINGS, _reshaped(graph, joined, [1, rows, *shape]))


def _reshaped(graph: SignatureEditor, tensor: int, shape: list[int]) -> int:
    inputs = [tensor, graph.constant(np.array(shape, np.int32))]
    return graph.run(_OPERATOR.RESHAPE, inputs, graph.tensor(shape, graph.tensors[tensor].type))
