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

    def likeliest(self, count: int) -> dict[int, float]:
        """The likeliest token is among them even if it is below the floor, unless nothing has any probability."""
        (found,) = (self.probabilities >= FLOOR).nonzero()
        if not len(found) and self.probabilities.max() > 0:
            found = self.probabilities.argmax(axis=0, keepdims=True)
        # Few are left. After a pass has emptied the CPU's caches, plain Python sorts them faster than numpy does.
        pairs = sorted(zip(self.probabilities[found].tolist(), self.tokens[found].tolist(), strict=True), reverse=True)
        return {token: min(probability, 1.0) for probability, token in pairs[:count]}


# Guesses what follows a token, given the hidden state of the step that guessed it. None starts a chain at the root.
Step = Callable[[int, NDArray[np.float32] | None], Guess]
Node = tuple[int, NDArray[np.float32]]  # a token below the root, and that hidden state


class WideStep(NamedTuple):
    """A step from several nodes, for the price of one. A guess is worked out when its function is called."""

    run: Callable[[Sequence[Node]], Sequence[Callable[[], Guess]]]
    width: int
