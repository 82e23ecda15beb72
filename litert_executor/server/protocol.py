"""OpenAI's wire format: its errors, and pydantic models of the request fields that several routes share.

The models check each field's type, and refuse an unknown field by its name. `GenerateOptions` checks the ranges.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError
from starlette.responses import Response

from litert_executor import errors

Json = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")

_MAX_MESSAGE_CHARACTERS = 600
_MAX_PARAM_CHARACTERS = 80
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_OPTION_NAME = re.compile(r"\b(?:[a-z]+(?:_[a-z]+)+|logprobs)\b")  # only names that are not also plain words
# For each of pydantic's error types: the fault in JSON's terms, and OpenAI's error code.
_FAULTS = {
    "missing": ("is required", "missing_required_parameter"),
    "extra_forbidden": ("is not supported. Leave it out", "unsupported_parameter"),
    "bool_type": ("must be true or false", None),
    "int_type": ("must be a whole number", None),
    "float_type": ("must be a number", None),
    "string_type": ("must be a string", None),
    "string_unicode": ("is not valid Unicode", None),
    "list_type": ("must be an array", None),
    "dict_type": ("must be an object", None),
    "model_type": ("must be an object", None),
}
_TOOL_MODES = ("auto", "none", "required")
_NO_LIMIT = -1  # as in vLLM and llama.cpp


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON response in ASCII, since an error may quote half of a surrogate pair from the request."""
    return Response(json.dumps(content), status, headers, "application/json")


class ApiError(Exception):
    """An error to send to the client. `message` and `param` may quote the request, so both are shortened."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        if param and len(param) > _MAX_PARAM_CHARACTERS:
            short_param = _shortened(param, _MAX_PARAM_CHARACTERS)
            message = message.replace(param, short_param)
            param = short_param
        super().__init__(_shortened(message, _MAX_MESSAGE_CHARACTERS))
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def from_library(cls, error: errors.Error, field_names: Mapping[str, str]) -> Self:
        """Translates one of the library's errors. `field_names` has the field that the client sent for each option."""
        message = _shortened(str(error), _MAX_MESSAGE_CHARACTERS)
        if isinstance(error, errors.ContextFullError):
            return cls(400, message, param=field_names["prompt"], code="context_length_exceeded")
        if isinstance(error, errors.OptionError):
            message = _OPTION_NAME.sub(lambda name: field_names.get(name[0], name[0]), message)
            return cls(400, message, param=field_names.get(error.option or ""))
        return cls(500 if isinstance(error, errors.AcceleratorError) else 400, message)

    def without_traceback(self) -> "ApiError":
        return ApiError(self.status, str(self), param=self.param, code=self.code)

    def details(self) -> Json:
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"message": str(self), "type": error_type, "param": self.param, "code": self.code}

    def response(self) -> Response:
        return json_response({"error": self.details()}, self.status, _ERROR_HEADERS.get(self.status))


def bad_field(param: str, fault: str, code: str | None = None) -> ApiError:
    """A 400 whose message is the field's name and then its fault, such as "must not be empty"."""
    return ApiError(400, f"{param} {fault}.", param=param, code=code)


def _shortened(text: str, limit: int) -> str:
    """Cuts out the middle of a long text, because a message starts with the cause and ends with the fix."""
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


class JsonObject(pydantic.BaseModel, strict=True, extra="forbid"):
    """An object in a request."""

    NO_EFFECT: ClassVar[tuple[str, ...]] = ()  # fields that take any value and change no answer. The manual lists them.

    @classmethod
    def validated(cls, given: Json) -> Self:
        """Raises an `ApiError` that names the first bad field."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise _refusal(error.errors(include_url=False)[0]) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_unused(cls, given: Any) -> Any:
        """Clients send the fields that they do not use as null."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in cls.NO_EFFECT}


def _refusal(error: ErrorDetails) -> ApiError:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    fault, code = _FAULTS.get(error["type"], (error["msg"].replace("Input should", "must"), "unsupported_value"))
    if not path:
        return ApiError(400, f"The request {fault}.", code=code)
    return bad_field(path.removeprefix("."), fault, code)


def expecting(description: str) -> pydantic.WrapValidator:
    """Reports any fault in a field as "must be DESCRIPTION". pydantic would report one for each member of a union."""

    def validate(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise PydanticCustomError("unexpected", "must be {description}", {"description": description}) from None

    return pydantic.WrapValidator(validate)


_EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Codex sends a number for a custom level.
Effort = Annotated[_EffortName | int, expecting(f"one of {', '.join(get_args(_EffortName))}")]
Verbosity = Literal["low", "medium", "high"]  # a hint that only OpenAI's own models are trained to follow
Limit = Annotated[int | None, pydantic.AfterValidator(lambda count: None if count == _NO_LIMIT else count)]
FormatType = Literal["text", "json_object", "json_schema"]


class StreamOptions(JsonObject):
    NO_EFFECT = ("include_obfuscation", "reasoning_summary_delivery")
    include_usage: bool = False


class NamedSchema(JsonObject):
    NO_EFFECT = ("name", "description", "strict")
    definition: Json | None = pydantic.Field(default=None, alias="schema")  # pydantic's models have a method `schema`


class SamplingFields(JsonObject):
    """The fields that are options of `generate` under the same names."""

    temperature: float = 1.0  # OpenAI's default
    top_p: float | None = None
    top_k: Limit = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    seed: int | None = None
    stop: Annotated[str | list[str] | None, expecting("a string or an array of strings")] = None
    ignore_eos: bool = False

    @pydantic.field_validator("seed")
    @classmethod
    def _unsigned(cls, seed: int) -> int:
        """OpenAI takes a negative seed, and the sampler does not."""
        return seed % 2**64 if seed < 0 else seed

    def sampling_options(self) -> Json:
        return {name: value for name, value in self if name in SamplingFields.model_fields and value is not None}


class RequestFields(SamplingFields):
    """The fields that every route takes."""

    NO_EFFECT = (
        "model",
        "metadata",
        "client_metadata",
        "service_tier",
        "prompt_cache_retention",
        "prompt_cache_options",
        "prediction",
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    store: Any = None  # it has an effect only on a response
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @property
    def cache_scope(self) -> list[Any]:
        """Two requests share cached tokens only if this is equal."""
        return [self.user, self.safety_identifier, self.prompt_cache_key]

    @property
    def choice_count(self) -> int:
        """How many answers the request asks for."""
        return 1


class TemplateVariables(pydantic.BaseModel, strict=True, extra="allow"):
    enable_thinking: bool | None = None


class ConversationFields(RequestFields):
    """The fields of the two routes that use the chat template."""

    tools: list[Any] = []
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None
    hide_format: bool = False
    chat_template_kwargs: TemplateVariables = TemplateVariables()

    @pydantic.field_validator("tool_choice", mode="before")
    @classmethod
    def _mode_or_function_name(cls, choice: Any) -> str:
        if choice in _TOOL_MODES:
            return choice
        match choice:
            case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                if name in _TOOL_MODES:
                    raise bad_field("tool_choice", f"cannot name a function that is called {name}. Rename that")
                return name
        raise bad_field("tool_choice", "must be auto, none, required or one function", "unsupported_value")

    def conversation_options(
        self, tools: Sequence[Any], schema: Json | None, effort: Effort | None, effort_field: str
    ) -> Json:
        """The options of `generate`. The arguments are what each of the two routes has in a form of its own."""
        may_reply_in_text = self.tool_choice in ("auto", "none")
        return self.sampling_options() | {
            "tools": [_function_tool(tool) for tool in tools],
            "tool_choice": self.tool_choice,
            "json_schema": schema if may_reply_in_text else None,  # a format constrains only text
            "hide_format": self.hide_format,
            "thinking": self._thinking(effort, effort_field),
            "thinking_budget": self.thinking_budget,
            "template_options": self.chat_template_kwargs.model_extra,
        }

    def _thinking(self, effort: Effort | None, effort_field: str) -> bool | None:
        """A small model has no levels of effort, so "none" switches thinking off, and any other effort on."""
        is_enabled = self.chat_template_kwargs.enable_thinking
        if effort is None:
            return is_enabled
        thinking = effort not in ("none", 0)
        if is_enabled not in (None, thinking):
            raise bad_field("chat_template_kwargs.enable_thinking", f"and {effort_field} disagree. Send one of them")
        return thinking


def answer_schema(format_type: FormatType, schema: Json | None, param: str) -> Json | None:
    """The JSON schema that a response format asks for. Plain text has none."""
    if (format_type == "json_schema") != (schema is not None):
        raise bad_field(param, "must have the type text or json_object and no schema, or json_schema and a schema")
    return {"type": "object"} if format_type == "json_object" else schema


def _function_tool(tool: Any) -> Json:
    """Refuses any other kind of tool. A tool stays a dict, since the prompt keeps the order of its keys."""
    tool_type = tool.get("type") if isinstance(tool, dict) else None
    if tool_type != "function":
        fault = f"has one of the type {tool_type!r:.40}, but only functions are supported. Leave that tool out"
        raise bad_field("tools", fault, "unsupported_value")
    function = tool.get("function")
    if isinstance(function, dict) and function.get("parameters") is None:
        function["parameters"] = {"type": "object", "properties": {}}  # as at OpenAI, it then takes no arguments
    return tool
