"""Replaces each quantized matmul by our linear operation, with the RMS norm before it and the gate or residual after.

csrc/linear.h declares the operation's plan.
"""

from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import ATTENTION, LINEAR, Function
from litert_executor.backends.cpu.packing import LINE, Matrix, MatrixShape, Span
from litert_executor.backends.cpu.rowwise_fusion import function_of, match_norm
from litert_executor.bundle import contract
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import ABSENT, SignatureEditor, needed_for

_BLOCK = 32  # inputs that share a scale, at 4 bits


class LinearPlan(NamedTuple):
    shape: MatrixShape
    first_line: int  # of its matrix among the graph's packed weights
    rows: int
    norms: bool
    gate: Function | None
    adds: bool
    epsilon: float
    needs_one_row: bool = False

    def packed(self) -> NDArray[np.int32]:
        epsilon_bits = np.float32(self.epsilon).view(np.int32)
        fields = [self.first_line, self.rows, self.norms, self.gate or 0, self.adds, epsilon_bits, self.needs_one_row]
        return np.array([*self.shape, *fields], np.int32)


class _Gated(NamedTuple):
    """activation(gate) * up"""

    activation: Function
    matmuls: list[int]  # the results of the gate and of up


class MatrixTable:
    """The matrices of a section's linear operations, in the order in which they are packed. Signatures share them."""

    def __init__(self, section: memoryview) -> None:
        self.matrices: list[Matrix] = []
        self._section = np.frombuffer(section, np.uint8)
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
        offset = constant.ctypes.data - self._section.ctypes.data if constant.size else 0
        if not 0 <= offset <= len(self._section) - constant.nbytes:
            raise PatternError("a matmul's constants are not stored in the file")
        return Span(offset, constant.nbytes)


def fuse_matmuls(graph: SignatureEditor, table: MatrixTable, rows: int | None = None) -> None:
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
    for_one_row = _needed_for_one_row(flow)
    in_gates = set()
    for result, gated in {tensor: _match_gated(flow, tensor) for tensor in flow.producers}.items():
        if gated and gated.matmuls[0] in matmuls and matmuls[gated.matmuls[0]] == matmuls.get(gated.matmuls[1]):
            _fuse(flow, result, gated.matmuls, gated.activation, table, result in for_one_row)
            in_gates.update(gated.matmuls)
    for matmul in matmuls:
        if matmul not in in_gates:
            _fuse(flow, matmul, [matmul], None, table, matmul in for_one_row)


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


def _needed_for_one_row(flow: Dataflow) -> set[int]:
    """In a prefill that scores one row: the tensors after the last attention, of which only that row is picked."""
    graph = flow.graph
    row_index = graph.ports("inputs").get(contract.LAST_TOKEN_POS)
    if row_index is None:
        return set()
    live, _ = needed_for(graph.subgraph, [graph.ports("outputs")[contract.LOGITS]])
    picked = [one.inputs[0] for one in live if flow.kind(one.outputs[0]) == Kind.GATHER and one.inputs[1] == row_index]
    attentions = [one.outputs[0] for one in live if graph.model.operatorCodes[one.opcodeIndex].customCode == ATTENTION]
    return needed_for(graph.subgraph, picked)[1] - needed_for(graph.subgraph, attentions)[1]


def _fuse(
    flow: Dataflow, result: int, matmuls: list[int], gate: Function | None, table: MatrixTable, needs_one_row: bool
) -> None:
    """Makes the linear operation produce `result` from one matmul, or from a gate and its up projection."""
    activations, weights, *_ = flow.producers[matmuls[0]].inputs
    outputs, inputs = flow.shape(weights)
    shape = MatrixShape(len(matmuls), inputs, outputs, bits=weight_bits(flow, matmuls[0]) or 0)
    constants = [array for matmul in matmuls for array in _constants(flow, *flow.producers[matmul].inputs[1:])]
    norm = _match_weighted_norm(flow, activations, inputs)
    residual_sum = _match_residual(flow, result)
    # An operand that is not read still needs a tensor, so the activations stand in.
    activations, norm_weights, epsilon = norm or (activations, activations, 0.0)
    result, residual = residual_sum or (result, activations)
    plan = LinearPlan(
        shape=shape,
        first_line=table.add(shape, constants),
        rows=flow.size(activations) // inputs,
        norms=bool(norm),
        gate=gate,
        adds=bool(residual_sum),
        epsilon=epsilon,
        needs_one_row=needs_one_row,
    )
    flow.replace(result, LINEAR, plan.packed(), [activations, norm_weights, residual])


def _match_gated(flow: Dataflow, tensor: int) -> _Gated | None:
    """Matches silu(gate) * up or gelu(gate) * up, where both are matmuls of the same activations."""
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
        inputs = {flow.operands(matmul, Kind.FULLY_CONNECTED)[0] for matmul in (gate, up)}
    except PatternError:
        return None
    return _Gated(activation, [gate, up]) if len(inputs) == 1 and flow.shape(gate) == flow.shape(up) else None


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
