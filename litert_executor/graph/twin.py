"""Turns a graph into its *twin*: the same operators on small random weights, with nothing rounded.

Two quantized graphs of one model differ by a fifth of the logits' spread, since each rounding tips later ones. That
would hide a wrong rope or mask. Two twins agree to five digits, and take little time and memory.
"""

import math
import zlib
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import NDArray

from litert_executor.bundle import contract
from litert_executor.graph import outline
from litert_executor.graph.dataflow import Dataflow
from litert_executor.graph.editing import SignatureEditor, bypass, constant, copy_with, kind_of, needed_for
from litert_executor.graph.source import Source, copies_floats

TOKENS = 256  # that a twin's own embedding table has
_RANK = 8  # of a twin's matrices
_SAMPLE_BYTES = 4096  # of a matrix, by which the signatures know that they share it
_CONVERSIONS = (Kind.DEQUANTIZE, Kind.QUANTIZE, Kind.CAST, Kind.RESHAPE)


def make_twin(source: Source) -> None:
    """Changes the source's graphs. Equal weights become equal random ones, in any signature and in any process."""
    made: dict[tuple[int, ...], Any] = {}
    for name in sorted(source.graphs, key=lambda name: not name.startswith("decode")):  # its norms set the sizes
        _Rewriter(source.graphs[name], made).run()


class _Rewriter:
    def __init__(self, graph: SignatureEditor, made: dict[tuple[int, ...], Any]) -> None:
        self._graph = graph
        self._flow = Dataflow(graph)
        self._made = made  # the random constants, by their seed and shape

    def run(self) -> None:
        graph = self._graph
        operators = graph.subgraph.operators
        graph.subgraph.operators = []
        for operator in operators:
            kind = kind_of(graph.model, operator)
            if kind == Kind.FULLY_CONNECTED and self._is_stored(operator.inputs[1]):
                self._factorize(operator)
            elif kind in (Kind.EMBEDDING_LOOKUP, Kind.GATHER, Kind.GATHER_ND):
                self._shorten_table(operator, table_at=int(kind == Kind.EMBEDDING_LOOKUP))
            graph.subgraph.operators.append(operator)

        graph.subgraph.operators, needed = needed_for(graph.subgraph, graph.subgraph.outputs)
        for index, tensor in enumerate(graph.tensors):
            if index not in needed:
                tensor.buffer = 0
            if tensor.quantization is not None and (index in needed or index in graph.subgraph.inputs):
                self._dequantize(tensor)
            tensor.quantization = None
        bypass(graph, [operator for operator in graph.subgraph.operators if copies_floats(graph, operator)])

    def _factorize(self, operator: Any) -> None:
        """Replaces a matmul's weights by two thin matrices, which keep the size of its input.

        Half of the result is a constant. Without that, dozens of layers would magnify even float32's rounding.
        """
        activations, weights, *bias = operator.inputs
        outputs, inputs = self._flow.shape(weights)
        seed = self._seed(weights)
        down = self._random(seed, (_RANK, inputs), 1 / (math.sqrt(inputs) * self._gain(activations)))
        offsets = self._random(seed + 2, (_RANK,), 1.0)
        up = self._random(seed + 1, (outputs, _RANK), 1 / math.sqrt(2 * _RANK))
        thin = self._graph.tensor([*self._flow.shape(operator.outputs[0])[:-1], _RANK])
        options = schema.FullyConnectedOptionsT(keepNumDims=operator.builtinOptions.keepNumDims)
        self._graph.run(Kind.FULLY_CONNECTED, [activations, down, offsets], thin, options)
        operator.inputs = [thin, up, *bias]

    def _shorten_table(self, operator: Any, table_at: int) -> None:
        operands = list(operator.inputs)
        if self._flow.input_names.get(self._stored(operands[1 - table_at])) == contract.TOKEN_IDS:
            rows, *sizes = self._flow.shape(operands[table_at])
            operands[table_at] = self._random(self._seed(operands[table_at]), (min(rows, TOKENS), *sizes), 1.0)
            operator.inputs = operands

    def _gain(self, activations: int) -> float:
        """The RMS of the weights of the norm before a matmul, which the real matrix makes up for."""
        normed = self._stored(activations)
        if self._flow.kind(normed) != Kind.MUL:
            return 1.0
        weights = self._stored(self._flow.producers[normed].inputs[1])
        if not self._is_stored(weights) or self._graph.tensors[weights].type != TensorType.FLOAT32:
            return 1.0
        return float(np.sqrt(np.square(self._flow.values(weights, np.float32)).mean())) or 1.0

    def _dequantize(self, tensor: Any) -> None:
        quantization = tensor.quantization
        if quantization.scale is None or not len(quantization.scale):
            return
        data = self._graph.model.buffers[tensor.buffer].data
        if data is not None:
            values: NDArray[Any] = np.frombuffer(data, outline.type_name(tensor.type)).reshape(tensor.shape)
            along = [-1 if axis == quantization.quantizedDimension else 1 for axis in range(values.ndim)]
            floats = (values - quantization.zeroPoint.reshape(along)) * quantization.scale.reshape(along)
            tensor.buffer = constant(self._graph.model, floats.astype(np.float32)).buffer
        tensor.type = TensorType.FLOAT32

    def _stored(self, tensor: int) -> int:
        return self._flow.before(tensor, _CONVERSIONS)

    def _is_stored(self, tensor: int) -> bool:
        stored = self._stored(tensor)
        return stored not in self._flow.producers and stored not in self._flow.input_names

    def _seed(self, weights: int) -> int:
        data = self._flow.values(self._stored(weights), np.uint8)
        return zlib.crc32(data[len(data) // 2 :][:_SAMPLE_BYTES].data, zlib.crc32(data[:_SAMPLE_BYTES].data))

    def _random(self, seed: int, shape: tuple[int, ...], deviation: float) -> int:
        if (seed, *shape) not in self._made:
            values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(deviation)
            self._made[seed, *shape] = constant(self._graph.model, values)
        return self._graph.add(copy_with(self._made[seed, *shape]))
