"""Converts `litert_lm`'s messages to ours, and back."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import litert_lm

from litert_executor.plugin.errors import PluginError, PluginTypeError, refuse
from litert_executor.text.image_parts import is_image_part
from litert_executor.text.litert_lm.template import with_parts
from litert_executor.text.messages import Messages, checked_messages


def from_litert_lm(given: Any, channel: str, *, is_preface: bool = False) -> Messages:
    """Converts one message. Each tool's response in it becomes a message of its own. `channel` has the thoughts."""
    message = _as_dict(given)
    try:  # LiteRT-LM 0.20 sorts the keys of a message that is sent
        message = json.loads(json.dumps(message, default=str))
        message = message if is_preface else json.loads(json.dumps(message, sort_keys=True))
    except (TypeError, ValueError, RecursionError) as error:
        raise PluginError(f"A message must be plain JSON: {error}.") from None
    channels = dict(message.pop("channels", None) or {})
    if channel in channels:
        message["reasoning_content"] = channels.pop(channel)
    refuse(f"has only the channel {channel!r}", **{f"the channel {name!r}": True for name in channels})

    content = message.get("content") or ""
    texts = []
    shown: list[dict[str, Any]] = []  # the texts and the images, in order
    converted: Messages = []
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
                earlier = shown.pop()["text"] if shown and "text" in shown[-1] else ""
                shown.append({"type": "text", "text": earlier + text})
            case {"type": "tool_response"} | {"response": _}:
                converted.append(_tool_message(part, message.get("tool_call_id"), joins=bool(converted)))
            case {"type": "image"}:
                shown.append({"type": "image", "image": _image_in(part)})
            case {"type": "audio"}:
                refuse("takes no audio", **{"audio content": True})
            case _:
                raise PluginError(f"A message holds {part!r:.80}, which is no text, image or tool's response.")
    if any(map(is_image_part, shown)):
        converted.append(message | {"content": shown})
    elif texts or not converted:
        role = "assistant" if message.get("role") == "model" else message.get("role")
        joined = message | {"role": role, "content": "".join(texts)}
        parts = [{"type": "text", "text": text} for text in texts]
        converted.append(with_parts(joined, parts) if len(parts) > 1 or role == "tool" else joined)
    return checked_messages(converted)


def _image_in(part: Mapping[str, Any]) -> Any:
    try:
        return base64.b64decode(part["blob"]) if "blob" in part else part["path"]
    except (KeyError, TypeError, ValueError):
        raise PluginError("An image needs a path, or a blob in base64.") from None


def _as_dict(message: Any) -> dict[str, Any]:
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, litert_lm.Contents):
        return {"role": "user", "content": message.to_json()}
    if isinstance(message, litert_lm.Message):
        return dict(message.to_json())
    if isinstance(message, Mapping):
        return dict(message)
    raise PluginTypeError(f"A message is a string, Contents, a Message or a mapping, not {type(message).__name__}.")


def _tool_message(part: Mapping[str, Any], call_id: str | None, *, joins: bool) -> dict[str, Any]:
    """Our message for what a tool returned."""
    response = part.get("response")
    text = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False)
    message = {"role": "tool", "name": part.get("name", ""), "content": text}
    message |= {"tool_call_id": call_id} if call_id else {}
    return with_parts(message, [{**part, "type": "tool_response", "response": response}], joins=joins)


def to_litert_lm(text: str, calls: Sequence[Mapping[str, Any]] = (), channels: Mapping[str, str] | None = None) -> Any:
    """A message of the model's, or one chunk of it."""
    channels = {name: content for name, content in (channels or {}).items() if content}
    contents = litert_lm.Contents.of(text) if text or not (calls or channels) else None
    return litert_lm.Message.model(
        contents,
        [litert_lm.ToolCall(call["name"], call["arguments"], call["id"]) for call in calls],
        channels or None,
    )
