"""A compiled .tflite graph, and its signatures with buffers bound once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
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

    def output_names(self) -> dict[str, list[str]]:
        """By signature."""
        return {name: ports["outputs"] for name, ports in self._model.get_signature_list().items()}

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {port: tuple(tensor["shape"]) for port, tensor in self._model.get_input_tensor_details(name).items()}

    def bind(self, name: str) -> Signature:
        model = self._model
        inputs = self._shared_buffers(name, model.get_input_tensor_details(name), model.create_input_buffer_by_name)
        outputs = self._shared_buffers(name, model.get_output_tensor_details(name), model.create_output_buffer_by_name)
        return Signature(model, name, inputs, outputs)

    def share_buffers_of(self, other: "Graph") -> None:
        """From now on, signatures of both graphs are bound to the same buffers."""
        self._buffers = other._buffers

    def _shared_buffers(self, name: str, details: Mapping[str, Any], create: Any) -> dict[str, Buffer]:
        buffers = {}
        for port, tensor in details.items():
            shape = tuple(tensor["shape"])
            if (port, shape) not in self._buffers:
                self._buffers[port, shape] = Buffer(create(name, port), shape, np.dtype(tensor["dtype"]))
            buffers[port] = self._buffers[port, shape]
        return buffers
