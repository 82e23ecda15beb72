"""Finds a model's form of tool call, from what its chat template writes for one."""

import functools
import os

from litert_executor.errors import OptionError
from litert_executor.text.calls import gemma, mistral
from litert_executor.text.calls.format import CallFormat, call_id, calling_message
from litert_executor.text.calls.json_calls import OBJECT, JsonCalls
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language

_PROBE = "probe_7f3a"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "."}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "tool", "description": ".", "parameters": _PARAMETERS}}]
# For templates that take calls back only as text. The first whose opening the template names counts, or else the last.
_USUAL = (
    JsonCalls("<|tool_call|>", is_list=True, is_the_templates=False),  # Granite 3
    JsonCalls("<tool_call>", "</tool_call>", is_the_templates=False),
)


def call_format(template: ChatTemplate, language: Language) -> CallFormat:
    return _detected(template, tuple(map(language.tokenizer.spelling, language.stop_tokens)))


def usual_format(template: ChatTemplate) -> JsonCalls:
    """The form for a template that writes no calls."""
    return next((one for one in _USUAL if one.opening in template.source), _USUAL[-1])


@functools.lru_cache(maxsize=8)
def _detected(template: ChatTemplate, stops: tuple[str, ...]) -> CallFormat:
    call = {"id": call_id(0), "name": _PROBE, "arguments": {"a": 1}}
    with_call, with_text = (
        template.render([{"role": "user", "content": "?"}, reply], _TOOLS, opens_reply=False)
        for reply in (calling_message("", [call]), {"role": "assistant", "content": _PROBE})
    )
    if _PROBE not in with_call:
        return usual_format(template)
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
