"""Prompt lookup: drafts what followed the last time that the text ended as it does now."""

from collections.abc import Sequence

from litert_executor.executor.tree import DraftTree
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.proposer import Proposer, Setup
from litert_executor.speculation.suffix_automaton import SuffixAutomaton

_BUCKETS = 6  # for matches of 1, 2, 3-4, 5-8, 9-16 and more tokens
_PRIOR_GUESSES = 4.0  # the weight of the prior
_DECAY = 0.97  # of a bucket's counts, at each new guess


def make(setup: Setup) -> Proposer:
    return Proposer(PromptLookupDrafter())


class PromptLookupDrafter(Drafter):
    """Proposes a chain: the continuation of the longest earlier match of the text's end.

    Its acceptance probabilities come from how often matches of each length have been right in this request.
    """

    def __init__(self) -> None:
        self.start(())

    def start(self, prompt: Sequence[int]) -> None:
        self._text = SuffixAutomaton()
        self._text.extend(prompt)
        self._hits = [0.0] * _BUCKETS
        self._guesses = [0.0] * _BUCKETS

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        text = self._text
        for token in sequence[len(text.tokens) :]:
            if text.match.length:
                self._record(text.match.length, hit=text.match.next_token == token)
            text.append(token)

        tokens = [sequence[-1]]
        probabilities = [1.0]
        match = text.match
        while match.length and len(tokens) < budget:
            tokens.append(match.next_token)
            probabilities.append(probabilities[-1] * self._probability(match.length))
            match = text.match_after(match, match.next_token)
        return DraftTree.chain(tokens, probabilities)

    def _record(self, length: int, hit: bool) -> None:
        bucket = _bucket(length)
        self._hits[bucket] = self._hits[bucket] * _DECAY + hit
        self._guesses[bucket] = self._guesses[bucket] * _DECAY + 1

    def _probability(self, length: int) -> float:
        """The probability that a match of this length goes on for one more token."""
        bucket = _bucket(length)
        prior = length / (length + 3)
        return (self._hits[bucket] + prior * _PRIOR_GUESSES) / (self._guesses[bucket] + _PRIOR_GUESSES)


def _bucket(length: int) -> int:
    return min((length - 1).bit_length(), _BUCKETS - 1)
