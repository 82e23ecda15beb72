"""Chooses the KV heads of the main model's cache that the head reads."""

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from drafters.head_file import Reads

_COPYING_LAYERS = 3
_WHOLE_LAYER = 256  # channels. Of a layer with more, single KV heads are read, so that the head does not grow with it.
_BLOCK_CHANNELS = 384  # that each of the head's two blocks then reads
_PERIOD = 64


def readable_layers(checkpoint: Checkpoint) -> list[int]:
    """The layers that have a cache of their own, whose keys have the rope that the head gets."""
    return [
        index
        for index, layer in enumerate(checkpoint.spec.layers)
        if layer.has_rope and not layer.shares_cache and (len(checkpoint.ropes) == 1 or not layer.is_local)
    ]


def choose_reads(checkpoint: Checkpoint) -> Reads:
    """The layers or KV heads that copy best, the best first, and then some of the last layer that can be read."""
    *earlier, last = readable_layers(checkpoint)
    scores, size = _copying_scores(checkpoint), checkpoint.spec.layers[last]
    if size.kv_heads * size.head_size <= _WHOLE_LAYER or size.kv_heads == 1:
        layers = [*sorted(earlier, key=lambda layer: -scores[layer].max())[:_COPYING_LAYERS], last]
        return Reads(tuple(layers), (0,) * len(layers), size.kv_heads)
    count = max(_BLOCK_CHANNELS // size.head_size, 1)
    late = [(last, head) for head in range(min((count + 1) // 2, size.kv_heads))]
    heads = [(layer, head) for layer in earlier for head in range(size.kv_heads)]
    best = sorted(heads, key=lambda one: -scores[one[0]][one[1]])[: 2 * count - len(late)]
    return Reads(tuple(layer for layer, _ in best + late), tuple(head for _, head in best + late), 1)


@torch.no_grad()
def _copying_scores(checkpoint: Checkpoint) -> list[Tensor]:
    """For each layer, how well each KV head copies.

    On random tokens that repeat, a copying ("induction") head looks at what followed the same token the time before.
    Its keys thus say what came before each slot, which is what the head needs to find its place in earlier text.
    """
    model, spec = checkpoint.model, checkpoint.spec
    tokens = torch.randint(spec.vocabulary_size // 2, (1, _PERIOD), generator=torch.Generator().manual_seed(0))
    model.set_attn_implementation("eager")
    attentions = model.model(tokens.repeat(1, 2), output_attentions=True).attentions  # [1, heads, T, T] each
    return [
        weights[0].diagonal(1 - _PERIOD, 1, 2).mean(-1).reshape(layer.kv_heads, -1).amax(-1)
        for weights, layer in zip(attentions, spec.layers, strict=True)
    ]
