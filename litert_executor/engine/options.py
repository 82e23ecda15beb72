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

_MOST_STOPS = 1000
_LONGEST_STOP = 1000  # characters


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


def _parse_stop(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    expected = (
        f"a string or a list of up to {_MOST_STOPS:,} strings, none of them empty or over {_LONGEST_STOP:,} characters"
    )
    stops = checks.strings("stop", [given] if isinstance(given, str) else given, expected, _MOST_STOPS)
    if any(len(stop) > _LONGEST_STOP for stop in stops):
        raise checks.invalid("stop", given, expected)
    return stops


def _parse_cancel(event: object) -> object:
    """Any object with `is_set` will do, such as a `multiprocessing.Event`."""
    if not callable(getattr(event, "is_set", None)):
        raise checks.invalid("cancel", event, "a threading.Event")
    return event


@dataclasses.dataclass(frozen=True)
class GenerateOptions(SpeculationOptions, SamplingOptions, PromptOptions):
    """All the options of one call, validated."""

    max_tokens: int | None = option(None, "the most tokens to generate (default: until the answer ends)", ge=1)
    stop: Sequence[str] = option((), "end the text before this string; may be repeated", parse=_parse_stop)
    ignore_eos: bool = option(False, "treat the model's stop tokens as any other token")
    cancel: threading.Event | None = option(None, "once it is set, the call ends within one pass", parse=_parse_cancel)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_structured and (self.stop or self.ignore_eos):
            raise OptionError(
                "Structured output ends where its grammar does, so leave stop and ignore_eos out.",
                option="stop" if self.stop else "ignore_eos",
            )

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """The options from a caller's keyword arguments. An unknown name is an `OptionError`."""
        known = list(Keywords.__annotations__)
        for name in options:
            if name not in known:
                matches = difflib.get_close_matches(name[:100], known, n=1, cutoff=0.8)
                guess = f" Did you mean {matches[0]}?" if matches else ""
                raise OptionError(
                    f"There is no option {name:.100}.{guess} The options are {', '.join(known)}.", option=name
                )
        return cls(**options)
