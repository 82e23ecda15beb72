"""Rotations for a16w4, whose weights have one scale for a whole row, so that one outlier coarsens all the rest.

A linear layer's inputs are multiplied by a Hadamard matrix, a block of channels at a time, and so are its weight's
columns. The result stays the same, but each outlier is spread over its block (as in QuaRot, Ashkboos et al., 2024).

The graph rotates the activations itself, with a small matmul. The residual stream and the KV cache stay as they are,
so this suits every family, and every drafter.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from converters.modeling.weights import ROTATION, rotate
from converters.quantize.calibration import InputStats

_MAX_BLOCK = 128  # channels. The rotation then costs what 128 more outputs would.
# For each input: the weights that may read it.
_READERS = {
    "qkv": ("qkv", "attention_gate", "delta_gates"),
    "output": ("output",),
    "gate": ("gate", "up"),
    "down": ("down",),
}


def rotate_layer(tensors: dict[str, Tensor], stats: Mapping[str, InputStats]) -> None:
    """Rotates the weights that read each input with covariances, in place, and adds the matrices for those inputs."""
    for name in (name for name in stats if stats[name].has_covariances):
        matrix = _hadamard(math.gcd(tensors[name].shape[1], _MAX_BLOCK))
        tensors[name + ROTATION] = matrix
        for reader in tensors.keys() & _READERS[name]:
            tensors[reader] = rotate(tensors[reader], matrix)
        stats[name].covariances = [rotate(rotate(one, matrix).T, matrix) for one in stats[name].covariances]


def _hadamard(size: int) -> Tensor:
    """An orthogonal matrix whose values differ only in sign, and so are exact in int8. `size` is a power of two.

    Without the random signs, whatever a block's channels have in common would pile up in one of them.
    """
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.randint(2, [size], generator=torch.Generator().manual_seed(0)) * 2 - 1
    return matrix * signs / size**0.5
