"""A compiled .tflite graph, and its signatures with buffers bound once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ai_edge_litert.compiled_model import CompiledModel

from drafters.errors import Error
from litert_executor.runtime.buffer import Buffer
from litert_executor.runtime.device import Device
from litert_executor.runtime.logs import quietly

IN_MEMORY = ":memory"  # XNNPACK's name for a weight cache that has no file


class Signature:
    def __init__(self, model: Any, name: str, inputs: dict[str, Buffer], outputs: dict[str, Buffer]) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self._model = model
        self._index = model.get_signature_index(name)
        order = model.get_signature_by_index(self._index)
        self._input_handles = [inputs[port].handle for port in order["inputs"]]
        self._output_handles = [outputs[port].handle for port in order["outputs"]]

    def run(self) -> None:
        try:
            self._model.run_by_index(self._index, self._input_handles, self._output_handles)
        except RuntimeError as error:
            raise Error(f"LiteRT could not run {self.name} ({error}). Check that there is enough memory.") from error


class Graph:
    """Signatures of one graph share each buffer that has the same name and shape in both, as the KV cache has."""

    def __init__(self, device: Device, source: Path | bytes, weight_cache: str = "") -> None:
        """Without a `weight_cache`, XNNPACK packs a copy of the weights for each signature."""
        settings = {"environment": device.environment, "options": device.options(weight_cache)}
        try:
            with quietly():
                if isinstance(source, bytes):
                    self._model = CompiledModel.from_buffer(source, **settings)
                else:
                    self._model = CompiledModel.from_file(str(source), **settings)
        except RuntimeError as error:
            raise Error(f"LiteRT could not compile a graph ({error}). Run with --verbose to see its log.") from error
        self._buffers: dict[tuple[str, tuple[int, ...]], Buffer] = {}

    def signature_names(self) -> list[str]:
        return list(self._model.get_signature_list())

    def shapes(self, name: str) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        """Of a signature's inputs, and of its outputs."""
        return _shapes(self._model.get_input_tensor_details(name)), _shapes(self._model.get_output_tensor_details(name))

    def bind(self, name: str) -> Signature:
        inputs, outputs = self.shapes(name)
        return Signature(
            self._model,
            name,
            self._shared_buffers(name, inputs, self._model.create_input_buffer_by_name),
            self._shared_buffers(name, outputs, self._model.create_output_buffer_by_name),
        )

    def _shared_buffers(self, name: str, shapes: Mapping[str, tuple[int, ...]], create: Any) -> dict[str, Buffer]:
        for port, shape in shapes.items():
            if (port, shape) not in self._buffers:
                self._buffers[port, shape] = Buffer(create(name, port))
        return {port: self._buffers[port, shape] for port, shape in shapes.items()}


def _shapes(details: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {port: tuple(tensor["shape"]) for port, tensor in details.items()}
