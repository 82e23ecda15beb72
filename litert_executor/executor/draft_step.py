"""What a drafter needs of a trained MTP head: a callable that runs one step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FLOOR = 0.004  # the head's tokens with less probability are never drafted on its word


class Guess(NamedTuple):
    """What one step of the head gives."""

    tokens: NDArray[np.intp]
    probabilities: NDArray[Any]  # of those tokens. One that is listed again has none there.
    hidden_state: NDArray[np.float32]  # for the step from whichever token is drafted
    path: Any = None  # what else that step needs of this one and its ancestors, in the drafter's own form
    is_last: bool = False  # whether the drafter can go no deeper

    @classmethod
    def of_state(cls, hidden_state: NDArray[np.float32]) -> "Guess":
        """The parent of a step from the root. It guesses nothing."""
        return cls(np.zeros(0, np.intp), np.zeros(0), hidden_state)

    def likeliest(self, count: int) -> dict[int, float]:
        """The likeliest token is among them even if it is below the floor, unless nothing has any probability."""
        (found,) = (self.probabilities >= FLOOR).nonzero()
        if not len(found) and self.probabilities.max() > 0:
            found = self.probabilities.argmax(axis=0, keepdims=True)
        # Few are left. After a pass has emptied the CPU's caches, plain Python sorts them faster than numpy does.
        pairs = sorted(zip(self.probabilities[found].tolist(), self.tokens[found].tolist(), strict=True), reverse=True)
        return {token: min(probability, 1.0) for probability, token in pairs[:count]}


# Guesses what follows a token, given its parent's guess. None starts a chain at the root.
Step = Callable[[int, Guess | None], Guess]
Node = tuple[int, Guess]  # a token, and its parent's guess


class WideStep(NamedTuple):
    """A step from several nodes, for the price of one."""

    run: Callable[[Sequence[Node]], Sequence[Guess]]
    width: int
