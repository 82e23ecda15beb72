"""The Responses API's input items, as chat messages."""

from typing import Any

from litert_executor.server.chat import ROLES
from litert_executor.server.errors import ApiError
from litert_executor.server.exchange import Json

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")


def messages_of(items: Any, instructions: str | None) -> list[Json]:
    """A thought, a text and calls that follow one another are one message of the assistant's."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not (isinstance(items, list) and items):
        raise ApiError(400, "input must be a string, or an array that is not empty.", param="input")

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
                assistants(unless="content")["reasoning_content"] = _text(item.get("content") or [], param)
            case {"type": "function_call", "call_id": str(id_), "name": str(name), "arguments": str(arguments)}:
                call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
                assistants().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(id_), "output": output}:
                messages.append({"role": "tool", "tool_call_id": id_, "content": _text(output, param)})
            case _:
                raise ApiError(
                    400,
                    f"{param} must be a whole message, reasoning, function_call or function_call_output. "
                    "This server stores no items.",
                    param=param,
                )
    return messages


def _text(content: Any, param: str) -> str:
    parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
    for part in parts if isinstance(parts, list) else [None]:
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)):
            raise ApiError(400, f"{param} has content other than text, which is not supported.", param=param)
    return "\n".join(part["text"] for part in parts)
