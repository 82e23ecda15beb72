"""The options that decide which token is drawn."""

import dataclasses
from collections.abc import Mapping

from litert_executor import checks
from litert_executor.checks import option
from litert_executor.errors import OptionError

MOST_ALTERNATIVES = 20


@dataclasses.dataclass(frozen=True)
class SamplingOptions:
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

    def __post_init__(self) -> None:
        checks.store(
            self,
            temperature=checks.real_number("temperature", self.temperature, 0),
            top_k=None if self.top_k is None else checks.whole_number("top_k", self.top_k, 0),
            top_p=checks.real_number("top_p", self.top_p, 0, 1),
            min_p=checks.real_number("min_p", self.min_p, 0, 1),
            repetition_penalty=checks.real_number("repetition_penalty", self.repetition_penalty, 0),
            presence_penalty=checks.real_number("presence_penalty", self.presence_penalty, -2, 2),
            frequency_penalty=checks.real_number("frequency_penalty", self.frequency_penalty, -2, 2),
            logit_bias=None if self.logit_bias is None else _checked_bias(self.logit_bias),
            logprobs=_checked_alternatives(self.logprobs),
            seed=None if self.seed is None else checks.whole_number("seed", self.seed, 0),
        )
        if self.repetition_penalty == 0:
            raise OptionError("repetition_penalty must be above 0. For none, give 1.", option="repetition_penalty")


def _checked_bias(bias: object) -> dict[int, float]:
    """Validates `logit_bias`. JSON has only strings as keys, so an id may be one."""
    if not isinstance(bias, Mapping):
        raise OptionError(f"logit_bias must map token ids to numbers, not be {bias!r:.200}.", option="logit_bias")
    ids = (int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in bias)
    return {
        checks.whole_number("A token id in logit_bias", token, 0): checks.real_number("A logit_bias", value, -100, 100)
        for token, value in zip(ids, bias.values(), strict=True)
    }


def _checked_alternatives(count: object) -> int | None:
    if count is None or isinstance(count, bool):
        return 0 if count else None
    return checks.whole_number("logprobs", count, 0, MOST_ALTERNATIVES)
