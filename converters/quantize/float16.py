"""Keeps the float tensors of a16w8 inside float16, which is all that a chip has.

Only norms read the residual stream, and they take no notice of its scale. So where it would overflow, as Gemma 3's
does, all that is added to it shrinks by one power of two.
"""

import math
from collections.abc import Iterable, Mapping

from torch import Tensor

from converters.modeling.layer import BIAS
from converters.modeling.spec import LayerSpec

LARGEST = 65504.0
_HEADROOM = 4.0  # for other text than the one that was measured


def stream_scale(hidden: Iterable[Tensor]) -> float:
    """The factor that keeps the residual stream inside float16.

    `hidden` is the residual stream of some text, around each layer.
    """
    peak = max(float(states.abs().max()) for states in hidden)
    return 2.0 ** -math.ceil(math.log2(max(_HEADROOM * peak / LARGEST, 1.0)))


def shrink_stream(layer: LayerSpec, tensors: Mapping[str, Tensor], scale: float) -> None:
    """Changes a layer's weights in place, for a stream of that scale."""
    adding = ("after_attention", "after_mlp") if layer.norms_branches else ("output", "down")
    for name in tensors.keys() & {*adding, *(one + BIAS for one in adding), "after_embedding"}:
        tensors[name].mul_(scale)
    if layer.per_layer_size:  # this gate reads the stream with no norm
        tensors["embedding_gate"].div_(scale)
