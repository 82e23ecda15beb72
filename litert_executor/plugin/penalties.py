"""`litert_lm`'s penalties. Unlike ours they count only the reply, and may count only its last tokens."""

import collections
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor import checks
from litert_executor.sampling.processors import repeated

_LARGEST = 1e6


class LiteRtLmPenalties:
    """A `LogitsProcessor` for one reply. Each config may be None."""

    def __init__(self, repetition: Any, ngrams: Any, suppressed: list[int]) -> None:
        self._repetition, self._ngrams, self._suppressed = repetition, ngrams, suppressed
        self._drawn: list[int] = []
        for name in ("repetition_penalty", "presence_penalty", "frequency_penalty") if repetition else ():
            checks.real_number(name, getattr(repetition, name) or 0, -_LARGEST, _LARGEST)

    def apply(self, logits: NDArray[np.float32]) -> None:
        if config := self._repetition:
            counts = collections.Counter(self._recent(config))
            tokens, times = np.array(list(counts), np.intp), np.array(list(counts.values()))
            offsets = (config.presence_penalty or 0) + (config.frequency_penalty or 0) * times
            logits[tokens] = repeated(logits[tokens], config.repetition_penalty or 1) - offsets
        if self._ngrams and (size := self._ngrams.no_repeat_ngram_size):
            recent = self._recent(self._ngrams)
            tail = recent[len(recent) - size + 1 :]
            ends = range(size - 1, len(recent))
            logits[[recent[end] for end in ends if recent[end - size + 1 : end] == tail]] = -np.inf
        logits[self._suppressed] = -np.inf

    def advance(self, token: int) -> None:
        self._drawn.append(token)

    def _recent(self, config: Any) -> list[int]:
        return self._drawn[-(config.window_size or 0) :]
