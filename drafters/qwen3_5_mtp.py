"""Qwen3.5's own MTP head: one layer of its gated attention, in the `mtp.*` weights of its checkpoint.

As in vLLM, it takes the main model's hidden states after their final norm, and its own after its own.
"""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor

from drafters.config import DraftConfig
from drafters.imported import ChainedDrafter, Network, Shapes, Target, norm_shapes
from litert_executor.bundle import contract

PREFIX = "mtp."


class Qwen35Mtp(ChainedDrafter):
    RENAMED: ClassVar = {
        PREFIX: "",
        # speculators keeps the modules around the layer inside it.
        "mtp_layers.0.input_proj.": "fc.",
        "mtp_layers.0.token_layernorm.": "pre_fc_norm_embedding.",
        "mtp_layers.0.hidden_layernorm.": "pre_fc_norm_hidden.",
        "mtp_layers.0.final_layernorm.": "norm.",
        "mtp_layers.": "layers.",
    }
    NORM_OFFSET = 1.0
    HAS_GATED_ATTENTION = True

    def __init__(self, config: DraftConfig, target: Target, names: Collection[str]) -> None:
        super().__init__(config, target, names)
        self.taps = [contract.FINAL_TAP]
        self.has_qk_norm = True
        self.attention_input_size = target.hidden_size

    def shapes(self, draft_vocabulary_size: int) -> Shapes:
        size = self.target.hidden_size
        norms = norm_shapes(size, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "layers.0.input_layernorm", "norm")
        return norms | {"fc.weight": (size, 2 * size)}

    def features(self, network: Network, taps: Tensor) -> Tensor:
        return network.norm("pre_fc_norm_hidden", taps)

    def join(self, network: Network, embeddings: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([network.norm("pre_fc_norm_embedding", embeddings), features], dim=-1)
        hidden = network.linear("fc", joined)
        return hidden, network.norm("layers.0.input_layernorm", hidden)

    def finish(self, network: Network, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = network.norm("norm", hidden)
        return normed, self.features(network, normed)
