"""Grows a draft tree with a head that takes a step from many rows for the price of one, as on an NPU.

The tree is grown to its full size from what is known so far. One wide step then expands its likeliest rows that have
had no step, and the tree is grown again. That goes on while a step should gain more than it costs.
"""

import heapq
import operator
from collections.abc import Callable, Collection, Sequence

from litert_executor.executor.draft_step import Guess, Step, WideStep
from litert_executor.sampling.sampler import Noise
from litert_executor.speculation.growth import GrowingDrafter, Prices, Row, Terms, step_gain
from litert_executor.speculation.memory import Memory

_GAIN_WEIGHT = 1.2  # a wide tree has rows for more than each node's best child


class WideGrowingDrafter(GrowingDrafter):
    """Proposes a tree whose steps below the root are all wide."""

    def __init__(
        self,
        step: Step,
        prices: Callable[[], Prices],
        noise: Noise | None,
        stop_tokens: Collection[int] = (),
        *,
        memory: Memory | None,
        wide_step: WideStep,
    ) -> None:
        """`step` serves the root, and `wide_step` every other row."""
        super().__init__(step, prices, noise, stop_tokens, memory=memory)
        self._wide_step = wide_step

    def _grow_from(self, root: Row, sizes: Sequence[int], terms: Terms) -> None:
        super()._grow_from(root, sizes, terms)
        while nodes := self._rows_worth_a_step(sizes, terms):
            guesses = self._wide_step.run([(row.token, parent) for row, parent in nodes])
            for (row, _), guess in zip(nodes, guesses, strict=True):
                self._add_guess(row, guess, terms)
            super()._grow_from(root, sizes, terms)

    def _step_pays(self, row: Row, acceptance: float, cutoff: float, terms: Terms) -> bool:
        return not row.depth and super()._step_pays(row, acceptance, cutoff, terms)

    def _rows_worth_a_step(self, sizes: Sequence[int], terms: Terms) -> list[tuple[Row, Guess]]:
        """The rows that gain the most from a step, each with its parent's guess, or none if they gain too little."""
        rows = self._rows
        cutoff = rows[-1].acceptance if len(rows) in sizes else 0.0  # in a full tree, a new node must displace a row
        gains = []
        for row in rows[1:]:
            parent = rows[row.parent].guess
            acceptance = row.acceptance * terms.confidence
            if parent and not row.has_step and row.children is not None and acceptance > cutoff:
                gains.append((step_gain(row, acceptance, cutoff), row, parent))
        best = heapq.nlargest(self._wide_step.width, gains, key=operator.itemgetter(0))
        does_pay = _GAIN_WEIGHT * sum(gain for gain, _, _ in best) > terms.step_price
        return [(row, parent) for _, row, parent in best] if does_pay else []
