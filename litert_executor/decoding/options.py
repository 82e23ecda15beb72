"""The options of one call. The command line's flags are made from these fields."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drafters.errors import Error
from drafters.protocol import Drafter
from litert_executor import checks
from litert_executor.checks import option

DRAFTERS = ("auto", "none", "context", "lookahead", "mtp")
LOOKAHEAD_OPTIONS = ("lookahead_n", "lookahead_w", "lookahead_g", "lookahead_unseeded")
_LOWEST = {"width": 1, "top_k": 0, "seed": 0, "lookahead_n": 2, "lookahead_w": 1, "lookahead_g": 1}


@dataclasses.dataclass(frozen=True)
class GenerateOptions:
    max_tokens: int = option(128, "the most tokens to generate (default: 128)")
    drafter: str | Drafter = option("auto", "auto, none, context, lookahead or mtp (default: auto)")
    width: int | None = option(None, "rows of every decode pass (default: chosen pass by pass)")
    temperature: float = option(0.0, "0 is greedy (default: 0)")
    top_k: int | None = option(None, "with a temperature, sample from the k likeliest tokens; 0 is all of them")
    top_p: float = option(1.0, "with a temperature, sample from the fewest tokens that reach p (default: 1)")
    seed: int | None = option(None, "makes sampling repeatable, with any drafter")
    stop: Sequence[str] = option((), "end the text before this string; may be repeated")
    ignore_eos: bool = option(False, "treat the model's stop tokens as any other token")
    raw: bool = option(False, "skip the chat template")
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

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": checks.whole_number("max_tokens", self.max_tokens, 1),
            "temperature": checks.real_number("temperature", self.temperature, 0),
            "top_p": checks.real_number("top_p", self.top_p, 0, 1),
            "stop": _checked_stops(self.stop),
            "ignore_eos": checks.switch("ignore_eos", self.ignore_eos),
            "raw": checks.switch("raw", self.raw),
            "lookahead_unseeded": checks.switch("lookahead_unseeded", self.lookahead_unseeded),
        }
        for name, low in _LOWEST.items():
            if (value := getattr(self, name)) is not None:
                checked[name] = checks.whole_number(name, value, low)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        _check_drafter(self.drafter)
        if self.drafter != "lookahead" and (idle := [name for name in LOOKAHEAD_OPTIONS if getattr(self, name)]):
            raise Error(f"{idle[0]} is for the drafter 'lookahead'. Choose that drafter, or leave the option out.")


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
        if drafter not in DRAFTERS:
            raise Error(f"This release has no drafter {drafter!r}. Use one of {', '.join(DRAFTERS)}.")
    elif isinstance(drafter, type) or not callable(getattr(drafter, "propose", None)):
        raise Error(f"drafter must be one of {', '.join(DRAFTERS)}, or an object with `propose`, not {drafter!r}.")
