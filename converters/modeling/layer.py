"""One layer of the static decoder: T new rows attend to a read-only cache of S slots, and to each other."""

import dataclasses
from collections.abc import Callable, Mapping

import torch
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d  # a @ b.mT, as one operation with no transpose
from torch import Tensor, nn

from converters.modeling.spec import LayerSpec

Tensors = Mapping[str, Tensor]
BIAS = "_bias"  # after the name of a linear layer
DOWN_OFFSET = "down_offset"  # for an NPU, the bias of "down", which is added after the rows have their size back
_HEADS_AT_ONCE = 4
_STREAM_NORMS = ("attention_norm", "mlp_norm", "norm")  # they read the residual stream


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors of one part of a model by name, with the two operations that use most of them."""

    tensors: Tensors
    epsilon: float
    for_npu: bool = False  # the same results, in forms that suit float16, fixed scales and the vendors' compilers
    stream_scale: float = 1.0  # for float16: the residual stream is this share of the model's own
    watch: Callable[[str, Tensor], None] = lambda name, rows: None  # is shown the input of each linear layer

    def linear(self, name: str, rows: Tensor) -> Tensor:
        self.watch(name, rows)
        return nn.functional.linear(rows, self.tensors[name], self.tensors.get(name + BIAS))

    def down(self, rows: Tensor) -> Tensor:
        """The MLP's last layer. A first token's row is thousands of times the others here, too much for one scale."""
        if not self.for_npu:
            return self.linear("down", rows)
        sizes = rows.abs().amax(dim=-1, keepdim=True).clamp(min=2**-10)
        result = self.linear("down", rows * (1 / sizes)) * sizes
        return result + self.tensors[DOWN_OFFSET] if DOWN_OFFSET in self.tensors else result

    def norm(self, name: str | None, rows: Tensor) -> Tensor:
        """An RMS norm, which without a `name` has no weights."""
        epsilon: float | Tensor = self.epsilon
        if self.for_npu:  # in float16, the square of 256 overflows
            scale = self.stream_scale if name in _STREAM_NORMS else 1.0
            factor = 16 / rows.abs().amax(dim=-1, keepdim=True).clamp(min=16 * scale)
            shrinking = factor if scale == 1 else factor * scale  # against the model's own rows
            rows, epsilon = rows * factor, epsilon * shrinking * shrinking
        # With epsilon outside the mean, litert-torch 0.10 adds a reshape, and every operation costs load time.
        normed = rows * torch.rsqrt((rows * rows + epsilon).mean(dim=-1, keepdim=True))
        return normed if name is None else normed * self.tensors[name]


def run_layer(spec: LayerSpec, weights: Weights, inputs: Tensors) -> dict[str, Tensor]:
    """Returns the next `hidden` and, unless the layer shares a cache, this pass's `keys` and `values`.

    hidden         [1, T, hidden_size]
    cos, sin       [1, 1, T, head_size]; the first half of the sine is negated
    cached_keys    [1, kv_heads, S, head_size], with the mask on_cache [1, 1, S, group * T]
    cached_values  [1, kv_heads, head_size, S]
    keys, values   the same with T for S, with the mask on_rows [1, 1, group * T, T]; of the layer whose cache it shares
    mask           [1, 1, T, S + T], for an NPU, in place of those two
    embedding      [1, T, per_layer_size], if it has its own
    """
    hidden = inputs["hidden"]
    attended, made = _attention(spec, weights, weights.norm("attention_norm", hidden), inputs)
    hidden = hidden + (weights.norm("after_attention", attended) if spec.norms_branches else attended)
    normed = weights.norm("mlp_norm", hidden)
    mixed = weights.down(_activated(spec, weights.linear("gate", normed)) * weights.linear("up", normed))
    hidden = hidden + (weights.norm("after_mlp", mixed) if spec.norms_branches else mixed)
    if spec.per_layer_size:
        gated = _activated(spec, weights.linear("embedding_gate", hidden)) * inputs["embedding"]
        hidden = hidden + weights.norm("after_embedding", weights.linear("embedding_output", gated))
    return made | {"hidden": hidden * weights.tensors["factor"] if spec.scales_output else hidden}


def _activated(spec: LayerSpec, rows: Tensor) -> Tensor:
    return nn.functional.silu(rows) if spec.activation == "silu" else nn.functional.gelu(rows, approximate="tanh")


def _attention(spec: LayerSpec, weights: Weights, hidden: Tensor, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    count, made = hidden.shape[1], {}
    qkv = weights.linear("qkv", hidden).reshape(1, count, -1, spec.head_size).transpose(1, 2)
    if spec.shares_cache:
        queries = _placed(spec, weights, qkv, inputs)
    else:
        qk, values = qkv.split([spec.heads + spec.kv_heads, spec.kv_heads], dim=1)
        queries, keys = _placed(spec, weights, qk, inputs).split([spec.heads, spec.kv_heads], dim=1)
        made = {"keys": keys, "values": (weights.norm(None, values) if spec.norms_values else values).mT}

    # A KV head's whole query group becomes rows of one product, so the cache is read once and never repeated.
    queries = queries.reshape(1, spec.kv_heads, -1, spec.head_size)
    if weights.for_npu:
        mixed = _attend_on_npu(queries, {**inputs, **made}, count).reshape(1, -1, count, spec.head_size).transpose(1, 2)
    else:
        mixed = (
            _attend(queries, {**inputs, **made}).reshape(spec.kv_heads, spec.head_size, -1, count).permute(3, 0, 2, 1)
        )
    return weights.linear("output", mixed.reshape(1, count, -1)), made


def _placed(spec: LayerSpec, weights: Weights, heads: Tensor, inputs: Tensors) -> Tensor:
    heads = weights.norm("heads_norm", heads) if spec.norms_heads else heads
    if not spec.has_rope:
        return heads
    first, second = heads.chunk(2, dim=-1)
    return heads * inputs["cos"] + torch.cat([second, first], dim=-1) * inputs["sin"]


def _attend(queries: Tensor, inputs: Tensors) -> Tensor:
    """Attention: from scaled queries [1, kv_heads, group * T, head_size] to [1, kv_heads, head_size, group * T].

    XNNPACK repacks a product's right operand on every run, so the cache stands on the left and is read in place. No
    transpose follows a product directly: litert-torch 0.10 would fold it, and swap the operands back.
    """
    scores = (bmm_4d(inputs["cached_keys"], queries) + inputs["on_cache"]).mT
    if "keys" not in inputs:  # a drafter sees only the main model's cache
        return bmm_4d(inputs["cached_values"], scores.softmax(dim=-1))
    own = bmm_4d(queries, inputs["keys"]) + inputs["on_rows"]
    sizes = [scores.shape[-1], own.shape[-1]]
    on_cache, on_rows = torch.cat([scores, own], dim=-1).softmax(dim=-1).split(sizes, dim=-1)
    return bmm_4d(inputs["cached_values"], on_cache) + bmm_4d(inputs["values"], on_rows)


def _attend_on_npu(queries: Tensor, inputs: Tensors, count: int) -> Tensor:
    """Attention for an NPU: from scaled queries [1, kv_heads, group * T, head_size] to the same shape.

    It takes a few heads at a time, since Qualcomm's compiler would spill the scores of all out of the chip's memory.
    """
    step = max(_HEADS_AT_ONCE * count // queries.shape[2], 1)
    parts = [inputs[name] for name in ("cached_keys", "cached_values", "keys", "values") if name in inputs]
    mixed = [
        _attend_heads(inputs["mask"], count, *(one[:, first : first + step] for one in (queries, *parts)))
        for first in range(0, queries.shape[1], step)
    ]
    return torch.cat(mixed, dim=1)


def _attend_heads(mask: Tensor, count: int, queries: Tensor, keys: Tensor, values: Tensor, *own: Tensor) -> Tensor:
    """The mask is broadcast. Qualcomm's chips add one that is repeated for each head to the wrong rows, above 1 MiB."""
    scores = bmm_4d(queries, keys)
    if not own:  # a drafter's rows all have one position, and so one row of the mask
        return bmm_4d((scores + mask[..., :-1]).softmax(dim=-1), values)
    scores = torch.cat([scores, bmm_4d(queries, own[0])], dim=-1)
    both = (scores.reshape(1, -1, count, scores.shape[-1]) + mask).softmax(dim=-1).reshape(scores.shape)
    return bmm_4d(both[..., :-count], values) + bmm_4d(both[..., -count:], own[1])
