"""What a call gives back."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from litert_executor.engine.stats import Stats
from litert_executor.errors import Error
from litert_executor.sampling.sampler import Logprob


class _ValueOrError:
    """A field that is None by default. If it is given an error, reading it raises that."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._name] = None if value is self else value

    def __get__(self, instance: object, owner: type) -> Any:
        value = self if instance is None else vars(instance)[self._name]
        if isinstance(value, Error):
            raise copy.copy(value)
        return value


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
    # The content as an instance of `json_schema`, if that is a pydantic class. Reading it raises if it is not one.
    parsed: Any = dataclasses.field(default=_ValueOrError(), repr=False, compare=False)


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
    # These are not public either. They are the state of the reply so far.
    end: int = dataclasses.field(default=0, repr=False, compare=False)  # its tokens, with the prompt's
    calls: Sequence[dict[str, Any]] = dataclasses.field(default=(), repr=False, compare=False)  # that are whole
    open_call: str = dataclasses.field(default="", repr=False, compare=False)  # the text of one that is under way
