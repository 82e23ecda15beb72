"""DFlash (Chen et al., 2026): a few decoder layers that predict a whole block of tokens in one call.

A block is the last emitted token and then mask tokens. In every layer, the cached keys and values are projections of
the same features.
"""

from collections.abc import Collection
from typing import ClassVar

from torch import Tensor

from drafters.config import DraftConfig
from drafters.imported import Drafter, Network, Shapes, Target, norm_shapes
from litert_executor.bundle import contract
from litert_executor.bundle.options import MAX_ROWS
from litert_executor.errors import Error


class DFlash(Drafter):
    # Whether a row predicts the token after its own, unless the config says. Otherwise it predicts the one it masks.
    _PREDICTS_NEXT: ClassVar[bool] = False

    def __init__(self, config: DraftConfig, target: Target, names: Collection[str]) -> None:
        super().__init__(config, target, names)
        taps = config.taps(target.layer_count)
        if not taps:
            raise Error(f"The {config.kind} drafter's config.json names no layers to read. Restore that file.")
        self.taps = taps
        self.layer_count = config.layers.get("num_hidden_layers", 1)
        self.has_qk_norm = True
        self.attention_input_size = target.hidden_size

        self.block_size = config.get("block_size", int)
        self.mask_token = config.get("mask_token_id", int)
        if not (2 <= self.block_size <= MAX_ROWS and 0 <= self.mask_token < target.vocabulary_size):
            raise Error(
                f"The {config.kind} drafter has a block_size of {self.block_size} and a mask_token_id of "
                f"{self.mask_token}. Use one with 2 to {MAX_ROWS} rows, and a token of this model."
            )
        predicts_next = config.get("sample_from_anchor", bool, config.get("shift_label", bool, self._PREDICTS_NEXT))
        self.first_row = 0 if predicts_next else 1

        # Unless the config says, a block's rows all see each other, except in sliding layers.
        is_causal = config.get("is_causal", bool, config.get("causal", bool, False))
        is_specified = config.settings.get("is_causal", config.settings.get("causal")) is not None
        slides_causally = not (is_specified or config.get("sliding_window_non_causal", bool, False))
        self.causal_masks = list(contract.MASKS) if is_causal else [contract.LOCAL_MASK] * slides_causally

    def shapes(self, draft_vocabulary_size: int) -> Shapes:
        size = self.target.hidden_size
        first_norms = [f"layers.{layer}.input_layernorm" for layer in range(self.layer_count)]
        return norm_shapes(size, "hidden_norm", "norm", *first_norms) | {"fc.weight": (size, len(self.taps) * size)}

    def features(self, network: Network, taps: Tensor) -> Tensor:
        return network.norm("hidden_norm", network.project_taps("fc", taps))

    def run_block(self, network: Network, embeddings: Tensor) -> Tensor:
        """Returns the LM head's input for each row."""
        hidden = embeddings
        for layer in range(self.layer_count):
            hidden = network.layer(hidden, network.norm(f"layers.{layer}.input_layernorm", hidden))
        return network.norm("norm", hidden)
