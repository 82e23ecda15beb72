"""Puts the linear operation in place of each quantized product, with the norm before it and the gate or sum after."""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import LINEAR
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor, constant

# The operands of the linear operation, as linear.h declares them.

BLOCK = 32  # inputs that share a scale, at 4 bits
_PANEL, _LANES, _PANELS_AT_ONCE = 16, 8, 64


class LinearPlan(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    bits: int
    norms: bool
    gates: bool
    adds: bool
    epsilon: float

    def packed(self) -> NDArray[np.int32]:
        return np.array([*self[:-1], np.float32(self.epsilon).view(np.int32)], np.int32)


class Product(NamedTuple):
    """A linear layer's constants, as a .tflite file has them."""

    weights: NDArray[np.int8]  # [outputs, inputs]; at 4 bits [outputs, inputs / 2], with the first of a pair low
    scales: NDArray[Any]  # [outputs]; at 4 bits float16 [outputs, inputs / BLOCK]
    biases: NDArray[np.float32]

    @property
    def bits(self) -> int:
        return 4 if self.scales.ndim == 2 else 8


def packed_weights(parts: Sequence[Product]) -> NDArray[np.int8]:
    """Weights in the kernel's layout: from one product; or from a gate, and then its up."""
    share = _PANEL // len(parts)
    shape = -(-len(parts[0].weights) // share), _panels(parts, slice(1), share).shape[1]
    packed = np.ndarray(shape, np.int8, mmap.mmap(-1, math.prod(shape)))  # malloc would keep the memory afterwards
    for first in range(0, len(packed), _PANELS_AT_ONCE):
        channels = slice(first * share, (first + _PANELS_AT_ONCE) * share)
        packed[first : first + _PANELS_AT_ONCE] = _panels(parts, channels, share)
    return packed


def _panels(parts: Sequence[Product], channels: slice, share: int) -> NDArray[np.int8]:
    def by_panel(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """[panels, 16, ...], from the same field of each part."""
        rows = [array[channels].reshape(len(array[channels]), -1) for array in arrays]
        return np.hstack(
            [np.pad(one, ((0, -len(one) % share), (0, 0))).reshape(-1, share, one.shape[1]) for one in rows]
        )

    weights, scales, biases = map(by_panel, zip(*parts, strict=True))
    if parts[0].bits == 4:
        fields = [_blocks(weights.view(np.uint8), scales), np.ones_like(biases), biases]
    else:
        pairs = np.pad(weights, ((0, 0), (0, 0), (0, -weights.shape[2] % _LANES))).view(np.int16)
        first, second = (np.ascontiguousarray(pairs[..., at::2]).view(np.int8) for at in (0, 1))
        crossed = np.multiply(first, second, dtype=np.int16).sum(axis=2, dtype=np.int32)
        fields = [pairs.swapaxes(1, 2), scales.astype(np.float32), biases, crossed]
    return np.hstack([_bytes(field) for field in fields])


def _blocks(pairs: NDArray[np.uint8], scales: NDArray[np.float16]) -> NDArray[np.int8]:
    panels, _, blocks = scales.shape
    values = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(panels, _PANEL, blocks, 4, 2, 4) ^ 8
    nibbles = (values[..., 0, :] | values[..., 1, :] << 4).transpose(0, 2, 3, 1, 4)
    parts = (_bytes(part).reshape(panels, blocks, -1) for part in (nibbles, scales.swapaxes(1, 2)))
    return np.concatenate(list(parts), axis=2)


def _bytes(array: NDArray[Any]) -> NDArray[np.int8]:
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.int8)


class Packed:
    """The packed weights of a model, which its signatures share."""

    def __init__(self, on_packed: Callable[[], None]) -> None:
        self._on_packed, self._tensors = on_packed, dict[tuple[int, ...], Any]()

    def tensor(self, flow: Dataflow, parts: list[list[int]]) -> Any:
        key = tuple(flow.graph.tensors[index].buffer for part in parts for index in part[1:] if index >= 0)
        if key not in self._tensors:
            weights = packed_weights([_product(flow, *part[1:]) for part in parts])
            self._tensors[key] = constant(flow.graph.model, weights)
            self._on_packed()
        return self._tensors[key]


def fuse_linears(graph: SignatureEditor, packed: Packed, rows: int | None = None) -> None:
    """What has become needless is still there afterwards.

    Given the pass's `rows`, it leaves alone the products that have several for each, which it would take for padding.
    """
    flow = Dataflow(graph)
    products = {tensor: bits for tensor in flow.makers if (bits := weight_bits(flow, tensor))}
    if rows:
        products = {one: bits for one, bits in products.items() if flow.size(one) <= rows * flow.shape(one)[-1]}
    pairs = {result: pair for result in flow.makers if (pair := _gate_and_up(flow, result))}
    gated = {result: pair for result, pair in pairs.items() if products.get(pair[0]) == products.get(pair[1], 0)}
    alone = set(products).difference(*gated.values())
    for result, parts in (gated | {tensor: [tensor] for tensor in products if tensor in alone}).items():
        _fuse(flow, result, [flow.makers[part].inputs for part in parts], products[parts[0]], packed)


def _fuse(flow: Dataflow, result: int, parts: list[list[int]], bits: int, packed: Packed) -> None:
    """Replaces products by our operation. Each of `parts` is a product's rows, weights and bias."""
    graph, rows, (outputs, inputs) = flow.graph, parts[0][0], flow.shape(parts[0][1])
    norm, total = _before_norm(flow, rows, inputs), _sum_with(flow, result)
    rows, scales, epsilon = norm or (rows, rows, 0.0)  # an operand that is not read still needs a tensor
    result, residual = total or (result, rows)
    sizes = flow.size(rows) // inputs, inputs, outputs, bits
    plan = LinearPlan(*sizes, bool(norm), len(parts) == 2, bool(total), epsilon)
    flow.replace(result, LINEAR, plan.packed(), [rows, graph.add(packed.tensor(flow, parts)), scales, residual])


def weight_bits(flow: Dataflow, tensor: int) -> int | None:
    """The bits of the weights, if the tensor is a product that the operation can make."""
    if flow.kind(tensor) != Kind.FULLY_CONNECTED or flow.makers[tensor].builtinOptions.fusedActivationFunction:
        return None
    rows, weights = (flow.graph.tensors[index] for index in flow.makers[tensor].inputs[:2])
    table, types = weights.quantization, schema.TensorType
    if (rows.type, weights.type) == (types.FLOAT32, types.INT8) and not np.any(table.zeroPoint):
        return 8
    if (rows.type, weights.type) == (types.FLOAT32, types.INT4) and (blocks := table.details):
        is_usual = (blocks.blockSize, blocks.zeroPoints, flow.graph.tensors[blocks.scales].type) == (
            BLOCK,
            -1,
            types.FLOAT16,
        )
        return 4 if is_usual else None
    return None


def _product(flow: Dataflow, weights: int, bias: int = -1) -> Product:
    outputs, table = flow.shape(weights)[0], flow.graph.tensors[weights].quantization
    if table.details:
        scales = flow.values(table.details.scales, np.float16).reshape(outputs, -1)
    else:
        scales = np.broadcast_to(table.scale, outputs)
    biases = flow.values(bias, np.float32) if bias >= 0 else np.zeros(outputs, np.float32)
    return Product(flow.values(weights, np.int8).reshape(outputs, -1), scales, biases)


def _gate_and_up(flow: Dataflow, tensor: int) -> list[int] | None:
    """Matches silu(gate) * up, where both come from the same rows."""
    try:
        activated, up = flow.operands(tensor, Kind.MUL)
        gate, logistic = flow.operands(activated, Kind.MUL)
        rows = {flow.operands(one, Kind.FULLY_CONNECTED)[0] for one in (gate, up)}
        is_gated = flow.operands(logistic, Kind.LOGISTIC) == [gate] and len(rows) == 1
    except PatternError:
        return None
    return [gate, up] if is_gated and flow.shape(gate) == flow.shape(up) else None


def _before_norm(flow: Dataflow, tensor: int, size: int) -> tuple[int, int, float] | None:
    """Matches x * rsqrt(mean(x * x + epsilon)) * weights, in rows of `size`. Gives x, the weights and epsilon."""
    try:
        normed, weights = flow.operands(flow.unshaped(tensor), Kind.MUL)
        rows, factors = flow.operands(flow.unshaped(normed), Kind.MUL)
        (means,) = flow.operands(flow.unshaped(factors), Kind.RSQRT)
        if flow.kind(means := flow.unshaped(means)) == Kind.ADD:  # LiteRT-LM's exporter adds epsilon to the mean
            means, epsilon = flow.operands(means, Kind.ADD)
            terms, axes = flow.operands(flow.unshaped(means), Kind.MEAN)
            squares = flow.unshaped(terms)
        else:
            terms, axes = flow.operands(means, Kind.MEAN)
            squares, epsilon = flow.operands(flow.unshaped(terms), Kind.ADD)
        is_norm = (
            {*map(flow.unshaped, flow.operands(squares, Kind.MUL))} == {flow.unshaped(rows)}
            and [axis % len(flow.shape(terms)) for axis in flow.integers(axes)] == [len(flow.shape(terms)) - 1]
            and flow.shape(terms)[-1] == flow.shape(rows)[-1] == flow.shape(weights)[-1] == flow.size(weights) == size
            and flow.size(epsilon) == 1
        )
        return (rows, weights, float(flow.values(epsilon, np.float32)[0])) if is_norm else None
    except PatternError:
        return None


def _sum_with(flow: Dataflow, tensor: int) -> tuple[int, int] | None:
    """Matches a residual sum.

    If only a sum with a tensor of its size reads the tensor: that sum, and the other term.
    """
    try:
        (total,) = flow.results(tensor)
        (other,) = set(flow.operands(total, Kind.ADD)) - {tensor}
    except (PatternError, ValueError):
        return None
    return (total, other) if flow.size(tensor) == flow.size(other) == flow.size(total) else None
