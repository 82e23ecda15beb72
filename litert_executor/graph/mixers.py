"""Finds a hybrid's convolutions and recurrences in a signature.

Such a mixer is all that lies between a layer's input projections and its output projection. It has no linear layer.
"""

from collections.abc import Mapping
from typing import NamedTuple

from litert_executor.bundle import contract
from litert_executor.graph.dataflow import Dataflow
from litert_executor.graph.kept_matmul import linear_layers


class Mixer(NamedTuple):
    window: int  # the graph's input that holds its convolution's state
    results: list[int]  # the inputs of its output projection. A prefill without logits may not need its last mixer's.
    tensors: set[int]  # that it computes, for the results or for a commit
    projections: set[int]  # the results of the linear layers that it reads
    constants: set[int]


def find_mixers(flow: Dataflow) -> list[Mixer]:
    """The mixers, in the order of their windows."""
    states = contract.states_among(flow.graph.ports("inputs"))
    windows = [state for state in states if contract.is_window(flow.shape(state))]
    layers = linear_layers(flow) if windows else {}
    return [_mixer_of(flow, window, layers) for window in windows]


def _mixer_of(flow: Dataflow, window: int, layers: Mapping[int, int]) -> Mixer:
    """`layers` has the input of each linear layer, by its result."""
    layer_inputs = set(layers.values())
    results = []
    after_window = {window}
    pending = [window]
    while pending:
        tensor = pending.pop()
        if tensor in layer_inputs:
            results.append(tensor)
            continue
        for result in set(flow.results(tensor)) - after_window:
            after_window.add(result)
            pending.append(result)

    mixer = Mixer(window, results, set(), set(), set())
    pending = list(after_window)
    while pending:
        tensor = pending.pop()
        if tensor in layers:
            mixer.projections.add(tensor)
        elif tensor not in flow.producers:
            if tensor not in flow.input_names:
                mixer.constants.add(tensor)
        elif tensor not in mixer.tensors:
            mixer.tensors.add(tensor)
            pending.extend(flow.producers[tensor].inputs)
    return mixer
