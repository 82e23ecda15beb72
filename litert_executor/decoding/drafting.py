"""Stands between the loop and a drafter, which is not trusted."""

from collections.abc import Sequence

from drafters.blend import BlendDrafter
from drafters.context import ContextDrafter
from drafters.errors import Error
from drafters.mtp import MtpDrafter
from drafters.protocol import Drafter, Scores
from drafters.tree import DraftTree, prune
from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.widths import PassCosts, choose_width
from litert_executor.executor.npu_executor import NpuExecutor


class Drafting:
    """Gives the loop a sound tree and a width for each pass. The drafter sees copies, or what the loop is done with."""

    def __init__(self, options: GenerateOptions, executor: NpuExecutor, costs: PassCosts) -> None:
        self._width = options.width
        self._must_draft = options.drafter != "auto"
        self._executor = executor
        self._costs = costs
        self._name, self._drafter = self._make(options.drafter)

    def start(self, prompt: Sequence[int]) -> None:
        if start := getattr(self._drafter, "start", None):
            start(tuple(prompt))

    def propose(self, sequence: TokenSequence) -> tuple[DraftTree, int]:
        root = sequence.tokens[-1]
        if self._drafter is None:
            return DraftTree([root], [-1]), self._width or 1

        budget = self._width or self._executor.widths[-1]
        tree = self._checked(self._drafter.propose(tuple(sequence.tokens), budget), root, budget)
        tree = prune(tree, rows=budget, depth=sequence.room - 1)
        width = self._width or choose_width(tree, self._estimates(), must_draft=self._must_draft)
        return prune(tree, rows=width, depth=width), width

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if observe := getattr(self._drafter, "observe", None):
            observe(tree, scores, path)

    def record_cost(self, width: int, seconds: float) -> None:
        self._costs.record(width, self._executor.slots, seconds)

    def sources(self, tree: DraftTree) -> Sequence[Sequence[str]]:
        """The names of the drafters that proposed each row."""
        return self._drafter.sources(tree) if isinstance(self._drafter, BlendDrafter) else [[self._name]] * len(tree)

    def _make(self, choice: str | Drafter) -> tuple[str, Drafter | None]:
        if not isinstance(choice, str):
            return type(choice).__name__, choice
        if choice == "mtp" and not self._executor.has_drafter:
            raise Error(
                "This bundle has no MTP head. Train one with `litert-executor train-drafter CHECKPOINT -o HEAD`, "
                "and add it with `litert-executor convert SOURCE --mtp HEAD -o OUT.litertlm`, where SOURCE is the "
                "bundle or the checkpoint. Or use the drafter 'auto'."
            )
        drafters: dict[str, Drafter] = {"context": ContextDrafter()}
        if self._executor.has_drafter:
            drafters["mtp"] = MtpDrafter(self._executor.draft, self._open_widths)
        return choice, BlendDrafter(drafters) if choice == "auto" else drafters.get(choice)

    def _estimates(self) -> dict[int, float]:
        return self._costs.estimates(self._executor.widths, self._executor.slots)

    def _open_widths(self) -> dict[int, float]:
        """The costs of the widths that a pass with drafts has to beat, or may take."""
        if self._width:
            return {self._width: 1.0}
        return {width: cost for width, cost in self._estimates().items() if width > 1 or not self._must_draft}

    def _checked(self, tree: object, root: int, budget: int) -> DraftTree:
        who = f"The drafter {self._name}"
        if not isinstance(tree, DraftTree):
            raise Error(f"{who} proposed {tree!r}. Return a DraftTree; with no guess, one of the root alone.")
        tree = DraftTree(tree.tokens, tree.parents, tree.chances)  # its lists may have changed since it was made
        if tree.tokens[0] != root:
            raise Error(f"{who} proposed a tree with root {tree.tokens[0]}. Root it at the last emitted token, {root}.")
        if len(tree) > budget:
            raise Error(f"{who} proposed a tree of {len(tree)} rows. Keep to its budget of {budget}, root included.")
        self._executor.check_vocabulary(tree.tokens, f"{who}'s tree")
        return tree
