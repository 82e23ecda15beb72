"""Chooses the parts of the main model's KV cache that a new head attends to."""

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from drafters.head_file import Reads

_COPYING_LAYERS = 3
_MAX_WHOLE_LAYER_CHANNELS = 256  # of a wider layer, single KV heads are read, so that the head stays small
_BLOCK_CHANNELS = 384  # that each of the head's two blocks then reads
_PERIOD = 64  # tokens, of the repeating text that finds induction heads


def readable_layers(checkpoint: Checkpoint) -> list[int]:
    """The attention layers that have a KV cache of their own, and whose keys have the rope that the head uses."""
    has_one_rope = len(checkpoint.ropes) == 1
    return [
        index
        for index, layer in enumerate(checkpoint.spec.attention_layers.values())
        if layer.has_rope and not layer.shares_cache and (has_one_rope or not layer.is_local)
    ]


def choose_reads(checkpoint: Checkpoint) -> Reads:
    """The layers or KV heads that copy best, the best first, and then all or some of the last readable layer."""
    *earlier, last = readable_layers(checkpoint)
    scores = _induction_scores(checkpoint)
    spec = checkpoint.geometry.caches[last]
    if spec.kv_heads * spec.head_size <= _MAX_WHOLE_LAYER_CHANNELS or spec.kv_heads == 1:
        earlier.sort(key=lambda layer: -scores[layer].max())
        layers = (*earlier[:_COPYING_LAYERS], last)
        return Reads(layers, (0,) * len(layers), spec.kv_heads)

    heads_per_block = max(_BLOCK_CHANNELS // spec.head_size, 1)
    of_last_layer = [(last, head) for head in range(min((heads_per_block + 1) // 2, spec.kv_heads))]
    ranked = sorted((-float(scores[layer][head]), layer, head) for layer in earlier for head in range(spec.kv_heads))
    best = [(layer, head) for _, layer, head in ranked[: 2 * heads_per_block - len(of_last_layer)]]
    layers, heads = zip(*best, *of_last_layer, strict=True)
    return Reads(layers, heads, 1)


@torch.no_grad()
def _induction_scores(checkpoint: Checkpoint) -> list[Tensor]:
    """For each attention layer, how well each KV head copies, [kv_heads].

    On random tokens that repeat, an induction head attends to what followed the same token the time before. Its keys
    thus say what came before each slot, which is what the MTP head needs to find its place in earlier text.
    """
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(checkpoint.spec.vocabulary_size // 2, (1, _PERIOD), generator=generator)
    checkpoint.model.set_attn_implementation("eager")
    attentions = checkpoint.model.model(tokens.repeat(1, 2), output_attentions=True).attentions  # [1, heads, T, T] each
    by_query_head = [weights[0].diagonal(1 - _PERIOD, 1, 2).mean(-1) for weights in attentions]
    return [
        scores.reshape(layer.kv_heads, -1).amax(-1)
        for scores, layer in zip(by_query_head, checkpoint.spec.attention_layers.values(), strict=True)
    ]
