"""What "auto" has learned from the text that it has seen. It outlives a call, and its size is bounded."""

import collections
from collections.abc import Sequence

from litert_executor.drafters.suffix_automaton import SuffixAutomaton
from litert_executor.drafters.trust import Candidates, Trust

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
