"""Gathers hints about the token after a row: from the text, earlier answers, recycled candidates and the MTP head."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from litert_executor.drafters.memory import BORDER, Memory
from litert_executor.drafters.mtp import FLOOR
from litert_executor.drafters.protocol import Scores
from litert_executor.drafters.recycled import Recycler
from litert_executor.drafters.suffix_automaton import NO_MATCH, Match, SuffixAutomaton
from litert_executor.drafters.tree import DraftTree
from litert_executor.drafters.trust import NONE_OF_THESE, Candidates, Hints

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
