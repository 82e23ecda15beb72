"""Converts `litert_lm`'s messages to ours, and back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import litert_lm

from litert_executor.plugin.errors import PluginError, refuse
from litert_executor.text.messages import Messages, checked_messages

_THOUGHT = "thought"  # the channel that our bundles declare


def from_litert_lm(given: Any) -> Messages:
    """Converts one message. Each tool's response in it becomes a message of its own."""
    message = _as_dict(given)
    channels = dict(message.pop("channels", None) or {})
    if _THOUGHT in channels:
        message["reasoning_content"] = channels.pop(_THOUGHT)
    refuse(f"has only the channel {_THOUGHT!r}", **{f"the channel {name!r}": True for name in channels})

    content = message.get("content") or ""
    texts = []
    converted = []
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "tool_response"}:
                converted.append(tool_message(part.get("name", ""), part.get("response"), message.get("tool_call_id")))
            case {"type": "image" | "audio" as kind}:
                refuse("runs text models only", **{f"{kind} content": True})
            case _:
                raise PluginError(f"A message holds {part!r:.80}, which is neither text nor a tool's response.")
    if texts or not converted:
        role = "assistant" if message.get("role") == "model" else message.get("role")
        converted.append(message | {"role": role, "content": "".join(texts)})
    return checked_messages(converted)


def _as_dict(message: Any) -> dict[str, Any]:
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, litert_lm.Contents):
        return {"role": "user", "content": message.to_json()}
    if isinstance(message, litert_lm.Message):
        return dict(message.to_json())
    if isinstance(message, Mapping):
        return dict(message)
    raise PluginError(f"A message is a string, Contents, a Message or a mapping, not {type(message).__name__}.")


def tool_message(name: str, response: Any, call_id: str | None) -> dict[str, Any]:
    """Our message for what a tool returned."""
    text = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False, default=str)
    return {"role": "tool", "name": name, "content": text} | ({"tool_call_id": call_id} if call_id else {})


def to_litert_lm(text: str, calls: Sequence[Mapping[str, Any]] = (), thought: str = "") -> Any:
    """A message of the model's, or one chunk of it."""
    contents = litert_lm.Contents.of(text) if text or not (calls or thought) else None
    return litert_lm.Message.model(
        contents,
        [litert_lm.ToolCall(call["name"], call["arguments"], call["id"]) for call in calls],
        {_THOUGHT: thought} if thought else None,
    )
