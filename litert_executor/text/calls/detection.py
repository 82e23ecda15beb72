"""Finds a model's form of tool call, from what its chat template writes for one."""

import dataclasses
import functools
import os

from litert_executor.errors import OptionError
from litert_executor.text.calls import gemma, mistral, python_calls, xml_calls
from litert_executor.text.calls.format import CallFormat, call_id, calling_message
from litert_executor.text.calls.json_calls import HERMES, OBJECT, JsonCalls
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language
from litert_executor.text.tokenizer import Tokenizer

_PROBE = "probe_7f3a"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "."}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "tool", "description": ".", "parameters": _PARAMETERS}}]
# Guesses, for templates that take calls back only as text.
_PHI = JsonCalls("<|tool_call|>", "<|/tool_call|>", is_list=True, is_from_template=False)
_GRANITE_3 = JsonCalls("<|tool_call|>", is_list=True, is_from_template=False)
_HERMES = dataclasses.replace(HERMES, is_from_template=False)
_LFM = dataclasses.replace(python_calls.LFM, is_from_template=False)


def call_format(template: ChatTemplate, language: Language) -> CallFormat:
    """The form in which the model writes its calls. Raises if the template writes them in an unknown form."""
    stops = tuple(map(language.tokenizer.spelling, language.stop_tokens))
    return _detected(template, stops) or _guessed_format(template, language.tokenizer)


def format_for_history(template: ChatTemplate, tokenizer: Tokenizer) -> CallFormat:
    """The form of the calls in an assistant's past messages. Where that is unknown, it is guessed."""
    return _detected_if_readable(template) or _guessed_format(template, tokenizer)


def _guessed_format(template: ChatTemplate, tokenizer: Tokenizer) -> CallFormat:
    """The form for a template that writes no calls."""
    if tokenizer.has_marker(_LFM.opening):  # the first templates of LFM2 and LFM2.5 do not mention it
        return _LFM
    if tokenizer.has_marker(_PHI.closing):  # only Phi's tokenizer has that marker, and its template has none
        return _PHI
    return _GRANITE_3 if _GRANITE_3.opening in template.source else _HERMES


@functools.lru_cache(maxsize=8)
def _detected_if_readable(template: ChatTemplate) -> CallFormat | None:
    try:
        return _detected(template, (str(template.variables.get("eos_token", "")),))
    except OptionError:
        return None


@functools.lru_cache(maxsize=8)
def _detected(template: ChatTemplate, stops: tuple[str, ...]) -> CallFormat | None:
    """The form of the calls that the template writes, or that the bundle declares. None if neither shows one."""
    declared = template.declared_calls
    if declared.unsupported:
        raise OptionError(
            f"This bundle's metadata has a {declared.unsupported} for its tool calls that we cannot follow. "
            "Leave tools out, or convert its checkpoint.",
            option="tools",
        )
    written = _written_call(template, stops) if "tool_calls" in template.source else ""
    if declared.form and _reads(declared.form, written):
        return declared.form
    if declared.form and (declared.is_binding or not written):
        return dataclasses.replace(declared.form, is_from_template=False)
    if not written:
        return None
    known_forms = (
        gemma.GEMMA_4,
        gemma.FUNCTION_GEMMA,
        mistral.MistralCalls(mistral.OPENING, has_ids=mistral.ID in written),
        python_calls.LFM,
        python_calls.TOOL_CODE,
        xml_calls.QwenCalls.like(written),
        xml_calls.MINICPM,
    )
    for known in known_forms:
        if _reads(known, written):
            return known
    for found in OBJECT.finditer(written):
        calls, length = JsonCalls("").read(written[found.start() :]) or ([], 0)
        if [call.name for call in calls] == [_PROBE]:
            key = "parameters" if '"parameters"' in written else "arguments"
            return _json_format(written[: found.start()].strip(), written[found.start() + length :].strip(), key)
    if declared.form:
        return dataclasses.replace(declared.form, is_from_template=False)
    raise OptionError(
        "This model writes its tool calls in a form that cannot be read: neither JSON, nor that of Gemma, LFM, "
        "MiniCPM5, Mistral or Qwen3.5. Leave tools out.",
        option="tools",
    )


def _reads(form: CallFormat, written: str) -> bool:
    return bool(form.opening and form.opening in written and form.read(written[written.index(form.opening) :]))


def _written_call(template: ChatTemplate, stops: tuple[str, ...]) -> str:
    """What the template writes for one call, without the markup of its turn, or "" if it leaves the call out."""
    question = {"role": "user", "content": "?"}
    call = {"id": call_id(0), "name": _PROBE, "arguments": {"a": 1}}
    with_call = template.render([question, calling_message("", [call])], _TOOLS, opens_reply=False)
    with_text = template.render([question, {"role": "assistant", "content": _PROBE}], _TOOLS, opens_reply=False)
    if _PROBE not in with_call:
        return ""
    before, _, after = with_text.partition(_PROBE)
    written = with_call.removeprefix(os.path.commonprefix([before, with_call])).removesuffix(after)  # noqa: RUF071
    opening, name, rest = written.partition(_PROBE)
    for stop in filter(None, stops):
        rest = rest.partition(stop)[0]
    return opening + name + rest


def _json_format(before: str, after: str, arguments_key: str) -> JsonCalls:
    """The form that has these texts around a call's JSON object."""
    if before.endswith("[") and after.startswith("]"):
        opening = before[:-1].rstrip()
        return JsonCalls(opening, after[1:].lstrip(), is_list=bool(opening), arguments_key=arguments_key)
    return JsonCalls(before, after, arguments_key=arguments_key)
