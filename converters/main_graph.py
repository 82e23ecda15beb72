"""The main model's section: one template, stamped into prefill, chunk, decode and verify signatures."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from converters.decoder import StaticDecoder
from converters.export import export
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


def choose_telltales(config: Any) -> Telltales:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    sizes = (config.hidden_size, config.intermediate_size, config.vocab_size, config.vocab_size - 1, config.head_dim)
    return Telltales.avoiding({*sizes, heads, kv_heads, heads + kv_heads, heads + 2 * kv_heads})


def export_template(model: Any, telltales: Telltales, path: Path) -> None:
    inputs = sample_inputs(model.config, telltales.rows, telltales.slots)
    export({"template": (_Template(StaticDecoder(model)), inputs)}, path)


def sample_inputs(config: Any, rows: int, slots: int) -> dict[str, Tensor]:
    inputs = {
        contract.EMBEDDINGS: torch.zeros(1, rows, config.hidden_size),
        contract.COS: torch.zeros(1, rows, 1, config.head_dim),
        contract.SIN: torch.zeros(1, rows, 1, config.head_dim),
        contract.MASK: torch.zeros(1, 1, rows, slots + rows),
        contract.LAST_TOKEN_POS: torch.zeros(1, dtype=torch.int32),
    }
    for kind, layer in cache_parts(config):
        inputs[contract.cache_name(kind, layer)] = empty_cache(config, kind, slots)
    return inputs


def stamp_for(name: str, shape: Shape, config: Any) -> Stamp:
    outputs = {(slice_name := contract.slice_name(*part)): slice_name for part in cache_parts(config)}
    if shape.role is not Role.PREFILL:
        outputs |= {score: _LAST + score if shape.role is Role.CHUNK else score for score in _SCORES}
    return Stamp(name, shape.rows, shape.slots, outputs, () if shape.role is Role.CHUNK else (contract.LAST_TOKEN_POS,))


def cache_parts(config: Any) -> list[tuple[str, int]]:
    return [(kind, layer) for layer in range(config.num_hidden_layers) for kind in "kv"]


def empty_cache(config: Any, kind: str, slots: int) -> Tensor:
    sizes = (slots, config.head_dim) if kind == "k" else (config.head_dim, slots)
    return torch.zeros(1, config.num_key_value_heads, *sizes)
