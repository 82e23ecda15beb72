"""The randomness of sampling. It depends only on the seed and the position, so a drafter may look at it early."""

import numpy as np
from numpy.typing import NDArray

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
