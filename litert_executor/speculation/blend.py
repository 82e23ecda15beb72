"""Gathers hints about the token after a row: from the text, earlier answers, recycled candidates and the MTP head."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.executor.draft_step import FLOOR
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.memory import BORDER, NONE_OF_THESE, Candidates, Hints, Memory
from litert_executor.speculation.suffix_automaton import NO_MATCH, Match, SuffixAutomaton

# Candidates from the logits of earlier passes, rejected rows included (Token Recycling, Luo et al., 2024).

_KEPT = 4  # candidates a row
_GAP = 2.5  # in logits, below the best
_MOST_TO_SORT = 32


class Recycler:
    """Keeps the likeliest tokens of a call's passes: those of the last one here, and all of them in the memory."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.beyond_miss: Candidates = {}  # what the model expected after the draft that stood where the new root does
        self.passed_over: Candidates = {}  # the new root's rivals, which often come one token later

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int], before: Sequence[int]) -> list[Candidates]:
        """Returns each row's candidates, the likeliest first. `before` has the token before the root, if any."""
        rows = [_likeliest(logits) for logits in scores.logits]
        for row in sorted(range(len(rows)), key=path.__contains__):  # the path had the true text before it
            token, parent = tree.tokens[row], tree.parents[row]
            self._memory.record((token,), rows[row])
            if row or before:
                self._memory.record((tree.tokens[parent] if row else before[0], token), rows[row])
        self.passed_over = rows[path[-1]]
        self.beyond_miss = rows[tree.parents.index(path[-1])] if path[-1] in tree.parents else {}
        return rows

    def skip(self) -> None:
        """A pass went by unseen."""
        self.beyond_miss = self.passed_over = {}


def _likeliest(logits: NDArray[np.float32]) -> Candidates:
    if not math.isfinite(best := logits.item(logits.argmax())):
        return {}
    (near,) = (logits >= best - _GAP).nonzero()
    if len(near) > _MOST_TO_SORT:
        near = near[logits[near].argpartition(-_MOST_TO_SORT)[-_MOST_TO_SORT:]]
    # After a pass has emptied the CPU's caches, each call of numpy costs more than all of this in plain Python.
    pairs = sorted(((math.exp(logits.item(token) - best), token) for token in near.tolist()), reverse=True)
    total = sum(weight for weight, _ in pairs)
    return {token: weight / total for weight, token in pairs[:_KEPT]}


NO_HINTS: Hints = {"rest": {NONE_OF_THESE: 0.0}}
_LONGEST_MATCH = 32  # a longer one is no surer
_LONGEST_EARLIER = 16  # tokens of the text's end that are looked for in earlier answers
_SOURCES = {
    "head": "mtp",
    **dict.fromkeys(["only follower", "last follower"], "context"),
    **dict.fromkeys(["only earlier", "last earlier"], "earlier"),
    **dict.fromkeys(["after", "after pair", "beyond miss", "passed over"], "recycled"),
}


class Trail(NamedTuple):
    """What the hints for a row go by: its last two tokens, and its matches with the text and with earlier answers."""

    pair: tuple[int, ...] = ()
    match: Match = NO_MATCH
    earlier: Match = NO_MATCH


class Blend:
    """What one call has seen so far, beside what the `memory` holds."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._text, self._recycler = memory, SuffixAutomaton(), Recycler(memory)
        self._seen_to = 0  # the length of the text that the recycler's last pass led to
        self.probabilities = memory.trust.probabilities

    def catch_up(self, sequence: Sequence[int]) -> Match:
        """Takes in the text's new tokens, and returns the match of its end."""
        for token in sequence[len(self._text.tokens) :]:
            self._text.append(token)
        if self._seen_to != len(sequence):
            self._recycler.skip()
        return self._text.match

    def follow(self, sequence: Sequence[int]) -> Trail:
        """The root's trail. It is good until another call has its turn."""
        earlier = functools.reduce(self._memory.answers.extended, sequence[-_LONGEST_EARLIER:], NO_MATCH)
        return Trail(tuple(sequence[-2:]), self.catch_up(sequence), earlier)

    def extended(self, trail: Trail, token: int) -> Trail:
        match, earlier = self._text.extended(trail.match, token), self._memory.answers.extended(trail.earlier, token)
        return Trail((trail.pair[-1], token), match, earlier)

    def hints(self, trail: Trail, *, is_root: bool) -> Hints:
        """The hints for what follows a row, from every source but the head."""
        expected, token = self._memory.expected, trail.pair[-1]
        hints = NO_HINTS | {"after": expected((token,)), "after pair": expected(trail.pair)}
        for match, kind in ((trail.match, "follower"), (trail.earlier, "earlier")):
            if match.length and match.follower != BORDER:
                strength = math.log(min(match.length, _LONGEST_MATCH))
                hints[f"only {kind}" if match.is_sole else f"last {kind}"] = {match.follower: strength}
        if is_root:
            hints["beyond miss"] = self._recycler.beyond_miss
            hints["passed over"] = {rival: p for rival, p in self._recycler.passed_over.items() if rival != token}
        return hints

    def sources(self, hints: Hints, token: int) -> list[str]:
        """The drafters that proposed a token, the one that added most to its score first."""
        return list(dict.fromkeys(_SOURCES[kind] for kind in self._memory.trust.kinds(hints, token)))

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int], hints: Sequence[Hints | None]) -> None:
        """Learns from a pass. `hints` are those that the first rows of the path had."""
        rows = self._recycler.observe(tree, scores, path, before=self._text.tokens[-2:-1])
        self._seen_to = len(self._text.tokens) + len(path)
        for row, given in zip(path, hints, strict=False):
            if given and rows[row]:
                self._memory.trust.learn(given, next(iter(rows[row])))


def with_head(hints: Hints, guessed: Candidates) -> Hints:
    rest = max(1 - sum(guessed.values()), 0.0)
    strengths = {token: math.log1p(2 * probability / FLOOR) for token, probability in guessed.items()}
    return hints | {"head": strengths, "rest": {NONE_OF_THESE: math.log(rest + FLOOR / 2)}}
