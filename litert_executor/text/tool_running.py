"""Runs the tool calls of a reply, with arguments of the types that the functions' annotations name."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.messages import Messages
from litert_executor.text.tools import GivenTools, arguments_adapter

Calls = Sequence[Mapping[str, Any]]


def run_tools(tools: GivenTools, calls: Calls) -> Messages:
    """Runs `result.tool_calls` in order, and returns the messages with their results, to send next.

    If pydantic refuses a call's arguments, the model is told why. An exception from a tool is yours to handle.
    """
    functions = _functions(tools, calls)
    for function in filter(inspect.iscoroutinefunction, functions):
        raise OptionError(f"The tool {function.__name__} is async. Use `await arun_tools`.", option="tools")
    return [_message(call, _called(function, call)) for function, call in zip(functions, calls, strict=True)]


async def arun_tools(tools: GivenTools, calls: Calls) -> Messages:
    """As `run_tools`, for tools of which some are async. The others run on the event loop."""
    messages = []
    for function, call in zip(_functions(tools, calls), calls, strict=True):
        result = _called(function, call)
        messages.append(_message(call, await result if inspect.isawaitable(result) else result))
    return messages


def _functions(tools: GivenTools, calls: Calls) -> list[Callable[..., Any]]:
    """The function for each call. All are found before any runs."""
    if not (isinstance(calls, list | tuple) and all(_is_call(call) for call in calls)):
        raise OptionError("calls must be the `tool_calls` of a result.", option="calls")
    if not isinstance(tools, list | tuple):
        raise OptionError(f"tools must be a list of functions, not {type(tools).__name__}.", option="tools")
    by_name = {tool.__name__: tool for tool in tools if inspect.isroutine(tool)}
    for call in calls:
        if call["name"] not in by_name:
            raise OptionError(f"No function among the tools is called {call['name']}. Add it.", option="tools")
    return [by_name[call["name"]] for call in calls]


def _is_call(call: object) -> bool:
    return isinstance(call, Mapping) and call.keys() >= {"id", "name", "arguments"}


def _called(function: Callable[..., Any], call: Mapping[str, Any]) -> Any:
    import pydantic  # slow to import

    try:
        arguments = arguments_adapter(function).validate_json(json.dumps(call["arguments"]))
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        return f"The tool was not run, since its arguments are not valid. {'; '.join(faults)}"
    return function(**arguments)


def _message(call: Mapping[str, Any], result: Any) -> dict[str, Any]:
    import pydantic_core

    def listed(value: Any) -> Any:
        if hasattr(value, "tolist"):  # an array or a tensor
            return value.tolist()
        if inspect.iscoroutine(value):
            value.close()
        fix = "Use `await arun_tools`" if inspect.isawaitable(value) else "Return text, plain data or a pydantic model"
        raise OptionError(
            f"The tool {call['name']} returned a {type(value).__name__}, which JSON cannot hold. {fix}.", option="tools"
        )

    plain = pydantic_core.to_jsonable_python(result, fallback=listed, bytes_mode="base64")
    content = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": content}
