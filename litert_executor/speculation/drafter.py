"""The interface of a drafter, and the guard around one that comes from an app or from another package."""

from collections.abc import Sequence
from typing import Protocol

from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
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


class GuardedDrafter(Drafter):
    """Validates a drafter's trees, and gives it copies, which it may keep or change without harm to any request."""

    def __init__(self, drafter: Drafter, name: str, executor: Executor) -> None:
        self._drafter = drafter
        self._label = f"The drafter {name}"
        self._executor = executor

    def start(self, prompt: Sequence[int]) -> None:
        if getattr(self._drafter, "start", None):
            self._drafter.start(tuple(prompt))

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        who = self._label
        root = sequence[-1]
        tree = self._drafter.propose(tuple(sequence), budget)
        if not isinstance(tree, DraftTree):
            raise Error(f"{who} proposed {tree!r}. Return a DraftTree; with no guess, one of the root alone.")
        tree = DraftTree(tree.tokens, tree.parents, tree.chances)  # checks it again, as its lists may have changed
        if tree.tokens[0] != root:
            raise Error(f"{who} proposed a tree with root {tree.tokens[0]}. Root it at the last emitted token, {root}.")
        if len(tree) > budget:
            raise Error(f"{who} proposed a tree of {len(tree)} rows. Keep to its budget of {budget}, root included.")
        self._executor.check_vocabulary(tree.tokens, f"{who}'s tree")
        return tree

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if getattr(self._drafter, "observe", None):
            self._drafter.observe(tree, scores.copy(), path)
