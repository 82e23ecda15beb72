"""Sixteen numbers stand for each row of a tensor, so that a golden can hold every layer at every position."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.bundle import contract
from litert_executor.executor.draft_step import Guess

SIZE = 16
TOP_LOGITS = "top_logits"  # those of the golden's likeliest tokens, which a sketch of all would drown
DRAFT_PROBABILITIES = "draft_probabilities"
Sketches = dict[str, NDArray[np.float32]]  # by tensor; [rows, SIZE]


def sketch(rows: NDArray[Any]) -> NDArray[np.float32]:
    """A count sketch: two sketches are about as far apart as their rows are."""
    flat = rows.reshape(len(rows), -1)
    signed = np.pad(flat * _signs(flat.shape[1]), [(0, 0), (0, -flat.shape[1] % SIZE)])
    return signed.reshape(len(rows), -1, SIZE).sum(axis=1, dtype=np.float64).astype(np.float32)


def of_logits(logits: NDArray[np.float32], top_tokens: NDArray[Any]) -> Sketches:
    centred = logits - logits.mean(axis=-1, keepdims=True)  # a shift of a whole row changes nothing
    return {contract.LOGITS: sketch(centred), TOP_LOGITS: np.take_along_axis(centred, top_tokens, axis=-1)}


def of_guesses(guesses: list[Guess], vocabulary: int) -> Sketches:
    probabilities = [np.bincount(guess.tokens, guess.probabilities, vocabulary)[:vocabulary] for guess in guesses]
    return {
        contract.PROJECTED_ACTIVATIONS: sketch(np.stack([guess.hidden_state for guess in guesses])),
        DRAFT_PROBABILITIES: sketch(np.sqrt(np.stack(probabilities))),
    }


@functools.cache
def _signs(count: int) -> NDArray[np.float32]:
    """The signs of the count sketch. They are part of the golden's format, so no generator of numpy's makes them."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(mixed >> np.uint64(63), np.float32(1), np.float32(-1))
