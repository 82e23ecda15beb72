"""Lowers torch modules to .tflite through litert-torch, and rewrites the operations that LiteRT's GPU gets wrong."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import litert_torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from torch import Tensor, nn

from litert_executor.bundle import contract
from litert_executor.graph.editing import SignatureEditor, add_signature, kind_of, model_beside, text

Module = Callable[..., dict[str, Tensor]]  # a torch module or a plain function, which takes its inputs by name
Signatures = dict[str, tuple[Module, dict[str, Tensor]]]  # by name: a module, and sample inputs


class _FunctionModule(nn.Module):
    """litert-torch lowers only modules."""

    def __init__(self, function: Module) -> None:
        super().__init__()
        self._function = function

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self._function(**inputs)


def lower(module: Module, inputs: dict[str, Tensor], path: Path) -> Any:
    """Writes a file of one signature, and returns it as flatbuffer objects.

    A call takes a second or more, however small the module.
    """
    torch_module = module if isinstance(module, nn.Module) else _FunctionModule(module)
    converter = litert_torch.signature("lowered", torch_module.eval(), sample_kwargs=inputs)
    converter.convert(lightweight_conversion=True, runtime_constant_folding=False).export(str(path))
    return flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))


def lower_together(signatures: Signatures, scratch: Path) -> Any:
    """Returns a model with these signatures. To save time they are lowered as one module, and then split."""

    def side_by_side(**inputs: Tensor) -> dict[str, Tensor]:
        results = {name: module(**_ports_of(name, inputs)) for name, (module, _) in signatures.items()}
        return {f"{name}__{port}": output for name, outputs in results.items() for port, output in outputs.items()}

    inputs = {
        f"{name}__{port}": sample for name, (_, samples) in signatures.items() for port, sample in samples.items()
    }
    lowered = lower(side_by_side, inputs, scratch)
    whole = SignatureEditor(lowered, lowered.signatureDefs[0])
    model = model_beside(lowered)
    for name in signatures:
        ports = (_ports_of(name, whole.ports(side)) for side in ("inputs", "outputs"))
        add_signature(model, name, whole.subgraph, *ports)
    return model


def _ports_of(name: str, ports: dict[str, Any]) -> dict[str, Any]:
    """Picks one signature's ports from those of all, which are named `SIGNATURE__PORT`."""
    return {port.removeprefix(f"{name}__"): value for port, value in ports.items() if port.startswith(f"{name}__")}


def with_gpu_workarounds(model: Any) -> Any:
    """Rewrites in place what LiteRT 2.3's GPU accelerator gets wrong. The results stay the same."""
    for signature in model.signatureDefs:
        _replace_lookups_by_gathers(SignatureEditor(model, signature))
        _duplicate_activations(SignatureEditor(model, signature))
    return model


def _replace_lookups_by_gathers(graph: SignatureEditor) -> None:
    """The GPU accelerator crashes on a lookup in a table that is not constant."""
    operators = graph.subgraph.operators
    graph.subgraph.operators = []
    for operator in operators:
        is_lookup = kind_of(graph.model, operator) == schema.BuiltinOperator.EMBEDDING_LOOKUP
        if is_lookup and graph.model.buffers[graph.tensors[operator.inputs[1]].buffer].data is None:
            indices, table = operator.inputs
            graph.run(schema.BuiltinOperator.GATHER, [table, indices], operator.outputs[0], schema.GatherOptionsT())
        else:
            graph.subgraph.operators.append(operator)


def _duplicate_activations(graph: SignatureEditor) -> None:
    """The GPU never writes an output that the LM head also reads, so the final norm's last operation runs twice."""
    subgraph = graph.subgraph
    for port in graph.signature.outputs:
        index = port.tensorIndex
        is_read = any(index in operator.inputs for operator in subgraph.operators)
        if is_read and text(port.name).endswith((contract.ACTIVATIONS, contract.TAPS)):
            twin = copy.copy(next(operator for operator in subgraph.operators if index in operator.outputs))
            port.tensorIndex = graph.tensor(graph.tensors[index].shape)
            twin.outputs = [port.tensorIndex]
            subgraph.operators.append(twin)
            subgraph.outputs = [port.tensorIndex if output == index else output for output in subgraph.outputs]
