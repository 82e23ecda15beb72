"""Assembles a graph from parts, without holding the model in memory.

litert-torch lowers each kind of part once, and never sees a weight. The weights wait in a file until the graph is
written.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from converters.export.lowering import lower
from converters.modeling.weights import BIAS, Tensors
from litert_executor.graph import kept_matmul
from litert_executor.graph.editing import ABSENT, SignatureEditor, empty_model, kind_of, quantization

Function = Callable[[Tensors, Tensors], dict[str, Tensor]]  # from a part's weights and inputs to its outputs
_TYPE = schema.TensorType
_TENSOR_TYPES = {torch.float32: _TYPE.FLOAT32, torch.int32: _TYPE.INT32, torch.int8: _TYPE.INT8}
_WEIGHT_PREFIX = "weight_"  # sets a lowered part's weights apart from its other inputs


class Rows(NamedTuple):
    """Some rows of a weight, or all of them."""

    values: Tensor  # float32, or int8 if there are scales
    scales: Tensor | None = None  # [rows], or [rows, blocks]
    is_int4: bool = False  # the values have 4 bits, and are stored two to a byte
    # [rows], and only in the form that keeps a checkpoint's integers. Then `scales` are for blocks of 32, may be zero,
    # and at 4 bits may be negative. Each row is multiplied by its factor too.
    factors: Tensor | None = None

    @property
    def bits(self) -> int:
        return 4 if self.is_int4 else 8

    def dequantized(self) -> Tensor:
        assert self.scales is not None
        scales = self.scales.reshape(len(self.values), -1, 1)
        rows = (self.values.reshape(len(scales), scales.shape[1], -1) * scales).flatten(1)
        return rows if self.factors is None else rows.mul_(self.factors[:, None])


class KeptTable(NamedTuple):
    """The constant tensors of an embedding table with kept integers, as in `kept_matmul.Digits`."""

    digits: Any
    scales: Any
    factors: Any  # [rows, 1]
    bits: int


class _KeptParts(NamedTuple):
    """The constant tensors that a kept matmul has beside its digits."""

    offsets: Any  # None if all would be zero
    factors: Any
    bits: int


class StoredWeight(NamedTuple):
    """A constant tensor of a `WeightStore`'s model."""

    tensor: Any
    block_scales: Any = None  # a tensor of its own, for blockwise quantization
    kept: _KeptParts | None = None  # if so, `tensor` has the digits

    @property
    def shape(self) -> list[int]:
        """The shape that the weight has in float."""
        shape = self.tensor.shape
        return [shape[0], shape[1] // 2] if self.kept and self.kept.bits == 8 else shape

    def add_to(self, graph: SignatureEditor) -> int:
        if self.block_scales:
            block_size = self.tensor.shape[1] // self.block_scales.shape[1]
            self.tensor.quantization = schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                details=schema.BlockwiseQuantizationT(
                    graph.add(self.block_scales), zeroPoints=-1, blockSize=block_size
                ),
            )
        return graph.add(self.tensor)

    def add_kept_parts(self, graph: SignatureEditor, digits: int) -> kept_matmul.KeptMatmul:
        """Returns the matmul of a kept weight, which still lacks its activations and its bias."""
        assert self.kept
        offsets = graph.add(self.kept.offsets) if self.kept.offsets else ABSENT
        return kept_matmul.KeptMatmul(ABSENT, digits, offsets, graph.add(self.kept.factors), ABSENT, self.kept.bits)


class WeightStore:
    """A new model whose weights are kept in a file, so that they take no memory."""

    def __init__(self, path: Path) -> None:
        self.model = empty_model()
        self._path = path
        self._byte_ranges: dict[int, slice] = {}  # in the file, by buffer
        path.write_bytes(bytes(64))  # an empty file cannot be mapped

    def add(self, chunks: Iterable[Rows]) -> StoredWeight:
        """Stores one weight, from its rows in order."""
        chunks = iter(chunks)
        first = next(chunks)
        chunks = itertools.chain([first], chunks)
        return self._add_plain(chunks) if first.factors is None else self._add_kept(chunks)

    def add_kept_table(self, chunks: Iterable[Rows]) -> KeptTable:
        """Stores an embedding table. Its digits are the last buffer, where the main model can share them."""
        byte_range, scales, factors, bits = self._append_digits(chunks)
        own_tensors = self._constant(scales), self._constant(factors[:, None])
        digits = self._tensor(byte_range, _digits_shape(scales, bits), _TYPE.INT4)
        digits.quantization = quantization([1])
        return KeptTable(digits, *own_tensors, bits)

    def replace(self, weight: StoredWeight, chunks: Iterable[Rows]) -> None:
        """Gives a weight other rows, with one scale each, in every graph that has it."""
        del self._byte_ranges[weight.tensor.buffer]
        if weight.block_scales:
            del self._byte_ranges[weight.block_scales.buffer]
        vars(weight.tensor).update(vars(self.add(chunks).tensor))

    def finish(self) -> Any:
        """Returns the model, with its weights memory-mapped. The file is unlinked, so it goes when they do."""
        content = np.memmap(self._path, np.uint8, "r")
        self._path.unlink()
        for index, byte_range in self._byte_ranges.items():
            self.model.buffers[index].data = content[byte_range]
        return self.model

    def _add_plain(self, chunks: Iterable[Rows]) -> StoredWeight:
        begin = self._path.stat().st_size
        rows = 0
        scales = []
        for chunk in chunks:
            values = chunk.values.numpy()
            self._append(_in_pairs(values) if chunk.is_int4 else values)
            rows += len(values)
            if chunk.scales is not None:
                scales.append(chunk.scales.numpy())
        tensor_type = _TYPE.INT4 if chunk.is_int4 else _TENSOR_TYPES[chunk.values.dtype]
        tensor = self._tensor(self._bytes_since(begin), [rows, *values.shape[1:]], tensor_type)
        if scales and scales[0].ndim == 2:
            return StoredWeight(tensor, self._constant(np.concatenate(scales, dtype=np.float16)))
        tensor.quantization = quantization(np.concatenate(scales)) if scales else None
        return StoredWeight(tensor)

    def _add_kept(self, chunks: Iterable[Rows]) -> StoredWeight:
        byte_range, scales, factors, bits = self._append_digits(chunks)
        digits = self._tensor(byte_range, _digits_shape(scales, bits), _TYPE.INT4)
        offsets = None
        offset_values, offset_scales = kept_matmul.block_offsets(scales, bits)
        if offset_values.any():
            offsets = self._constant(offset_values)
            offsets.quantization = quantization(offset_scales)
        parts = _KeptParts(offsets, self._constant(factors), bits)
        return StoredWeight(digits, self._constant(kept_matmul.digit_scales(scales, bits)), parts)

    def _append_digits(self, chunks: Iterable[Rows]) -> tuple[slice, Any, Any, int]:
        """Returns where the digits lie in the file, their scales and factors, and the bits of the integers."""
        begin = self._path.stat().st_size
        scales = []
        factors = []
        for chunk in chunks:
            assert chunk.scales is not None
            assert chunk.factors is not None
            digits = kept_matmul.to_digits(chunk.values.numpy(), chunk.scales.numpy(), chunk.bits)
            self._append(_in_pairs(digits.values))
            scales.append(digits.scales)
            factors.append(digits.factors * chunk.factors.numpy())
        return self._bytes_since(begin), np.concatenate(scales), np.concatenate(factors), chunk.bits

    def _append(self, values: Any) -> None:
        with self._path.open("ab") as file:
            file.write(np.ascontiguousarray(values).data)

    def _bytes_since(self, begin: int) -> slice:
        return slice(begin, self._path.stat().st_size)

    def _constant(self, values: Any) -> Any:
        begin = self._path.stat().st_size
        self._append(values)
        return self._tensor(self._bytes_since(begin), list(values.shape), getattr(_TYPE, values.dtype.name.upper()))

    def _tensor(self, byte_range: slice, shape: list[int], tensor_type: int) -> Any:
        """Makes a tensor of some of the file's bytes."""
        index = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self._byte_ranges[index] = byte_range
        return schema.TensorT(shape, tensor_type, index, name="constant")


def _in_pairs(values: Any) -> Any:
    """Packs int4 values two to a byte."""
    return (values[:, ::2] & 15) | (values[:, 1::2] << 4)


def _digits_shape(scales: Any, bits: int) -> list[int]:
    rows, blocks = scales.shape
    return [rows, blocks * kept_matmul.BLOCK * bits // 4]


class Template:
    """A model of one signature, which grows part by part. Tensors are referred to by their indices."""

    def __init__(self, scratch: Path, name: str, lowered: dict[Hashable, Any] | None = None) -> None:
        """`lowered` is another template's cache of lowered parts, to share."""
        self.store = WeightStore(scratch / f"{name}.weights")
        self.graph = SignatureEditor.new(self.store.model, "template")
        self.lowered = {} if lowered is None else lowered
        self._part_path = scratch / f"{name}.part"
        self._constants: dict[Hashable, dict[int, int]] = {}  # by kind of part: from its tensor indices to ours

    def add_inputs(self, samples: Tensors) -> dict[str, int]:
        for name, sample in samples.items():
            self.graph.add_port("inputs", name, self.graph.tensor(sample.shape, _TENSOR_TYPES[sample.dtype]))
        return self.graph.ports("inputs")

    def add(
        self, kind: Hashable, function: Function, weights: Mapping[str, StoredWeight], inputs: Mapping[str, int]
    ) -> dict[str, int]:
        """Appends a part, and returns its outputs. Parts of one `kind` differ only in the values of their tensors."""
        ports = {_WEIGHT_PREFIX + name: weight.add_to(self.graph) for name, weight in weights.items()} | dict(inputs)
        kept = {
            ports[_WEIGHT_PREFIX + name]: weight.add_kept_parts(self.graph, ports[_WEIGHT_PREFIX + name])
            for name, weight in weights.items()
            if weight.kept
        }
        # A bias that is an input would be lowered to a separate ADD, so it is attached to its matmul afterwards.
        bias_of_weight = {
            ports[name.removesuffix(BIAS)]: ports.pop(name) for name in list(ports) if name.endswith(BIAS)
        }
        if kind not in self.lowered:
            samples = {name: self._sample(name, index, weights) for name, index in ports.items()}
            self.lowered[kind] = lower(functools.partial(_run_part, function), samples, self._part_path)
        part = SignatureEditor(self.lowered[kind], self.lowered[kind].signatureDefs[0])
        if kind not in self._constants:
            self._constants[kind] = self._copy_constants(part)

        part_inputs = {index: ports[name] for name, index in part.ports("inputs").items()}
        our_index = {ABSENT: ABSENT} | self._constants[kind] | part_inputs
        for original in part.subgraph.operators:
            for index in original.outputs:
                our_index[index] = self.graph.tensor(part.tensors[index].shape, part.tensors[index].type)
            operator = copy.copy(original)
            operator.opcodeIndex = self._opcode_index(part.model.operatorCodes[original.opcodeIndex])
            operator.inputs = [our_index[index] for index in original.inputs]
            operator.outputs = [our_index[index] for index in original.outputs]
            if kind_of(part.model, original) == schema.BuiltinOperator.FULLY_CONNECTED:
                operator.inputs[2:] = [bias_of_weight.get(operator.inputs[1], ABSENT)]
                activations, weight, bias = operator.inputs
                if weight in kept:
                    matmul = kept[weight]._replace(activations=activations, bias=bias)
                    matmul.write(self.graph, operator.builtinOptions, operator.outputs[0])
                    continue
            self.graph.subgraph.operators.append(operator)
        return {name: our_index[index] for name, index in part.ports("outputs").items()}

    def finish(self, outputs: Mapping[str, int]) -> Any:
        self.graph.set_ports("outputs", dict(outputs))
        return self.store.finish()

    def _sample(self, name: str, index: int, weights: Mapping[str, StoredWeight]) -> Tensor:
        if name.startswith(_WEIGHT_PREFIX):
            return torch.zeros(()).expand(weights[name.removeprefix(_WEIGHT_PREFIX)].shape)  # takes no memory
        tensor = self.graph.tensors[index]
        return torch.zeros(tensor.shape, dtype=torch.int32 if tensor.type == _TYPE.INT32 else torch.float32)

    def _copy_constants(self, part: SignatureEditor) -> dict[int, int]:
        our_index = {}
        buffers = self.graph.model.buffers
        for index, tensor in enumerate(part.tensors):
            data = part.model.buffers[tensor.buffer].data
            if data is not None:
                our_index[index] = self.graph.add(schema.TensorT(tensor.shape, tensor.type, len(buffers), hasRank=True))
                buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        return our_index

    def _opcode_index(self, code: Any) -> int:
        codes = self.graph.model.operatorCodes
        for index, known in enumerate(codes):
            if (known.builtinCode, known.customCode) == (code.builtinCode, code.customCode):
                known.version = max(known.version, code.version)
                return index
        codes.append(copy.copy(code))
        return len(codes) - 1


def _run_part(function: Function, **tensors: Tensor) -> dict[str, Tensor]:
    """Runs a `Function` in the form that is lowered, with its weights among its inputs."""
    inputs = {name: tensor for name, tensor in tensors.items() if not name.startswith(_WEIGHT_PREFIX)}
    weights = {name.removeprefix(_WEIGHT_PREFIX): tensor for name, tensor in tensors.items() if name not in inputs}
    return function(weights, inputs)
