"""Weight quantization: which weights get how many bits for each `--quantize`, and how they are rounded.

A weight is [outputs, inputs]. In 8 bits it has a scale for each row. In 4 bits it has one for each block of a row or,
for an NPU, for each row.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from converters.export.template import Rows
from converters.modeling.decoder import HEAD_CENTRE, CentredHead
from converters.modeling.spec import AttentionSpec, LayerSpec, ModelSpec
from converters.modeling.weights import BIAS, Tensors
from converters.quantize import gptq
from converters.quantize.calibration import BY_GPTQ, InputStats
from converters.quantize.rescaling import SMOOTHED
from litert_executor.bundle.options import IN_FOUR_BITS, STATIC
from litert_executor.errors import Error

_BLOCK = 32  # inputs that share a scale in int4
_INT8 = range(-127, 128)
_INT4 = range(-8, 8)
# For each input: the weights that may read it. A layer has either "qkv", or "qk" and "v". DeltaNet's gates
# are few, and an error in a decay lasts, so they keep 8 bits.
_READERS = {
    "qkv": ("qkv", "qk", "v", "attention_gate"),
    "output": ("output",),
    "gate": ("gate", "up"),
    "down": ("down",),
}
_BLOCK_CLIP_RATIOS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72)
_ROW_CLIP_RATIOS = (1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48, 0.4)  # a whole row has larger outliers than a block
_VALUES_AT_ONCE = 1 << 16  # these stay in the processor's cache while each clip ratio is tried


def stats_to_collect(spec: ModelSpec, index: int, quantize: str) -> dict[str, InputStats]:
    """Returns empty statistics for the inputs that a layer's quantization needs. Those for GPTQ have covariances."""
    layer = spec.layers[index]
    stats = {name: InputStats(with_covariances=False) for name in SMOOTHED}
    if quantize not in BY_GPTQ:
        return stats
    sizes = {"qkv": spec.hidden_size, "output": layer.mixed_size, "gate": spec.hidden_size, "down": layer.mlp_size}
    # A 4-bit recipe needs whole blocks. It rounds every such matrix to 4 bits, and `allocation` later gives some 8.
    names = [name for name, size in sizes.items() if quantize not in IN_FOUR_BITS or size % _BLOCK == 0]
    return stats | {name: InputStats(with_covariances=True) for name in names}


def split_values(layer: LayerSpec, tensors: dict[str, Tensor]) -> None:
    """Gives the values a projection of their own, in place, since 8 bits pay there far more often than for Q and K."""
    if not isinstance(layer, AttentionSpec) or layer.shares_cache:
        return
    first_value = (layer.heads + layer.kv_heads) * layer.head_size
    for suffix in ("", BIAS):
        if "qkv" + suffix in tensors:
            tensors["qk" + suffix], tensors["v" + suffix] = tensors.pop("qkv" + suffix).tensor_split([first_value])


def quantize_weights(tensors: Tensors, stats: Mapping[str, InputStats], quantize: str) -> dict[str, Iterable[Rows]]:
    """Quantizes a part's matrices. Vectors stay float.

    Where `stats` has covariances, GPTQ rounds to the recipe's bits. Other matrices are rounded to the nearest int8.
    """
    # `map` is lazy, so only one weight's int8 copy is in memory at a time.
    quantized: dict[str, Iterable[Rows]] = {
        name: map(to_int8 if tensor.ndim == 2 and quantize != "none" else Rows, [tensor])
        for name, tensor in tensors.items()
    }
    for name, possible_readers in _READERS.items():
        if name in stats and stats[name].covariances:
            readers = [reader for reader in possible_readers if reader in tensors]
            stacked = torch.cat([tensors[reader] for reader in readers])
            if quantize in IN_FOUR_BITS:
                rows = to_int4(stacked, stats[name].covariances, in_blocks=quantize not in STATIC)
            else:
                rows = to_int8(stacked, stats[name].covariances)
            assert rows.scales is not None
            sizes = [len(tensors[reader]) for reader in readers]
            for reader, values, scales in zip(readers, rows.values.split(sizes), rows.scales.split(sizes), strict=True):
                quantized[reader] = [Rows(values, scales, rows.is_int4)]
    return quantized


def quantize_head(head: CentredHead, states: Sequence[Tensor], quantize: str) -> Iterator[Rows]:
    """Quantizes the LM head to int8, a chunk at a time. `states` has each text's normed hidden states."""
    stats = InputStats(with_covariances=True)
    if quantize in STATIC:  # on the CPU, the embedder shares these rows, and its lookups want the nearest values
        for rows in states:
            stats.update((rows - head.vectors[HEAD_CENTRE]) / head.factors)
        stats.damp()
    return (to_int8(chunk, stats.covariances) for chunk in head.chunks())


def int4_matrices(quantized: Mapping[str, Iterable[Rows]]) -> dict[str, Rows]:
    """Picks the 4-bit matrices from what `quantize_weights` returns for a 4-bit recipe. The others stay unevaluated."""
    return {name: chunks[0] for name, chunks in quantized.items() if isinstance(chunks, list)}


def int4_caveats(spec: ModelSpec, quantize: str) -> Iterator[str]:
    """Yields a warning if some weights cannot be divided into blocks. Raises if none can."""
    layer = spec.layers[0]
    sizes = {
        "hidden_size": spec.hidden_size,
        "intermediate_size": layer.mlp_size,
        "attention size": layer.mixed_size,
    }
    indivisible = [f"{name} is {size}" for name, size in sizes.items() if size % _BLOCK]
    reason = f"{quantize} works on blocks of {_BLOCK} inputs, but this model's {' and its '.join(indivisible)}"
    if len(indivisible) == len(sizes):
        raise Error(f"{reason}. Use --quantize {'a16w8' if quantize in STATIC else 'int8'}.")
    if indivisible:
        yield f"{reason}. The layers that take those get int8."


def to_int8(weight: Tensor, covariances: Sequence[Tensor] = ()) -> Rows:
    """Quantizes a weight to 8 bits: by GPTQ if there are `covariances`, and otherwise to the nearest values."""
    minima, maxima = weight.aminmax(dim=1)
    scales = torch.maximum(-minima, maxima).clamp(min=1e-12) / _INT8[-1]
    if covariances:
        return Rows(gptq.round_weight(weight, scales[:, None], covariances, _INT8), scales)
    return Rows((weight / scales[:, None]).round_().to(torch.int8), scales)


def to_int4(weight: Tensor, covariances: Sequence[Tensor], *, in_blocks: bool = True) -> Rows:
    """Quantizes a weight to 4 bits by GPTQ. `covariances` are the damped ones of consecutive groups of its inputs."""
    inputs = weight.shape[1]
    variances = torch.cat([covariance.diagonal() for covariance in covariances])
    importance = (variances + variances.median()).reshape(-1, _BLOCK if in_blocks else inputs)
    clip_ratios = _BLOCK_CLIP_RATIOS if in_blocks else _ROW_CLIP_RATIOS
    chunks = weight.split(max(_VALUES_AT_ONCE // inputs, 1))
    scales = torch.cat([_best_scales(chunk, importance, clip_ratios) for chunk in chunks])
    values = gptq.round_weight(weight, scales, covariances, _INT4)
    return Rows(values, scales if in_blocks else scales[:, 0], is_int4=True)


def _best_scales(weight: Tensor, importance: Tensor, clip_ratios: Sequence[float]) -> Tensor:
    """Returns the scales [rows, blocks] with the least squared error, weighted by `importance` [blocks, block size]."""
    blocks = weight.reshape(len(weight), *importance.shape)
    unclipped = torch.maximum(blocks.amax(-1) / 7, blocks.amin(-1) / -8)
    candidates = (unclipped * torch.tensor(clip_ratios)[:, None, None]).clamp(2**-24, 2**15)
    # The file holds float16, which XNNPACK rounds to bfloat16. These are exact in both.
    candidates = candidates.bfloat16().half().float()
    scaled = blocks / candidates[..., None]
    errors = scaled.sub_(scaled.round().clamp_(-8, 7)).square_().mul_(importance).sum(-1) * candidates**2
    return candidates.gather(0, errors.min(dim=0, keepdim=True).indices)[0]
