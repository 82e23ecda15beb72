"""The weights of one part of the static decoder, and the operations that every kind of layer uses."""

import dataclasses
from collections.abc import Callable, Mapping

import torch
from litert_torch.generative.custom_ops.bmm_4d import bmm_4d  # a @ b.mT, as one operation with no transpose
from torch import Tensor, nn

Tensors = Mapping[str, Tensor]
BIAS = "_bias"  # follows the name of a linear layer
OFFSET = "_offset"  # for an NPU, in place of the bias of a `row_scaled_linear`
ROTATION = "_rotation"  # in a16w4: the matrix that rotates a linear layer's input
_RESIDUAL_NORMS = ("attention_norm", "mlp_norm", "norm")  # the norms that read the residual stream


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors of one part of a model by name, with the operations that use them."""

    tensors: Tensors
    epsilon: float
    for_npu: bool = False  # computes the same results in forms that suit float16, fixed scales and NPU compilers
    residual_scale: float = 1.0  # the residual stream is this multiple of the model's own, so that it fits float16
    observe: Callable[[str, Tensor], None] = lambda name, rows: None  # is called with each linear layer's input

    def linear(self, name: str, rows: Tensor) -> Tensor:
        self.observe(name, rows)
        return nn.functional.linear(rows, self.tensors[name], self.tensors.get(name + BIAS))

    def rotated(self, name: str, rows: Tensor) -> Tensor:
        """Turns the input of a linear layer, and of any others that share it, into the form that their weights take."""
        return rotate(rows, self.tensors[name + ROTATION]) if name + ROTATION in self.tensors else rows

    def row_scaled_linear(self, name: str, rows: Tensor) -> Tensor:
        """Applies a linear layer to a product of activations, such as the MLP's down projection takes.

        The first token's row is thousands of times the others there, which is too much for an NPU's one fixed scale.
        So for an NPU each row is normalized before the matmul, and scaled back after it.
        """
        if self.for_npu:
            peaks = rows.abs().amax(dim=-1, keepdim=True).clamp(min=2**-10)
            output = self.linear(name, self.rotated(name, rows * (1 / peaks))) * peaks
        else:
            output = self.linear(name, self.rotated(name, rows))
        return output + self.tensors[name + OFFSET] if name + OFFSET in self.tensors else output

    def norm(self, name: str | None, rows: Tensor) -> Tensor:
        """Applies an RMS norm. Without a `name` it has no weight."""
        scale = self.residual_scale if name in _RESIDUAL_NORMS else 1.0
        epsilon: float | Tensor = self.epsilon * scale**2
        if self.for_npu:  # the square of 256 overflows float16, so rows first shrink to a peak of 16
            factor = 16 / rows.abs().amax(dim=-1, keepdim=True).clamp(min=16 * scale)
            total_factor = factor if scale == 1 else factor * scale  # relative to the model's own rows
            rows = rows * factor
            epsilon = self.epsilon * total_factor * total_factor
        # With epsilon outside the mean, litert-torch 0.10 adds a reshape, and every operation costs load time.
        normed = rows * torch.rsqrt((rows * rows + epsilon).mean(dim=-1, keepdim=True))
        return normed if name is None else normed * self.tensors[name]


def rotate(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies each block of consecutive channels by a square matrix."""
    return nn.functional.linear(rows.reshape(-1, len(matrix)), matrix).reshape(rows.shape)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for tensors of rank 4. litert-torch 0.10 would reshape the operands of torch's own."""
    return bmm_4d(left, right.mT)
