"""The Responses API's input items, as chat messages."""

import json
from collections.abc import Sequence
from typing import Any

from litert_executor.server import limits
from litert_executor.server.chat import ROLES
from litert_executor.server.errors import ApiError
from litert_executor.server.exchange import Json
from litert_executor.server.response_tools import full_name
from litert_executor.server.store import ResponseStore

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")
_NOT_STORED = "The server keeps only recent responses, and none with store set to false. Send the whole history."


def stored_messages(response_id: str | None, store: ResponseStore) -> list[Json]:
    """The conversation that `previous_response_id` names."""
    if response_id is None:
        return []
    stored = store.messages(response_id)
    if stored is None:
        message = f"There is no response {response_id!r:.60}. {_NOT_STORED}"
        raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
    return json.loads(stored)


def input_items(given: Any, store: ResponseStore) -> list[Any]:
    """`input` as a list, with the stored item in the place of each reference."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise ApiError(400, "input must be a string or an array.", param="input")
    items, referred_bytes = list(given), 0
    for index, item in enumerate(given):
        if not _is_reference(item):
            continue
        stored = store.item(item["id"])
        if stored is None:
            raise ApiError(404, f"There is no item {item['id']!r:.60}. {_NOT_STORED}", param=f"input[{index}]")
        referred_bytes += len(stored)
        if referred_bytes > limits.MOST_BODY_BYTES:
            raise limits.too_large("input", f"{limits.MOST_BODY_BYTES >> 20} MB in the items that it refers to")
        items[index] = json.loads(stored)
    return items


def _is_reference(item: Any) -> bool:
    """A reference need not give its type."""
    if not (isinstance(item, dict) and isinstance(item.get("id"), str)):
        return False
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)


def with_items(history: Sequence[Json], items: Sequence[Any]) -> list[Json]:
    """The history, and then the items. A thought, a text and calls in a row are one message of the assistant's."""
    messages: list[Json] = []

    def assistants(*, unless: str = "") -> Json:
        if not (messages and messages[-1]["role"] == "assistant") or messages[-1].get(unless):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        param = f"input[{index}]"
        match {"type": "message"} | item if isinstance(item, dict) else item:
            case {"type": "message", "role": "assistant", "content": content}:
                assistants(unless="content")["content"] = _text(content, param)
            case {"type": "message", "role": role, "content": content} if role in ROLES:
                messages.append({"role": role, "content": _text(content, param)})
            case {"type": "reasoning"}:
                message = assistants(unless="content")
                thoughts = [message.get("reasoning_content", ""), _text(item.get("content") or [], param)]
                message["reasoning_content"] = "\n".join(filter(None, thoughts))
            case {"type": "function_call", "call_id": str(id_), "name": str(name), "arguments": str(arguments)}:
                function = {"name": full_name(item.get("namespace"), name), "arguments": arguments}
                call = {"id": id_, "type": "function", "function": function}
                assistants().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(id_), "output": output}:
                messages.append({"role": "tool", "tool_call_id": id_, "content": _text(output, param)})
            case _:
                kinds = "message, reasoning, function_call, function_call_output or item_reference"
                raise ApiError(400, f"{param} must be a whole {kinds}.", param=param)
    return [*history, *messages]


def _text(content: Any, param: str) -> str:
    parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
    for part in parts if isinstance(parts, list) else [None]:
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)):
            raise ApiError(400, f"{param} has content other than text, which is not supported.", param=param)
    return "\n".join(part["text"] for part in parts)
