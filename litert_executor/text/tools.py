"""Tools: their definitions, from OpenAI's form or from typed Python functions, and running the calls of a reply."""

import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from litert_executor.errors import OptionError, first_line
from litert_executor.text.messages import Messages

Tools = Sequence[Mapping[str, Any]]  # each is {"type": "function", "function": {"name": ..., ...}}
GivenTools = Sequence[Mapping[str, Any] | Callable[..., Any]]
Calls = Sequence[Mapping[str, Any]]  # as in `Result.tool_calls`

_EXAMPLE = '{"type": "function", "function": {"name": "get_time", "description": ..., "parameters": SCHEMA}}'


def checked_tools(tools: object) -> Tools:
    """Validated tools in OpenAI's form. Each may be given as that, as the definition inside it or as a function."""
    if not isinstance(tools, list | tuple):
        raise OptionError(
            f"tools must be a list of functions, or of definitions such as {_EXAMPLE}, not {type(tools).__name__}.",
            option="tools",
        )
    definitions = [_definition(tool) if inspect.isroutine(tool) else tool for tool in tools]
    try:
        copies = json.loads(json.dumps(definitions))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(
            f"tools must be functions or plain JSON, such as [{_EXAMPLE}]: {error}.", option="tools"
        ) from None
    wrapped = [
        tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
        for tool in copies
    ]
    names = set()
    for index, tool in enumerate(wrapped):
        match tool:
            case {"function": {"name": str(name)}} if name and name not in names:
                names.add(name)
            case _:
                raise OptionError(f"Tool {index} needs a name of its own, as in {_EXAMPLE}.", option="tools")
    return wrapped


def tool_names(tools: Tools | None) -> list[str]:
    return [tool["function"]["name"] for tool in tools or ()]


def _arguments_adapter(function: Callable[..., Any]) -> Any:
    """A pydantic TypeAdapter that turns JSON into a function's keyword arguments, without calling it."""
    import pydantic  # slow to import

    def arguments(**typed: Any) -> dict[str, Any]:
        return typed

    # By itself pydantic would look up postponed annotations in our module, not in the function's.
    hints = typing.get_type_hints(function, include_extras=True)
    arguments.__annotations__ = {name: hint for name, hint in hints.items() if name != "return"}
    arguments.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return pydantic.TypeAdapter(arguments)


def _definition(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's definition, from its type annotations and its docstring."""
    import docstring_parser  # these are slow to import
    import pydantic

    from litert_executor.structured.pydantic_schemas import UntitledSchema

    name = function.__name__
    if inspect.isbuiltin(function):
        raise OptionError(f"The tool {name} has no type annotations. Wrap it in a function that has.", option="tools")
    for parameter in inspect.signature(function).parameters.values():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not is_named:
            raise OptionError(
                f"The parameter {parameter.name} of the tool {name} must be a keyword with a type annotation.",
                option="tools",
            )
    try:
        schema = _arguments_adapter(function).json_schema(schema_generator=UntitledSchema)
    except (pydantic.PydanticUserError, NameError) as error:
        raise OptionError(
            f"The tool {name} has a type that JSON cannot hold: {first_line(error)}", option="tools"
        ) from None
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    properties = schema["properties"]
    for described in docstring.params:
        if described.arg_name in properties and described.description:
            properties[described.arg_name].setdefault("description", described.description)
    parameters = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
    return {"name": name, "description": (docstring.description or "").strip(), "parameters": parameters}


def run_tools(tools: GivenTools, calls: Calls) -> Messages:
    """Runs `result.tool_calls` in order, and returns the messages with their results, to send next.

    If pydantic refuses a call's arguments, the model is told why. An exception from a tool is yours to handle.
    """
    functions = _functions(tools, calls)
    for function in filter(inspect.iscoroutinefunction, functions):
        raise OptionError(f"The tool {function.__name__} is async. Use `await arun_tools`.", option="tools")
    return [_result_message(call, _run(function, call)) for function, call in zip(functions, calls, strict=True)]


async def arun_tools(tools: GivenTools, calls: Calls) -> Messages:
    """As `run_tools`, for tools of which some are async. The others run on the event loop."""
    messages = []
    for function, call in zip(_functions(tools, calls), calls, strict=True):
        result = _run(function, call)
        messages.append(_result_message(call, await result if inspect.isawaitable(result) else result))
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


def _run(function: Callable[..., Any], call: Mapping[str, Any]) -> Any:
    """What the function returns for a call, or a text for the model if the arguments are not valid."""
    import pydantic  # slow to import

    try:
        arguments = _arguments_adapter(function).validate_json(json.dumps(call["arguments"]))
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        return f"The tool was not run, since its arguments are not valid. {'; '.join(faults)}"
    return function(**arguments)


def _result_message(call: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """The message that gives a call's result to the model."""
    import pydantic_core

    def as_list(value: Any) -> Any:
        if hasattr(value, "tolist"):  # an array or a tensor
            return value.tolist()
        if inspect.iscoroutine(value):
            value.close()
        fix = "Use `await arun_tools`" if inspect.isawaitable(value) else "Return text, plain data or a pydantic model"
        raise OptionError(
            f"The tool {call['name']} returned a {type(value).__name__}, which JSON cannot hold. {fix}.", option="tools"
        )

    plain = pydantic_core.to_jsonable_python(result, fallback=as_list, bytes_mode="base64")
    content = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": content}
