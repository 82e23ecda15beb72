"""A dispatch library that asks for what a vendor's does, and runs each graph in LiteRT's own interpreter.

The real LiteRT loads it. Its memory is as unforgiving as a chip's may be: the host sees only a copy, only while it
holds the lock, and gets garbage where it has asked just to write. LiteRT keeps one dispatch library for each process,
so this runs as a program:

    python -m tests.backends.fake_chip LIBRARY BEHAVIOUR COMMAND ... [--then COMMAND ...]
"""

import ctypes
import itertools
import json
import math
import os
import subprocess
import sys
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from converters.packing import partitioning
from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import TensorType
from litert_executor.cli.main import main
from litert_executor.graph.editing import SignatureEditor, read_signatures, text
from tests import surgery

OPTIONS_LINE = "The fake chip got"
_HOST_MEMORY, _DEVICE_MEMORY = 1, 100  # LiteRtTensorBufferType
_READ, _WRITE = 0, 1  # LiteRtTensorBufferLockMode
_FAILURE, _UNSUPPORTED = 3, 5  # LiteRtStatus
_BASIC_INTERFACE, _HANDLERS_INTERFACE = 0, 3  # LiteRtDispatchInterfaceId
_NO_TAG = 255  # LiteRtEnvOptionTag
_PAGE = 4096
_GARBAGE = 0xFF  # NaN, in a float


def build_library(folder, vendor):
    library = folder / f"libLiteRtDispatch_{vendor}.so"
    source = Path(__file__).with_name("fake_dispatch.c")
    subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def compiled(source, folder, soc):
    """A bundle in which each signature of the main model and the drafter is one piece, whose binary is its graph."""

    def compile_graphs(graphs):
        for section in graphs.keys() & {surgery.MAIN, surgery.DRAFTER}:
            _compile_graph(graphs[section])

    return surgery.changed(source, folder, compile_graphs, soc=soc)


def _compile_graph(path):
    binary = memoryview(path.read_bytes())
    model = read_signatures(binary)
    model.operatorCodes = [schema.OperatorCodeT(32, "DISPATCH_OP", 1, schema.BuiltinOperator.CUSTOM)]
    pieces = []
    for signature in model.signatureDefs:
        graph = SignatureEditor(model, signature)
        read = {tensor for operator in graph.subgraph.operators for tensor in operator.inputs}
        inputs = {name: index for name, index in graph.ports("inputs").items() if index in read}  # as compilers do
        outputs = graph.ports("outputs")
        operator = schema.OperatorT(0, list(inputs.values()), list(outputs.values()))
        graph.subgraph.operators = [operator]
        name = json.dumps([text(signature.signatureKey), list(inputs), list(outputs)])
        pieces.append(partitioning._Piece(operator, (path, 0), name))
    partitioning._write_with_binaries(model, pieces, {(path, 0): binary}, path)


def _rounded_up(size, step):
    return -(-size // step) * step


class Qualcomm:
    """Dense buffers in the device's memory."""

    name = b"Qualcomm"

    def memory(self, port):
        return _DEVICE_MEMORY

    def padded(self, shape, signature):
        return shape

    def size_and_strides(self, tensor, padded):
        return math.prod(padded) * tensor.dtype.itemsize, []


class Aligned(Qualcomm):
    """Reads all but the KV cache from the host's memory, where a buffer must start on a page."""

    def memory(self, port):
        return _DEVICE_MEMORY if port.startswith("kv_cache") else _HOST_MEMORY


class Google(Qualcomm):
    """Dense buffers, with spare bytes at the end."""

    name = b"Google"

    def size_and_strides(self, tensor, padded):
        return _rounded_up(math.prod(padded) * tensor.dtype.itemsize + 1, 64), []


class MediaTek(Qualcomm):
    """Pads dimensions. The strides are 1 and then all of those but the last, and are left out if that says nothing."""

    name = b"MediaTek"

    def padded(self, shape, signature):
        return tuple(size if size == 1 else _rounded_up(size, 3) for size in shape)

    def size_and_strides(self, tensor, padded):
        strides = [] if padded[:-1] == tensor.shape[:-1] else [1, *padded[:-1]]
        return math.prod(padded) * tensor.dtype.itemsize, strides


class PadsBySignature(MediaTek):
    def padded(self, shape, signature):
        return shape if signature == "decode" else super().padded(shape, signature)


class HalfSized(MediaTek):
    """Asks for two bytes for each float32, as LiteRT's own source warns that MediaTek's library can."""

    def size_and_strides(self, tensor, padded):
        return math.prod(tensor.shape) * 2, []


class Strided(MediaTek):
    """Gives strides, which only MediaTek's library is known to do."""

    name = b"Qualcomm"


class _Memory:
    def __init__(self, size):
        self.on_device = np.full(size, _GARBAGE, np.uint8)
        self.on_host = self.on_device.copy()
        self.lock = None
        self.info = (c_void_p * 2)(id(self), id(self))  # an HwMemoryInfo


class _Piece:
    def __init__(self, runner, signature, input_names, output_names):
        self.runner = runner
        self.signature = signature
        self.names = {"inputs": input_names, "outputs": output_names}
        self.buffers = {"inputs": {}, "outputs": {}}  # by index


def _header(structure):
    return (c_uint16 * 4)(ctypes.sizeof(structure), 1, 0, 0)


class _Interface(ctypes.Structure):
    """A LiteRtDispatchInterface."""

    _fields_ = (("header", c_uint16 * 4), ("functions", c_void_p * 32))


class _Handlers(ctypes.Structure):
    """A LiteRtCustomTensorBufferHandlersDef."""

    _fields_ = (
        ("header", c_uint16 * 4),
        ("functions", c_void_p * 6),
        ("tags", c_int * 2),
        ("count", c_size_t),
        ("types", c_int * 16),
    )


class _Api(ctypes.Structure):
    """A LiteRtDispatchApi."""

    _fields_ = (
        ("header", c_uint16 * 4),
        ("version", c_int * 3),
        ("interface", c_void_p),
        ("async_interface", c_void_p),
        ("graph_interface", c_void_p),
        ("handlers", c_void_p),
    )


class _Binary(ctypes.Structure):
    """A LiteRtMemBuffer."""

    _fields_ = (("file", c_int), ("base", c_void_p), ("offset", c_size_t), ("size", c_size_t))


class Chip:
    """The functions of LiteRT's dispatch API. Each fails by an assertion, which LiteRT gets as a status."""

    def __init__(self, vendor):
        self._vendor = vendor
        self._objects = {}  # by the number that LiteRT knows each by
        self._interpreters = {}  # by the binary's content
        self._kept = []  # what LiteRT has pointers to

    def install(self, library):
        self._library = ctypes.CDLL(library)
        self._interface = self._make_interface()
        self._handlers = self._make_handlers()
        entry_points = {
            "fake_get_api": self._callback(self._get_api, POINTER(_Api)),
            "fake_query_interface": self._callback(self._query_interface, c_int, POINTER(c_void_p)),
        }
        for name, address in entry_points.items():
            c_void_p.in_dll(self._library, name).value = address

    def _callback(self, function, *types):
        def guarded(*arguments):
            try:
                return function(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return _FAILURE

        self._kept.append(ctypes.CFUNCTYPE(c_int, *types)(guarded))
        return ctypes.cast(self._kept[-1], c_void_p).value

    def _giving(self, value, kind):
        return self._callback(lambda result: result.__setitem__(0, value), POINTER(kind))

    def _get_api(self, api):
        functions = ctypes.addressof(self._interface.functions)  # in LiteRT 2.3 they have no header
        api[0] = _Api(_header(_Api), (0, 1, 0), functions, None, None, ctypes.addressof(self._handlers))

    def _query_interface(self, which, result):
        table = {_BASIC_INTERFACE: self._interface, _HANDLERS_INTERFACE: self._handlers}.get(which)
        if table is None:
            return _UNSUPPORTED
        result[0] = ctypes.addressof(table)
        return 0

    def _make_interface(self):
        out = POINTER(c_void_p)
        succeeds = self._callback(lambda: 0)
        unsupported = self._callback(lambda: _UNSUPPORTED)

        def for_each_side(function, *types):
            sides = ("inputs", "outputs")
            return [self._callback(lambda *rest, side=side: function(side, *rest), *types) for side in sides]

        functions = [  # a LiteRtDispatchInterface, in its order
            succeeds,  # initialize
            self._giving(self._vendor.name, c_char_p),
            self._giving(b"a fake build", c_char_p),
            self._giving(1, c_int),  # the basic capabilities
            self._callback(self._create_context, c_void_p, c_void_p, out),
            succeeds,  # destroy it
            *for_each_side(self._requirements, c_void_p, c_int, POINTER(TensorType), out),
            self._callback(lambda context, buffer, handle: handle.__setitem__(0, buffer), c_void_p, c_void_p, out),
            succeeds,  # unregister a buffer
            self._callback(self._load, c_void_p, c_void_p, c_int, POINTER(_Binary), c_char_p, c_int, c_int, out),
            succeeds,  # destroy a piece
            succeeds,  # set its scheduling
            *for_each_side(self._attach, c_void_p, c_int, c_void_p),
            *[succeeds] * 2,  # detach a buffer
            self._callback(self._invoke, c_void_p),
            *[unsupported] * 5,  # metrics
            succeeds,  # check the runtime's version
            succeeds,  # set a piece's options
            unsupported,  # hooks
        ]
        return _Interface(_header(_Interface), tuple(functions))

    def _make_handlers(self):
        out = POINTER(c_void_p)
        memory_functions = (c_void_p * 6)(
            self._callback(self._allocate, c_void_p, c_void_p, c_void_p, c_int, c_size_t, c_size_t, out),
            self._callback(lambda: 0),  # free
            self._callback(self._lock, out, c_int, out),
            self._callback(self._unlock, out),
        )
        return _Handlers(_header(_Handlers), memory_functions, (_NO_TAG, _NO_TAG), 1, (_DEVICE_MEMORY,))

    def _create_context(self, runtime, options, context):
        opaque = c_api.get("GetOpaqueOptions", c_void_p(options))
        for name in ("qualcomm", "google_tensor"):
            payload = c_char_p()
            if not c_api.function("FindOpaqueOptionsData")(opaque, name.encode(), ctypes.byref(payload)):
                print(OPTIONS_LINE, name, repr(payload.value.decode()), file=sys.stderr)
        context[0] = 1

    def _load(self, runtime, context, kind, binary, name, input_count, output_count, result):
        content = ctypes.string_at(binary[0].base + binary[0].offset, binary[0].size)
        if content not in self._interpreters:
            self._interpreters[content] = Interpreter(model_content=content)
        signature, input_names, output_names = json.loads(name)
        runner = self._interpreters[content].get_signature_runner(signature)
        piece = _Piece(runner, signature, input_names, output_names)
        self._objects[id(piece)] = piece
        result[0] = id(piece)

    def _requirements(self, side, piece, index, tensor, result):
        padded = self._vendor.padded(tensor[0].shape, self._objects[piece].signature)
        size, strides = self._vendor.size_and_strides(tensor[0], padded)
        kinds = (c_int * 1)(self._vendor.memory(self._objects[piece].names[side][index]))
        layout = (c_size_t(size), len(strides), (c_uint32 * len(strides))(*strides), c_size_t(_PAGE))
        c_api.call("CreateTensorBufferRequirementsWithAlignment", 1, kinds, *layout, result)

    def _attach(self, side, piece, index, buffer):
        self._objects[piece].buffers[side][index] = c_void_p(buffer)

    def _invoke(self, number):
        piece = self._objects[number]
        inputs = {name: np.zeros(one["shape"], one["dtype"]) for name, one in piece.runner.get_input_details().items()}
        for index, name in enumerate(piece.names["inputs"]):
            padded, corner = self._array(piece, piece.buffers["inputs"][index])
            inputs[name] = padded[corner].copy()
            assert np.count_nonzero(padded) == np.count_nonzero(inputs[name]), f"the padding of {name} is not zero"
        outputs = piece.runner(**inputs)
        for index, name in enumerate(piece.names["outputs"]):
            padded, corner = self._array(piece, piece.buffers["outputs"][index])
            padded.view(np.uint8)[...] = _GARBAGE
            padded[corner] = outputs[name]

    def _array(self, piece, buffer):
        """A buffer as the chip sees it, and the corner of it that is the tensor."""
        tensor = c_api.get("GetTensorBufferTensorType", buffer, kind=TensorType)
        padded = self._vendor.padded(tensor.shape, piece.signature)
        size, _ = self._vendor.size_and_strides(tensor, padded)
        assert c_api.get_size("GetTensorBufferSize", buffer) >= size
        if c_api.get("GetTensorBufferType", buffer, kind=c_int).value == _HOST_MEMORY:
            address = c_api.get("GetTensorBufferHostMemory", buffer).value
            assert address % _PAGE == 0
            content = (ctypes.c_byte * size).from_address(address)
        else:
            memory = self._objects[c_api.get("GetTensorBufferCustomTensorBufferHandle", buffer).value]
            assert memory.lock is None, "the host still holds a buffer's lock"
            content = memory.on_device
        array = np.frombuffer(content, tensor.dtype, math.prod(padded)).reshape(padded)
        return array, tuple(map(slice, tensor.shape))

    def _allocate(self, device, queue, tensor, kind, size, packed_size, result):
        memory = _Memory(size)
        self._objects[id(memory)] = memory
        result[0] = ctypes.addressof(memory.info)

    def _lock(self, info, mode, result):
        memory = self._objects[info[0]]
        memory.lock = mode
        if mode != _WRITE:
            memory.on_host[:] = memory.on_device
        result[0] = memory.on_host.ctypes.data

    def _unlock(self, info):
        memory = self._objects[info[0]]
        if memory.lock != _READ:
            memory.on_device[:] = memory.on_host
        memory.on_host[:] = _GARBAGE
        memory.lock = None


if __name__ == "__main__":
    library, behaviour, *words = sys.argv[1:]
    chip = Chip(globals()[behaviour]())
    chip.install(library)
    status = 0
    for is_separator, one_command in itertools.groupby(words, lambda word: word == "--then"):
        if not is_separator and not status:
            status = main(list(one_command))
    sys.stdout.flush()
    os._exit(status)  # LiteRT would call back into a Python that is shutting down
