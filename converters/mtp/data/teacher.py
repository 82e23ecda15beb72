"""The checkpoint as a teacher: many texts advance in step, so that each weight is read once for all of them."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from converters.checkpoint.checkpoint import Checkpoint
from converters.modeling.decoder import capped
from converters.mtp.head_file import Reads

_ATTENTION = "litert_executor_in_step"


class Teacher:
    """Takes the checkpoint's model over.

    On an x86 CPU its products become int8, one layer at a time. That is over twice as fast as float, in a quarter of
    the memory. On other CPUs its weights stay in their files.
    """

    def __init__(self, checkpoint: Checkpoint, sample: Sequence[int], device: torch.device) -> None:
        """`sample` is some ordinary text, which shows how large each channel gets."""
        model, self._spec, self._rope = checkpoint.model, checkpoint.spec, checkpoint.ropes[0]
        if device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm"):
            _use_int8(checkpoint, sample)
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
    def read(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Appends T tokens to each text. Returns their hidden states, [texts, T, D], or [1, T, D] if all are alike."""
        self._alike = self._alike and len(set(map(tuple, tokens))) == 1  # the template's opening is run once for all
        begin, self._position = self._position, self._position + len(tokens[0])
        return self._model.model(
            torch.tensor(tokens[:1] if self._alike else tokens, device=self.device),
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


class _Int8Linear(nn.Module):
    """A linear layer in int8.

    Large input channels are evened out into the weights (SmoothQuant), and each row gets a scale of its own.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, input_peaks: Tensor) -> None:
        """It overwrites `weight`."""
        super().__init__()
        self._evening = (_peaks(weight, 0).clamp(min=1e-6) / input_peaks.clamp(min=1e-4)).sqrt()
        self._bias = bias
        scales = _peaks(weight.div_(self._evening), 1).clamp(min=1e-9) / 63  # a bit more, and AVX2's sums overflow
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


def _peaks(weight: Tensor, dim: int) -> Tensor:
    """The largest magnitudes, without a copy of the weight."""
    return torch.maximum(weight.amax(dim), -weight.amin(dim))


@torch.no_grad()
def _use_int8(checkpoint: Checkpoint, sample: Sequence[int]) -> None:
    model = checkpoint.model
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    peaks: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0][0].abs()
        peaks[module] = (rows / rows.amax(-1, keepdim=True).clamp(min=1e-9)).square().mean(0).sqrt()

    hooks = [linear.register_forward_pre_hook(record) for linear in linears.values()]
    model(torch.tensor([sample]))
    for hook in hooks:
        hook.remove()
    for name, linear in reversed(linears.items()):  # the LM head, the largest, while the others take no memory
        model.set_submodule(name, _Int8Linear(checkpoint.weights[f"{name}.weight"].rows(), linear.bias, peaks[linear]))
