"""Packs a graph's quantized weights into memory, straight from the bundle. csrc/packing.h declares the layout.

A derived graph says only where each matrix lies in the bundle. So the cache folder holds no copy of the weights.
"""

import ctypes
import enum
import mmap
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu import kernel
from litert_executor.backends.cpu.kernel import CpuBackend, Tensor
from litert_executor.backends.pages import new_pages
from litert_executor.graph.kept_matmul import signed_scales

LINE = 64  # bytes, of which a packed matrix has a whole number
_KEPT = 256
_BY_CHANNEL = 512


class Format(enum.IntEnum):
    """How a bundle stores a matrix."""

    INT4 = 4
    INT8 = 8
    KEPT_INT4 = _KEPT + 4
    KEPT_INT8 = _KEPT + 8
    INT2_BY_CHANNEL = _BY_CHANNEL + 2
    INT4_BY_CHANNEL = _BY_CHANNEL + 4


class MatrixShape(NamedTuple):
    layers: int  # 1, or 2 for a gate and its up projection
    inputs: int
    outputs: int
    format: int  # a `Format`

    @property
    def bits(self) -> int:
        return self.format % _KEPT

    @property
    def is_kept(self) -> bool:
        return self.format in (Format.KEPT_INT4, Format.KEPT_INT8)

    @property
    def packed_bytes(self) -> int:
        return kernel.kernel_library().matrix_bytes(kernel.integers(self))


class Span(NamedTuple):
    """Where a constant lies in its section of the bundle."""

    offset: int
    size: int


class Matrix(NamedTuple):
    shape: MatrixShape
    # Of each layer's weights, scales and biases and, in a kept format, its offsets and factors. What it lacks is empty.
    spans: list[Span]

    @classmethod
    def from_json(cls, shape: Sequence[int], spans: Sequence[Sequence[int]]) -> Self:
        return cls(MatrixShape(*shape), [Span(*span) for span in spans])


def pack(backend: CpuBackend, matrices: Sequence[Matrix], bundle: BinaryIO, section_begin: int) -> NDArray[np.uint8]:
    """The matrices one after another, laid out for the back end's instruction set."""
    sizes = [matrix.shape.packed_bytes for matrix in matrices]
    packed = new_pages(sum(sizes), uses_huge_pages=True)
    offset = 0
    for (shape, spans), size in zip(matrices, sizes, strict=True):
        # Only one matrix is mapped at a time, so that the process never holds the model twice.
        constants = [_mapped(bundle, section_begin + span.offset, span.size) for span in spans]
        if shape.is_kept:
            count = len(constants) // shape.layers
            layers = [constants[first : first + count] for first in range(0, len(constants), count)]
            constants = [array for layer in layers for array in _kept_source(shape, *layer)]
        status = kernel.kernel_library().matrix_pack(
            backend.thread_pool,
            backend.instructions,
            kernel.integers(shape),
            Tensor.array_of(constants),
            ctypes.byref(Tensor.of(packed[offset : offset + size])),
        )
        kernel.check(status)
        offset += size
    return packed


def _kept_source(shape: MatrixShape, *constants: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    """A kept layer's weights, scales and biases, as the kernels take them."""
    digits, stored_scales, biases, offsets, factors = constants
    scales = signed_scales(stored_scales.view(np.float16).reshape(shape.outputs, -1), offsets.view(np.int8), shape.bits)
    return [digits, np.concatenate([factors, scales.ravel().view(np.uint8)]), biases]


def _mapped(file: BinaryIO, begin: int, size: int) -> NDArray[np.uint8]:
    """A part of a file, which stays mapped for as long as the array lives."""
    if not size:
        return np.empty(0, np.uint8)
    skipped = begin % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(file.fileno(), skipped + size, offset=begin - skipped, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, np.uint8, size, skipped)
