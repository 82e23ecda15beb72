"""POST /v1/responses"""

import itertools
import re
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, ClassVar

from litert_executor.engine.results import Piece, Result
from litert_executor.server import limits
from litert_executor.server.errors import ApiError
from litert_executor.server.exchange import Exchange, Json
from litert_executor.server.fields import (
    VERBOSITIES,
    Fields,
    format_options,
    sampling_options,
    thinking_options,
    tool_options,
)
from litert_executor.server.generation import Generation
from litert_executor.server.response_input import input_items, stored_messages, with_items
from litert_executor.server.response_tools import ResponseTools
from litert_executor.text.calls.streaming import CallDelta

_LOGPROBS = "message.output_text.logprobs"
# The others add to items that are never in our output, or encrypt thoughts, which we give in the clear.
_INCLUDED = re.compile(
    rf"{_LOGPROBS}|reasoning\.encrypted_content|message\.input_image\.image_url|\w+_call(_output)?\.[\w.]+"
)
_ECHOED: Json = {"instructions": None, "max_output_tokens": None, "metadata": {}, "temperature": 1.0, "top_p": 1.0}
_ECHOED |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "text": {"format": {"type": "text"}}}
_ECHOED |= {"previous_response_id": None, "truncation": "disabled"}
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

    def _read(self, fields: Fields) -> Generation:
        self._echo = {name: fields.peek(name, default) for name, default in _ECHOED.items()}
        self._output: list[Json] = []
        self._numbers = itertools.count()
        self._stores: bool = fields.take("store", bool, True)
        self._tools = ResponseTools(fields.take("tools", list, []))

        store = self._generator.store
        instructions = fields.take("instructions", str)
        opening = [{"role": "system", "content": instructions}] if instructions else []
        history = stored_messages(fields.take("previous_response_id", str), store)
        items = input_items(fields.take("input", default=[]) if history else fields.required("input"), store)
        messages = with_items(history, items)
        if not messages:
            raise fields.invalid("input", "must not be empty")
        if len(messages) > limits.MOST_MESSAGES:
            raise limits.too_large("input", f"{limits.MOST_MESSAGES:,} messages with those of previous_response_id")

        options = self._options(fields)
        has_one_call = not fields.take("parallel_tool_calls", bool, True)
        drops_oldest = fields.one_of("truncation", "disabled", "auto") == "auto"
        fields.one_of("background", False)
        fields.take("max_tool_calls", int)  # it counts only the calls of OpenAI's built-in tools
        fields.finish()
        generation = self._generator.start(
            opening + messages, options, self._scope, has_one_call=has_one_call, drops_oldest=drops_oldest
        )
        self._history = generation.prompt[len(opening) :]  # as at OpenAI, instructions are not carried over
        return generation

    def _options(self, fields: Fields) -> Json:
        reasoning = fields.inner("reasoning")
        options = sampling_options(fields)
        options |= thinking_options(fields, reasoning.take("effort"), "reasoning.effort", self._generator)
        options["max_tokens"] = fields.limit("max_output_tokens")
        reasoning.finish("summary", "generate_summary", "context", "mode")

        included = fields.take("include", list, [])
        if not all(isinstance(one, str) and _INCLUDED.fullmatch(one) for one in included):
            raise fields.invalid(
                "include", f"has an unknown value. Only {_LOGPROBS} adds anything", "unsupported_value"
            )
        options["logprobs"] = fields.take("top_logprobs", int, 0 if _LOGPROBS in included else None)

        text = fields.inner("text")
        wanted = text.inner("format")
        options |= format_options(fields, wanted.take("type", default="text"), wanted.take("schema"), "text.format")
        wanted.finish("name", "description", "strict")
        text.one_of("verbosity", *VERBOSITIES)
        text.finish()
        return tool_options(fields, self._tools.definitions, options)

    def _names_in(self, given: Json) -> dict[str, str]:
        return super()._names_in(given) | {"prompt": "input"}  # which previous_response_id makes optional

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
        content, calls = self._split(piece)
        for call in [call for call in calls if not call.is_first]:  # it was open before this piece's text
            yield from self._extend_call(call)
        if piece.reasoning:
            yield from self._extend("reasoning", piece.reasoning, [])
        if content or (result and not result.content and not result.tool_calls):
            yield from self._extend("message", content, self._listed(self._new_logprobs(piece) or []))
        for call in [call for call in calls if call.is_first]:
            yield from self._extend_call(call)
        if not result:
            return
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        ends_in_whole_call = self._output[-1]["type"] == "function_call" and not self._is_call_open()
        yield from self._end_item("completed" if ends_in_whole_call else status)
        self._stores = self._stores and self._store()
        yield self._event(status, response=self._response(status) | {"usage": self._usage(result)})

    def _store(self) -> bool:
        messages = with_items(self._history, self._output)
        return self._generator.store.add(f"resp_{self._id}", messages, self._output)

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

    def _extend_call(self, call: CallDelta) -> Iterator[Json]:
        if call.is_first:
            yield from self._end_item("completed")
            item = {"type": "function_call", "call_id": self._call_ids[call.number], "arguments": ""}
            yield self._begin_item("fc", item | self._tools.named(call.name))
        if call.arguments:
            self._output[-1]["arguments"] += call.arguments
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)

    def _is_call_open(self) -> bool:
        return bool(self._calls and self._calls.has_open_call)

    def _begin_item(self, prefix: str, item: Json) -> Json:
        self._output.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"} | item)
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, status: str) -> Iterator[Json]:
        for item in self._output[-1:]:
            item["status"] = status
            if item["type"] == "function_call":
                yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            else:
                (part,) = item["content"]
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
        state = {"status": status, "incomplete_details": cause, "error": None, "output": self._output}
        return head | self._echo | state | {"store": self._stores}

    def _usage(self, result: Result) -> Json:
        usage = super()._usage(result)
        return {name.replace("prompt", "input").replace("completion", "output"): one for name, one in usage.items()}
