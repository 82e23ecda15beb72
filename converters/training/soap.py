"""SOAP (Vyas et al., 2024): Adam, in the eigenbasis of each matrix's gradients.

A head gets only about a thousand steps, and this makes far more of them than Adam does. torch's Muon would too, but it
computes in bfloat16, which most CPUs emulate at a thirtieth of the speed.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM, _MEMORY = 0.9, 0.98
_BASIS_STEPS = 20  # between eigendecompositions


class Soap:
    def __init__(self, parameters: Iterable[tuple[str, nn.Parameter]], weight_decay: float) -> None:
        self._parameters, self._weight_decay = dict(parameters), weight_decay
        self.state: dict[str, Tensor] = {"steps": torch.zeros(())}  # tensors alone, so that it can be saved as such
        for name, parameter in self._parameters.items():
            matrix = torch.atleast_2d(parameter.detach())
            self.state |= {f"{name}/{moment}": torch.zeros_like(matrix) for moment in ("mean", "square")}
            for side, size in zip(("left", "right"), matrix.shape, strict=True):
                self.state[f"{name}/{side}_covariance"] = matrix.new_zeros(size, size)
                self.state[f"{name}/{side}"] = torch.eye(size, device=matrix.device)

    @property
    def steps(self) -> int:
        return int(self.state["steps"])

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Uses up the gradients."""
        self.state["steps"] += 1
        steps = self.steps
        correction = (1 - _MEMORY**steps) ** 0.5 / (1 - _MOMENTUM**steps)
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            gradient, parameter.grad = torch.atleast_2d(parameter.grad), None
            mean, square, left, right = (self.state[f"{name}/{part}"] for part in ("mean", "square", "left", "right"))
            rotated = left.T @ gradient @ right
            mean.lerp_(rotated, 1 - _MOMENTUM)
            square.lerp_(rotated.square_(), 1 - _MEMORY)
            update = left @ (mean / (square.sqrt() + 1e-10)) @ right.T
            parameter.mul_(1 - rate * self._weight_decay).sub_(update.reshape(parameter.shape), alpha=rate * correction)

            self.state[f"{name}/left_covariance"].addmm_(gradient, gradient.T, beta=_MEMORY)
            self.state[f"{name}/right_covariance"].addmm_(gradient.T, gradient, beta=_MEMORY)
            if steps % _BASIS_STEPS == 0 or steps in (2, 8):
                self._turn(name, left, right, mean, square)

    def _turn(self, name: str, left: Tensor, right: Tensor, mean: Tensor, square: Tensor) -> None:
        """Moves to the current eigenbases, and takes both moments along."""
        new_left, new_right = (_eigenbasis(self.state[f"{name}/{side}_covariance"]) for side in ("left", "right"))
        left_turn, right_turn = new_left.T @ left, right.T @ new_right
        mean.copy_(left_turn @ mean @ right_turn)
        square.copy_(left_turn.square() @ square @ right_turn.square())
        left.copy_(new_left)
        right.copy_(new_right)


def _eigenbasis(covariance: Tensor) -> Tensor:
    scaled = covariance / covariance.diagonal().mean().clamp(min=1e-30)
    return torch.linalg.eigh(scaled + 1e-4 * torch.eye(len(scaled), device=scaled.device)).eigenvectors
