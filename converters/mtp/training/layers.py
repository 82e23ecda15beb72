"""Chooses the layers of the main model whose caches the head reads."""

import torch

from converters.checkpoint.checkpoint import Checkpoint

_COPYING_LAYERS = 3
_PERIOD = 64


def readable_layers(checkpoint: Checkpoint) -> list[int]:
    """The layers that have a cache of their own, whose keys have the rope that the head gets."""
    return [
        index
        for index, layer in enumerate(checkpoint.spec.layers)
        if layer.has_rope and not layer.shares_cache and (len(checkpoint.ropes) == 1 or not layer.is_local)
    ]


@torch.no_grad()
def choose_layers(checkpoint: Checkpoint) -> list[int]:
    """The layers that copy best, the best first, and then the last that can be read.

    On random tokens that repeat, a copying ("induction") head looks at what followed the same token the time before.
    Its keys thus say what came before each slot, which is what the head needs to find its place in earlier text.
    """
    model = checkpoint.model
    tokens = torch.randint(
        checkpoint.spec.vocabulary_size // 2, (1, _PERIOD), generator=torch.Generator().manual_seed(0)
    )
    model.set_attn_implementation("eager")
    attentions = model.model(tokens.repeat(1, 2), output_attentions=True).attentions  # [1, heads, T, T] each
    scores = [float(weights[0].diagonal(1 - _PERIOD, 1, 2).mean(-1).max()) for weights in attentions]
    *earlier, last = readable_layers(checkpoint)
    return [*sorted(earlier, key=lambda layer: -scores[layer])[:_COPYING_LAYERS], last]
