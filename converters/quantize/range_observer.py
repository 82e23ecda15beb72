"""A graph that notes, while it runs, how large each of its float tensors gets."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import NDArray

from converters.quantize.float16 import LARGEST
from converters.quantize.static import make_static, measured
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.graph import Graph, Signature
from litert_executor.bundle import contract
from litert_executor.errors import Error
from litert_executor.graph.editing import SignatureEditor, kind_of, text
from litert_executor.graph.writer import write_tflite

_OPERATOR, _PEAKS = schema.BuiltinOperator, "peaks"
# These give only values that they were given.
_MOVING = {_OPERATOR.RESHAPE, _OPERATOR.TRANSPOSE, _OPERATOR.SLICE, _OPERATOR.CONCATENATION, _OPERATOR.ABS}


class _Probes(NamedTuple):
    """The tensors that one signature measures."""

    places: list[str]  # where each lies, in words
    keys: list[tuple[str, int]]  # those that need a scale, each with its position among them
    peaks: NDArray[np.float32]  # so far


class WatchedGraph(Graph):
    def __init__(self, device: Device, path: Path, scales: Mapping[str, float], packed: str, section: str) -> None:
        """`scales` are those of the cache, if the main model is static already. `packed` is a weight cache."""
        model, self._section = flatbuffer_utils.read_model(path), section
        if scales:
            make_static(model, scales, products=False)
        graphs = {text(one.signatureKey): SignatureEditor(model, one) for one in model.signatureDefs}
        self._probes = {name: _add_probes(graph) for name, graph in graphs.items()}
        write_tflite(model, probed := path.with_suffix(".probed"))
        super().__init__(device, probed, packed)

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        signature, peaks = super().bind(name, groups), self._probes[name].peaks

        def run() -> None:
            signature.run()
            if not all(np.isfinite(buffer.fetch()).all() for buffer in signature.outputs.values()):
                raise Error(f"A tensor of {name} is not finite on the calibration prompts. Check the checkpoint.")
            np.maximum(peaks, signature.outputs[_PEAKS].fetch(), out=peaks)

        return dataclasses.replace(signature, _run=run)

    def peaks(self) -> dict[str, float]:
        """Each tensor's largest magnitude, by the keys that `measured` gives."""
        found: dict[str, float] = {}
        for probes in self._probes.values():
            for key, position in probes.keys:
                found[key] = max(found.get(key, 0.0), float(probes.peaks[position]))
        return found

    def overflow(self) -> str | None:
        """A sentence that names the first tensor that did not fit in float16."""
        for probes in self._probes.values():
            if len(beyond := np.flatnonzero(probes.peaks > LARGEST)):
                return (
                    f"In {'the main model' if self._section == contract.MAIN else 'the MTP drafter'}, {len(beyond)} "
                    f"float tensors leave the range of float16, ±{LARGEST:,.0f}. The first is "
                    f"{probes.places[beyond[0]]}, which reaches {probes.peaks[beyond[0]]:,.0f}."
                )
        return None


def _add_probes(graph: SignatureEditor) -> _Probes:
    """Gives the signature one more output, with the largest magnitude in each tensor that it computes or rounds."""
    inputs, keyed = graph.ports("inputs"), list(measured(graph))
    needed, places, peaks, layers = {index for _, index in keyed}, dict[int, str](), list[int](), 0

    def probe(index: int, place: str) -> None:
        shape, places[index] = list(graph.tensors[index].shape), place
        sizes = graph.run(_OPERATOR.ABS, [index], graph.tensor(shape))
        flat = graph.run(_OPERATOR.RESHAPE, [sizes, flattening], graph.tensor([int(np.prod(shape))]))
        peaks.append(graph.run(_OPERATOR.REDUCE_MAX, [flat, axis], graph.tensor([1]), schema.ReducerOptionsT(True)))

    flattening, axis = (graph.constant(np.array([value], np.int32)) for value in (-1, 0))
    operators, graph.subgraph.operators = graph.subgraph.operators, []
    for name in (name for name, index in inputs.items() if index in needed):
        probe(inputs[name], f"the input {name}")
    is_attending = False
    for operator in operators:  # each probe follows its tensor at once, whose memory is then free again
        graph.subgraph.operators.append(operator)
        kind, result = kind_of(graph.model, operator), operator.outputs[0]
        # A layer has a softmax for every few heads, with no product with weights between them.
        layers += kind == _OPERATOR.SOFTMAX and not is_attending
        is_attending = kind == _OPERATOR.SOFTMAX or (is_attending and kind != _OPERATOR.FULLY_CONNECTED)
        if result in needed or (kind not in _MOVING and graph.tensors[result].type == schema.TensorType.FLOAT32):
            where = f"after the softmax of layer {layers - 1}" if layers else "before the first softmax"
            probe(
                result, f"the result of a {flatbuffer_utils.opcode_to_name(graph.model, operator.opcodeIndex)} {where}"
            )
    joined = graph.run(_OPERATOR.CONCATENATION, peaks, graph.tensor([len(peaks)]), schema.ConcatenationOptionsT())
    graph.add_port("outputs", _PEAKS, joined)
    positions = {index: position for position, index in enumerate(places)}
    keys = [(key, positions[index]) for key, index in keyed]
    return _Probes(list(places.values()), keys, np.zeros(len(places), np.float32))
