"""Turns transformers' weights into the static decoder's, one part at a time.

Queries, keys and values get one fused projection, and every constant factor is folded into a weight.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from converters.modeling.layer import BIAS
from converters.modeling.rope import Rope
from converters.modeling.spec import LayerSpec, ModelSpec

Reader = Callable[[str], Tensor | None]  # returns a float32 copy of a weight by transformers' name, if there is one

# Our names and transformers'. With post-norms, "post_attention_layernorm" means another norm than it does in Llama.
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_POST_NORMS = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}


def all_weights(spec: ModelSpec, ropes: Sequence[Rope], read: Reader) -> list[dict[str, Tensor]]:
    """Returns the prologue's weights, and then each layer's."""
    layers = [layer_weights(spec, ropes, index, read) for index in range(len(spec.layers))]
    return [prologue_weights(spec, read), *layers]


def prologue_weights(spec: ModelSpec, read: Reader) -> dict[str, Tensor]:
    if not spec.per_layer_size:
        return {}
    projection = _required(read, "model.per_layer_model_projection.weight")
    return {
        "embedding_projection": projection * spec.hidden_size**-0.5,
        "embedding_norm": _norm(spec, read, "model.per_layer_projection_norm"),
    }


def final_norm(spec: ModelSpec, read: Reader) -> dict[str, Tensor]:
    return {"norm": _norm(spec, read, "model.norm")}


def layer_weights(spec: ModelSpec, ropes: Sequence[Rope], index: int, read: Reader) -> dict[str, Tensor]:
    layer = spec.layers[index]
    prefix = f"model.layers.{index}"
    rope = ropes[-1] if layer.is_local else ropes[0]
    if not layer.has_rope:
        rope = Rope.of(torch.zeros(0), 1, layer.head_size)
    query_factors = layer.scaling * rope.gains**2  # [head_size]; the queries carry the keys' gain too

    norms = _NORMS | _POST_NORMS if layer.has_post_norms else _NORMS
    tensors = {name: _norm(spec, read, f"{prefix}.{module}") for name, module in norms.items()}
    if layer.per_layer_size:
        tensors["after_embedding"] = _norm(spec, read, f"{prefix}.post_per_layer_input_norm")
    if layer.has_qk_norm:  # one norm serves queries and keys, with a row of weights for each head
        rows = [_norm(spec, read, f"{prefix}.self_attn.q_norm")[rope.order] * query_factors] * layer.heads
        if not layer.shares_cache:
            rows += [_norm(spec, read, f"{prefix}.self_attn.k_norm")[rope.order]] * layer.kv_heads
        tensors["heads_norm"] = torch.stack(rows)[None, :, None]
        query_factors = torch.ones(layer.head_size)  # the norm has them now, and would undo them in the projection
    if layer.has_output_scale:
        tensors["factor"] = _required(read, f"{prefix}.layer_scalar")

    matrices = _projections(spec, layer, rope, query_factors, lambda module: read(f"{prefix}.{module}.weight"))
    biases = _projections(spec, layer, rope, query_factors, lambda module: read(f"{prefix}.{module}.bias"))
    return tensors | matrices | {name + BIAS: bias for name, bias in biases.items()}


def _projections(
    spec: ModelSpec, layer: LayerSpec, rope: Rope, query_factors: Tensor, read: Reader
) -> dict[str, Tensor]:
    """Returns the matrices of a layer's projections or, if `read` gives biases, those biases that exist."""
    gate, up = _read_split(read, spec.names.gate_and_up, [layer.mlp_size] * 2) or (None, None)
    found = {
        "qkv": _fused_qkv(spec, layer, rope, query_factors, read),
        "gate": gate,
        "up": up,
        "output": read("self_attn.o_proj"),
        "down": read(spec.names.down),
        "embedding_gate": read("per_layer_input_gate"),
        "embedding_output": read("per_layer_projection"),
    }
    tensors = {name: tensor for name, tensor in found.items() if tensor is not None}
    for name in tensors.keys() & {"output", "down"}:
        tensors[name].mul_(layer.residual_factor)
    return tensors


def _fused_qkv(spec: ModelSpec, layer: LayerSpec, rope: Rope, query_factors: Tensor, read: Reader) -> Tensor | None:
    query, key, value = spec.names.qkv
    modules = [query, key, key if layer.keys_are_values else value]
    sizes = [heads * layer.head_size for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
    parts = _read_split(read, [query] if layer.shares_cache else modules, sizes)
    if not parts:
        return None
    by_head = [part.reshape(len(part) // layer.head_size, layer.head_size, -1) for part in parts]
    by_head[:2] = [queries_or_keys[:, rope.order] for queries_or_keys in by_head[:2]]
    by_head[0] *= query_factors[:, None]
    return torch.cat(by_head).reshape(-1, *parts[0].shape[1:])


def _read_split(read: Reader, modules: Sequence[str], sizes: Sequence[int]) -> list[Tensor]:
    """Reads a tensor for each module, or none. If all are one fused module, its rows are split by `sizes`."""
    by_module = {module: read(module) for module in set(modules)}
    tensors = [tensor for tensor in map(by_module.get, modules) if tensor is not None]
    is_fused = len(by_module) == 1 and len(tensors) > 1
    return list(tensors[0].split(sizes)) if is_fused else tensors


def _norm(spec: ModelSpec, read: Reader, module: str) -> Tensor:
    return _required(read, f"{module}.weight") + spec.norm_offset


def _required(read: Reader, name: str) -> Tensor:
    tensor = read(name)
    assert tensor is not None, "the weights have been checked against the config"
    return tensor
