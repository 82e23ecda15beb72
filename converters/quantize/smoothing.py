"""Moves the size of large input channels into the weights that read them (SmoothQuant), and leaves the result alone.

Activations are rounded with one scale a row, so a few large channels would cost all others their precision.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from converters.modeling.decoder import HEAD, HEAD_CENTRE, HEAD_MEAN_ROW, HEAD_SMOOTHING
from converters.modeling.layer import BIAS
from converters.quantize.calibration import Inputs

# For each input: the weights that read it, and the one that makes it. Attention's own is not among them, since its
# factors would go into the cached values, which MTP heads are trained on.
SMOOTHED = {"qkv": (("qkv",), "attention_norm"), "gate": (("gate", "up"), "mlp_norm"), "down": (("down",), "up")}


def smooth_layer(tensors: Mapping[str, Tensor], inputs: Mapping[str, Inputs]) -> None:
    """Changes both in place."""
    for name, (readers, maker) in SMOOTHED.items():
        factors = _factors(inputs[name].peaks, sum(_column_squares(tensors[reader]) for reader in readers))
        inputs[name].divide(factors)
        for reader in readers:
            tensors[reader].mul_(factors)
        for made in (tensors[one] for one in (maker, maker + BIAS) if one in tensors):
            made.div_(factors[:, None] if made.ndim == 2 else factors)


def centred_head(
    chunks: Callable[[], Iterator[Tensor]], states: Sequence[Tensor]
) -> tuple[Iterator[Tensor], dict[str, Tensor]]:
    """The LM head's rows as `decoder.score` takes them centred, and the vectors that go with them.

    Both its rows and the hidden `states` that they meet are mostly their mean, which can stay in float.
    """
    centre, inputs = torch.cat(list(states)).mean(dim=0), Inputs(with_covariances=False)
    for rows in states:
        inputs.note(rows - centre)
    sums, counts = zip(*((chunk.sum(dim=0), len(chunk)) for chunk in chunks()), strict=True)
    mean_row, squares, biases = torch.stack(sums).sum(dim=0) / sum(counts), torch.zeros(()), []
    for chunk in chunks():
        squares = squares + _column_squares(chunk.sub_(mean_row))
        biases.append(chunk @ centre)
    factors = _factors(inputs.peaks, squares)
    vectors = {
        HEAD_CENTRE: centre,
        HEAD_SMOOTHING: 1 / factors,
        HEAD_MEAN_ROW: mean_row,
        HEAD + BIAS: torch.cat(biases),
    }
    return (chunk.sub_(mean_row).mul_(factors) for chunk in chunks()), vectors


def _column_squares(weight: Tensor) -> Tensor:
    """The size of each column of the weights. Each row counts alike, since each has a scale of its own."""
    squares = weight.square()
    return (1 / (squares.mean(dim=1) + 1e-30)) @ squares


def _factors(peaks: Tensor, column_squares: Tensor | int) -> Tensor:
    """The smoothing factors.

    They leave channel and column equally large. Dead ones of either kind would otherwise get extreme factors.
    """
    channels, columns = (one / (one.mean() + 1e-30) for one in (peaks, torch.as_tensor(column_squares).sqrt()))
    return (channels.clamp(min=0.05) / columns.clamp(min=0.05)).sqrt()
