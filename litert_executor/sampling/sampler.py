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

_BLOCK = 256  # token ids
_DRAFTER_ERROR = 1.4  # how far a drafter's scores are from the model's logits, as the scale of a Gumbel distribution
_MOST_NOISE_WEIGHT = 2.0
_MEAN_DECAY = 0.6


class Noise:
    """The randomness of sampling. It depends only on the seed and the position, so a drafter may look at it early.

    A draw is an exponential race, as in the Gumbel-max trick: the largest weight divided by its noise wins. It is run
    among blocks of ids and then within the winning block, since one race among all ids would need far more noise.
    """

    def __init__(self, seed: int, temperature: float, vocabulary_size: int) -> None:
        self.mean_probability = 0.3  # a moving average, over the tokens drawn
        self._seed = seed
        self._blocks = math.ceil(vocabulary_size / _BLOCK)
        self._noise_weight = min(temperature / _DRAFTER_ERROR, _MOST_NOISE_WEIGHT)
        self._times: dict[int, NDArray[np.float64]] = {}  # by position: [blocks + _BLOCK]

    def draw(self, weights: NDArray[np.float32], position: int) -> int:
        """Picks a token in proportion to its weight.

        Rounding changes the winner of a race only in a near tie. Inverting the cumulative sum would add up the rounding
        of every token, and passes of different widths would often draw different ones.
        """
        times = self._at(position)
        del self._times[position]
        block_weights = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        block = int((block_weights / times[: self._blocks]).argmax())
        within = weights[block * _BLOCK : (block + 1) * _BLOCK]
        token = block * _BLOCK + int((within / times[self._blocks : self._blocks + len(within)]).argmax())
        probability = float(weights[token] / block_weights.sum())
        self.mean_probability += (1 - _MEAN_DECAY) * (probability - self.mean_probability)
        return token

    def draw_probabilities(self, probabilities: dict[int, float], position: int) -> dict[int, float]:
        """Turns a drafter's probabilities that tokens are the likeliest into probabilities that they are drawn.

        Tokens that this position's noise favours gain.
        """
        time_of = self._at(position).item
        odds = {}  # of each token, within its block
        block_probabilities: dict[int, float] = {}
        block_totals: dict[int, float] = {}  # of `odds`
        for token, probability in probabilities.items():
            block, place = divmod(token, _BLOCK)
            odds[token] = probability * time_of(self._blocks + place) ** -self._noise_weight
            block_probabilities[block] = block_probabilities.get(block, 0.0) + probability
            block_totals[block] = block_totals.get(block, 0.0) + odds[token]
        block_odds = {
            block: probability * time_of(block) ** -self._noise_weight
            for block, probability in block_probabilities.items()
        }
        # Among the many tokens that the drafter has not listed, the noise always favours some.
        unlisted = max(1 - sum(probabilities.values()), 0.0) * (1 + self._noise_weight) ** 2
        total = sum(block_odds.values()) + unlisted
        return {
            token: block_odds[token // _BLOCK] / total * token_odds / block_totals[token // _BLOCK]
            for token, token_odds in odds.items()
        }

    def _at(self, position: int) -> NDArray[np.float64]:
        """A position's noise: a time for each block, and then one for each place in a block."""
        if position not in self._times:
            generator = np.random.default_rng([position, self._seed])
            self._times[position] = generator.standard_exponential(self._blocks + _BLOCK)
        return self._times[position]


@dataclasses.dataclass(frozen=True)
class Logprob:
    """A token's natural log-probability: the model's own, before any temperature, penalty or grammar."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, the likeliest first


def logprob(logits: NDArray[np.float32], token: int, alternatives: int) -> Logprob:
    """The `Logprob` of a token, from the logits at its position."""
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
        """The grammar that constrains the next draw."""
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
        top_k = self._options.top_k
        weights = logits - logits[logits.argmax()]
        with np.errstate(over="ignore", under="ignore"):
            weights *= np.float32(min(max(1 / self._options.temperature, 1e-30), 1e30))
            np.exp(weights, out=weights)
        if top_k and top_k < len(logits):
            weights *= logits >= np.partition(logits, -top_k)[-top_k]
        if self._options.top_p < 1:
            weights *= weights >= _least_in_top_p(weights, self._options.top_p)
        if self._options.min_p:
            weights *= weights >= self._options.min_p  # the likeliest weighs 1
        return weights


def _least_in_top_p(weights: NDArray[np.float32], top_p: float) -> np.float32:
    """The weight of the last token in the fewest whose probabilities reach `top_p`."""
    total = float(weights.sum())
    # The tokens below this floor together weigh less than what top-p leaves out, so they need no sorting.
    floor = min((1 - top_p) * total / len(weights), 1.0)
    ranked = np.sort(weights[weights >= floor])[::-1]
    last = int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total))
    return ranked[min(last, len(ranked) - 1)]
