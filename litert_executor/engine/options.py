"""The options of one call. The command line's flags are made from these fields."""

import dataclasses
import difflib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict

from litert_executor import checks
from litert_executor.checks import option
from litert_executor.errors import OptionError
from litert_executor.sampling.options import SamplingOptions
from litert_executor.speculation.drafter import Proposes
from litert_executor.speculation.options import SpeculationOptions
from litert_executor.text.options import PromptOptions
from litert_executor.text.tools import GivenTools

_MOST_STOPS, _LONGEST_STOP = 1000, 1000  # strings, and characters in each


class Keywords(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and `send`, for editors and type checkers. See docs/api.md."""

    max_tokens: int | None
    stop: str | Iterable[str] | None
    ignore_eos: bool
    raw: bool
    thinking: bool | None
    thinking_budget: int | None
    template_options: Mapping[str, Any] | None
    continue_final_message: bool
    tools: GivenTools | None
    tool_choice: str
    cancel: threading.Event | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: int | None
    seed: int | None
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    choices: Iterable[str] | None
    hide_format: bool
    drafter: str | Proposes
    width: int | None
    isolated: bool
    lookahead_n: int | None
    lookahead_w: int | None
    lookahead_g: int | None
    lookahead_unseeded: bool


@dataclasses.dataclass(frozen=True)
class GenerateOptions(SpeculationOptions, SamplingOptions, PromptOptions):
    max_tokens: int | None = option(None, "the most tokens to generate (default: until the answer ends)")
    stop: Sequence[str] = option((), "end the text before this string; may be repeated")
    ignore_eos: bool = option(False, "treat the model's stop tokens as any other token")
    cancel: threading.Event | None = option(None, "once it is set, the call ends within one pass")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = list(Keywords.__annotations__)
        for name in options:
            if name not in known:
                guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1, 0.8))
                raise OptionError(f"There is no option {name}.{guess} The options are {', '.join(known)}.", option=name)
        return cls(**options)

    def __post_init__(self) -> None:
        PromptOptions.__post_init__(self)
        SamplingOptions.__post_init__(self)
        SpeculationOptions.__post_init__(self)
        checks.store(
            self,
            max_tokens=None if self.max_tokens is None else checks.whole_number("max_tokens", self.max_tokens, 1),
            stop=_checked_stops(self.stop),
            ignore_eos=checks.switch("ignore_eos", self.ignore_eos),
        )
        if self.cancel is not None and not callable(getattr(self.cancel, "is_set", None)):
            raise OptionError(f"cancel must be a threading.Event, not {self.cancel!r}.", option="cancel")
        if self.is_structured and self.must_call:
            raise OptionError(
                f"With tool_choice {self.tool_choice!r} the reply is a call, so {self.structure} cannot hold. "
                "Leave one of them out.",
                option="tool_choice",
            )
        if self.is_structured and (self.stop or self.ignore_eos):
            raise OptionError(
                "Structured output ends where its grammar does, so leave stop and ignore_eos out.",
                option="stop" if self.stop else "ignore_eos",
            )


def _checked_stops(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else (stop,)
    strings = tuple(one for one in stops if isinstance(one, str) and one)
    if len(stops) > _MOST_STOPS or any(len(one) > _LONGEST_STOP for one in strings):
        raise OptionError(
            f"stop may have up to {_MOST_STOPS:,} strings, each of up to {_LONGEST_STOP:,} characters. Give fewer or "
            "shorter ones.",
            option="stop",
        )
    if len(strings) != len(stops):
        raise OptionError(
            f"stop must be a string or a list of strings, none of them empty, not {stop!r:.200}.", option="stop"
        )
    return strings
