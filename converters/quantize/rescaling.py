"""Changes to the weights that leave the float result alone, and make it survive quantization or float16.

- Smoothing (SmoothQuant). Activations are quantized with one scale a row, so a few large channels would cost all the
  others their precision. Their size is moved into the weights that read them.
- Centring the LM head. Its rows and its inputs are mostly their means, which can stay in float.
- Scaling the residual stream, for an NPU, whose only float is float16. Norms ignore the stream's scale, so where it
  would overflow, as Gemma 3's does, all that is added to it shrinks by one power of two.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from converters.modeling.decoder import HEAD, HEAD_CENTRE, HEAD_MEAN_ROW, HEAD_SMOOTHING, CentredHead
from converters.modeling.spec import AttentionSpec, LayerSpec
from converters.modeling.weights import BIAS, OFFSET, Tensors
from converters.quantize.calibration import InputStats
from litert_executor.backends.chips import FLOAT16_MAX
from litert_executor.bundle.options import STATIC

_RESIDUAL_HEADROOM = 4.0  # for other text than the one that was measured

# For each smoothed input: the weights that may read it, and the weight that produces it. The output projection's input
# is left out, since its factors would go into the cached values, which MTP heads are trained on.
SMOOTHED = {
    "qkv": (("qkv", "attention_gate", "delta_gates"), "attention_norm"),
    "gate": (("gate", "up"), "mlp_norm"),
    "down": (("down",), "up"),
}
# SmoothQuant's alpha: how much of the channels' unevenness moves from the activations into the weights.
_STRENGTH = 0.5
# Less should move where the weights have less precision to spare than the activations.
_WEAKER_STRENGTHS = {"int4": 0.25, "a16w8": 0.25, "a16w4": 0.0}


def smooth_layer(tensors: Tensors, stats: Mapping[str, InputStats], quantize: str) -> None:
    """Smooths a layer's weights in place, and updates `stats` to match."""
    strength = _WEAKER_STRENGTHS.get(quantize, _STRENGTH)
    for name, (possible_readers, producer) in SMOOTHED.items():
        if name not in stats or (name == "down" and quantize in STATIC):
            continue  # on an NPU, the first token's input of `down` is near the end of float16 already
        readers = [reader for reader in possible_readers if reader in tensors]
        column_squares = sum((_column_squares(tensors[reader]) for reader in readers), torch.zeros(()))
        factors = _smoothing_factors(stats[name].channel_sizes, column_squares, strength)
        stats[name].divide(factors)
        for reader in readers:
            tensors[reader].mul_(factors)
        for tensor in (tensors[key] for key in (producer, producer + BIAS) if key in tensors):
            tensor.div_(factors[:, None] if tensor.ndim == 2 else factors)


def centred_head(read_chunks: Callable[[], Iterator[Tensor]], states: Sequence[Tensor], quantize: str) -> CentredHead:
    """Centres and smooths the LM head.

    `read_chunks` gives fresh copies of the head's rows at each call. `states` has each text's normed hidden states.
    """
    centre = torch.cat(list(states)).mean(dim=0)
    stats = InputStats(with_covariances=False)
    for rows in states:
        stats.update(rows - centre)
    # Results that were kept in lists would lie between the freed chunks, and keep the allocator from reusing them.
    row_sum = torch.zeros_like(centre)
    row_count = 0
    for chunk in read_chunks():
        row_sum += chunk.sum(dim=0)
        row_count += len(chunk)
    mean_row = row_sum / row_count

    column_squares = torch.zeros_like(centre)
    biases = torch.empty(row_count)
    begin = 0
    for chunk in read_chunks():
        column_squares += _column_squares(chunk.sub_(mean_row))
        biases[begin : begin + len(chunk)] = chunk @ centre
        begin += len(chunk)
    # An NPU's inputs have 16 bits, so moving their outliers into the 8-bit rows would only add error.
    strength = 0.0 if quantize in STATIC else _STRENGTH
    factors = _smoothing_factors(stats.channel_sizes, column_squares, strength)
    vectors = {
        HEAD_CENTRE: centre,
        HEAD_SMOOTHING: 1 / factors,
        HEAD_MEAN_ROW: mean_row,
        HEAD + BIAS: biases,
    }
    return CentredHead(read_chunks, factors, vectors)


def _column_squares(weight: Tensor) -> Tensor:
    """Sums the squares in each column. Rows are normalized first, since each is quantized with its own scale."""
    squares = weight.square()
    return (1 / (squares.mean(dim=1) + 1e-30)) @ squares


def _smoothing_factors(channel_sizes: Tensor, column_squares: Tensor, strength: float) -> Tensor:
    """Returns the factors for the weight's columns. At a strength of 0.5, each ends up as large as its input."""

    def relative(sizes: Tensor) -> Tensor:
        return (sizes / (sizes.mean() + 1e-30)).clamp(min=0.05)  # a dead one would get an extreme factor

    return relative(channel_sizes) ** strength / relative(column_squares.sqrt()) ** (1 - strength)


def residual_scale(hidden: Iterable[Tensor]) -> float:
    """Returns the power of two that keeps the residual stream within float16. `hidden` is that stream on some text."""
    peak = max(float(states.abs().max()) for states in hidden)
    return 2.0 ** -math.ceil(math.log2(max(_RESIDUAL_HEADROOM * peak / FLOAT16_MAX, 1.0)))


def scale_residual(layer: LayerSpec, tensors: Tensors, scale: float) -> None:
    """Changes a layer's weights in place, for a residual stream that is multiplied by `scale`."""
    writers = ("after_attention", "after_mlp") if layer.has_post_norms else ("output", "down")
    for name in tensors.keys() & {*writers, *(writer + BIAS for writer in writers), "after_embedding"}:
        tensors[name].mul_(scale)
    if layer.per_layer_size:  # this gate reads the stream with no norm
        tensors["embedding_gate"].div_(scale)


def detach_biases(layer: LayerSpec, tensors: dict[str, Tensor]) -> None:
    """Takes the bias from each matmul whose rows an NPU normalizes, so that it is added after they are scaled back."""
    for name in ("down",) if isinstance(layer, AttentionSpec) else ("down", "output"):
        if name + BIAS in tensors:
            tensors[name + OFFSET] = tensors.pop(name + BIAS)
