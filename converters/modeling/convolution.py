"""The short convolution, over a tree of T rows. Each row reads its own ancestors and, before the root, the window."""

from torch import Tensor

from converters.modeling import ancestry
from converters.modeling.weights import Tensors, Weights, matmul


def mix(weights: Weights, hidden: Tensor, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    """Runs LFM2's mixer, whose three projections play the parts of keys, queries and values."""
    keys, queries, values = weights.linear("qkv", hidden).chunk(3, dim=-1)
    convolved, new_state = convolve(weights, keys * values, inputs)
    return weights.row_scaled_linear("output", queries * convolved), new_state


def convolve(weights: Weights, rows: Tensor, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    """Convolves each channel of `rows`, [1, T, channels]. Also returns what a commit needs, and the next window."""

    def pick(on_rows: str, on_window: str) -> Tensor:
        return matmul(inputs[on_rows], rows[None]) + matmul(inputs[on_window], inputs["window"][None])

    taps = weights.tensors["taps"]  # [1, width, 1, channels]
    tapped = pick(ancestry.TAPS_ON_ROWS, ancestry.TAPS_ON_WINDOW).reshape(1, taps.shape[1], *rows.shape[1:])
    convolved = (tapped * taps).sum(dim=1)
    if "taps_offset" in weights.tensors:
        convolved = convolved + weights.tensors["taps_offset"]
    next_window = pick(ancestry.NEXT_ON_ROWS, ancestry.NEXT_ON_WINDOW)[0]
    return convolved, {"window_rows": rows, "next_window": next_window}
