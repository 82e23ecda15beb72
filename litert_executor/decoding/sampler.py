"""Draws a token from logits. The draw depends on the seed and the position, and on nothing that a drafter did."""

import math
import secrets

import numpy as np
from numpy.typing import NDArray

from drafters.errors import Error
from litert_executor.decoding.options import GenerateOptions

_BLOCK = 256


class Sampler:
    """Applies temperature, then top-k, then top-p, as transformers does."""

    def __init__(self, options: GenerateOptions) -> None:
        self._options = options
        self._seed = secrets.randbits(128) if options.seed is None else options.seed

    def draw(self, logits: NDArray[np.float32], position: int) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise Error(f"The model's logits at position {position} are not finite. Check the checkpoint's weights.")
        if self._options.temperature == 0:
            return best

        # Two races, among blocks of ids and then within the winner, need far less noise than one among all ids.
        weights = self.weights(logits)
        noise = np.random.default_rng([position, self._seed])
        begin = _BLOCK * _race(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), noise)
        return begin + _race(weights[begin : begin + _BLOCK], noise)

    def weights(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Each token's probability, times some constant."""
        top_k, top_p = self._options.top_k, self._options.top_p
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - logits.max()) * np.float32(min(1 / self._options.temperature, 1e30)))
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


def _race(weights: NDArray[np.float32], noise: np.random.Generator) -> int:
    """Picks an index in proportion to its weight.

    Rounding changes the winner only in a near tie. Inverting the cumulative sum would add up the rounding of every
    token, and passes of different widths would often draw different ones.
    """
    return int((weights / noise.standard_exponential(len(weights))).argmax())
