"""Finds a model's form of tool call, from what its chat template writes for one."""

import functools
import os

from litert_executor.errors import OptionError
from litert_executor.text.calls import gemma, mistral
from litert_executor.text.calls.format import CallFormat, call_id, calling_message
from litert_executor.text.calls.json_calls import OBJECT, JsonCalls
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language
from litert_executor.text.tokenizer import Tokenizer

_PROBE = "probe_7f3a"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "."}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "tool", "description": ".", "parameters": _PARAMETERS}}]
# For templates that take calls back only as text. The first whose opening the template names counts, or else the last.
_PHI = JsonCalls(
    "<|tool_call|>", "<|/tool_call|>", is_list=True, is_the_templates=False
)  # only its tokenizer has these
_USUAL = (
    JsonCalls("<|tool_call|>", is_list=True, is_the_templates=False),  # Granite 3
    JsonCalls("<tool_call>", "</tool_call>", is_the_templates=False),
)


def call_format(template: ChatTemplate, language: Language) -> CallFormat:
    stops = tuple(map(language.tokenizer.spelling, language.stop_tokens))
    return _detected(template, stops) or _usual_format(template, language.tokenizer)


def format_for_history(template: ChatTemplate, tokenizer: Tokenizer) -> CallFormat:
    """The form of the calls in an assistant's past messages. Where that cannot be read, it is the most common one."""
    return _detected_if_readable(template) or _usual_format(template, tokenizer)


def _usual_format(template: ChatTemplate, tokenizer: Tokenizer) -> JsonCalls:
    """The form for a template that writes no calls."""
    if tokenizer.has_marker(_PHI.closing):
        return _PHI
    return next((one for one in _USUAL if one.opening in template.source), _USUAL[-1])


@functools.lru_cache(maxsize=8)
def _detected_if_readable(template: ChatTemplate) -> CallFormat | None:
    try:
        return _detected(template, (str(template.variables.get("eos_token", "")),))
    except OptionError:
        return None


@functools.lru_cache(maxsize=8)
def _detected(template: ChatTemplate, stops: tuple[str, ...]) -> CallFormat | None:
    """None if the template writes no calls."""
    if "tool_calls" not in template.source:
        return None
    call = {"id": call_id(0), "name": _PROBE, "arguments": {"a": 1}}
    with_call, with_text = (
        template.render([{"role": "user", "content": "?"}, reply], _TOOLS, opens_reply=False)
        for reply in (calling_message("", [call]), {"role": "assistant", "content": _PROBE})
    )
    if _PROBE not in with_call:
        return None
    before, _, after = with_text.partition(_PROBE)
    written = with_call[len(os.path.commonprefix([before, with_call])) :].removesuffix(after)  # noqa: RUF071
    for stop in filter(None, stops):
        written = written[: written.index(_PROBE)] + written[written.index(_PROBE) :].partition(stop)[0]

    for known in (*gemma.FORMATS, mistral.MistralCalls(mistral.OPENING, has_ids=mistral.ID in written)):
        if known.opening in written and known.read(written[written.index(known.opening) :]):
            return known
    for found in OBJECT.finditer(written):
        calls, length = JsonCalls("").read(written[found.start() :]) or ([], 0)
        if [call.name for call in calls] == [_PROBE]:
            opening, closing = written[: found.start()].strip(), written[found.start() + length :].strip()
            is_list = opening.endswith("[") and closing.startswith("]")
            if is_list:
                opening, closing = opening[:-1].rstrip(), closing[1:].lstrip()
            key = "parameters" if '"parameters"' in written else "arguments"
            return JsonCalls(opening, closing, is_list and bool(opening), key)
    raise OptionError(
        "This model writes its tool calls in a form that cannot be read: neither JSON, nor Mistral's or Gemma's. "
        "Leave tools out.",
        option="tools",
    )
