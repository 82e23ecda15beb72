"""What "auto" has learned from the text that it has seen. It outlives a call, and its size is bounded."""

import collections
import math
from collections.abc import Sequence

from litert_executor.speculation.suffix_automaton import SuffixAutomaton

# How far to trust each kind of hint about the next token.
#
# Each kind of hint adds `bonus + slope * strength` to its token's score. One softmax over the scores, and a score for
# "none of these", gives the probabilities. So hints that agree back each other, and a strong one weakens its rivals.

Candidates = dict[int, float]  # probabilities by token
Hints = dict[str, dict[int, float]]  # strengths by kind and token
Weights = dict[str, tuple[float, float]]  # the bonus and the slope of each kind

NONE_OF_THESE = -1  # stands among the tokens
_RATE = 0.01
_PULL = 0.001  # towards the first weights, at each lesson. It also bounds how far they can drift.
# To start with: without a step of the head, and with one. `python -m benchmarks.fit_blend` prints this table.
WEIGHTS: dict[bool, Weights] = {
    False: {
        "after": (0.37, 2.4),
        "after pair": (0.33, 0.57),
        "beyond miss": (-0.17, 2.0),
        "last earlier": (0.02, 0.42),
        "last follower": (0.41, 0.1),
        "only earlier": (-0.67, 1.85),
        "only follower": (1.14, 1.32),
        "passed over": (-0.46, 1.66),
        "rest": (2.7, 0.0),
    },
    True: {
        "after": (0.33, 1.31),
        "after pair": (0.2, -0.01),
        "beyond miss": (0.44, 0.82),
        "head": (-0.56, 0.84),
        "last earlier": (-0.18, 0.16),
        "last follower": (-0.46, -0.09),
        "only earlier": (-0.85, 1.53),
        "only follower": (-0.03, 0.92),
        "passed over": (0.15, 0.85),
        "rest": (4.47, 0.67),
    },
}


class Trust:
    """A logistic regression that goes on learning from the tokens that really follow."""

    def __init__(self) -> None:
        self._weights = {has_head: dict(weights) for has_head, weights in WEIGHTS.items()}

    def probabilities(self, hints: Hints) -> Candidates:
        found = self._softmax(hints)
        del found[NONE_OF_THESE]
        return found

    def kinds(self, hints: Hints, token: int) -> list[str]:
        """The kinds of hint that name a token, the one that adds most to its score first."""
        weights = self._weights["head" in hints]
        added = {kind: weights[kind][0] + weights[kind][1] * one[token] for kind, one in hints.items() if token in one}
        return sorted(added, key=added.__getitem__, reverse=True)

    def learn(self, hints: Hints, token: int) -> None:
        """Takes one step of gradient descent, given that `token` followed these hints."""
        errors, weights, first = self._softmax(hints), self._weights["head" in hints], WEIGHTS["head" in hints]
        errors[token if token in errors else NONE_OF_THESE] -= 1
        for kind, strengths in hints.items():
            (bonus, slope), (first_bonus, first_slope) = weights[kind], first[kind]
            for hinted, strength in strengths.items():
                bonus -= _RATE * errors[hinted]
                slope -= _RATE * errors[hinted] * strength
            weights[kind] = bonus + _PULL * (first_bonus - bonus), slope + _PULL * (first_slope - slope)

    def _softmax(self, hints: Hints) -> Candidates:
        weights, scores = self._weights["head" in hints], dict[int, float]()
        for kind, strengths in hints.items():
            bonus, slope = weights[kind]
            for token, strength in strengths.items():
                scores[token] = scores.get(token, 0.0) + bonus + slope * strength
        best = max(scores.values())
        odds = {token: math.exp(score - best) for token, score in scores.items()}
        total = sum(odds.values())
        return {token: one / total for token, one in odds.items()}


Context = tuple[int, ...]  # the last token or two
BORDER = -2  # stands between two answers

_MOST_CONTEXTS = 32_768
_MOST_TOKENS = 32_768  # of earlier answers. At that, the older half is forgotten.
_KEPT = 5  # candidates a context
_NEW_SHARE = 0.35  # of a context's probabilities, for what the model has just expected there


class Memory:
    """Whatever it holds changes only what is drafted. Use it from one thread at a time."""

    def __init__(self) -> None:
        self.trust = Trust()
        self.answers = SuffixAutomaton()
        self._expected = collections.OrderedDict[Context, Candidates]()  # the most recently seen last

    def expected(self, context: Context) -> Candidates:
        """What the model has tended to expect after these tokens."""
        return self._expected.get(context, {})

    def record(self, context: Context, candidates: Candidates) -> None:
        if before := self._expected.pop(context, None):
            mixed = {token: (1 - _NEW_SHARE) * probability for token, probability in before.items()}
            for token, probability in candidates.items():
                mixed[token] = mixed.get(token, 0.0) + _NEW_SHARE * probability
            candidates = {token: mixed[token] for token in sorted(mixed, key=mixed.__getitem__)[-_KEPT:]}
        self._expected[context] = candidates
        while len(self._expected) > _MOST_CONTEXTS:
            self._expected.popitem(last=False)

    def add_answer(self, tokens: Sequence[int]) -> None:
        answers, self.answers = self.answers, SuffixAutomaton()  # an interrupt leaves none, not half of one
        tokens = [*tokens, BORDER]
        if len(answers.tokens) + len(tokens) > _MOST_TOKENS:
            answers, tokens = SuffixAutomaton(), [*answers.tokens, *tokens][-_MOST_TOKENS // 2 :]
        for token in tokens:
            answers.append(token)
        self.answers = answers
