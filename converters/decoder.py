"""The static decoder: T new rows attend to a read-only cache of S slots, and to each other, through a mask."""

from typing import Any

import torch
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d  # a @ b.mT, as one operation with no transpose
from torch import Tensor, nn

from litert_executor.bundle import contract

_Masks = tuple[Tensor, Tensor]  # over the cache, [1, 1, S, group * T], and over the rows, [1, 1, group * T, T]


class StaticDecoder(nn.Module):
    """Llama's layers and final norm over a transformers model's weights. Its tensors go by the contract's names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(layer, model.config) for layer in model.model.layers)
        self.norm = _Norm(model.model.norm)
        self.lm_head = model.lm_head
        self.group = model.config.num_attention_heads // model.config.num_key_value_heads

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the hidden state [1, T, D], before the final norm, and the K/V slices."""
        hidden = inputs[contract.EMBEDDINGS]
        cos, sin = (inputs[name].reshape(1, 1, hidden.shape[1], -1) for name in (contract.COS, contract.SIN))
        # Rotation swaps the halves of a head and negates one. The sign goes on the sine, once for all layers.
        half = sin.shape[-1] // 2
        sin = sin * torch.tensor([-1.0] * half + [1.0] * half)
        mask = torch.cat([inputs[contract.MASK]] * self.group, dim=2)  # [1, 1, group * T, S + T]
        rows = hidden.shape[1]
        masks = mask[..., :-rows].mT, mask[..., -rows:]

        slices: dict[str, Tensor] = {}
        for index, layer in enumerate(self.layers):
            caches = (inputs[contract.cache_name(kind, index)] for kind in "kv")
            hidden, keys, values = layer(hidden, cos, sin, masks, *caches)
            slices |= {contract.slice_name("k", index): keys, contract.slice_name("v", index): values}
        return hidden, slices

    def score(self, hidden: Tensor) -> dict[str, Tensor]:
        activations = self.norm(hidden)
        return {contract.LOGITS: self.lm_head(activations), contract.ACTIVATIONS: activations}


class _Layer(nn.Module):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        attention = layer.self_attn
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.attention_norm = _Norm(layer.input_layernorm)
        self.qkv = _fuse([(attention.q_proj, attention.scaling), (attention.k_proj, 1.0), (attention.v_proj, 1.0)])
        self.output = attention.o_proj
        self.mlp_norm = _Norm(layer.post_attention_layernorm)
        self.mlp = layer.mlp

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, masks: _Masks, cached_keys: Tensor, cached_values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, head_size = hidden.shape[1], cos.shape[-1]
        qkv = self.qkv(self.attention_norm(hidden)).reshape(1, rows, -1, head_size).transpose(1, 2)
        qk, values = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        first, second = qk.chunk(2, dim=-1)
        queries, keys = (qk * cos + torch.cat([second, first], dim=-1) * sin).split([self.heads, self.kv_heads], dim=1)
        values = values.mT  # [1, kv_heads, head_size, T]

        # A KV head's whole query group becomes rows of one product, so the cache is read once and never repeated.
        queries = queries.reshape(1, self.kv_heads, -1, head_size)
        mixed = _attend(queries, keys, values, cached_keys, cached_values, masks)
        mixed = mixed.reshape(self.kv_heads, head_size, -1, rows).permute(3, 0, 2, 1).reshape(1, rows, -1)

        hidden = hidden + self.output(mixed)
        return hidden + self.mlp(self.mlp_norm(hidden)), keys, values


def _attend(
    queries: Tensor,  # [1, kv_heads, group * T, head_size], already scaled
    keys: Tensor,  # [1, kv_heads, T, head_size]
    values: Tensor,  # [1, kv_heads, head_size, T]
    cached_keys: Tensor,  # [1, kv_heads, S, head_size]
    cached_values: Tensor,  # [1, kv_heads, head_size, S]
    masks: _Masks,
) -> Tensor:
    """Returns [1, kv_heads, head_size, group * T].

    XNNPACK repacks a product's right operand on every run, so the cache stands on the left and is read in place. No
    transpose follows a product directly: litert-torch 0.10 would fold it, and swap the operands back.
    """
    scores = torch.cat([(bmm_4d(cached_keys, queries) + masks[0]).mT, bmm_4d(queries, keys) + masks[1]], dim=-1)
    on_cache, on_rows = scores.softmax(dim=-1).split([cached_keys.shape[2], keys.shape[2]], dim=-1)
    return bmm_4d(cached_values, on_cache) + bmm_4d(values, on_rows)


class _Norm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self.epsilon = norm.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        # With epsilon outside the mean, litert-torch 0.10 adds a reshape, and every operation costs load time.
        return hidden * torch.rsqrt((hidden * hidden + self.epsilon).mean(dim=-1, keepdim=True)) * self.weight


def _fuse(parts: list[tuple[Any, float]]) -> nn.Linear:
    """One linear layer that gives the outputs of all the parts, each times its factor."""
    weight = torch.cat([part.weight * factor for part, factor in parts])
    fused = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    fused.weight = nn.Parameter(weight, requires_grad=False)
    if parts[0][0].bias is not None:
        fused.bias = nn.Parameter(torch.cat([part.bias * factor for part, factor in parts]), requires_grad=False)
    return fused
