"""POST /v1/responses. It is stateless: nothing is stored, so each request brings its whole input."""

import itertools
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, ClassVar

from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece, Result
from litert_executor.server.errors import ApiError
from litert_executor.server.exchange import Exchange, Json, named_calls
from litert_executor.server.fields import Fields, format_options, sampling_options, thinking_options, tool_options
from litert_executor.server.response_input import messages_of

_LOGPROBS = "message.output_text.logprobs"
_INCLUDED = (_LOGPROBS, "reasoning.encrypted_content")  # the second is needless: thoughts are given in the clear
_ECHOED: Json = {"instructions": None, "max_output_tokens": None, "metadata": {}, "temperature": 1.0, "top_p": 1.0}
_ECHOED |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "text": {"format": {"type": "text"}}}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}  # by the type of their item


class ModelResponse(Exchange):
    FIELDS: ClassVar[Mapping[str, str]] = {
        "prompt": "input",
        "max_tokens": "max_output_tokens",
        "json_schema": "text.format",
        "logprobs": "top_logprobs",
        "thinking": "reasoning.effort",
        "template_options": "chat_template_kwargs",
    }
    ENDING: ClassVar[bytes] = b""

    def _read(self, fields: Fields) -> Request:
        self._echo = {name: fields.peek(name, default) for name, default in _ECHOED.items()}
        self._output: list[Json] = []
        self._numbers = itertools.count()
        messages = messages_of(fields.required("input"), fields.take("instructions", str))
        reasoning, text, included = fields.inner("reasoning"), fields.inner("text"), fields.take("include", list, [])
        options = sampling_options(fields) | thinking_options(fields, reasoning.take("effort", str), "reasoning.effort")
        options["max_tokens"] = fields.take("max_output_tokens")
        options["logprobs"] = fields.take("top_logprobs", int, 0 if _LOGPROBS in included else None)
        wanted = text.inner("format")
        options |= format_options(wanted.take("type", default="text"), wanted.take("schema"), "text.format")
        options = tool_options(fields, list(map(_as_chat_tool, fields.take("tools", list, []))), options)
        has_one_call = not fields.take("parallel_tool_calls", bool, True)
        if any(one not in _INCLUDED for one in included):
            raise fields.invalid("include", f"may hold only {' and '.join(_INCLUDED)}", "unsupported_value")
        reasoning.only("summary", "auto")
        text.only("verbosity", "medium")
        fields.only("truncation", "disabled")
        fields.only("background", False)
        wanted.finish("name", "description", "strict")
        for read in (reasoning, text, fields):
            read.finish()
        return self._generator.request(messages, options, has_one_call=has_one_call)

    def _answer(self, piece: Piece, result: Result) -> Json:
        *_, last = self._events_of(piece)
        return last["response"]

    async def events(self) -> AsyncGenerator[Json, None]:
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._response("in_progress"))
        async with self._reading() as pieces:
            async for piece in pieces:
                for event in self._events_of(piece):
                    yield event

    def error_event(self, error: ApiError) -> Json:
        fault = error.body()["error"]
        return fault | {"type": "error", "sequence_number": next(self._numbers), "error": fault}

    def _events_of(self, piece: Piece) -> Iterator[Json]:
        """Adds a piece to the output. Each event must be sent before the next is asked for, as they share its parts."""
        result = piece.result
        if piece.reasoning:
            yield from self._extend("reasoning", piece.reasoning, [])
        if piece.content or (result and not result.content and not result.tool_calls):
            yield from self._extend("message", piece.content, self._listed(self._new_logprobs(piece) or []))
        if not result:
            return
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        yield from self._end_item(status)
        for id_, call in named_calls(result):
            item = {"type": "function_call", "call_id": id_, "name": call["name"], "arguments": ""}
            yield self._begin_item("fc", item)
            yield self._item_event("function_call_arguments.delta", delta=call["arguments"])
            self._output[-1] |= {"arguments": call["arguments"], "status": "completed"}
            yield self._item_event("function_call_arguments.done", **call)
            yield self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])
        yield self._event(status, response=self._response(status) | {"usage": self._usage(result)})

    def _extend(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        is_message = kind == "message"
        if not self._output or self._output[-1]["type"] != kind:
            yield from self._end_item("completed")
            own: Json = {"role": "assistant"} if is_message else {"summary": []}
            yield self._begin_item("msg" if is_message else "rs", {"type": kind, "content": []} | own)
            part: Json = {"type": _PARTS[kind], "text": ""} | (
                {"annotations": [], "logprobs": []} if is_message else {}
            )
            self._output[-1]["content"].append(part)
            yield self._item_event("content_part.added", content_index=0, part=part)
        (part,) = self._output[-1]["content"]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        more = {"logprobs": logprobs} if is_message else {}
        yield self._item_event(f"{part['type']}.delta", content_index=0, delta=text, **more)

    def _begin_item(self, prefix: str, item: Json) -> Json:
        self._output.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"} | item)
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, status: str) -> Iterator[Json]:
        for item in self._output[-1:]:
            (part,), item["status"] = item["content"], status
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **whole)
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_event(self, name: str, /, **content: Any) -> Json:
        return self._event(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **content)

    def _event(self, name: str, /, **content: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **content}

    def _response(self, status: str) -> Json:
        head = self._head("resp_", "response")
        head["created_at"] = head.pop("created")
        cause = {"reason": "max_output_tokens"} if status == "incomplete" else None
        state = {"status": status, "incomplete_details": cause, "error": None, "output": self._output, "store": False}
        return head | self._echo | state

    def _usage(self, result: Result) -> Json:
        usage = super()._usage(result)
        return {name.replace("prompt", "input").replace("completion", "output"): one for name, one in usage.items()}


def _as_chat_tool(tool: Any) -> Any:
    """Chat templates take a function's definition within the tool, where this API has it flat."""
    if not (isinstance(tool, dict) and tool.get("type") == "function"):
        return tool
    function = {name: tool[name] for name in ("name", "description", "parameters") if tool.get(name) is not None}
    return {"type": "function", "function": function}
