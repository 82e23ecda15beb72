"""Carries a quantized checkpoint's own integers into the bundle, so that no weight is rounded twice.

The weight mapping fuses, permutes and scales rows. To learn where each of its rows comes from, it is run once more, on
narrow stand-ins that hold the rows' numbers. So this file knows nothing of any kind of layer.
"""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from converters.checkpoint.packed import Integers, PackedMatrix
from converters.checkpoint.weights import EMBEDDING, LM_HEAD, PER_LAYER_EMBEDDING, Weight
from converters.export.template import Rows
from converters.modeling.weight_mapping import Reader
from converters.quantize.recipe import to_int8
from litert_executor.bundle.options import AUTO, STATIC, ConvertOptions, flag
from litert_executor.errors import Error
from litert_executor.graph.kept_matmul import BLOCK

_TABLES = (EMBEDDING, PER_LAYER_EMBEDDING, LM_HEAD)
_LEAST_FITTING_SHARE = 0.5  # of the layers' weights. With less, our own int8 is smaller and about as near.
_FACTOR_TOLERANCE = 1e-5  # the mapping may apply a row's factor in several steps
_LAYER_PREFIX = re.compile(r"model\.(layers\.\d+\.)?")


class Choice(NamedTuple):
    """What `--quantize` comes to for a checkpoint."""

    quantize: str
    keeps_integers: bool
    note: str | None = None  # why a quantized checkpoint is rounded again


def choose(weights: Mapping[str, Weight], options: ConvertOptions) -> Choice:
    """Keeps the integers if most fit, and if `--quantize` is left out or names their bits."""
    matrices = [weight for name, weight in weights.items() if weight.stored.ndim == 2 and name not in _TABLES]
    for_npu = options.quantize in STATIC
    own = _own_quantization(matrices, for_npu=for_npu)

    if own and options.quantize in (AUTO, own) and not options.requantize:
        if options.calibration is not None and not for_npu:
            raise Error(
                f"This checkpoint's integers are kept, so {flag('calibration')} would change nothing. Leave it out, "
                f"or add {flag('requantize')} to round the weights again."
            )
        return Choice(own, keeps_integers=True)
    quantize = (own or "int8") if options.quantize == AUTO else options.quantize
    is_quantized = any(isinstance(weight.stored, PackedMatrix) and weight.stored.is_quantized for weight in matrices)
    if quantize == "none" or not is_quantized:
        return Choice(quantize, keeps_integers=False)
    if own:
        cause = flag("requantize") if options.requantize else f"{flag('quantize')} {quantize}"
        reason = f"as {cause} asks. A bundle can keep their integers, as {own}"
    elif for_npu:
        reason = "since an NPU takes only symmetric integers with one scale for each row"
    else:
        reason = f"since most are not symmetric integers with a scale for each row or each block of {BLOCK}"
    return Choice(quantize, False, f"The checkpoint's quantized weights are rounded again, to {quantize}, {reason}.")


def _own_quantization(matrices: Iterable[Weight], *, for_npu: bool) -> str | None:
    """Returns the narrowest quantization in which most weights keep their integers, if there is one."""
    counts = collections.Counter[int | None]()
    for weight in matrices:
        counts[_row_scaled_bits(weight) if for_npu else _fitting_bits(weight)] += weight.stored.numel()
    least = _LEAST_FITTING_SHARE * counts.total()
    if counts[4] >= least:
        return "a16w4" if for_npu else "int4"
    if counts[4] + counts[8] >= least:
        return "a16w8" if for_npu else "int8"
    return None


def _fitting_bits(weight: Weight) -> int | None:
    """The bits in which a bundle can keep a matrix's integers, if it can."""
    found = weight.integer_format
    if found is None or found.bits > 8:
        return None
    if found.group_size % BLOCK == 0:
        return 4 if found.bits <= 4 else 8
    return 8 if _row_scaled_bits(weight) else None


def _row_scaled_bits(weight: Weight) -> int | None:
    """The bits that a matrix's integers need, if they have one scale for each row."""
    found = weight.integer_format
    if found is None or found.bits > 8 or found.group_size != weight.stored.shape[1]:
        return None
    return 4 if found.bits <= 4 and found.group_size % 2 == 0 else 8  # a byte holds two of a row's 4-bit values


class _Share(NamedTuple):
    """The rows of a mapped matrix that come from one of the checkpoint's."""

    name: str
    places: Tensor  # in the mapped matrix
    rows: Tensor  # in the checkpoint's
    factors: Tensor


class Keeper:
    """Quantizes a checkpoint's matrices with their own integers. Those that have none that fit get 8 bits."""

    def __init__(self, weights: Mapping[str, Weight], *, for_npu: bool = False) -> None:
        """An NPU takes one scale for each row. Its embeddings and its LM head are made as from a float checkpoint."""
        self._weights = weights
        self._for_npu = for_npu
        self.keeps_tables = not for_npu
        self._rounded: dict[str, None] = {}  # the names of the matrices that are rounded again, in order
        if PER_LAYER_EMBEDDING in weights:  # LiteRT-LM reads these only with a scale for each row
            self._rounded[PER_LAYER_EMBEDDING] = None
        self._widened: dict[str, None] = {}  # the 4-bit matrices that are fused with an 8-bit one

    def matrices(
        self, mapping: Callable[[Reader], Mapping[str, Tensor]], floats: Mapping[str, Tensor]
    ) -> dict[str, Iterator[Rows]]:
        """Quantizes a part's matrices, one at a time. `floats` are those that `mapping` makes of the real weights."""
        stand_ins = _StandIns(self._weights)
        traced = mapping(stand_ins.read)

        def quantized(name: str) -> Iterator[Rows]:
            yield self._matrix(name, floats[name], stand_ins.shares(traced[name]))

        return {name: quantized(name) for name in floats}

    def table(self, name: str, factor: float) -> Iterator[Rows]:
        """Yields an embedding table or the LM head, times `factor`, in chunks of rows."""
        weight = self._weights[name]
        rows, columns = weight.stored.shape
        for which in torch.arange(rows).split(weight.rows_per_chunk):
            kept = _kept(weight, which) if columns % BLOCK == 0 else None
            if kept is None:
                self._rounded[name] = None
            yield _scaled(kept, factor) if kept else _rounded(weight.rows(which), factor)

    def note(self) -> str:
        """Says what has been kept."""
        sentences = ["The matrices keep the checkpoint's own integers."]
        if self._for_npu:
            sentences.append("The embeddings and the LM head are rounded to 8 bits, as always for an NPU.")
        if self._rounded:
            sentences.append(f"These have none that fit, and are rounded to 8 bits: {_listed(self._rounded)}.")
        if self._widened:
            sentences.append(f"These share a matmul with 8-bit rows, and take as much room: {_listed(self._widened)}.")
        return " ".join(sentences)

    def _matrix(self, name: str, floats: Tensor, shares: list[_Share]) -> Rows:
        rows = self._with_row_scales(floats, shares)
        if rows:
            return rows
        if not shares or floats.shape[1] % BLOCK or self._for_npu:
            self._rounded |= dict.fromkeys([share.name for share in shares] or [name])
            return to_int8(floats) if self._for_npu else _rounded(floats)

        parts = []
        for share in shares:
            own_floats = floats[share.places]
            kept = _kept(self._weights[share.name], share.rows)
            part = _scaled(kept, share.factors) if kept else None
            if not (part and _stands_for(part, own_floats)):
                self._rounded[share.name] = None
                part = _rounded(own_floats)
            parts.append(part)
        if len({part.bits for part in parts}) > 1:
            self._widened |= {share.name: None for share, part in zip(shares, parts, strict=True) if part.is_int4}
            parts = [_as_int8(part) for part in parts]
        return _joined(parts, shares)

    def _with_row_scales(self, floats: Tensor, shares: list[_Share]) -> Rows | None:
        """The matrix with ordinary scales, if each of its sources has one positive scale for each row.

        Only an NPU takes that form in 4 bits.
        """
        parts = []
        is_int4 = self._for_npu and all(_row_scaled_bits(self._weights[share.name]) == 4 for share in shares)
        for share in shares:
            weight = self._weights[share.name]
            fits = _row_scaled_bits(weight) and (self._for_npu or _fitting_bits(weight) == 8)
            found = weight.integers(share.rows) if fits else None
            if found is None:
                return None
            scales = found.scales[:, 0] * share.factors
            is_zero = scales == 0  # XNNPACK refuses such a scale
            part = Rows(found.values * ~is_zero[:, None], scales + is_zero, is_int4)
            if (scales < 0).any() or not _stands_for(part, floats[share.places]):
                return None
            parts.append(part)
        return _joined(parts, shares) if parts else None


def _listed(names: Iterable[str]) -> str:
    """Names each module once, with the number of its layers."""
    counts = collections.Counter(_LAYER_PREFIX.sub("", name).removesuffix(".weight") for name in names)
    return ", ".join(name if count == 1 else f"{name} in {count} layers" for name, count in counts.items())


class _StandIns:
    """Gives the weight mapping [rows, 2] for each matrix: a 1, and a number that no other row has."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._first_numbers: dict[str, int] = {}
        self._count = 0

    def read(self, name: str) -> Tensor | None:
        weight = self._weights.get(name)
        if weight is None or weight.stored.ndim != 2:
            return weight.rows() if weight else None
        rows = len(weight.stored)
        if name not in self._first_numbers:
            self._first_numbers[name] = self._count
            self._count += rows
        return torch.stack([torch.ones(rows), torch.arange(rows) + float(self._first_numbers[name])], dim=1)

    def shares(self, mapped: Tensor) -> list[_Share]:
        """Reads a mapped stand-in. Returns nothing unless each of its rows is a multiple of one that was read."""
        if mapped.shape[1:] != (2,):
            return []
        factors = mapped[:, 0]
        numbers = (mapped[:, 1] / factors).nan_to_num(-1, -1, -1).round().long()
        shares = []
        for name, first in self._first_numbers.items():
            (places,) = torch.where((numbers >= first) & (numbers < first + len(self._weights[name].stored)))
            if len(places):
                shares.append(_Share(name, places, numbers[places] - first, factors[places]))
        return shares if sum(len(share.places) for share in shares) == len(mapped) else []


def _kept(weight: Weight, which: Tensor) -> Rows | None:
    """Some rows of a matrix with their own integers, in blocks. None if they do not fit."""
    found = weight.integers(which) if _fitting_bits(weight) else None
    if found is None:
        return None
    rows = _in_blocks(found)
    if rows.is_int4:
        return rows
    assert rows.scales is not None
    has_no_negation = (rows.values.reshape(*rows.scales.shape, BLOCK).amin(dim=-1) == -128) & (rows.scales < 0)
    return None if has_no_negation.any() else _as_int8(rows)


def _in_blocks(found: Integers) -> Rows:
    rows, groups = found.scales.shape
    blocks = found.values.shape[1] // BLOCK
    is_int4 = found.bits <= 4
    if groups == 1:  # the row's factor is float32, which holds any scale
        return Rows(found.values, torch.ones(rows, blocks), is_int4, factors=found.scales[:, 0])
    scales = found.scales.repeat_interleave(blocks // groups, dim=1)
    return Rows(found.values, scales, is_int4, factors=torch.ones(rows))


def _as_int8(rows: Rows) -> Rows:
    """The same weights as blocks of 8 bits, where a scale's sign goes into its integers."""
    assert rows.scales is not None
    signs = torch.where(rows.scales < 0, -1, 1).to(torch.int8)
    values = rows.values.reshape(*signs.shape, BLOCK) * signs[..., None]
    return Rows(values.flatten(1), rows.scales.abs(), factors=rows.factors)


def _rounded(floats: Tensor, factor: float = 1.0) -> Rows:
    """Rounds rows to 8 bits, with a scale for each block if they divide into blocks, and multiplies them by `factor`.

    A block's scale has 8 significant bits, and so is exact in XNNPACK's bfloat16.
    """
    if floats.shape[1] % BLOCK:
        return to_int8(floats * factor)
    blocks = floats.reshape(len(floats), -1, BLOCK)
    scales = (blocks.abs().amax(dim=-1) * (1 + 2**-7) / 127).bfloat16().float()  # the margin is for that rounding
    values = (blocks / scales[..., None]).nan_to_num_(0, 0, 0).round_().to(torch.int8)
    return Rows(values.flatten(1), scales, factors=torch.full([len(floats)], float(factor)))


def _scaled(rows: Rows, factors: Tensor | float) -> Rows:
    assert rows.factors is not None
    return rows._replace(factors=rows.factors * factors)


def _stands_for(rows: Rows, floats: Tensor) -> bool:
    """Whether the integers give these floats. They do not if the mapping has changed columns."""
    return rows.values.shape == floats.shape and torch.allclose(rows.dequantized(), floats, _FACTOR_TOLERANCE, 0)


def _joined(parts: list[Rows], shares: list[_Share]) -> Rows:
    """Puts each share's rows in their places."""
    order = torch.cat([share.places for share in shares]).argsort()

    def join(tensors: list[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.cat(present)[order] if present else None

    values = torch.cat([part.values for part in parts])[order]
    scales = join([part.scales for part in parts])
    return Rows(values, scales, parts[0].is_int4, join([part.factors for part in parts]))
