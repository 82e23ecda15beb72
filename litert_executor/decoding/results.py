"""What a call gives back."""

import dataclasses
from collections.abc import Sequence

from litert_executor.decoding.stats import Stats


@dataclasses.dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the stop token
    prompt_tokens: list[int]
    finish_reason: str  # "stop", "length" or "context"
    stats: Stats


@dataclasses.dataclass(frozen=True)
class Piece:
    """The next whole characters of a stream. Only the last piece has a `result`, and only its text can be empty."""

    text: str
    result: Result | None = None
    # For each character, the drafter that proposed its token, if one did. Not public.
    drafted_by: Sequence[str | None] = dataclasses.field(default=(), repr=False, compare=False)
