"""Rounds a weight [outputs, inputs] to 8 bits with a scale for each row, or to 4 with one for each block or row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from converters.export.store import Rows

BLOCK = 32  # inputs that share a scale in int4
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72)
_ROW_CLIPPINGS = (1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48, 0.4)  # a whole row has larger outliers than a block
_DAMPING = 0.1  # of the median variance. A few thousand tokens give only a rough covariance.
_AT_ONCE = 1 << 16  # values, which stay in the processor's cache while they are tried with each clipping


def in_int8(weight: Tensor) -> Rows:
    least, most = weight.aminmax(dim=1)
    scales = torch.maximum(-least, most).clamp(min=1e-12) / 127
    return Rows((weight / scales[:, None]).round_().to(torch.int8), scales)


def in_int4(weight: Tensor, covariances: Sequence[Tensor], *, in_blocks: bool = True) -> Rows:
    """Rounds a weight to 4 bits. `covariances` are those of consecutive groups of the inputs."""
    variances = torch.cat([covariance.diagonal() for covariance in covariances])
    importance = (variances + variances.median()).reshape(-1, BLOCK if in_blocks else len(variances))
    clippings, parts = _CLIPPINGS if in_blocks else _ROW_CLIPPINGS, weight.split(max(_AT_ONCE // weight.shape[1], 1))
    scales = torch.cat([_scales(rows, importance, clippings) for rows in parts]).expand(-1, len(variances) // BLOCK)
    sizes = [len(covariance) for covariance in covariances]
    groups = zip(weight.split(sizes, 1), scales.split([size // BLOCK for size in sizes], 1), covariances, strict=True)
    return Rows(torch.cat([_gptq(*group) for group in groups], dim=1), scales if in_blocks else scales[:, 0], True)


def _scales(weight: Tensor, importance: Tensor, clippings: Sequence[float]) -> Tensor:
    """For each block, the clipping with the least error. A block's largest value need not be its most useful."""
    blocks = weight.reshape(len(weight), *importance.shape)
    whole = torch.maximum(blocks.amax(-1) / 7, blocks.amin(-1) / -8)
    # The file holds float16, which XNNPACK rounds to bfloat16. These are exact in both.
    tries = (whole * torch.tensor(clippings)[:, None, None]).clamp(2**-24, 2**15).bfloat16().half().float()
    steps = blocks / tries[..., None]
    errors = steps.sub_(steps.round().clamp_(-8, 7)).square_().mul_(importance).sum(-1) * tries**2
    return tries.gather(0, errors.min(dim=0, keepdim=True).indices)[0]


def _gptq(weight: Tensor, scales: Tensor, covariance: Tensor) -> Tensor:
    """GPTQ: rounds input by input, the largest first, and lets those that are left make up for the error so far.

    With the covariance as L D Lᵀ, the output's error is that of (weight - rounded) L. Going from the last input to
    the first makes each entry of that product as small as rounding allows, and needs no inverse.
    """
    variances, order = covariance.diagonal().sort()
    damped = covariance[order][:, order].double()
    damped.diagonal().add_(_DAMPING * variances.median() + 1e-3 * variances + 1e-12)
    factor = torch.linalg.cholesky(damped)
    feedback = (factor / factor.diagonal()).T.float().contiguous()  # [to an input, from a later one]

    errors, steps = weight.T[order].contiguous(), scales.T[order // BLOCK].contiguous()  # [inputs, outputs]
    rounded = torch.empty_like(errors)
    for end in range(len(errors), 0, -BLOCK):
        begin = end - BLOCK
        targets = errors[begin:end].addmm(feedback[begin:end, end:], errors[end:])
        for index in reversed(range(begin, end)):
            target = targets[index - begin].addmv_(errors[index + 1 : end].T, feedback[index, index + 1 : end])
            torch.div(target, steps[index], out=rounded[index]).round_().clamp_(-8, 7)
            errors[index].addcmul_(rounded[index], steps[index], value=-1)
    return rounded.to(torch.int8)[order.argsort()].T
