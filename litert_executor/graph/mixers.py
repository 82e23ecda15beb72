"""Finds a hybrid's convolutions and recurrences in a signature that our converter wrote.

Such a mixer is all that lies between a layer's input projections and its output projection. It has no linear layer.
"""

from typing import NamedTuple

from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from litert_executor.bundle import contract
from litert_executor.graph.dataflow import Dataflow


class Mixer(NamedTuple):
    results: list[int]  # the inputs of its output projection. A prefill without logits may not need its last mixer's.
    tensors: set[int]  # that it computes, for the results or for a commit
    projections: set[int]  # the results of the linear layers that it reads
    constants: set[int]


def find_mixers(flow: Dataflow) -> list[Mixer]:
    """The mixers, in the order of their windows."""
    states = contract.states_among(flow.graph.ports("inputs"))
    return [_mixer_of(flow, state) for state in states if contract.is_window(flow.shape(state))]


def _mixer_of(flow: Dataflow, window: int) -> Mixer:
    results = []
    after_window = {window}
    pending = [window]
    while pending:
        tensor = pending.pop()
        for result in set(flow.results(tensor)) - after_window:
            if flow.kind(result) == Kind.FULLY_CONNECTED:
                results.append(tensor)
            else:
                after_window.add(result)
                pending.append(result)

    mixer = Mixer(results, set(), set(), set())
    pending = list(after_window)
    while pending:
        tensor = pending.pop()
        if flow.kind(tensor) == Kind.FULLY_CONNECTED:
            mixer.projections.add(tensor)
        elif tensor not in flow.producers:
            if tensor not in flow.input_names:
                mixer.constants.add(tensor)
        elif tensor not in mixer.tensors:
            mixer.tensors.add(tensor)
            pending.extend(flow.producers[tensor].inputs)
    return mixer
