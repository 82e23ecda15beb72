"""`litert_lm`'s `tool_choice`, as our options."""

from collections.abc import Mapping
from typing import Any

from litert_executor.plugin.refusals import PluginError
from litert_executor.text.tools import Tools, tool_names


def tool_options(choice: Any, tools: Tools) -> dict[str, Any]:
    match choice:
        case None:
            return {}
        case "auto" | "none" | "required":
            return {"tool_choice": choice}
        case {"type": "function"}:
            return {"tool_choice": _name(choice, tools)}
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = {_name(tool, tools) for tool in allowed}
            return {"tool_choice": mode, "tools": [tool for tool in tools if tool["function"]["name"] in names]}
    raise PluginError(
        f'tool_choice must be "auto", "none", "required", or a mapping whose type is "function" or "allowed_tools", '
        f"not {choice!r:.80}."
    )


def _name(named: Any, tools: Tools) -> str:
    function = named.get("function") if isinstance(named, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if name not in tool_names(tools):
        known = ", ".join(tool_names(tools)) or "it has none"
        raise PluginError(f"tool_choice has {named!r:.80}, which names none of the conversation's tools: {known}.")
    return str(name)
