"""What a call gives back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from litert_executor.engine.stats import Stats
from litert_executor.sampling.logprobs import Logprob


@dataclasses.dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the stop token
    prompt_tokens: list[int]
    finish_reason: str  # "stop", "length", "context" or "cancelled"
    stats: Stats
    logprobs: list[Logprob] | None = None  # one for each of `tokens`, if they were asked for
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # each has "id", "name" and "arguments"
    reasoning: str = ""  # the thought, without its markers
    content: str = ""  # the text without the thought and the calls
    parsed: Any = None  # the content as an instance of `json_schema`, if that is a pydantic class


@dataclasses.dataclass(frozen=True)
class Piece:
    """The next whole characters of a stream. Only the last piece has a `result`, and only its text can be empty."""

    text: str
    result: Result | None = None
    # For each character, the drafter that proposed its token, if one did. Not public.
    drafted_by: Sequence[str | None] = dataclasses.field(default=(), repr=False, compare=False)
    _: dataclasses.KW_ONLY
    reasoning: str = ""  # these two may lag behind `text`, since they hold back what may become a marker
    content: str = ""
    end: int = dataclasses.field(
        default=0, repr=False, compare=False
    )  # the tokens so far, with the prompt. Not public.
