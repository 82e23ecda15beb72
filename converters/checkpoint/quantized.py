"""The matrices of compressed-tensors, GPTQ, AWQ and FP8 checkpoints.

Each is (value - zero point) * scale, with a scale for a block of rows and columns. They differ in how they are packed.
"""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.packed import IntegerFormat, Integers, PackedMatrix, Stored
from converters.checkpoint.quantization_config import QuantizationConfig
from litert_executor.errors import Error

_RowReader = Callable[[Tensor], Tensor]  # takes the indices of rows [N], and returns numbers for each [N, ...]

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1; the fourth bit is the sign
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in their int32 eight consecutive rows are
_MATRIX_PART = re.compile(
    r"weight(_packed|_shape|_scale|_scale_inv|_global_scale|_zero_point|_g_idx)?|qweight|qzeros|scales|g_idx"
)
# A bundle quantizes its activations and its KV cache in its own way.
_ACTIVATION_PART = re.compile(r"(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)")


class ScaledMatrix(PackedMatrix):
    def __init__(
        self,
        shape: tuple[int, int],
        values: _RowReader,
        scales: Tensor,
        config: QuantizationConfig,
        *,
        bits: int | None = None,
        zero_points: _RowReader | None = None,
        groups: Tensor | None = None,
        divisor: float = 1.0,
    ) -> None:
        """`values` are signed, and have `bits` if they are integers. `scales` and `zero_points` have a row for each
        block of rows. `groups` has the scale's index for each column, and `divisor` divides all scales.
        """
        super().__init__(*shape)
        if not scales.is_floating_point():
            raise ValueError(f"its scales are {scales.dtype}")
        self._values = values
        self._scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        self._divisor = divisor
        self._block_rows, group_size = _block_of(shape, self._scales, config)

        consecutive = torch.arange(shape[1]) // group_size
        self._groups = consecutive if groups is None else groups.long()
        if (
            self._groups.shape != consecutive.shape
            or not 0 <= self._groups.min() <= self._groups.max() <= consecutive[-1]
        ):
            raise ValueError("its g_idx does not fit its scales")

        all_zero_points = (
            zero_points(torch.arange(len(self._scales))) if zero_points else torch.zeros(self._scales.shape)
        )
        if all_zero_points.shape != self._scales.shape:
            raise ValueError("its zero points do not fit its scales")
        self._zero_points = zero_points if all_zero_points.any() else None
        if bits and not self._zero_points and self._groups.equal(consecutive) and shape[1] % group_size == 0:
            self.integer_format = IntegerFormat(bits, group_size)

    def dequantize(self, rows: Tensor) -> Tensor:
        values = self._values(rows).float()
        if self._zero_points:
            values -= self._zero_points(rows // self._block_rows)[:, self._groups]
        return values.mul_(self._scales_of(rows)[:, self._groups])

    def integers(self, rows: Tensor) -> Integers:
        assert self.integer_format
        return Integers(self._values(rows).to(torch.int8), self._scales_of(rows), self.integer_format.bits)

    def _scales_of(self, rows: Tensor) -> Tensor:
        return self._scales[rows // self._block_rows].float() / self._divisor


def _block_of(shape: tuple[int, int], scales: Tensor, config: QuantizationConfig) -> tuple[int, int]:
    """Returns the rows and columns that share a scale. The last block of either may be smaller."""
    rows, columns = shape
    for block in ((1, columns), shape, *config.blocks):
        if scales.shape == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            return block[0], min(block[1], columns)
    raise ValueError(f"it has {rows} by {columns} weights, and scales of the shape {list(scales.shape)}")


def with_packed_matrices(tensors: Mapping[str, Tensor], config: QuantizationConfig, folder: Path) -> dict[str, Stored]:
    """Returns the tensors with one `weight` in place of each quantized module's values, scales and zero points."""
    result: dict[str, Stored] = {}
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if _MATRIX_PART.fullmatch(part):
            modules.setdefault(module, {})[part] = tensor
        elif not _ACTIVATION_PART.fullmatch(part):
            result[name] = tensor

    for module, parts in modules.items():
        try:
            result[f"{module}.weight"] = _weight(parts, config)
        except (KeyError, IndexError, ValueError, RuntimeError) as error:  # torch raises the last on a wrong shape
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Error(
                f"In {folder}, {module} does not fit the quantization_config: {fault}. Restore the checkpoint's files."
            ) from None
    return result


def _weight(parts: Mapping[str, Tensor], config: QuantizationConfig) -> Stored:
    if "qweight" in parts:
        return _awq(parts, config) if config.method == "awq" else _gptq(parts, config)
    if "weight_packed" in parts:
        return _nvfp4(parts, config) if "weight_global_scale" in parts else _packed_integers(parts, config)
    weight = parts["weight"]
    if weight.dtype == torch.int8 or weight.dtype in _FP8:
        return _bytes(parts, config)
    if len(parts) > 1 or not weight.is_floating_point():
        raise ValueError(f"it has {', '.join(sorted(parts))}, and the weight is {weight.dtype}")
    return weight


def _bytes(parts: Mapping[str, Tensor], config: QuantizationConfig) -> ScaledMatrix:
    """FP8, and integers that have a byte each."""
    weight = parts["weight"]
    rows, columns = weight.shape
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]  # both are multiplied
    return ScaledMatrix(
        (rows, columns),
        lambda indices: weight[indices],
        scales,
        config,
        bits=max(config.bits) if weight.dtype == torch.int8 else None,
        zero_points=_plain_zero_points(parts),
        groups=_compressed_groups(parts),
    )


def _packed_integers(parts: Mapping[str, Tensor], config: QuantizationConfig) -> ScaledMatrix:
    """compressed-tensors packs each row into int32s, and the zero points of each column."""
    words = parts["weight_packed"]
    rows, columns = parts["weight_shape"].tolist()
    bits = next((bits for bits in config.bits if words.shape == (rows, math.ceil(columns * bits / 32))), None)
    if bits is None or bits > 8 or words.dtype != torch.int32:
        raise ValueError(f"it packs {rows} by {columns} weights into {list(words.shape)} of {words.dtype}")
    zero_points = parts.get("weight_zero_point")
    is_packed = zero_points is not None and zero_points.dtype == torch.int32
    return ScaledMatrix(
        (rows, columns),
        lambda indices: _unpack(words[indices], bits, columns),
        parts["weight_scale"],
        config,
        bits=bits,
        zero_points=(
            (lambda indices: _unpack(parts["weight_zero_point"].T, bits, rows).T[indices])
            if is_packed
            else _plain_zero_points(parts)
        ),
        groups=_compressed_groups(parts),
    )


def _nvfp4(parts: Mapping[str, Tensor], config: QuantizationConfig) -> ScaledMatrix:
    pairs = parts["weight_packed"]
    columns = 2 * pairs.shape[1]
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    table = torch.cat([magnitudes, -magnitudes])
    return ScaledMatrix(
        (len(pairs), columns),
        lambda indices: table[_unpack(pairs[indices], 4, columns).int() + 8],
        parts["weight_scale"],
        config,
        divisor=parts["weight_global_scale"].item(),
    )


def _gptq(parts: Mapping[str, Tensor], config: QuantizationConfig) -> ScaledMatrix:
    """GPTQ stores the transpose. It packs the weights along the inputs, and the zero points along the outputs."""
    words = parts["qweight"]
    zero_words = parts["qzeros"]
    rows = words.shape[1]
    bits = 8 * zero_words[0].nbytes // rows
    if config.method not in ("gptq", "gptq_v2") or bits not in config.bits:
        raise ValueError(f"it has GPTQ's tensors, of {bits} bits")
    columns = 8 * words.element_size() * len(words) // bits

    def zero_points(indices: Tensor) -> Tensor:
        unpack = _unpack if config.method == "gptq_v2" else _unpack_and_add_one
        return unpack(zero_words, bits, rows).T[indices]

    return ScaledMatrix(
        (rows, columns),
        lambda indices: _unpack(words[:, indices].T, bits, columns),
        parts["scales"].T,
        config,
        bits=bits,
        zero_points=zero_points,
        groups=parts.get("g_idx"),
    )


def _unpack_and_add_one(words: Tensor, bits: int, count: int) -> Tensor:
    """GPTQ's first format stores each zero point less one."""
    word_bits = 8 * words.element_size()
    if word_bits % bits == 0:  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next
        return _unpack(words + sum(1 << shift for shift in range(0, word_bits, bits)), bits, count)
    half = 1 << (bits - 1)
    return (_unpack(words, bits, count) + 1 + half) % (2 * half) - half


def _awq(parts: Mapping[str, Tensor], config: QuantizationConfig) -> ScaledMatrix:
    """AWQ's GEMM layout stores the transpose, and packs both weights and zero points along the outputs."""

    def reader(words: Tensor) -> _RowReader:
        if words.dtype != torch.int32:
            raise ValueError(f"it is packed into {words.dtype}")
        shifts = 4 * torch.tensor(_AWQ_NIBBLES, dtype=torch.int32)
        return lambda indices: ((words.T[indices // 8] >> shifts[indices % 8, None]) & 0xF) - 8

    columns, words_per_column = parts["qweight"].shape
    shape = (8 * words_per_column, columns)
    values = reader(parts["qweight"])
    return ScaledMatrix(shape, values, parts["scales"].T, config, bits=4, zero_points=reader(parts["qzeros"]))


def _plain_zero_points(parts: Mapping[str, Tensor]) -> _RowReader | None:
    if "weight_zero_point" not in parts:
        return None
    zero_points = parts["weight_zero_point"]
    by_block = zero_points if zero_points.ndim == 2 else zero_points.reshape(-1, 1)
    return lambda indices: by_block[indices].float()


def _compressed_groups(parts: Mapping[str, Tensor]) -> Tensor | None:
    groups = parts.get("weight_g_idx")
    return None if groups is None or (groups == -1).all() else groups  # -1 means that there is no act-order


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns `count` fields from each row of words [N, W], lowest bits first, less half their range."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        fields = (octets[:, :, None] >> shifts).flatten(1)[:, :count]
    else:  # a field may lie across two bytes
        starts = torch.arange(count, dtype=torch.int32) * bits
        padded = torch.nn.functional.pad(octets, (0, 1)).int()
        fields = (padded[:, starts // 8] | padded[:, starts // 8 + 1] << 8) >> starts % 8
    return (fields & ((1 << bits) - 1)).to(torch.int16) - (1 << (bits - 1))
