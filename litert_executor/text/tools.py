"""Tool definitions: OpenAI's, or typed Python functions."""

import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from litert_executor.errors import OptionError, first_line

Tools = Sequence[Mapping[str, Any]]  # each is {"type": "function", "function": {"name": ..., ...}}
GivenTools = Sequence[Mapping[str, Any] | Callable[..., Any]]

_EXAMPLE = '{"type": "function", "function": {"name": "get_time", "description": ..., "parameters": SCHEMA}}'


def checked_tools(tools: object) -> Tools:
    """A copy in OpenAI's form. A Python function, or a definition without the wrapper, is taken too."""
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


def arguments_adapter(function: Callable[..., Any]) -> Any:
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
        schema = arguments_adapter(function).json_schema(schema_generator=UntitledSchema)
    except (pydantic.PydanticUserError, NameError) as error:
        reason = first_line(error)
        raise OptionError(f"The tool {name} has a type that JSON cannot hold: {reason}", option="tools") from None
    text, properties = docstring_parser.parse(inspect.getdoc(function) or ""), schema["properties"]
    for described in text.params:
        if described.arg_name in properties and described.description:
            properties[described.arg_name].setdefault("description", described.description)
    parameters = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
    return {"name": name, "description": (text.description or "").strip(), "parameters": parameters}
