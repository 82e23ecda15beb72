"""The aux section: small graphs for the rope, the masks and the cache updates.

Our executor runs the rope, and learns the sliding window from the mask. Masks and cache updates are otherwise for
LiteRT-LM, which knows only chains.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor, nn

from converters.export.lowering import Signatures, lower_together
from converters.modeling.geometry import Geometry
from converters.modeling.rope import Rope, angles_at
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.bundle.options import ConvertOptions
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.writer import write_tflite

_OPERATOR, _INT32 = schema.BuiltinOperator, schema.TensorType.INT32


class _Rope(nn.Module):
    def __init__(self, ropes: Sequence[Rope]) -> None:
        super().__init__()
        self.frequencies = nn.ParameterList(nn.Parameter(rope.frequencies, False) for rope in ropes)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return angles_at(list(self.frequencies), inputs[contract.INPUT_POS])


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


def placing_stages(ropes: Sequence[Rope], window: int | None, role: Role, rows: int, slots: int) -> Signatures:
    """The rope and the mask of one pass."""
    mask_inputs = {contract.INPUT_TOKENS: _zeros(1, rows), contract.TIME_STEP: _zeros()}
    if role is not Role.VERIFY:  # LiteRT-LM 0.18 would leave it all false there
        mask_inputs[contract.VALID_MASK] = torch.ones(1, rows, dtype=torch.bool)
    return {"rope": (_Rope(ropes), {contract.INPUT_POS: _zeros(rows)}), "mask": (_Mask(slots, window), mask_inputs)}


def export_aux(ropes: Sequence[Rope], options: ConvertOptions, geometry: Geometry, path: Path) -> None:
    """Writes the rope, mask and cache-update graphs for LiteRT-LM.

    Their ranges depend on T, so each is lowered by itself.
    """
    name = functools.partial(contract.stage_signature, first_width=options.widths[0])
    passes = geometry.litert_lm_passes(options)
    signatures: Signatures = {}
    for role, rows in passes:
        stages = placing_stages(ropes, geometry.window, role, rows, options.graph_context)
        signatures |= {name(stage, role, rows): signature for stage, signature in stages.items()}
    model = lower_together(signatures, path.with_suffix(".lowered"))
    for role, rows in passes:
        _add_cache_update(
            SignatureEditor.new(model, name("cache_update", role, rows)), geometry, rows, options.graph_context
        )
    write_tflite(model, path)


def _add_cache_update(graph: SignatureEditor, geometry: Geometry, rows: int, slots: int) -> None:
    """Adds one operation for each cache, which needs no lowering."""

    def integers(*values: int) -> int:
        return graph.constant(np.array(values, np.int32))

    graph.add_port("inputs", contract.INPUT_POS, positions := graph.tensor([rows], _INT32))
    slot = graph.run(_OPERATOR.SLICE, [positions, integers(0), integers(1)], graph.tensor([1], _INT32))
    parts = {"k": [integers(0, 0), slot, integers(0)], "v": [integers(0, 0, 0), slot]}
    corners = {
        kind: graph.run(_OPERATOR.CONCATENATION, inputs, graph.tensor([4], _INT32), schema.ConcatenationOptionsT())
        for kind, inputs in parts.items()
    }
    for kind, layer in geometry.cache_parts():
        cache, made, result = (graph.tensor(geometry.caches[layer].shape(kind, size)) for size in (slots, rows, slots))
        graph.add_port("inputs", contract.cache_name(kind, layer), cache)
        graph.add_port("inputs", contract.slice_name(kind, layer), made)
        graph.run(_OPERATOR.DYNAMIC_UPDATE_SLICE, [cache, made, corners[kind]], result)
        graph.add_port("outputs", contract.cache_name(kind, layer), result)


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32)
