"""Gives a request a tree and a width for each pass, whichever its drafter."""

from collections.abc import Collection, Sequence

from litert_executor.errors import OptionError
from litert_executor.executor.draft_step import WideStep
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree, Scores, first_chain, prune, with_source
from litert_executor.sampling.sampler import Sampler
from litert_executor.speculation import registry
from litert_executor.speculation.guarded import GuardedDrafter
from litert_executor.speculation.jump_forward import fit_to_grammar
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.options import SpeculationOptions
from litert_executor.speculation.proposer import Proposer, Setup
from litert_executor.speculation.widths import PassCosts, Pricing, choose_width, holding

_ENOUGH_FORCED = 3  # where a grammar forces this many tokens, the drafter is not asked
_LEAD = 4  # tokens of the prompt that count to an answer, so that its opening can be matched too


class Speculator:
    def __init__(
        self,
        options: SpeculationOptions,
        executor: Executor,
        costs: PassCosts,
        sampler: Sampler,
        stop_tokens: Collection[int],
        memory: Memory,
    ) -> None:
        self._name, self._width, self._sampler = options.drafter_name, options.width, sampler
        self._budget, self._takes_trees = options.width or executor.widths[-1], executor.takes_trees
        self._widths = executor.widths
        self.pricing = pricing = Pricing(executor, costs, options.width)
        step = pricing.timed_step(executor.draft) if executor.has_drafter else None
        wide = WideStep(pricing.timed_step(executor.draft_nodes), rows) if (rows := executor.draft_width) > 1 else None
        setup = Setup(
            options,
            executor.widths,
            executor.takes_trees,
            lambda: pricing.prices,
            step,
            wide,
            sampler.noise,
            stop_tokens,
            memory,
        )
        self._proposer = _proposer(setup, executor)
        self._has_proposed = False  # whether the drafter was asked for the pass at hand

    def start(self, prompt: Sequence[int]) -> None:
        if self._proposer:
            self._proposer.drafter.start(prompt)

    def propose(self, tokens: Sequence[int], depth: int) -> tuple[DraftTree, int]:
        """The tree to verify after `tokens`, with no row deeper than `depth`, and the width of its pass."""
        if self._proposer is None:
            return DraftTree([tokens[-1]], [-1]), self._width or 1
        self.pricing.update()
        grammar = self._sampler.grammar
        forced = grammar.hinted() if grammar else []
        self._has_proposed = len(forced) < _ENOUGH_FORCED
        if self._has_proposed:
            tree = with_source(self._proposer.drafter.propose(tokens, self._budget), self._name)
            tree = prune(tree if self._takes_trees else first_chain(tree), rows=self._budget, depth=depth)
        else:
            tree = DraftTree([tokens[-1]], [-1], [1.0], sources=[()])
        # A tree without probabilities stays whole where nothing is forced: lookahead's window is not for acceptance.
        if grammar and (forced or (tree.chances and len(tree) > 1)):
            tree = fit_to_grammar(tree, grammar, forced, rows=self._budget, depth=depth)
        rows = self._width or choose_width(tree, self.pricing.prices.passes, must_draft=not self._proposer.may_skip)
        return prune(tree, rows=rows, depth=depth), holding(rows, self._widths)

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if self._proposer and self._has_proposed:
            self._proposer.drafter.observe(tree, scores, path)

    def finish(self, tokens: Sequence[int], prompt_length: int) -> None:
        if self._proposer and self._proposer.on_answer:
            self._proposer.on_answer(tokens[max(prompt_length - _LEAD, 0) :])


def _proposer(setup: Setup, executor: Executor) -> Proposer | None:
    """Makes the drafter that the options name, or None for plain decoding."""
    choice, name = setup.options.drafter, setup.options.drafter_name
    if setup.widths == (1,) and choice not in ("auto", "none"):
        raise OptionError(
            f"This bundle has no verify signature, so the drafter {name!r} cannot be used. Use the drafter "
            "'auto' or 'none', or convert the model's checkpoint with `litert-executor convert`.",
            option="drafter",
        )
    if choice in registry.BUILT_IN:
        return registry.built_in(name).make(setup)
    return Proposer(GuardedDrafter(registry.registered(name) if isinstance(choice, str) else choice, name, executor))
