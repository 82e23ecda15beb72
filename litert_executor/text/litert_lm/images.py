"""How another exporter's bundle takes images, from its model type and the shapes of its vision graphs."""

import math
import re
from typing import Any

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.conformance import Ports
from litert_executor.graph import outline
from litert_executor.images.settings import ImageSettings

_VISION_BIDIRECTIONAL = 3  # of LiteRT-LM's AttentionMaskType
_GEMMA_3_MARKERS = ("<start_of_image>", "<image_soft_token>")


class NoImagesError(Exception):
    """Why a bundle's vision sections cannot be used."""


def image_settings(bundle: Bundle, type_name: str, fields: dict[str, Any]) -> ImageSettings:
    """`fields` are those that the bundle sets for its model type."""
    if not bundle.sections.keys() >= {contract.VISION_ADAPTER, contract.EMBEDDER}:
        raise NoImagesError("it lacks a vision adapter or an embedder")
    encoder = _largest(bundle, contract.VISION_ENCODER)
    adapter = _largest(bundle, contract.VISION_ADAPTER)
    known = {contract.IMAGES, contract.PATCH_POSITIONS}
    if contract.IMAGES not in encoder.inputs or encoder.inputs.keys() - known or len(adapter.inputs) != 1:
        raise NoImagesError(f"its vision encoder takes {', '.join(encoder.inputs):.100}, and not {contract.IMAGES}")

    (embeddings,) = adapter.outputs.values()
    found: dict[str, Any] = {"tile_rows": math.prod(embeddings.shape[:-1]), **_text(type_name, fields)}
    found |= _tiling(encoder, found["tile_rows"], fields)
    if (type_name == "gemma4" or fields.get("add_image_end")) and contract.END_OF_VISION in bundle.sections:
        (end,) = _largest(bundle, contract.END_OF_VISION).outputs.values()
        found["end_rows"] = math.prod(end.shape[:-1])
    if type_name == "lfm2":
        found["mean"] = list(fields.get("normalization_mean", [0.5] * 3))
        found["deviation"] = list(fields.get("normalization_std", [0.5] * 3))
        found["rescale"] = fields.get("normalization_rescale_factor", 1 / 255)
    masks = bundle.mask_settings()
    if _VISION_BIDIRECTIONAL in (masks.attention_mask_type, masks.local_attention_mask_type):
        found["bidirectional"] = "all" if masks.attention_mask_type == _VISION_BIDIRECTIONAL else "sliding"
    return ImageSettings(**found)


def _tiling(encoder: Ports, rows: int, fields: dict[str, Any]) -> dict[str, Any]:
    shape = encoder.inputs[contract.IMAGES].shape
    if len(shape) == 4 and shape[3] == 3:
        return {"tiling": "whole", "tile_size": (shape[2], shape[1])}
    if len(shape) != 3:
        raise NoImagesError(f"its vision encoder takes images of shape {list(shape)}")
    patch_size = math.isqrt(shape[2] // 3)
    pooling = math.isqrt(shape[1] // rows)
    if contract.PATCH_POSITIONS not in encoder.inputs:  # then its patches are a square
        return {"tiling": "whole", "patch_size": patch_size, "tile_size": (patch_size * math.isqrt(shape[1]),) * 2}
    most_rows = min(fields.get("max_num_patches", shape[1]) // pooling**2, rows)
    return {"tiling": "patches", "patch_size": patch_size, "pooling": pooling, "tile_rows": most_rows}


def _text(type_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The markers of a model type, and what LiteRT-LM 0.20 writes around an image for it."""

    def token(field: str, default: str = "") -> str:
        return str(getattr(fields.get(field), "token_str", "") or default)

    start = "start_of_image_token"
    if type_name in ("gemma3", "gemma3n"):
        return {"markers": _GEMMA_3_MARKERS, "opening": "\n\n" + token(start, "<start_of_image>"), "closing": "\n\n"}
    if type_name == "gemma4":
        return {"markers": ("<|image|>", "<start_of_image>"), "opening": token(start, "<|image>")}
    if type_name == "lfm2":
        opening = token(start, "<|image_start|>")
        return {"markers": ("<image>",), "opening": opening, "closing": token("end_of_image_token", "<|image_end|>")}
    if type_name == "fast_vlm":
        return {"markers": ("<image_soft_token>",)}
    if type_name == "generic_model" and fields.get("image_enabled") and fields.get("image_token_regex"):
        alternatives = re.split(r"(?<!\\)\|", fields["image_token_regex"].strip("()"))
        return {
            "markers": [re.sub(r"\\(.)", r"\1", marker) for marker in alternatives],
            "opening": fields.get("image_prefix", "") + token(start),
            "closing": fields.get("image_suffix", ""),
        }
    raise NoImagesError(f"we know no way to give images to its llm_model_type, {type_name}")


def _largest(bundle: Bundle, section: str) -> Ports:
    signatures = outline.signature_ports(bundle, section).values()
    if not signatures:
        raise NoImagesError(f"its {section} has no signatures")
    return max(signatures, key=lambda ports: sum(math.prod(port.shape) for port in ports.inputs.values()))
