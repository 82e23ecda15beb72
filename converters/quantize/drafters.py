"""Quantizes a drafter's float .tflite file, which is small, through ai-edge-quantizer."""

from pathlib import Path
from typing import Any

from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe

from converters.export.lowering import with_gpu_workarounds


def read_drafter(path: Path, quantize: str) -> Any:
    """Returns the file as flatbuffer objects, in int8 beside any quantized model: int4 would lose too many drafts."""
    if quantize == "none":
        return with_gpu_workarounds(flatbuffer_utils.read_model(path))
    plan = quantizer.Quantizer(str(path), recipe.dynamic_wi8_afp32())
    result = plan.quantize(enable_progress_bar=False, enable_progress_report=False)
    return with_gpu_workarounds(flatbuffer_utils.read_model_from_bytearray(result.quantized_model))
