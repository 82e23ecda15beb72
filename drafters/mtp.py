"""The MTP drafter: grows a tree, likeliest row first, from the steps of a trained head."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.protocol import Drafter
from drafters.tree import DraftTree


class Guess(NamedTuple):
    """What one step of the head gives."""

    tokens: NDArray[np.intp]
    probabilities: NDArray[Any]  # of those tokens. One that is listed again has none there.
    activations: NDArray[np.float32]  # for the step from whichever token is drafted


# Guesses what follows a token, given the activations of the step that guessed it. None starts a chain at the root.
Step = Callable[[int, NDArray[np.float32] | None], Guess]
Costs = Mapping[int, float]  # of a pass of each width, in any one unit

_STEP_PRICE = 0.04  # in tokens. A constant, so that no clock shapes the tree of a fixed width.
_FLOOR = 0.004  # tokens with less probability are never drafted
_PRIOR_WEIGHT = 6.0  # in expected hits
_MEMORY = 0.97  # the share of the record that is kept at each new guess
_REST = 8  # passes


class MtpDrafter(Drafter):
    """It scores its first guesses against the tokens that follow, so its chances fit the text and the temperature."""

    def __init__(self, step: Step, costs: Callable[[], Costs]) -> None:
        """`costs` has the widths that the next pass may have. With 1 among them, it rests while it does not pay."""
        self._step, self._costs = step, costs
        self.start(())

    def start(self, prompt: Sequence[int]) -> None:
        self._first_guesses: tuple[int, dict[int, float]] = (0, {})  # a position, and probabilities by token
        self._hits = self._expected = self._guesses = 0.0
        self._rested = 0

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        self._score_last_guess(sequence)
        costs = self._costs()
        tokens, parents, chances = [sequence[-1]], [-1], [1.0]
        if budget == 1 or self._rests(costs):
            return DraftTree(tokens, parents, chances)

        trust = min((self._hits + _PRIOR_WEIGHT) / (self._expected + _PRIOR_WEIGHT), 1.0)
        activations: dict[int, NDArray[np.float32]] = {}  # by expanded row
        waiting: list[tuple[float, int, int]] = []  # a heap of minus the chance, parent and token
        widths = sorted(width for width in costs if 1 < width < budget)
        limit = widths.pop(0) if widths else budget
        while True:
            row, free = len(tokens) - 1, limit - len(tokens)
            if (
                not free
                and limit < budget
                and _wider_pays(chances, costs, wider := widths.pop(0) if widths else budget)
            ):
                limit, free = wider, wider - len(tokens)
            if free and (row == 0 or _step_pays(chances[row] * trust, waiting, free)):
                guess = self._step(tokens[row], activations.get(parents[row]))
                activations[row], likeliest = guess.activations, _likeliest(guess, budget - len(tokens))
                for token, probability in likeliest:
                    heapq.heappush(waiting, (-chances[row] * trust * probability, row, token))
                if row == 0:
                    self._first_guesses = len(sequence), dict(likeliest[:3])
            if not (free and waiting):
                return DraftTree(tokens, parents, chances)
            minus_chance, parent, token = heapq.heappop(waiting)
            tokens.append(token)
            parents.append(parent)
            chances.append(-minus_chance)

    def _score_last_guess(self, sequence: Sequence[int]) -> None:
        (position, guesses), self._first_guesses = self._first_guesses, (0, {})
        if 0 < position < len(sequence):
            self._hits = self._hits * _MEMORY + (sequence[position] in guesses)
            self._expected = self._expected * _MEMORY + sum(guesses.values())
            self._guesses = self._guesses * _MEMORY + 1

    def _rests(self, costs: Costs) -> bool:
        """While it rests it still tries every few passes, in case the text has changed."""
        if 1 not in costs or self._guesses < _REST / 2:
            return False
        price = min(cost for width, cost in costs.items() if width > 1) / costs[1] - 1 + _STEP_PRICE
        # Half the price, since a draft is verified only where the head is surer than usual.
        self._rested = (self._rested + 1) % _REST if self._hits / self._guesses < price / 2 else 0
        return self._rested > 0


def _likeliest(guess: Guess, count: int) -> list[tuple[int, float]]:
    """The likeliest token is among them even if it is below the floor, unless nothing has any probability."""
    (found,) = (guess.probabilities >= _FLOOR).nonzero()
    if not len(found) and guess.probabilities.max() > 0:
        found = guess.probabilities.argmax(axis=0, keepdims=True)
    # Few are left. After a pass has emptied the CPU's caches, plain Python sorts them faster than numpy does.
    pairs = zip(guess.tokens[found].tolist(), guess.probabilities[found].tolist(), strict=True)
    return [(token, min(probability, 1.0)) for token, probability in sorted(pairs, key=lambda pair: -pair[1])[:count]]


def _step_pays(chance: float, waiting: Sequence[tuple[float, int, int]], free: int) -> bool:
    """A step gains what its best child has over the row that it pushes out. That child is anything up to `chance`."""
    pushed_out = -sorted(waiting)[free - 1][0] if len(waiting) >= free else 0.0
    return chance > pushed_out and (chance - pushed_out) ** 2 / (2 * chance) > _STEP_PRICE


def _wider_pays(chances: Sequence[float], costs: Costs, wider: int) -> bool:
    """Takes the further rows to be half as likely as the last one, on average."""
    tokens, more = sum(chances), (wider - len(chances)) * chances[-1] / 2
    return (tokens + more) / costs[wider] > tokens / costs[len(chances)]
