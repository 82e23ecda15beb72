"""Checks chat messages, and brings each of OpenAI's forms to the plain one that templates take."""

import collections
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.chat_template import ChatTemplate

Messages = list[dict[str, Any]]
INSTRUCTIONS = ("system", "developer")  # roles


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """A copy that shares nothing with the caller's, and can be saved."""
    if not isinstance(messages, list | tuple):
        raise OptionError(f"Messages come in a list, not as {type(messages).__name__}.", option="prompt")
    checked = [checked_message(index, message) for index, message in enumerate(messages)]
    try:
        return [message if len(message) == 2 else json.loads(json.dumps(message)) for message in checked]
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"A conversation's messages must be plain JSON: {error}.", option="prompt") from None


def checked_message(index: int, message: object) -> dict[str, Any]:
    """The message with its content as one string."""
    if isinstance(message, Mapping) and isinstance(role := message.get("role"), str):
        content = message.get("content")
        if content is None and role == "assistant" and (message.get("tool_calls") or "content" in message):
            content = ""
        elif isinstance(content, list) and (content or role != "tool") and all(map(_is_text_part, content)):
            content = "\n".join(part["text"] for part in content)
        elif role == "tool" and "content" in message and not isinstance(content, str):
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                content = json.dumps(content, ensure_ascii=False)
        if isinstance(content, str):
            return {**message, "content": content}
    raise OptionError(
        f"Message {index} needs a role and text content, as in {{'role': 'user', 'content': 'Hello'}}.", option="prompt"
    )


def plain_messages(messages: Iterable[Mapping[str, Any]], template: ChatTemplate) -> Messages:
    """Checked messages as templates take them."""
    plain = [_plain(message, template) for message in messages]
    unanswered: collections.deque[Any] = collections.deque()
    for message in plain:
        calls = message.get("tool_calls")
        if message["role"] == "tool" and unanswered:  # some templates need the id, and results come in order
            message.setdefault("tool_call_id", unanswered.popleft())
        elif isinstance(calls, list):
            unanswered = collections.deque(call["id"] for call in calls if isinstance(call, dict) and "id" in call)
    return plain


def _plain(message: Mapping[str, Any], template: ChatTemplate) -> dict[str, Any]:
    # Templates test whether a message has a field, and clients send those that they do not use as null.
    plain = {key: value for key, value in message.items() if value is not None and (value or key != "tool_calls")}
    if plain["role"] == "developer" and "developer" not in template.source:
        plain["role"] = "system"
    if isinstance(plain.get("tool_calls"), list | tuple):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in plain["tool_calls"]]
    return plain


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI gives arguments as JSON text, which a template would quote a second time."""
    match call:
        case {"function": {"name": name, "arguments": str(text)}}:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(arguments := json.loads(text or "{}"), dict):
                    return {**call, "function": {"name": name, "arguments": arguments}}
    return call


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
