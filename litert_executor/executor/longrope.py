"""Phi's longrope, whose frequencies change at every position once a text passes the model's original length.

Keys and values that were cached under the other frequencies must then be computed again, as transformers does.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.bundle import contract
from litert_executor.bundle.manifest import LongRope


class RopeSwitch:
    """Gives the angles of the frequencies in use, and knows which ones each cached token has."""

    def __init__(self, longrope: LongRope, context: int) -> None:
        self.length = longrope["length"]  # of the longest text with the short frequencies
        self.frequencies = np.array([longrope["short"], longrope["long"]], np.float32)  # [2, head_size]
        self._is_long = False
        # [context, 1, 1]: whether a slot has the long ones. It is shaped as a layer's keys, and is copied with them.
        self.marks = np.zeros((context, 1, 1), np.uint8)

    def reusable(self, cached: int, text_length: int) -> int:
        """How many of the leading `cached` tokens have the frequencies of a text of this length."""
        stale = np.flatnonzero(self.marks[:cached] != (text_length > self.length))
        return int(stale[0]) if len(stale) else cached

    def select(self, cached: int, text_length: int) -> None:
        """Gives the tokens that follow the `cached` ones the frequencies of a text of this length."""
        self._is_long = text_length > self.length
        self.marks[cached:] = self._is_long

    def at(self, positions: Sequence[int]) -> dict[str, NDArray[np.float32]]:
        """The cosines and sines [positions, 1, head_size], by the name of the main model's input."""
        rounded = np.array(positions, np.float32)[:, None, None] * self.frequencies[int(self._is_long)]
        angles = rounded.astype(np.float64)  # numpy's float32 cosine rounds differently on different processors
        return {contract.COS: np.cos(angles).astype(np.float32), contract.SIN: np.sin(angles).astype(np.float32)}
