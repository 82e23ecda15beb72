"""Runs compiled signatures on Qualcomm's Hexagon emulator.

LiteRT's wheel has no Qualcomm dispatch library, so onnxruntime hands each context binary to the vendor's library.
"""

import functools
import importlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime_qnn
from numpy.typing import NDArray

from litert_executor.backends.litert.buffer import Buffer, HostBuffer
from litert_executor.backends.litert.device import EMULATOR, default_variable
from litert_executor.backends.litert.graph import Signature
from litert_executor.backends.qualcomm.compiler import Piece, pieces_of
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.conformance import Port
from litert_executor.errors import AcceleratorError
from litert_executor.graph import outline
from litert_executor.graph.editing import SignatureEditor, read_signatures, text

_Arrays = Mapping[str, NDArray[Any]]
_DOMAIN = "com.microsoft"
_ONLY_ERRORS = 3  # onnxruntime's log severity
_MAX_LOADED_BYTES = 600e6  # of one graph's binaries. With about a gigabyte of them, the emulator fails to allocate.


class EmulatedGraph:
    """A `Bindable` whose signatures consist of compiled pieces alone. They are loaded when they run."""

    def __init__(self, bundle: Bundle, section: str) -> None:
        self._content = memoryview(bundle.read(section))
        self._ports = outline.signature_ports(bundle, section)
        model = read_signatures(self._content)
        self._graphs = {
            text(signature.signatureKey): SignatureEditor(model, signature) for signature in model.signatureDefs
        }
        self._buffers: dict[tuple[str, tuple[int, ...]], HostBuffer] = {}
        self._sessions = _Sessions(self._content)

    def output_names(self) -> dict[str, list[str]]:
        return {name: list(ports.outputs) for name, ports in self._ports.items()}

    def input_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return dict(self._ports[name].input_shapes())

    def prepare(self, names: Collection[str] = ()) -> None:
        pass

    def share_buffers_of(self, other: Self) -> None:
        self._buffers = other._buffers

    def bind(self, name: str, groups: Iterable[Sequence[str]] = ()) -> Signature:
        graph = self._graphs[name]
        inputs = self._buffers_for(self._ports[name].inputs)
        outputs = self._buffers_for(self._ports[name].outputs)
        arrays = {tensor: inputs[port].fetch() for port, tensor in graph.ports("inputs").items()}
        arrays |= {tensor: outputs[port].fetch() for port, tensor in graph.ports("outputs").items()}
        steps = [self._step(graph, piece, arrays) for piece in pieces_of(graph.model, graph.signature)]

        def run() -> None:
            try:
                for step in steps:
                    step()
            except Exception as error:  # onnxruntime's exceptions have no base class of their own
                raise AcceleratorError(
                    f"The emulator could not run {name}. Check that there is enough memory, and compile the bundle "
                    f"with an SDK no newer than the [qualcomm] extra's.\n{error}",
                    accelerator=EMULATOR,
                ) from None

        return Signature(name, inputs, outputs, run)

    def _step(self, graph: SignatureEditor, piece: Piece, arrays: dict[int, NDArray[Any]]) -> Callable[[], None]:
        """A function that runs one piece on `arrays`, by tensor. Those that only later pieces read are added here."""
        for index in piece.outputs - arrays.keys():
            arrays[index] = np.zeros(graph.tensors[index].shape, outline.type_name(graph.tensors[index].type))
        # The binary names its tensors as the graph does, but with only the characters of an identifier.
        inputs, outputs = (
            {re.sub(r"\W+", "_", text(graph.tensors[index].name)): arrays[index] for index in indices}
            for indices in (piece.inputs, piece.outputs)
        )
        session = functools.partial(self._sessions.get, piece, inputs, outputs)

        def run() -> None:
            for array, result in zip(outputs.values(), session().run(list(outputs), inputs), strict=True):
                array[...] = result

        return run

    def _buffers_for(self, ports: Mapping[str, Port]) -> dict[str, Buffer]:
        return {
            name: self._buffers.setdefault((name, port.shape), HostBuffer(np.zeros(port.shape, port.type)))
            for name, port in ports.items()
        }


class _Sessions:
    """The pieces of one graph that are loaded into the emulator."""

    def __init__(self, content: memoryview) -> None:
        self._content = content
        self._loaded: dict[tuple[str, int, int], Any] = {}  # by name, offset and size; the least recently used first

    def get(self, piece: Piece, inputs: _Arrays, outputs: _Arrays) -> Any:
        binary = self._content[piece.binary]
        key = piece.name, piece.binary.start, len(binary)
        if key in self._loaded:
            self._loaded[key] = self._loaded.pop(key)
            return self._loaded[key]
        while self._loaded and sum(size for _, _, size in self._loaded) + len(binary) > _MAX_LOADED_BYTES:
            del self._loaded[next(iter(self._loaded))]
        self._loaded[key] = _session(piece.name, binary, inputs, outputs)
        return self._loaded[key]


def _session(graph: str, binary: memoryview, inputs: _Arrays, outputs: _Arrays) -> Any:
    """An onnxruntime session for a model of one node, which stands for the binary's `graph`."""
    context: dict[str, Any] = {"source": "QNN", "main_context": 1, "embed_mode": 1, "ep_cache_context": bytes(binary)}
    node = onnx.helper.make_node("EPContext", list(inputs), list(outputs), graph, domain=_DOMAIN, **context)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(_DOMAIN, 1)]
    onnx_graph = onnx.helper.make_graph([node], graph, _value_infos(inputs), _value_infos(outputs))
    model = onnx.helper.make_model(onnx_graph, ir_version=10, opset_imports=opsets)

    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_ERRORS
    options.intra_op_num_threads = 1
    options.add_provider_for_devices(_devices(onnxruntime), {"backend_path": onnxruntime_qnn.get_qnn_htp_path()})
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def _value_infos(arrays: _Arrays) -> list[Any]:
    return [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]


@functools.cache
def _onnxruntime() -> Any:
    """Imports onnxruntime with Qualcomm's provider, and without the telemetry that it would otherwise start."""
    with default_variable("ORT_DISABLE_TELEMETRY", "1"):
        onnxruntime = importlib.import_module("onnxruntime")
        if not _devices(onnxruntime):
            onnxruntime.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
    return onnxruntime


def _devices(onnxruntime: Any) -> list[Any]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.EP_NAME]
