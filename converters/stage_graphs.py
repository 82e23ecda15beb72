"""The small graphs around the main model: the embedder, and the aux section's rope, masks and cache updates.

Our executor runs the embedder and rope. Masks and cache updates are for stock LiteRT-LM, which knows only chains.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from litert_torch.generative.custom_ops.dynamic_update_slice import dynamic_update_slice
from torch import Tensor, nn

from converters.export import export
from converters.main_graph import cache_parts, empty_cache
from converters.stamping import Stamp, Telltales
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.options import ConvertOptions


class Embedder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.table = model.get_input_embeddings()

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {contract.EMBEDDINGS: self.table(inputs[contract.TOKEN_IDS].clamp(min=0))}  # stock may pad with -1


class Rope(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        # transformers has applied the checkpoint's rope scaling to these.
        self.frequencies = nn.Buffer(model.model.rotary_emb.inv_freq.repeat(2))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        angles = inputs[contract.INPUT_POS].float().reshape(1, -1, 1, 1) * self.frequencies
        return {contract.COS: angles.cos(), contract.SIN: angles.sin()}


class _Mask(nn.Module):
    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots = slots

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        rows = torch.arange(inputs[contract.INPUT_TOKENS].shape[1], dtype=torch.int32)
        valid = inputs.get(contract.VALID_MASK, torch.ones(1, len(rows), dtype=torch.bool))
        on_cache = (torch.arange(self.slots, dtype=torch.int32) < inputs[contract.TIME_STEP]).expand(len(rows), -1)
        on_rows = ((rows < rows[:, None]) & valid) | (rows == rows[:, None])
        return {contract.MASK: torch.where(torch.cat([on_cache, on_rows], dim=-1), 0.0, contract.MASKED)[None, None]}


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
    export({"template": (Embedder(model), {contract.TOKEN_IDS: _zeros(1, telltales.rows)})}, path)


def embedder_stamps(options: ConvertOptions, config: Any) -> Iterable[Stamp]:
    names = {
        contract.stage_signature("embedder", shape.role, shape.rows, first_width=options.widths[0]): shape.rows
        for shape in options.shapes(config.head_dim)
    }
    return [Stamp(name, rows, 0, {contract.EMBEDDINGS: contract.EMBEDDINGS}) for name, rows in names.items()]


def export_aux(model: Any, options: ConvertOptions, path: Path) -> None:
    """For the signatures that stock runs. They hold ranges that depend on T, so they cannot be stamped."""
    config, first_width = model.config, options.widths[0]
    signatures: dict[str, tuple[nn.Module, dict[str, Tensor]]] = {}
    for role, rows in options.stock_passes(config.head_dim):
        mask_inputs = {contract.INPUT_TOKENS: _zeros(1, rows), contract.TIME_STEP: _zeros()}
        if role is not Role.VERIFY:  # stock 0.18 would leave it all false there
            mask_inputs[contract.VALID_MASK] = torch.ones(1, rows, dtype=torch.bool)
        update_inputs = {contract.INPUT_POS: _zeros(rows)}
        for kind, layer in cache_parts(config):
            update_inputs[contract.cache_name(kind, layer)] = empty_cache(config, kind, options.context)
            update_inputs[contract.slice_name(kind, layer)] = empty_cache(config, kind, rows)
        stages = {
            "rope": (Rope(model), {contract.INPUT_POS: _zeros(rows)}),
            "mask": (_Mask(options.context), mask_inputs),
            "cache_update": (_CacheUpdate(), update_inputs),
        }
        for stage, signature in stages.items():
            signatures[contract.stage_signature(stage, role, rows, first_width=first_width)] = signature
    export(signatures, path)


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32)
