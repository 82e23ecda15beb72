"""Reads and edits a .tflite model as the flatbuffer schema's Python objects."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from litert_executor.graph.outline import each

ABSENT = -1  # the tensor index of an optional input that is left out
_MAX_DEPRECATED_CODE = 127  # the old one-byte field for an operator's code holds this for all larger codes


def copy_with(table: Any, **fields: Any) -> Any:
    """A shallow copy of one of the schema's objects, with these fields changed, as by `dataclasses.replace`."""
    changed = copy.copy(table)
    vars(changed).update(fields)
    return changed


def rewired(operator: Any, new_indices: Mapping[int, int], **fields: Any) -> Any:
    """A copy of an operator for another subgraph, in which its tensors have `new_indices`."""
    inputs = [new_indices[index] for index in operator.inputs]
    outputs = [new_indices[index] for index in operator.outputs]
    return copy_with(operator, inputs=inputs, outputs=outputs, **fields)


def empty_model() -> Any:
    return schema.ModelT(version=3, operatorCodes=[], subgraphs=[], signatureDefs=[], buffers=[schema.BufferT()])


def model_beside(other: Any) -> Any:
    """A model without signatures that shares the other's lists of buffers and operator codes, as they grow too."""
    return copy_with(empty_model(), buffers=other.buffers, operatorCodes=other.operatorCodes)


def without_unused(model: Any) -> Any:
    """A copy of the model in which the buffers that no tensor refers to are empty."""
    used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}
    buffers = [buffer if index in used else schema.BufferT() for index, buffer in enumerate(model.buffers)]
    return copy_with(model, buffers=buffers)


def read_signatures(content: memoryview, is_wanted: Callable[[str], bool] = lambda name: True) -> Any:
    """Reads a model with only the wanted signatures, since each can take most of a second. No weight is copied."""
    packed = schema.Model.GetRootAs(content)
    model = empty_model()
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


def constant(model: Any, values: NDArray[Any]) -> Any:
    """A constant tensor, which any number of the model's subgraphs may hold."""
    model.buffers.append(schema.BufferT(data=np.ascontiguousarray(values).reshape(-1).view(np.uint8)))
    kind = getattr(schema.TensorType, values.dtype.name.upper())
    buffer = len(model.buffers) - 1
    return schema.TensorT(list(values.shape), kind, buffer, name=f"c{buffer}")  # OpenVINO finds tensors by their names


def quantization(scales: Any) -> Any:
    """The parameters of a symmetric quantization."""
    return schema.QuantizationParametersT(
        scale=np.asarray(scales, np.float32), zeroPoint=np.zeros(len(scales), np.int64)
    )


def kind_of(model: Any, operator: Any) -> int:
    """An operator's `BuiltinOperator`."""
    code = model.operatorCodes[operator.opcodeIndex]
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def text(name: str | bytes) -> str:
    """A name as a string. The schema gives bytes for names that were read from a file."""
    return name.decode() if isinstance(name, bytes) else name


def needed_for(subgraph: Any, outputs: Iterable[int]) -> tuple[list[Any], set[int]]:
    """The operators, in order, and the tensors that the outputs depend on."""
    operators = []
    tensors = set(outputs)
    for operator in reversed(subgraph.operators):
        if tensors.intersection(operator.outputs):
            operators.append(operator)
            tensors.update(operator.inputs, operator.outputs)
    return operators[::-1], tensors - {ABSENT}


def bypass(graph: "SignatureEditor", copies: Iterable[Any]) -> None:
    """Removes operators whose result equals their input. Their consumers read that input instead."""
    originals: dict[int, int] = {}
    for operator in copies:
        originals[operator.outputs[0]] = originals.get(operator.inputs[0], operator.inputs[0])
    graph.subgraph.operators = [one for one in graph.subgraph.operators if one.outputs[0] not in originals]
    for operator in graph.subgraph.operators:
        operator.inputs = [originals.get(tensor, tensor) for tensor in operator.inputs]
    graph.set_ports("outputs", {port: originals.get(tensor, tensor) for port, tensor in graph.ports("outputs").items()})


def add_signature(
    model: Any, name: str, source: Any, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> "SignatureEditor":
    """Adds a signature to the model: a copy of the part of the subgraph `source` that these outputs depend on."""
    operators, needed = needed_for(source, outputs.values())
    needed.update(inputs.values())
    blockwise = {index for index in needed if getattr(source.tensors[index].quantization, "details", None)}
    needed |= {source.tensors[index].quantization.details.scales for index in blockwise}  # a tensor of their own
    renumbered = {ABSENT: ABSENT} | {old: new for new, old in enumerate(sorted(needed))}
    graph = SignatureEditor.new(model, name)
    for index in sorted(needed):
        tensor = copy_with(source.tensors[index], name=f"t{index}")  # the converter's own names would take megabytes
        if index in blockwise:
            tensor.quantization = copy.deepcopy(tensor.quantization)
            tensor.quantization.details.scales = renumbered[tensor.quantization.details.scales]
        graph.add(tensor)
    graph.subgraph.operators = [rewired(operator, renumbered, debugMetadataIndex=-1) for operator in operators]
    for side, ports in (("inputs", inputs), ("outputs", outputs)):
        graph.set_ports(side, {port: renumbered[index] for port, index in ports.items()})
        for port, index in ports.items():
            graph.tensors[renumbered[index]].name = f"{name}_{port}"
    return graph


class SignatureEditor:
    """One signature of a model, with its subgraph. Tensors go by their indices."""

    def __init__(self, model: Any, signature: Any) -> None:
        self.model = model
        self.signature = signature
        self.subgraph = model.subgraphs[signature.subgraphIndex]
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
        """Adds a tensor for an input or for an operator's result."""
        parameters = None if scale is None else quantization([scale])
        name = f"n{len(self.tensors)}"
        return self.add(schema.TensorT(list(shape), kind, name=name, quantization=parameters, hasRank=True))

    def constant(self, values: NDArray[Any]) -> int:
        return self.add(constant(self.model, values))

    def run(self, kind: int, inputs: Sequence[int], output: int, options: Any = None) -> int:
        """Appends an operator, and returns its output."""
        codes = self.model.operatorCodes
        known = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in codes]
        if kind not in known:
            codes.append(schema.OperatorCodeT(min(kind, _MAX_DEPRECATED_CODE), builtinCode=kind))
            known.append(kind)
        operator = schema.OperatorT(known.index(kind), list(inputs), [output], builtinOptions=options)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.subgraph.operators.append(operator)
        return output

    @contextlib.contextmanager
    def inserting_before(self, operator: Any) -> Iterator[None]:
        """The operators that are appended within the block come to lie before this one."""
        operators = self.subgraph.operators
        first_new = len(operators)
        yield
        position = operators.index(operator)
        operators[position:] = operators[first_new:] + operators[position:first_new]

    def ports(self, side: str) -> dict[str, int]:
        """Tensors by the names of their ports. `side` is "inputs" or "outputs"."""
        return {text(port.name): port.tensorIndex for port in getattr(self.signature, side)}

    def set_ports(self, side: str, ports: dict[str, int]) -> None:
        setattr(self.signature, side, [schema.TensorMapT(name, index) for name, index in ports.items()])
        setattr(self.subgraph, side, list(ports.values()))

    def add_port(self, side: str, name: str, index: int) -> None:
        self.tensors[index].name = f"{text(self.signature.signatureKey)}_{name}"
        self.set_ports(side, self.ports(side) | {name: index})
