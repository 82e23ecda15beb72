"""The checkpoint as a teacher: many texts advance in step, so that each weight is read once for all of them."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from converters.checkpoint.checkpoint import Checkpoint
from converters.modeling.decoder import capped
from converters.reports import Reports
from converters.training.products import use_int8
from drafters.head_file import Reads

_ATTENTION = "litert_executor_in_step"


class Teacher:
    """Takes the checkpoint's model over.

    On a CPU its products become int8 where they can, one layer at a time. Otherwise its weights stay in their files.
    """

    def __init__(
        self, checkpoint: Checkpoint, sample: Sequence[int], device: torch.device, reports: Reports | None = None
    ) -> None:
        """`sample` is some ordinary text, which shows how large each channel gets."""
        model, self._spec, self._rope = checkpoint.model, checkpoint.spec, checkpoint.ropes[0]
        if device.type == "cpu" and (why_not := use_int8(checkpoint, sample)) and reports:
            reports.send(warning=f"A model teaches in float, which is several times slower: {why_not}.")
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        model.set_attn_implementation(_ATTENTION)
        self._model, self.device = model.to(device), device
        self._position, self.are_alike = 0, True
        self._sizes = checkpoint.spec.layers  # one that shares a cache keeps a copy here
        self.caches: list[Tensor] = []  # for each layer: [keys and values, texts, kv_heads, slots, head_size]

    @property
    def slot_bytes(self) -> int:
        return 4 * 2 * sum(size.kv_heads * size.head_size for size in self._sizes)

    def begin(self, texts: int, slots: int) -> None:
        self.caches, self._position, self.are_alike = [], 0, True  # frees the old ones first
        for size in self._sizes:
            self.caches.append(torch.empty(2, texts, size.kv_heads, slots, size.head_size, device=self.device))

    @torch.inference_mode()
    def read(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Appends T tokens to each text. Returns their hidden states, [texts, T, D], or [1, T, D] if all are alike."""
        self.are_alike = (
            self.are_alike and len(set(map(tuple, tokens))) == 1
        )  # the template's opening is run once for all
        begin, self._position = self._position, self._position + len(tokens[0])
        return self._model.model(
            torch.tensor(tokens[:1] if self.are_alike else tokens, device=self.device),
            position_ids=torch.arange(begin, self._position, device=self.device)[None],
            use_cache=False,
            caches=[cache[..., : self._position, :] for cache in self.caches],
        ).last_hidden_state

    @torch.inference_mode()
    def logits(self, hidden_states: Tensor) -> Tensor:
        return capped(self._spec, self._model.lm_head(hidden_states).mul_(self._spec.logit_factor))

    def recorded(self, reads: Reads) -> Tensor:
        """The cache so far, as a bundle would have it: [texts, reads, keys and values, heads, L, head_size]."""
        parts = [self.caches[layer][:, :, heads, : self._position].cpu() for layer, heads in reads.places()]
        keys, values = torch.stack(parts, dim=2)
        return torch.stack([self._rope.as_cached(keys).half(), values.half()], dim=2)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    caches: Sequence[Tensor],
    scaling: float,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attention over the teacher's own cache.

    transformers' own caches copy themselves on every step, or are read to their full length.
    """
    texts, heads, rows, head_size = query.shape
    keys, values = caches[module.layer_idx][..., -(sliding_window + rows - 1 if sliding_window else 0) :, :]
    keys[:, :, -rows:], values[:, :, -rows:] = key, value
    seen, slots = None, keys.shape[2]
    if rows > 1:
        seen = torch.ones(rows, slots, dtype=torch.bool, device=query.device).tril(slots - rows)
        seen = seen.triu(slots - rows - (sliding_window or slots) + 1).repeat(heads // key.shape[1], 1)
    grouped = query.reshape(texts, key.shape[1], -1, head_size)
    mixed = nn.functional.scaled_dot_product_attention(grouped, keys[:texts], values[:texts], seen, scale=scaling)
    return mixed.reshape(texts, heads, rows, head_size).transpose(1, 2), None
