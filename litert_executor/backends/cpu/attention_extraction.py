"""Finds each attention in another exporter's one-row graph, and cuts it out for the fused operation to replace.

It assumes that the heads lie in their usual order. If they do not, the check of the derivation fails.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import Mode, Plan, View
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.graph import Graph, place_chain, visible_slots
from litert_executor.bundle import contract, cpu_layout
from litert_executor.graph import outline
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, add_signature, model_beside, without_unused
from litert_executor.graph.writer import pack_tflite

_FLOAT = schema.TensorType.FLOAT32
_VALUE_KEEPING_OPS = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.CAST, Kind.DEQUANTIZE)
_REPEATING_OPS = (Kind.BROADCAST_TO, Kind.TILE, Kind.GATHER, Kind.GATHER_ND)  # a KV head, for each of its queries
_TOKEN_INPUTS = (contract.TOKEN_IDS, contract.EMBEDDINGS)
_SELECTS = (Kind.SELECT, Kind.SELECT_V2)
_MASKED_BELOW = -1e3  # a mask's value below this hides a slot, and no score is this far from zero


class Caches(NamedTuple):
    """The geometry of a graph's KV cache."""

    sizes: Sequence[tuple[int, int]]  # each layer's KV heads and head size
    slots: int  # a sliding layer may have fewer, as a ring
    slot_axes: Sequence[int]  # of each layer's keys and values
    window: int | None  # that the host puts into a local mask
    states: Sequence[tuple[int, ...]]  # a hybrid's, in the contract's shapes


class Cut(NamedTuple):
    """The attentions that were cut out. Each leaves one operator, from its queries, keys and values to its result."""

    plans: dict[int, Plan]  # by that result
    window: int | None  # how many slots before its own a row sees in a sliding layer


class _CacheOperand(NamedTuple):
    """The keys or the values of an attention."""

    cache: str  # its port
    update: int | None  # the row's own keys or values, if the graph writes them
    scale: float


class _Mask(NamedTuple):
    tensor: int
    visible: bool  # the value of a boolean mask where a slot is seen; an additive mask has 0 there


class _Attention(NamedTuple):
    value_matmul: Any  # the operator that multiplies the probabilities with the values
    queries: int
    keys: _CacheOperand
    values: _CacheOperand
    scale: float  # of the scores
    masks: list[_Mask]


def cache_sizes(shapes: Sequence[Sequence[int]], slot_axes: Sequence[int]) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size. Both arguments are in the order k0, v0, k1, v1, and so on."""
    sizes = [
        tuple(size for axis, size in enumerate(shape) if axis not in (0, slot_axis))
        for shape, slot_axis in zip(shapes, slot_axes, strict=True)
    ]
    key_sizes = sizes[0::2]
    if key_sizes != sizes[1::2] or not all(map(math.prod, sizes)):
        raise PatternError("its keys and its values differ in size")
    return [(kv_heads, head_size) for kv_heads, head_size in key_sizes]


def cut_attentions(graph: SignatureEditor, caches: Caches, device: Device) -> Cut:
    flow = Dataflow(graph)
    attentions = list(filter(None, map(_Matcher(flow).attention, graph.subgraph.operators)))
    if not attentions:
        raise PatternError("it has no attention of a form that we know")
    windows = _windows(graph, attentions, caches, device)
    sliding = {window for window in windows if window is not None}
    if len(sliding) > 1:
        raise PatternError("its layers have sliding windows of several sizes")

    plans = {}
    written = set()  # of several attentions on one cache, only the first writes the row's keys and values
    for attention, window in zip(attentions, windows, strict=True):
        if attention.keys.update is None or attention.values.update is None:
            mode = Mode.READS_CACHE
        else:
            mode = Mode.READS_ROWS if attention.keys.cache in written else Mode.WRITES_ROWS
            written.add(attention.keys.cache)
        plans[attention.value_matmul.outputs[0]] = _cut(flow, attention, caches, mode, slides=window is not None)
    return Cut(plans, min(sliding, default=None))


def _cut(flow: Dataflow, attention: _Attention, caches: Caches, mode: Mode, *, slides: bool) -> Plan:
    """Rewires the value matmul to take the fused operation's operands, and returns that operation's plan."""
    matmul, queries, keys, values, scale, _ = attention
    layer = contract.layer_of(keys.cache)
    kv_heads, head_size = caches.sizes[layer]
    result = matmul.outputs[0]
    group, remainder = divmod(flow.size(result), kv_heads * head_size)
    is_one_layer = keys.cache == contract.cache_name("k", layer) and values.cache == contract.cache_name("v", layer)
    if remainder or not is_one_layer or flow.size(queries) != flow.size(result):
        raise PatternError(f"the queries, keys and values of layer {layer} do not belong together")
    if values.scale != 1 or flow.graph.tensors[result].type != _FLOAT:
        raise PatternError(f"layer {layer} mixes its values in another type or scale than they have")

    matmul.inputs = [_as_floats(flow.graph, queries, scale * keys.scale, matmul)]
    if mode is Mode.WRITES_ROWS:
        matmul.inputs += [_as_floats(flow.graph, update, 1.0, matmul) for update in (keys.update, values.update)]
    kv_view = View(0, head_size, kv_heads * head_size)
    return Plan(
        mode=mode,
        cache=layer,
        group=group,
        rows=1,
        slides=slides,
        rotates=False,
        queries=View(0, head_size, kv_heads * group * head_size),
        keys=kv_view,
        values=kv_view,
    )


def _as_floats(graph: SignatureEditor, tensor: Any, factor: float, consumer: Any) -> int:
    """A tensor in float32, times `factor`, computed just before `consumer`. Quantized values keep their rounding."""
    original = graph.tensors[tensor]
    with graph.inserting_before(consumer):
        if original.type != _FLOAT:
            tensor = graph.run(Kind.DEQUANTIZE, [tensor], graph.tensor(original.shape))
        if factor != 1:
            operands = [tensor, graph.constant(np.array([factor], np.float32))]
            tensor = graph.run(Kind.MUL, operands, graph.tensor(original.shape), schema.MulOptionsT())
    return int(tensor)


class _Matcher:
    """Matches an attention backwards, from its matmul with the values."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        inputs = flow.input_names.items()
        self._depends_on_cache = flow.after(tensor for tensor, name in inputs if contract.is_cache(name))
        self._depends_on_tokens = flow.after(tensor for tensor, name in inputs if name in _TOKEN_INPUTS)

    def attention(self, operator: Any) -> _Attention | None:
        """None if the operator is no matmul with cached values. Raises if it is, but the rest does not match."""
        flow = self._flow
        values = (
            self._cache_operand(operator.inputs[1]) if flow.kind(operator.outputs[0]) == Kind.BATCH_MATMUL else None
        )
        if not (values and values.cache.startswith("kv_cache_v_")):
            return None
        probabilities = flow.before(operator.inputs[0], _VALUE_KEEPING_OPS)
        if flow.kind(probabilities) in _SELECTS:  # torch gives zeros to a row that sees nothing
            probabilities = flow.before(flow.producers[probabilities].inputs[2], _VALUE_KEEPING_OPS)
        (logits,) = flow.operands(probabilities, Kind.SOFTMAX)
        key_matmul, scale, masks = self._scores(logits, flow.producers[probabilities].builtinOptions.beta)
        queries, read_keys = key_matmul.inputs
        keys = self._cache_operand(read_keys)
        if not keys or key_matmul.builtinOptions.adjX:
            raise PatternError("its attention's scores are not the matmul of queries with cached keys")
        return _Attention(operator, queries, keys, values, scale, masks)

    def _scores(self, tensor: int, scale: float) -> tuple[Any, float, list[_Mask]]:
        """Follows a softmax's input back to its matmul, and returns that, the total scale and the masks on the way."""
        flow = self._flow
        masks: list[_Mask] = []
        while True:
            tensor = flow.before_reshapes(tensor)
            kind = flow.kind(tensor)
            producer = flow.producers[tensor]
            if kind == Kind.BATCH_MATMUL:
                return producer, scale, masks
            operands = sorted(producer.inputs, key=lambda operand: operand in self._depends_on_cache)  # scores last
            scaled = self._scaled(tensor)
            if scaled:
                tensor, factor = scaled
                scale *= factor
            elif kind == Kind.ADD and operands[0] not in self._depends_on_cache:
                mask, tensor = operands
                masks.append(_Mask(mask, visible=True))
            elif kind in _SELECTS and (self._scalar(operands[1]) or 0) < _MASKED_BELOW:
                mask, _, tensor = operands
                masks.append(_Mask(mask, visible=producer.inputs[1] == tensor))
            elif kind in (Kind.MAXIMUM, Kind.MINIMUM) and abs(self._scalar(operands[0]) or 0) > -_MASKED_BELOW:
                tensor = operands[1]  # it only keeps a GPU's float16 finite
            else:
                raise PatternError(f"its attention has the operation {outline.operator_name(kind)} on its scores")

    def _cache_operand(self, tensor: int) -> _CacheOperand | None:
        """Matches a cache that may have been updated, rearranged, repeated or scaled."""
        flow = self._flow
        tensor = flow.before(tensor, (*_VALUE_KEEPING_OPS, *_REPEATING_OPS))
        scaled = self._scaled(tensor)
        if scaled:
            unscaled, factor = scaled
            operand = self._cache_operand(unscaled)
            return operand._replace(scale=operand.scale * factor) if operand else None
        update = None
        if flow.kind(tensor) == Kind.DYNAMIC_UPDATE_SLICE:
            tensor, update, _ = flow.producers[tensor].inputs
        elif flow.kind(tensor) in _SELECTS and flow.producers[tensor].inputs[2] in flow.input_names:
            _, spread, tensor = flow.producers[tensor].inputs
            update = self._ring_update(spread)
        name = flow.input_names.get(tensor, "")
        return _CacheOperand(name, update, 1.0) if contract.is_cache(name) else None

    def _ring_update(self, spread: int) -> int:
        """A ring is written by selecting from the row's keys or values, which a one-hot matmul put in their slot."""
        flow = self._flow
        operands = flow.operands(flow.before(spread, _VALUE_KEEPING_OPS), Kind.BATCH_MATMUL)
        updates = [one for one in operands if one in self._depends_on_tokens]
        if len(updates) != 1:
            raise PatternError("it writes a ring-buffer cache in a way that we do not know")
        return updates[0]

    def _scaled(self, tensor: int) -> tuple[int, float] | None:
        """Matches x * constant or x / constant, and returns x and the factor."""
        kind = self._flow.kind(tensor)
        if kind not in (Kind.MUL, Kind.DIV):
            return None
        left, right = self._flow.producers[tensor].inputs
        number = self._scalar(right)
        if number is not None:
            return left, number if kind == Kind.MUL else 1 / number
        number = self._scalar(left) if kind == Kind.MUL else None
        return None if number is None else (right, number)

    def _scalar(self, tensor: int) -> float | None:
        """The value of a float constant whose elements are all equal."""
        flow = self._flow
        if tensor in flow.producers or tensor in flow.input_names or flow.graph.tensors[tensor].type != _FLOAT:
            return None
        values = flow.values(tensor, np.float32)
        return float(values[0]) if (values == values[0]).all() else None


def _windows(
    graph: SignatureEditor, attentions: Sequence[_Attention], caches: Caches, device: Device
) -> list[int | None]:
    """Each attention's sliding window, or None if it sees every earlier slot. It runs the masks to find out."""
    if not all(attention.masks for attention in attentions):
        raise PatternError("an attention has no mask")
    last = caches.slots - 1
    positions = sorted({0, 1, last // 3, last // 2, last - 1, last})
    masks = {mask.tensor for attention in attentions for mask in attention.masks}
    by_position = _run_masks(graph, masks, positions, caches, device)
    windows = []
    for attention in attentions:
        cache = graph.tensors[graph.ports("inputs")[attention.keys.cache]]
        slots = math.prod(cache.shape) // math.prod(caches.sizes[contract.layer_of(attention.keys.cache)])
        visible = [_shown_slots(attention.masks, values, slots) for values in by_position]
        window = int(visible[-1].sum()) - 1
        if window < 1 or not np.array_equal(visible, visible_slots(positions, slots, window)):
            raise PatternError("a mask is neither causal nor a sliding window")
        windows.append(window if window < last else None)
    return windows


def _run_masks(
    graph: SignatureEditor, masks: set[int], positions: Sequence[int], caches: Caches, device: Device
) -> list[dict[int, NDArray[Any]]]:
    """The values of the `masks` tensors at each position, from a small graph that computes nothing else."""
    inputs = {name: tensor for name, tensor in graph.ports("inputs").items() if name in cpu_layout.POSITION_INPUTS}
    outputs = {f"mask_{tensor}": tensor for tensor in masks - set(inputs.values())}
    model = model_beside(graph.model)
    probe = add_signature(model, "masks", graph.subgraph, inputs, outputs)
    # LiteRT needs a graph to have an operator, even if every mask is an input.
    input_pos = probe.ports("inputs")[contract.INPUT_POS]
    probe.add_port("outputs", "unused", probe.run(Kind.CAST, [input_pos], probe.tensor(probe.tensors[input_pos].shape)))
    content = io.BytesIO()
    pack_tflite(without_unused(model), content)

    signature = Graph(device, content.getvalue()).bind("masks")
    buffers = {tensor: signature.inputs[name] for name, tensor in inputs.items() if tensor in masks}
    buffers |= {tensor: signature.outputs[name] for name, tensor in outputs.items()}
    found = []
    for position in positions:
        place_chain(signature.inputs, position, 1, caches.window)
        signature.run()
        found.append({tensor: buffer.fetch().copy() for tensor, buffer in buffers.items()})
    return found


def _shown_slots(masks: Sequence[_Mask], values: Mapping[int, NDArray[Any]], slots: int) -> NDArray[np.bool]:
    """Which slots all of an attention's masks let through, [slots]."""
    visible = np.ones(slots, bool)
    for mask in masks:
        heads = values[mask.tensor].reshape(-1, slots)
        is_boolean = heads.dtype == bool
        shown = heads == (mask.visible if is_boolean else 0)
        adds_bias = not is_boolean and not (shown | (heads < _MASKED_BELOW)).all()
        if adds_bias or (shown != shown[0]).any():
            raise PatternError("a mask adds a bias, or differs between heads")
        visible &= shown[0]
    return visible
