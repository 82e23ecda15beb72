"""Quantizes a drafter's float .tflite file, which is small, through ai-edge-quantizer."""

from pathlib import Path
from typing import Any

from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe

from converters.export.gpu_workarounds import safe_for_gpu


def read_drafter(path: Path, quantize: str) -> Any:
    """The file as flatbuffer objects. It gets int8 beside any quantized main model: int4 would cost too many drafts."""
    if quantize == "none":
        return safe_for_gpu(flatbuffer_utils.read_model(path))
    plan = quantizer.Quantizer(str(path), recipe.dynamic_wi8_afp32())
    result = plan.quantize(enable_progress_bar=False, enable_progress_report=False)
    return safe_for_gpu(flatbuffer_utils.read_model_from_bytearray(result.quantized_model))
