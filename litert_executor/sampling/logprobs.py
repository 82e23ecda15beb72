"""Log-probabilities: the model's own, before any temperature, penalty or grammar."""

import dataclasses

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Logprob:
    token: int
    logprob: float  # natural; the model's own, before any temperature, penalty or grammar
    top: dict[int, float]  # the likeliest tokens in its place, the likeliest first


def logprob(logits: NDArray[np.float32], token: int, alternatives: int) -> Logprob:
    logs = logits - logits.max()
    logs -= np.log(np.exp(logs).sum())
    count = min(alternatives, len(logs))
    best = sorted(logs.argpartition(-count)[-count:].tolist(), key=lambda other: -logs[other]) if count else []
    return Logprob(token, float(logs[token]), {other: float(logs[other]) for other in best})
