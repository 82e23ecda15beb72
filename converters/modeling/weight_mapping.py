"""Turns transformers' weights into the static decoder's, one part at a time.

Queries, keys and values get one fused projection, and every constant factor is folded into a weight.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from converters.modeling.rope import Rope
from converters.modeling.spec import AttentionSpec, ConvolutionSpec, DeltaNetSpec, LayerSpec, ModelSpec
from converters.modeling.weights import BIAS

Reader = Callable[[str], Tensor | None]  # returns a float32 copy of a weight by transformers' name, if there is one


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
    return {"norm": _norm(spec, read, f"model.{spec.names.final_norm}")}


def layer_weights(spec: ModelSpec, ropes: Sequence[Rope], index: int, read: Reader) -> dict[str, Tensor]:
    layer = spec.layers[index]
    rope = _rope_of(layer, ropes)

    def reader(suffix: str) -> Reader:
        return lambda name: read(f"model.layers.{index}.{name}{suffix}")

    matrices = _projections(spec, layer, rope, reader(".weight"))
    biases = {name + BIAS: bias for name, bias in _projections(spec, layer, rope, reader(".bias")).items()}
    return _vectors(spec, layer, rope, reader("")) | matrices | biases


def _rope_of(layer: LayerSpec, ropes: Sequence[Rope]) -> Rope:
    if not isinstance(layer, AttentionSpec):
        return ropes[0]  # it is not used
    if not layer.has_rope:
        return Rope.of(torch.zeros(0), 1, layer.head_size)
    return ropes[-1] if layer.is_local else ropes[0]


def _vectors(spec: ModelSpec, layer: LayerSpec, rope: Rope, read: Reader) -> dict[str, Tensor]:
    """Returns a layer's weights that no matmul takes. None has two dimensions, so none is quantized."""
    norms = dict(zip(("attention_norm", "mlp_norm"), spec.names.norms, strict=True))
    if layer.has_post_norms:
        norms |= zip(("after_attention", "after_mlp"), spec.names.post_norms, strict=True)
    if layer.per_layer_size:
        norms["after_embedding"] = "post_per_layer_input_norm"
    tensors = {name: _norm(spec, read, module) for name, module in norms.items()}
    if layer.has_output_scale:
        tensors["factor"] = _required(read, "layer_scalar")

    match layer:
        case AttentionSpec(has_qk_norm=True):  # one norm serves queries and keys, with a row of weights for each head
            of_queries, of_keys = spec.names.qk_norms
            rows = [_norm(spec, read, of_queries)[rope.order] * _query_factors(layer, rope)] * layer.heads
            if not layer.shares_cache:
                rows += [_norm(spec, read, of_keys)[rope.order]] * layer.kv_heads
            tensors["heads_norm"] = torch.stack(rows)[None, :, None]
        case ConvolutionSpec():
            tensors |= _taps(read, "conv.conv")
        case DeltaNetSpec():
            tensors |= _taps(read, "linear_attn.conv1d")
            tensors["decay_rates"] = -_required(read, "linear_attn.A_log").exp()[None, None]
            tensors["output_norm"] = _required(read, "linear_attn.norm.weight")[None, None, None]
            tensors["delta_gates" + BIAS] = torch.cat(
                [torch.zeros(layer.heads), _required(read, "linear_attn.dt_bias")]
            )
    return tensors


def _taps(read: Reader, module: str) -> dict[str, Tensor]:
    """Returns a convolution's weights as [1, width, 1, channels], and its bias if it has one."""
    taps = {"taps": _required(read, f"{module}.weight").permute(1, 2, 0)[:, :, None].contiguous()}
    bias = read(f"{module}.bias")
    return taps if bias is None else taps | {"taps_offset": bias[None, None]}


def _projections(spec: ModelSpec, layer: LayerSpec, rope: Rope, read: Reader) -> dict[str, Tensor]:
    """Returns the matrices of a layer's projections or, if `read` gives biases, those biases that exist."""
    mixer = _mixer_projections(spec, layer, rope, read)
    gate, up = _read_split(read, spec.names.gate_and_up, [layer.mlp_size] * 2) or (None, None)
    found = mixer | {
        "gate": gate,
        "up": up,
        "down": read(spec.names.down),
        "embedding_gate": read("per_layer_input_gate"),
        "embedding_output": read("per_layer_projection"),
    }
    tensors = {name: tensor for name, tensor in found.items() if tensor is not None}
    for name in tensors.keys() & {"output", "down"}:
        tensors[name].mul_(layer.residual_factor)
    return tensors


def _mixer_projections(spec: ModelSpec, layer: LayerSpec, rope: Rope, read: Reader) -> dict[str, Tensor | None]:
    match layer:
        case AttentionSpec():
            return _attention_inputs(spec, layer, rope, read) | {"output": read(spec.names.output)}
        case ConvolutionSpec():
            return {"qkv": read("conv.in_proj"), "output": read("conv.out_proj")}
        case DeltaNetSpec():
            return {
                "qkv": _read_joined(read, ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"]),
                "delta_gates": _read_joined(read, ["linear_attn.in_proj_b", "linear_attn.in_proj_a"]),
                "output": read("linear_attn.out_proj"),
            }
    raise NotImplementedError(layer)


def _attention_inputs(spec: ModelSpec, layer: AttentionSpec, rope: Rope, read: Reader) -> dict[str, Tensor | None]:
    """Returns the fused projection of queries, keys and values, and that of the output gate."""
    query, key, value = spec.names.qkv
    modules = [query, key, key if layer.keys_are_values else value]
    sizes = [heads * layer.head_size for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
    parts = _read_split(read, [query] if layer.shares_cache else modules, sizes)
    if not parts:
        return {}
    row_shape = parts[0].shape[1:]
    by_head = [part.reshape(len(part) // layer.head_size, layer.head_size, -1) for part in parts]
    gate = read("self_attn.g_proj") if layer.output_gate == "head" else None
    if layer.output_gate == "channel":  # each head's gate follows its queries
        gate = by_head[0][1::2].reshape(-1, *row_shape)
        by_head[0] = by_head[0][::2]
    by_head[:2] = [queries_or_keys[:, rope.order] for queries_or_keys in by_head[:2]]
    if not layer.has_qk_norm:  # which would undo the factors, and so has them itself
        by_head[0] *= _query_factors(layer, rope)[:, None]
    return {"qkv": torch.cat(by_head).reshape(-1, *row_shape), "attention_gate": gate}


def _query_factors(layer: AttentionSpec, rope: Rope) -> Tensor:
    """Returns the constant factors on a head's queries, [head_size]. They carry the rope's gain for the keys too."""
    return layer.scaling * rope.gains**2


def _read_joined(read: Reader, modules: Sequence[str]) -> Tensor | None:
    tensors = [tensor for tensor in map(read, modules) if tensor is not None]
    return torch.cat(tensors) if tensors else None


def _read_split(read: Reader, modules: Sequence[str], sizes: Sequence[int]) -> list[Tensor]:
    """Reads a tensor for each module, or none. If all are one fused module, its rows are split by `sizes`."""
    by_module = {module: read(module) for module in dict.fromkeys(modules)}  # in order, for messages
    tensors = [tensor for tensor in map(by_module.get, modules) if tensor is not None]
    is_fused = len(by_module) == 1 and len(tensors) > 1
    return list(tensors[0].split(sizes)) if is_fused else tensors


def _norm(spec: ModelSpec, read: Reader, module: str) -> Tensor:
    return _required(read, f"{module}.weight") + spec.norm_offset


def _required(read: Reader, name: str) -> Tensor:
    tensor = read(name)
    assert tensor is not None, "the weights have been checked against the config"
    return tensor
