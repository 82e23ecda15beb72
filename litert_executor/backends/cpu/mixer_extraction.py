"""Finds a hybrid's mixers in another exporter's one-row graph, and cuts them out for our mixer operation to replace.

It knows their projections and weights by their sizes. If it takes one for another, the check of the derivation fails.
"""

from collections.abc import Iterable

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.backends.cpu.kernel import MixerPlan, MixerShape, mixer_shapes
from litert_executor.backends.cpu.mixer_fusion import norm_epsilon
from litert_executor.bundle import contract, cpu_layout
from litert_executor.graph.builder import Builder
from litert_executor.graph.dataflow import Dataflow, PatternError
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.mixers import Mixer, find_mixers


def cut_mixers(graph: SignatureEditor) -> dict[int, MixerPlan]:
    """Each mixer leaves one operator, from the operation's operands to its result. Returns the plans by that result."""
    flow = Dataflow(graph)
    states = [cpu_layout.state_shape(flow.shape(state)) for state in contract.states_among(graph.ports("inputs"))]
    plans = {}
    for layer, (mixer, shape) in enumerate(zip(find_mixers(flow), mixer_shapes(states), strict=True)):
        result = _only(mixer.results, "result")
        with graph.inserting_before(flow.producers[result]):
            operands, plans[result] = _operands(flow, layer, mixer, shape)
        flow.producers[result].inputs = operands
    return plans


def _operands(flow: Dataflow, layer: int, mixer: Mixer, shape: MixerShape) -> tuple[list[int], MixerPlan]:
    floats = [tensor for tensor in mixer.constants if flow.graph.tensors[tensor].type == schema.TensorType.FLOAT32]
    stored_taps = _only(_of_size(flow, floats, shape.width * shape.channels), "convolution")
    weights = flow.values(stored_taps, np.float32).reshape(flow.shape(stored_taps)[-2:])
    taps = flow.graph.constant(weights if weights.shape[-1] == shape.channels else weights.T)
    offsets = _of_size(flow, floats, shape.channels)
    # An operand that is not read still needs a tensor, so the taps stand in.
    convolution = [taps, _only(offsets, "bias") if offsets else taps]
    if not shape.heads:
        projected = _only(_of_size(flow, mixer.projections, 3 * shape.channels), "projection")
        return [projected, *convolution, taps, taps, taps], MixerPlan(layer, 1, bool(offsets))

    convolved = _only(_of_size(flow, mixer.projections, shape.channels), "projection")
    output_gates = _only(_of_size(flow, mixer.projections, shape.heads * shape.value_size), "output gate")
    gates = _of_size(flow, mixer.projections, shape.heads)
    beta = _only([gate for gate in gates if Kind.LOGISTIC in map(flow.kind, flow.results(gate))], "beta")
    decay = _only(set(gates) - {beta}, "decay")
    mixed = flow.after([mixer.window]) & mixer.tensors
    on_mixed = {weight for weight in floats if mixed.intersection(flow.results(weight))}
    rates = _only(_of_size(flow, set(floats) - on_mixed, shape.heads), "decay rate")
    norm = _only(_of_size(flow, on_mixed, shape.value_size), "output norm")

    builder = Builder(flow.graph)
    projected, joined_gates = (
        builder.concatenate([builder.reshape(part, [1, flow.size(part)]) for part in parts], axis=1)
        for parts in ((convolved, output_gates), (beta, decay))
    )
    plan = MixerPlan(layer, 1, bool(offsets), norm_epsilon(flow, norm))
    return [projected, *convolution, joined_gates, rates, norm], plan


def _of_size(flow: Dataflow, tensors: Iterable[int], size: int) -> list[int]:
    return [tensor for tensor in tensors if flow.size(tensor) == size]


def _only(tensors: Iterable[int], role: str) -> int:
    found = list(tensors)
    if len(found) != 1:
        raise PatternError(f"a layer without attention has {len(found)} tensors that could be its {role}, not 1")
    return found[0]
