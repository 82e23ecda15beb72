"""The options of one call. The command line's flags are made from these fields."""

import dataclasses
import difflib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drafters.errors import Error
from drafters.protocol import Drafter
from litert_executor import checks
from litert_executor.checks import option
from litert_executor.decoding.grammar_source import checked_source, schema_text
from litert_executor.decoding.registry import registered_names
from litert_executor.text.tool_calls import Tools, checked_tools

DRAFTERS = ("auto", "none", "context", "lookahead", "mtp")
LOOKAHEAD_OPTIONS = ("lookahead_n", "lookahead_w", "lookahead_g", "lookahead_unseeded")
MOST_ALTERNATIVES = 20
_MOST_LOOKAHEAD = 1024
_LOWEST = {"width": 1, "top_k": 0, "seed": 0, "lookahead_n": 2, "lookahead_w": 1, "lookahead_g": 1}


@dataclasses.dataclass(frozen=True)
class GenerateOptions:
    max_tokens: int = option(128, "the most tokens to generate (default: 128)")
    drafter: str | Drafter = option("auto", "auto, none, context, lookahead, mtp or a registered one (default: auto)")
    width: int | None = option(None, "rows of every decode pass (default: chosen pass by pass)")
    temperature: float = option(0.0, "0 is greedy (default: 0)")
    top_k: int | None = option(None, "with a temperature, sample from the k likeliest tokens; 0 is all of them")
    top_p: float = option(1.0, "with a temperature, sample from the fewest tokens that reach p (default: 1)")
    min_p: float = option(0.0, "with a temperature, leave out tokens under this share of the likeliest (default: 0)")
    repetition_penalty: float = option(1.0, "above 1 weakens tokens of the prompt and the answer (default: 1)")
    presence_penalty: float = option(0.0, "-2 to 2, taken from the logit of each token in the answer (default: 0)")
    frequency_penalty: float = option(0.0, "-2 to 2, likewise for each time that it is there (default: 0)")
    logit_bias: Mapping[int, float] | None = option(
        None, "add X, from -100 to 100, to a token's logit; may be repeated"
    )
    logprobs: int | None = option(None, "with --json, give each token's log-probability and its N likeliest rivals")
    seed: int | None = option(None, "makes sampling repeatable, with any drafter")
    stop: Sequence[str] = option((), "end the text before this string; may be repeated")
    ignore_eos: bool = option(False, "treat the model's stop tokens as any other token")
    raw: bool = option(False, "skip the chat template")
    json_schema: Mapping[str, Any] | str | None = option(None, "hold the text to the JSON schema in this file")
    regex: str | None = option(None, "hold the whole text to this regular expression")
    tools: Tools | None = option(None, "show the model the tools in this JSON file")
    cancel: threading.Event | None = option(None, "once it is set, the call ends within one pass")
    lookahead_n: int | None = option(None, "lookahead's n-gram length, from 2 (default: fits the width)")
    lookahead_w: int | None = option(None, "the columns of lookahead's window (default: fits the width)")
    lookahead_g: int | None = option(None, "the n-grams that lookahead verifies in a pass (default: fits the width)")
    lookahead_unseeded: bool = option(False, "keep the text's own n-grams out of lookahead's pool")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "GenerateOptions":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1, 0.8))
                raise Error(f"There is no option {name}.{guess} The options are {', '.join(known)}.")
        return cls(**options)

    @property
    def is_structured(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": checks.whole_number("max_tokens", self.max_tokens, 1),
            "temperature": checks.real_number("temperature", self.temperature, 0),
            "top_p": checks.real_number("top_p", self.top_p, 0, 1),
            "min_p": checks.real_number("min_p", self.min_p, 0, 1),
            "repetition_penalty": checks.real_number("repetition_penalty", self.repetition_penalty, 0),
            "presence_penalty": checks.real_number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": checks.real_number("frequency_penalty", self.frequency_penalty, -2, 2),
            "logit_bias": None if self.logit_bias is None else _checked_bias(self.logit_bias),
            "logprobs": _checked_alternatives(self.logprobs),
            "json_schema": None if self.json_schema is None else schema_text(self.json_schema),
            "regex": None if self.regex is None else checked_source("regex", self.regex),
            "tools": None if self.tools is None else checked_tools(self.tools),
            "stop": _checked_stops(self.stop),
            "ignore_eos": checks.switch("ignore_eos", self.ignore_eos),
            "raw": checks.switch("raw", self.raw),
            "lookahead_unseeded": checks.switch("lookahead_unseeded", self.lookahead_unseeded),
        }
        for name, low in _LOWEST.items():
            if (value := getattr(self, name)) is not None:
                checked[name] = checks.whole_number(
                    name, value, low, _MOST_LOOKAHEAD if name in LOOKAHEAD_OPTIONS else None
                )
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        _check_drafter(self.drafter)
        if self.repetition_penalty == 0:
            raise Error("repetition_penalty must be above 0. For none, give 1.")
        if self.cancel is not None and not callable(getattr(self.cancel, "is_set", None)):
            raise Error(f"cancel must be a threading.Event, not {self.cancel!r}.")
        if self.json_schema is not None and self.regex is not None:
            raise Error("json_schema and regex cannot both hold. Give one; a schema's strings can have a pattern.")
        if self.is_structured and (self.stop or self.ignore_eos):
            raise Error("Structured output ends where its grammar does, so leave stop and ignore_eos out.")
        if self.drafter != "lookahead" and (idle := [name for name in LOOKAHEAD_OPTIONS if getattr(self, name)]):
            raise Error(f"{idle[0]} is for the drafter 'lookahead'. Choose that drafter, or leave the option out.")


def _checked_bias(bias: object) -> dict[int, float]:
    """JSON has only strings as keys, so an id may be one."""
    if not isinstance(bias, Mapping):
        raise Error(f"logit_bias must map token ids to numbers, not be {bias!r}.")
    ids = (int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in bias)
    return {
        checks.whole_number("A token id in logit_bias", token, 0): checks.real_number("A logit_bias", value, -100, 100)
        for token, value in zip(ids, bias.values(), strict=True)
    }


def _checked_alternatives(count: object) -> int | None:
    if count is None or isinstance(count, bool):
        return 0 if count else None
    return checks.whole_number("logprobs", count, 0, MOST_ALTERNATIVES)


def _checked_stops(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else (stop,)
    strings = tuple(one for one in stops if isinstance(one, str) and one)
    if len(strings) != len(stops):
        raise Error(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return strings


def _check_drafter(drafter: object) -> None:
    if isinstance(drafter, str):
        if drafter not in DRAFTERS and drafter not in (others := registered_names()):
            raise Error(f"There is no drafter {drafter!r}. Use one of {', '.join([*DRAFTERS, *others])}.")
    elif isinstance(drafter, type) or not callable(getattr(drafter, "propose", None)):
        raise Error(f"drafter must be one of {', '.join(DRAFTERS)}, or an object with `propose`, not {drafter!r}.")
