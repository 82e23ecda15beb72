"""Gemma 4's own MTP head, `gemma4_assistant`: a few of that family's layers over the main model's caches."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from litert_torch.backend.experimental import torch_tfl  # noqa: F401 - it registers torch.ops.tfl
from torch import Tensor, nn

from converters.checkpoint import fingerprint_of, load_weights
from converters.decoder import Layers
from converters.export import Signatures
from converters.families import gemma4
from converters.geometry import Geometry, is_sliding, rope_frequencies
from converters.main_graph import place_inputs
from converters.norm import Norms
from converters.source import ASSISTANT_CLASS
from converters.stage_graphs import placing_stages
from drafters.errors import Error
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role


class Assistant(nn.Module):
    def __init__(self, model: Any, main: Geometry, norms: Norms) -> None:
        super().__init__()
        text_model = model.model
        # transformers shows its sliding layers `sliding_window` positions before the newest cached one, and that one.
        slides = any(is_sliding(layer.self_attn) for layer in text_model.layers)
        window = text_model.config.sliding_window + 2 if slides else None
        ropes = tuple(map(len, rope_frequencies(text_model)))
        self.geometry, self.own_fingerprint = (
            dataclasses.replace(main, window=window, ropes=ropes),
            fingerprint_of(model),
        )
        self._text_model = (text_model,)  # in a tuple, so that it is not exported
        self.join, self.project, self.lm_head = model.pre_projection, model.post_projection, model.lm_head
        self.layers, self.norm = Layers(text_model, gemma4.FAMILY, norms, main), norms.of(text_model.norm)
        self.clusters = _Clusters(model.masked_embedding) if model.masked_embedding else None

    @classmethod
    def load(cls, folder: Path, main: Geometry, *, for_float16: bool = False) -> "Assistant":
        model = load_weights(folder, ASSISTANT_CLASS)
        if misfit := _misfit(model, main):
            raise Error(f"The assistant in {folder} was made for another model: {misfit}. Use this model's own.")
        return cls(model, main, Norms(gemma4.FAMILY.norm_offset, for_float16))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        hidden = self.norm(self.layers(self.join(inputs[contract.ACTIVATIONS]), inputs)[0])
        logits = self.clusters(hidden, self.lm_head(hidden)) if self.clusters else self.lm_head(hidden)
        return {contract.LOGITS: logits, contract.PROJECTED_ACTIVATIONS: self.project(hidden)}

    def signatures(self, sizes: list[int]) -> Signatures:
        """One for each cache size."""
        signatures: Signatures = {}
        for slots in sorted(sizes, reverse=True):
            inputs = {
                contract.ACTIVATIONS: torch.zeros(1, 1, 2 * self.geometry.width),
                contract.INPUT_POS: torch.zeros(1, dtype=torch.int32),  # unused, but stock hands it on to the rope
                **place_inputs(self.geometry, 1, slots),
            }
            for layer in sorted({place[0] for place in self.layers.places}):
                cache = self.geometry.caches[layer]
                inputs |= {contract.cache_name(kind, layer): cache.zeros(kind, slots) for kind in "kv"}
            signatures[contract.drafter_signature(slots, context=max(sizes), reduced=False)] = self, inputs
        return signatures

    def aux(self, context: int) -> Signatures:
        return placing_stages(self._text_model[0], self.geometry.window, Role.DECODE, 1, context)


class _Clusters(nn.Module):
    """Only the tokens of the likeliest clusters keep their logits. All are computed, which keeps the shapes plain."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.centroids, self.kept = original.centroids, original.centroid_intermediate_top_k
        self.of_token = nn.Buffer((original.token_ordering.argsort() // original.vocab_size_per_centroid).int())

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        scores = self.centroids(hidden)[0]  # [1, clusters]
        best, _ = torch.ops.tfl.topk_v2(scores, self.kept)  # torch's own becomes a sort that LiteRT cannot load
        left_out = (scores < best[:, -1:]).float()
        left_out = nn.functional.embedding(self.of_token, left_out.reshape(-1, 1)).reshape(1, 1, -1)
        kept = logits * (1 - left_out)  # LiteRT's GPU accelerator has no `where` that broadcasts
        # Intel's plugin takes a maximum, but no minimum.
        least = -(-kept - left_out * logits.amax(dim=-1, keepdim=True)).amax(dim=-1, keepdim=True)
        return kept + left_out * (least - 1)


def _misfit(model: Any, main: Geometry) -> str | None:
    sizes = {
        "backbone_hidden_size": (model.backbone_hidden_size, main.width),
        "vocab_size": (model.vocab_size, main.vocabulary),
    }
    for attention in (layer.self_attn for layer in model.model.layers):
        if (source := main.last_cache(is_local=is_sliding(attention))) is None:
            return f"it reads the cache of a {attention.layer_type} layer, and this model has none"
        cache, kv_heads = main.caches[source], model.model.config.num_attention_heads // attention.num_key_value_groups
        sizes[f"{attention.layer_type} head_dim"] = attention.head_dim, cache.head_size
        sizes[f"{attention.layer_type} num_key_value_heads"] = kv_heads, cache.kv_heads
    for name, (own, needed) in sizes.items():
        if own != needed:
            return f"its {name} is {own}, and this model's is {needed}"
    clusters = model.masked_embedding
    if clusters and not (0 < clusters.centroid_intermediate_top_k <= clusters.num_centroids):
        return "its centroid_intermediate_top_k is not from 1 to its num_centroids"
    if clusters and not clusters.token_ordering.sort().values.equal(torch.arange(main.vocabulary)):
        return "its token_ordering does not list each of this model's tokens once"
    return None
