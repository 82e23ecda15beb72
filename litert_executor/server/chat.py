"""POST /v1/chat/completions"""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, ClassVar

from litert_executor.engine.results import Piece, Result
from litert_executor.server.errors import ApiError
from litert_executor.server.exchange import Exchange, Json, finish_reason
from litert_executor.server.fields import (
    VERBOSITIES,
    Fields,
    format_options,
    sampling_options,
    thinking_options,
    tool_options,
)
from litert_executor.server.generation import Generation
from litert_executor.text.calls.streaming import CallDelta

ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatCompletion(Exchange):
    FIELDS: ClassVar[Mapping[str, str]] = {
        "prompt": "messages",
        "max_tokens": "max_completion_tokens",
        "json_schema": "response_format",
        "logprobs": "top_logprobs",
        "thinking": "reasoning_effort",
        "template_options": "chat_template_kwargs",
    }

    def _read(self, fields: Fields) -> Generation:
        messages = [_message(index, message) for index, message in enumerate(fields.required("messages", list))]
        if not messages:
            raise fields.invalid("messages", "must not be empty")
        options = sampling_options(fields)
        options |= thinking_options(fields, fields.take("reasoning_effort"), "reasoning_effort", self._generator)
        options["max_tokens"] = fields.limit("max_completion_tokens", fields.limit("max_tokens"))
        options["continue_final_message"] = fields.take("continue_final_message", bool, False)
        alternatives = fields.take("top_logprobs", int, 0)
        if fields.take("logprobs", bool, False):
            options["logprobs"] = alternatives
        elif alternatives:
            raise fields.invalid("top_logprobs", "needs logprobs to be true")
        wanted = fields.inner("response_format")
        schema = (named := wanted.inner("json_schema")).take("schema")
        named.finish("name", "description", "strict")
        options |= format_options(fields, wanted.take("type", default="text"), schema, "response_format")
        wanted.finish()
        options = tool_options(fields, fields.take("tools", list, []), options)
        has_one_call = not fields.take("parallel_tool_calls", bool, True)
        fields.one_of("n", 1)
        fields.one_of("modalities", ["text"])
        fields.one_of("verbosity", *VERBOSITIES)
        fields.finish()
        return self._generator.start(messages, options, self._scope, has_one_call=has_one_call)

    def _answer(self, piece: Piece, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.content or (None if result.tool_calls else "")}
        message |= {"refusal": None} | _reasoning(piece)
        if result.tool_calls:
            message["tool_calls"] = list(map(self._call, self._split(piece)[1]))
        choice = {"index": 0, "message": message, "finish_reason": finish_reason(result)} | self._logprobs(piece)
        return self._head("chatcmpl-", "chat.completion") | {"choices": [choice], "usage": self._usage(result)}

    async def events(self) -> AsyncGenerator[Json, None]:
        head = self._head("chatcmpl-", "chat.completion.chunk") | ({"usage": None} if self._streams_usage else {})

        def chunk(delta: Json, **more: Any) -> Json:
            return head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | more]}

        yield chunk({"role": "assistant", "content": ""})
        async with self._reading() as pieces:
            async for piece in pieces:
                content, calls = self._split(piece)
                delta: Json = ({"content": content} if content else {}) | _reasoning(piece)
                if calls:
                    delta["tool_calls"] = [{"index": call.number} | self._call(call) for call in calls]
                if delta:
                    yield chunk(delta, **self._logprobs(piece))
        assert piece.result
        yield chunk({}, finish_reason=finish_reason(piece.result), **self._logprobs(piece))
        if self._streams_usage:
            yield head | {"choices": [], "usage": self._usage(piece.result)}

    def _call(self, call: CallDelta) -> Json:
        if not call.is_first:
            return {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": self._call_ids[call.number], "type": "function", "function": function}

    def _logprobs(self, piece: Piece) -> Json:
        new = self._new_logprobs(piece)
        return {"logprobs": None if new is None else {"content": self._listed(new), "refusal": None}}


def _reasoning(piece: Piece) -> Json:
    return {"reasoning_content": piece.reasoning} if piece.reasoning else {}


def _message(index: int, message: Any) -> Any:
    param = f"messages[{index}]"
    if not (isinstance(message, dict) and message.get("role") in ROLES):
        raise ApiError(400, f"{param} must be an object whose role is one of {', '.join(ROLES)}.", param=param)
    for part in content if isinstance(content := message.get("content"), list) else ():
        if isinstance(part, dict) and part.get("type") != "text":
            raise ApiError(
                400, f"{param} has a part of the type {part.get('type')!r:.40}. Only text is supported.", param=param
            )
    for name in ("audio", "function_call"):
        if message.get(name):
            raise ApiError(400, f"{param}.{name} is not supported.", param=f"{param}.{name}")
    return message
