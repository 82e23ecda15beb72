"""RMS norms, as few operations as they can be."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn


class Norm(nn.Module):
    def __init__(self, weight: Tensor | None, original: Any, for_float16: bool) -> None:
        """An NPU has floats of 16 bits, where the square of 256 overflows. `for_float16` scales rows down first."""
        super().__init__()
        self.weight = None if weight is None else nn.Parameter(weight, requires_grad=False)
        self.epsilon = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self.for_float16 = for_float16

    def forward(self, hidden: Tensor) -> Tensor:
        epsilon = self.epsilon
        if self.for_float16:
            shrinking = 16 / hidden.abs().amax(dim=-1, keepdim=True).clamp(min=16)
            hidden, epsilon = hidden * shrinking, epsilon * shrinking * shrinking
        # With epsilon outside the mean, litert-torch 0.10 adds a reshape, and every operation costs load time.
        normed = hidden * torch.rsqrt((hidden * hidden + epsilon).mean(dim=-1, keepdim=True))
        return normed if self.weight is None else normed * self.weight


@dataclasses.dataclass(frozen=True)
class Norms:
    """Makes ours from a family's own."""

    offset: float
    for_float16: bool = False

    def weight(self, original: Any) -> Tensor:
        return original.weight + self.offset

    def of(self, original: Any) -> Norm:
        return Norm(self.weight(original) if hasattr(original, "weight") else None, original, self.for_float16)
