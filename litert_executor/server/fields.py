"""Reads a request's fields. One that would change the answer and is not supported is refused by its name."""

import json
from collections.abc import Mapping
from typing import Any

from litert_executor.server.errors import ApiError
from litert_executor.server.generation import Generator

_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "stop")
_OUR_OWN = ("min_p", "repetition_penalty", "ignore_eos")  # as other local servers have them
_WITHOUT_EFFECT = {
    *("model", "metadata", "client_metadata", "store", "service_tier"),
    *("prompt_cache_retention", "prompt_cache_options", "prediction"),
}
VERBOSITIES = ("medium", "low", "high")  # a hint, which only OpenAI's own models are trained to follow
_NO_LIMIT = -1  # as vLLM and llama.cpp take it
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_KINDS = {bool: "true or false", str: "a string", list: "an array", dict: "an object", int: "a whole number"}


class Fields:
    """A JSON object from which each field is taken once. A null counts as absent."""

    def __init__(self, given: Mapping[str, Any], path: str = "") -> None:
        self._left, self._path = {name: value for name, value in given.items() if value is not None}, path

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        if name in self._left and kind is not object and type(self._left[name]) is not kind:
            raise self.invalid(name, f"must be {_KINDS[kind]}")
        return self._left.pop(name, default)

    def peek(self, name: str, default: Any) -> Any:
        return self._left.get(name, default)

    def required(self, name: str, kind: type = object) -> Any:
        if name not in self._left:
            raise self.invalid(name, "is required", "missing_required_parameter")
        return self.take(name, kind)

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, {}), f"{self._path}{name}.")

    def one_of(self, name: str, *values: Any) -> Any:
        """Takes a field of which only these values, the default first, are supported."""
        value = self.take(name, default=values[0])
        if value not in values:
            listed = " or ".join(json.dumps(one) for one in values if one is not None)
            raise self.invalid(name, f"must be {listed}, or left out", "unsupported_value")
        return value

    def limit(self, name: str, default: int | None = None) -> Any:
        """Takes a count, and gives None for one that stands for no limit."""
        value = self.take(name, default=default)
        return None if value == _NO_LIMIT else value

    def invalid(self, name: str, fault: str, code: str | None = None) -> ApiError:
        return ApiError(400, f"{self._path}{name} {fault}.", param=self._path + name, code=code)

    def finish(self, *without_effect: str) -> None:
        for name in self._left:
            if name not in (without_effect if self._path else _WITHOUT_EFFECT):
                raise self.invalid(name, "is not supported. Leave it out", "unsupported_parameter")


def sampling_options(fields: Fields) -> dict[str, Any]:
    """As at OpenAI, the temperature is 1 by default, and a seed may be negative."""
    options = {name: value for name in (*_SAMPLING, *_OUR_OWN) if (value := fields.take(name)) is not None}
    if (seed := fields.take("seed", int)) is not None:
        options["seed"] = seed % 2**64 if seed < 0 else seed
    return {"temperature": 1.0, "top_k": fields.limit("top_k")} | options


def thinking_options(fields: Fields, effort: Any, param: str, model: Generator) -> dict[str, Any]:
    """A small model has no levels of effort: "none" switches its thinking off, and any other on if it can think."""
    is_number = type(effort) is int  # Codex sends one for a custom level
    if not is_number and effort not in (None, *_EFFORTS):
        raise ApiError(400, f"{param} must be one of {', '.join(_EFFORTS)}.", param=param)
    thinking = None if effort is None else effort not in ("none", 0)

    variables = dict(fields.take("chat_template_kwargs", dict, {}))
    switch = Fields({"enable_thinking": variables.pop("enable_thinking", None)}, "chat_template_kwargs.")
    enabled = switch.take("enable_thinking", bool)
    if enabled is not None:
        if thinking not in (None, enabled):
            raise switch.invalid("enable_thinking", f"and {param} disagree. Send one of them")
        thinking = enabled

    budget = fields.take("thinking_budget")
    if not model.has_thinking_switch:
        if thinking is False and model.can_think:
            budget = 0  # which closes the thought at once
        thinking = True if thinking and model.can_think else None
    return {"thinking": thinking, "thinking_budget": budget, "template_options": variables}


def format_options(fields: Fields, kind: Any, schema: Any, param: str) -> dict[str, Any]:
    options = {"hide_format": True} if fields.take("hide_format", bool) else {}
    if kind == "json_schema" and isinstance(schema, dict):
        return options | {"json_schema": schema}
    if kind == "json_object":
        return options | {"json_schema": {"type": "object"}}
    if kind == "text":
        return options
    raise ApiError(400, f"{param} must have the type text or json_object, or json_schema and a schema.", param=param)


def tool_options(fields: Fields, tools: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Adds the tools to `options`. A format holds only text, so it has nothing to hold where a call is required."""
    for tool in tools:
        if not (isinstance(tool, dict) and tool.get("type") == "function"):
            kind = tool.get("type") if isinstance(tool, dict) else None
            fault = f"has one of the type {kind!r:.40}, but only functions are supported. Leave that tool out"
            raise fields.invalid("tools", fault, "unsupported_value")
        if isinstance(tool.get("function"), dict) and tool["function"].get("parameters") is None:
            tool["function"]["parameters"] = {"type": "object", "properties": {}}  # as at OpenAI, it then has none
    match fields.take("tool_choice", default="auto"):
        case "auto" | "none" | "required" as choice:
            pass
        case {"type": "function", "function": {"name": str(choice)}} | {"type": "function", "name": str(choice)}:
            if choice in ("auto", "none", "required"):
                raise fields.invalid("tool_choice", f"cannot name a function that is called {choice}. Rename that")
        case _:
            raise fields.invalid("tool_choice", "must be auto, none, required or one function", "unsupported_value")
    return (
        options
        | {"tools": tools, "tool_choice": choice}
        | ({} if choice in ("auto", "none") else {"json_schema": None})
    )
