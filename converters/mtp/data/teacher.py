"""The checkpoint as a teacher: many texts advance in step, one token each, so that each weight is read once."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from converters.checkpoint.checkpoint import Checkpoint
from converters.modeling.decoder import capped

_ATTENTION = "litert_executor_in_step"


class Teacher:
    """Takes the checkpoint's model over. On an x86 CPU its products become int8, over twice as fast as float."""

    def __init__(self, checkpoint: Checkpoint, sample: Sequence[int], device: torch.device) -> None:
        """`sample` is some ordinary text, which shows how large each channel gets."""
        model, self._spec, self._rope = checkpoint.model, checkpoint.spec, checkpoint.ropes[0]
        if device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm"):
            _use_int8(model, sample)
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        model.set_attn_implementation(_ATTENTION)
        self._model, self.device = model.to(device), device
        self._position, self._alike = 0, True
        self._sizes = checkpoint.spec.layers  # one that shares a cache keeps a copy here
        self.caches: list[Tensor] = []  # for each layer: [keys and values, texts, kv_heads, slots, head_size]

    @property
    def slot_bytes(self) -> int:
        return 4 * 2 * sum(size.kv_heads * size.head_size for size in self._sizes)

    def begin(self, texts: int, slots: int) -> None:
        self.caches, self._position, self._alike = [], 0, True  # frees the old ones first
        for size in self._sizes:
            self.caches.append(torch.empty(2, texts, size.kv_heads, slots, size.head_size, device=self.device))

    @torch.inference_mode()
    def step(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Appends a token to each text. Returns the hidden states [texts, D] and the logits [texts, vocabulary]."""
        self._alike = self._alike and len(set(tokens)) == 1  # the template's opening is run once for all
        ids = torch.tensor(tokens[:1] if self._alike else tokens, device=self.device)[:, None]
        hidden_states = self._model.model(
            ids,
            position_ids=torch.full((1, 1), self._position, device=self.device),
            use_cache=False,
            caches=[cache[..., : self._position + 1, :] for cache in self.caches],
        ).last_hidden_state[:, 0]
        self._position += 1
        logits = capped(self._spec, self._model.lm_head(hidden_states) * self._spec.logit_factor)
        return hidden_states.expand(len(tokens), -1), logits.expand(len(tokens), -1)

    def recorded(self, layer: int) -> Tensor:
        """A layer's cache so far, as a bundle would have it."""
        keys, values = self.caches[layer][..., : self._position, :].cpu()
        return torch.stack([self._rope.as_cached(keys).half(), values.half()])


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
    keys, values = caches[module.layer_idx][..., -(sliding_window or 0) :, :]
    keys[:, :, -1:], values[:, :, -1:] = key, value
    texts, heads, _, head_size = query.shape
    grouped = query.reshape(texts, key.shape[1], -1, head_size)
    mixed = nn.functional.scaled_dot_product_attention(grouped, keys[:texts], values[:texts], scale=scaling)
    return mixed.reshape(texts, 1, heads, head_size), None


class _Int8Linear(nn.Module):
    """A linear layer in int8.

    Large input channels are evened out into the weights (SmoothQuant), and each row gets a scale of its own.
    """

    def __init__(self, linear: nn.Linear, input_peaks: Tensor) -> None:
        super().__init__()
        self._evening = (linear.weight.abs().amax(0).clamp(min=1e-6) / input_peaks.clamp(min=1e-4)).sqrt()
        self._bias = linear.bias
        weight = linear.weight / self._evening
        scales = weight.abs().amax(1).clamp(min=1e-9) / 63  # with a bit more, AVX2's sums of two would overflow
        with warnings.catch_warnings(action="ignore"):  # deprecated in torch 2.13, with nothing as fast in its place
            weight = torch.quantize_per_channel(
                weight, scales, torch.zeros(len(scales), dtype=torch.long), 0, torch.qint8
            )
        self._packed = torch.ops.quantized.linear_prepack(weight, None)

    def forward(self, inputs: Tensor) -> Tensor:
        evened = inputs * self._evening
        peaks = evened.abs().amax(-1, keepdim=True).clamp_(min=1e-9)
        outputs = torch.ops.quantized.linear_dynamic(evened.div_(peaks), self._packed, False).mul_(peaks)
        return outputs if self._bias is None else outputs + self._bias


@torch.no_grad()
def _use_int8(model: Any, sample: Sequence[int]) -> None:
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    peaks: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0][0].abs()
        peaks[module] = (rows / rows.amax(-1, keepdim=True).clamp(min=1e-9)).square().mean(0).sqrt()

    hooks = [linear.register_forward_pre_hook(record) for linear in linears.values()]
    model(torch.tensor([sample]))
    for hook in hooks:
        hook.remove()
    for name, linear in linears.items():
        model.set_submodule(name, _Int8Linear(linear, peaks[linear]))
