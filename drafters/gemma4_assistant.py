"""Gemma 4's own MTP head, the `gemma4_assistant` or `gemma4_unified_assistant` checkpoint.

It is a few Gemma 4 decoder layers between two projections. The layers have no KV cache of their own, and attend to the
main model's. They are the same layers as the main model's, so the caller provides them.
"""

from collections.abc import Callable
from typing import Any

import torch
from litert_torch.backend.experimental import torch_tfl  # noqa: F401 - it registers torch.ops.tfl
from torch import Tensor, nn

MODEL_CLASSES = {  # for each model_type, the class in transformers that defines the checkpoint's weights
    "gemma4_assistant": "Gemma4AssistantForCausalLM",
    "gemma4_unified_assistant": "Gemma4UnifiedAssistantForCausalLM",
}


class Gemma4Assistant(nn.Module):
    """One draft step, with the weights of `model`, which is one of `MODEL_CLASSES`, loaded."""

    def __init__(self, model: Any, *, for_npu: bool) -> None:
        super().__init__()
        self.pre_projection = model.pre_projection
        self.post_projection = model.post_projection
        self.lm_head = model.lm_head
        self.cluster_filter = _ClusterFilter(model.masked_embedding, for_npu) if model.masked_embedding else None

    def forward(self, inputs: Tensor, decoder: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Returns logits, [1, rows, vocabulary], and predicted hidden states of the main model, [1, rows, hidden_size].

        `inputs` is [1, rows, 2 * hidden_size]: a token's embedding, then the hidden states that produced the token.
        `decoder` runs the assistant's layers and its final norm over the main model's KV cache.
        """
        hidden = decoder(self.pre_projection(inputs))
        logits = self.lm_head(hidden)
        if self.cluster_filter:
            logits = self.cluster_filter(hidden, logits)
        return logits, self.post_projection(hidden)


class _ClusterFilter(nn.Module):
    """Keeps the logits of the tokens in the top-k clusters, and puts all others below them.

    transformers computes only the kept logits. Computing all and masking some keeps the shapes fixed.
    """

    def __init__(self, masked_embedding: Any, for_npu: bool) -> None:
        super().__init__()
        self._for_npu = for_npu
        self.centroids = masked_embedding.centroids
        self.top_k = masked_embedding.centroid_intermediate_top_k
        clusters = masked_embedding.token_ordering.argsort() // masked_embedding.vocab_size_per_centroid
        self.cluster_of_token = nn.Buffer(clusters.int())  # [vocabulary]

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        scores = self.centroids(hidden)[0]  # [rows, clusters]
        # torch.topk is lowered to a sort that LiteRT cannot load.
        top_scores, top_indices = torch.ops.tfl.topk_v2(scores, self.top_k)
        if self._for_npu:
            # This adds 0. LiteRT 2.3's Qualcomm plugin turns a result that nothing reads into an output of the graph.
            top_scores = top_scores + (-top_indices.float()).clamp(min=0)
        is_cluster_dropped = (top_scores[:, -1:] > scores).float()
        is_dropped = nn.functional.embedding(self.cluster_of_token, is_cluster_dropped.T).T[None]
        kept = logits * (1 - is_dropped)  # LiteRT's GPU accelerator has no `where` that broadcasts
        # Intel's plugin has a maximum but no minimum, so this negates twice.
        negated = -kept - is_dropped * logits.amax(dim=-1, keepdim=True)
        lowest_kept = -negated.amax(dim=-1, keepdim=True)
        return kept + is_dropped * (lowest_kept - 1)


def mask_window(sliding_window: int) -> int:
    """The window of a step's local mask, counting the step's own position.

    transformers shows the sliding layers the newest cached position, and `sliding_window` positions before it.
    """
    return sliding_window + 2


def mismatch(model: Any, hidden_size: int, vocabulary_size: int) -> str | None:
    """Why the checkpoint cannot draft for a main model of these sizes, or None if it can."""
    if model.backbone_hidden_size != hidden_size:
        return f"its backbone_hidden_size is {model.backbone_hidden_size}, and this model's is {hidden_size}"
    if model.vocab_size != vocabulary_size:
        return f"its vocab_size is {model.vocab_size}, and this model's is {vocabulary_size}"
    clusters = model.masked_embedding
    if clusters and not 0 < clusters.centroid_intermediate_top_k <= clusters.num_centroids:
        return "its centroid_intermediate_top_k is not from 1 to its num_centroids"
    if clusters and not clusters.token_ordering.sort().values.equal(torch.arange(vocabulary_size)):
        return "its token_ordering does not list each of this model's tokens once"
    return None
