"""Draws a token from logits. The draw depends on the seed and the position, and on nothing that a drafter did."""

import math
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.drafters.noise import Noise
from litert_executor.errors import Error
from litert_executor.sampling.grammar import Grammar
from litert_executor.sampling.guide import Guide
from litert_executor.sampling.logprobs import Logprob, logprob
from litert_executor.sampling.options import SamplingOptions
from litert_executor.sampling.processors import LogitsProcessor


class Sampler:
    """Applies penalties, temperature, top-k, top-p and min-p, in transformers' order. A guide may overrule the draw."""

    def __init__(
        self,
        options: SamplingOptions,
        vocabulary_size: int,
        processors: Sequence[LogitsProcessor] = (),
        guide: Guide | None = None,
    ) -> None:
        self._options = options
        self._processors = [*processors, guide] if guide else list(processors)
        seed = secrets.randbits(128) if options.seed is None else options.seed
        self.noise = Noise(seed, options.temperature, vocabulary_size) if options.temperature else None
        self.guide = guide
        self.logprobs: list[Logprob] | None = None if options.logprobs is None else []  # of every draw

    @property
    def is_complete(self) -> bool:
        """Whether the grammar lets nothing more follow."""
        return self.guide is not None and self.guide.is_complete

    @property
    def grammar(self) -> Grammar | None:
        """The one that constrains the next draw."""
        return self.guide.grammar if self.guide else None

    def draw(self, logits: NDArray[np.float32], position: int) -> int:
        """The token for a position. Call it for the positions of a text in order."""
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise Error(f"The model's logits at position {position} are not finite. Check the checkpoint's weights.")
        if self._processors:
            processed = logits.copy()
            for processor in self._processors:
                processor.apply(processed)
            token = self._pick_allowed(processed, position)
        elif self.noise:
            token = self.noise.draw(self.weights(logits), position)
        for processor in self._processors:
            processor.advance(token)
        if self.logprobs is not None:
            self.logprobs.append(logprob(logits, token, self._options.logprobs or 0))
        return token

    def _pick_allowed(self, logits: NDArray[np.float32], position: int) -> int:
        def pick(some: NDArray[np.float32]) -> int | None:
            token = int(some.argmax())
            if some[token] == -np.inf:
                return None
            return self.noise.draw(self.weights(some), position) if self.noise else token

        token = self.guide.choose(logits, pick) if self.guide else pick(logits)
        if token is None:
            raise Error(f"The options forbid every token at position {position}. Loosen them.")
        return token

    def weights(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Each token's probability, times some constant."""
        top_k, top_p = self._options.top_k, self._options.top_p
        weights = logits - logits[logits.argmax()]
        with np.errstate(over="ignore", under="ignore"):
            weights *= np.float32(min(max(1 / self._options.temperature, 1e-30), 1e30))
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
        if self._options.min_p:
            weights *= weights >= self._options.min_p  # the likeliest weighs 1
        return weights
