"""A .tflite graph loaded into LiteRT, and its signatures, each bound once to its buffers."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from litert_executor.backends.chips import STAND_IN
from litert_executor.backends.litert import c_api, dispatch, host_memory
from litert_executor.backends.litert.buffer import Buffer, buffer_of
from litert_executor.backends.litert.c_api import IS_LITERT_2_3, Handle, TensorType
from litert_executor.backends.litert.device import Device
from litert_executor.bundle import contract, cpu_layout
from litert_executor.errors import AcceleratorError, Error

IN_MEMORY = ":memory"  # XNNPACK's name for a weight cache that has no file
# LiteRT 2.4 may hand a graph to the driver only when it first runs, so a run can fail for the same reasons as a load.
_NPU_ADVICE = "Check the NPU's driver, and that the bundle was compiled for this chip with the SDK that is installed."
_LOAD_FAILURES = {
    "cpu": "LiteRT could not load a graph. Check that there is enough memory.",
    "gpu": "LiteRT could not put a graph on the GPU, and we do not fall back. It found no GPU with a working driver, "
    "or one that lacks an operation. Install the driver, or ask for 'cpu'.",
    "npu": f"LiteRT could not put a graph on the NPU, and we do not fall back. {_NPU_ADVICE}",
}
_MASKED_SHARE = 0.7  # of the type's lowest number, as in LiteRT-LM, since a graph may add a mask of its own


@dataclasses.dataclass(frozen=True)
class Signature:
    """One entry point of a graph. Write its `inputs`, `run` it, and read its `outputs`."""

    name: str
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    _run: Callable[[], None]

    def run(self) -> None:
        self._run()


class Bindable(Protocol):
    """What an executor needs of a graph. Its signatures share each buffer that has the same name, shape and type."""

    def output_names(self) -> dict[str, list[str]]:
        """Each signature's outputs."""

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]: ...

    def prepare(self, names: Collection[str] = ()) -> None:
        """Compiles the signatures that will be bound, or by default all. Only the first call has an effect."""

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        """Gives a signature its buffers.

        Where it can, it lays out the ports of each of `groups` that have one shape so that they can be `stacked`.
        """

    def share_buffers_of(self, other: Any) -> None:
        """Binds the signatures of both graphs, which are of one class, to the same buffers from now on."""


class Graphs(Protocol):
    """A model's graphs, by section."""

    def __getitem__(self, section: str, /) -> Bindable: ...


class _Port(NamedTuple):
    """All that two signatures' ports must have in common to share a buffer."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_on_host: bool  # an accelerator wants a host buffer for a port that it does not read, and fails on its own there
    padded_shape: tuple[int, ...]


class _BoundPort(NamedTuple):
    handle: Handle  # LiteRT's view of the buffer
    buffer: Buffer  # the host's


class Graph:
    """A `Bindable` in LiteRT. It releases the GIL while it loads or runs.

    In its private methods, `side` is "Input" or "Output", as in the names of LiteRT's functions.
    """

    def __init__(self, device: Device, source: Path | bytes | memoryview, weight_cache: str = "") -> None:
        """Without a `weight_cache`, XNNPACK packs a copy of the weights for each signature."""
        self._device = device
        self._accelerator = "cpu" if device.on_cpu else device.accelerator
        self._weight_cache = weight_cache
        self._compiled: Handle | None = None
        self._prepared: list[str] = []  # the signatures that were compiled
        self._buffers: dict[_Port, _BoundPort] = {}
        self._ports: dict[tuple[str, str], dict[str, TensorType]] = {}  # by signature and side
        with self._explaining_failure():
            self._load(source)
        count = c_api.get_size("GetNumModelSignatures", self._model)
        signatures = [c_api.get("GetModelSignature", self._model, ctypes.c_size_t(index)) for index in range(count)]
        self._signatures = {c_api.get_text("GetSignatureKey", signature): signature for signature in signatures}

    def output_names(self) -> dict[str, list[str]]:
        return {name: list(self._side(name, "Output")) for name in self._signatures}

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {port: tensor.shape for port, tensor in self._side(name, "Input").items()}

    def metadata(self, key: str) -> bytes:
        address = ctypes.c_void_p()
        size = c_api.get_size("GetModelMetadata", self._model, key.encode(), ctypes.byref(address))
        return ctypes.string_at(address, size)

    def prepare(self, names: Collection[str] = ()) -> None:
        if not self._compiled:
            self._prepared = list(names or self._signatures)
            with self._explaining_failure():
                self._compile(self._prepared)

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        self.prepare()
        if name not in self._prepared:
            raise Error(f"The signature {name} was left out when its graph was prepared, so it cannot run.")
        group_of = {port: group for group in groups for port in group}
        inputs = self._bind_side(name, "Input", group_of)
        outputs = self._bind_side(name, "Output", group_of)
        handles = [[bound.handle for bound in side.values()] for side in (inputs, outputs)]
        arguments = self._run_arguments(name, handles)
        # `run` must not refer to `self`: that cycle would keep a closed model until the garbage collector runs.
        run_model = c_api.function("RunCompiledModel")
        accelerator = self._device.accelerator
        advice = _NPU_ADVICE if self._accelerator == "npu" else "Check that there is enough memory."

        def run(keep_alive: object = handles) -> None:  # `arguments` has only the buffers' addresses
            status = run_model(*arguments)
            if status:
                raise AcceleratorError(
                    f"LiteRT could not run {name} (status {status}). {advice}", accelerator=accelerator
                )

        return Signature(
            name,
            {port: bound.buffer for port, bound in inputs.items()},
            {port: bound.buffer for port, bound in outputs.items()},
            run,
        )

    def share_buffers_of(self, other: Self) -> None:
        self._buffers = other._buffers

    def add_operations(self, options: Handle) -> object:
        """A subclass registers its custom operations here, and returns an object that must outlive them."""

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except c_api.CallError as error:
            raise AcceleratorError(
                f"{_LOAD_FAILURES[self._accelerator]} Run with --verbose to see its log.\n{error}",
                accelerator=self._device.accelerator,
            ) from error

    def _load(self, source: Path | bytes | memoryview) -> None:
        self._environment = self._device.environment_handle()
        if isinstance(source, bytes):
            aligned = mmap.mmap(-1, len(source))
            aligned.write(source)
            source = memoryview(aligned)
        content = None
        if isinstance(source, memoryview):
            content = (ctypes.c_byte * len(source)).from_buffer(source)
            pointer = c_api.get("CreateModelFromBuffer", self._environment, content, ctypes.c_size_t(len(source)))
        else:
            pointer = c_api.get("CreateModelFromFile", self._environment, c_api.path_bytes(source))
        self._model = Handle("Model", pointer, self._environment, content)

    def _compile(self, names: list[str]) -> None:
        chip = self._device.chip
        if chip:
            dispatch.check_process(chip.vendor)
        options = self._device.compile_options(self._weight_cache, names)
        operations = self.add_operations(options)
        pointer = c_api.get("CreateCompiledModel", self._environment, self._model, options)
        self._compiled = Handle("CompiledModel", pointer, self._model, options, operations)
        if chip and chip.name == STAND_IN and not IS_LITERT_2_3:
            self._run_on_host_buffers(names[0])

    def _run_on_host_buffers(self, name: str) -> None:
        """Runs a signature on zeros, with no buffer of the accelerator's.

        Intel's dispatch library in LiteRT 2.4 learns its device at the first run, and until then allocates on the NPU.
        """
        handles = [list(map(_host_buffer, self._side(name, side).values())) for side in ("Input", "Output")]
        c_api.call("RunCompiledModel", *self._run_arguments(name, handles))

    def _run_arguments(self, name: str, sides: Iterable[Sequence[Handle]]) -> list[object]:
        """The arguments of LiteRtRunCompiledModel. `sides` has the inputs' buffers, and then the outputs'."""
        arguments: list[object] = [self._compiled, self._index(name)]
        for handles in sides:
            addresses = (ctypes.c_void_p * len(handles))(*(handle.address for handle in handles))
            arguments += [ctypes.c_size_t(len(handles)), addresses]
        return arguments

    def _index(self, name: str) -> ctypes.c_size_t:
        return ctypes.c_size_t(list(self._signatures).index(name))

    def _side(self, name: str, side: str) -> dict[str, TensorType]:
        """The types of a signature's inputs or outputs, in LiteRT's order."""
        if (name, side) not in self._ports:
            signature = self._signatures[name]
            ports = {}
            for index in map(ctypes.c_size_t, range(c_api.get_size(f"GetNumSignature{side}s", signature))):
                tensor = c_api.get(f"GetSignature{side}TensorByIndex", signature, index)
                port = c_api.get_text(f"GetSignature{side}Name", signature, index)
                ports[port] = c_api.get("GetRankedTensorType", tensor, kind=TensorType)
            self._ports[name, side] = ports
        return self._ports[name, side]

    def _bind_side(self, name: str, side: str, group_of: Mapping[str, Sequence[str]]) -> dict[str, _BoundPort]:
        """The buffers of a signature's inputs or outputs. It allocates only those that no other signature has."""
        tensors = self._side(name, side)
        bound = {}
        for index, (port_name, tensor) in enumerate(tensors.items()):
            get_requirements = functools.partial(self._requirements, name, side, index)
            port = self._describe(port_name, tensor, get_requirements)
            if port not in self._buffers:
                self._check_cache_is_one_buffer(port, name)
                handles = {port_name: self._new_buffer(name, tensor, get_requirements())}
                alike = [other for other in group_of.get(port_name, ()) if tensors[other].shape == port.shape]
                group = [other for other in alike if port._replace(name=other) not in self._buffers]
                if group and self._accelerator == "cpu":
                    size = c_api.get_size("GetTensorBufferSize", handles[port_name])
                    handles = dict(zip(group, host_memory.evenly_spaced(tensor, size, len(group)), strict=True))
                for member, handle in handles.items():
                    buffer = buffer_of(handle, port.shape, port.dtype, port.padded_shape)
                    self._buffers[port._replace(name=member)] = _BoundPort(handle, buffer)
            bound[port_name] = self._buffers[port]
        return bound

    def _describe(self, name: str, tensor: TensorType, get_requirements: Callable[[], ctypes.c_void_p]) -> _Port:
        shape = tensor.shape
        is_on_host = self._accelerator == "cpu" or dispatch.wants_host_memory(get_requirements())
        chip = None if is_on_host else self._device.chip
        padded_shape = dispatch.padded_shape(get_requirements(), tensor, chip.vendor, name) if chip else shape
        return _Port(name, shape, tensor.dtype, is_on_host, padded_shape)

    def _check_cache_is_one_buffer(self, new: _Port, signature: str) -> None:
        """Refuses a second buffer for a KV cache on the device, since the host writes each row to only one."""
        if new.is_on_host or not contract.is_cache(new.name):
            return
        for old in self._buffers:
            if old == new._replace(padded_shape=old.padded_shape):
                raise AcceleratorError(
                    f"The NPU pads {new.name} to {list(new.padded_shape)} in {signature}, and to "
                    f"{list(old.padded_shape)} in another signature, so they cannot share one KV cache. Convert the "
                    "model with a --context and --cache-sizes that need no padding, such as multiples of 128.",
                    accelerator=self._device.accelerator,
                )

    def _requirements(self, name: str, side: str, index: int) -> ctypes.c_void_p:
        """What a port asks of its buffer. The compiled model owns the result."""
        function = f"GetCompiledModel{side}BufferRequirements"
        with self._explaining_failure():
            return c_api.get(function, self._compiled, self._index(name), ctypes.c_size_t(index))

    def _new_buffer(self, name: str, tensor: TensorType, requirements: ctypes.c_void_p) -> Handle:
        try:
            pointer = c_api.get(
                "CreateManagedTensorBufferFromRequirements", self._environment, ctypes.byref(tensor), requirements
            )
        except c_api.CallError as error:
            raise AcceleratorError(
                f"LiteRT could not make a buffer for {name} ({error}). Check the free memory.",
                accelerator=self._device.accelerator,
            ) from error
        return Handle("TensorBuffer", pointer, self._environment)


def _host_buffer(tensor: TensorType) -> Handle:
    size = math.prod(tensor.shape) * tensor.dtype.itemsize
    return host_memory.evenly_spaced(tensor, size, 1)[0]


def place_chain(inputs: Mapping[str, Buffer], start: int, rows: int, window: int | None) -> None:
    """Writes the positions, masks and parameters of the CPU/GPU layout, for a chain of rows from position `start` on.

    In a local mask, a row sees `window` positions before its own.
    """
    end = start + rows
    positions = np.arange(start, end)
    if contract.INPUT_POS in inputs:
        inputs[contract.INPUT_POS].write(positions.reshape(inputs[contract.INPUT_POS].shape))
    if cpu_layout.PARAMETERS in inputs:
        with inputs[cpu_layout.PARAMETERS].editing() as parameters:
            parameters.flat[:3] = (start, end, end)
    for name in inputs.keys() & contract.MASKS:
        buffer = inputs[name]
        visible = visible_slots(positions, buffer.shape[-1], window if name == contract.LOCAL_MASK else None)
        mask = visible if buffer.dtype == bool else np.where(visible, 0, _MASKED_SHARE * np.finfo(buffer.dtype).min)
        buffer.write(mask.reshape(buffer.shape))


def visible_slots(positions: ArrayLike, slots: int, window: int | None) -> NDArray[np.bool]:
    """What each position sees, [positions, slots], where a token lies in the slot of its position, modulo the slots."""
    own = np.reshape(positions, (-1, 1))
    distances = (own - np.arange(slots)) % slots
    return distances <= (own if window is None else np.minimum(own, window))
