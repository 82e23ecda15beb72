"""Makes Jinja render a template as LiteRT-LM does, whose engine is minijinja.

Where minijinja would raise, as it does for most of Python's methods, the template still renders.
"""

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jinja2 import Template, Undefined, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from litert_executor.text.chat_template import configured, explaining_syntax_errors, standard_jinja, to_json

# Rust's white space. Python also strips the four separators from \x1c on.
_BLANKS = "".join(filter(str.isspace, map(chr, [*range(0x1C), *range(0x20, 0x3001)])))
_PLAIN_FLOATS = (1e-5, 1e16)  # the magnitudes that JSON has without an exponent


class _Environment(ImmutableSandboxedEnvironment):
    """A mapping's keys come before its methods, since a schema has a key named `items`."""

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, dict) and isinstance(argument, str) and argument not in obj:
            return self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


@functools.lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    sandbox = configured(_Environment, keep_trailing_newline=True, finalize=_printed)
    for name in ("upper", "lower"):
        sandbox.filters[name] = _on_text(sandbox.filters[name])
    sandbox.filters |= {
        "string": _printed,
        "tojson": lambda value, **options: to_json(value, **options) if options else _literal(value, "null"),
        "join": _join,
        "split": _on_text(str.split),
        "trim": _stripping(str.strip),
        "lstrip": _stripping(str.lstrip),
        "rstrip": _stripping(str.rstrip),
    }
    sandbox.tests |= {
        "none": lambda value: value is None or isinstance(value, Undefined),
        "sequence": lambda value: isinstance(value, list | tuple),
        "startingwith": _on_text(str.startswith),
        "endingwith": _on_text(str.endswith),
    }
    with explaining_syntax_errors():
        tree = sandbox.parse(standard_jinja(source).replace(".items()", " | items"))
        for concatenation in list(tree.find_all(nodes.Concat)):  # `~` would print its operands as Python does
            concatenation.nodes = [nodes.Filter(part, "string", [], [], None, None) for part in concatenation.nodes]
        return sandbox.from_string(tree.set_environment(sandbox).set_lineno(1))  # type: ignore[arg-type]


def _printed(value: Any) -> str:
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    return _literal(value, "none") if isinstance(value, bool | dict | list | tuple | None) else str(value)


def _literal(value: Any, none: str) -> str:
    """A value as JSON, with this word for None."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(str(key))}: {_literal(item, none)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_literal(item, none) for item in value) + "]"
    if isinstance(value, float):
        least, most = _PLAIN_FLOATS
        return _printed(value) if least <= abs(value) < most else json.dumps(value).replace("e-0", "e-")
    return none if value is None or isinstance(value, Undefined) else to_json(value)


def _on_text(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *arguments: function(_printed(value), *arguments)


def _stripping(strip: Callable[[str, str], str]) -> Callable[..., str]:
    return lambda value, characters=_BLANKS: strip(_printed(value), characters)


def _join(items: Iterable[Any], separator: str = "", attribute: str | None = None) -> str:
    return separator.join(_printed(item if attribute is None else item[attribute]) for item in items)
