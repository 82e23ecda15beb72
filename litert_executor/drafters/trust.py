"""How far to trust each kind of hint about the next token.

Each kind of hint adds `bonus + slope * strength` to its token's score. One softmax over the scores, and a score for
"none of these", gives the probabilities. So hints that agree back each other, and a strong one weakens its rivals.
"""

import math

Candidates = dict[int, float]  # probabilities by token
Hints = dict[str, dict[int, float]]  # strengths by kind and token
Weights = dict[str, tuple[float, float]]  # the bonus and the slope of each kind

NONE_OF_THESE = -1  # stands among the tokens
_RATE = 0.01
_PULL = 0.001  # towards the first weights, at each lesson. It also bounds how far they can drift.
# To start with: without a step of the head, and with one. `python -m benchmarks.fit_blend` prints this table.
WEIGHTS: dict[bool, Weights] = {
    False: {
        "rest": (1.83, 0.0),
        "only follower": (0.84, 1.3),
        "last follower": (-0.13, 0.74),
        "only earlier": (0.0, 0.9),
        "last earlier": (-0.3, 0.5),
        "after": (0.02, 1.41),
        "after pair": (0.0, 1.4),
        "beyond miss": (-1.04, 2.02),
        "passed over": (-1.21, 1.12),
    },
    True: {
        "rest": (4.08, 0.73),
        "head": (-1.07, 0.85),
        "only follower": (-0.06, 1.17),
        "last follower": (-0.19, 0.23),
        "only earlier": (0.0, 0.8),
        "last earlier": (0.0, 0.2),
        "after": (0.76, 0.35),
        "after pair": (0.3, 0.8),
        "beyond miss": (0.13, 1.22),
        "passed over": (0.2, -0.1),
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
