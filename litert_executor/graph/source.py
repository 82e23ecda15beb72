"""Reads another exporter's graphs into the one form that our passes know, whichever way they were exported."""

from collections.abc import Collection
from typing import Any, BinaryIO

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind
from ai_edge_litert.schema_py_generated import TensorType

from litert_executor.bundle import cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.errors import DamagedBundleError
from litert_executor.graph import outline
from litert_executor.graph.editing import (
    ABSENT,
    SignatureEditor,
    bypass,
    constant,
    kind_of,
    read_signatures,
    text,
    without_unused,
)
from litert_executor.graph.inlining import inline_composites
from litert_executor.graph.writer import pack_tflite


class Source:
    """Some signatures of a section in the CPU/GPU layout.

    They have the contract's port names, no composite operators and no float16 arithmetic. Their weights are views of
    `file`, which is the whole bundle, wherever in it they lie.
    """

    def __init__(self, bundle: Bundle, section: str, names: Collection[str]) -> None:
        self.file = bundle.mapped()
        self.section_begin = bundle.sections[section].begin
        content = self.file[self.section_begin :][: bundle.sections[section].size]
        self.model = read_signatures(content, names.__contains__)
        self.graphs = {text(one.signatureKey): SignatureEditor(self.model, one) for one in self.model.signatureDefs}
        for graph in self.graphs.values():
            inline_composites(graph, content)
        _attach_weights(self.model, bundle, section, self.file)
        for graph in self.graphs.values():
            renamed = cpu_layout.contract_names(graph.ports("inputs"))
            for side in ("inputs", "outputs"):
                graph.set_ports(side, {renamed.get(port, port): tensor for port, tensor in graph.ports(side).items()})
            _compute_in_float32(graph)

    def write(self, file: BinaryIO) -> None:
        model = without_unused(self.model)
        model.metadata = []  # their buffers are gone
        pack_tflite(model, file)


def write_with_weights(bundle: Bundle, section: str, target: BinaryIO) -> None:
    """Writes a graph whose weights lie in a section of their own as one .tflite file."""
    content = bundle.mapped(section)
    model = schema.ModelT.InitFromPackedBuf(content)
    for buffer in model.buffers:
        if buffer.size:
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
    _attach_weights(model, bundle, section, bundle.mapped())
    model.externalBuffers = model.externalBufferGroups = None
    pack_tflite(model, target)


def _attach_weights(model: Any, bundle: Bundle, section: str, file: memoryview) -> None:
    """Gives a buffer to each tensor whose data lies in the section of weights."""
    packed = schema.Model.GetRootAs(file, bundle.sections[section].begin)
    weights = bundle.weights_of(section)
    buffers = {}
    for external in outline.each(packed, "ExternalBuffers"):
        if not weights or external.Offset() + external.Length() > weights.size:
            raise DamagedBundleError.of(bundle.path, f"incomplete: it lacks weights that its {section} section needs")
        buffers[external.Id()] = len(model.buffers)
        data = np.frombuffer(file, np.uint8, external.Length(), weights.begin + external.Offset())
        model.buffers.append(schema.BufferT(data=data))
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors if tensor.externalBuffer):
        tensor.buffer = buffers[tensor.externalBuffer]
        tensor.externalBuffer = 0


def _compute_in_float32(graph: SignatureEditor) -> None:
    """Widens a graph that was exported for a GPU's float16. Weights that are only stored so, and dequantized, stay."""
    operators = graph.subgraph.operators
    computed = [operator for operator in operators if kind_of(graph.model, operator) != Kind.DEQUANTIZE]
    used = {tensor for operator in computed for tensor in (*operator.inputs, *operator.outputs)} - {ABSENT}
    results = {tensor for operator in operators for tensor in operator.outputs}
    for index in used | results | set(graph.subgraph.inputs):
        tensor = graph.tensors[index]
        if tensor.type == TensorType.FLOAT16:
            tensor.type = TensorType.FLOAT32
            data = graph.model.buffers[tensor.buffer].data
            if data is not None:
                tensor.buffer = constant(graph.model, np.frombuffer(data, np.float16).astype(np.float32)).buffer
    bypass(graph, [operator for operator in operators if copies_floats(graph, operator)])


def copies_floats(graph: SignatureEditor, operator: Any) -> bool:
    """Whether an operator converts float32 to float32."""
    converts = kind_of(graph.model, operator) in (Kind.CAST, Kind.QUANTIZE, Kind.DEQUANTIZE)
    tensors = (*operator.inputs, *operator.outputs)
    return converts and all(graph.tensors[tensor].type == TensorType.FLOAT32 for tensor in tensors)
