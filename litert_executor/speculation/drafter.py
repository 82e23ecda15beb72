"""The interface of a drafter."""

from collections.abc import Sequence
from typing import Protocol

from litert_executor.executor.tree import DraftTree, Scores


class Drafter(Protocol):
    """Guesses the next tokens of one request. A wrong guess costs time, and never changes the text.

    Only `propose` is required, of a subclass or of any other object.
    """

    def start(self, prompt: Sequence[int]) -> None:
        """Begins a new generation. Forget whatever belongs to the last one."""
        return  # type checkers take a method with no body for an abstract one

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        """Returns a tree of at most `budget` rows, whose root is `sequence[-1]`.

        `sequence` is the prompt and every token emitted since. It only grows until the next `start`, but some passes
        may run without the drafter. `budget` may change from pass to pass, and may be as low as 1.
        """

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        """Receives the tree as it was verified, which may have been pruned, its scores, and the committed rows."""
        return


class Proposes(Protocol):
    """The least that `drafter=` takes: a `Drafter`, or any other object with this one method."""

    def propose(self, sequence: Sequence[int], budget: int, /) -> DraftTree: ...
