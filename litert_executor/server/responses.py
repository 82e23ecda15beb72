"""The route POST /v1/responses: its input items as chat messages, and the reply as output items and events."""

import itertools
import json
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from litert_executor.engine.results import Piece, Result
from litert_executor.server import images, limits, protocol
from litert_executor.server.generation import Choice, new_call_id
from litert_executor.server.handler import Handler
from litert_executor.server.protocol import ROLES, ApiError, Json, JsonObject, bad_field, expecting
from litert_executor.server.sharing import ChatPrompt
from litert_executor.server.store import ResponseStore
from litert_executor.text.reply_parser import CallDelta

_LOGPROBS = "message.output_text.logprobs"
# The others add to items that are never in our output, or encrypt thoughts, which we give in the clear.
_INCLUDABLE = (
    rf"^({_LOGPROBS}|reasoning\.encrypted_content|message\.input_image\.image_url|\w+_call(_output)?\.[\w.]+)$"
)
# The fields that a response repeats from its request, with their defaults.
_REPEATED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "temperature": 1.0,
    "top_p": 1.0,
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
    "text": {"format": {"type": "text"}},
    "previous_response_id": None,
    "truncation": "disabled",
}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
_NOT_STORED = "The server keeps only recent responses, and none with store set to false. Send the whole history."


class Reasoning(JsonObject):
    NO_EFFECT = ("summary", "generate_summary", "context", "mode")
    effort: protocol.Effort | None = None


class TextFormat(protocol.NamedSchema):
    type: protocol.FormatType = "text"


class Text(JsonObject):
    format: TextFormat = TextFormat()
    verbosity: protocol.Verbosity = "medium"


class ResponseFields(protocol.ConversationFields):
    input: Annotated[str | list[Any] | None, expecting("a string or an array")] = None
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["disabled", "auto"] = "disabled"
    max_output_tokens: protocol.Limit = None
    top_logprobs: int | None = None
    include: Annotated[
        list[Annotated[str, pydantic.Field(pattern=_INCLUDABLE)]],
        expecting(f"an array of known values, of which only {_LOGPROBS} adds anything"),
    ] = pydantic.Field(default_factory=list)
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    background: Annotated[Literal[False], expecting("false, or left out")] = False
    max_tool_calls: int | None = None  # it counts only the calls of OpenAI's built-in tools

    def options(self, tools: Sequence[Any]) -> Json:
        schema = protocol.answer_schema(self.text.format.type, self.text.format.definition, "text.format")
        logprobs = self.top_logprobs
        if logprobs is None and _LOGPROBS in self.include:
            logprobs = 0
        options = self.conversation_options(tools, schema, self.reasoning.effort, "reasoning.effort")
        return options | {"max_tokens": self.max_output_tokens, "logprobs": logprobs}


class ResponseHandler(Handler[ResponseFields]):
    """Builds a response's `output` piece by piece. An answer that is not streamed is the last event's response."""

    FIELDS = ResponseFields
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {
        "max_tokens": "max_output_tokens",
        "json_schema": "text.format",
        "logprobs": "top_logprobs",
        "thinking": "reasoning.effort",
    }
    PROMPT_FIELD = "input"
    END_OF_STREAM = b""

    def _make_choices(self) -> list[Choice]:
        fields = self.fields
        self._output: list[Json] = []
        self._sequence_numbers = itertools.count()
        self._is_stored = fields.store
        self._tools = _FlatTools(fields.tools)
        opening = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
        self._choice = self._generator.start(
            opening + _input_messages(fields, self._generator.store),
            fields.options(self._tools.definitions),
            fields.cache_scope,
            has_one_call=not fields.parallel_tool_calls,
            drops_oldest=fields.truncation == "auto",
        )
        assert isinstance(self._choice.prompt, ChatPrompt)
        self._history = self._choice.prompt.messages[len(opening) :]  # as at OpenAI, instructions are not carried over
        return [self._choice]

    async def answer(self) -> Json:
        events = [event async for event in self.events()]
        return events[-1]["response"]

    async def events(self) -> AsyncGenerator[Json, None]:
        """Each event must be sent before the next is asked for, as they share the parts of the output."""
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._response("in_progress"))
        async with self._pieces(self._choice) as pieces:
            async for piece in pieces:
                for event in self._add_piece(piece):
                    yield event

    def error_event(self, error: ApiError) -> Json:
        details = error.details()
        return details | {"type": "error", "sequence_number": next(self._sequence_numbers), "error": details}

    def _add_piece(self, piece: Piece) -> Iterator[Json]:
        content, calls = self._choice.content_and_calls(piece, is_streamed=self.fields.stream)
        for call in calls:
            if not call.is_first:  # it was open before this piece's text
                yield from self._add_call(call)
        if piece.reasoning:
            yield from self._add_text("reasoning", piece.reasoning)
        is_empty_reply = piece.result and not piece.result.content and not piece.result.tool_calls
        if content or is_empty_reply:
            logprobs = self._choice.take_logprobs(piece)
            yield from self._add_text("message", content, logprobs=self._logprob_objects(logprobs) if logprobs else [])
        for call in calls:
            if call.is_first:
                yield from self._add_call(call)
        if piece.result:
            yield from self._finish(piece.result)

    def _finish(self, result: Result) -> Iterator[Json]:
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        has_open_call = self._choice.calls and self._choice.calls.has_open_call
        ends_in_whole_call = self._output[-1]["type"] == "function_call" and not has_open_call
        yield from self._end_item("completed" if ends_in_whole_call else status)
        if self._is_stored:
            messages = [*images.with_data_urls(self._history), *_as_messages(self._output)]
            self._is_stored = self._generator.store.add(f"resp_{self._id}", messages, self._output)
        usage = {
            name.replace("prompt", "input").replace("completion", "output"): value
            for name, value in self._usage().items()
        }
        yield self._event(status, response=self._response(status) | {"usage": usage})

    def _add_text(self, item_type: str, text: str, **more: list[Json]) -> Iterator[Json]:
        """Adds text to a "message" or "reasoning" item. `more` has the other lists that grow with it."""
        if not self._output or self._output[-1]["type"] != item_type:
            yield from self._begin_text_item(item_type)
        (part,) = self._output[-1]["content"]
        part["text"] += text
        for name, values in more.items():
            part[name] += values
        yield self._item_event(f"{part['type']}.delta", content_index=0, delta=text, **more)

    def _begin_text_item(self, item_type: str) -> Iterator[Json]:
        if item_type == "message":
            yield from self._begin_item("msg", {"type": "message", "content": [], "role": "assistant"})
            part: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            yield from self._begin_item("rs", {"type": "reasoning", "content": [], "summary": []})
            part = {"type": "reasoning_text", "text": ""}
        self._output[-1]["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _add_call(self, call: CallDelta) -> Iterator[Json]:
        if call.is_first:
            item = {"type": "function_call", "call_id": new_call_id(), "arguments": ""}
            yield from self._begin_item("fc", item | self._tools.client_names(call.name))
        if call.arguments:
            self._output[-1]["arguments"] += call.arguments
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)

    def _begin_item(self, id_prefix: str, item: Json) -> Iterator[Json]:
        if self._output:
            yield from self._end_item("completed")
        self._output.append({"id": f"{id_prefix}_{secrets.token_hex(12)}", "status": "in_progress"} | item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, status: str) -> Iterator[Json]:
        item = self._output[-1]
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
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **content}

    def _response(self, status: str) -> Json:
        response = self._header("resp_", "response")
        response["created_at"] = response.pop("created")
        for name, default in _REPEATED_FIELDS.items():
            response[name] = default if self._body.get(name) is None else self._body[name]
        return response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "error": None,
            "output": self._output,
            "store": self._is_stored,
        }


class _FlatTools:
    """This route's tools, as the flat list of functions that chat templates take.

    The model sees a function of a namespace under both names joined. Codex puts each MCP server's tools in one.
    """

    def __init__(self, tools: Sequence[Any]) -> None:
        self.definitions: list[Any] = []
        self._namespaced: dict[str, dict[str, str]] = {}
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    for index, member in enumerate(members):  # the first one carries the namespace's description
                        self._add(member, namespace, tool.get("description") if index == 0 else None)
                case _:
                    self._add(tool)
        if len(self.definitions) > limits.MAX_TOOLS:
            raise limits.too_large("tools", f"{limits.MAX_TOOLS} functions")

    def client_names(self, name: str) -> dict[str, str]:
        """The fields by which a call names the function that the model knows as `name`."""
        return self._namespaced.get(name, {"name": name})

    def _add(self, tool: Any, namespace: str | None = None, namespace_description: object = None) -> None:
        if not (isinstance(tool, dict) and tool.get("type") == "function"):
            self.definitions.append(tool)  # to be refused as in a chat
            return
        function = {field: tool[field] for field in _FUNCTION_FIELDS if tool.get(field) is not None}
        if namespace and isinstance(function.get("name"), str):
            name = _full_name(namespace, function["name"])
            if namespace_description:
                function["description"] = f"{namespace_description}\n{function.get('description', '')}".strip()
            self._namespaced[name] = {"namespace": namespace, "name": function["name"]}
            function["name"] = name
        self.definitions.append({"type": "function", "function": function})


def _full_name(namespace: object, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _input_messages(fields: ResponseFields, store: ResponseStore) -> list[Json]:
    """The conversation that `previous_response_id` names, and then `input`."""
    messages: list[Json] = []
    if fields.previous_response_id is not None:
        stored = store.messages(fields.previous_response_id)
        if stored is None:
            message = f"There is no response {fields.previous_response_id!r:.60}. {_NOT_STORED}"
            raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
        messages = json.loads(stored)
    elif fields.input is None:
        raise bad_field("input", "is required", "missing_required_parameter")

    if isinstance(fields.input, str):
        messages.append({"role": "user", "content": fields.input})
    else:
        messages += _as_messages(_resolve_references(fields.input or [], store))
    if not messages:
        raise bad_field("input", "must not be empty")
    if len(messages) > limits.MAX_MESSAGES:
        raise limits.too_large("input", f"{limits.MAX_MESSAGES:,} messages with those of previous_response_id")
    return messages


def _resolve_references(items: Sequence[Any], store: ResponseStore) -> list[Any]:
    """The items, with the stored item in the place of each reference."""
    resolved = list(items)
    referred_bytes = 0
    for index, item in enumerate(items):
        if not _is_reference(item):
            continue
        stored = store.item(item["id"])
        if stored is None:
            raise ApiError(404, f"There is no item {item['id']!r:.60}. {_NOT_STORED}", param=f"input[{index}]")
        referred_bytes += len(stored)
        if referred_bytes > limits.MAX_BODY_BYTES:
            raise limits.too_large("input", f"{limits.MAX_BODY_BYTES >> 20} MB in the items that it refers to")
        resolved[index] = json.loads(stored)
    return resolved


def _is_reference(item: Any) -> bool:
    """A reference need not give its type."""
    if not (isinstance(item, dict) and isinstance(item.get("id"), str)):
        return False
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)


def _as_messages(items: Sequence[Any]) -> list[Json]:
    """Converts items to chat messages. A thought, a text and calls in a row become one message of the assistant's."""
    messages: list[Json] = []

    def assistant_message(*, must_lack_text: bool) -> Json:
        is_open = messages and messages[-1]["role"] == "assistant"
        if not is_open or (must_lack_text and messages[-1]["content"]):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        param = f"input[{index}]"
        typed_item = {"type": "message", **item} if isinstance(item, dict) else item
        match typed_item:
            case {"type": "message", "role": "assistant", "content": content}:
                assistant_message(must_lack_text=True)["content"] = _text_of(content, param)
            case {"type": "message", "role": role, "content": content} if role in ROLES:
                messages.append({"role": role, "content": _content_of(content, param)})
            case {"type": "reasoning"}:
                message = assistant_message(must_lack_text=True)
                thoughts = [message.get("reasoning_content", ""), _text_of(item.get("content") or [], param)]
                message["reasoning_content"] = "\n".join(filter(None, thoughts))
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                function = {"name": _full_name(item.get("namespace"), name), "arguments": arguments}
                call = {"id": call_id, "type": "function", "function": function}
                assistant_message(must_lack_text=False).setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _text_of(output, param)})
            case _:
                item_types = "message, reasoning, function_call, function_call_output or item_reference"
                raise bad_field(param, f"must be a whole {item_types}")
    return messages


def _content_of(content: Any, param: str) -> str | list[Json]:
    """A text or, if there are images, parts in the form of Chat Completions."""
    if not (isinstance(content, list) and any(map(_is_image_part, content))):
        return _text_of(content, param)
    for part in filter(_is_image_part, content):
        images.check_url(images.url_of(part), param)
    return [
        {"type": "image_url", "image_url": images.url_of(part)}
        if _is_image_part(part)
        else {"type": "text", "text": _text_of([part], param)}
        for part in content
    ]


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image"


def _text_of(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(map(_is_text_part, content))):
        raise bad_field(param, "has content other than text, which is not supported")
    return "\n".join(part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)
