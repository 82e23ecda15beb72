"""Finds each attention in a graph of one row, and cuts it out for the fused operation to take its place.

It takes the heads to lie in their usual order. Whatever that misses, the check against the graph's own results finds.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.backends.cpu.kernel import Mode, Plan, View
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.graph import Graph
from litert_executor.backends.litert.in_place_graph import place_chain
from litert_executor.bundle import contract
from litert_executor.graph import outline
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, add_signature, model_beside, without_unused
from litert_executor.graph.writer import pack_tflite

_FLOAT = schema.TensorType.FLOAT32
_KEEPS_VALUES = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.CAST, Kind.DEQUANTIZE)
_REPEATS = (Kind.BROADCAST_TO, Kind.TILE, Kind.GATHER, Kind.GATHER_ND)  # a KV head, for each of its queries
_HIDDEN = -1e3  # a mask's value below it leaves nothing of a score


class Caches(NamedTuple):
    sizes: Sequence[tuple[int, int]]  # each layer's KV heads and head size
    slots: int
    window: int | None  # that the host puts into a local mask


class Cut(NamedTuple):
    """What is left of a graph's attentions: operations from queries, keys and values to the tensors in `plans`."""

    plans: dict[int, Plan]
    window: int | None  # how many slots before the last a sliding layer sees


class _Operand(NamedTuple):
    cache: str
    entry: int | None  # the row's own keys or values, if the graph writes them
    scale: float


class _Attention(NamedTuple):
    mixing: Any  # the product of the probabilities with the values
    queries: int
    keys: _Operand
    values: _Operand
    scale: float
    masks: list[tuple[int, bool]]  # each tensor, and whether it is true, or added, where a slot is seen


def cut_attentions(graph: SignatureEditor, caches: Caches, device: Device) -> Cut:
    tracer, plans, written = _Tracer(Dataflow(graph)), dict[int, Plan](), set[int]()
    attentions = [found for operator in graph.subgraph.operators if (found := tracer.attention(operator))]
    if not attentions:
        raise PatternError("it has no attention of a form that we know")
    windows = _windows(graph, attentions, caches, device)
    if len(sliding := {*windows} - {None}) > 1:
        raise PatternError("its layers have sliding windows of several sizes")
    for one, window in zip(attentions, windows, strict=True):
        layer = int(one.keys.cache.rpartition("_")[2])
        (kv_heads, size), result = caches.sizes[layer], one.mixing.outputs[0]
        group, rest = divmod(tracer.flow.size(result), kv_heads * size)
        is_paired = (one.keys.cache, one.values.cache) == tuple(contract.cache_name(kind, layer) for kind in "kv")
        if rest or not is_paired or tracer.flow.size(one.queries) != tracer.flow.size(result):
            raise PatternError(f"the queries, keys and values of layer {layer} do not belong together")
        operands, mode = [_as_floats(graph, one.queries, one.scale * one.keys.scale, one.mixing)], Mode.READS_CACHE
        if one.keys.entry is not None and one.values.entry is not None:
            mode = Mode.READS_ROWS if layer in written else Mode.WRITES_ROWS
            written.add(layer)
        if mode is Mode.WRITES_ROWS:
            operands += [_as_floats(graph, entry, 1.0, one.mixing) for entry in (one.keys.entry, one.values.entry)]
        if one.values.scale != 1 or graph.tensors[result].type != _FLOAT:
            raise PatternError(f"layer {layer} mixes its values in another type or scale than they have")
        entries = View(0, size, kv_heads * size)
        views = View(0, size, kv_heads * group * size), entries, entries
        plans[result], one.mixing.inputs = Plan(mode, layer, group, 1, window is not None, False, *views), operands
    return Cut(plans, min(filter(None, sliding), default=None))


class _Tracer:
    """Follows an attention backwards, from the product with the values."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow, self._after_cache = flow, {index for index, name in flow.inputs.items() if contract.is_cache(name)}
        for operator in flow.graph.subgraph.operators:
            if self._after_cache.intersection(operator.inputs):
                self._after_cache.update(operator.outputs)

    def attention(self, mixing: Any) -> _Attention | None:
        flow = self.flow
        if flow.kind(mixing.outputs[0]) != Kind.BATCH_MATMUL or not (values := self._operand(mixing.inputs[1])):
            return None
        if not values.cache.startswith(contract.cache_name("v", 0)[:-1]):
            return None
        tensor = flow.unmoved(mixing.inputs[0], _KEEPS_VALUES)
        if flow.kind(tensor) in (Kind.SELECT, Kind.SELECT_V2):  # torch's zeros for a row that sees nothing
            tensor = flow.unmoved(flow.makers[tensor].inputs[2], _KEEPS_VALUES)
        (scores,), masks = flow.operands(tensor, Kind.SOFTMAX), list[tuple[int, bool]]()
        scale = flow.makers[tensor].builtinOptions.beta
        while (kind := flow.kind(scores := flow.unshaped(scores))) != Kind.BATCH_MATMUL:
            operands = sorted(flow.makers[scores].inputs, key=self._after_cache.__contains__)
            if scaled := self._scaled(scores):
                scores, scale = scaled[0], scale * scaled[1]
            elif kind == Kind.ADD and operands[0] not in self._after_cache:
                scores, masks = operands[1], [*masks, (operands[0], True)]
            elif kind in (Kind.SELECT, Kind.SELECT_V2) and self._hides(operands[1]):
                masks.append((operands[0], flow.makers[scores].inputs[1] == operands[2]))
                scores = operands[2]
            else:
                raise PatternError(f"its attention has the operation {outline.operator_name(kind)} on its scores")
        queries, product = flow.makers[scores].inputs
        if not (keys := self._operand(product)) or flow.makers[scores].builtinOptions.adjX:
            raise PatternError("its attention's scores are not the products of queries with cached keys")
        return _Attention(mixing, queries, keys, values, scale, masks)

    def _operand(self, tensor: int) -> _Operand | None:
        """The cache that a tensor holds, rearranged, repeated or scaled."""
        flow, scale = self.flow, 1.0
        while scaled := self._scaled(tensor := flow.unmoved(tensor, (*_KEEPS_VALUES, *_REPEATS))):
            tensor, scale = scaled[0], scale * scaled[1]
        entry = None
        if flow.kind(tensor) == Kind.DYNAMIC_UPDATE_SLICE:
            tensor, entry, _ = flow.makers[tensor].inputs
        name = flow.inputs.get(tensor, "")
        return _Operand(name, entry, scale) if contract.is_cache(name) else None

    def _scaled(self, tensor: int) -> tuple[int, float] | None:
        """Matches a product or quotient with one constant number. Gives the other operand and the factor."""
        if (kind := self.flow.kind(tensor)) not in (Kind.MUL, Kind.DIV):
            return None
        left, right = self.flow.makers[tensor].inputs
        if (number := self._number(right)) is not None:
            return left, number if kind == Kind.MUL else 1 / number
        return (right, number) if kind == Kind.MUL and (number := self._number(left)) is not None else None

    def _hides(self, tensor: int) -> bool:
        return (self._number(tensor) or 0) < _HIDDEN

    def _number(self, tensor: int) -> float | None:
        """The one value of a float constant."""
        if tensor in self.flow.makers or tensor in self.flow.inputs or self.flow.graph.tensors[tensor].type != _FLOAT:
            return None
        values = self.flow.values(tensor, np.float32)
        return float(values[0]) if (values == values[0]).all() else None


def _as_floats(graph: SignatureEditor, tensor: Any, factor: float, user: Any) -> int:
    """A tensor's values in float32, times `factor`. A quantized cache's entries thus stay rounded as they were."""
    given, operators = graph.tensors[tensor], graph.subgraph.operators
    end, shape = len(operators), given.shape
    if given.type != _FLOAT:
        is_quantized = given.quantization is not None and given.quantization.scale is not None
        tensor = graph.run(Kind.DEQUANTIZE if is_quantized else Kind.CAST, [tensor], graph.tensor(shape))
    if factor != 1:
        operands = [tensor, graph.constant(np.array([factor], np.float32))]
        tensor = graph.run(Kind.MUL, operands, graph.tensor(shape), schema.MulOptionsT())
    place = operators.index(user)
    operators[:] = [*operators[:place], *operators[end:], *operators[place:end]]
    return int(tensor)


def _windows(
    graph: SignatureEditor, attentions: Sequence[_Attention], caches: Caches, device: Device
) -> list[int | None]:
    """For each attention, how many slots before the last it sees, or None for all. It runs the masks to find out."""
    if not all(one.masks for one in attentions):
        raise PatternError("an attention has no mask")
    last = caches.slots - 1
    positions = sorted({0, 1, last // 3, last // 2, last - 1, last})
    by_position = _mask_values(graph, {mask for one in attentions for mask, _ in one.masks}, positions, caches, device)
    windows = []
    for one in attentions:
        seen = [_seen(one.masks, values, caches.slots) for values in by_position]
        window, distances = int(seen[-1].sum()) - 1, np.array(positions)[:, None] - np.arange(caches.slots)
        if window < 1 or not np.array_equal(seen, (distances >= 0) & (distances <= window)):
            raise PatternError("a mask is neither causal nor a sliding window")
        windows.append(window if window < last else None)
    return windows


def _mask_values(
    graph: SignatureEditor, masks: set[int], positions: Sequence[int], caches: Caches, device: Device
) -> list[dict[int, Any]]:
    inputs = {name: index for name, index in graph.ports("inputs").items() if not contract.is_cache(name)}
    made, model, content = masks - {*inputs.values()}, model_beside(graph.model), io.BytesIO()
    outputs = {f"mask_{index}": index for index in made}
    probe = add_signature(model, "masks", graph.subgraph, inputs, outputs)
    place = probe.ports("inputs")[contract.INPUT_POS]  # a graph needs an operation, even if no mask takes one
    probe.add_port("outputs", "place", probe.run(Kind.CAST, [place], probe.tensor(probe.tensors[place].shape)))
    pack_tflite(without_unused(model), content)
    signature, found = Graph(device, content.getvalue()).bind("masks"), []
    buffers = {index: signature.inputs[name] for name, index in inputs.items() if index in masks}
    buffers |= {index: signature.outputs[name] for name, index in outputs.items()}
    for position in positions:
        place_chain(signature.inputs, position, 1, caches.window)
        signature.run()
        found.append({index: buffer.fetch().copy() for index, buffer in buffers.items()})
    return found


def _seen(masks: Sequence[tuple[int, bool]], values: Mapping[int, Any], slots: int) -> Any:
    seen = np.ones(slots, bool)
    for tensor, is_true_where_seen in masks:
        rows = values[tensor].reshape(-1, slots)
        shows = rows == is_true_where_seen if rows.dtype == bool else rows == 0
        if (shows != shows[0]).any() or not (rows.dtype == bool or (shows | (rows < _HIDDEN)).all()):
            raise PatternError("a mask adds a bias, or differs between heads")
        seen &= shows[0]
    return seen


def cache_sizes(shapes: Sequence[Sequence[int]], axes: Sequence[int]) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size, from the shapes of its keys and its values, and their axes of slots."""
    sizes = [
        tuple(size for axis, size in enumerate(shape) if axis not in (0, at))
        for shape, at in zip(shapes, axes, strict=True)
    ]
    if sizes[::2] != sizes[1::2] or not all(map(math.prod, sizes)):
        raise PatternError("its keys and its values differ in size")
    return [(kv_heads, head_size) for kv_heads, head_size in sizes[::2]]
