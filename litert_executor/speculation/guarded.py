"""Checks what an app's own drafter proposes."""

from collections.abc import Sequence

from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.drafter import Drafter


class GuardedDrafter(Drafter):
    """Passes on only well-formed trees. The drafter inside gets copies, so it cannot change a request's state."""

    def __init__(self, drafter: Drafter, name: str, executor: Executor) -> None:
        self._drafter, self._who, self._executor = drafter, f"The drafter {name}", executor

    def start(self, prompt: Sequence[int]) -> None:
        if start := getattr(self._drafter, "start", None):
            start(tuple(prompt))

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        tree, root, who = self._drafter.propose(tuple(sequence), budget), sequence[-1], self._who
        if not isinstance(tree, DraftTree):
            raise Error(f"{who} proposed {tree!r}. Return a DraftTree; with no guess, one of the root alone.")
        tree = DraftTree(tree.tokens, tree.parents, tree.chances)  # its lists may have changed since it was made
        if tree.tokens[0] != root:
            raise Error(f"{who} proposed a tree with root {tree.tokens[0]}. Root it at the last emitted token, {root}.")
        if len(tree) > budget:
            raise Error(f"{who} proposed a tree of {len(tree)} rows. Keep to its budget of {budget}, root included.")
        self._executor.check_vocabulary(tree.tokens, f"{who}'s tree")
        return tree

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if observe := getattr(self._drafter, "observe", None):
            observe(tree, scores.copy(), path)
