"""Gemma 4's own MTP head, `gemma4_assistant`: a few of that family's layers over the main model's caches."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from litert_torch.backend.experimental import torch_tfl  # noqa: F401 - it registers torch.ops.tfl
from torch import Tensor, nn

from converters.checkpoint import model as models
from converters.checkpoint.weights import fingerprint_of, read_weights
from converters.export.lowering import Signatures
from converters.export.stage_graphs import placing_stages
from converters.modeling import weight_mapping
from converters.modeling.decoder import run_layers
from converters.modeling.families import FULL, SLIDING, gemma4
from converters.modeling.geometry import Geometry
from converters.modeling.layer import Weights
from converters.modeling.rope import ropes_of
from converters.modeling.spec import ModelSpec
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role
from litert_executor.errors import Error


class Assistant(nn.Module):
    def __init__(self, model: Any, spec: ModelSpec, main: Geometry, fingerprint: str, *, for_npu: bool) -> None:
        super().__init__()
        self.spec, self.ropes, self.own_fingerprint = spec, ropes_of(model.model.rotary_emb, spec), fingerprint
        # transformers shows its sliding layers `sliding_window` positions before the newest cached one, and that one.
        window = spec.window + 2 if spec.window and spec.is_local else None
        self.geometry = dataclasses.replace(main, window=window, ropes=tuple(len(one.order) for one in self.ropes))
        self.join, self.project, self.lm_head = model.pre_projection, model.post_projection, model.lm_head
        self.clusters = _Clusters(model.masked_embedding, for_npu) if model.masked_embedding else None
        read, self._for_npu = model.state_dict().get, for_npu
        parts = [*weight_mapping.all_weights(spec, self.ropes, read), weight_mapping.final_norm(spec, read)]
        self.parts = nn.ModuleList(nn.ParameterDict(part).requires_grad_(False) for part in parts)

    @classmethod
    def load(cls, folder: Path, main: Geometry, *, for_npu: bool = False) -> "Assistant":
        config = models.read_config(folder)
        model = models.empty_model("Gemma4AssistantForCausalLM", config, folder)
        stored = read_weights(folder, is_tied=config.tie_word_embeddings, is_multimodal=False)
        models.load_whole(model, weights := models.fitting(model, stored, folder))
        if misfit := _misfit(model, spec := gemma4.describe(model.model.config), main):
            raise Error(f"The assistant in {folder} was made for another model: {misfit}. Use this model's own.")
        return cls(model, spec, main, fingerprint_of(weights, folder), for_npu=for_npu)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        *weights, final = (Weights(part, self.spec.epsilon, self._for_npu) for part in self.parts)  # type: ignore[arg-type]
        hidden, _ = run_layers(self.spec, self.geometry, weights, self.join(inputs[contract.ACTIVATIONS]), inputs)
        hidden = final.norm("norm", hidden)
        logits = self.clusters(hidden, self.lm_head(hidden)) if self.clusters else self.lm_head(hidden)
        return {contract.LOGITS: logits, contract.PROJECTED_ACTIVATIONS: self.project(hidden)}

    def sample_inputs(self, rows: int, slots: int) -> dict[str, Tensor]:
        """Inputs for lowering. Only their shapes count. The caches are never written, so they take no memory."""
        inputs = {
            contract.ACTIVATIONS: torch.zeros(1, rows, 2 * self.geometry.hidden_size),
            contract.INPUT_POS: torch.zeros(1, dtype=torch.int32),  # unused, but LiteRT-LM hands it on to the rope
            **self.geometry.placing_inputs(1, slots),
        }
        for layer in sorted(set(self.geometry.sources(self.spec))):
            cache = self.geometry.caches[layer]
            inputs |= {contract.cache_name(kind, layer): torch.empty(cache.shape(kind, slots)) for kind in "kv"}
        return inputs

    def aux(self, context: int) -> Signatures:
        return placing_stages(self.ropes, self.geometry.window, Role.DECODE, 1, context)


class _Clusters(nn.Module):
    """An LM head over clusters of tokens.

    Only the tokens of the likeliest clusters keep their logits. All are computed, which keeps the shapes plain.
    """

    def __init__(self, original: Any, for_npu: bool) -> None:
        super().__init__()
        self._for_npu = for_npu
        self.centroids, self.kept = original.centroids, original.centroid_intermediate_top_k
        self.of_token = nn.Buffer((original.token_ordering.argsort() // original.vocab_size_per_centroid).int())

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        scores = self.centroids(hidden)[0]  # [rows, clusters]
        best, places = torch.ops.tfl.topk_v2(scores, self.kept)  # torch's own becomes a sort that LiteRT cannot load
        if self._for_npu:  # this adds 0. LiteRT 2.3's Qualcomm plugin makes an output of a result that nothing reads.
            best = best + (-places.float()).clamp(min=0)
        left_out = (best[:, -1:] > scores).float()
        left_out = nn.functional.embedding(self.of_token, left_out.T).T[None]
        kept = logits * (1 - left_out)  # LiteRT's GPU accelerator has no `where` that broadcasts
        # Intel's plugin takes a maximum, but no minimum.
        least = -(-kept - left_out * logits.amax(dim=-1, keepdim=True)).amax(dim=-1, keepdim=True)
        return kept + left_out * (least - 1)


def _misfit(model: Any, spec: ModelSpec, main: Geometry) -> str | None:
    sizes = {
        "backbone_hidden_size": (model.backbone_hidden_size, main.hidden_size),
        "vocab_size": (model.vocab_size, main.vocabulary),
    }
    for layer in spec.layers:
        kind = SLIDING if layer.is_local else FULL
        if (source := main.last_cache(is_local=layer.is_local)) is None:
            return f"it reads the cache of a {kind} layer, and this model has none"
        sizes[f"{kind} head_dim"] = layer.head_size, main.caches[source].head_size
        sizes[f"{kind} num_key_value_heads"] = layer.kv_heads, main.caches[source].kv_heads
    for name, (own, needed) in sizes.items():
        if own != needed:
            return f"its {name} is {own}, and this model's is {needed}"
    clusters = model.masked_embedding
    if clusters and not (0 < clusters.centroid_intermediate_top_k <= clusters.num_centroids):
        return "its centroid_intermediate_top_k is not from 1 to its num_centroids"
    if clusters and not clusters.token_ordering.sort().values.equal(torch.arange(main.vocabulary)):
        return "its token_ordering does not list each of this model's tokens once"
    return None
