"""Torch modules to .tflite files, through litert-torch and ai-edge-quantizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import litert_torch
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe
from torch import Tensor, nn

_RECIPES = {"int8": recipe.dynamic_wi8_afp32}


def export(signatures: Mapping[str, tuple[nn.Module, dict[str, Tensor]]], path: Path) -> None:
    """Converts each module with its sample inputs, which it takes by name."""
    converter = None
    for name, (module, inputs) in signatures.items():
        converter = (converter or litert_torch).signature(name, module.eval(), sample_kwargs=inputs)
    assert converter is not None
    converter.convert(lightweight_conversion=True, runtime_constant_folding=False).export(str(path))


def read_template(path: Path, quantize: str = "none") -> Any:
    """A float .tflite file as flatbuffer objects, quantized as asked."""
    if quantize == "none":
        return flatbuffer_utils.read_model(path)
    result = quantizer.Quantizer(str(path), _RECIPES[quantize]()).quantize(
        enable_progress_bar=False, enable_progress_report=False
    )
    return flatbuffer_utils.read_model_from_bytearray(result.quantized_model)
