"""Turns each form of prompt into token ids."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from litert_executor.drafters.tree import integers
from litert_executor.errors import ContextFullError, Error, OptionError
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tokenizer import Tokenizer
from litert_executor.text.tool_calls import Tools

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_MAX_CHARACTERS_A_TOKEN = 256  # far above any real text's


def encode_prompt(
    prompt: Prompt,
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    *,
    raw: bool,
    context: int,
    tools: Tools | None = None,
) -> list[int]:
    items: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _as_list(prompt)
    has_messages = any(isinstance(item, Mapping) for item in items)
    if tools and (raw or template is None or not has_messages):
        raise OptionError(
            "tools go through the chat template. Give a string or messages, without raw, to a model with one.",
            option="tools",
        )
    if not has_messages:
        return integers(items, "A prompt that is neither a string nor messages", "prompt")
    if isinstance(prompt, str) and (raw or template is None):
        check_size(len(prompt), context)
        return tokenizer.encode(prompt if raw else tokenizer.quote(prompt), add_start=True)
    if raw:
        raise OptionError(
            "raw skips the chat template, which a list of messages needs. Give a string, or leave raw out.",
            option="raw",
        )
    if template is None:
        raise OptionError(
            "This model has no chat template, so it cannot take messages. Give a string or token ids.", option="prompt"
        )

    messages = [_checked_message(index, item) for index, item in enumerate(items)]
    check_size(sum(len(message["content"]) + 1 for message in messages), context)
    try:
        messages, tools = quoted(messages, tokenizer), quoted(tools or None, tokenizer)
    except RecursionError:
        raise OptionError(
            "A message or a tool is nested too deeply, or holds itself. Flatten it.", option="prompt"
        ) from None
    text = template.render(messages, tools)
    if tools and text == _without_tools(template, messages):
        raise OptionError(
            "This model's chat template does not show it any tools. Use a model that was made to call them.",
            option="tools",
        )
    check_size(len(text), context)
    return tokenizer.encode(text, add_start=False)


def encode_sequel(text: str | Sequence[int], tokenizer: Tokenizer, *, raw: bool, context: int) -> list[int]:
    """A text that follows other tokens, so that it gets neither a start token nor a space before it."""
    if not isinstance(text, str):
        return list(text)
    check_size(len(text), context)
    text = text if raw else tokenizer.quote(text)
    lead, whole = (tokenizer.encode(part, add_start=False) for part in ("\n", f"\n{text}"))
    return whole[len(lead) :] if whole[: len(lead)] == lead else tokenizer.encode(text, add_start=False)


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """A copy that shares nothing with the caller's, and can be saved."""
    if not isinstance(messages, list | tuple):
        raise OptionError(f"Messages come in a list, not as {type(messages).__name__}.", option="prompt")
    checked = [_checked_message(index, message) for index, message in enumerate(messages)]
    try:
        return [message if len(message) == 2 else json.loads(json.dumps(message)) for message in checked]
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"A conversation's messages must be plain JSON: {error}.", option="prompt") from None


def check_size(characters: int, context: int) -> None:
    """Refuses a text that is so far beyond the context that tokenizing it would be slow, and in vain."""
    if characters > context * _MAX_CHARACTERS_A_TOKEN:
        raise ContextFullError(
            f"The prompt has {characters:,} characters, but this bundle's context holds {context:,} tokens. "
            "Shorten it.",
            context=context,
        )


def _without_tools(template: ChatTemplate, messages: Sequence[Mapping[str, Any]]) -> str | None:
    try:
        return template.render(messages)
    except Error:  # some templates cannot do without
        return None


def _as_list(prompt: object) -> list[Any]:
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | bytearray | Mapping | set | frozenset):
        with contextlib.suppress(TypeError):  # an array of no dimensions only claims to be iterable
            return list(prompt)
    raise OptionError(
        f"A prompt is a string, a list of messages or a list of token ids, not {type(prompt).__name__}.",
        option="prompt",
    )


def _checked_message(index: int, message: object) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            return {**message, "content": content}
    raise OptionError(
        f"Message {index} needs a role and text content, as in {{'role': 'user', 'content': 'Hello'}}.", option="prompt"
    )


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def quoted(value: Any, tokenizer: Tokenizer) -> Any:
    if isinstance(value, str):
        return tokenizer.quote(value)
    if isinstance(value, Mapping):
        return {quoted(key, tokenizer): quoted(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [quoted(item, tokenizer) for item in value]
    return value
