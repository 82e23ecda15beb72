"""Stands between the loop and a drafter, which is not trusted."""

from collections.abc import Sequence

from drafters.errors import Error
from drafters.protocol import Scores
from drafters.tree import DraftTree, prune
from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.widths import PassCosts, choose_width
from litert_executor.executor.npu_executor import NpuExecutor


class Drafting:
    """Gives the loop a sound tree and a width for each pass. The drafter sees copies, or what the loop is done with."""

    def __init__(self, options: GenerateOptions, executor: NpuExecutor, costs: PassCosts) -> None:
        self.name, self._drafter = options.make_drafter()
        self._width = options.width
        self._must_draft = options.drafter != "auto"
        self._executor = executor
        self._costs = costs

    def start(self, prompt: Sequence[int]) -> None:
        if start := getattr(self._drafter, "start", None):
            start(tuple(prompt))

    def propose(self, sequence: TokenSequence) -> tuple[DraftTree, int]:
        root, widths = sequence.tokens[-1], self._executor.widths
        if self._drafter is None:
            return DraftTree([root], [-1]), self._width or 1

        budget = self._width or widths[-1]
        tree = self._checked(self._drafter.propose(tuple(sequence.tokens), budget), root, budget)
        tree = prune(tree, rows=budget, depth=sequence.room - 1)
        width = self._width or choose_width(
            tree, self._costs.estimates(widths, self._executor.slots), must_draft=self._must_draft
        )
        return prune(tree, rows=width, depth=width), width

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if observe := getattr(self._drafter, "observe", None):
            observe(tree, scores, path)

    def _checked(self, tree: object, root: int, budget: int) -> DraftTree:
        who = f"The drafter {self.name}"
        if not isinstance(tree, DraftTree):
            raise Error(f"{who} proposed {tree!r}. Return a DraftTree; with no guess, one of the root alone.")
        tree = DraftTree(tree.tokens, tree.parents, tree.chances)  # its lists may have changed since it was made
        if tree.tokens[0] != root:
            raise Error(f"{who} proposed a tree with root {tree.tokens[0]}. Root it at the last emitted token, {root}.")
        if len(tree) > budget:
            raise Error(f"{who} proposed a tree of {len(tree)} rows. Keep to its budget of {budget}, root included.")
        self._executor.check_vocabulary(tree.tokens, f"{who}'s tree")
        return tree
