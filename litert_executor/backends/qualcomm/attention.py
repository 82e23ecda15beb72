"""Splits the int16 attention of a16w8 and a16w4 into tiles that suit Hexagon. The results do not change.

A *tile* is a few rows of one KV head's queries, against all its slots. Its scores stay in the on-chip memory, and the
part of the mask that is added to them is within the size that Qualcomm's chips get right.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.backends.chips import QUALCOMM_MASK_VALUES
from litert_executor.backends.qualcomm.folding import TILE_HEIGHT
from litert_executor.graph.builder import Builder
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, kind_of

# The most scores of one KV head, and the most keys of several, to take at once. With more, QAIRT 2.51 spills them.
_MAX_JOINT_VALUES = 1 << 18


class _Part(NamedTuple):
    """The operators that attend to the cache, or to the pass's own rows, in the order in which they run."""

    score: Any  # queries [1, kv_heads, G * T, head_size] by keys
    dequantize_scores: Any
    quantize_probabilities: Any
    weigh: Any  # probabilities by values
    dequantize_values: Any


class _Attention(NamedTuple):
    parts: list[_Part]
    add_mask: Any
    mask: int  # [1, 1, T, S + T]
    softmax: Any
    add_parts: Any


class _Tile(NamedTuple):
    first_query: int  # among one KV head's G * T
    first_row: int  # of the mask
    rows: int
    heads: int  # the query heads that it has these rows of


def tile_attention(graph: SignatureEditor) -> bool:
    """Tiles a signature's large attentions. Returns whether it recognized the attention of every softmax."""
    flow = Dataflow(graph)
    found = list(_find_attention(flow))
    too_large = {attention.add_parts.outputs[0]: attention for attention in found if not _fits(flow, attention)}
    tiler = _Tiler(flow)
    with tiler.builder.rewriting() as operators:
        for operator in operators:
            if operator.outputs[0] in too_large:
                tiler.add(too_large[operator.outputs[0]])
            else:
                tiler.builder.append(operator)
    return len(found) == sum(kind_of(graph.model, operator) == Kind.SOFTMAX for operator in operators)


def _find_attention(flow: Dataflow) -> Iterator[_Attention]:
    for tensor in flow.producers:
        try:
            yield _match(flow, tensor)
        except PatternError:
            continue


def _match(flow: Dataflow, result: int) -> _Attention:
    """Reads an attention backwards from the sum of what its two parts give."""
    weighing = {}  # each part's last three operators, by its first column among the probabilities
    probabilities = set()
    for dequantized in flow.operands(result, Kind.ADD):
        (weighed,) = flow.operands(dequantized, Kind.DEQUANTIZE)
        quantized, _ = flow.operands(weighed, Kind.BATCH_MATMUL)
        (columns,) = flow.operands(quantized, Kind.QUANTIZE)
        whole, begin, _ = flow.operands(columns, Kind.SLICE)
        probabilities.add(flow.before_reshapes(whole))
        weighing[flow.integers(begin)[-1]] = [flow.producers[tensor] for tensor in (quantized, weighed, dequantized)]
    if len(probabilities) != 1 or len(weighing) != 2:
        raise PatternError("the parts do not share out one softmax")

    (softmax,) = probabilities
    (masked,) = flow.operands(softmax, Kind.SOFTMAX)
    scores, mask = flow.operands(masked, Kind.ADD)
    if flow.shape(mask) != (1, 1, *flow.shape(masked)[2:]):
        raise PatternError("the mask is not broadcast over the heads")
    parts = []
    by_part = flow.operands(flow.before_reshapes(scores), Kind.CONCATENATION)
    for dequantized, column in zip(by_part, sorted(weighing), strict=True):
        (scored,) = flow.operands(dequantized, Kind.DEQUANTIZE)
        flow.operands(scored, Kind.BATCH_MATMUL)
        parts.append(_Part(flow.producers[scored], flow.producers[dequantized], *weighing[column]))
    scales = {(_scale(flow, part.score), _scale(flow, part.quantize_probabilities)) for part in parts}
    if len(scales) > 1:
        raise PatternError("the parts have scales of their own, as in a bundle without `ties_scales`")
    return _Attention(parts, flow.producers[masked], mask, flow.producers[softmax], flow.producers[result])


def _scale(flow: Dataflow, operator: Any) -> float:
    return float(flow.graph.tensors[operator.outputs[0]].quantization.scale[0])


def _fits(flow: Dataflow, attention: _Attention) -> bool:
    """Whether an attention is best left as it is.

    KV heads whose keys fit together stay together, since the compiler would interleave their tiles and spill those.
    """
    cached_keys = attention.parts[0].score.inputs[1]
    if flow.size(cached_keys) > _MAX_JOINT_VALUES or flow.size(attention.mask) > QUALCOMM_MASK_VALUES:
        return False
    return flow.shape(cached_keys)[1] > 1 or flow.size(attention.softmax.outputs[0]) <= _MAX_JOINT_VALUES


def _tiles(group: int, rows: int, columns: int) -> list[_Tile]:
    """Divides the queries of one KV head."""
    if group * rows * columns <= _MAX_JOINT_VALUES:
        return [_Tile(0, 0, rows, group)]
    most_rows = max(QUALCOMM_MASK_VALUES // columns, 1)
    if most_rows > TILE_HEIGHT:
        most_rows -= most_rows % TILE_HEIGHT
    return [
        _Tile(head * rows + first_row, first_row, min(most_rows, rows - first_row), 1)
        for head in range(group)
        for first_row in range(0, rows, most_rows)
    ]


class _Tiler:
    def __init__(self, flow: Dataflow) -> None:
        self.builder = Builder(flow.graph)
        self._flow = flow
        self._narrow = functools.cache(self.builder.narrow)  # tiles share the slices of keys, values and the mask

    def add(self, attention: _Attention) -> None:
        builder = self.builder
        self._narrow.cache_clear()  # a slice that layers shared would be copied from one compiled part to the next
        (result,) = attention.add_parts.outputs
        _, kv_heads, queries, _ = builder.shape(result)
        _, _, rows, columns = builder.shape(attention.mask)
        tiles = _tiles(queries // rows, rows, columns)
        heads = [
            builder.concatenate([self._attend(attention, head, tile) for tile in tiles], axis=2)
            for head in range(kv_heads)
        ]
        builder.reshape_into(builder.concatenate(heads, axis=1), result)

    def _attend(self, attention: _Attention, head: int, tile: _Tile) -> int:
        """Returns what a tile's queries read, [1, 1, queries, head_size]."""
        builder = self.builder
        scores = [self._score(part, head, tile) for part in attention.parts]
        probabilities = self._softmax(attention, builder.concatenate(scores, axis=3), tile)

        values = []
        first_column = 0
        for part, part_scores in zip(attention.parts, scores, strict=True):
            columns = builder.shape(part_scores)[-1]
            values.append(self._weigh(part, head, builder.narrow(probabilities, 3, first_column, columns)))
            first_column += columns
        return builder.repeat(attention.add_parts, values, builder.shape(values[0]))

    def _head(self, tensor: int, head: int) -> int:
        """Slices one KV head from a tensor, or from the tensor that it is a slice of: a slice of a slice spills."""
        if self._flow.kind(tensor) == Kind.SLICE:
            whole, begin, _ = self._flow.operands(tensor, Kind.SLICE)
            if self._flow.shape(whole)[2:] == self._flow.shape(tensor)[2:]:
                return self._narrow(whole, 1, self._flow.integers(begin)[1] + head, 1)
        return self._narrow(tensor, 1, head, 1)

    def _score(self, part: _Part, head: int, tile: _Tile) -> int:
        builder = self.builder
        queries, keys = (self._head(tensor, head) for tensor in part.score.inputs)
        queries = self._narrow(queries, 2, tile.first_query, tile.heads * tile.rows)
        shape = [*builder.shape(queries)[:-1], builder.shape(part.score.outputs[0])[-1]]
        return builder.repeat(part.score, [queries, keys], shape)

    def _softmax(self, attention: _Attention, scores: int, tile: _Tile) -> int:
        """From int16 scores to int16 probabilities."""
        builder = self.builder
        part = attention.parts[0]
        shape = builder.shape(scores)
        floats = builder.repeat(part.dequantize_scores, [scores], shape)
        mask = self._narrow(attention.mask, 2, tile.first_row, tile.rows)
        shape[1:3] = tile.heads, tile.rows
        masked = builder.repeat(attention.add_mask, [builder.reshape(floats, shape), mask], shape)
        probabilities = builder.reshape(builder.repeat(attention.softmax, [masked], shape), builder.shape(scores))
        return builder.repeat(part.quantize_probabilities, [probabilities], builder.shape(scores))

    def _weigh(self, part: _Part, head: int, probabilities: int) -> int:
        builder = self.builder
        shape = builder.shape(probabilities)
        shape[-1] = builder.shape(part.weigh.outputs[0])[-1]
        weighed = builder.repeat(part.weigh, [probabilities, self._head(part.weigh.inputs[1], head)], shape)
        return builder.repeat(part.dequantize_values, [weighed], shape)
