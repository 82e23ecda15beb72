"""A chat template that is given messages and tools as LiteRT-LM gives them.

There, a message's content is a list of parts, and a tool's result is a part with a `name` and a `response`. Where a
template would lose a text in that form, or print the list, it gets the text as a string.
"""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from litert_executor.text.calls.format import Call, call_id, calling_message, keyword_arguments
from litert_executor.text.chat_template import ChatTemplate, DeclaredCalls
from litert_executor.text.litert_lm import dialect
from litert_executor.text.litert_lm.notations import Notation
from litert_executor.text.messages import Messages, calls_of
from litert_executor.text.thoughts import ThoughtFormat

THOUGHT_CHANNEL = "thought"
_PARTS = "litert_lm_parts"  # the field of a message that `with_parts` adds
_PROBE = "5028371946"
_UNSHOWN = "6193047285"
_QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "."}}, "required": ["a"]}


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What a bundle's metadata says about its chats, beside the template."""

    start: str = ""  # the text of the token that goes before whatever the template writes
    notation: Notation | None = None
    calls: DeclaredCalls = DeclaredCalls()
    thoughts: ThoughtFormat | None = None
    channel: str = THOUGHT_CHANNEL  # the name of the thoughts' channel


def with_parts(message: Mapping[str, Any], parts: list[dict[str, Any]], *, joins: bool = False) -> dict[str, Any]:
    """A message that also holds its content as LiteRT-LM's parts. If it `joins`, they add to a tool's message before.

    The parts are used only while the content is unchanged, so the code that rewrites messages need not know of them.
    """
    return {**message, _PARTS: {"content": message["content"], "parts": parts, "joins": joins}}


class LiteRtLmTemplate(ChatTemplate):
    _compile = staticmethod(dialect.compiled)

    def __init__(self, source: str, variables: Mapping[str, Any], conventions: Conventions) -> None:
        super().__init__(source, variables)
        self.thoughts = conventions.thoughts or self.thoughts
        self.declared_calls = conventions.calls
        self._conventions = conventions
        self._form = _fitted(_InputForm(conventions.notation, conventions.channel), self._try_render)

    def replaced(self, source: str, variables: Mapping[str, Any]) -> Self:
        return type(self)(source, variables, self._conventions)

    def prepared(self, messages: Messages) -> Messages:
        """Gives each result its tool's name, and its value where the content is JSON."""
        prepared = []
        names: dict[str, str] = {}  # of the last reply's calls, by their ids
        unanswered: collections.deque[str] = collections.deque()
        for message in messages:
            if message["role"] == "tool":
                in_order = unanswered.popleft() if unanswered else None
                name = message.get("name") or names.get(str(message.get("tool_call_id")), in_order)
                part = response_part(name, _value_of(message["content"]))
                message = message if _given_parts(message) else with_parts(message, [part], joins=True)
            elif calls_of(message):
                unanswered = collections.deque(call.name for call in calls_of(message))
                names = {
                    str(call.get("id")): name for call, name in zip(message["tool_calls"], unanswered, strict=True)
                }
            prepared.append(message)
        return prepared

    def _text(self, messages: Sequence[Mapping[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
        return self._conventions.start + self._template.render({**variables, **self._form.inputs(messages, tools)})

    def _try_render(self, form: "_InputForm", messages: Messages, tools: Any = None) -> str:
        try:
            return self._template.render({**self.variables, **form.inputs(messages, tools)})
        except Exception:  # a template is a program, and may fail in any way
            return ""


@dataclasses.dataclass(frozen=True)
class _InputForm:
    """The form in which a template is given messages and tools."""

    notation: Notation | None
    channel: str
    string_roles: frozenset[str] = frozenset()  # whose content is a string
    result_types: frozenset[str] = frozenset(["tool_response", "text"])  # of the parts in a tool's message

    def inputs(self, messages: Sequence[Mapping[str, Any]], tools: Any) -> dict[str, Any]:
        inputs: dict[str, Any] = {"messages": self._messages(messages)}
        if tools:
            inputs["tools"] = [self.notation.tool(tool["function"]) for tool in tools] if self.notation else tools
        return inputs

    def _messages(self, messages: Sequence[Mapping[str, Any]]) -> Messages:
        converted: Messages = []
        for message in messages:
            given = _given_parts(message)
            current = {key: value for key, value in message.items() if key != _PARTS}
            current["content"] = self._content(message, given.get("parts"))
            follows_result = bool(converted) and converted[-1]["role"] == current["role"] == "tool"
            if follows_result and given.get("joins") and "tool" not in self.string_roles:
                converted[-1]["content"] += current["content"]
            else:
                converted.append(self._reply(current, has_text=bool(message["content"])))
        return converted

    def _content(self, message: Mapping[str, Any], parts: list[dict[str, Any]] | None) -> Any:
        text = message["content"]
        if message["role"] in self.string_roles or isinstance(text, list):  # a list has images
            return text
        parts = parts or [_text_part(text)]
        if message["role"] != "tool":
            return parts
        if parts[0]["type"] not in self.result_types:
            parts = [_text_part(text) if "text" in self.result_types else response_part(message.get("name"), text)]
        notation = self.notation
        return [_text_part(notation.result(part)) if notation and "response" in part else part for part in parts]

    def _reply(self, message: dict[str, Any], *, has_text: bool) -> dict[str, Any]:
        """A message with its thought in a channel, and its calls in the model type's notation."""
        if "reasoning_content" in message:
            message["channels"] = {self.channel: message["reasoning_content"]}
        calls = calls_of(message)
        if calls and not has_text and "assistant" not in self.string_roles:
            del message["content"]
        if calls and self.notation:
            message["tool_calls"] = [_in_notation(call, self.notation) for call in calls]
        return message


def _fitted(form: _InputForm, render: Callable[..., str]) -> _InputForm:
    """LiteRT-LM's form, changed where the template would not show what it is given."""
    string_roles = {role for role in ("user", "system", "assistant") if not _shows_parts(form, role, render)}
    if "user" in string_roles:  # it was written for transformers
        string_roles |= {"system", "developer", "assistant", "tool"}
    form = dataclasses.replace(form, string_roles=frozenset(string_roles))

    tools = [{"type": "function", "function": {"name": f"f{_PROBE}", "description": ".", "parameters": _PARAMETERS}}]
    as_json = dataclasses.replace(form, notation=None)
    if _PROBE not in render(form, [_QUESTION], tools) and _PROBE in render(as_json, [_QUESTION], tools):
        form = as_json

    calling = calling_message("", [{"id": call_id(0), "name": "f", "arguments": {"a": 1}}])
    with_string = dataclasses.replace(form, string_roles=form.string_roles | {"assistant"})
    if not render(form, [_QUESTION, calling]) and render(with_string, [_QUESTION, calling]):
        form = with_string  # it needs content even beside calls

    result = {"role": "tool", "tool_call_id": call_id(0), "name": "f", "content": _PROBE}
    result_types = frozenset(
        part["type"]
        for part in (response_part("f", _PROBE), _text_part(_PROBE))
        if _PROBE in render(form, [_QUESTION, calling, with_parts(result, [part])])
    )
    if not result_types:
        return dataclasses.replace(form, string_roles=form.string_roles | {"tool"})
    return dataclasses.replace(form, result_types=result_types)


def _shows_parts(form: _InputForm, role: str, render: Callable[..., str]) -> bool:
    probe = with_parts({"role": role, "content": _PROBE}, [_text_part(_PROBE) | {"unshown": _UNSHOWN}])
    messages = {"user": [probe], "system": [probe, _QUESTION], "assistant": [_QUESTION, probe]}[role]
    text = render(form, messages)
    if _UNSHOWN not in text:
        return _PROBE in text
    # It prints the whole list. That is a mistake if it would print a string as it is.
    text = render(dataclasses.replace(form, string_roles=frozenset([role])), messages)
    return _PROBE not in text.replace(f'"{_PROBE}"', "")


def response_part(name: str | None, response: Any) -> dict[str, Any]:
    return {**({"name": name} if name else {}), "response": response, "type": "tool_response"}


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _given_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """What `with_parts` has added, if it still stands for the message's content."""
    given = message.get(_PARTS)
    return given if isinstance(given, Mapping) and given.get("content") == message["content"] else {}


def _in_notation(call: Call, notation: Notation) -> dict[str, Any]:
    arguments = {key: notation.value(value) for key, value in keyword_arguments(call).items()}
    return {"type": "function", "function": {"name": call.name, **({"arguments": arguments} if arguments else {})}}


def _value_of(content: str) -> Any:
    """What a tool returned, from its message's content. Text that only looks like a number, as 1.10, stays text."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(content)
        written = json.dumps(value, allow_nan=False)
        if isinstance(value, dict | list) or (written == content and not isinstance(value, str)):
            return value
    return content
