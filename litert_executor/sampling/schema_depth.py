"""How deep a JSON schema goes through its references. llguidance 1.9 follows them by recursion, and crashes."""

from collections.abc import Iterator
from typing import Any

from litert_executor.text.schema_references import resolved

MOST_LEVELS = 1000
_NAMING = {"$anchor": "#", "$dynamicAnchor": "#", "$id": "", "id": ""}  # and what a reference puts before the name


def depth(schema: dict[str, Any]) -> int:
    """The most objects and lists on a path from the root, less those that close a cycle."""
    names, heights = _names(schema), {id(schema): 0}
    path = [(schema, _children(schema, schema, names), [0])]
    while path:
        node, children, below = path[-1]
        if (child := next(children, None)) is None:
            heights[id(node)] = 1 + max(below)
            path.pop()
            if path:
                path[-1][2].append(heights[id(node)])
        elif id(child) in heights:
            below.append(heights[id(child)])
        else:
            heights[id(child)] = 0
            path.append((child, _children(child, schema, names), [0]))
    return heights[id(schema)]


def _children(node: Any, root: Any, names: dict[str, Any]) -> Iterator[Any]:
    """What a node holds, and what it refers to."""
    children = _held(node)
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        base, _, fragment = reference.partition("#")
        target = names.get(f"#{fragment}") or resolved(f"#{fragment}", names.get(base.rpartition("/")[2], root))
        children += [target] if isinstance(target, dict) else []
    return iter(children)


def _names(schema: dict[str, Any]) -> dict[str, Any]:
    """The parts that have an anchor or an id. Of an id, only the last part counts."""
    names, waiting = {}, [schema]
    while waiting:
        waiting += _held(node := waiting.pop())
        for key, mark in _NAMING.items():
            if isinstance(node, dict) and isinstance(name := node.get(key), str) and name:
                names[mark + name.rpartition("/")[2]] = node
    return names


def _held(node: Any) -> list[Any]:
    return [child for child in (node.values() if isinstance(node, dict) else node) if isinstance(child, dict | list)]
