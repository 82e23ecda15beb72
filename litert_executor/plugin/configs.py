"""Translates `litert_lm`'s config objects into our options and logits processors."""

import collections
import dataclasses
from typing import Any

import litert_lm
import numpy as np
from numpy.typing import NDArray

from litert_executor import checks
from litert_executor.plugin.errors import PluginError, PluginValueError, check_types, refuse
from litert_executor.sampling.processors import with_repetition_penalty
from litert_executor.text.tools import Tools, tool_names

_SAMPLER_DEFAULTS = {"top_k": 1, "top_p": 0.95, "temperature": 1.0, "seed": 0}  # LiteRT-LM's
_MAX_PENALTY = 1e6


@dataclasses.dataclass(frozen=True)
class MessageConfigs:
    """The keyword arguments of `send_message`."""

    repetition_penalty_config: Any = None
    no_repeat_ngram_config: Any = None
    suppress_tokens_config: Any = None
    max_output_tokens: int | None = None
    thinking_config: Any = None
    response_format: Any = None
    tool_choice: Any = None
    continue_final_message: bool = False  # not in litert_lm

    def check(self) -> None:
        check_types(
            repetition_penalty_config=(self.repetition_penalty_config, litert_lm.RepetitionPenaltyConfig),
            no_repeat_ngram_config=(self.no_repeat_ngram_config, litert_lm.NoRepeatNgramConfig),
            suppress_tokens_config=(self.suppress_tokens_config, litert_lm.SuppressTokensConfig),
            thinking_config=(self.thinking_config, litert_lm.ThinkingConfig),
            response_format=(self.response_format, litert_lm.ResponseFormat),
        )

    @property
    def suppressed_tokens(self) -> list[int]:
        config = self.suppress_tokens_config
        return list(config.suppress_tokens or ()) if config else []

    def new_processors(self) -> list["Penalties"]:
        """The logits processors for one reply."""
        settings = (self.repetition_penalty_config, self.no_repeat_ngram_config, self.suppressed_tokens)
        return [Penalties(*settings)] if any(settings) else []


class Penalties:
    """`litert_lm`'s penalties, as a `LogitsProcessor`. Unlike ours they count only the reply, or only its end."""

    def __init__(self, repetition_config: Any, ngram_config: Any, suppressed: list[int]) -> None:
        """Either config may be None."""
        self._repetition_config = repetition_config
        self._ngram_config = ngram_config
        self._suppressed = suppressed
        self._reply: list[int] = []
        if repetition_config:
            for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
                checks.real_number(name, getattr(repetition_config, name) or 0, -_MAX_PENALTY, _MAX_PENALTY)

    def apply(self, logits: NDArray[np.float32]) -> None:
        if self._repetition_config:
            self._penalize_repetition(logits, self._repetition_config)
        if self._ngram_config and self._ngram_config.no_repeat_ngram_size:
            logits[self._tokens_repeating_an_ngram(self._ngram_config)] = -np.inf
        logits[self._suppressed] = -np.inf

    def advance(self, token: int) -> None:
        self._reply.append(token)

    def _penalize_repetition(self, logits: NDArray[np.float32], config: Any) -> None:
        counts = collections.Counter(self._window(config))
        tokens = np.array(list(counts), np.intp)
        offsets = (config.presence_penalty or 0) + (config.frequency_penalty or 0) * np.array(list(counts.values()))
        logits[tokens] = with_repetition_penalty(logits[tokens], config.repetition_penalty or 1) - offsets

    def _tokens_repeating_an_ngram(self, config: Any) -> list[int]:
        window = self._window(config)
        prefix_length = config.no_repeat_ngram_size - 1
        prefix = window[len(window) - prefix_length :]
        return [window[end] for end in range(prefix_length, len(window)) if window[end - prefix_length : end] == prefix]

    def _window(self, config: Any) -> list[int]:
        return self._reply[-config.window_size :] if config.window_size else self._reply


def sampling_options(config: Any, stored: Any) -> dict[str, Any]:
    """The options for a `SamplerConfig`, or else for the metadata's `stored` sampler_params.

    As in LiteRT-LM, a config without a `top_k` is greedy.
    """
    check_types(sampler_config=(config, litert_lm.SamplerConfig))
    if config is None:
        if stored.type == stored.GREEDY or stored.k <= 1 or stored.temperature <= 0:
            return {}
        top_p = stored.p if stored.p and stored.type != stored.TOP_K else 1.0
        return {"top_k": stored.k, "top_p": top_p, "temperature": stored.temperature, "seed": stored.seed}
    options = _SAMPLER_DEFAULTS | {key: value for key, value in dataclasses.asdict(config).items() if value is not None}
    is_greedy = options["top_k"] == 1 or not options["temperature"]
    return {} if is_greedy else options


def speculates(config: Any, is_enabled: bool | None, *, default: bool) -> bool:
    """Whether to draft. As in LiteRT-LM, the config's mode overrides the switch, and either overrides the default."""
    check_types(speculative_decoding_config=(config, litert_lm.SpeculativeDecodingConfig))
    if config is not None:
        refuse("accepts only drafts that leave the text as it is", lenience=config.lenience)
        if config.mode is not None:
            return config.mode != litert_lm.SpeculativeDecodingMode.OFF
    return default if is_enabled is None else is_enabled


def format_options(response_format: Any) -> dict[str, Any]:
    """The options for a `ResponseFormat`. They hide it from the model, so that the prompt is LiteRT-LM's."""
    types = litert_lm.ResponseFormat.Type
    if response_format is None or response_format.type == types.NONE:
        return {}
    if response_format.type not in (types.REGEX, types.JSON_OBJECT):
        raise PluginError(
            f"There is no response_format of type {response_format.type!r}. Use ResponseFormat.json or .regex."
        )
    option = "regex" if response_format.type == types.REGEX else "json_schema"
    return {option: response_format.schema_or_pattern, "hide_format": True}


def tool_options(choice: Any, tools: Tools) -> dict[str, Any]:
    """The options for a `tool_choice`, in a conversation with these tools."""
    match choice:
        case None:
            return {}
        case "auto" | "none" | "required":
            return {"tool_choice": choice}
        case {"type": "function"}:
            return {"tool_choice": _tool_name(choice, tools)}
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = {_tool_name(tool, tools) for tool in allowed}
            return {"tool_choice": mode, "tools": [tool for tool in tools if tool["function"]["name"] in names]}
    raise PluginValueError(
        f'tool_choice must be "auto", "none", "required", or a mapping whose type is "function" or "allowed_tools", '
        f"not {choice!r:.80}."
    )


def _tool_name(reference: Any, tools: Tools) -> str:
    match reference:
        case {"function": {"name": name}} if name in tool_names(tools):
            return str(name)
    known = ", ".join(tool_names(tools)) or "it has none"
    raise PluginError(f"tool_choice has {reference!r:.80}, which names none of the conversation's tools: {known}.")
