"""The static decoder: T new rows attend to a read-only cache of S slots, and to each other, through a mask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d  # a @ b.mT, as one operation with no transpose
from torch import Tensor, nn

from converters.families import Family
from converters.geometry import Geometry, is_sliding
from converters.norm import Norm, Norms
from litert_executor.bundle import contract

Pair = tuple[Tensor, Tensor]  # keys [1, kv_heads, N, head_size] and values [1, kv_heads, head_size, N]


class View(NamedTuple):
    """How the layers of one kind see a pass."""

    cos: Tensor  # [1, 1, T, head_size]
    sin: Tensor  # with its first half negated
    on_cache: Tensor  # [1, 1, S, group * T]
    on_rows: Tensor  # [1, 1, group * T, T]

    @classmethod
    def of(cls, inputs: dict[str, Tensor], group: int, *, is_local: bool) -> "View":
        mask = torch.cat([inputs[contract.LOCAL_MASK if is_local else contract.MASK]] * group, dim=2)
        names = contract.ROPES[2:] if is_local and contract.LOCAL_COS in inputs else contract.ROPES[:2]
        rows = inputs[names[0]].shape[1]
        cos, sin = (inputs[name].reshape(1, 1, rows, -1) for name in names)
        # Rotation swaps the halves of a head and negates one. The sign goes on the sine, once for all layers.
        half = sin.shape[-1] // 2
        return cls(cos, sin * torch.tensor([-1.0] * half + [1.0] * half), mask[..., :-rows].mT, mask[..., -rows:])


class StaticDecoder(nn.Module):
    """Any family's layers and final norm over a transformers model's weights. Tensors go by the contract's names."""

    def __init__(self, model: Any, family: Family, *, for_float16: bool = False) -> None:
        super().__init__()
        norms, geometry = Norms(family.norm_offset, for_float16), Geometry.of(model)
        self.layers = Layers(model.model, family, norms, geometry)
        self.norm = norms.of(model.model.norm)
        self.lm_head, self.cap = model.lm_head, getattr(model.config, "final_logit_softcapping", None)
        self.per_layer = _PerLayerInputs(model.model, norms) if geometry.per_layer else None

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the hidden state [1, T, D], before the final norm, and the K/V slices."""
        return self.layers(inputs[contract.EMBEDDINGS], inputs, self.per_layer(inputs) if self.per_layer else None)

    def score(self, hidden: Tensor) -> dict[str, Tensor]:
        activations = self.norm(hidden)
        logits = self.lm_head(activations)
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return {contract.LOGITS: logits, contract.ACTIVATIONS: activations}


class Layers(nn.Module):
    """`geometry` has the caches. They are another model's, if no layer here makes keys and values."""

    def __init__(self, text_model: Any, family: Family, norms: Norms, geometry: Geometry) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.places: list[tuple[int, int, bool]] = []  # of each: its cache, its group of queries, whether it slides
        for index, layer in enumerate(text_model.layers):
            is_local = is_sliding(layer.self_attn)
            source = index if hasattr(layer.self_attn, "k_proj") else geometry.last_cache(is_local=is_local)
            assert source is not None
            heads, kv_heads = text_model.config.num_attention_heads, geometry.caches[source].kv_heads
            self.layers.append(_Layer(layer, family, norms, heads, kv_heads))
            self.places.append((source, heads // kv_heads, is_local))

    def forward(
        self, hidden: Tensor, inputs: dict[str, Tensor], per_layer: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        kinds = dict.fromkeys(place[1:] for place in self.places)
        views = {(group, is_local): View.of(inputs, group, is_local=is_local) for group, is_local in kinds}
        made: dict[int, Pair] = {}
        for index, (layer, (source, group, is_local)) in enumerate(zip(self.layers, self.places, strict=True)):
            cache = tuple(inputs[contract.cache_name(kind, source)] for kind in "kv")
            extra = None if per_layer is None else per_layer[:, :, index]
            hidden, rows = layer(hidden, views[group, is_local], cache, made.get(source), extra)
            if rows:
                made[source] = rows
        return hidden, {
            contract.slice_name(kind, layer): rows
            for layer, pair in made.items()
            for kind, rows in zip("kv", pair, strict=True)
        }


class _Layer(nn.Module):
    def __init__(self, layer: Any, family: Family, norms: Norms, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.attention_norm = norms.of(layer.input_layernorm)
        self.attention, self.mlp = _Attention(layer.self_attn, norms, heads, kv_heads), layer.mlp
        self.after_attention: nn.Module = nn.Identity()
        self.after_mlp: nn.Module = nn.Identity()
        self.mlp_norm = norms.of(layer.post_attention_layernorm)
        if family.norms_branch_outputs:
            self.after_attention, self.mlp_norm = self.mlp_norm, norms.of(layer.pre_feedforward_layernorm)
            self.after_mlp = norms.of(layer.post_feedforward_layernorm)
        if hasattr(layer, "per_layer_input_gate"):
            self.gate = nn.Sequential(layer.per_layer_input_gate, layer.act_fn)
            self.gated = nn.Sequential(layer.per_layer_projection, norms.of(layer.post_per_layer_input_norm))
        self.factor = float(getattr(layer, "layer_scalar", 1.0))

    def forward(
        self, hidden: Tensor, view: View, cache: Pair, rows: Pair | None, per_layer: Tensor | None
    ) -> tuple[Tensor, Pair | None]:
        attended, rows = self.attention(self.attention_norm(hidden), view, cache, rows)
        hidden = hidden + self.after_attention(attended)
        hidden = hidden + self.after_mlp(self.mlp(self.mlp_norm(hidden)))
        if per_layer is not None:
            hidden = hidden + self.gated(self.gate(hidden) * per_layer)
        return hidden if self.factor == 1 else hidden * self.factor, rows


class _Attention(nn.Module):
    def __init__(self, attention: Any, norms: Norms, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.makes_rows = heads, kv_heads, hasattr(attention, "k_proj")
        has_norms = hasattr(attention, "q_norm")
        parts = [(attention.q_proj, 1.0 if has_norms else attention.scaling)]
        if self.makes_rows:
            parts += [(attention.k_proj, 1.0), (attention.v_proj or attention.k_proj, 1.0)]
        self.qkv, self.output = _fuse(parts), attention.o_proj
        self.qk_norm: nn.Module = nn.Identity()
        if has_norms:  # one for queries and keys, with a row of weights for each head
            weights = [norms.weight(attention.q_norm) * attention.scaling] * heads
            weights += [norms.weight(attention.k_norm)] * kv_heads if self.makes_rows else []
            self.qk_norm = Norm(torch.stack(weights)[None, :, None], attention.q_norm, norms.for_float16)
        self.value_norm = norms.of(attention.v_norm) if hasattr(attention, "v_norm") else nn.Identity()

    def forward(self, hidden: Tensor, view: View, cache: Pair, rows: Pair | None) -> tuple[Tensor, Pair | None]:
        """`rows` are this pass's keys and values from the layer whose cache it shares, if there is one."""
        count, head_size = hidden.shape[1], view.cos.shape[-1]
        qkv = self.qkv(hidden).reshape(1, count, -1, head_size).transpose(1, 2)
        if self.makes_rows:
            qk, values = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
            queries, keys = self._placed(qk, view).split([self.heads, self.kv_heads], dim=1)
            rows = keys, self.value_norm(values).mT
        else:
            queries = self._placed(qkv, view)

        # A KV head's whole query group becomes rows of one product, so the cache is read once and never repeated.
        mixed = _attend(queries.reshape(1, self.kv_heads, -1, head_size), cache, rows, view)
        mixed = mixed.reshape(self.kv_heads, head_size, -1, count).permute(3, 0, 2, 1).reshape(1, count, -1)
        return self.output(mixed), rows

    def _placed(self, heads: Tensor, view: View) -> Tensor:
        heads = self.qk_norm(heads)
        first, second = heads.chunk(2, dim=-1)
        return heads * view.cos + torch.cat([second, first], dim=-1) * view.sin


def _attend(queries: Tensor, cache: Pair, rows: Pair | None, view: View) -> Tensor:
    """From scaled queries [1, kv_heads, group * T, head_size] to [1, kv_heads, head_size, group * T].

    XNNPACK repacks a product's right operand on every run, so the cache stands on the left and is read in place. No
    transpose follows a product directly: litert-torch 0.10 would fold it, and swap the operands back.
    """
    scores = (bmm_4d(cache[0], queries) + view.on_cache).mT
    if rows is None:
        return bmm_4d(cache[1], scores.softmax(dim=-1))
    scores = torch.cat([scores, bmm_4d(queries, rows[0]) + view.on_rows], dim=-1)
    on_cache, on_rows = scores.softmax(dim=-1).split([cache[0].shape[2], rows[0].shape[2]], dim=-1)
    return bmm_4d(cache[1], on_cache) + bmm_4d(rows[1], on_rows)


class _PerLayerInputs(nn.Module):
    """Blends each layer's own embedding of a token with a projection of the common one, into [1, T, layers, P]."""

    def __init__(self, text_model: Any, norms: Norms) -> None:
        super().__init__()
        self.project = _fuse([(text_model.per_layer_model_projection, text_model.per_layer_model_projection_scale)])
        self.norm, self.factor = norms.of(text_model.per_layer_projection_norm), text_model.per_layer_input_scale

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        own = inputs[contract.PER_LAYER_EMBEDDINGS]
        return (self.norm(self.project(inputs[contract.EMBEDDINGS]).reshape(own.shape)) + own) * self.factor


def _fuse(parts: Sequence[tuple[Any, float]]) -> nn.Linear:
    """One linear layer that gives the outputs of all the parts, each times its factor."""
    weight = torch.cat([part.weight * factor for part, factor in parts])
    fused = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    fused.weight = nn.Parameter(weight, requires_grad=False)
    if parts[0][0].bias is not None:
        fused.bias = nn.Parameter(torch.cat([part.bias * factor for part, factor in parts]), requires_grad=False)
    return fused
