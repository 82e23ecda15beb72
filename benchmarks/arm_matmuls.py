"""Runs matmuls between the marks that arm_counter.c looks for. `arm.py` starts it under qemu.

Its arguments are the side of the square matrix, and a JSON list of [kernel, bits, rows].
"""

import ctypes
import functools
import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from litert_executor.backends.cpu import kernel
from litert_executor.backends.cpu.kernel import Tensor
from litert_executor.backends.cpu.matmul_fusion import LinearPlan
from litert_executor.backends.cpu.packing import MatrixShape
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import Graph
from litert_executor.backends.pages import new_pages
from litert_executor.graph.writer import pack_tflite

XNNPACK = "XNNPACK"
_BLOCK = 32  # inputs that share a scale, at 4 bits
_TOLERANCE = 0.05  # of the results' deviation: XNNPACK's activations have 8 bits

Floats = NDArray[np.float32]


class Matmul(NamedTuple):
    run: Callable[[], None]
    results: Callable[[], Floats]


class Layer:
    """Random weights, as a bundle stores them."""

    def __init__(self, size: int, bits: int) -> None:
        self.size = size
        self.bits = bits
        self.weights = np.random.default_rng(0).integers(-127, 128, (size, size * bits // 8), np.int8)
        self.scales = np.ones(size, np.float32) if bits == 8 else np.ones((size, size // _BLOCK), np.float16)

    def first_channel(self) -> NDArray[np.int8]:
        stored = self.weights[0]
        return stored if self.bits == 8 else np.stack([stored << 4 >> 4, stored >> 4], axis=1).ravel()


def our_matmul(instruction_set: str, layer: Layer, rows: Floats) -> Matmul:
    """Multiplies on one thread."""
    library = kernel.kernel_library()
    instructions = kernel.instruction_sets().index(instruction_set)
    pool = ctypes.c_void_p(library.pool_create(1, 0))
    linear = ctypes.c_void_p(library.linear_create(pool, instructions))
    shape = MatrixShape(1, layer.size, layer.size, layer.bits)
    packed = new_pages(shape.packed_bytes, uses_huge_pages=False)
    unused = np.empty(0, np.float32)
    constants = Tensor.array_of([layer.weights, layer.scales, unused])
    weights = Tensor.of(packed)
    kernel.check(library.matrix_pack(pool, instructions, kernel.integers(shape), constants, ctypes.byref(weights)))

    plan = LinearPlan(shape, first_line=0, rows=len(rows), norms=False, gate=None, adds=False, epsilon=0).packed()
    results = np.empty_like(rows)
    operands = Tensor.array_of([plan, unused, rows, unused, unused, results])

    def run(keep_alive: object = (packed, plan)) -> None:
        kernel.check(library.linear_run(linear, weights, operands, len(rows)))

    return Matmul(run, results.copy)


def xnnpack_matmul(device: Device, layer: Layer, rows: Floats) -> Matmul:
    """The same, as LiteRT runs a bundle's plain graph."""
    file = io.BytesIO()
    pack_tflite(_fully_connected(layer, len(rows)), file)
    graph = Graph(device, file.getvalue())
    signature = graph.bind("matmul")
    signature.inputs["rows"].write(rows)

    def run(keep_alive: object = graph) -> None:
        signature.run()

    return Matmul(run, signature.outputs["results"].fetch)


def _fully_connected(layer: Layer, rows: int) -> Any:
    """A model of one operator."""
    types = schema.TensorType
    if layer.bits == 8:
        quantization = schema.QuantizationParametersT(scale=layer.scales, zeroPoint=np.zeros(layer.size, np.int64))
    else:
        blocks = schema.BlockwiseQuantizationT(scales=3, zeroPoints=-1, blockSize=_BLOCK)
        blockwise = schema.QuantizationDetails.BlockwiseQuantization
        quantization = schema.QuantizationParametersT(detailsType=blockwise, details=blocks)
    weight_type = types.INT8 if layer.bits == 8 else types.INT4
    tensors = [
        schema.TensorT([rows, layer.size], types.FLOAT32, name="rows"),
        schema.TensorT([rows, layer.size], types.FLOAT32, name="results"),
        schema.TensorT([layer.size, layer.size], weight_type, buffer=1, quantization=quantization),
        schema.TensorT(layer.scales.shape, types.FLOAT32 if layer.bits == 8 else types.FLOAT16, buffer=2),
    ]
    operator = schema.OperatorT(
        inputs=[0, 2, -1],
        outputs=[1],
        builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
        builtinOptions=schema.FullyConnectedOptionsT(keepNumDims=True),
    )
    code = schema.BuiltinOperator.FULLY_CONNECTED
    ports = [schema.TensorMapT("rows", 0)], [schema.TensorMapT("results", 1)]
    return schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=5)],
        subgraphs=[schema.SubGraphT(tensors, inputs=[0], outputs=[1], operators=[operator])],
        buffers=[schema.BufferT(), *(schema.BufferT(array.tobytes()) for array in (layer.weights, layer.scales))],
        signatureDefs=[schema.SignatureDefT(*ports, "matmul")],
    )


def main() -> None:
    size = int(sys.argv[1])
    layers = {bits: Layer(size, bits) for bits in (8, 4)}
    device = Device.create(create_environment(), "cpu", threads=1)
    for name, bits, count in json.loads(sys.argv[2]):
        layer = layers[bits]
        rows = np.random.default_rng(1).standard_normal((count, size), np.float32)
        make = functools.partial(xnnpack_matmul, device) if name == XNNPACK else functools.partial(our_matmul, name)
        matmul = make(layer, rows)
        matmul.run()  # the first run allocates

        os.getppid()
        matmul.run()
        os.getppid()

        results = matmul.results()
        error = np.abs(results[:, 0] - (rows * layer.first_channel()).sum(axis=1)).max()
        if not error < _TOLERANCE * results.std():
            sys.exit(f"{name} gave wrong results for {count} rows at {bits} bits.")


if __name__ == "__main__":
    main()
