"""The main model's section: one template, stamped into prefill, chunk, decode and verify signatures."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from converters.decoder import StaticDecoder
from converters.export import export
from converters.geometry import Geometry
from converters.stamping import Stamp, Telltales
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape

_SCORES = (contract.LOGITS, contract.ACTIVATIONS)
_LAST = "last_"


class _Template(nn.Module):
    """Has the outputs of every role. A stamp keeps its own, and loses the operations that only the others need."""

    def __init__(self, decoder: StaticDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        hidden, slices = self.decoder(inputs)
        last = nn.functional.embedding(inputs[contract.LAST_TOKEN_POS], hidden[0])[None]  # [1, 1, D]
        last_scores = {_LAST + name: tensor for name, tensor in self.decoder.score(last).items()}
        return slices | self.decoder.score(hidden) | last_scores


def choose_telltales(model: Any) -> Telltales:
    geometry, heads = Geometry.of(model), model.config.num_attention_heads
    sizes = {size for weight in model.parameters() for size in weight.shape} | {geometry.vocabulary - 1}
    counts = {heads + times * cache.kv_heads for cache in geometry.caches for times in (0, 1, 2)}
    return Telltales.avoiding({*sizes, *counts, *geometry.head_sizes, *range(1, len(model.model.layers) + 1)})


def export_template(decoder: StaticDecoder, geometry: Geometry, telltales: Telltales, path: Path) -> None:
    export({"template": (_Template(decoder), sample_inputs(geometry, telltales.rows, telltales.slots))}, path)


def sample_inputs(geometry: Geometry, rows: int, slots: int) -> dict[str, Tensor]:
    inputs = {contract.EMBEDDINGS: torch.zeros(1, rows, geometry.width), **place_inputs(geometry, rows, slots)}
    inputs[contract.LAST_TOKEN_POS] = torch.zeros(1, dtype=torch.int32)
    if geometry.per_layer:
        inputs[contract.PER_LAYER_EMBEDDINGS] = torch.zeros(1, rows, *geometry.per_layer)
    for kind, layer in geometry.cache_parts():
        inputs[contract.cache_name(kind, layer)] = geometry.caches[layer].zeros(kind, slots)
    return inputs


def place_inputs(geometry: Geometry, rows: int, slots: int) -> dict[str, Tensor]:
    """The ropes and the masks."""
    sizes = [size for size in geometry.ropes for _ in ("cos", "sin")]
    ropes = {name: torch.zeros(1, rows, 1, size) for name, size in zip(contract.ROPES, sizes, strict=False)}
    masks = contract.MASKS[: 2 if geometry.window else 1]
    return ropes | {name: torch.zeros(1, 1, rows, slots + rows) for name in masks}


def stamp_for(name: str, shape: Shape, geometry: Geometry) -> Stamp:
    outputs = {(slice_name := contract.slice_name(*part)): slice_name for part in geometry.cache_parts()}
    if shape.role is not Role.PREFILL:
        outputs |= {score: _LAST + score if shape.role is Role.CHUNK else score for score in _SCORES}
    return Stamp(name, shape.rows, shape.slots, outputs, () if shape.role is Role.CHUNK else (contract.LAST_TOKEN_POS,))
