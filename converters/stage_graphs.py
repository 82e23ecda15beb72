"""The small graphs around the main model: the embedder, and the aux section's rope, masks and cache updates.

Our executor runs the embedder and rope, and learns the sliding window from the mask. Masks and cache updates are
otherwise for stock LiteRT-LM, which knows only chains.
"""

from pathlib import Path
from typing import Any

import torch
from litert_torch.generative.custom_ops.dynamic_update_slice import dynamic_update_slice
from torch import Tensor, nn

from converters.export import Signatures, export
from converters.geometry import Geometry, rope_frequencies
from converters.stamping import Stamp, Telltales
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.options import ConvertOptions


class Embedder(nn.Module):
    def __init__(self, table: nn.Module, shape: tuple[int, ...] = (-1,)) -> None:
        """`shape` is that of one token's embedding."""
        super().__init__()
        self.table, self.shape = table, shape

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        tokens = inputs[contract.TOKEN_IDS].clamp(min=0)  # stock may pad with -1
        return {contract.EMBEDDINGS: self.table(tokens).reshape(*tokens.shape, *self.shape)}


class Rope(nn.Module):
    def __init__(self, text_model: Any) -> None:
        super().__init__()
        self.frequencies = nn.ParameterList(nn.Parameter(one, False) for one in rope_frequencies(text_model))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        angles = [inputs[contract.INPUT_POS].float().reshape(1, -1, 1, 1) * one for one in self.frequencies]
        return dict(zip(contract.ROPES, (part for one in angles for part in (one.cos(), one.sin())), strict=False))


class _Mask(nn.Module):
    def __init__(self, slots: int, window: int | None) -> None:
        super().__init__()
        self.slots, self.window = slots, window

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        rows = torch.arange(inputs[contract.INPUT_TOKENS].shape[1], dtype=torch.int32)
        slots, cached = torch.arange(self.slots, dtype=torch.int32), inputs[contract.TIME_STEP]
        valid = inputs.get(contract.VALID_MASK, torch.ones(1, len(rows), dtype=torch.bool))
        on_rows = ((rows < rows[:, None]) & valid) | (rows == rows[:, None])
        seen = {contract.MASK: torch.cat([(slots < cached).expand(len(rows), -1), on_rows], dim=-1)}
        if self.window:
            near = torch.cat([slots - cached, rows]) > rows[:, None] - self.window
            seen[contract.LOCAL_MASK] = seen[contract.MASK] & near
        return {name: torch.where(one, 0.0, contract.MASKED)[None, None] for name, one in seen.items()}


class _CacheUpdate(nn.Module):
    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        slot, zero = inputs[contract.INPUT_POS][0], torch.zeros((), dtype=torch.int32)
        corners = {"k": [zero, zero, slot, zero], "v": [zero, zero, zero, slot]}
        return {
            contract.cache_name(kind, layer): dynamic_update_slice(
                inputs[contract.cache_name(kind, layer)], inputs[contract.slice_name(kind, layer)], corners[kind]
            )
            for kind, layer in contract.cache_parts(inputs)
        }


def export_embedder_template(model: Any, telltales: Telltales, path: Path) -> None:
    export(
        {"template": (Embedder(model.get_input_embeddings()), {contract.TOKEN_IDS: _zeros(1, telltales.rows)})}, path
    )


def embedder_rows(stage: str, options: ConvertOptions, geometry: Geometry) -> dict[str, int]:
    """By signature."""
    return {
        contract.stage_signature(stage, shape.role, shape.rows, first_width=options.widths[0]): shape.rows
        for shape in geometry.shapes(options)
    }


def embedder_stamps(options: ConvertOptions, geometry: Geometry) -> list[Stamp]:
    outputs = {contract.EMBEDDINGS: contract.EMBEDDINGS}
    return [Stamp(name, rows, 0, outputs) for name, rows in embedder_rows("embedder", options, geometry).items()]


def placing_stages(text_model: Any, window: int | None, role: Role, rows: int, slots: int) -> Signatures:
    """The rope and the mask of one pass."""
    mask_inputs = {contract.INPUT_TOKENS: _zeros(1, rows), contract.TIME_STEP: _zeros()}
    if role is not Role.VERIFY:  # stock 0.18 would leave it all false there
        mask_inputs[contract.VALID_MASK] = torch.ones(1, rows, dtype=torch.bool)
    return {"rope": (Rope(text_model), {contract.INPUT_POS: _zeros(rows)}), "mask": (_Mask(slots, window), mask_inputs)}


def export_aux(model: Any, options: ConvertOptions, geometry: Geometry, path: Path) -> None:
    """For the signatures that stock runs. They hold ranges that depend on T, so they cannot be stamped."""
    signatures: Signatures = {}
    for role, rows in geometry.stock_passes(options):
        update_inputs = {contract.INPUT_POS: _zeros(rows)}
        for kind, layer in geometry.cache_parts():
            update_inputs[contract.cache_name(kind, layer)] = geometry.caches[layer].zeros(kind, options.context)
            update_inputs[contract.slice_name(kind, layer)] = geometry.caches[layer].zeros(kind, rows)
        stages = placing_stages(model.model, geometry.window, role, rows, options.context)
        for stage, signature in (stages | {"cache_update": (_CacheUpdate(), update_inputs)}).items():
            signatures[contract.stage_signature(stage, role, rows, first_width=options.widths[0])] = signature
    export(signatures, path)


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32)
