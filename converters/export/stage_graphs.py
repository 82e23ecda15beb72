"""The small graphs around the main model: the embedders, the rope, the masks and the cache updates.

Our executor runs the embedders and the rope, and reads the sliding window from the mask. Otherwise the masks and the
cache updates are for LiteRT-LM, which verifies only chains of drafts, not trees.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.weights import EMBEDDING, PER_LAYER_EMBEDDING
from converters.export.lowering import Signatures, lower_together
from converters.export.template import KeptTable, Rows, StoredWeight, WeightStore
from converters.modeling.decoder import HEAD_MEAN_ROW, CentredHead
from converters.modeling.geometry import Geometry
from converters.modeling.rope import Rope, cos_and_sin
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.options import ConvertOptions
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.kept_matmul import BLOCK, HIGH_DIGIT, LOW_DIGIT_OFFSET
from litert_executor.graph.writer import write_tflite

_OPERATOR = schema.BuiltinOperator
_INT32 = schema.TensorType.INT32
_FLOAT32 = schema.TensorType.FLOAT32
_Quantizer = Callable[[Tensor], Rows]


def write_embedder(checkpoint: Checkpoint, options: ConvertOptions, to_int8: _Quantizer, path: Path) -> None:
    chunks = (chunk * checkpoint.spec.embedding_factor for chunk in checkpoint.weights[EMBEDDING].chunks())
    write_embedder_of(map(Rows if options.quantize == "none" else to_int8, chunks), checkpoint, options, path)


def write_embedder_of(chunks: Iterator[Rows], checkpoint: Checkpoint, options: ConvertOptions, path: Path) -> None:
    """Writes an embedder whose table has these rows, in any form."""
    store = WeightStore(path.with_suffix(".weights"))
    first = next(chunks)
    add_table = store.add if first.factors is None else store.add_kept_table
    table = add_table(itertools.chain([first], chunks))
    _add_lookups(store.model, _signature_rows("embedder", checkpoint, options), [table], [checkpoint.spec.hidden_size])
    write_tflite(store.finish(), path)


def write_tables(tables: Sequence[Iterator[Rows]], path: Path) -> None:
    """Writes an embedder of one token, which gives its row of each table, side by side."""
    store = WeightStore(path.with_suffix(".weights"))
    stored = [store.add(chunks) for chunks in tables]
    _add_lookups(store.model, {"embedder": 1}, stored, [sum(table.shape[1] for table in stored)])
    write_tflite(store.finish(), path)


def write_tied_embedder(
    checkpoint: Checkpoint, options: ConvertOptions, head: CentredHead, to_int8: _Quantizer, path: Path
) -> None:
    """Writes an embedder whose table has the quantized LM head's bytes, and which undoes its centring and smoothing."""
    spec = checkpoint.spec
    store = WeightStore(path.with_suffix(".weights"))
    offsets = store.add([Rows(head.vectors[HEAD_MEAN_ROW] * head.factors)])
    factors = store.add([Rows(spec.embedding_factor / spec.logit_factor / head.factors)])
    table = store.add(map(to_int8, head.chunks()))  # last in the file, where the main model can share it
    _add_lookups(store.model, _signature_rows("embedder", checkpoint, options), [table], [spec.hidden_size])
    for signature in store.model.signatureDefs:
        graph = SignatureEditor(store.model, signature)
        rows = graph.ports("outputs")[contract.EMBEDDINGS]
        shape = graph.tensors[rows].shape
        graph.tensors[rows].name = "table_rows"
        # The sum comes first, so that no processor can fuse the two into a multiply-add, which rounds differently.
        rows = graph.run(_OPERATOR.ADD, [rows, offsets.add_to(graph)], graph.tensor(shape), schema.AddOptionsT())
        rows = graph.run(_OPERATOR.MUL, [rows, factors.add_to(graph)], graph.tensor(shape), schema.MulOptionsT())
        graph.add_port("outputs", contract.EMBEDDINGS, rows)
    write_tflite(store.finish(), path)


def write_per_layer_embedder(checkpoint: Checkpoint, options: ConvertOptions, to_int8: _Quantizer, path: Path) -> None:
    """Writes the graph of per-layer embeddings. Each layer has its own table, since one for all could pass 2 GB.

    LiteRT-LM 0.18 does not run this graph, but reads the int8 tables of its first signature by token id. It does not
    speculate without them, so a model that has no per-layer embeddings gets a table of zeros.
    """
    store = WeightStore(path.with_suffix(".weights"))
    signatures = _signature_rows("per_layer_embedder", checkpoint, options)
    layers, size = checkpoint.geometry.per_layer or (1, 1)

    def store_table(layer: int, quantizer: _Quantizer) -> StoredWeight:
        table = checkpoint.weights[PER_LAYER_EMBEDDING].columns(slice(layer * size, (layer + 1) * size))
        return store.add(quantizer(chunk * size**0.5) for chunk in table.chunks())

    if checkpoint.geometry.per_layer:
        tables = [store_table(layer, to_int8) for layer in range(layers)]
    else:
        tables = [store.add([Rows(torch.zeros(checkpoint.spec.vocabulary_size, 1, dtype=torch.int8), torch.ones(1))])]
    if checkpoint.geometry.per_layer and options.quantize == "none":
        _add_lookups(store.model, {contract.LITERT_LM_TABLES: 1}, tables, (layers, size))
        tables = [store_table(layer, Rows) for layer in range(layers)]
    _add_lookups(store.model, signatures, tables, (layers, size))
    write_tflite(store.finish(), path)


def _signature_rows(stage: str, checkpoint: Checkpoint, options: ConvertOptions) -> dict[str, int]:
    """Returns the rows of each of an embedder's signatures, by name."""
    return {
        contract.stage_signature(stage, shape.role, shape.rows, first_width=options.widths[0]): shape.rows
        for shape in checkpoint.geometry.shapes(options)
    }


def _add_lookups(
    model: Any, signatures: Mapping[str, int], tables: Sequence[StoredWeight | KeptTable], shape: Sequence[int]
) -> None:
    """Adds signatures that look tokens up. `shape` is that of one token's embeddings, from all the tables."""
    for name, rows in signatures.items():
        graph = SignatureEditor.new(model, name)
        tokens = graph.tensor([1, rows], _INT32)
        graph.add_port("inputs", contract.TOKEN_IDS, tokens)
        # LiteRT-LM may pad with -1, which is no row of a table.
        tokens = graph.run(_OPERATOR.MAXIMUM, [tokens, _int32s(graph, 0)], graph.tensor([1, rows], _INT32))
        tokens = _reshape(graph, tokens, [rows])
        embeddings = [_look_up(graph, tokens, table) for table in tables]
        joined = graph.tensor([rows, math.prod(shape)])
        graph.run(_OPERATOR.CONCATENATION, embeddings, joined, schema.ConcatenationOptionsT(axis=1))
        graph.add_port("outputs", contract.EMBEDDINGS, _reshape(graph, joined, [1, rows, *shape]))


def _look_up(graph: SignatureEditor, tokens: int, table: StoredWeight | KeptTable) -> int:
    """Returns the tokens' rows [T, size]."""
    if isinstance(table, KeptTable):
        return _look_up_kept(graph, tokens, table)
    shape = [*graph.tensors[tokens].shape, table.shape[1]]
    return graph.run(_OPERATOR.EMBEDDING_LOOKUP, [tokens, table.add_to(graph)], graph.tensor(shape))


def _look_up_kept(graph: SignatureEditor, tokens: int, table: KeptTable) -> int:
    """Restores the integers of `kept_matmul`'s digits, and scales them. Only the row's factor rounds anything."""
    (rows,) = graph.tensors[tokens].shape
    blocks = table.scales.shape[1]
    by_block = [rows, blocks, BLOCK]
    per_block = [rows, blocks, 1]

    def run(kind: int, inputs: list[int], shape: list[int], options: Any = None, of_type: int = _FLOAT32) -> int:
        return graph.run(kind, inputs, graph.tensor(shape, of_type), options)

    def look_up(constant: Any, of_type: int = _FLOAT32) -> int:
        return run(_OPERATOR.EMBEDDING_LOOKUP, [tokens, graph.add(constant)], [rows, constant.shape[1]], None, of_type)

    def number(value: float) -> int:
        return graph.constant(np.array([value], np.float32))

    scales = run(_OPERATOR.CAST, [look_up(table.scales, schema.TensorType.FLOAT16)], [rows, blocks])
    scales = _reshape(graph, scales, per_block)
    if table.bits == 4:
        digits = _reshape(graph, look_up(table.digits), by_block)
        is_negative = run(_OPERATOR.LESS, [scales, number(0)], per_block, None, schema.TensorType.BOOL)
        offsets = run(_OPERATOR.CAST, [is_negative], per_block)
        scales = run(_OPERATOR.ABS, [scales], per_block)
    else:
        both = _reshape(graph, look_up(table.digits), [rows, 2, blocks, BLOCK])
        worths = graph.constant(np.array([HIGH_DIGIT, 1], np.float32).reshape(2, 1, 1))
        terms = run(_OPERATOR.MUL, [both, worths], [rows, 2, blocks, BLOCK], schema.MulOptionsT())
        digits = run(_OPERATOR.SUM, [terms, _int32s(graph, 1)], by_block, schema.ReducerOptionsT())
        offsets = number(LOW_DIGIT_OFFSET)
    integers = run(_OPERATOR.ADD, [digits, offsets], by_block, schema.AddOptionsT())
    scaled = run(_OPERATOR.MUL, [integers, scales], by_block, schema.MulOptionsT())
    flat = _reshape(graph, scaled, [rows, blocks * BLOCK])
    return run(_OPERATOR.MUL, [flat, look_up(table.factors)], [rows, blocks * BLOCK], schema.MulOptionsT())


def placing_stages(ropes: Sequence[Rope], geometry: Geometry, role: Role, rows: int, slots: int) -> Signatures:
    """Returns the rope and mask functions of one pass, with sample inputs."""

    def rope(**inputs: Tensor) -> dict[str, Tensor]:
        return cos_and_sin(ropes, inputs[contract.INPUT_POS])

    zeros = functools.partial(torch.zeros, dtype=torch.int32)
    mask_inputs = {contract.INPUT_TOKENS: zeros(1, rows), contract.TIME_STEP: zeros(())}
    if role is not Role.VERIFY:  # LiteRT-LM 0.18 would leave it all false there
        mask_inputs[contract.VALID_MASK] = torch.ones(1, rows, dtype=torch.bool)
    masks = functools.partial(_causal_masks, slots, geometry)
    return {"rope": (rope, {contract.INPUT_POS: zeros(rows)}), "mask": (masks, mask_inputs)}


def _causal_masks(cache_size: int, geometry: Geometry, **inputs: Tensor) -> dict[str, Tensor]:
    """Makes the masks [1, 1, T, S + T] of a chain of T tokens that follows the cached ones."""
    rows = torch.arange(inputs[contract.INPUT_TOKENS].shape[1], dtype=torch.int32)
    slots = torch.arange(cache_size, dtype=torch.int32)
    cached_tokens = inputs[contract.TIME_STEP]
    is_valid = inputs.get(contract.VALID_MASK, torch.ones(1, len(rows), dtype=torch.bool))
    # As in LiteRT-LM's own masks, no row sees padding. That is how a hybrid knows to keep it out of its state.
    on_rows = (rows <= rows[:, None]) & is_valid
    visible = {contract.MASK: torch.cat([(slots < cached_tokens).expand(len(rows), -1), on_rows], dim=-1)}
    window = geometry.window
    if window and geometry.ring:
        ages = (cached_tokens - 1 - slots[: geometry.ring]) % geometry.ring  # 0 for the slot of the newest token
        in_window = torch.cat([-1 - ages, rows]) > rows[:, None] - window
        is_past = torch.cat([(ages < cached_tokens).expand(len(rows), -1), on_rows], dim=-1)
        visible[contract.LOCAL_MASK] = is_past & in_window
    elif window:
        in_window = torch.cat([slots - cached_tokens, rows]) > rows[:, None] - window
        visible[contract.LOCAL_MASK] = visible[contract.MASK] & in_window
    return {name: torch.where(mask, 0.0, contract.MASKED)[None, None] for name, mask in visible.items()}


def write_aux(ropes: Sequence[Rope], options: ConvertOptions, geometry: Geometry, path: Path) -> None:
    """Writes the rope, mask and cache-update signatures of the passes that LiteRT-LM runs.

    Their constants depend on the number of rows, so they are not specialized from a template.
    """
    signature_name = functools.partial(contract.stage_signature, first_width=options.widths[0])
    passes = geometry.litert_lm_passes(options)
    signatures = {
        signature_name(stage, role, rows): signature
        for role, rows in passes
        for stage, signature in placing_stages(ropes, geometry, role, rows, options.graph_context).items()
    }
    model = lower_together(signatures, path.with_suffix(".lowered"))
    for role, rows in passes:
        graph = SignatureEditor.new(model, signature_name("cache_update", role, rows))
        _add_cache_update(graph, geometry, rows, options.graph_context)
    write_tflite(model, path)


def _add_cache_update(graph: SignatureEditor, geometry: Geometry, rows: int, slots: int) -> None:
    """Adds one DYNAMIC_UPDATE_SLICE for each cache, which writes the new rows from the first position on.

    In a ring, the rows go round the end. A hybrid's states are replaced whole.
    """
    positions = graph.tensor([rows], _INT32)
    graph.add_port("inputs", contract.INPUT_POS, positions)
    slot = graph.run(_OPERATOR.SLICE, [positions, _int32s(graph, 0), _int32s(graph, 1)], graph.tensor([1], _INT32))
    start_parts = {"k": [_int32s(graph, 0, 0), slot, _int32s(graph, 0)], "v": [_int32s(graph, 0, 0, 0), slot]}
    starts = {
        kind: graph.run(_OPERATOR.CONCATENATION, parts, graph.tensor([4], _INT32), schema.ConcatenationOptionsT())
        for kind, parts in start_parts.items()
    }
    sources = _ring_sources(graph, slot, rows, geometry.ring) if geometry.ring else None
    for kind, layer in geometry.cache_parts():
        shape = geometry.cache_shape(kind, layer, slots)
        cache = graph.tensor(shape)
        new_rows = graph.tensor(geometry.caches[layer].shape(kind, rows))
        updated = graph.tensor(shape)
        if sources is not None and geometry.caches[layer].is_local:
            axis = 2 if kind == "k" else 3
            both = graph.tensor(geometry.caches[layer].shape(kind, shape[axis] + rows))
            graph.run(_OPERATOR.CONCATENATION, [new_rows, cache], both, schema.ConcatenationOptionsT(axis))
            graph.run(_OPERATOR.GATHER, [both, sources], updated, schema.GatherOptionsT(axis))
        else:
            graph.run(_OPERATOR.DYNAMIC_UPDATE_SLICE, [cache, new_rows, starts[kind]], updated)
        graph.add_port("inputs", contract.cache_name(kind, layer), cache)
        graph.add_port("inputs", contract.slice_name(kind, layer), new_rows)
        graph.add_port("outputs", contract.cache_name(kind, layer), updated)
    for number, shape in enumerate(geometry.states):
        next_state = graph.tensor(shape)
        graph.add_port("inputs", contract.state_name(number), graph.tensor(shape))
        graph.add_port("inputs", contract.next_state_name(number), next_state)
        graph.add_port("outputs", contract.state_name(number), _reshape(graph, next_state, list(shape)))


def _ring_sources(graph: SignatureEditor, first_position: int, rows: int, ring: int) -> int:
    """Returns where each slot of a ring gets its content, among the new rows and then the old slots, [ring]."""

    def run(kind: int, inputs: list[int], options: Any = None, of_type: int = _INT32) -> int:
        return graph.run(kind, inputs, graph.tensor([ring], of_type), options)

    offsets = run(_OPERATOR.SUB, [_int32s(graph, *range(ring)), first_position], schema.SubOptionsT())
    row = run(_OPERATOR.FLOOR_MOD, [offsets, _int32s(graph, ring)])
    is_new = run(_OPERATOR.LESS, [row, _int32s(graph, rows)], of_type=schema.TensorType.BOOL)
    return run(_OPERATOR.SELECT_V2, [is_new, row, _int32s(graph, *range(rows, rows + ring))])


def _reshape(graph: SignatureEditor, tensor: int, shape: list[int]) -> int:
    inputs = [tensor, _int32s(graph, *shape)]
    return graph.run(_OPERATOR.RESHAPE, inputs, graph.tensor(shape, graph.tensors[tensor].type))


def _int32s(graph: SignatureEditor, *values: int) -> int:
    return graph.constant(np.array(values, np.int32))
