"""A matmul that keeps a quantized checkpoint's integers, as plain operators: how it is stored, written and recognized.

LiteRT has blocks of weights only in int4, and XNNPACK takes them only with positive scales. But Q8_0's blocks are int8,
and half of Q4_0's scales are negative. So the integers are stored as int4 digits, which lack an offset for each block:

    4 bits, scale > 0    integer * scale = digit * scale
    4 bits, scale < 0    integer * scale = (digit + 1) * |scale|, where the digit is the integer's complement
    8 bits, scale > 0    integer * scale = (16 * high + low + 8) * scale

An offset multiplies the sum of its block's inputs, in a second matmul that is a 32nd of the size:

    (FULLY_CONNECTED(x, digits) + FULLY_CONNECTED(block_sums(x), offsets)) * factors + bias

At 8 bits a row has all its high digits and then all its low ones, and reads x twice. The CPU's kernels restore the
integers and the signs, and run one matmul.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import NDArray

from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import ABSENT, SignatureEditor

BLOCK = 32  # inputs that share a scale
HIGH_DIGIT = 16  # what it is worth
LOW_DIGIT_OFFSET = 8
_PEAK_EXPONENT = 11  # a row's scales stay below 2 to this power, so float16 holds a high digit's too
_LEAST_SCALE = 2.0**-24  # in float16
_SIGN_BIT = 15


class Digits(NamedTuple):
    """Rows in the form to store. A weight is its integer, times its block's scale, times its row's factor."""

    values: NDArray[np.int8]  # [rows, inputs] or, at 8 bits, [rows, 2 * inputs]; each has 4 bits
    scales: NDArray[np.float16]  # [rows, blocks]; never zero, and at 8 bits never negative
    factors: NDArray[np.float32]  # [rows]


def to_digits(integers: NDArray[np.int8], scales: NDArray[np.float32], bits: int) -> Digits:
    """Splits integers [rows, inputs] with scales [rows, blocks], which at 8 bits must not be negative.

    Each row's scales give a power of two to its factor. So those from bfloat16 keep their value in float16 too.
    """
    _, exponents = np.frexp(np.abs(scales).max(axis=1))
    factors = np.ldexp(np.float32(1), np.maximum(exponents - _PEAK_EXPONENT, np.finfo(np.float32).minexp))
    halves = (scales / factors[:, None]).astype(np.float16)
    blocks = integers.reshape(*halves.shape, BLOCK) * (halves != 0)[..., None]
    halves[halves == 0] = _LEAST_SCALE
    if bits == 4:
        values = blocks ^ -(halves < 0).astype(np.int8)[..., None]
    else:
        values = np.concatenate([blocks >> 4, (blocks & 15) - LOW_DIGIT_OFFSET], axis=1)
    return Digits(values.reshape(len(values), -1), halves, factors)


def digit_scales(scales: NDArray[np.float16], bits: int) -> NDArray[np.float16]:
    """The scales of the digits' blocks, from those of `Digits`."""
    return np.abs(scales) if bits == 4 else np.concatenate([scales * np.float16(HIGH_DIGIT), scales], axis=1)


def block_offsets(scales: NDArray[np.float16], bits: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """The offsets in int8, and a scale for each row. None is rounded to zero, since at 4 bits they record the signs."""
    wide = scales.astype(np.float32)
    offsets = np.maximum(-wide, 0) if bits == 4 else wide * LOW_DIGIT_OFFSET
    row_scales = np.maximum(offsets.max(axis=1), _LEAST_SCALE) / 127
    return np.maximum(np.rint(offsets / row_scales[:, None]), offsets > 0).astype(np.int8), row_scales


def signed_scales(stored: NDArray[np.float16], offsets: NDArray[np.int8], bits: int) -> NDArray[np.float16]:
    """The scales of `Digits`, from what the two functions above return. Without offsets, that array is empty."""
    if bits == 8:
        return stored[:, stored.shape[1] // 2 :]
    if not offsets.size:
        return stored
    signs = (offsets.reshape(stored.shape) != 0).astype(np.uint16) << _SIGN_BIT
    return (stored.view(np.uint16) | signs).view(np.float16)


class KeptMatmul(NamedTuple):
    """The operands of one such matmul, by their indices in a graph."""

    activations: int
    digits: int
    offsets: int  # ABSENT if all would be zero
    factors: int
    bias: int  # or ABSENT
    bits: int

    def write(self, graph: SignatureEditor, options: Any, result: int) -> None:
        """Appends the operators. `options` are those of the FULLY_CONNECTED that they replace."""
        *rows, inputs = map(int, graph.tensors[self.activations].shape)

        def run(kind: int, operands: list[int], own_options: Any) -> int:
            return graph.run(kind, operands, graph.tensor(graph.tensors[result].shape), own_options)

        read = self.activations
        if self.bits == 8:
            along_rows = schema.ConcatenationOptionsT(axis=len(rows))
            read = graph.run(Kind.CONCATENATION, [read, read], graph.tensor([*rows, 2 * inputs]), along_rows)
        total = run(Kind.FULLY_CONNECTED, [read, self.digits, ABSENT], copy.copy(options))
        if self.offsets != ABSENT:
            shape = [*rows, inputs // BLOCK, BLOCK]
            sizes = graph.constant(np.array(shape, np.int32))
            blocks = graph.run(Kind.RESHAPE, [self.activations, sizes], graph.tensor(shape))
            last_axis = graph.constant(np.array([len(shape) - 1], np.int32))
            sums = graph.run(Kind.SUM, [blocks, last_axis], graph.tensor(shape[:-1]), schema.ReducerOptionsT())
            offsets = run(Kind.FULLY_CONNECTED, [sums, self.offsets, ABSENT], copy.copy(options))
            total = run(Kind.ADD, [total, offsets], schema.AddOptionsT())
        if self.bias == ABSENT:
            graph.run(Kind.MUL, [total, self.factors], result, schema.MulOptionsT())
        else:
            scaled = run(Kind.MUL, [total, self.factors], schema.MulOptionsT())
            graph.run(Kind.ADD, [scaled, self.bias], result, schema.AddOptionsT())

    def integers(self, flow: Dataflow, rows: Any = ...) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """Returns some rows' integers [rows, inputs], and their scales [rows, blocks] with the rows' factors."""
        outputs, _ = flow.shape(self.digits)
        stored_scales = flow.values(flow.graph.tensors[self.digits].quantization.details.scales, np.float16)
        offsets = np.empty(0, np.int8) if self.offsets == ABSENT else flow.values(self.offsets, np.int8)
        scales = signed_scales(stored_scales.reshape(outputs, -1), offsets, self.bits)[rows]
        pairs = flow.values(self.digits, np.int8).reshape(outputs, -1)[rows]
        digits = np.stack([pairs << 4 >> 4, pairs >> 4], axis=-1).reshape(len(pairs), -1, BLOCK)
        if self.bits == 4:
            blocks = digits ^ -(scales < 0).astype(np.int8)[..., None]
        else:
            high, low = np.split(digits, 2, axis=1)
            blocks = high * HIGH_DIGIT + (low + LOW_DIGIT_OFFSET)
        return blocks.reshape(len(pairs), -1), scales * flow.values(self.factors, np.float32)[rows][:, None]


def find_kept_matmuls(flow: Dataflow) -> dict[int, KeptMatmul]:
    """Returns a graph's kept matmuls by their results, in the graph's order."""
    found = {}
    for tensor in flow.producers:
        if flow.kind(tensor) == Kind.MUL:
            try:
                matmul = _match(flow, tensor)
            except PatternError:
                continue
            result, bias = _match_bias(flow, tensor) or (tensor, ABSENT)
            found[result] = matmul._replace(bias=bias)
    return found


def linear_layers(flow: Dataflow) -> dict[int, int]:
    """Returns the activations that each linear layer reads, by its result. A kept matmul counts as one layer."""
    kept = find_kept_matmuls(flow)
    kept_weights = {tensor for matmul in kept.values() for tensor in (matmul.digits, matmul.offsets)}
    layers = {}
    for result, operator in flow.producers.items():
        if result in kept:
            layers[result] = kept[result].activations
        elif flow.kind(result) == Kind.FULLY_CONNECTED and operator.inputs[1] not in kept_weights:
            layers[result] = operator.inputs[0]
    return layers


def has_int4_blocks(flow: Dataflow, weights: int) -> bool:
    """Whether a tensor is symmetric int4, with a float16 scale for each block."""
    tensors = flow.graph.tensors
    blocks = tensors[weights].type == TensorType.INT4 and tensors[weights].quantization.details
    is_symmetric = blocks and blocks.blockSize == BLOCK and blocks.zeroPoints == ABSENT
    return bool(is_symmetric) and tensors[blocks.scales].type == TensorType.FLOAT16


def _match(flow: Dataflow, scaled: int) -> KeptMatmul:
    """Matches the operators up to the rows' factors."""
    total, factors = flow.operands(scaled, Kind.MUL)
    of_digits, *of_offsets = flow.operands(total, Kind.ADD) if flow.kind(total) == Kind.ADD else [total]
    activations, digits = _unbiased_matmul(flow, of_digits)
    if not has_int4_blocks(flow, digits) or not _is_vector(flow, factors, flow.shape(digits)[0]):
        raise PatternError("it does not scale the rows of int4 blocks")
    if not of_offsets:
        return KeptMatmul(activations, digits, ABSENT, factors, ABSENT, bits=4)

    sums, offsets = _unbiased_matmul(flow, of_offsets[0])
    blocks, _ = flow.operands(sums, Kind.SUM)
    summed, _ = flow.operands(blocks, Kind.RESHAPE)
    if flow.shape(blocks) != (*flow.shape(sums), BLOCK) or flow.graph.tensors[offsets].type != TensorType.INT8:
        raise PatternError("its second matmul is not that of the blocks' offsets")
    if activations != summed and flow.operands(activations, Kind.CONCATENATION) != [summed, summed]:
        raise PatternError("its two matmuls read different rows")
    return KeptMatmul(summed, digits, offsets, factors, ABSENT, bits=4 if activations == summed else 8)


def _unbiased_matmul(flow: Dataflow, tensor: int) -> tuple[int, int]:
    """Returns the activations and the weights."""
    activations, weights, *bias = flow.operands(tensor, Kind.FULLY_CONNECTED)
    if bias not in ([], [ABSENT]) or flow.graph.tensors[activations].type != TensorType.FLOAT32:
        raise PatternError("it has a bias, or quantized activations")
    return activations, weights


def _match_bias(flow: Dataflow, tensor: int) -> tuple[int, int] | None:
    """Matches tensor + a constant vector, where nothing else reads the tensor, and returns the sum and the vector."""
    try:
        (total,) = flow.results(tensor)
        _, bias = flow.operands(total, Kind.ADD)
    except (PatternError, ValueError):
        return None
    return (total, bias) if _is_vector(flow, bias, flow.shape(tensor)[-1]) else None


def _is_vector(flow: Dataflow, tensor: int, size: int) -> bool:
    """Whether a tensor is a constant of so many floats."""
    found = flow.graph.tensors[tensor]
    is_constant = flow.graph.model.buffers[found.buffer].data is not None
    return is_constant and found.type == TensorType.FLOAT32 and flow.shape(tensor) == (size,)
