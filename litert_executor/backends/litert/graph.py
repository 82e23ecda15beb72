"""A .tflite graph in LiteRT, and its signatures with buffers bound once."""

import ctypes
import dataclasses
import functools
import math
import mmap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from litert_executor.backends.litert import c_api, host_memory
from litert_executor.backends.litert.buffer import Buffer, buffer_of
from litert_executor.backends.litert.c_api import IS_LITERT_2_3, Handle, TensorType
from litert_executor.backends.litert.device import Device
from litert_executor.backends.litert.environment import compile_options, environment_handle
from litert_executor.backends.litert.logs import compile_quietly
from litert_executor.errors import AcceleratorError

IN_MEMORY = ":memory"  # XNNPACK's name for a weight cache that has no file
# LiteRT 2.4 may hand a graph to the driver only when it first runs.
_NPU_ADVICE = "Check the NPU's driver, and that the bundle was compiled for this chip with the SDK that is installed."
_NOT_COMPILED = {
    "cpu": "LiteRT could not load a graph. Check that there is enough memory.",
    "gpu": "LiteRT could not put a graph on the GPU, and we do not fall back. It found no GPU with a working driver, "
    "or one that lacks an operation. Install the driver, or ask for 'cpu'.",
    "npu": f"LiteRT could not put a graph on the NPU, and we do not fall back. {_NPU_ADVICE}",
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
    """What an executor asks of a graph. Its signatures share each buffer that has the same name, shape and type."""

    def output_names(self) -> dict[str, list[str]]:
        """Each signature's outputs."""

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]: ...

    def prepare(self, names: Collection[str] = ()) -> None:
        """Says which signatures will be bound, if not all, so that none other takes time. Only one call counts."""

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        """Gives a signature its buffers.

        Each of `groups` names tensors that the host would like to see `stacked`, if they have one shape.
        """

    def share_buffers_of(self, other: Any) -> None:
        """Binds the signatures of both graphs, which are of one class, to the same buffers from now on."""


class Graphs(Protocol):
    def __getitem__(self, section: str, /) -> Bindable: ...


class Graph:
    """A `Bindable` in LiteRT. Other threads go on while it loads or runs."""

    def __init__(self, device: Device, source: Path | bytes | memoryview, weight_cache: str = "") -> None:
        """Without a `weight_cache`, XNNPACK packs a copy of the weights for each signature."""
        self._device, self._weight_cache, self._compiled = device, weight_cache, list[Handle]()
        self._accelerator = "cpu" if device.on_cpu else device.accelerator
        self._buffers: dict[tuple[object, ...], tuple[Handle, Buffer]] = {}
        self._explained(functools.partial(self._load, source))
        count = c_api.get("GetNumModelSignatures", self._model, kind=ctypes.c_size_t).value
        found = [c_api.get("GetModelSignature", self._model, ctypes.c_size_t(index)) for index in range(count)]
        self._signatures = {_text("GetSignatureKey", signature): signature for signature in found}
        self._ports: dict[tuple[str, str], dict[str, TensorType]] = {}

    def output_names(self) -> dict[str, list[str]]:
        return {name: list(self._side(name, "Output")) for name in self._signatures}

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {port: tensor.shape for port, tensor in self._side(name, "Input").items()}

    def metadata(self, key: str) -> bytes:
        address = ctypes.c_void_p()
        size = c_api.get("GetModelMetadata", self._model, key.encode(), ctypes.byref(address), kind=ctypes.c_size_t)
        return ctypes.string_at(address, size.value)

    def prepare(self, names: Collection[str] = ()) -> None:
        """Compiles these signatures, or all of them."""
        if not self._compiled:
            self._explained(functools.partial(self._compile, list(names or self._signatures)))

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        self.prepare()
        group_of = {port: group for group in groups for port in group}
        sides = [self._shared(name, side, group_of) for side in ("Input", "Output")]
        arguments = self._run_arguments(name, [[handle for handle, _ in side.values()] for side in sides])
        advice = _NPU_ADVICE if self._accelerator == "npu" else "Check that there is enough memory."
        # `run` must not hold `self`: that cycle would keep a closed model until the garbage collector comes.
        run_model, accelerator = c_api.function("RunCompiledModel"), self._device.accelerator

        def run(buffers: object = sides) -> None:  # they must last as long as their addresses
            if status := run_model(*arguments):
                raise AcceleratorError(
                    f"LiteRT could not run {name} (status {status}). {advice}",
                    accelerator=accelerator,
                )

        inputs, outputs = ({port: buffer for port, (_, buffer) in side.items()} for side in sides)
        return Signature(name, inputs, outputs, run)

    def share_buffers_of(self, other: Self) -> None:
        self._buffers = other._buffers

    def add_operations(self, options: Handle) -> object:
        """A subclass registers its custom operations here, and returns what they need to last."""

    def _explained(self, step: Callable[[], None]) -> None:
        try:
            step()
        except c_api.CallError as error:
            raise AcceleratorError(
                f"{_NOT_COMPILED[self._accelerator]} Run with --verbose to see its log.\n{error}",
                accelerator=self._device.accelerator,
            ) from error

    def _load(self, source: Path | bytes | memoryview) -> None:
        self._environment = environment_handle(self._device.environment, self._device.accelerator)
        if isinstance(source, bytes):
            (aligned := mmap.mmap(-1, len(source))).write(source)
            source = memoryview(aligned)
        if isinstance(source, memoryview):
            content: object = (ctypes.c_byte * len(source)).from_buffer(source)
            pointer = c_api.get("CreateModelFromBuffer", self._environment, content, ctypes.c_size_t(len(source)))
        else:
            content, pointer = None, c_api.get("CreateModelFromFile", self._environment, bytes(source))
        self._model = Handle("Model", pointer, self._environment, content)

    def _compile(self, names: list[str]) -> None:
        options = compile_options(self._device.hardware(), self._device.threads, self._weight_cache, names)
        operations = self.add_operations(options)
        pointer = compile_quietly(self._accelerator, self._environment, self._model, options)
        self._compiled.append(Handle("CompiledModel", pointer, self._model, options, operations))
        if self._device.is_stand_in and self._accelerator == "npu" and not IS_LITERT_2_3:
            self._run_on_host_buffers(names[0])

    def _run_on_host_buffers(self, name: str) -> None:
        """Runs a signature on zeros, with no buffer of the accelerator's.

        Intel's dispatch library in LiteRT 2.4 learns its device at the first run, and until then allocates on the NPU.
        """
        sides = [[_host_buffer(tensor) for tensor in self._side(name, side).values()] for side in ("Input", "Output")]
        c_api.call("RunCompiledModel", *self._run_arguments(name, sides))

    def _run_arguments(self, name: str, sides: Iterable[Sequence[Handle]]) -> list[object]:
        """For LiteRtRunCompiledModel. `sides` are the buffers of the inputs and those of the outputs."""
        arguments: list[object] = [*self._compiled, self._index(name)]
        for handles in sides:
            addresses = [handle.address for handle in handles]
            arguments += ctypes.c_size_t(len(handles)), (ctypes.c_void_p * len(handles))(*addresses)
        return arguments

    def _index(self, name: str) -> ctypes.c_size_t:
        return ctypes.c_size_t(list(self._signatures).index(name))

    def _side(self, name: str, side: str) -> dict[str, TensorType]:
        """A signature's ports in LiteRT's order. `side` is "Input" or "Output"."""
        if (name, side) not in self._ports:
            signature, ports = self._signatures[name], {}
            count = c_api.get(f"GetNumSignature{side}s", signature, kind=ctypes.c_size_t).value
            for index in map(ctypes.c_size_t, range(count)):
                tensor = c_api.get(f"GetSignature{side}TensorByIndex", signature, index)
                port = _text(f"GetSignature{side}Name", signature, index)
                ports[port] = c_api.get("GetRankedTensorType", tensor, kind=TensorType)
            self._ports[name, side] = ports
        return self._ports[name, side]

    def _shared(self, name: str, side: str, group_of: Mapping[str, Sequence[str]]) -> dict[str, tuple[Handle, Buffer]]:
        tensors, found, is_accelerated = self._side(name, side), {}, self._accelerator != "cpu"
        for index, (port, tensor) in enumerate(tensors.items()):
            # An accelerator takes host buffers for what it does not read, and fails on its own there.
            made = {port: self._new_buffer(name, side, index, tensor)} if is_accelerated else {}
            shape, on_host = tensor.shape, all(map(host_memory.host_address, made.values()))
            kind = shape, tensor.dtype, on_host
            if (port, *kind) not in self._buffers:
                made = made or {port: self._new_buffer(name, side, index, tensor)}
                group = [other for other in group_of.get(port, ()) if tensors[other].shape == shape]
                if group and not is_accelerated:
                    size = c_api.get("GetTensorBufferSize", made[port], kind=ctypes.c_size_t).value
                    made = dict(zip(group, host_memory.evenly_spaced(tensor, size, len(group)), strict=True))
                for member, handle in made.items():
                    self._buffers[member, *kind] = handle, buffer_of(handle, shape, tensor.dtype)
            found[port] = self._buffers[port, *kind]
        return found

    def _new_buffer(self, name: str, side: str, index: int, tensor: TensorType) -> Handle:
        place = self._index(name), ctypes.c_size_t(index)
        try:
            wanted = c_api.get(f"GetCompiledModel{side}BufferRequirements", *self._compiled, *place)
            made = "CreateManagedTensorBufferFromRequirements", self._environment, ctypes.byref(tensor), wanted
            return Handle("TensorBuffer", c_api.get(*made), self._environment)
        except c_api.CallError as error:
            raise AcceleratorError(
                f"LiteRT could not make a buffer for {name} ({error}). Check the free memory.",
                accelerator=self._device.accelerator,
            ) from error


def _host_buffer(tensor: TensorType) -> Handle:
    size = math.prod(tensor.shape) * tensor.dtype.itemsize
    return host_memory.evenly_spaced(tensor, size, 1)[0]


def _text(name: str, *arguments: object) -> str:
    return c_api.get(name, *arguments, kind=ctypes.c_char_p).value.decode()
