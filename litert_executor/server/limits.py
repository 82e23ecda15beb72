"""The most that a request may hold. What passes a limit is refused before any work that grows with it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from litert_executor.errors import ContextFullError
from litert_executor.server.errors import ApiError
from litert_executor.text.tokenizer import Tokenizer

MOST_BODY_BYTES = 8 << 20
MOST_MESSAGES = 2048
MOST_TOOLS = 512
_MOST_FIELDS = 128
_MOST_LEVELS = 256
_MOST_BRACKETS = 500_000  # each may open an array or an object, which takes 20 times its bytes once it is parsed
_LONG_TEXT = 1 << 17  # characters. The tokenizer needs about 100 bytes for each, and holds the GIL.
_MOST_CHARACTERS_A_TOKEN = 32  # of the context
_PIECE = 1 << 15  # characters


@dataclasses.dataclass(frozen=True)
class _Limit:
    characters: int
    values: int  # at any depth
    items: int | None = None  # of the field's own array


_MESSAGES = _Limit(MOST_BODY_BYTES, 100_000, MOST_MESSAGES)
_DOCUMENT = _Limit(1 << 20, 100_000)
_SETTING = _Limit(1 << 16, 1024)
_LIMITS = {
    "messages": _MESSAGES,
    "input": _MESSAGES,
    "instructions": _MESSAGES,
    "prompt": _Limit(MOST_BODY_BYTES, 300_000),
    "tools": dataclasses.replace(_DOCUMENT, items=MOST_TOOLS),
    "stop": _Limit(1 << 14, 1024, items=256),
    **dict.fromkeys(["response_format", "text", "chat_template_kwargs", "logit_bias", "prediction"], _DOCUMENT),
}


def check_body(body: bytes | bytearray) -> None:
    if body.count(b"[") + body.count(b"{") > _MOST_BRACKETS:
        raise ApiError(400, f"The request has over {_MOST_BRACKETS:,} opening brackets. Shorten it.")


def check_fields(given: Mapping[str, Any]) -> None:
    if len(given) > _MOST_FIELDS:
        raise ApiError(400, f"The request has {len(given):,} fields, and the limit is {_MOST_FIELDS}. Leave some out.")
    for name, value in given.items():
        excess = _excess(value, _LIMITS.get(name, _SETTING))
        if excess:
            raise too_large(name, excess)


def too_large(name: str, excess: str) -> ApiError:
    return ApiError(400, f"{name} has over {excess}, which is the limit. Shorten it.", param=name, code="too_large")


def check_text(prompt: object, tokenizer: Tokenizer, context: int) -> None:
    """Refuses a long text that is far beyond the context, having tokenized only its start. `prompt` is any JSON."""
    texts = [value for level in _levels(prompt) for value in level if isinstance(value, str)]
    characters = sum(map(len, texts))
    if characters <= _LONG_TEXT:
        return
    too_long = ContextFullError(
        f"The prompt has {characters:,} characters, but the context holds {context:,} tokens. Shorten it.",
        context=context,
    )
    if characters > _MOST_CHARACTERS_A_TOKEN * context:
        raise too_long
    text = "".join(texts)
    tokens = 0
    for start in range(0, characters, _PIECE):
        tokens += len(tokenizer.encode(text[start : start + _PIECE], add_start=False))
        if tokens > 4 * context:  # with a margin, as a template may leave out past thoughts
            raise too_long


def _excess(field: object, limit: _Limit) -> str | None:
    """The first limit that a field passes, in words."""
    if limit.items and isinstance(field, list) and len(field) > limit.items:
        return f"{limit.items:,} items"
    values = characters = 0
    for depth, level in enumerate(_levels(field)):
        values += sum(len(value) for value in level if isinstance(value, list | dict))
        characters += sum(len(value) for value in level if isinstance(value, str))
        if values > limit.values:
            return f"{limit.values:,} values"
        if characters > limit.characters:
            return f"{limit.characters:,} characters"
        if depth > _MOST_LEVELS:
            return f"{_MOST_LEVELS} levels of nesting"
    return None


def _levels(value: object) -> Iterator[list[Any]]:
    """A JSON value, then the keys and values in it, then those in them, and so on."""
    level = [value]
    while level:
        yield level
        parents, level = level, []
        for parent in parents:
            if isinstance(parent, list | dict):
                level += parent
            if isinstance(parent, dict):
                level += parent.values()
