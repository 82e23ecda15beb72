"""Turns each form of prompt into token ids."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drafters.errors import Error
from drafters.tree import integers
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tokenizer import Tokenizer

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_MAX_CHARACTERS_A_TOKEN = 256  # far above any real text's


def encode_prompt(
    prompt: Prompt, tokenizer: Tokenizer, template: ChatTemplate | None, *, raw: bool, context: int
) -> list[int]:
    if isinstance(prompt, str) and (raw or template is None):
        text, add_start = prompt if raw else tokenizer.quote(prompt), True
    else:
        items = _as_list([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        if not any(isinstance(item, Mapping) for item in items):
            return integers(items, "A prompt that is neither a string nor messages")
        if raw:
            raise Error("raw skips the chat template, which a list of messages needs. Give a string, or leave raw out.")
        if template is None:
            raise Error("This model has no chat template, so it cannot take messages. Give a string or token ids.")
        messages = [_quoted(_checked_message(index, item), tokenizer) for index, item in enumerate(items)]
        text, add_start = template.render(messages), False

    if len(text) > context * _MAX_CHARACTERS_A_TOKEN:  # tokenizing it would be slow, and in vain
        raise Error(
            f"The prompt has {len(text):,} characters, but this bundle's context holds {context:,} tokens. Shorten it."
        )
    return tokenizer.encode(text, add_start=add_start)


def _as_list(prompt: object) -> list[Any]:
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | bytearray | Mapping | set | frozenset):
        with contextlib.suppress(TypeError):  # an array of no dimensions only claims to be iterable
            return list(prompt)
    raise Error(f"A prompt is a string, a list of messages or a list of token ids, not {type(prompt).__name__}.")


def _checked_message(index: int, message: object) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            return {**message, "content": content}
    raise Error(f"Message {index} needs a role and text content, as in {{'role': 'user', 'content': 'Hello'}}.")


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _quoted(value: Any, tokenizer: Tokenizer) -> Any:
    if isinstance(value, str):
        return tokenizer.quote(value)
    if isinstance(value, Mapping):
        return {_quoted(key, tokenizer): _quoted(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_quoted(item, tokenizer) for item in value]
    return value
