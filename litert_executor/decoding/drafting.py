"""Gives the loop a tree and a width for each pass, whichever the drafter."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from drafters.context import ContextDrafter
from drafters.errors import Error
from drafters.growth import GrowingDrafter, Prices
from drafters.lookahead import Layout, LookaheadDrafter
from drafters.mtp import WideStep
from drafters.protocol import Drafter, Scores
from drafters.tree import DraftTree, prune
from litert_executor.decoding.forcing import fit_to_grammar
from litert_executor.decoding.guarded import GuardedDrafter
from litert_executor.decoding.options import DRAFTERS, GenerateOptions
from litert_executor.decoding.registry import registered_drafter
from litert_executor.decoding.resting import Resting
from litert_executor.decoding.sampler import Sampler
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.widths import STEP, PassCosts, choose_width
from litert_executor.executor.executor import Executor

_Result = TypeVar("_Result")
_FIXED_STEP_PRICE = 0.005  # as a share of a pass. A constant, so that no clock shapes the tree of a fixed width.
_ENOUGH_FORCED = 3  # tokens, beside which the drafter is not asked
_WAKING_MATCH = 4  # tokens
_LEAST_SURENESS = 0.1  # below it, not even the model could guess its own draws often enough to pay


class Drafting:
    def __init__(
        self,
        options: GenerateOptions,
        executor: Executor,
        costs: PassCosts,
        sampler: Sampler,
        stop_tokens: Collection[int],
    ) -> None:
        self._width, self._executor, self._costs = options.width, executor, costs
        self._noise, self._grammar = sampler.noise, sampler.grammar
        self._name = options.drafter if isinstance(options.drafter, str) else type(options.drafter).__name__
        self._drafter = self._make(options, stop_tokens)
        self._resting = Resting() if options.drafter == "auto" and options.width is None else None
        self._prices = Prices({options.width or 1: 1.0}, _FIXED_STEP_PRICE)
        self._drafted, self._cost = False, 1.0  # of the pass at hand
        self.sources: Sequence[Sequence[str]] = ()  # the drafters that proposed each of its rows

    def start(self, prompt: Sequence[int]) -> None:
        if self._drafter:
            self._drafter.start(prompt)

    def propose(self, sequence: TokenSequence) -> tuple[DraftTree, int]:
        drafter, self._drafted, start = self._drafter, False, time.perf_counter()
        forced = self._grammar.forced() if drafter and self._grammar else []
        self.sources = [()]
        if drafter is None or (not forced and self._rests(sequence)):
            return DraftTree([sequence.tokens[-1]], [-1]), self._width or 1

        if self._width is None:
            self._prices = self._costs.prices(self._executor.widths, self._executor.cost_class)
        budget, depth = self._width or self._executor.widths[-1], sequence.room - 1
        self._drafted = len(forced) < _ENOUGH_FORCED
        tree = DraftTree([sequence.tokens[-1]], [-1], [1.0])
        if self._drafted:
            tree = prune(drafter.propose(sequence.tokens, budget), rows=budget, depth=depth)
            self.sources = drafter.sources(depth) if isinstance(drafter, GrowingDrafter) else [[self._name]] * len(tree)
        # A tree without chances is left whole where nothing is forced: lookahead's window is not there to be accepted.
        if self._grammar and (forced or tree.chances):
            if not tree.chances:
                tree = DraftTree(tree.tokens, tree.parents, [0.5**level for level in tree.depths])
            tree, self.sources = fit_to_grammar(tree, self.sources, self._grammar, rows=budget, depth=depth)
        width = self._width or choose_width(tree, self._prices.passes, must_draft=self._resting is None)
        self._cost = self._prices.passes[width] + time.perf_counter() - start
        return prune(tree, rows=width, depth=depth), width

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if self._drafter and self._drafted:
            start = time.perf_counter()
            self._drafter.observe(tree, scores, path)
            if self._resting:
                self._resting.book(len(path), (self._cost + time.perf_counter() - start) / self._prices.passes[1])

    def record_cost(self, width: int, seconds: float) -> None:
        self._costs.record(width, self._executor.cost_class, seconds)

    def _rests(self, sequence: TokenSequence) -> bool:
        if not (self._resting and isinstance(self._drafter, GrowingDrafter)):
            return False
        if self._noise and self._noise.sureness < _LEAST_SURENESS:
            return True
        return self._resting.rests() and self._drafter.match_length(sequence.tokens) < _WAKING_MATCH

    def _timed(self, step: Callable[..., _Result]) -> Callable[..., _Result]:
        def run(*arguments: Any) -> _Result:
            start = time.perf_counter()
            result = step(*arguments)
            self.record_cost(STEP, time.perf_counter() - start)
            return result

        return run

    def _make(self, options: GenerateOptions, stop_tokens: Collection[int]) -> Drafter | None:
        choice, executor = options.drafter, self._executor
        if executor.widths == (1,) and choice != "none":
            if choice == "auto":
                return None
            raise Error(
                f"This bundle has no verify signature, so the drafter {self._name!r} cannot be used. Use the drafter "
                "'auto' or 'none', or convert the model's checkpoint with `litert-executor convert`."
            )
        if not isinstance(choice, str):
            return GuardedDrafter(choice, self._name, executor)
        if choice not in DRAFTERS:
            return GuardedDrafter(registered_drafter(choice), self._name, executor)
        if choice == "mtp" and not executor.has_drafter:
            raise Error(
                "This bundle has no MTP head. Train one with `litert-executor train-drafter CHECKPOINT -o HEAD`, "
                "and add it with `litert-executor convert SOURCE --mtp HEAD -o OUT.litertlm`, where SOURCE is the "
                "bundle or the checkpoint. Or use the drafter 'auto'."
            )
        if choice in ("mtp", "auto"):
            step, wide = self._timed(executor.draft), self._timed(executor.draft_nodes)
            return GrowingDrafter(
                step if executor.has_drafter else None,
                lambda: self._prices,
                self._noise,
                stop_tokens,
                blends=choice == "auto",
                wide_step=WideStep(wide, executor.draft_width) if executor.draft_width > 1 else None,
            )
        if choice == "lookahead":
            return _lookahead(options, executor.widths)
        return ContextDrafter() if choice == "context" else None


def _lookahead(options: GenerateOptions, widths: Sequence[int]) -> Drafter | None:
    rows, given = options.width or widths[-1], (options.lookahead_n, options.lookahead_w, options.lookahead_g)
    layout = Layout.fitting(rows, *given)
    if layout.rows <= rows:
        return LookaheadDrafter(layout, from_text=not options.lookahead_unseeded)
    if not any(given):
        return None  # as with any drafter, one row leaves no room for drafts
    wide_enough = next((width for width in widths if width >= layout.rows), None)
    listed = ",".join(map(str, [*widths[1:], layout.rows]))
    raise Error(
        f"Lookahead with N={layout.ngram}, W={layout.window} and G={layout.guesses} takes (N-1)(W+G) = {layout.rows} "
        f"rows, but {'width is' if options.width else 'the widest pass of this bundle has'} {rows}. Lower them, or "
        + (f"use width {wide_enough}." if wide_enough else f"convert with --widths {listed}.")
    )
