"""EAGLE-3 (Li et al., 2025): one decoder layer whose attention takes a token's embedding beside the fused taps."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor

from drafters.config import DraftConfig
from drafters.imported import ChainedDrafter, Network, Shapes, Target, norm_shapes
from litert_executor.errors import Error


class Eagle3(ChainedDrafter):
    RENAMED: ClassVar = {"model.": "", "midlayer.": "layers.0."}

    def __init__(self, config: DraftConfig, target: Target, names: Collection[str]) -> None:
        super().__init__(config, target, names)
        if config.layers.get("num_hidden_layers", 1) != 1:
            raise Error(
                f"The EAGLE-3 drafter has {config.layers['num_hidden_layers']} layers, and its makers disagree on what "
                "the later ones take. Use one with a single layer."
            )
        layers = target.layer_count
        self.taps = config.taps(layers) or [min(2, layers), layers // 2, max(layers - 3, 0)]
        self.has_qk_norm = "layers.0.self_attn.q_norm.weight" in names
        self.attention_input_size = 2 * target.hidden_size
        self._norms_joined_taps = config.get("norm_before_fc", bool, False)
        self._tap_norms = [f"fc_norm.{tap}" for tap in range(len(self.taps))] * config.get("fc_norm", bool, False)
        self._norms_residual = config.get("norm_before_residual", bool, False)
        self._norms_output = config.get("norm_output", bool, False)

    def shapes(self, draft_vocabulary_size: int) -> Shapes:
        size = self.target.hidden_size
        shapes = norm_shapes(size, "layers.0.input_layernorm", "layers.0.hidden_norm", "norm", *self._tap_norms)
        if self._norms_joined_taps:
            shapes |= norm_shapes(len(self.taps) * size, "input_norm")
        return shapes | {"fc.weight": (size, len(self.taps) * size)}

    def features(self, network: Network, taps: Tensor) -> Tensor:
        if self._norms_joined_taps:
            return network.linear("fc", network.norm("input_norm", taps))
        if self._tap_norms:
            normed = map(network.norm, self._tap_norms, taps.chunk(len(self.taps), dim=-1))
            return network.linear("fc", torch.cat(list(normed), dim=-1))
        return network.project_taps("fc", taps)

    def join(self, network: Network, embeddings: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        normed = network.norm("layers.0.hidden_norm", features)
        attention_input = torch.cat([network.norm("layers.0.input_layernorm", embeddings), normed], dim=-1)
        return normed if self._norms_residual else features, attention_input

    def finish(self, network: Network, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = network.norm("norm", hidden)
        return normed, normed if self._norms_output else hidden
