"""Checks chat messages, and brings each of OpenAI's forms to the plain one that templates take."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.calls.detection import usual_format
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.thoughts import Phase, ThoughtSplitter
from litert_executor.text.tokenizer import Tokenizer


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


def for_template(
    messages: Iterable[Mapping[str, Any]], template: ChatTemplate, tokenizer: Tokenizer, *, has_tools: bool
) -> list[dict[str, Any]]:
    """Checked messages as the template takes them, with the text of special tokens quoted."""
    plain, unanswered = [_plain(message, template, tokenizer) for message in messages], list[Any]()
    for message in plain:
        if message["role"] == "tool" and unanswered:  # some templates need the id, and results come in order
            message.setdefault("tool_call_id", unanswered.pop(0))
        elif isinstance(calls := message.get("tool_calls"), list) and all(isinstance(one, dict) for one in calls):
            unanswered = [call["id"] for call in calls if "id" in call]
            if has_tools and "tool_calls" not in template.source:  # or the model would see results without calls
                functions = [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]
                message["content"] += usual_format(template).written(functions)
    return plain


def _plain(message: Mapping[str, Any], template: ChatTemplate, tokenizer: Tokenizer) -> dict[str, Any]:
    # Templates test whether a message has a field, and clients send those that they do not use as null.
    plain = {key: value for key, value in message.items() if value is not None and (value or key != "tool_calls")}
    if plain["role"] == "developer" and "developer" not in template.source:
        plain["role"] = "system"
    if isinstance(plain.get("tool_calls"), list | tuple):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in plain["tool_calls"]]
    plain, content, markers = quoted(plain, tokenizer), plain["content"], template.thoughts

    # An assistant's thought keeps its markers, or the template could not tell it from the answer.
    if markers and plain["role"] == "assistant" and tokenizer.quote(markers.closing) != markers.closing:
        thought, answer = (splitter := ThoughtSplitter(markers, Phase.START)).add(content, is_last=True)
        closing = markers.closing * (splitter.phase is Phase.ANSWER)
        thought, answer = tokenizer.quote(thought), tokenizer.quote(answer)
        if splitter.has_thought and closing and "reasoning_content" in template.source:
            plain |= {"reasoning_content": thought.strip(), "content": answer.lstrip()}
        elif splitter.has_thought:
            plain["content"] = markers.opening + thought + closing + answer
    return plain


def quoted(value: Any, tokenizer: Tokenizer) -> Any:
    """A copy of any JSON in which the text of special tokens stays text."""
    if isinstance(value, str):
        return tokenizer.quote(value)
    if isinstance(value, Mapping):
        return {quoted(key, tokenizer): quoted(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [quoted(item, tokenizer) for item in value]
    return value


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
