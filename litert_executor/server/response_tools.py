"""The Responses API's tools, as the flat list of functions that chat templates take."""

from collections.abc import Sequence
from typing import Any

from litert_executor.server import limits

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class ResponseTools:
    """The model sees a function of a namespace under both names joined. Codex puts each MCP server's tools in one."""

    def __init__(self, tools: Sequence[Any]) -> None:
        self.definitions: list[Any] = []
        self._namespaced: dict[str, dict[str, str]] = {}
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    for index, member in enumerate(members):  # the first one carries the namespace's description
                        self._add(member, namespace, None if index else tool.get("description"))
                case _:
                    self._add(tool)
        if len(self.definitions) > limits.MOST_TOOLS:
            raise limits.too_large("tools", f"{limits.MOST_TOOLS} functions")

    def named(self, name: str) -> dict[str, str]:
        """The fields by which a call names the function that the model knows as `name`."""
        return self._namespaced.get(name, {"name": name})

    def _add(self, tool: Any, namespace: str | None = None, about_namespace: object = None) -> None:
        if not (isinstance(tool, dict) and tool.get("type") == "function"):
            self.definitions.append(tool)  # to be refused as in a chat
            return
        function = {field: tool[field] for field in _FUNCTION_FIELDS if tool.get(field) is not None}
        if namespace and isinstance(function.get("name"), str):
            name = full_name(namespace, function["name"])
            if about_namespace:
                function["description"] = f"{about_namespace}\n{function.get('description', '')}".strip()
            self._namespaced[name] = {"namespace": namespace, "name": function["name"]}
            function["name"] = name
        self.definitions.append({"type": "function", "function": function})


def full_name(namespace: object, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
