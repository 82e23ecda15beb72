"""The teacher's fast paths on AVX2: int8 linear layers, and attention over a float16 KV cache."""

import ctypes
import math
import weakref

import torch
from torch import Tensor, nn

from litert_executor.backends.cpu.kernel import kernel_library
from litert_executor.errors import Error

HEAD_SIZE_MULTIPLE = 32  # as in distillation_attention.c

# These four are as in distillation_matmul.c.
_PANEL = 16  # output channels that are packed together
_BLOCK = 128  # inputs that share a scale
_BLOCK_BYTES = 136  # of a quantized block
_ZERO_POINT = 64  # of the weights
_MAX_WEIGHT_NORM = 124  # of the 64 weights in one 16-bit sum. Rounding adds up to 4.
_MAX_WEIGHT = 63  # with one more bit, AVX2's sums of two products overflow
_PANELS_AT_ONCE = 64  # while packing, to bound the temporary memory
_SPIN_MICROSECONDS = 5  # short, because torch's threads need the same cores between matmuls


class ThreadPool:
    """The C library's pool, with as many threads as torch uses."""

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p(kernel_library().pool_create(torch.get_num_threads(), _SPIN_MICROSECONDS))
        if not self.handle:
            raise Error("No more threads can be started. Free some memory, or set OMP_NUM_THREADS=1.")
        finalizer = weakref.finalize(self, kernel_library().pool_destroy, self.handle)
        finalizer.atexit = False


class _Matmul(ctypes.Structure):
    """`Matmul` in distillation_matmul.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("inputs", "factors", "weights", "scales", "quantized", "results")),
        *((name, ctypes.c_int32) for name in ("rows", "blocks", "panels", "use_avx512")),
    )


class Int8Linear(nn.Module):
    """A linear layer on the kernel in distillation_matmul.c, accurate to about 3%.

    Inputs are multiplied by `factors`, and then quantized in blocks of 128, so an outlier spoils only its own block.
    """

    use_avx512 = bool(torch.cpu.get_capabilities().get("avx512_bw"))

    def __init__(self, weight: Tensor, bias: Tensor | None, factors: Tensor, pool: ThreadPool) -> None:
        super().__init__()
        self._outputs = len(weight)
        self._padding = -weight.shape[1] % _BLOCK
        self._bias = bias
        self._factors = nn.functional.pad(factors, (0, self._padding))
        self._pool = pool
        panels = math.ceil(len(weight) / _PANEL)
        self._weights = torch.empty(panels, len(self._factors) // 4, _PANEL, 4, dtype=torch.uint8)
        self._scales = torch.empty(panels, _PANEL)
        for first in range(0, panels, _PANELS_AT_ONCE):
            end = first + _PANELS_AT_ONCE
            self._weights[first:end], self._scales[first:end] = _pack(weight[first * _PANEL : end * _PANEL])

    def forward(self, inputs: Tensor) -> Tensor:
        if self._padding:
            inputs = nn.functional.pad(inputs, (0, self._padding))
        assert inputs.dtype == torch.float32 and inputs.shape[-1] == len(self._factors)
        rows = inputs[..., 0].numel()
        blocks = len(self._factors) // _BLOCK
        quantized = torch.empty(rows, blocks, _BLOCK_BYTES, dtype=torch.uint8)
        results = torch.empty(*inputs.shape[:-1], self._scales.numel())
        tensors = (inputs.contiguous(), self._factors, self._weights, self._scales, quantized, results)
        matmul = _Matmul(*(tensor.data_ptr() for tensor in tensors), rows, blocks, len(self._scales), self.use_avx512)
        kernel_library().distillation_matmul(self._pool.handle, ctypes.byref(matmul))
        outputs = results[..., : self._outputs]
        return outputs if self._bias is None else outputs + self._bias


def _pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes weights for the kernel. Returns the values, [panels, inputs / 4, 16, 4], and scales, [panels, 16]."""
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % _BLOCK, 0, -len(weight) % _PANEL))
    channels = len(padded)
    # A block has two 16-bit sums. Of every four inputs, the first two go to one sum and the last two to the other.
    squares = padded.square().reshape(channels, -1, _BLOCK // 4, 4).sum(dim=2)
    largest_norms = squares.reshape(channels, -1, 2).sum(dim=2).amax(dim=1).sqrt()
    scales = torch.maximum(largest_norms / _MAX_WEIGHT_NORM, abs_max(padded, 1) / _MAX_WEIGHT).clamp(min=1e-12)
    quantized = (padded / scales[:, None]).round_().add_(_ZERO_POINT)
    return quantized.reshape(channels // _PANEL, _PANEL, -1, 4).transpose(1, 2), scales.reshape(-1, _PANEL)


def abs_max(weight: Tensor, dim: int) -> Tensor:
    """`weight.abs().amax(dim)`, without a copy of the weight."""
    return torch.maximum(weight.amax(dim), -weight.amin(dim))


class _Heads(ctypes.Structure):
    """`Heads` in distillation_attention.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("vectors", "scores", "cache")),
        ("head_stride", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("heads", "queries", "slots", "head_size")),
    )


def attend_in_half(
    pool: ThreadPool, queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor | None
) -> Tensor:
    """Attention of scaled `queries`, [texts, kv_heads, N, head_size], where `is_visible`, [N, slots], allows.

    `keys` and `values` are float16, [texts, kv_heads, slots, head_size], and may be a range of a longer cache's slots.
    """
    texts, kv_heads, count, head_size = queries.shape
    slots = keys.shape[2]

    def describe(vectors: Tensor, scores: Tensor, cache: Tensor) -> _Heads:
        assert cache.dtype == torch.half and cache.stride() == (
            kv_heads * cache.stride(1),
            cache.stride(1),
            head_size,
            1,
        )
        addresses = (tensor.data_ptr() for tensor in (vectors, scores, cache))
        return _Heads(*addresses, cache.stride(1), texts * kv_heads, count, slots, head_size)

    queries = queries.contiguous()
    scores = torch.empty(texts, kv_heads, count, slots)
    kernel_library().distillation_scores(pool.handle, ctypes.byref(describe(queries, scores, keys)))
    if is_visible is not None:
        scores.masked_fill_(~is_visible, -math.inf)
    probabilities = scores.softmax(dim=-1)
    outputs = torch.empty_like(queries)
    kernel_library().distillation_values(pool.handle, ctypes.byref(describe(outputs, probabilities, values)))
    return outputs
