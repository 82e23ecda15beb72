"""Runs some text through the float model, one layer at a time, and notes what each linear layer is given."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.reference import begin_pass
from converters.modeling.layer import Tensors, Weights, run_layer
from converters.modeling.spec import LayerSpec

_GROUP = 2048  # inputs whose covariance is kept together. A whole MLP's would cost more than the layer itself.


class Inputs:
    """The statistics of a linear layer's input."""

    def __init__(self, *, with_covariances: bool) -> None:
        self._powers, self._with_covariances = torch.zeros(()), with_covariances
        self.covariances: list[Tensor] = []  # of each group of channels

    def note(self, rows: Tensor) -> None:
        """Counts a text's inputs to a weight. `rows` are one text's, [T, channels]."""
        squares = rows[1:].square()  # a first token's are outliers in every model
        self._powers = self._powers + squares.div_(squares.mean(dim=1, keepdim=True) + 1e-30).square_().sum(dim=0)
        if self._with_covariances:
            groups = rows.split(_GROUP, dim=1)
            self.covariances = self.covariances or [torch.zeros(group.shape[1], group.shape[1]) for group in groups]
            for covariance, group in zip(self.covariances, groups, strict=True):
                covariance.addmm_(group.T, group)

    @property
    def peaks(self) -> Tensor:
        """How large each channel tends to get beside the rest of its row, up to a common factor."""
        return self._powers**0.25

    def divide(self, factors: Tensor) -> None:
        """Divides the channels by these factors from now on."""
        for covariance, part in zip(self.covariances, factors.split(_GROUP), strict=False):
            covariance.div_(part).div_(part[:, None])


class Calibration:
    def __init__(self, checkpoint: Checkpoint, opening: Weights, texts: Sequence[Sequence[int]]) -> None:
        self._passes, self._epsilon = [begin_pass(checkpoint, opening, text) for text in texts], opening.epsilon

    @property
    def hidden(self) -> list[Tensor]:
        """Each text's hidden states [T, hidden_size], after the layers so far."""
        return [one.hidden[0] for one in self._passes]

    def advance(self, layer: LayerSpec, tensors: Tensors, inputs: dict[str, Inputs]) -> float:
        """Runs the next layer, and returns the largest magnitude among its keys and values.

        `inputs` are to note what the linear layers of those names are given.
        """

        def watch(name: str, rows: Tensor) -> None:
            if name in inputs:
                inputs[name].note(rows[0])

        run = functools.partial(run_layer, layer, Weights(tensors, self._epsilon, watch=watch))
        return max((float(part.abs().max()) for one in self._passes for part in one.advance(run).values()), default=0)
