"""Linear maps in closed form."""

import torch
from torch import Tensor


def regressed(given: Tensor, wanted: Tensor, ridge: float) -> Tensor:
    """The weights of the linear layer that best makes rows of `wanted` from those of `given`.

    `ridge` is a share of the mean variance of `given`.
    """
    covariance = (given.T @ given).double()
    covariance.diagonal().add_(ridge * covariance.diagonal().mean() + 1e-12)
    return torch.linalg.solve(covariance, (given.T @ wanted).double()).T.float()
