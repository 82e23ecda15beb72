"""Chooses the layers of the main model whose caches the head reads."""

from typing import Any

import torch

from converters.geometry import Geometry

_COPYING_LAYERS = 3
_PERIOD = 64


def readable_layers(model: Any) -> list[int]:
    """Those with a cache of their own whose keys have the rope that the head gets."""
    geometry = Geometry.of(model)
    return [layer for layer, cache in enumerate(geometry.caches) if len(geometry.ropes) == 1 or not cache.is_local]


@torch.no_grad()
def choose_layers(model: Any) -> list[int]:
    """The layers that copy best, the best first, and then the last that can be read.

    On random tokens that repeat, a copying ("induction") head looks at what followed the same token the time before.
    Its keys thus say what came before each slot, which is what the head needs to find its place in earlier text.
    """
    config = model.config
    tokens = torch.randint(config.vocab_size // 2, (1, _PERIOD), generator=torch.Generator().manual_seed(0))
    model.set_attn_implementation("eager")
    attentions = model.model(tokens.repeat(1, 2), output_attentions=True).attentions  # [1, heads, T, T] each
    scores = [float(weights[0].diagonal(1 - _PERIOD, 1, 2).mean(-1).max()) for weights in attentions]
    *earlier, last = readable_layers(model)
    return [*sorted(earlier, key=lambda layer: -scores[layer])[:_COPYING_LAYERS], last]
