"""Prompt lookup: text tends to go on as it did the last time it ended this way."""

from collections.abc import Sequence

from litert_executor.executor.tree import DraftTree
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.proposer import Proposer, Setup
from litert_executor.speculation.suffix_automaton import SuffixAutomaton

# Prompt lookup.


def make(setup: Setup) -> Proposer:
    return Proposer(PromptLookupDrafter())


_LENGTH_CLASSES = 6  # matches of 1, 2, 3-4, 5-8, 9-16 and more tokens
_PRIOR_WEIGHT = 4.0  # in guesses
_MEMORY = 0.97  # the share of its record that a class keeps at each new guess


class PromptLookupDrafter(Drafter):
    """Proposes what followed the longest earlier match of the text's end.

    It checks its first guess against every emitted token, so its acceptance probabilities follow the text at hand.
    """

    def __init__(self) -> None:
        self.start(())

    def start(self, prompt: Sequence[int]) -> None:
        self._text = SuffixAutomaton()
        for token in prompt:
            self._text.append(token)
        self._hits = [0.0] * _LENGTH_CLASSES
        self._guesses = [0.0] * _LENGTH_CLASSES

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        text = self._text
        for token in sequence[len(text.tokens) :]:
            if text.match.length:
                self._record(text.match.length, hit=text.match.follower == token)
            text.append(token)

        tokens, probabilities, match = [sequence[-1]], [1.0], text.match
        while match.length and len(tokens) < budget:
            tokens.append(match.follower)
            probabilities.append(probabilities[-1] * self._probability(match.length))
            match = text.extended(match, match.follower)
        return DraftTree.chain(tokens, probabilities)

    def _record(self, length: int, hit: bool) -> None:
        kind = _length_class(length)
        self._hits[kind] = self._hits[kind] * _MEMORY + hit
        self._guesses[kind] = self._guesses[kind] * _MEMORY + 1

    def _probability(self, length: int) -> float:
        """The probability that a match of this length goes on for one more token."""
        kind = _length_class(length)
        prior = length / (length + 3)
        return (self._hits[kind] + prior * _PRIOR_WEIGHT) / (self._guesses[kind] + _PRIOR_WEIGHT)


def _length_class(length: int) -> int:
    return min((length - 1).bit_length(), _LENGTH_CLASSES - 1)
