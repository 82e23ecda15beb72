"""Replaces each quantized matmul by our linear operation, with the RMS norm before it and the gate or residual after.

csrc/linear.h declares the operation's plan.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import ATTENTION, LINEAR, MIXER, Function
from litert_executor.backends.cpu.packing import LINE, Format, Matrix, MatrixShape, Span
from litert_executor.backends.cpu.rowwise_fusion import function_of, match_norm
from litert_executor.bundle import contract
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import ABSENT, SignatureEditor, needed_for
from litert_executor.graph.kept_matmul import KeptMatmul, find_kept_matmuls, has_int4_blocks, linear_layers

# For each type of weights with a scale for each channel: the format, and what the inputs must be a multiple of.
_BY_CHANNEL = {
    TensorType.INT8: (Format.INT8, 1),
    TensorType.INT4: (Format.INT4_BY_CHANNEL, 32),
    TensorType.INT2: (Format.INT2_BY_CHANNEL, 64),
}


class LinearPlan(NamedTuple):
    shape: MatrixShape
    first_line: int  # of its matrix among the graph's packed weights
    rows: int
    norms: bool
    gate: Function | None
    adds: bool
    epsilon: float
    needs_one_row: bool = False
    static_scales: tuple[float, ...] = ()  # at which the rows, and then each layer's results, are rounded to int8

    def packed(self) -> NDArray[np.int32]:
        epsilon_bits = np.float32(self.epsilon).view(np.int32)
        fields = [self.first_line, self.rows, self.norms, self.gate or 0, self.adds, epsilon_bits, self.needs_one_row]
        scales = np.zeros(3, np.float32)
        scales[: len(self.static_scales)] = self.static_scales
        return np.array([*self.shape, *fields, *scales.view(np.int32)], np.int32)


class PlainMatmul(NamedTuple):
    """A FULLY_CONNECTED. With static scales, its tensors are those before its QUANTIZE and after its DEQUANTIZE."""

    activations: int
    weights: int
    bias: int
    result: int
    format: Format
    static_scales: tuple[float, ...] = ()


class _Matmul(NamedTuple):
    activations: int
    shape: MatrixShape  # of this layer alone
    constants: list[NDArray[Any]]  # as `Matrix.spans` lists them, and as views of the file
    static_scales: tuple[float, ...] = ()  # of its activations and its result, if it has them


class _Gated(NamedTuple):
    """activation(gate) * up"""

    activation: Function
    matmuls: list[int]  # the results of the gate and of up


class MatrixTable:
    """The matrices of a section's linear operations, in the order in which they are packed. Signatures share them."""

    def __init__(self, content: memoryview, section_begin: int = 0) -> None:
        """`content` holds the constants. Their offsets count from `section_begin` in it."""
        self.matrices: list[Matrix] = []
        self._content = np.frombuffer(content, np.uint8)
        self._section_begin = section_begin
        self._first_lines: dict[tuple[object, ...], int] = {}
        self._lines = 0

    def add(self, shape: MatrixShape, constants: list[NDArray[Any]]) -> int:
        """Adds a matrix unless it is there, and returns its first line."""
        spans = list(map(self._span, constants))
        key = (shape, *spans)
        if key not in self._first_lines:
            if not shape.packed_bytes:
                raise PatternError(f"a matmul of {shape.inputs} inputs and {shape.outputs} outputs is too large")
            self._first_lines[key] = self._lines
            self._lines += shape.packed_bytes // LINE
            self.matrices.append(Matrix(shape, spans))
        return self._first_lines[key]

    def _span(self, constant: NDArray[Any]) -> Span:
        offset = constant.ctypes.data - self._content.ctypes.data if constant.size else 0
        if not 0 <= offset <= len(self._content) - constant.nbytes:
            raise PatternError("a matmul's constants are not stored in the file")
        return Span(offset - self._section_begin, constant.nbytes)


def fuse_matmuls(graph: SignatureEditor, table: MatrixTable, rows: int | None = None) -> dict[int, LinearPlan]:
    """Fuses every matmul that the linear operation can compute, and returns the plans by their results.

    Dead operators stay in the graph.
    Given the pass's `rows`, it skips matmuls that have more, because the operation would take the others for padding.
    """
    flow = Dataflow(graph)
    matmuls = _find_matmuls(flow, rows)
    for_one_row = _needed_for_one_row(flow)
    in_gates = set()
    plans: dict[int, LinearPlan] = {}
    for result, gated in {tensor: _match_gated(flow, tensor, matmuls) for tensor in flow.producers}.items():
        if gated:
            layers = [matmuls[tensor] for tensor in gated.matmuls]
            plans |= _fuse(flow, result, layers, gated.activation, table, result in for_one_row)
            in_gates.update(gated.matmuls)
    for result, matmul in matmuls.items():
        if result not in in_gates:
            plans |= _fuse(flow, result, [matmul], None, table, result in for_one_row)
    return plans


def _find_matmuls(flow: Dataflow, rows: int | None) -> dict[int, _Matmul]:
    """The matmuls that the linear operation can compute, by their results."""
    kept = find_kept_matmuls(flow)
    matmuls = {}
    for result in linear_layers(flow):
        if rows and flow.size(result) > rows * flow.shape(result)[-1]:
            continue
        if result in kept:
            matmuls[result] = _kept_matmul(flow, kept[result])
            continue
        found = match_matmul(flow, result)
        if found:
            matmuls[found.result] = _plain_matmul(flow, found)
    return matmuls


def _plain_matmul(flow: Dataflow, matmul: PlainMatmul) -> _Matmul:
    outputs, inputs = flow.shape(matmul.weights)
    shape = MatrixShape(1, inputs, outputs, matmul.format)
    return _Matmul(matmul.activations, shape, _constants(flow, matmul.weights, matmul.bias), matmul.static_scales)


def _kept_matmul(flow: Dataflow, kept: KeptMatmul) -> _Matmul:
    matrix_format = Format.KEPT_INT4 if kept.bits == 4 else Format.KEPT_INT8
    shape = MatrixShape(1, flow.shape(kept.activations)[-1], flow.size(kept.factors), matrix_format)
    offsets = np.empty(0, np.int8) if kept.offsets == ABSENT else flow.values(kept.offsets, np.int8)
    constants = [*_constants(flow, kept.digits, kept.bias), offsets, flow.values(kept.factors, np.float32)]
    return _Matmul(kept.activations, shape, constants)


def match_matmul(flow: Dataflow, tensor: int) -> PlainMatmul | None:
    """Matches the result of a FULLY_CONNECTED that the linear operation can compute."""
    if flow.kind(tensor) != Kind.FULLY_CONNECTED or flow.producers[tensor].builtinOptions.fusedActivationFunction:
        return None
    activations, weights, bias = [*flow.producers[tensor].inputs, ABSENT][:3]
    matrix_format = _format_of(flow, weights)
    if not matrix_format:
        return None
    if flow.graph.tensors[activations].type == TensorType.FLOAT32:
        return PlainMatmul(activations, weights, bias, tensor, matrix_format)

    quantized = flow.before_reshapes(activations)
    results = flow.results(tensor)
    while len(results) == 1 and flow.kind(results[0]) == Kind.RESHAPE:
        results = flow.results(results[0])
    if flow.kind(quantized) != Kind.QUANTIZE or [flow.kind(result) for result in results] != [Kind.DEQUANTIZE]:
        return None
    (floats,) = flow.producers[quantized].inputs
    scales = tuple(_int8_scale(flow.graph.tensors[index]) for index in (activations, tensor))
    if not all(scales) or bias != ABSENT or flow.graph.tensors[floats].type != TensorType.FLOAT32:
        return None
    return PlainMatmul(floats, weights, bias, results[0], matrix_format, scales)


def _format_of(flow: Dataflow, weights: int) -> Format | None:
    if has_int4_blocks(flow, weights):
        return Format.INT4
    tensor = flow.graph.tensors[weights]
    matrix_format, multiple = _BY_CHANNEL.get(tensor.type, (None, 1))
    if not matrix_format or weights in flow.producers or tensor.quantization.details:
        return None
    if tensor.quantization.quantizedDimension or tensor.sparsity:
        return None
    return None if np.any(tensor.quantization.zeroPoint) or flow.shape(weights)[-1] % multiple else matrix_format


def _int8_scale(tensor: Any) -> float:
    """The scale of a tensor in symmetric int8. It is 0 for any other."""
    is_symmetric = tensor.type == TensorType.INT8 and not np.any(tensor.quantization.zeroPoint)
    return float(tensor.quantization.scale[0]) if is_symmetric else 0.0


def _needed_for_one_row(flow: Dataflow) -> set[int]:
    """The tensors after the last attention or mixer, in a prefill that needs only one row of them."""
    graph = flow.graph
    row_index = graph.ports("inputs").get(contract.LAST_TOKEN_POS)
    if row_index is None:
        return set()
    live, _ = needed_for(graph.subgraph, [graph.ports("outputs")[contract.LOGITS]])
    picked = [one.inputs[0] for one in live if flow.kind(one.outputs[0]) == Kind.GATHER and one.inputs[1] == row_index]
    codes = graph.model.operatorCodes
    mixing = [one.outputs[0] for one in live if codes[one.opcodeIndex].customCode in (ATTENTION, MIXER)]
    taps = [tensor for port, tensor in graph.ports("outputs").items() if port == contract.TAPS]
    return needed_for(graph.subgraph, picked)[1] - needed_for(graph.subgraph, mixing + taps)[1]


def _fuse(
    flow: Dataflow, result: int, matmuls: list[_Matmul], gate: Function | None, table: MatrixTable, needs_one_row: bool
) -> dict[int, LinearPlan]:
    """Makes the linear operation produce `result` from one matmul, or from a gate and its up projection."""
    activations = matmuls[0].activations
    shape = matmuls[0].shape._replace(layers=len(matmuls))
    constants = [array for matmul in matmuls for array in matmul.constants]
    norm = _match_weighted_norm(flow, activations, shape.inputs)
    residual_sum = _match_residual(flow, result)
    # An operand that is not read still needs a tensor, so the activations stand in.
    activations, norm_weights, epsilon = norm or (activations, activations, 0.0)
    result, residual = residual_sum or (result, activations)
    plan = LinearPlan(
        shape=shape,
        first_line=table.add(shape, constants),
        rows=flow.size(activations) // shape.inputs,
        norms=bool(norm),
        gate=gate,
        adds=bool(residual_sum),
        epsilon=epsilon,
        needs_one_row=needs_one_row,
        static_scales=matmuls[0].static_scales + matmuls[-1].static_scales[1:],
    )
    flow.replace(result, LINEAR, plan.packed(), [activations, norm_weights, residual])
    return {result: plan}


def _match_gated(flow: Dataflow, tensor: int, matmuls: Mapping[int, _Matmul]) -> _Gated | None:
    """Matches silu(gate) * up or gelu(gate) * up, where both are matmuls of the same activations, in one format."""
    try:
        activated, up = flow.operands(tensor, Kind.MUL)
        if function_of(flow, activated) is Function.GELU:
            activation = Function.GELU
            (gate,) = flow.operands(activated, Kind.GELU)
        else:
            activation = Function.SILU
            gate, logistic = flow.operands(activated, Kind.MUL)
            if flow.operands(logistic, Kind.LOGISTIC) != [gate]:
                return None
    except PatternError:
        return None
    if gate not in matmuls or up not in matmuls or flow.shape(gate) != flow.shape(up):
        return None
    kinds = {(one.activations, one.shape, one.static_scales[:1]) for one in (matmuls[gate], matmuls[up])}
    return _Gated(activation, [gate, up]) if len(kinds) == 1 else None


def _match_weighted_norm(flow: Dataflow, tensor: int, size: int) -> tuple[int, int, float] | None:
    """Matches an RMS norm over rows of `size`, times its weights. Returns its input, the weights and epsilon."""
    try:
        normed, weights = flow.operands(flow.before_reshapes(tensor), Kind.MUL)
    except PatternError:
        return None
    norm = match_norm(flow, flow.before_reshapes(normed))
    if norm and flow.shape(norm.x)[-1] == flow.shape(weights)[-1] == flow.size(weights) == size:
        return norm.x, weights, norm.epsilon
    return None


def _match_residual(flow: Dataflow, tensor: int) -> tuple[int, int] | None:
    """Matches tensor + residual, where nothing else reads the tensor, and returns the sum and the residual."""
    try:
        (total,) = flow.results(tensor)
        (residual,) = set(flow.operands(total, Kind.ADD)) - {tensor}
    except (PatternError, ValueError):
        return None
    return (total, residual) if flow.size(tensor) == flow.size(residual) == flow.size(total) else None


def _constants(flow: Dataflow, weights: int, bias: int = ABSENT) -> list[NDArray[Any]]:
    """A layer's weights, scales and biases, as views of the file."""
    quantization = flow.graph.tensors[weights].quantization
    scales = flow.values(quantization.details.scales, np.float16) if quantization.details else quantization.scale
    biases = np.empty(0, np.float32) if bias == ABSENT else flow.values(bias, np.float32)
    return [flow.values(weights, np.int8), scales, biases]
