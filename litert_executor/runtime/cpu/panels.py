"""The operands of the linear operation, as linear.h declares them."""

import math
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
