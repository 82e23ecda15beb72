"""What the engine asks of a drafter, and what it shows it."""

from collections.abc import Sequence
from typing import Protocol

from litert_executor.executor.tree import DraftTree, Scores


class Drafter(Protocol):
    """Guesses the next tokens. A wrong guess costs time and never changes the text.

    Only `propose` is required, of a subclass or of any other object.
    """

    def start(self, prompt: Sequence[int]) -> None:
        """A new generation begins. Forget whatever belongs to the last one."""
        return

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        """A tree of at most `budget` rows whose root is `sequence[-1]`.

        `sequence` is the prompt and every token emitted since. It only grows until the next `start`.
        """

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        """The tree as it was verified, perhaps pruned; its scores; and the rows that were committed."""
        return


class Proposes(Protocol):
    """The least that `drafter=` takes: a `Drafter`, or any other object with this one method."""

    def propose(self, sequence: Sequence[int], budget: int, /) -> DraftTree: ...
