"""Torch modules to .tflite files, through litert-torch."""

from pathlib import Path

import litert_torch
from torch import Tensor, nn

Signatures = dict[str, tuple[nn.Module, dict[str, Tensor]]]


def export(signatures: Signatures, path: Path) -> None:
    """Converts each module with its sample inputs, which it takes by name."""
    converter = None
    for name, (module, inputs) in signatures.items():
        converter = (converter or litert_torch).signature(name, module.eval(), sample_kwargs=inputs)
    assert converter is not None
    converter.convert(lightweight_conversion=True, runtime_constant_folding=False).export(str(path))
