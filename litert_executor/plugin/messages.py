"""`litert_lm`'s messages as ours, and back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import litert_lm

from litert_executor.plugin.refusals import PluginError, refuse
from litert_executor.text.messages import Messages, checked_messages

_THOUGHT = "thought"  # the channel that our bundles declare


def from_litert_lm(message: Any) -> Messages:
    """Converts a message. Each tool's response becomes a message of its own."""
    if isinstance(message, str):
        message = {"role": "user", "content": message}
    elif isinstance(message, litert_lm.Contents):
        message = {"role": "user", "content": message.to_json()}
    elif isinstance(message, litert_lm.Message):
        message = message.to_json()
    elif not isinstance(message, Mapping):
        raise PluginError(f"A message is a string, Contents, a Message or a mapping, not {type(message).__name__}.")
    channels = dict(message.get("channels") or {})
    thought = {"reasoning_content": channels.pop(_THOUGHT)} if _THOUGHT in channels else {}
    refuse(f"has only the channel {_THOUGHT!r}", **{f"the channel {name!r}": True for name in channels})
    message = {key: value for key, value in message.items() if key != "channels"} | thought

    content = message.get("content") or ""
    texts, responses = [], []
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "tool_response"}:
                responses.append(tool_message(part.get("name", ""), part.get("response"), message.get("tool_call_id")))
            case {"type": "image" | "audio" as kind}:
                refuse("runs text models only", **{f"{kind} content": True})
            case _:
                raise PluginError(f"A message holds {part!r:.80}, which is neither text nor a tool's response.")
    role = "assistant" if message.get("role") == "model" else message.get("role")
    written = [{**message, "role": role, "content": "".join(texts)}] if texts or not responses else []
    return checked_messages(responses + written)


def tool_message(name: str, response: Any, call_id: str | None) -> dict[str, Any]:
    text = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False, default=str)
    return {"role": "tool", "name": name, "content": text} | ({"tool_call_id": call_id} if call_id else {})


def to_litert_lm(text: str, calls: Sequence[Mapping[str, Any]] = (), thought: str = "") -> Any:
    contents = litert_lm.Contents.of(text) if text or not (calls or thought) else None
    return litert_lm.Message.model(
        contents,
        [litert_lm.ToolCall(call["name"], call["arguments"], call["id"]) for call in calls],
        {_THOUGHT: thought} if thought else None,
    )
