"""Replaces each quantized matmul by our linear operation, with the RMS norm before it and the gate or residual after.

csrc/linear.h declares the operation's plan, and the layout in which its weights are packed here.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import LINEAR
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import ABSENT, SignatureEditor, constant

_BLOCK = 32  # inputs that share a scale, at 4 bits
_PANEL = 16  # output channels that are stored together
_LANES = 8  # int8 inputs are padded to a multiple of this
_PANELS_AT_ONCE = 64  # bounds the temporary arrays while packing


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
        *integers, epsilon = self
        return np.array([*integers, np.float32(epsilon).view(np.int32)], np.int32)


class LinearWeights(NamedTuple):
    """A linear layer's constants, as a .tflite file has them."""

    weights: NDArray[np.int8]  # [outputs, inputs]; at 4 bits [outputs, inputs / 2], with the first of a pair low
    scales: NDArray[Any]  # [outputs]; at 4 bits float16 [outputs, inputs / 32]
    biases: NDArray[np.float32]  # [outputs]

    @property
    def bits(self) -> int:
        return 4 if self.scales.ndim == 2 else 8


class PackedWeights:
    """The packed weights of a model. Each is packed once, and shared by all signatures."""

    def __init__(self, on_packed: Callable[[], None]) -> None:
        self._on_packed = on_packed
        self._tensors: dict[tuple[int, ...], Any] = {}  # by the buffers that each was packed from

    def tensor(self, flow: Dataflow, matmuls: list[int]) -> Any:
        """The packed constant for one matmul, or for a gate and its up projection."""
        constants = [flow.producers[matmul].inputs[1:] for matmul in matmuls]  # the weights, and any bias
        key = tuple(flow.graph.tensors[index].buffer for indices in constants for index in indices if index != ABSENT)
        if key not in self._tensors:
            weights = packed_weights([_read_layer(flow, *indices) for indices in constants])
            self._tensors[key] = constant(flow.graph.model, weights)
            self._on_packed()
        return self._tensors[key]


def fuse_matmuls(graph: SignatureEditor, packed: PackedWeights, rows: int | None = None) -> None:
    """Fuses every matmul that the linear operation can compute. Dead operators stay in the graph.

    Given the pass's `rows`, it skips matmuls that have more, because the operation would take the others for padding.
    """
    flow = Dataflow(graph)
    bits = {tensor: weight_bits(flow, tensor) for tensor in flow.producers}
    matmuls = {tensor: count for tensor, count in bits.items() if count}  # by their results
    if rows:
        matmuls = {
            tensor: count for tensor, count in matmuls.items() if flow.size(tensor) <= rows * flow.shape(tensor)[-1]
        }
    gated = set()
    for result, pair in {tensor: _match_gate_and_up(flow, tensor) for tensor in flow.producers}.items():
        if pair and pair[0] in matmuls and matmuls[pair[0]] == matmuls.get(pair[1]):
            _fuse(flow, result, pair, matmuls[pair[0]], packed)
            gated.update(pair)
    for matmul, count in matmuls.items():
        if matmul not in gated:
            _fuse(flow, matmul, [matmul], count, packed)


def weight_bits(flow: Dataflow, tensor: int) -> int | None:
    """The bits of the weights, if the tensor is the result of a matmul that the linear operation can compute."""
    if flow.kind(tensor) != Kind.FULLY_CONNECTED or flow.producers[tensor].builtinOptions.fusedActivationFunction:
        return None
    tensors = flow.graph.tensors
    activations, weights = (tensors[index] for index in flow.producers[tensor].inputs[:2])
    if activations.type != TensorType.FLOAT32:
        return None
    if weights.type == TensorType.INT8 and not np.any(weights.quantization.zeroPoint):
        return 8
    blocks = weights.type == TensorType.INT4 and weights.quantization.details
    is_symmetric = blocks and blocks.blockSize == _BLOCK and blocks.zeroPoints == ABSENT
    return 4 if is_symmetric and tensors[blocks.scales].type == TensorType.FLOAT16 else None


def _fuse(flow: Dataflow, result: int, matmuls: list[int], bits: int, packed: PackedWeights) -> None:
    """Makes the linear operation produce `result` from one matmul, or from a gate and its up projection."""
    activations, weights, *_ = flow.producers[matmuls[0]].inputs
    outputs, inputs = flow.shape(weights)
    norm = _match_norm(flow, activations, inputs)
    residual_sum = _match_residual(flow, result)
    # An operand that is not read still needs a tensor, so the activations stand in.
    activations, norm_weights, epsilon = norm or (activations, activations, 0.0)
    result, residual = residual_sum or (result, activations)
    plan = LinearPlan(
        rows=flow.size(activations) // inputs,
        inputs=inputs,
        outputs=outputs,
        bits=bits,
        norms=bool(norm),
        gates=len(matmuls) == 2,
        adds=bool(residual_sum),
        epsilon=epsilon,
    )
    packed_tensor = flow.graph.add(packed.tensor(flow, matmuls))
    flow.replace(result, LINEAR, plan.packed(), [activations, packed_tensor, norm_weights, residual])


def _match_gate_and_up(flow: Dataflow, tensor: int) -> list[int] | None:
    """Matches silu(gate) * up, where both are matmuls of the same activations, and returns gate and up."""
    try:
        activated, up = flow.operands(tensor, Kind.MUL)
        gate, logistic = flow.operands(activated, Kind.MUL)
        activations = {flow.operands(matmul, Kind.FULLY_CONNECTED)[0] for matmul in (gate, up)}
        is_gated = flow.operands(logistic, Kind.LOGISTIC) == [gate] and len(activations) == 1
    except PatternError:
        return None
    return [gate, up] if is_gated and flow.shape(gate) == flow.shape(up) else None


def _match_norm(flow: Dataflow, tensor: int, size: int) -> tuple[int, int, float] | None:
    """Matches x * rsqrt(mean(x * x + epsilon)) * weights over rows of `size`, and returns x, weights and epsilon."""
    unshaped = flow.before_reshapes
    try:
        normed, weights = flow.operands(unshaped(tensor), Kind.MUL)
        x, factors = flow.operands(unshaped(normed), Kind.MUL)
        (variance,) = map(unshaped, flow.operands(unshaped(factors), Kind.RSQRT))
        if flow.kind(variance) == Kind.ADD:  # LiteRT-LM's exporter adds epsilon after the mean
            mean, epsilon = flow.operands(variance, Kind.ADD)
            terms, axes = flow.operands(unshaped(mean), Kind.MEAN)
            squares = unshaped(terms)
        else:
            terms, axes = flow.operands(variance, Kind.MEAN)
            squares, epsilon = flow.operands(unshaped(terms), Kind.ADD)
        rank = len(flow.shape(terms))
        is_norm = (
            set(map(unshaped, flow.operands(squares, Kind.MUL))) == {unshaped(x)}
            and [axis % rank for axis in flow.integers(axes)] == [rank - 1]
            and flow.shape(terms)[-1] == flow.shape(x)[-1] == flow.shape(weights)[-1] == flow.size(weights) == size
            and flow.size(epsilon) == 1
        )
        return (x, weights, float(flow.values(epsilon, np.float32)[0])) if is_norm else None
    except PatternError:
        return None


def _match_residual(flow: Dataflow, tensor: int) -> tuple[int, int] | None:
    """Matches tensor + residual, where nothing else reads the tensor, and returns the sum and the residual."""
    try:
        (total,) = flow.results(tensor)
        (residual,) = set(flow.operands(total, Kind.ADD)) - {tensor}
    except (PatternError, ValueError):
        return None
    return (total, residual) if flow.size(tensor) == flow.size(residual) == flow.size(total) else None


def _read_layer(flow: Dataflow, weights: int, bias: int = ABSENT) -> LinearWeights:
    outputs = flow.shape(weights)[0]
    quantization = flow.graph.tensors[weights].quantization
    if quantization.details:
        scales = flow.values(quantization.details.scales, np.float16).reshape(outputs, -1)
    else:
        scales = np.broadcast_to(quantization.scale, outputs)
    biases = np.zeros(outputs, np.float32) if bias == ABSENT else flow.values(bias, np.float32)
    return LinearWeights(flow.values(weights, np.int8).reshape(outputs, -1), scales, biases)


def packed_weights(layers: Sequence[LinearWeights]) -> NDArray[np.int8]:
    """The kernel's panels, [panels, bytes], for one layer or for a gate and its up projection."""
    share = _PANEL // len(layers)  # of a panel's channels, for each layer
    panel_count = math.ceil(len(layers[0].weights) / share)
    panel_bytes = _pack_panels(layers, slice(1)).shape[1]
    memory = mmap.mmap(-1, panel_count * panel_bytes)  # malloc would keep the memory afterwards
    packed = np.ndarray((panel_count, panel_bytes), np.int8, memory)
    for first in range(0, panel_count, _PANELS_AT_ONCE):
        end = first + _PANELS_AT_ONCE
        packed[first:end] = _pack_panels(layers, slice(first * share, end * share))
    return packed


def _pack_panels(layers: Sequence[LinearWeights], channels: slice) -> NDArray[np.int8]:
    """The panels of these output channels, [panels, bytes]."""
    share = _PANEL // len(layers)

    def by_panel(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """[panels, 16, values], from the same field of each layer."""
        parts = []
        for array in arrays:
            rows = array[channels].reshape(len(array[channels]), -1)
            padded = np.pad(rows, ((0, -len(rows) % share), (0, 0)))
            parts.append(padded.reshape(-1, share, rows.shape[1]))
        return np.hstack(parts)

    weights, scales, biases = map(by_panel, zip(*layers, strict=True))
    if layers[0].bits == 4:
        fields = [_pack_blocks(weights.view(np.uint8), scales), np.ones_like(biases), biases]
    else:
        padded = np.pad(weights, ((0, 0), (0, 0), (0, -weights.shape[2] % _LANES)))
        pairs = padded.view(np.int16)  # [panels, 16, inputs / 2]
        even_pairs = np.ascontiguousarray(pairs[..., 0::2]).view(np.int8)
        odd_pairs = np.ascontiguousarray(pairs[..., 1::2]).view(np.int8)
        winograd_terms = np.multiply(even_pairs, odd_pairs, dtype=np.int16).sum(axis=2, dtype=np.int32)
        fields = [pairs.swapaxes(1, 2), scales.astype(np.float32), biases, winograd_terms]
    return np.hstack([_as_bytes(field) for field in fields])


def _pack_blocks(pairs: NDArray[np.uint8], scales: NDArray[np.float16]) -> NDArray[np.int8]:
    """Int4 blocks, [panels, blocks, bytes], from `pairs` [panels, 16, inputs / 2] and `scales` [panels, 16, blocks]."""
    panels, _, blocks = scales.shape
    values = np.stack([pairs & 15, pairs >> 4], axis=-1) ^ 8  # the signed weight plus 8
    values = values.reshape(panels, _PANEL, blocks, 4, 2, 4)
    nibbles = (values[..., 0, :] | values[..., 1, :] << 4).transpose(0, 2, 3, 1, 4)  # [panels, blocks, 4, 16, 4]
    fields = [_as_bytes(field).reshape(panels, blocks, -1) for field in (nibbles, scales.swapaxes(1, 2))]
    return np.concatenate(fields, axis=2)


def _as_bytes(array: NDArray[Any]) -> NDArray[np.int8]:
    """[first axis, bytes]"""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.int8)
