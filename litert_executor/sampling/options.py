"""The options that decide which token is drawn."""

import dataclasses
from collections.abc import Mapping

from litert_executor import checks
from litert_executor.checks import option
from litert_executor.errors import OptionError

MOST_ALTERNATIVES = 20


def _parse_logit_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise OptionError(
            f"logit_bias must map token ids to numbers, not be {checks.shown(bias)}.", option="logit_bias"
        )
    parsed = {}
    for key, value in bias.items():
        is_id_as_text = isinstance(key, str) and key.isdecimal() and len(key) < 20  # JSON's keys are strings
        token = checks.whole_number("A token id in logit_bias", int(key) if is_id_as_text else key, 0)
        parsed[token] = checks.real_number("A logit_bias", value, -100, 100)
    return parsed


def _parse_logprobs(count: object) -> int | None:
    """True asks for each token's own log-probability, with no alternatives."""
    if isinstance(count, bool):
        return 0 if count else None
    return checks.whole_number("logprobs", count, 0, MOST_ALTERNATIVES)


@dataclasses.dataclass(frozen=True)
class SamplingOptions(checks.Options):
    temperature: float = option(0.0, "0 is greedy (default: 0)", ge=0)
    top_k: int | None = option(None, "with a temperature, sample from the k likeliest tokens; 0 is all of them", ge=0)
    top_p: float = option(
        1.0, "with a temperature, sample from the fewest tokens that reach p (default: 1)", ge=0, le=1
    )
    min_p: float = option(
        0.0, "with a temperature, leave out tokens under this share of the likeliest (default: 0)", ge=0, le=1
    )
    repetition_penalty: float = option(
        1.0,
        "above 1 weakens tokens of the prompt and the answer (default: 1)",
        gt=0,
        expected="above 0 and a finite number (1 is no penalty)",
    )
    presence_penalty: float = option(
        0.0, "-2 to 2, taken from the logit of each token in the answer (default: 0)", ge=-2, le=2
    )
    frequency_penalty: float = option(0.0, "-2 to 2, likewise for each time that it is there (default: 0)", ge=-2, le=2)
    logit_bias: Mapping[int, float] | None = option(
        None, "add X, from -100 to 100, to a token's logit; may be repeated", parse=_parse_logit_bias
    )
    logprobs: int | None = option(
        None, "with --json, give each token's log-probability and its N likeliest rivals", parse=_parse_logprobs
    )
    seed: int | None = option(None, "makes sampling repeatable, with any drafter", ge=0)
