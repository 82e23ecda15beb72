"""A compiled .tflite graph, and its signatures with buffers bound once."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel

from drafters.errors import Error
from litert_executor.runtime import host_memory
from litert_executor.runtime.buffer import Buffer, buffer_of
from litert_executor.runtime.device import Device
from litert_executor.runtime.logs import quietly

IN_MEMORY = ":memory"  # XNNPACK's name for a weight cache that has no file
_NOT_COMPILED = {
    "cpu": "LiteRT could not compile a graph.",
    "gpu": "LiteRT could not put a graph on the GPU, and we do not fall back. It found no GPU with a working driver, "
    "or one that lacks an operation. Install the driver, or ask for 'cpu'.",
    "npu": "LiteRT could not put a graph on the NPU, and we do not fall back. Check the NPU's driver, and that the "
    "bundle was compiled for this chip with the SDK that is installed.",
}


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    _run: Callable[[], None]

    def run(self) -> None:
        self._run()


class Bindable(Protocol):
    """What an executor asks of a graph. Its signatures share each buffer that has the same name and shape in both."""

    def output_names(self) -> dict[str, list[str]]:
        """By signature."""

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]: ...

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        """Each of `groups` names tensors that the host would like to see `stacked`, if they have one shape."""

    def share_buffers_of(self, other: Any) -> None:
        """From now on, signatures of both graphs, which are of one class, are bound to the same buffers."""


class Graphs(Protocol):
    def __getitem__(self, section: str, /) -> Bindable: ...


class Graph:
    """A `Bindable` in LiteRT."""

    def __init__(self, device: Device, source: Path | bytes, weight_cache: str = "") -> None:
        """Without a `weight_cache`, XNNPACK packs a copy of the weights for each signature."""
        settings = {"environment": device.environment, "options": device.options(weight_cache)}
        log: list[bytes] = []
        try:
            with quietly(log if device.accelerator == "gpu" else None):
                if isinstance(source, bytes):
                    self._model = CompiledModel.from_buffer(source, **settings)
                else:
                    self._model = CompiledModel.from_file(str(source), **settings)
        except RuntimeError as error:
            raise Error(f"{_NOT_COMPILED[device.accelerator]} Run with --verbose to see its log.\n{error}") from error
        device.note_adapter(log)
        self._buffers: dict[tuple[str, tuple[int, ...], bool], tuple[Any, Buffer]] = {}  # each with its handle
        self._is_accelerated = device.accelerator != "cpu"

    def output_names(self) -> dict[str, list[str]]:
        return {name: ports["outputs"] for name, ports in self._model.get_signature_list().items()}

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {port: tuple(tensor["shape"]) for port, tensor in self._model.get_input_tensor_details(name).items()}

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        model, group_of = self._model, {port: group for group in groups for port in group}
        inputs = self._shared(name, model.get_input_tensor_details(name), model.create_input_buffer_by_name, group_of)
        outputs = self._shared(
            name, model.get_output_tensor_details(name), model.create_output_buffer_by_name, group_of
        )
        index = model.get_signature_index(name)
        order = model.get_signature_by_index(index)
        handles = [inputs[port][0] for port in order["inputs"]], [outputs[port][0] for port in order["outputs"]]

        def run() -> None:
            try:
                model.run_by_index(index, *handles)
            except RuntimeError as error:
                raise Error(f"LiteRT could not run {name} ({error}). Check that there is enough memory.") from error

        input_buffers, output_buffers = ({port: pair[1] for port, pair in side.items()} for side in (inputs, outputs))
        return Signature(name, input_buffers, output_buffers, run)

    def share_buffers_of(self, other: Self) -> None:
        self._buffers = other._buffers

    def _shared(
        self, name: str, details: Mapping[str, Any], create: Any, group_of: Mapping[str, Sequence[str]]
    ) -> dict[str, tuple[Any, Buffer]]:
        found = {}
        for port, tensor in details.items():
            # An accelerator takes host buffers for what it does not read, and fails on its own there.
            made = {port: create(name, port)} if self._is_accelerated else {}
            shape, on_host = tuple(tensor["shape"]), all(map(host_memory.host_address, made.values()))
            if (port, shape, on_host) not in self._buffers:
                made = made or {port: create(name, port)}
                group = [other for other in group_of.get(port, ()) if tuple(details[other]["shape"]) == shape]
                if (
                    group
                    and not self._is_accelerated
                    and (handles := host_memory.evenly_spaced(made[port], len(group)))
                ):
                    made = dict(zip(group, handles, strict=True))
                for member, handle in made.items():
                    self._buffers[member, shape, on_host] = handle, buffer_of(handle, shape, np.dtype(tensor["dtype"]))
            found[port] = self._buffers[port, shape, on_host]
        return found
