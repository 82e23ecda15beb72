"""Logits processors, which change the logits before a draw: bias, penalties and suppression."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from litert_executor.sampling.options import SamplingOptions

_LARGEST = 1e37  # so that an extreme penalty leaves the logits, and their differences, finite


class LogitsProcessor(Protocol):
    """Changes the logits before each draw of one request. It sees the draws in order, accepted drafts included."""

    def apply(self, logits: NDArray[np.float32]) -> None:
        """Changes the logits in place."""

    def advance(self, token: int) -> None:
        """Takes note of the token that was drawn."""


class Penalties:
    """`logit_bias` and the three penalties.

    The repetition penalty counts the prompt too, as in transformers. The other two count only the answer, as at OpenAI.
    """

    def __init__(self, options: SamplingOptions, prompt: Sequence[int]) -> None:
        self._options = options
        bias = options.logit_bias or {}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._seen = np.unique(prompt)  # the tokens of the prompt and the answer
        self._drawn = np.zeros(0, np.intp)  # the distinct tokens of the answer
        self._offsets = np.zeros(0, np.float32)  # the presence and frequency penalty of each of those
        self._indices: dict[int, int] = {}  # into `_drawn`, by token

    @staticmethod
    def is_needed(options: SamplingOptions) -> bool:
        return any(
            (options.logit_bias, options.repetition_penalty != 1, options.presence_penalty, options.frequency_penalty)
        )

    def apply(self, logits: NDArray[np.float32]) -> None:
        logits[self._biased] += self._bias
        if self._options.repetition_penalty != 1:
            logits[self._seen] = with_repetition_penalty(logits[self._seen], self._options.repetition_penalty)
        logits[self._drawn] -= self._offsets

    def advance(self, token: int) -> None:
        if token not in self._indices:
            self._indices[token] = len(self._drawn)
            self._seen = np.append(self._seen, token)
            self._drawn = np.append(self._drawn, token)
            self._offsets = np.append(self._offsets, np.float32(self._options.presence_penalty))
        self._offsets[self._indices[token]] += self._options.frequency_penalty


class Suppression:
    """Forbids some tokens. Ids that the model does not have are never drawn anyway."""

    def __init__(self, tokens: Sequence[int], vocabulary_size: int) -> None:
        self._tokens = np.array([token for token in tokens if 0 <= token < vocabulary_size], np.intp)

    def apply(self, logits: NDArray[np.float32]) -> None:
        logits[self._tokens] = -np.inf

    def advance(self, token: int) -> None:
        pass


def with_repetition_penalty(logits: NDArray[np.float32], penalty: float) -> NDArray[np.float64]:
    """The logits of repeated tokens under a repetition penalty."""
    wide = logits.astype(np.float64)
    with np.errstate(over="ignore"):
        return np.where(wide < 0, wide * penalty, wide / penalty).clip(-_LARGEST, _LARGEST)
