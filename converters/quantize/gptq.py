"""GPTQ (Frantar et al., 2022): rounds a weight so that its outputs change the least on the calibration texts."""

from collections.abc import Sequence

import torch
from torch import Tensor

_INPUTS_AT_ONCE = 32  # these take the errors of all later inputs in one matmul


def round_weight(weight: Tensor, scales: Tensor, covariances: Sequence[Tensor], integers: range) -> Tensor:
    """Returns the int8 values for a weight [outputs, inputs], whose `scales` are [outputs, blocks].

    `covariances` are the damped ones of consecutive groups of its inputs.
    """
    inputs = weight.shape[1]
    sizes = [len(covariance) for covariance in covariances]
    blocks = torch.arange(inputs) // (inputs // scales.shape[1])  # of each input
    groups = []
    for columns, own_blocks, covariance in zip(weight.T.split(sizes), blocks.split(sizes), covariances, strict=True):
        order = covariance.diagonal().argsort()
        rounded = _round_backwards(columns[order], scales.T[own_blocks[order]], covariance[order][:, order], integers)
        groups.append(rounded[order.argsort()])
    return torch.cat(groups).T.contiguous()


def _round_backwards(weights: Tensor, scales: Tensor, covariance: Tensor, integers: range) -> Tensor:
    """Rounds the last input first, and lets the remaining inputs make up for the error so far.

    The weights, which are overwritten, and the scales are [inputs, outputs]. The largest variance should be the last.

    With the covariance as L D Lᵀ, the output's error is that of (weight - rounded) L. Going from the last input to
    the first makes each element of that matrix as small as rounding allows, and needs no inverse.
    """
    cholesky = torch.linalg.cholesky(covariance)
    feedback = (cholesky / cholesky.diagonal()).T.contiguous()  # [to an input, from a later one]

    errors = weights.contiguous()  # a row holds the weights until it is rounded
    scales = scales.contiguous()
    rounded = torch.empty_like(errors)
    for end in range(len(errors), 0, -_INPUTS_AT_ONCE):
        begin = max(end - _INPUTS_AT_ONCE, 0)
        targets = errors[begin:end].addmm(feedback[begin:end, end:], errors[end:])
        for index in reversed(range(begin, end)):
            target = targets[index - begin].addmv_(errors[index + 1 : end].T, feedback[index, index + 1 : end])
            torch.div(target, scales[index], out=rounded[index]).round_().clamp_(integers[0], integers[-1])
            errors[index].addcmul_(rounded[index], scales[index], value=-1)
    return rounded.to(torch.int8)
