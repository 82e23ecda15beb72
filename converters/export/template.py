"""Puts a graph together from parts. litert-torch lowers each kind of part once, and never sees a weight."""

import copy
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor, nn

from converters.export.lowering import lower
from converters.export.store import Store, Stored
from converters.modeling.layer import BIAS, Tensors
from litert_executor.graph.editing import SignatureEditor, kind_of

Function = Callable[[Tensors, Tensors], dict[str, Tensor]]  # from a part's weights and its inputs
_WEIGHT = "weight_"
_DTYPES = {schema.TensorType.FLOAT32: torch.float32, schema.TensorType.INT32: torch.int32}


class Template:
    """A model of one signature. Tensors go by their indices."""

    def __init__(self, scratch: Path, name: str, lowered: dict[Hashable, Any] | None = None) -> None:
        """`lowered` has the parts that another template has lowered already."""
        self.store, self.lowered = Store(scratch / f"{name}.weights"), {} if lowered is None else lowered
        self.graph, self._part_path = SignatureEditor.new(self.store.model, "template"), scratch / f"{name}.part"
        self._constants: dict[Hashable, dict[int, int]] = {}  # for each kind of part, its own and our indices

    def add_inputs(self, samples: Tensors) -> dict[str, int]:
        for name, sample in samples.items():
            kind = next(kind for kind, dtype in _DTYPES.items() if dtype == sample.dtype)
            self.graph.add_port("inputs", name, self.graph.tensor(sample.shape, kind))
        return self.graph.ports("inputs")

    def add(
        self, kind: Hashable, function: Function, weights: Mapping[str, Stored], inputs: Mapping[str, int]
    ) -> dict[str, int]:
        """Appends a part, and returns its outputs. Parts of one `kind` differ only in the values of their tensors."""
        given = {_WEIGHT + name: weight.add_to(self.graph) for name, weight in weights.items()} | dict(inputs)
        biases = {given[name.removesuffix(BIAS)]: given.pop(name) for name in list(given) if name.endswith(BIAS)}
        if kind not in self.lowered:
            samples = {name: self._zeros(name, given[name]) for name in given}
            self.lowered[kind] = lower(_Part(function), samples, self._part_path)
        part = SignatureEditor(self.lowered[kind], self.lowered[kind].signatureDefs[0])
        if kind not in self._constants:
            self._constants[kind] = self._add_constants(part)
        ours = {-1: -1} | self._constants[kind] | {index: given[name] for name, index in part.ports("inputs").items()}
        for original in part.subgraph.operators:
            operator = copy.copy(original)
            operator.opcodeIndex = self._code(part.model.operatorCodes[original.opcodeIndex])
            operator.inputs = [ours[index] for index in original.inputs]
            if kind_of(part.model, original) == schema.BuiltinOperator.FULLY_CONNECTED:
                operator.inputs[2:] = [biases.get(operator.inputs[1], -1)]  # lowered, it would be an operation apart
            for index in original.outputs:
                ours[index] = self.graph.tensor(part.tensors[index].shape, part.tensors[index].type)
            operator.outputs = [ours[index] for index in original.outputs]
            self.graph.subgraph.operators.append(operator)
        return {name: ours[index] for name, index in part.ports("outputs").items()}

    def finish(self, outputs: Mapping[str, int]) -> Any:
        self.graph.set_ports("outputs", dict(outputs))
        return self.store.finish()

    def _zeros(self, name: str, index: int) -> Tensor:
        """A weight's take no memory."""
        tensor = self.graph.tensors[index]
        if name.startswith(_WEIGHT):
            return torch.zeros(()).expand(tensor.shape)
        return torch.zeros(tensor.shape, dtype=_DTYPES[tensor.type])

    def _add_constants(self, part: SignatureEditor) -> dict[int, int]:
        constants, buffers = {}, self.graph.model.buffers
        for index, tensor in enumerate(part.tensors):
            if (data := part.model.buffers[tensor.buffer].data) is not None:
                constants[index] = self.graph.add(schema.TensorT(tensor.shape, tensor.type, len(buffers), hasRank=True))
                buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        return constants

    def _code(self, code: Any) -> int:
        codes = self.graph.model.operatorCodes
        for index, known in enumerate(codes):
            if (known.builtinCode, known.customCode) == (code.builtinCode, code.customCode):
                known.version = max(known.version, code.version)
                return index
        codes.append(copy.copy(code))
        return len(codes) - 1


class _Part(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function

    def forward(self, **tensors: Tensor) -> dict[str, Tensor]:
        weights = {name.removeprefix(_WEIGHT): one for name, one in tensors.items() if name.startswith(_WEIGHT)}
        return self._function(weights, {name: one for name, one in tensors.items() if not name.startswith(_WEIGHT)})
