"""Rotary position embeddings, in the one form that the graphs know: channel i of a head rotates with i + half."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from converters.modeling.families import FULL, SLIDING
from converters.modeling.spec import ModelSpec, QueryGain
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import LongRope
from litert_executor.bundle.options import MAX_CONTEXT


@dataclasses.dataclass(frozen=True)
class Rope:
    """One of a model's ropes.

    A partial rope takes our form once its channels are reordered, and those that do not rotate get a frequency of 0.
    yarn and longrope also scale the rotating channels. That gain is folded into the queries, for the keys too.
    """

    frequencies: Tensor  # [head_size]
    order: Tensor  # [head_size]: transformers' index of each of our channels
    gains: Tensor  # [head_size], in our order
    query_gain: QueryGain | None = None

    @classmethod
    def of(cls, inv_freq: Tensor, gain: float, head_size: int) -> Self:
        """Builds a rope from transformers' `inv_freq`, which has a frequency for each pair of rotating channels."""
        pairs = len(inv_freq)
        channels = torch.arange(head_size)
        rotating = channels[: 2 * pairs].reshape(2, -1)  # a row for each half of our head
        fixed = channels[2 * pairs :].view(2, head_size // 2 - pairs)
        order = torch.cat([rotating, fixed], dim=1).flatten()
        frequencies = torch.cat([inv_freq, torch.zeros(fixed.shape[1])]).repeat(2)
        return cls(frequencies, order, gains=torch.where(order < 2 * pairs, float(gain), 1.0))

    def as_cached(self, keys: Tensor) -> Tensor:
        """Converts transformers' keys [..., head_size] to what our KV cache holds."""
        return keys[..., self.order] / self.gains


def ropes_of(rotary: Any, spec: ModelSpec) -> tuple[Rope, ...]:
    """Returns the global rope, and the local one if the model has it. `rotary` is transformers' `rotary_emb`."""

    def read(prefix: str, head_size: int) -> Rope:
        return Rope.of(getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling"), head_size)

    layers = list(spec.attention_layers.values())
    if not spec.has_local_rope:
        return (dataclasses.replace(read("", layers[-1].head_size), query_gain=spec.query_gain),)
    head_sizes = {SLIDING if layer.is_local else FULL: layer.head_size for layer in layers}
    return tuple(read(f"{kind}_", head_sizes[kind]) for kind in (FULL, SLIDING) if kind in head_sizes)


def longrope_of(config: Any, spec: ModelSpec) -> LongRope | None:
    """Returns both sets of frequencies, if transformers' config of the text model has a longrope."""
    if config.rope_parameters.get("rope_type") != "longrope":
        return None
    length = config.rope_parameters["original_max_position_embeddings"]
    head_size = spec.attention_layers[0].head_size

    def frequencies(text_length: int) -> list[float]:
        inv_freq, gain = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=text_length)
        return Rope.of(inv_freq, gain, head_size).frequencies.tolist()

    return LongRope(length=length, short=frequencies(length), long=frequencies(length + 1))


def cos_and_sin(ropes: Sequence[Rope], positions: Tensor) -> dict[str, Tensor]:
    """Returns each rope's cosines and sines [1, T, 1, head_size], and any query gains, by their port names."""
    positions = positions.float().reshape(1, -1, 1, 1)
    angles = [positions * rope.frequencies for rope in ropes]
    tables = [table for of_rope in angles for table in (of_rope.cos(), of_rope.sin())]
    gains = {contract.QUERY_GAIN: _query_gains(ropes[0].query_gain, positions)} if ropes[0].query_gain else {}
    return dict(zip(contract.ROPES, tables, strict=False)) | gains


def _query_gains(gain: QueryGain, positions: Tensor) -> Tensor:
    """Sums the steps that each position has passed. A logarithm in the graph would round by the processor."""
    periods = torch.arange(1.0, MAX_CONTEXT // gain.period + 2)
    has_passed = (positions - (periods * gain.period - 1)).clamp(0, 1)
    steps = torch.tensor([gain.beta * math.log1p(1 / period) for period in range(1, len(periods) + 1)])
    return 1 + (has_passed * steps).sum(dim=-1, keepdim=True)
