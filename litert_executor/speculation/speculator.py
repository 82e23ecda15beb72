"""One request's speculative decoding: a draft tree for each pass, whichever the drafter, and its acceptance."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from litert_executor.errors import OptionError
from litert_executor.executor.batch import SequenceState
from litert_executor.executor.draft_step import WideStep
from litert_executor.executor.executor import Executor
from litert_executor.executor.model_runner import ModelRunner
from litert_executor.executor.tree import DraftTree, Scores, first_chain, prune, with_source
from litert_executor.sampling.sampler import Sampler
from litert_executor.speculation import registry
from litert_executor.speculation.drafter import GuardedDrafter
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.jump_forward import fit_to_grammar
from litert_executor.speculation.memory import Memory
from litert_executor.speculation.options import SpeculationOptions
from litert_executor.speculation.proposer import Proposer, Setup
from litert_executor.speculation.widths import ROOT_STEP, STEP, PassCosts, fixed_prices

_Result = TypeVar("_Result")
_ENOUGH_FORCED = 3  # where a grammar forces this many tokens, the drafter is not asked
_LEAD = 4  # tokens of the prompt that count to an answer, so that its opening can be matched too


class _NextPass:
    """What a built-in drafter may ask about the pass at hand. It has no reference back, so a request is no cycle."""

    def __init__(self, executor: Executor, costs: PassCosts) -> None:
        self._executor = executor
        self._costs = costs
        self.state: SequenceState | None = None
        self.prices = fixed_prices(1)

    def timed(self, step: Callable[..., _Result]) -> Callable[..., _Result]:
        """Binds one of `ModelRunner`'s draft steps to the sequence, and records what it costs."""

        def run(*arguments: Any) -> _Result:
            assert self.state
            runner = self._executor.runner
            start = time.perf_counter()
            result = step(runner, self.state, *arguments)
            kind = ROOT_STEP if arguments[-1] is None else STEP  # the root has no parent
            self._costs.record(kind, runner.backend.cost_class(self.state.length), time.perf_counter() - start)
            return result

        return run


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
        self._name = options.drafter_name
        self._sampler = sampler
        self._takes_trees = executor.takes_trees
        next_pass = _NextPass(executor, costs)
        self._next_pass = next_pass
        draft_width = executor.runner.draft_width
        setup = Setup(
            options,
            executor.widths,
            executor.takes_trees,
            prices=lambda: next_pass.prices,
            step=next_pass.timed(ModelRunner.draft) if executor.has_drafter else None,
            wide_step=WideStep(next_pass.timed(ModelRunner.draft_nodes), draft_width) if draft_width > 1 else None,
            noise=sampler.noise,
            stop_tokens=stop_tokens,
            memory=memory,
            head_trials=costs.head_trials,
        )
        self._proposer = _proposer(setup, executor)
        self._has_proposed = False  # whether the drafter was asked for the pass at hand

        self.drafts = self._proposer is not None
        self.must_draft = self._proposer is not None and not self._proposer.may_skip
        self.runs_app_code = options.drafter not in registry.BUILT_IN
        self.app_drafter = None if isinstance(options.drafter, str) else options.drafter  # others may have it too

    def start(self, prompt: Sequence[int]) -> None:
        if self._proposer:
            self._proposer.drafter.start(prompt)

    def propose(self, tokens: Sequence[int], state: SequenceState, prices: Prices, depth: int) -> DraftTree:
        """The tree to verify after `tokens`, with no more rows than `prices` has and no row deeper than `depth`."""
        root = DraftTree([tokens[-1]], [-1], [1.0], sources=[()])
        if self._proposer is None:
            return root
        budget = max(prices.passes)
        grammar = self._sampler.grammar
        forced = grammar.forced_tokens() if grammar else []
        self._has_proposed = len(forced) < _ENOUGH_FORCED
        tree = root
        if self._has_proposed:
            self._next_pass.state = state
            self._next_pass.prices = prices
            tree = with_source(self._proposer.drafter.propose(tokens, budget), self._name)
            assert tree.tokens[0] == tokens[-1], f"the tree of {self._name} must be rooted at the last token"
            tree = prune(tree if self._takes_trees else first_chain(tree), rows=budget, depth=depth)
            self._next_pass.state = None
        # A tree without probabilities stays whole where nothing is forced: lookahead's window is not for acceptance.
        if grammar and (forced or (tree.chances and len(tree) > 1)):
            tree = fit_to_grammar(tree, grammar, forced, rows=budget, depth=depth)
        return tree

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if self._proposer and self._has_proposed:
            self._proposer.drafter.observe(tree, scores, path)

    def finish(self, tokens: Sequence[int], prompt_length: int) -> None:
        if self._proposer and self._proposer.on_answer:
            self._proposer.on_answer(tokens[max(prompt_length - _LEAD, 0) :])


def accept(tree: DraftTree, scores: Scores, sampler: Sampler, position: int) -> tuple[list[int], list[int]]:
    """The accepted path from the root, and the token drawn at each of its rows. The first goes at `position`.

    Acceptance is exact: a draft counts only if it is the very token that plain decoding draws.
    """
    paths = [[0]]  # all spell the same text; there are several where siblings repeat a token
    tokens: list[int] = []
    while True:
        tokens.append(sampler.draw(scores.logits[paths[0][-1]], position + len(tokens)))
        matches = [row for row, token in enumerate(tree.tokens) if token == tokens[-1]]
        longer = [[*path, row] for path in paths for row in matches if tree.parents[row] == path[-1]]
        if not longer or sampler.is_complete:
            return paths[0], tokens
        paths = longer


def _proposer(setup: Setup, executor: Executor) -> Proposer | None:
    """Makes the drafter that the options name, or None for plain decoding."""
    choice = setup.options.drafter
    name = setup.options.drafter_name
    if setup.widths == (1,) and choice not in ("auto", "none"):
        raise OptionError(
            f"This bundle has no verify signature, so the drafter {name!r} cannot be used. Use the drafter "
            "'auto' or 'none', or convert the model's checkpoint with `litert-executor convert`.",
            option="drafter",
        )
    if choice in registry.BUILT_IN:
        return registry.built_in(name).make(setup)
    drafter = registry.registered(name) if isinstance(choice, str) else choice
    return Proposer(GuardedDrafter(drafter, name, executor))
