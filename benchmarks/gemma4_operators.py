"""The operators of Google's published Gemma 4 bundles, on random weights. Tensors go by their indices."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from flatbuffers import flexbuffers
from numpy.typing import NDArray

from litert_executor.graph.builder import Builder
from litert_executor.graph.editing import ABSENT, SignatureEditor, copy_with, empty_model, quantization

_POOL_BYTES = 4_000_037  # of random weights, which every matrix repeats from another offset on
_TYPES = {2: TensorType.INT2, 4: TensorType.INT4, 8: TensorType.INT8}
_STATIC_SCALE = 5 / 127  # every matmul's input and result have a spread of about 1
_EPSILON = 1e-6
_OPTIONS = {Kind.ADD: schema.AddOptionsT(), Kind.SUB: schema.SubOptionsT(), Kind.MUL: schema.MulOptionsT()}
_COMPARISONS = (Kind.LESS, Kind.GREATER_EQUAL, Kind.LOGICAL_AND)


class RandomModel:
    """A .tflite model whose signatures share each weight that has one name."""

    def __init__(self) -> None:
        self.model = empty_model()
        self._tensors: dict[str, Any] = {}
        self._pools: dict[int, tuple[NDArray[np.uint8], float]] = {}

    def matrix(self, name: str, outputs: int, inputs: int, bits: int, spread: float) -> Any:
        """Integers with a scale for each channel, whose real values have this spread."""
        if name not in self._tensors:
            pool, integer_spread = self._pool(bits)
            data = np.resize(np.roll(pool, zlib.crc32(name.encode())), outputs * inputs * bits // 8)
            scales = spread / integer_spread * np.random.default_rng(outputs).uniform(0.8, 1.2, outputs)
            self.model.buffers.append(schema.BufferT(data=data))
            buffer = len(self.model.buffers) - 1
            self._tensors[name] = schema.TensorT([outputs, inputs], _TYPES[bits], buffer, name, quantization(scales))
        return self._tensors[name]

    def _pool(self, bits: int) -> tuple[NDArray[np.uint8], float]:
        """Packed integers with a mean of zero, and their spread."""
        if bits not in self._pools:
            random = np.random.default_rng(bits)
            shape = (_POOL_BYTES, 8 // bits)
            top = 2 ** (bits - 1) - 1
            if bits == 2:
                values = random.choice([-2, -1, 0, 1], shape, p=[0.1, 0.2, 0.3, 0.4])
            else:
                values = random.normal(0, top / 3, shape).round().clip(-top, top).astype(int)
            packed = ((values % 2**bits) << np.arange(0, 8, bits)).sum(axis=1)
            self._pools[bits] = packed.astype(np.uint8), float(values.std())
        return self._pools[bits]


class Operators(Builder):
    """Writes one signature, or the body of a composite operator."""

    def __init__(self, weights: RandomModel, name: str) -> None:
        super().__init__(SignatureEditor.new(weights.model, name))
        self._weights = weights

    def input(self, name: str, shape: Sequence[int], kind: int = TensorType.FLOAT32, scale: float | None = None) -> int:
        tensor = self.graph.tensor(shape, kind, scale)
        self.graph.add_port("inputs", name, tensor)
        return tensor

    def number(self, value: float) -> int:
        return self.constant(np.array([value], np.float32))

    def apply(self, kind: int, *operands: int, options: Any = None) -> int:
        """An operator that works on each element, and broadcasts."""
        shape = np.broadcast_shapes(*map(self.shape, operands))
        result_type = TensorType.BOOL if kind in _COMPARISONS else self.graph.tensors[operands[-1]].type
        return self.graph.run(kind, operands, self.graph.tensor(shape, result_type), options or _OPTIONS.get(kind))

    def convert(self, kind: int, tensor: int, result_type: int = TensorType.FLOAT32, scale: float | None = None) -> int:
        return self.graph.run(kind, [tensor], self.graph.tensor(self.shape(tensor), result_type, scale))

    def transpose(self, tensor: int, order: Sequence[int]) -> int:
        shape = [self.shape(tensor)[axis] for axis in order]
        moved = [axis for axis in order if self.shape(tensor)[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(tensor, shape)
        return self.graph.run(
            Kind.TRANSPOSE, [tensor, self.constant(np.array(order, np.int32))], self.like(tensor, shape)
        )

    def lookup(self, name: str, tokens: int, vocabulary: int, size: int, bits: int) -> int:
        table = self.graph.add(self._weights.matrix(name, vocabulary, size, bits, 1.0))
        operands = [self.reshape(tokens, [self.size(tokens)]), table]
        return self.graph.run(Kind.EMBEDDING_LOOKUP, operands, self.graph.tensor([self.size(tokens), size]))

    def linear(self, name: str, x: int, outputs: int, bits: int, *, is_static: bool = True) -> int:
        """A static matmul takes and gives int8 with fixed scales."""
        *leading, inputs = self.shape(x)
        weights = self.graph.add(self._weights.matrix(name, outputs, inputs, bits, 1 / math.sqrt(inputs)))
        options = schema.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=not is_static)
        if not is_static:
            result = self.graph.tensor([*leading, outputs])
            return self.graph.run(Kind.FULLY_CONNECTED, [x, weights, ABSENT], result, options)
        rounded = self.convert(Kind.QUANTIZE, x, TensorType.INT8, _STATIC_SCALE)
        result = self.graph.tensor([*leading, outputs], TensorType.INT8, _STATIC_SCALE)
        self.graph.run(Kind.FULLY_CONNECTED, [rounded, weights, ABSENT], result, options)
        return self.convert(Kind.DEQUANTIZE, result)

    def norm(self, x: int, gain: float = 1.0) -> int:
        def body(inner: Operators, x: int, weights: int) -> list[int]:
            operands = [inner.apply(Kind.MUL, x, x), inner.constant(np.array([len(inner.shape(x)) - 1], np.int32))]
            mean = inner.graph.tensor([*inner.shape(x)[:-1], 1])
            inner.graph.run(Kind.MEAN, operands, mean, schema.ReducerOptionsT(keepDims=True))
            factors = inner.apply(Kind.RSQRT, inner.apply(Kind.ADD, mean, inner.number(_EPSILON)))
            return [inner.apply(Kind.MUL, inner.apply(Kind.MUL, x, factors), weights)]

        size = self.shape(x)[-1]
        weights = self.constant((gain * np.random.default_rng(size).uniform(0.8, 1.2, size)).astype(np.float32))
        return self._composite("odml.rms_norm", {"epsilon": _EPSILON}, [x, weights], body)[0]

    def cache_matmul(self, x: int, cache: int, parameters: int, **attributes: bool) -> int:
        """Queries times keys, or probabilities times values. A runtime may skip the slots that are not in use."""

        def body(inner: Operators, x: int, cache: int, _: int) -> list[int]:
            result = inner.graph.tensor([*inner.shape(x)[:-1], inner.shape(cache)[2]])
            operands = [x, inner.convert(Kind.DEQUANTIZE, cache)]
            return [inner.graph.run(Kind.BATCH_MATMUL, operands, result, schema.BatchMatMulOptionsT(adjY=True))]

        return self._composite("odml.runtime_bmm", attributes, [x, cache, parameters], body)[0]

    def update_caches(self, rows: Sequence[int], caches: Sequence[int], start: int, parameters: int) -> list[int]:
        """Writes keys and values, both [1, 1, rows, head_size], from the slot `start` on."""

        def body(inner: Operators, keys: int, values: int, _: int, *caches_and_corners: int) -> list[int]:
            updated = []
            updates = [keys, inner.transpose(values, [0, 1, 3, 2])]
            for update, cache, corner in zip(updates, caches_and_corners[:2], caches_and_corners[2:], strict=True):
                rounded = inner.graph.run(Kind.QUANTIZE, [update], inner.like(cache, inner.shape(update)))
                result = inner.like(cache, inner.shape(cache))
                updated.append(inner.graph.run(Kind.DYNAMIC_UPDATE_SLICE, [cache, rounded, corner], result))
            return updated

        zero = self.constant(np.zeros(1, np.int32))
        corners = [self.concatenate([zero, zero, *last], 0) for last in ([start, zero], [zero, start])]
        _, _, slots, head_size = self.shape(caches[0])
        attributes = {"kv_cache_batch_size": 1, "cache_size": slots, "head_size": head_size}
        return self._composite("odml.cache_update", attributes, [*rows, parameters, *caches, *corners], body)

    def like(self, tensor: int, shape: Sequence[int]) -> int:
        result = super().like(tensor, shape)
        self.graph.tensors[result].buffer = 0  # it may be like a constant
        return result

    def _composite(
        self, name: str, attributes: dict[str, Any], operands: Sequence[int], body: Callable[..., list[int]]
    ) -> list[int]:
        inner = Operators(self._weights, name)
        self.graph.model.signatureDefs.pop()
        inputs = [inner.graph.add(copy_with(self.graph.tensors[operand], buffer=0)) for operand in operands]
        inner.graph.subgraph.inputs = inputs
        inner.graph.subgraph.outputs = body(inner, *inputs)
        results = [self.graph.add(copy_with(inner.graph.tensors[one])) for one in inner.graph.subgraph.outputs]
        self.graph.run(Kind.STABLEHLO_COMPOSITE, operands, results[0])
        operator = self.graph.subgraph.operators[-1]
        operator.outputs = results
        operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
        operator.builtinOptions2 = schema.StableHLOCompositeOptionsT(
            name, inner.graph.signature.subgraphIndex, list(flexbuffers.Dumps(attributes))
        )
        return results
