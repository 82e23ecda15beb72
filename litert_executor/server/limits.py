"""Limits on a request's size. A request that passes one is refused before any work that grows with its size."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.requests import Request

from litert_executor.errors import ContextFullError
from litert_executor.server.protocol import ApiError, Json, bad_field
from litert_executor.text.tokenizer import Tokenizer

MAX_BODY_BYTES = 8 << 20
MAX_LARGE_BODIES = 2  # in memory at once. The others wait in their clients.
MAX_MESSAGES = 2048
MAX_TOOLS = 512
MAX_OPEN_CHOICES = 64  # of all requests that run or wait
MAX_CHOICES = MAX_OPEN_CHOICES // 2  # of one request, which so can never keep all other clients out
MAX_ECHOED_TOKENS = 1_000_000  # in one answer, counting each token's alternatives

_BODY_SECONDS = 60
_PAUSE_SECONDS = 10  # between two parts of a body
_SMALL_BODY_BYTES = 1 << 20  # a body that fills the default context is smaller, so it never waits for a slow client
# A body that is declared to be larger waits once this much has come. So a silent client takes no turn.
_LARGE_BODY_START_BYTES = 256 << 10

_MAX_FIELDS = 128
_MAX_DEPTH = 256
_MAX_BRACKETS = 500_000  # each may open an array or an object, which takes 20 times its bytes once it is parsed

_LONG_TEXT_CHARACTERS = 1 << 17  # the tokenizer needs about 100 bytes for each, and holds the GIL
_MAX_CHARACTERS_PER_TOKEN = 32
_SLICE_CHARACTERS = 1 << 15


@dataclasses.dataclass(frozen=True)
class _FieldLimit:
    characters: int
    values: int  # at any depth
    items: int | None = None  # of the field's own array


_MESSAGES = _FieldLimit(MAX_BODY_BYTES, 100_000, MAX_MESSAGES)
_DOCUMENT = _FieldLimit(1 << 20, 100_000)
_SETTING = _FieldLimit(1 << 16, 1024)  # any field that is not listed
_FIELD_LIMITS = {
    "messages": _MESSAGES,
    "input": _MESSAGES,
    "instructions": _MESSAGES,
    "prompt": _FieldLimit(MAX_BODY_BYTES, 300_000),
    "tools": dataclasses.replace(_DOCUMENT, items=MAX_TOOLS),
    "stop": _FieldLimit(1 << 14, 1024, items=256),
    "response_format": _DOCUMENT,
    "text": _DOCUMENT,
    "chat_template_kwargs": _DOCUMENT,
    "logit_bias": _DOCUMENT,
    "prediction": _DOCUMENT,
}


@contextlib.asynccontextmanager
async def reading_body(request: Request, large_bodies: asyncio.Semaphore) -> AsyncIterator[bytearray]:
    """Reads a body in bounded time and memory, and frees it at the end of the block."""
    declared_size = int(request.headers.get("content-length", 0))
    _check_body_size(declared_size)
    waits_after = _LARGE_BODY_START_BYTES if declared_size > _SMALL_BODY_BYTES else _SMALL_BODY_BYTES
    body = bytearray()
    async with contextlib.AsyncExitStack() as held:
        held.callback(body.clear)
        parts = request.stream()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while part := await _next_part(parts):
                    size = len(body) + len(part)
                    _check_body_size(size)
                    if len(body) <= waits_after < size:
                        await held.enter_async_context(large_bodies)
                    body += part
        except TimeoutError:
            fault = f"paused for {_PAUSE_SECONDS} seconds, or took over {_BODY_SECONDS}"
            raise ApiError(408, f"The request {fault}. Send it again.") from None
        yield body


async def _next_part(parts: AsyncIterator[bytes]) -> bytes:
    """Starlette ends a body with an empty part, and gives no other that is empty."""
    async with asyncio.timeout(_PAUSE_SECONDS):
        return await anext(parts, b"")


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The request has over {MAX_BODY_BYTES >> 20} MB. Shorten it.")


def parse_body(body: bytearray) -> Json:
    """Parses a request, and checks the size of each field."""
    if body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        raise ApiError(400, f"The request has over {_MAX_BRACKETS:,} opening brackets. Shorten it.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request is not JSON: {getattr(error, 'msg', type(error).__name__)}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The request must be a JSON object.")
    if len(fields) > _MAX_FIELDS:
        raise ApiError(400, f"The request has {len(fields):,} fields, and the limit is {_MAX_FIELDS}. Leave some out.")
    for name, value in fields.items():
        _check_field(name, value)
    return fields


def too_large(param: str, limit: str) -> ApiError:
    return bad_field(param, f"has over {limit}, which is the limit. Shorten it", "too_large")


def _check_field(name: str, field: object) -> None:
    if len(name) > _SETTING.characters:  # pydantic's error would hold several copies of it
        raise too_large(name, f"{_SETTING.characters:,} characters in its name")
    limit = _FIELD_LIMITS.get(name, _SETTING)
    if limit.items and isinstance(field, list) and len(field) > limit.items:
        raise too_large(name, f"{limit.items:,} items")
    values = 0
    characters = 0
    for depth, level in enumerate(_levels(field)):
        values += sum(len(value) for value in level if isinstance(value, list | dict))
        characters += sum(len(value) for value in level if isinstance(value, str))
        if values > limit.values:
            raise too_large(name, f"{limit.values:,} values")
        if characters > limit.characters:
            raise too_large(name, f"{limit.characters:,} characters")
        if depth > _MAX_DEPTH:
            raise too_large(name, f"{_MAX_DEPTH} levels of nesting")


def check_text(prompt: object, tokenizer: Tokenizer, context: int) -> None:
    """Refuses a long text that is far beyond the context, having tokenized only its start. `prompt` is any JSON."""
    texts = [value for level in _levels(prompt) for value in level if isinstance(value, str)]
    characters = sum(map(len, texts))
    if characters <= _LONG_TEXT_CHARACTERS:
        return
    message = f"The prompt has {characters:,} characters, but the context holds {context:,} tokens. Shorten it."
    if characters > _MAX_CHARACTERS_PER_TOKEN * context:
        raise ContextFullError(message, context=context)
    text = "".join(texts)
    tokens = 0
    for start in range(0, characters, _SLICE_CHARACTERS):
        tokens += len(tokenizer.encode(text[start : start + _SLICE_CHARACTERS], add_start=False))
        if tokens > 4 * context:  # with a margin, as a template may leave out past thoughts
            raise ContextFullError(message, context=context)


def _levels(value: object) -> Iterator[list[Any]]:
    """Walks JSON breadth first: the value, then the keys and values in it, then those in them, and so on."""
    level = [value]
    while level:
        yield level
        children: list[Any] = []
        for parent in level:
            if isinstance(parent, list | dict):
                children += parent
            if isinstance(parent, dict):
                children += parent.values()
        level = children
