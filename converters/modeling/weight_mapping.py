"""Turns transformers' weights into the static decoder's, one part at a time.

Queries, keys and values get one projection, and every constant factor goes into a weight.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from converters.modeling.layer import BIAS
from converters.modeling.rope import Rope
from converters.modeling.spec import LayerSpec, ModelSpec

Reader = Callable[[str], Tensor | None]  # gives a float32 copy of a weight by transformers' name, if there is one
_BRANCH_NORMS = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}


def all_weights(spec: ModelSpec, ropes: Sequence[Rope], read: Reader) -> list[dict[str, Tensor]]:
    """The opening's, and then each layer's."""
    return [opening_weights(spec, read), *(layer_weights(spec, ropes, one, read) for one in range(len(spec.layers)))]


def opening_weights(spec: ModelSpec, read: Reader) -> dict[str, Tensor]:
    if not spec.per_layer_size:
        return {}
    return {
        "embedding_projection": _weight(read, "model.per_layer_model_projection") * spec.hidden_size**-0.5,
        "embedding_norm": _weight(read, "model.per_layer_projection_norm") + spec.norm_offset,
    }


def final_norm(spec: ModelSpec, read: Reader) -> dict[str, Tensor]:
    return {"norm": _weight(read, "model.norm") + spec.norm_offset}


def layer_weights(spec: ModelSpec, ropes: Sequence[Rope], index: int, read: Reader) -> dict[str, Tensor]:
    layer, prefix = spec.layers[index], f"model.layers.{index}."
    rope = ropes[-1 if layer.is_local else 0] if layer.has_rope else Rope.of(torch.zeros(0), 1, layer.head_size)
    query_factors = layer.scaling * rope.gains**2

    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    norms |= _BRANCH_NORMS if layer.norms_branches else {}
    norms |= {"after_embedding": "post_per_layer_input_norm"} if layer.per_layer_size else {}
    tensors = {name: _weight(read, prefix + own) + spec.norm_offset for name, own in norms.items()}
    if layer.norms_heads:  # one norm for queries and keys, with a row of weights for each head
        rows = [(_weight(read, f"{prefix}self_attn.q_norm") + spec.norm_offset)[rope.order] * query_factors]
        rows *= layer.heads
        if not layer.shares_cache:
            rows += [(_weight(read, f"{prefix}self_attn.k_norm") + spec.norm_offset)[rope.order]] * layer.kv_heads
        tensors["heads_norm"], query_factors = torch.stack(rows)[None, :, None], torch.ones(layer.head_size)
    if layer.scales_output:
        tensors["factor"] = _present(read(f"{prefix}layer_scalar"))

    for kind, suffix in (("weight", ""), ("bias", BIAS)):
        linears = _linears(spec, layer, rope, query_factors, _within(read, f"{prefix}{{}}.{kind}"))
        tensors |= {name + suffix: tensor for name, tensor in linears.items()}
    return tensors


def _linears(spec: ModelSpec, layer: LayerSpec, rope: Rope, query_factors: Tensor, read: Reader) -> dict[str, Tensor]:
    """A layer's projections: their weights, or those biases that there are."""
    names, linears = spec.names, {}
    sizes = [heads * layer.head_size for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
    wanted = names.qkv[: 1 if layer.shares_cache else 2 if layer.keys_are_values else 3]
    if parts := _parts(read, wanted, sizes):
        parts += parts[-1:] if len(parts) == 2 else []
        heads = [part.reshape(len(part) // layer.head_size, layer.head_size, -1) for part in parts]
        heads[:2] = [one[:, rope.order] for one in heads[:2]]
        heads[0] *= query_factors[:, None]
        linears["qkv"] = torch.cat(heads).reshape(-1, *parts[0].shape[1:])
    linears |= zip(("gate", "up"), _parts(read, names.gate_and_up, [layer.mlp_size] * 2), strict=False)
    for name, own in (("output", "self_attn.o_proj"), ("down", names.down)):
        if (tensor := read(own)) is not None:
            linears[name] = tensor.mul_(layer.branch_factor)
    for name, own in (("embedding_gate", "per_layer_input_gate"), ("embedding_output", "per_layer_projection")):
        if layer.per_layer_size and (tensor := read(own)) is not None:
            linears[name] = tensor
    return linears


def _parts(read: Reader, names: Sequence[str], sizes: Sequence[int]) -> list[Tensor]:
    found = [tensor for name in dict.fromkeys(names) if (tensor := read(name)) is not None]
    return list(found[0].split(sizes)) if 0 < len(found) < len(names) else found


def _within(read: Reader, pattern: str) -> Reader:
    return lambda name: read(pattern.format(name))


def _weight(read: Reader, module: str) -> Tensor:
    return _present(read(f"{module}.weight"))


def _present(tensor: Tensor | None) -> Tensor:
    assert tensor is not None, "the weights have been checked against the config"
    return tensor
