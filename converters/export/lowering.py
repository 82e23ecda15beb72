"""Torch modules to .tflite files, through litert-torch. Each call takes a second or more, however small the module."""

from pathlib import Path
from typing import Any

import litert_torch
from ai_edge_litert.tools import flatbuffer_utils
from torch import Tensor, nn

from litert_executor.graph.editing import SignatureEditor, add_signature, empty_model

Signatures = dict[str, tuple[nn.Module, dict[str, Tensor]]]


def lower(module: nn.Module, inputs: dict[str, Tensor], path: Path) -> Any:
    """Writes a file of one signature, and returns it as flatbuffer objects. The module takes its inputs by name."""
    converter = litert_torch.signature("lowered", module.eval(), sample_kwargs=inputs)
    converter.convert(lightweight_conversion=True, runtime_constant_folding=False).export(str(path))
    return flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))


def lower_together(signatures: Signatures, scratch: Path) -> Any:
    """A model with these signatures. They are lowered as one, and then cut apart."""
    inputs = {f"{name}__{port}": one for name, (_, samples) in signatures.items() for port, one in samples.items()}
    lowered, model = lower(_Together(signatures), inputs, scratch), empty_model()
    whole = SignatureEditor(lowered, lowered.signatureDefs[0])
    model.operatorCodes, model.buffers = lowered.operatorCodes, lowered.buffers
    for name in signatures:
        add_signature(
            model, name, whole.subgraph, _own(name, whole.ports("inputs")), _own(name, whole.ports("outputs"))
        )
    return model


class _Together(nn.Module):
    def __init__(self, signatures: Signatures) -> None:
        super().__init__()
        self.parts = nn.ModuleDict({name: module for name, (module, _) in signatures.items()})

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        results = {name: module(**_own(name, inputs)) for name, module in self.parts.items()}
        return {f"{name}__{port}": one for name, outputs in results.items() for port, one in outputs.items()}


def _own(name: str, ports: dict[str, Any]) -> dict[str, Any]:
    return {port.removeprefix(f"{name}__"): one for port, one in ports.items() if port.startswith(f"{name}__")}
