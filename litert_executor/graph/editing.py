"""Edits a .tflite model that is held as flatbuffer objects."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from litert_executor.graph.outline import each

_PLACEHOLDER = 127  # in the old field for an operator's code, where the code does not fit


def empty_model() -> Any:
    return schema.ModelT(version=3, operatorCodes=[], subgraphs=[], signatureDefs=[], buffers=[schema.BufferT()])


def model_beside(other: Any) -> Any:
    """A model without signatures that shares the other's constants and kinds of operation, present and future."""
    model = empty_model()
    model.buffers, model.operatorCodes = other.buffers, other.operatorCodes
    return model


def without_unused(model: Any) -> Any:
    """The same model, with the constants that none of its signatures holds left empty."""
    used, lean = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}, copy.copy(model)
    lean.buffers = [buffer if index in used else schema.BufferT() for index, buffer in enumerate(model.buffers)]
    return lean


def read_signatures(content: memoryview, is_wanted: Callable[[str], bool]) -> Any:
    """A model with only some signatures, since each takes a good part of a second. The weights stay in the file."""
    packed, model = schema.Model.GetRootAs(content), empty_model()
    model.operatorCodes = [schema.OperatorCodeT.InitFromObj(code) for code in each(packed, "OperatorCodes")]
    model.metadata = [schema.MetadataT.InitFromObj(entry) for entry in each(packed, "Metadata")]
    model.buffers = [schema.BufferT.InitFromObj(buffer) for buffer in each(packed, "Buffers")]
    for buffer in model.buffers:
        if buffer.size:
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
    for signature in map(schema.SignatureDefT.InitFromObj, each(packed, "SignatureDefs")):
        if is_wanted(signature.signatureKey.decode()):
            model.subgraphs.append(schema.SubGraphT.InitFromObj(packed.Subgraphs(signature.subgraphIndex)))
            signature.subgraphIndex = len(model.signatureDefs)
            model.signatureDefs.append(signature)
    return model


def constant(model: Any, values: NDArray[Any], scales: Any = None) -> Any:
    """A tensor that any number of the model's subgraphs may hold. `scales` are for its rows."""
    model.buffers.append(schema.BufferT(data=np.ascontiguousarray(values).reshape(-1).view(np.uint8)))
    kind = getattr(schema.TensorType, values.dtype.name.upper())
    table = None if scales is None else quantization(scales)
    return schema.TensorT(list(values.shape), kind, len(model.buffers) - 1, name="constant", quantization=table)


def quantization(scales: Any) -> Any:
    return schema.QuantizationParametersT(
        scale=np.asarray(scales, np.float32), zeroPoint=np.zeros(len(scales), np.int64)
    )


def kind_of(model: Any, operator: Any) -> int:
    code = model.operatorCodes[operator.opcodeIndex]
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def text(name: str | bytes) -> str:
    """Names are bytes once they have been read from a file."""
    return name.decode() if isinstance(name, bytes) else name


def needed_for(subgraph: Any, outputs: Iterable[int]) -> tuple[list[Any], set[int]]:
    """The operators, in order, and the tensors that the outputs depend on."""
    operators, tensors = [], set(outputs)
    for operator in reversed(subgraph.operators):
        if tensors.intersection(operator.outputs):
            operators.append(operator)
            tensors.update(operator.inputs, operator.outputs)
    return operators[::-1], tensors - {-1}


def add_signature(
    model: Any, name: str, source: Any, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> "SignatureEditor":
    """Gives the model a copy of as much of the subgraph `source` as lies between these ports."""
    operators, needed = needed_for(source, outputs.values())
    needed.update(inputs.values())
    needed |= {blocks.scales for index in needed if (blocks := _blocks(source.tensors[index]))}
    renumbered = {-1: -1} | {old: new for new, old in enumerate(sorted(needed))}  # -1 is an absent optional input
    graph = SignatureEditor.new(model, name)
    for index in sorted(needed):
        tensor = copy.copy(source.tensors[index])
        tensor.name = f"t{index}"  # the converter's own names would take megabytes
        if blocks := _blocks(tensor):
            tensor.quantization = copy.deepcopy(tensor.quantization)
            tensor.quantization.details.scales = renumbered[blocks.scales]
        graph.add(tensor)
    for original in operators:
        operator = copy.copy(original)
        operator.inputs = [renumbered[index] for index in original.inputs]
        operator.outputs = [renumbered[index] for index in original.outputs]
        operator.debugMetadataIndex = -1
        graph.subgraph.operators.append(operator)
    for side, ports in (("inputs", inputs), ("outputs", outputs)):
        graph.set_ports(side, {port: renumbered[index] for port, index in ports.items()})
        for port, index in ports.items():
            graph.tensors[renumbered[index]].name = f"{name}_{port}"
    return graph


def _blocks(tensor: Any) -> Any:
    """Blockwise quantization, which keeps its scales in a tensor of their own, or None."""
    return getattr(tensor.quantization, "details", None)


class SignatureEditor:
    def __init__(self, model: Any, signature: Any) -> None:
        self.model, self.signature, self.subgraph = model, signature, model.subgraphs[signature.subgraphIndex]
        self.tensors = self.subgraph.tensors

    @classmethod
    def new(cls, model: Any, name: str) -> "SignatureEditor":
        model.signatureDefs.append(schema.SignatureDefT([], [], name, len(model.subgraphs)))
        model.subgraphs.append(schema.SubGraphT([], [], [], [], name))
        return cls(model, model.signatureDefs[-1])

    def add(self, tensor: Any) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def tensor(self, shape: Sequence[int], kind: int = schema.TensorType.FLOAT32, scale: float | None = None) -> int:
        table = None if scale is None else quantization([scale])
        return self.add(
            schema.TensorT(list(shape), kind, name=f"n{len(self.tensors)}", quantization=table, hasRank=True)
        )

    def constant(self, values: NDArray[Any]) -> int:
        return self.add(constant(self.model, values))

    def run(self, kind: int, inputs: Sequence[int], output: int, options: Any = None) -> int:
        """Appends an operation, and returns its output."""
        codes = self.model.operatorCodes
        known = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in codes]
        if kind not in known:
            codes.append(schema.OperatorCodeT(min(kind, _PLACEHOLDER), builtinCode=kind))
        operator = schema.OperatorT([*known, kind].index(kind), list(inputs), [output], builtinOptions=options)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.subgraph.operators.append(operator)
        return output

    def ports(self, side: str) -> dict[str, int]:
        """Tensors by the names of their ports. `side` is "inputs" or "outputs"."""
        return {text(port.name): port.tensorIndex for port in getattr(self.signature, side)}

    def set_ports(self, side: str, ports: dict[str, int]) -> None:
        setattr(self.signature, side, [schema.TensorMapT(name, index) for name, index in ports.items()])
        setattr(self.subgraph, side, list(ports.values()))

    def add_port(self, side: str, name: str, index: int) -> None:
        self.tensors[index].name = f"{text(self.signature.signatureKey)}_{name}"
        self.set_ports(side, self.ports(side) | {name: index})
