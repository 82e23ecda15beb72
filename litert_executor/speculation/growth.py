"""Grows a draft tree best first, from the MTP head, from the blend of other sources, or from both.

The tree starts as its root. In each round the newest row is expanded: its possible children join the frontier, and
the likeliest node of the frontier becomes the next row. Growth stops where more rows would cost more than they gain.
"""

import dataclasses
import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from litert_executor.executor.draft_step import Guess, Step
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.sampling.sampler import Noise
from litert_executor.speculation.blend import Blend, MatchState, with_head
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.memory import Candidates, Memory, Probabilities

_MIN_HEAD_TOKENS = 8  # a step of the head keeps at least so many of its tokens
_CHECKED_DRAFTS = 3  # so many of the root's children are compared with the token that really follows
_PRIOR_HITS = 4.0
_DECAY = 0.97  # of the running means, at each pass
_NEARLY_FREE = 1.15  # a wider pass that costs at most this much of the narrowest is aimed at from the start
# A step from the root is weighted higher, because it fills several rows and every later step depends on it.
_ROOT_STEP_WEIGHT = 3.0
_COSTLY_HEAD = 0.25  # as a share of the cheapest pass
_CHOSEN_HEAD_PRICE = 0.05  # in tokens. Such a head is left out only where the blend alone is over 80% sure.


class Prices(NamedTuple):
    """What a request pays for the next pass and for a step of the MTP head, in one unit."""

    passes: Mapping[int, float]  # by number of rows; in a shared pass, the request's share
    step: float  # below the root
    is_plain_guessed: bool = False  # whether plain decoding has yet to be timed
    root_step: float | None = None  # if it has been timed. A block drafter does nearly all its work there.

    @property
    def is_head_costly(self) -> bool:
        """Whether the step from the root costs so much that only trials can tell if the head pays."""
        return self.root_step is not None and self.root_step > _COSTLY_HEAD * self.passes[min(self.passes)]

    def of_rows(self, rows: int) -> float:
        """The price of the smallest pass that holds so many rows."""
        if rows in self.passes:
            return self.passes[rows]
        return self.passes[min(size for size in self.passes if size > rows)]


class Terms(NamedTuple):
    """What stays fixed while one tree grows."""

    position: int  # of the root's children in the text
    budget: int
    prices: Prices
    step_price: float  # of the head, in expected tokens
    root_step_price: float
    confidence: float  # scales every probability, by how the last drafts fared


@dataclasses.dataclass(slots=True)
class Row:
    token: int
    depth: int = 0
    parent: int = -1
    acceptance: float = 1.0  # the probability that it and all its ancestors are accepted
    match_state: MatchState = MatchState()
    candidates: Candidates | None = None  # for its children, once it has been expanded with the blend
    guess: Guess | None = None  # if the head took a step from it, and can take one from its children
    has_step: bool = False  # whether the head took a step from it
    children: Probabilities | None = None  # of the tokens after it, once it has been expanded
    child_rows: dict[int, "Row"] = dataclasses.field(default_factory=dict)  # by token, for when the tree is grown again


class GrowingDrafter(Drafter):
    """Proposes a chain where it is sure, and branches where it is not."""

    def __init__(
        self,
        step: Step | None,
        prices: Callable[[], Prices],
        noise: Noise | None,
        stop_tokens: Collection[int] = (),
        *,
        memory: Memory | None,
        branches: bool = True,
    ) -> None:
        """It needs the head's `step`, a `memory` to blend with, or both. `noise` is the sampler's, if that samples."""
        self._step = step
        self._prices = prices
        self._noise = noise
        self._stop_tokens = stop_tokens  # they get no row, since nothing is drawn after them
        self._memory = memory
        self._branches = branches
        self.uses_head = True  # in the next tree
        self.start(())

    def start(self, prompt: Sequence[int]) -> None:
        self._blend = Blend(self._memory) if self._memory else None
        self._rows: list[Row] = []
        self._frontier: list[tuple[float, int, int]] = []  # a heap of (-acceptance, parent, token)
        self._first_drafts: tuple[int, Probabilities] = (0, {})  # a position, and the last tree's guesses for it
        self._hits = 0.0
        self._expected_hits = 0.0
        self._tokens_per_pass = 2.0
        self._last_rows = 2  # of the last tree that was verified

    def match_length(self, sequence: Sequence[int]) -> int:
        """The length of the longest earlier match of the text's end. It costs far less than a tree."""
        return self._blend.catch_up(sequence).length if self._blend else 0

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        prices = self._prices()
        sizes = _target_sizes(prices, min(budget, max(prices.passes)))
        token_price = prices.of_rows(min(self._last_rows, sizes[0])) / self._tokens_per_pass
        step_price = prices.step / token_price
        confidence = self._update_confidence(sequence)
        terms = Terms(len(sequence), budget, prices, step_price, self._root_step_price(prices, token_price), confidence)

        root_state = self._blend.root_state(sequence) if self._blend else MatchState()
        self._grow_from(Row(sequence[-1], match_state=root_state), sizes, terms)
        rows = self._rows
        return DraftTree(
            [row.token for row in rows],
            [row.parent for row in rows],
            [row.acceptance for row in rows],
            sources=[(), *map(self._sources, rows[1:])],
        )

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        self._tokens_per_pass += (1 - _DECAY) * (len(path) - self._tokens_per_pass)
        self._last_rows = max(len(tree), 2)
        if self._blend:
            self._blend.observe(tree, scores, path, self.candidates_along([tree.tokens[row] for row in path]))

    def candidates_along(self, tokens: Sequence[int]) -> list[Candidates | None]:
        """The candidates of each row on a path from the last tree's root, as far as that tree holds the path.

        The path is given by its tokens, because the tree that was verified may have been pruned or rebuilt.
        """
        found: list[Candidates | None] = []
        parent = -1
        for index, row in enumerate(self._rows):
            if len(found) < len(tokens) and (row.parent, row.token) == (parent, tokens[len(found)]):
                found.append(row.candidates)
                parent = index
        return found

    def _root_step_price(self, prices: Prices, token_price: float) -> float:
        """The price of the step from the root, in tokens, as `_step_pays` weighs it against one step's gain."""
        if prices.is_head_costly:  # `HeadTrials` has found that it pays, or wants to find out
            return _CHOSEN_HEAD_PRICE
        # Without this step there are no later ones, and the more tokens a pass gives, the more those would gain.
        later_steps = max(self._tokens_per_pass - 1, 1.0)
        return (prices.root_step or prices.step) / token_price / later_steps

    def _update_confidence(self, sequence: Sequence[int]) -> float:
        """Checks the last tree's first drafts against the text. Returns hits over expected hits, at most 1."""
        position, drafts = self._first_drafts
        self._first_drafts = (0, {})
        if 0 < position < len(sequence):
            self._hits = self._hits * _DECAY + (sequence[position] in drafts)
            self._expected_hits = self._expected_hits * _DECAY + sum(drafts.values())
        return min((self._hits + _PRIOR_HITS) / (self._expected_hits + _PRIOR_HITS), 1.0)

    def _grow_from(self, root: Row, sizes: Sequence[int], terms: Terms) -> None:
        """Grows the tree through `sizes`, as far as each pays. A row that has been expanded keeps its children."""
        rows = self._rows = [root]
        self._frontier = []
        for size in sizes:
            if size != sizes[0] and not _wider_pass_pays(rows, terms.prices, size):
                break
            self._grow(size, terms)
            if len(rows) < size:
                break

    def _grow(self, size: int, terms: Terms) -> None:
        """Adds rows until there are `size`, or no node is worth one."""
        rows = self._rows
        while len(rows) < size:
            break_even = _break_even_acceptance(rows, terms.prices.passes, size)
            self._expand_newest_row(self._cutoff(size, break_even), terms)
            if not self._frontier or -self._frontier[0][0] <= break_even:
                return
            minus_acceptance, parent, token = heapq.heappop(self._frontier)
            row = rows[parent].child_rows.setdefault(token, Row(token, rows[parent].depth + 1))
            row.parent, row.acceptance = parent, -minus_acceptance
            rows.append(row)
            if not self._branches:
                self._frontier.clear()

    def _expand_newest_row(self, cutoff: float, terms: Terms) -> None:
        """Puts those of its children on the frontier that may yet get a row."""
        parent = len(self._rows) - 1
        acceptance = self._rows[parent].acceptance * terms.confidence
        if acceptance <= cutoff:
            return
        children = self._children(self._rows[parent], acceptance, cutoff, terms)
        for token, probability in children.items():
            if acceptance * probability > cutoff and token not in self._stop_tokens:
                heapq.heappush(self._frontier, (-acceptance * min(probability, 1.0), parent, token))
        if parent == 0:
            best = sorted(self._frontier)[:_CHECKED_DRAFTS]
            self._first_drafts = (terms.position, {token: children[token] for _, _, token in best})

    def _cutoff(self, size: int, break_even: float) -> float:
        """The acceptance probability that a new node must exceed: to get one of the free rows, and to pay for it."""
        free_rows = size - len(self._rows)
        weakest_rival = -sorted(self._frontier)[free_rows - 1][0] if len(self._frontier) >= free_rows else 0.0
        return max(weakest_rival, break_even)

    def _children(self, row: Row, acceptance: float, cutoff: float, terms: Terms) -> Probabilities:
        """The probabilities of the tokens after a row. The head takes a step only where that should pay."""
        if row.children is None:
            row.children = {}
            if self._blend:
                if row.depth:
                    row.match_state = self._blend.state_after(self._rows[row.parent].match_state, row.token)
                row.candidates = self._blend.candidates(row.match_state, is_root=not row.depth)
                row.children = self._blend.probabilities(row.candidates)
            if self._step and self.uses_head and self._step_pays(row, acceptance, cutoff, terms):
                parent_guess = self._rows[row.parent].guess if row.depth else None
                self._add_guess(row, self._step(row.token, parent_guess), terms)
        return self._noise.draw_probabilities(row.children, terms.position + row.depth) if self._noise else row.children

    def _step_pays(self, row: Row, acceptance: float, cutoff: float, terms: Terms) -> bool:
        """Whether a step of the head from this row should gain more tokens than its price."""
        gain = step_gain(row, acceptance, cutoff)
        if not row.depth:
            return not row.children or _ROOT_STEP_WEIGHT * gain > terms.root_step_price * acceptance
        return self._rows[row.parent].guess is not None and gain > terms.step_price  # a step needs its parent's

    def _add_guess(self, row: Row, guess: Guess, terms: Terms) -> None:
        """Gives a row the children that follow from the head's step."""
        row.has_step = True
        row.guess = None if guess.is_last else guess
        row.children = guess.likeliest(max(terms.budget - 1, _MIN_HEAD_TOKENS))
        if self._blend and row.candidates:
            row.candidates = with_head(row.candidates, row.children)
            row.children = self._blend.probabilities(row.candidates)

    def _sources(self, row: Row) -> list[str]:
        candidates = self._rows[row.parent].candidates
        return self._blend.sources(candidates, row.token) if self._blend and candidates else ["mtp"]


def step_gain(row: Row, acceptance: float, cutoff: float) -> float:
    """The tokens that a step of the head from an expanded row should gain.

    The head's best child is taken to be uniform from 0 to `acceptance`. It gains what it has over the best
    alternative, which is the cutoff or the blend's best child.
    """
    alternative = max(cutoff, acceptance * max((row.children or {}).values(), default=0.0))
    return (acceptance - alternative) ** 2 / (2 * acceptance)


def _target_sizes(prices: Prices, budget: int) -> list[int]:
    """The sizes that a tree grows through, in order: each one after which the price jumps, and then the budget.

    Where more rows are nearly free, as on an NPU, the smaller sizes are left out.
    """
    sizes = sorted(size for size in prices.passes if 1 < size < budget and size + 1 not in prices.passes)
    sizes.append(budget)
    nearly_free = _NEARLY_FREE * prices.of_rows(sizes[0])
    first = max(index for index, size in enumerate(sizes) if prices.of_rows(size) <= nearly_free)
    return sizes[first:]


def _break_even_acceptance(rows: Sequence[Row], costs: Mapping[int, float], size: int) -> float:
    """The acceptance probability below which one more row loses time. It is 0 unless a pass is priced row by row."""
    count = len(rows)
    if count == 1 or count not in costs or count + 1 not in costs:
        return 0.0
    row_cost = min((cost - costs[count]) / (more - count) for more, cost in costs.items() if count < more <= size)
    return row_cost * sum(row.acceptance for row in rows) / costs[count]


def _wider_pass_pays(rows: Sequence[Row], prices: Prices, size: int) -> bool:
    """Whether growing to `size` rows should give more tokens for their price, if acceptance goes on falling alike."""
    tokens = sum(row.acceptance for row in rows)
    last = rows[-1].acceptance
    decay = last ** (1 / (len(rows) - 1))
    extra_tokens = last * sum(decay**step for step in range(1, size - len(rows) + 1))
    return (tokens + extra_tokens) / prices.of_rows(size) > tokens / prices.of_rows(len(rows))
