"""Draws a token from logits. The draw depends on the seed and the position, and on nothing that a drafter did."""

import math
import secrets

import numpy as np
from numpy.typing import NDArray

from drafters.errors import Error
from drafters.noise import Noise
from litert_executor.decoding.options import GenerateOptions


class Sampler:
    """Applies temperature, then top-k, then top-p, as transformers does."""

    def __init__(self, options: GenerateOptions, vocabulary_size: int) -> None:
        self._options = options
        seed = secrets.randbits(128) if options.seed is None else options.seed
        self.noise = Noise(seed, options.temperature, vocabulary_size) if options.temperature else None

    def draw(self, logits: NDArray[np.float32], position: int) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise Error(f"The model's logits at position {position} are not finite. Check the checkpoint's weights.")
        return self.noise.draw(self.weights(logits), position) if self.noise else best

    def weights(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Each token's probability, times some constant."""
        top_k, top_p = self._options.top_k, self._options.top_p
        weights = logits - logits[logits.argmax()]
        with np.errstate(over="ignore", under="ignore"):
            weights *= np.float32(min(1 / self._options.temperature, 1e30))
            np.exp(weights, out=weights)
        if top_k and top_k < len(logits):
            weights *= logits >= np.partition(logits, -top_k)[-top_k]
        if top_p < 1:
            total = float(weights.sum())
            # The tokens below this floor together weigh less than what top-p leaves out, so they need no sorting.
            floor = min((1 - top_p) * total / len(weights), 1.0)
            ranked = np.sort(weights[weights >= floor])[::-1]
            last = int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total))
            weights *= weights >= ranked[min(last, len(ranked) - 1)]
        return weights
