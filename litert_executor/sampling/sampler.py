"""Draws a token from logits. The draw depends on the seed and the position, and on nothing that a drafter did."""

import dataclasses
import math
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import Error
from litert_executor.sampling.grammar import Grammar
from litert_executor.sampling.guide import Guide
from litert_executor.sampling.options import SamplingOptions
from litert_executor.sampling.processors import LogitsProcessor

# The randomness of sampling. It depends only on the seed and the position, so a drafter may look at it early.

BLOCK = 256

_HEAD_ERROR = 1.4  # how far a drafter's scores are from the model's logits, as the scale of a Gumbel distribution
_MOST_SWAY = 2.0
_MEMORY = 0.6


class Noise:
    """A draw is two races, among blocks of ids and then within the winner. One among all ids needs far more noise."""

    def __init__(self, seed: int, temperature: float, vocabulary_size: int) -> None:
        self._seed, self._blocks = seed, -(-vocabulary_size // BLOCK)
        self._sway = min(temperature / _HEAD_ERROR, _MOST_SWAY)
        self.mean_probability = 0.3  # of the last few tokens drawn
        self._times: dict[int, NDArray[np.float64]] = {}  # by position: each block's, then each place's in a block

    def draw(self, weights: NDArray[np.float32], position: int) -> int:
        """Picks a token in proportion to its weight.

        Rounding changes the winner of a race only in a near tie. Inverting the cumulative sum would add up the rounding
        of every token, and passes of different widths would often draw different ones.
        """
        times = self._at(position)
        del self._times[position]
        totals = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
        block = int((totals / times[: self._blocks]).argmax())
        within = weights[block * BLOCK : (block + 1) * BLOCK]
        token = block * BLOCK + int((within / times[self._blocks :][: len(within)]).argmax())
        self.mean_probability += (1 - _MEMORY) * (float(weights[token] / totals.sum()) - self.mean_probability)
        return token

    def swayed(self, probabilities: dict[int, float], position: int) -> dict[int, float]:
        """Turns the probabilities of being the likeliest token into those of being drawn: lucky tokens gain."""
        time, rest = self._at(position).item, max(1 - sum(probabilities.values()), 0.0)
        lucky, block_probabilities, block_luck = {}, dict[int, float](), dict[int, float]()
        for token, probability in probabilities.items():
            block, place = divmod(token, BLOCK)
            lucky[token] = probability * time(self._blocks + place) ** -self._sway
            block_probabilities[block] = block_probabilities.get(block, 0.0) + probability
            block_luck[block] = block_luck.get(block, 0.0) + lucky[token]
        odds = {block: probability * time(block) ** -self._sway for block, probability in block_probabilities.items()}
        total = sum(odds.values()) + rest * (1 + self._sway) ** 2  # among so many others, some are always lucky
        return {token: odds[token // BLOCK] / total * one / block_luck[token // BLOCK] for token, one in lucky.items()}

    def _at(self, position: int) -> NDArray[np.float64]:
        if position not in self._times:
            generator = np.random.default_rng([position, self._seed])
            self._times[position] = generator.standard_exponential(self._blocks + BLOCK)
        return self._times[position]


# Log-probabilities: the model's own, before any temperature, penalty or grammar.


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
