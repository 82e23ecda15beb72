"""Weighs the MTP head, prompt lookup and recycled candidates against each other, for one row at a time.

Each kind of hint adds `bonus + slope * strength` to its token's score. One softmax over the scores, and a score for
"none of these", gives the probabilities. So hints that agree back each other, and a strong one weakens its rivals.
"""

import math
from collections.abc import Sequence

from litert_executor.drafters.mtp import FLOOR
from litert_executor.drafters.protocol import Scores
from litert_executor.drafters.recycled import Candidates, Recycler
from litert_executor.drafters.suffix_automaton import Match, SuffixAutomaton
from litert_executor.drafters.tree import DraftTree

Hints = dict[str, dict[int, float]]  # strengths by kind and token

NONE_OF_THESE = -1  # stands among the tokens
NO_HINTS: Hints = {"rest": {NONE_OF_THESE: 0.0}}
_LONGEST_MATCH = 32  # a longer one is no surer
_SOURCES = {
    "head": "mtp",
    "only follower": "context",
    "last follower": "context",
    "after": "recycled",
    "beyond miss": "recycled",
    "passed over": "recycled",
}
# Bonus and slope, without a step of the head and with one. `python -m benchmarks.fit_blend` prints this table.
WEIGHTS: dict[bool, dict[str, tuple[float, float]]] = {
    False: {
        "rest": (1.83, 0.0),
        "only follower": (0.84, 1.3),
        "last follower": (-0.13, 0.74),
        "after": (0.02, 1.41),
        "beyond miss": (-1.04, 2.02),
        "passed over": (-1.21, 1.12),
    },
    True: {
        "rest": (4.08, 0.73),
        "head": (-1.07, 0.85),
        "only follower": (-0.06, 1.17),
        "last follower": (-0.19, 0.23),
        "after": (0.76, 0.35),
        "beyond miss": (0.13, 1.22),
        "passed over": (0.2, -0.1),
    },
}


class Blend:
    """What one call has seen so far."""

    def __init__(self) -> None:
        self._text = SuffixAutomaton()
        self._recycler = Recycler()
        self._seen_to = 0  # the length of the text that the recycler's last pass led to

    def follow(self, sequence: Sequence[int]) -> Match:
        """Catches up with the text, and returns the root's match."""
        for token in sequence[len(self._text.tokens) :]:
            self._text.append(token)
        if self._seen_to != len(sequence):
            self._recycler.skip()
        return self._text.match

    def extended(self, match: Match, token: int) -> Match:
        return self._text.extended(match, token)

    def hints(self, token: int, match: Match, *, is_root: bool) -> Hints:
        """The hints for what follows a row, from every source but the head."""
        hints = NO_HINTS | {"after": self._recycler.after.get(token, {})}
        if match.length:
            kind = "only follower" if match.is_sole else "last follower"
            hints[kind] = {match.follower: math.log(min(match.length, _LONGEST_MATCH))}
        if is_root:
            hints["beyond miss"] = self._recycler.beyond_miss
            hints["passed over"] = {rival: p for rival, p in self._recycler.passed_over.items() if rival != token}
        return hints

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        self._recycler.observe(tree, scores, path)
        self._seen_to = len(self._text.tokens) + len(path)


def with_head(hints: Hints, guessed: Candidates) -> Hints:
    rest = max(1 - sum(guessed.values()), 0.0)
    strengths = {token: math.log1p(2 * probability / FLOOR) for token, probability in guessed.items()}
    return hints | {"head": strengths, "rest": {NONE_OF_THESE: math.log(rest + FLOOR / 2)}}


def probabilities(hints: Hints) -> Candidates:
    weights, scores = WEIGHTS["head" in hints], dict[int, float]()
    for kind, strengths in hints.items():
        bonus, slope = weights[kind]
        for token, strength in strengths.items():
            scores[token] = scores.get(token, 0.0) + bonus + slope * strength
    odds = {token: math.exp(score) for token, score in scores.items()}
    total = sum(odds.values())
    return {token: one / total for token, one in odds.items() if token != NONE_OF_THESE}


def sources(hints: Hints, token: int) -> list[str]:
    """The drafters that proposed a token, the one that added most to its score first."""
    weights = WEIGHTS["head" in hints]
    added = [(weights[kind][0] + weights[kind][1] * one[token], kind) for kind, one in hints.items() if token in one]
    return list(dict.fromkeys(_SOURCES[kind] for _, kind in sorted(added, reverse=True)))
