"""Grows a tree, likeliest row first: from the MTP head alone, or from a blend of it with the other drafters."""

import dataclasses
import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.executor.draft_step import Guess, Node, Step, WideStep
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.sampling.sampler import Noise
from litert_executor.speculation.blend import Blend, Trail, with_head
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.memory import Hints, Memory

_GUESSES = 8  # of the head's, that a step keeps at least
_SCORED = 3  # first guesses that are held against the token that follows
_PRIOR_WEIGHT = 4.0  # in expected hits
_MEMORY = 0.97  # the share of a record that is kept at each pass
_NEARLY_FREE = 1.15  # the cost of a wider pass, over that of the narrowest
_WIDE_STEP_WORTH = 1.7  # over what its nodes' best children gain: a wide tree has rows for their rivals too
_ROOT_STEP_WORTH = 3.0  # against any other step's: it fills several rows, and no later step can do without it


class Prices(NamedTuple):
    """What a pass and a step of the head cost, in any one unit."""

    passes: Mapping[int, float]  # of each number of rows that the next pass may have
    step: float  # of the head


@dataclasses.dataclass(slots=True)
class _Row:
    token: int
    parent: int
    acceptance: float  # the probability that it is accepted, ancestors and all
    depth: int = 0
    trail: Trail = Trail()
    hints: Hints | None = None  # for its children
    hidden_state: NDArray[np.float32] | None = None  # if the head took a step from it


class GrowingDrafter(Drafter):
    """Grows a tree best first.

    It checks its first guesses against the tokens that follow, so that its acceptance probabilities fit the text and
    the temperature.
    """

    def __init__(
        self,
        step: Step | None,
        prices: Callable[[], Prices],
        noise: Noise | None,
        stop_tokens: Collection[int] = (),
        *,
        memory: Memory | None,
        wide_step: WideStep | None = None,
        branches: bool = True,
    ) -> None:
        """It needs a `step`, or a `memory` to blend with, or both. `noise` is the sampler's, if it samples."""
        self._stop_tokens = stop_tokens  # a row for one gains nothing: it is drawn from the row before
        self._step, self._prices, self._noise, self._memory = step, prices, noise, memory
        self._wide_step, self._branches = wide_step, branches
        self.start(())

    def start(self, prompt: Sequence[int]) -> None:
        self._blend = Blend(self._memory) if self._memory else None
        self._rows: list[_Row] = []
        self._waiting: list[tuple[float, int, int]] = []  # a heap of minus the acceptance probability, parent and token
        self._foreseen: dict[tuple[int, int], Callable[[], Guess]] = {}  # by parent and token, from wide steps
        self._first_guesses: tuple[int, dict[int, float]] = (0, {})  # a position, and probabilities by token
        self._hits = self._expected = 0.0
        self._tokens_per_pass = 2.0

    def match_length(self, sequence: Sequence[int]) -> int:
        """The length of the match between the text's end and earlier text. It costs far less than a tree."""
        return self._blend.catch_up(sequence).length if self._blend else 0

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        trust, prices = self._trust(sequence), self._prices()
        rows = self._rows = [_Row(sequence[-1], -1, 1.0, 0, self._blend.follow(sequence) if self._blend else Trail())]
        waiting = self._waiting = []
        self._foreseen = {}
        limit, *wider = _limits(prices.passes, budget)
        step_price = prices.step / prices.passes[limit] * self._tokens_per_pass  # in tokens
        while True:
            if len(rows) == limit:
                if not (wider and _wider_pays(rows, prices.passes, wider[0])):
                    break
                limit = wider.pop(0)
            parent, free = len(rows) - 1, limit - len(rows)
            acceptance = rows[-1].acceptance * trust
            pushed_out = -sorted(waiting)[free - 1][0] if len(waiting) >= free else 0.0
            pushed_out = max(pushed_out, _row_price(rows, prices.passes, limit))
            if acceptance > pushed_out:
                children = self._children(len(sequence), budget, acceptance, pushed_out, step_price)
                for token, probability in children.items():
                    if acceptance * probability > pushed_out and token not in self._stop_tokens:
                        heapq.heappush(waiting, (-acceptance * min(probability, 1.0), parent, token))
                if parent == 0:
                    self._first_guesses = (
                        len(sequence),
                        {token: children[token] for *_, token in sorted(waiting)[:_SCORED]},
                    )
            if not waiting:
                break
            minus_acceptance, parent, token = heapq.heappop(waiting)
            rows.append(_Row(token, parent, -minus_acceptance, rows[parent].depth + 1))
            if not self._branches:
                waiting.clear()
        tokens, parents, probabilities = zip(*((row.token, row.parent, row.acceptance) for row in rows), strict=True)
        return DraftTree(tokens, parents, probabilities, sources=[(), *map(self._sources, rows[1:])])

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        self._tokens_per_pass += (1 - _MEMORY) * (len(path) - self._tokens_per_pass)
        if self._blend:
            self._blend.observe(tree, scores, path, self.hints_along([tree.tokens[row] for row in path]))

    def hints_along(self, tokens: Sequence[int]) -> list[Hints | None]:
        """The hints that the last tree had for this path from its root, as far as it holds the path."""
        found = [-1]
        for index, row in enumerate(self._rows):  # a row follows its parent
            if len(found) <= len(tokens) and (row.parent, row.token) == (found[-1], tokens[len(found) - 1]):
                found.append(index)
        return [self._rows[index].hints for index in found[1:]]

    def _sources(self, row: _Row) -> list[str]:
        hints = self._rows[row.parent].hints
        return self._blend.sources(hints, row.token) if self._blend and hints else ["mtp"]

    def _children(
        self, length: int, most: int, acceptance: float, pushed_out: float, step_price: float
    ) -> dict[int, float]:
        """The probabilities of what follows the newest row. The head is asked only where that should pay."""
        row, children = self._rows[-1], {}
        parent = self._rows[row.parent] if row.depth else None
        if self._blend:
            if parent:
                row.trail = self._blend.extended(parent.trail, row.token)
            row.hints = self._blend.hints(row.trail, is_root=parent is None)
            children = self._blend.probabilities(row.hints)

        # A step gains what its best child, which may have up to `acceptance`, has over the best without it.
        gain = (acceptance - max(pushed_out, acceptance * max(children.values(), default=0.0))) ** 2 / (2 * acceptance)
        if parent and self._wide_step and parent.hidden_state is not None:
            is_free = (row.parent, row.token) in self._foreseen
            pays = (
                is_free or _WIDE_STEP_WORTH * (gain + sum(one for one, _ in self._company().values()) / 2) > step_price
            )
        elif parent:
            pays = parent.hidden_state is not None and gain > step_price
        else:
            pays = not children or _ROOT_STEP_WORTH * gain > step_price * acceptance
        if self._step and pays:
            guess = self._guess(self._step, row)
            row.hidden_state, children = guess.hidden_state, guess.likeliest(max(most - 1, _GUESSES))
            if self._blend and row.hints:
                row.hints = with_head(row.hints, children)
                children = self._blend.probabilities(row.hints)
        return self._noise.swayed(children, length + row.depth) if self._noise else children

    def _guess(self, step: Step, row: _Row) -> Guess:
        hidden_state = self._rows[row.parent].hidden_state if row.depth else None
        if hidden_state is None or not self._wide_step:
            return step(row.token, hidden_state)
        if (own := (row.parent, row.token)) not in self._foreseen:
            nodes = {own: (row.token, hidden_state)} | {key: node for key, (_, node) in self._company().items()}
            self._foreseen |= zip(nodes, self._wide_step.run(list(nodes.values())), strict=True)
        return self._foreseen[own]()

    def _company(self) -> dict[tuple[int, int], tuple[float, Node]]:
        """The likeliest nodes that wait for a row. A wide step takes them along at no cost."""
        nodes = [
            ((parent, token), (-minus_acceptance, (token, hidden_state)))
            for minus_acceptance, parent, token in sorted(self._waiting)
            if (parent, token) not in self._foreseen and (hidden_state := self._rows[parent].hidden_state) is not None
        ]
        return dict(nodes[: self._wide_step.width - 1 if self._wide_step else 0])

    def _trust(self, sequence: Sequence[int]) -> float:
        (position, guesses), self._first_guesses = self._first_guesses, (0, {})
        if 0 < position < len(sequence):
            self._hits = self._hits * _MEMORY + (sequence[position] in guesses)
            self._expected = self._expected * _MEMORY + sum(guesses.values())
        return min((self._hits + _PRIOR_WEIGHT) / (self._expected + _PRIOR_WEIGHT), 1.0)


def _limits(costs: Mapping[int, float], budget: int) -> list[int]:
    """The sizes that a tree grows through. Where more rows are nearly free, as on an NPU, it aims at those at once."""
    widths = sorted({width for width in costs if 1 < width < budget and width + 1 not in costs} | {budget})
    first = max(index for index, width in enumerate(widths) if costs[width] <= _NEARLY_FREE * costs[widths[0]])
    return widths[first:]


def _row_price(rows: Sequence[_Row], costs: Mapping[int, float], limit: int) -> float:
    """The acceptance probability below which one more draft loses time, where a pass is priced row by row."""
    if (count := len(rows)) == 1 or count + 1 not in costs or count not in costs:
        return 0.0
    slope = min((cost - costs[count]) / (size - count) for size, cost in costs.items() if count < size <= limit)
    return slope * sum(row.acceptance for row in rows) / costs[count]


def _wider_pays(rows: Sequence[_Row], costs: Mapping[int, float], wider: int) -> bool:
    """Takes each further row to lose as much of its acceptance probability as the last few did."""
    tokens, decay = sum(row.acceptance for row in rows), rows[-1].acceptance ** (1 / (len(rows) - 1))
    more = rows[-1].acceptance * sum(decay**step for step in range(1, wider - len(rows) + 1))
    return (tokens + more) / costs[wider] > tokens / costs[len(rows)]
