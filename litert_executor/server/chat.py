"""The route POST /v1/chat/completions."""

from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from litert_executor.engine.results import Piece
from litert_executor.server import images, limits, protocol
from litert_executor.server.generation import Choice, new_call_id
from litert_executor.server.handler import ChoicesHandler, finish_reason
from litert_executor.server.protocol import ROLES, Json, JsonObject, bad_field, expecting
from litert_executor.text.reply_parser import CallDelta


class ResponseFormat(JsonObject):
    type: protocol.FormatType = "text"
    json_schema: protocol.NamedSchema = protocol.NamedSchema()


class ChatFields(protocol.ConversationFields):
    messages: list[Any]  # they stay as they were sent, since a chat template may read any of their fields
    n: int = pydantic.Field(1, ge=1, le=limits.MAX_CHOICES)
    max_tokens: protocol.Limit = None
    max_completion_tokens: protocol.Limit = None
    logprobs: bool = False
    top_logprobs: int = 0
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: protocol.Effort | None = None
    continue_final_message: bool = False
    modalities: Annotated[list[Literal["text"]] | None, pydantic.Field(min_length=1), expecting('["text"]')] = None
    verbosity: protocol.Verbosity = "medium"

    @pydantic.field_validator("messages")
    @classmethod
    def _has_known_parts(cls, messages: list[Any]) -> list[Any]:
        if not messages:
            raise bad_field("messages", "must not be empty")
        for index, message in enumerate(messages):
            _check_message(message, f"messages[{index}]")
        return messages

    @property
    def choice_count(self) -> int:
        return self.n

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        wanted = self.response_format
        schema = protocol.answer_schema(wanted.type, wanted.json_schema.definition, "response_format")
        has_new_limit = "max_completion_tokens" in self.model_fields_set  # which replaces max_tokens
        return self.conversation_options(self.tools, schema, self.reasoning_effort, "reasoning_effort") | {
            "max_tokens": self.max_completion_tokens if has_new_limit else self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "continue_final_message": self.continue_final_message,
        }


def _check_message(message: Any, param: str) -> None:
    if not (isinstance(message, dict) and message.get("role") in ROLES):
        raise bad_field(param, f"must be an object whose role is one of {', '.join(ROLES)}")
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "image_url":
            images.check_url(images.url_of(part), param)
        elif isinstance(part, dict) and part.get("type") != "text":
            raise bad_field(
                param, f"has a part of the type {part.get('type')!r:.40}. Only text and image_url are supported"
            )
    for name in ("audio", "function_call"):
        if message.get(name):
            raise bad_field(f"{param}.{name}", "is not supported")


class ChatHandler(ChoicesHandler[ChatFields]):
    FIELDS = ChatFields
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {
        "max_tokens": "max_completion_tokens",
        "json_schema": "response_format",
        "logprobs": "top_logprobs",
        "thinking": "reasoning_effort",
    }
    PROMPT_FIELD = "messages"
    ID_PREFIX = "chatcmpl-"
    ANSWER_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _make_choices(self) -> list[Choice]:
        fields = self.fields
        has_one_call = not fields.parallel_tool_calls
        return self._generator.start_choices(
            [fields.messages], fields.options(), fields.cache_scope, n=fields.n, has_one_call=has_one_call
        )

    def _parts(self, choice: Choice) -> AsyncGenerator[Json, None]:
        return self._deltas(choice) if self.fields.stream else self._message(choice)

    async def _message(self, choice: Choice) -> AsyncGenerator[Json, None]:
        async with self._pieces(choice) as pieces:
            (piece,) = [piece async for piece in pieces]
        content, calls = choice.content_and_calls(piece, is_streamed=False)
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if calls:
            message["content"] = content or None
            message["tool_calls"] = [_tool_call(call) for call in calls]
        yield self._part(choice, piece, is_last=True) | {"message": message}

    async def _deltas(self, choice: Choice) -> AsyncGenerator[Json, None]:
        opening = {"role": "assistant", "content": ""}
        yield {"index": choice.index, "delta": opening, "logprobs": None, "finish_reason": None}
        async with self._pieces(choice) as pieces:
            async for piece in pieces:
                content, calls = choice.content_and_calls(piece, is_streamed=True)
                tool_calls = [{"index": call.number} | _tool_call(call) for call in calls]
                added = {"content": content, "reasoning_content": piece.reasoning, "tool_calls": tool_calls}
                delta = {name: value for name, value in added.items() if value}
                if delta:
                    yield self._part(choice, piece, is_last=False) | {"delta": delta}
        yield self._part(choice, piece, is_last=True) | {"delta": {}}

    def _part(self, choice: Choice, piece: Piece, *, is_last: bool) -> Json:
        """An entry of `choices`, without its message or delta."""
        logprobs = choice.take_logprobs(piece)
        return {
            "index": choice.index,
            "logprobs": None if logprobs is None else {"content": self._logprob_objects(logprobs), "refusal": None},
            "finish_reason": finish_reason(piece.result) if is_last and piece.result else None,
        }


def _tool_call(call: CallDelta) -> Json:
    if not call.is_first:
        return {"function": {"arguments": call.arguments}}
    return {"id": new_call_id(), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
