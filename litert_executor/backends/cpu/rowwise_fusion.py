"""Replaces the norms, sums, activations and sines that no matmul has taken in by our rowwise operation.

XNNPACK approximates those differently on each processor. What is left to it is then exact, and so the same everywhere.
"""

from typing import NamedTuple

from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType

from litert_executor.backends.cpu.kernel import ROWWISE, Function, RowwisePlan
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor

_FUNCTIONS = {
    Kind.LOGISTIC: Function.SIGMOID,
    Kind.TANH: Function.TANH,
    Kind.GELU: Function.GELU,
    Kind.RSQRT: Function.RSQRT,
    Kind.COS: Function.COSINE,
    Kind.SIN: Function.SINE,
}
_REDUCTIONS = {Kind.SUM: Function.SUM, Kind.MEAN: Function.MEAN}


class RmsNorm(NamedTuple):
    """x * rsqrt(mean(x * x) + epsilon), along the last axis."""

    x: int
    epsilon: float


def fuse_rowwise(graph: SignatureEditor) -> None:
    """Fuses every operator that the rowwise operation can compute. Dead operators stay in the graph."""
    flow = Dataflow(graph)
    norms = {tensor: match_norm(flow, tensor) for tensor in flow.producers}
    for tensor, norm in norms.items():
        function = function_of(flow, tensor)
        if norm:
            plan = RowwisePlan(Function.RMS_NORM, flow.shape(norm.x)[-1], norm.epsilon)
            flow.replace(tensor, ROWWISE, plan.packed(), [norm.x])
        elif function:
            flow.replace(tensor, ROWWISE, RowwisePlan(function).packed(), flow.producers[tensor].inputs[:1])
        elif _reduces_rows(flow, tensor):
            terms = flow.producers[tensor].inputs[0]
            plan = RowwisePlan(_REDUCTIONS[flow.kind(tensor)], flow.shape(terms)[-1])
            flow.replace(tensor, ROWWISE, plan.packed(), [terms])


def function_of(flow: Dataflow, tensor: int) -> Function | None:
    """The function of one float that produces a tensor, if it is one of ours."""
    kind = flow.kind(tensor)
    if kind not in _FUNCTIONS or flow.graph.tensors[tensor].type != TensorType.FLOAT32:
        return None
    is_exact_gelu = kind == Kind.GELU and not getattr(flow.producers[tensor].builtinOptions, "approximate", False)
    return None if is_exact_gelu else _FUNCTIONS[kind]


def _reduces_rows(flow: Dataflow, tensor: int) -> bool:
    """Whether a tensor is a sum or a mean of floats, along their last axis."""
    try:
        terms, axes = flow.operands(tensor, *_REDUCTIONS)
        rank = len(flow.shape(terms))
        is_last_axis = rank > 0 and [axis % rank for axis in flow.integers(axes)] == [rank - 1]
    except PatternError:
        return False
    return is_last_axis and flow.graph.tensors[terms].type == TensorType.FLOAT32


def match_norm(flow: Dataflow, tensor: int) -> RmsNorm | None:
    """Matches an RMS norm without its weights."""
    unshaped = flow.before_reshapes
    try:
        x, factors = flow.operands(tensor, Kind.MUL)
        (variance,) = map(unshaped, flow.operands(unshaped(factors), Kind.RSQRT))
        if flow.kind(variance) == Kind.ADD:  # LiteRT-LM's exporter adds epsilon after the mean
            mean, epsilon = map(unshaped, flow.operands(variance, Kind.ADD))
            terms, _ = flow.operands(mean, Kind.MEAN)
            squares = terms
        else:
            mean = variance
            terms, _ = flow.operands(mean, Kind.MEAN)
            squares, epsilon = flow.operands(unshaped(terms), Kind.ADD)
        is_norm = (
            set(map(unshaped, flow.operands(unshaped(squares), Kind.MUL))) == {unshaped(x)}
            and _reduces_rows(flow, mean)
            and flow.shape(terms)[-1] == flow.shape(x)[-1]
            and flow.shape(factors)[-1:] in ((), (1,))
            and flow.size(tensor) == flow.size(x)
            and flow.size(epsilon) == 1
        )
        return RmsNorm(x, float(flow.values(epsilon, "float32")[0])) if is_norm else None
    except PatternError:
        return None
