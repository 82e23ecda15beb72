"""Stands between the loop and a caller's own drafter, which is not trusted."""

from collections.abc import Sequence

from drafters.errors import Error
from drafters.protocol import Drafter, Scores
from drafters.tree import DraftTree
from litert_executor.executor.executor import Executor


class GuardedDrafter(Drafter):
    """Its trees are sound. The drafter inside sees copies, or what the loop is done with."""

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
