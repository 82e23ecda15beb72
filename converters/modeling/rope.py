"""Rotary position embeddings, in the one form that the graphs know: channel i of a head turns with i + half."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from converters.modeling.families import FULL, SLIDING
from converters.modeling.spec import ModelSpec
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import LongRope


@dataclasses.dataclass(frozen=True)
class Rope:
    """A partial rope takes that form once the channels are reordered, and those that stay get a frequency of 0.

    yarn and longrope also magnify the channels that turn. The query projection takes that over, for the keys too.
    """

    frequencies: Tensor  # [head_size]
    order: Tensor  # [head_size]: which of transformers' channels each of ours is
    gains: Tensor  # [head_size], in our order

    @classmethod
    def of(cls, turning: Tensor, gain: float, head_size: int) -> "Rope":
        """Builds a rope. `turning` has a frequency for each pair of channels that turns."""
        pairs, channels = len(turning), torch.arange(head_size)
        turned, still = channels[: 2 * pairs].reshape(2, -1), channels[2 * pairs :].view(2, head_size // 2 - pairs)
        order = torch.cat([turned, still], dim=1).flatten()
        frequencies = torch.cat([turning, torch.zeros(still.shape[1])]).repeat(2)
        return cls(frequencies, order, torch.where(order < 2 * pairs, float(gain), 1.0))

    def as_cached(self, keys: Tensor) -> Tensor:
        """Rearranges transformers' keys [..., head_size] as our cache holds them."""
        return keys[..., self.order] / self.gains


def ropes_of(rotary: Any, spec: ModelSpec) -> tuple[Rope, ...]:
    """The model's rope and, if local layers have another, that. `rotary` is transformers' module, which scales them."""
    sizes = {layer.is_local and spec.has_local_rope: layer.head_size for layer in spec.layers}
    prefixes = {False: f"{FULL}_", True: f"{SLIDING}_"} if spec.has_local_rope else {False: ""}
    return tuple(
        Rope.of(getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling"), sizes[is_local])
        for is_local, prefix in prefixes.items()
        if is_local in sizes
    )


def longrope_of(config: Any, head_size: int) -> LongRope | None:
    """Both sets of frequencies, if transformers' config of the text model has a longrope."""
    if config.rope_parameters.get("rope_type") != "longrope":
        return None
    length = config.rope_parameters["original_max_position_embeddings"]

    def frequencies(text_length: int) -> list[float]:
        turning, gain = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=text_length)
        return Rope.of(turning, gain, head_size).frequencies.tolist()

    return LongRope(length=length, short=frequencies(length), long=frequencies(length + 1))


def angles_at(frequencies: Sequence[Tensor], positions: Tensor) -> dict[str, Tensor]:
    """The cosines and sines [1, T, 1, head_size] of each rope, by the contract's names."""
    angles = [positions.float().reshape(1, -1, 1, 1) * one for one in frequencies]
    return dict(zip(contract.ROPES, (part for one in angles for part in (one.cos(), one.sin())), strict=False))
