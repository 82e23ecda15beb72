"""Attention: T new rows attend to a read-only KV cache of S slots, and to each other.

G is the number of query heads that share a KV head. The order of the operations here is their order in the graph.
"""

import torch
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d
from torch import Tensor

from converters.modeling.spec import AttentionSpec
from converters.modeling.weights import BIAS, Tensors, Weights

_HEADS_AT_ONCE = 4


def mix(spec: AttentionSpec, weights: Weights, hidden: Tensor, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the mixer's output and, unless the layer shares a cache, the new rows' `keys` and `values`.

    The inputs:

    cos, sin       [1, 1, T, head_size]; the first half of the sine is negated
    gains          [1, heads + kv_heads, T, 1]; only if the model scales its queries by their position
    cached_keys    [1, kv_heads, S, head_size]
    cached_values  [1, kv_heads, head_size, S]
    keys, values   the same with T for S; only if the layer shares a cache, from the layer that owns it
    on_cache       [1, 1, S, G * T], the mask on the cache
    on_rows        [1, 1, G * T, T], the mask on the new rows
    mask           [1, 1, T, S + T]; for an NPU, in place of those two
    """
    rows = hidden.shape[1]

    def project(name: str) -> Tensor:
        return weights.linear(name, hidden).reshape(1, rows, -1, spec.head_size).transpose(1, 2)

    if spec.shares_cache:
        queries = _norm_and_rope(spec, weights, project("qkv"), inputs)
        new_kv = {}
    else:
        if "qkv" in weights.tensors:
            qk, values = project("qkv").split([spec.heads + spec.kv_heads, spec.kv_heads], dim=1)
        else:  # in 4 bits the values have a matmul of their own, so that they can have other bits
            qk, values = project("qk"), project("v")
        queries, keys = _norm_and_rope(spec, weights, qk, inputs).split([spec.heads, spec.kv_heads], dim=1)
        values = weights.norm(None, values) if spec.has_value_norm else values
        new_kv = {"keys": keys, "values": values.mT}

    # A KV head's G query heads become rows of one matmul, so the cache is read once and never repeated.
    queries = queries.reshape(1, spec.kv_heads, -1, spec.head_size)
    if weights.for_npu:
        attended = _attend_on_npu(queries, {**inputs, **new_kv}, rows)
        by_row = attended.reshape(1, -1, rows, spec.head_size).transpose(1, 2)
    else:
        attended = _attend(queries, {**inputs, **new_kv})
        by_row = attended.reshape(spec.kv_heads, spec.head_size, -1, rows).permute(3, 0, 2, 1)
    if spec.output_gate:
        gates = weights.linear("attention_gate", hidden).sigmoid().reshape(1, rows, spec.heads, -1)
        by_row = by_row.reshape(1, rows, spec.heads, spec.head_size) * gates
    return weights.linear("output", weights.rotated("output", by_row.reshape(1, rows, -1))), new_kv


def key_and_value_weights(spec: AttentionSpec, tensors: Tensors) -> dict[str, Tensor]:
    """The part of a layer's weights that `keys_and_values` takes."""
    own = {
        f"kv{suffix}": tensors[f"qkv{suffix}"][spec.mixed_size :] for suffix in ("", BIAS) if f"qkv{suffix}" in tensors
    }
    return own | ({"keys_norm": tensors["heads_norm"][:, spec.heads :]} if spec.has_qk_norm else {})


def keys_and_values(spec: AttentionSpec, weights: Weights, hidden: Tensor, rope: Tensors) -> tuple[Tensor, Tensor]:
    """What `mix` returns as the rows' keys and values, without their attention. It fills a drafter's cache."""
    heads = weights.linear("kv", hidden).reshape(1, hidden.shape[1], -1, spec.head_size).transpose(1, 2)
    keys, values = heads.chunk(2, dim=1)
    return _norm_and_rope(spec, weights, keys, rope, "keys_norm"), values.mT


def _norm_and_rope(
    spec: AttentionSpec, weights: Weights, heads: Tensor, inputs: Tensors, norm: str = "heads_norm"
) -> Tensor:
    """Applies the QK norm and the rope to query and key heads [1, heads, T, head_size]."""
    heads = weights.norm(norm, heads) if spec.has_qk_norm else heads
    heads = heads * inputs["gains"] if "gains" in inputs else heads
    if not spec.has_rope:
        return heads
    first_half, second_half = heads.chunk(2, dim=-1)
    return heads * inputs["cos"] + torch.cat([second_half, first_half], dim=-1) * inputs["sin"]


def _attend(queries: Tensor, inputs: Tensors) -> Tensor:
    """Computes attention, from scaled queries [1, kv_heads, G * T, head_size] to [1, kv_heads, head_size, G * T].

    XNNPACK repacks a matmul's right operand on every run, so the cache is the left one, and is read in place. No
    transpose directly follows a matmul: litert-torch 0.10 would fold it, and swap the operands back.
    """
    cache_scores = (bmm_4d(inputs["cached_keys"], queries) + inputs["on_cache"]).mT
    if "keys" not in inputs:  # a drafter sees only the main model's cache
        return bmm_4d(inputs["cached_values"], cache_scores.softmax(dim=-1))
    row_scores = bmm_4d(queries, inputs["keys"]) + inputs["on_rows"]
    probabilities = torch.cat([cache_scores, row_scores], dim=-1).softmax(dim=-1)
    on_cache, on_rows = probabilities.split([cache_scores.shape[-1], row_scores.shape[-1]], dim=-1)
    return bmm_4d(inputs["cached_values"], on_cache) + bmm_4d(inputs["values"], on_rows)


def _attend_on_npu(queries: Tensor, inputs: Tensors, rows: int) -> Tensor:
    """Computes attention for an NPU, from scaled queries [1, kv_heads, G * T, head_size] to the same shape.

    It takes a few heads at a time, so that their scores fit in on-chip memory. For Qualcomm, `compile` splits those
    that are still too large.
    """
    kv_heads_at_once = max(_HEADS_AT_ONCE * rows // queries.shape[2], 1)
    operands = [
        queries,
        *(inputs[name] for name in ("cached_keys", "cached_values", "keys", "values") if name in inputs),
    ]
    groups = [slice(first, first + kv_heads_at_once) for first in range(0, queries.shape[1], kv_heads_at_once)]
    attended = [_attend_heads(inputs["mask"], rows, *(operand[:, heads] for operand in operands)) for heads in groups]
    return torch.cat(attended, dim=1)


def _attend_heads(
    mask: Tensor,
    rows: int,
    queries: Tensor,
    cached_keys: Tensor,
    cached_values: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
) -> Tensor:
    scores = bmm_4d(queries, cached_keys)
    if keys is None:  # a drafter's rows all have one position, and so one row of the mask
        return bmm_4d((scores + mask[..., :-1]).softmax(dim=-1), cached_values)
    scores = torch.cat([scores, bmm_4d(queries, keys)], dim=-1)
    # The mask is broadcast: above 1 MiB, Qualcomm's chips add one that is repeated for each head to the wrong rows.
    masked = scores.reshape(1, -1, rows, scores.shape[-1]) + mask
    probabilities = masked.softmax(dim=-1).reshape(scores.shape)
    return bmm_4d(probabilities[..., :-rows], cached_values) + bmm_4d(probabilities[..., -rows:], values)
