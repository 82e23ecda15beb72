"""Checks the vision encoder against what transformers made of a test pattern when the bundle was converted."""

from collections.abc import Iterator

import numpy as np

from litert_executor.bundle import contract
from litert_executor.check.report import Case
from litert_executor.executor.image_encoder import probe_pixels, sketch
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.images.settings import ImageSettings

# As a share of the embeddings' norm. Those of another image are about 1 away.
_FLOAT_TOLERANCE = 5e-3
_ROUNDED_TOLERANCE = 0.3


def check_encoder(executor: NpuExecutor) -> Iterator[Case]:
    manifest = executor.bundle.manifest()
    if not manifest.images:
        if contract.VISION_ENCODER in executor.bundle.sections:
            yield Case("images", "the vision encoder", skipped="another exporter's bundle records no embeddings")
        return
    settings = ImageSettings(**manifest.images)
    found = sketch(executor.runner.image_encoder.encode(probe_pixels(settings), settings))
    error = np.linalg.norm(found - settings.expected) / np.linalg.norm(settings.expected)
    is_exact = manifest.quantize == "none" and executor.accelerator == "cpu"
    tolerance = _FLOAT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE
    failure = f"differs from transformers' by {error:.2g}, where {tolerance:g} is allowed"
    yield Case("images", "the vision encoder", None if error <= tolerance else failure)
