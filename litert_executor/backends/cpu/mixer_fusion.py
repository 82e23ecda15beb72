"""Replaces each of a hybrid's convolutions and recurrences by our mixer operation. csrc/mixers.h declares its plan."""

from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType

from litert_executor.backends.cpu.kernel import MIXER, MixerPlan, MixerShape, mixer_shapes
from litert_executor.backends.cpu.rowwise_fusion import match_norm
from litert_executor.bundle import contract
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.mixers import Mixer, find_mixers


def fuse_mixers(graph: SignatureEditor) -> None:
    """Fuses every mixer, so that no output but a commit's depends on a state. Dead operators stay in the graph."""
    flow = Dataflow(graph)
    states = [flow.shape(state) for state in contract.states_among(graph.ports("inputs"))]
    for layer, (mixer, shape) in enumerate(zip(find_mixers(flow), mixer_shapes(states), strict=True)):
        _fuse(flow, layer, mixer, shape)


def _fuse(flow: Dataflow, layer: int, mixer: Mixer, shape: MixerShape) -> None:
    (result,) = mixer.results
    # Our converter gives each of a mixer's weights a shape of its own.
    floats = (tensor for tensor in mixer.constants if flow.graph.tensors[tensor].type == TensorType.FLOAT32)
    weights = {flow.shape(tensor): tensor for tensor in floats}
    taps = weights[1, shape.width, 1, shape.channels]
    offsets = weights.get((1, 1, shape.channels))
    # An operand that is not read still needs a tensor, so the taps stand in.
    if shape.heads:
        gates, projected = sorted(mixer.projections, key=flow.size)
        norm_weights = weights[1, 1, 1, shape.value_size]
        delta_operands = [gates, weights[1, 1, shape.heads], norm_weights]
        epsilon = norm_epsilon(flow, norm_weights)
    else:
        (projected,) = mixer.projections
        delta_operands = [taps] * 3
        epsilon = 0.0
    rows = flow.size(result) // flow.shape(result)[-1]
    plan = MixerPlan(layer, rows, offsets is not None, epsilon).packed()
    flow.replace(result, MIXER, plan, [projected, taps, taps if offsets is None else offsets, *delta_operands])


def norm_epsilon(flow: Dataflow, norm_weights: int) -> float:
    (weighted,) = flow.results(norm_weights)
    norm = match_norm(flow, flow.operands(weighted, Kind.MUL)[0])
    if not norm:
        raise PatternError("a recurrence's result has no RMS norm")
    return norm.epsilon
