"""Writes a template again, in the part of Jinja that LiteRT-LM 0.18 renders as transformers does.

That runtime has minijinja, where `is none` asks whether a name is undefined, `tojson` takes no arguments, and values
have none of Python's methods. It turns a few of those into filters, by regular expressions over the whole source.
"""

import json
from collections.abc import Iterable
from typing import Any

import jinja2
from jinja2 import nodes

from litert_executor.text.chat_template import standard_jinja

_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}
# In these, {0} is the value at hand, and {1} has the arguments.
_METHODS = {
    **{name: f"{{0}} | {name}" for name in ("items", "lower", "upper", "title", "capitalize")},
    "keys": "{0} | list",
    "values": "{0} | items | map('last') | list",
    "strip": "{0} | trim({1})",
    "replace": "{0} | replace({1})",
    "join": "{1} | join({0})",
    "split": "({0}.split({1})) | list",
}
_TESTS = {
    "none": "{0} == none",
    "iterable": "{0} != none and {0} is iterable",
    "sequence": "{0} is sequence or {0} is string or {0} is mapping",
}
# Python's `json.dumps` with its options, and its `repr`.
_MACROS = {
    "_as_json": """
{%- macro _as_json(value, indent=none, separators=none, sort_keys=false, ensure_ascii=false, margin="") -%}
{%- if value and value is not string and (value is mapping or value is sequence) -%}
{%- set inner = margin ~ (indent if indent is string else " " * (indent or 0)) -%}
{%- set marks = separators or [", " if indent == none else ",", ": "] -%}
{{- "{" if value is mapping else "[" -}}
{%- for item in (value | dictsort(case_sensitive=true) | map("first") if sort_keys and value is mapping else value) -%}
{{- ("" if loop.first else marks[0]) ~ ("" if indent == none else "\\n" ~ inner) -}}
{{- (item | tojson) ~ marks[1] if value is mapping else "" -}}
{{- _as_json(value[item] if value is mapping else item, indent, separators, sort_keys, ensure_ascii, inner) -}}
{%- endfor -%}
{{- ("" if indent == none else "\\n" ~ margin) ~ ("}" if value is mapping else "]") -}}
{%- else -%}{{- value | tojson -}}{%- endif -%}
{%- endmacro -%}""",
    "_as_python": """
{%- macro _as_python(value, quoted=false) -%}
{%- if value is string and quoted -%}
{%- set body = (value | tojson)[1:-1] -%}
{%- if "'" in value and '"' not in value -%}"{{ body }}"
{%- else -%}'{{ body | replace('\\\\"', '"') | replace("'", "\\\\'") }}'{%- endif -%}
{%- elif value is string or value is not defined -%}{{- value -}}
{%- elif value == none -%}None
{%- elif value is boolean -%}{{- "True" if value else "False" -}}
{%- elif value is mapping or value is sequence -%}
{{- "{" if value is mapping else "[" -}}
{%- for item in value -%}
{{- ("" if loop.first else ", ") ~ _as_python(item, true) -}}
{{- ": " ~ _as_python(value[item], true) if value is mapping else "" -}}
{%- endfor -%}
{{- "}" if value is mapping else "]" -}}
{%- else -%}{{- value -}}{%- endif -%}
{%- endmacro -%}""",
}


class NotPortableError(Exception):
    """Names a part of Jinja that we cannot write again."""


def portable(source: str) -> str:
    """Rewrites a template so that LiteRT-LM renders it as transformers does.

    Its text lies in string literals, so it does not depend on how blanks around tags are treated.
    """
    parser = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    body = _block(parser.parse(standard_jinja(source)).body)
    return "".join(macro.lstrip() for name, macro in _MACROS.items() if f"{name}(" in body) + body


def _block(statements: Iterable[nodes.Node]) -> str:
    return "".join(map(_statement, statements))


def _statement(node: nodes.Node) -> str:
    match node:
        case nodes.Output():
            return "".join(f"{{{{ {_printed(part)} }}}}" for part in node.nodes)
        case nodes.If():
            branches = " elif ".join(f"{_value(one.test)} %}}{_block(one.body)}{{%" for one in (node, *node.elif_))
            return f"{{% if {branches} else %}}{_block(node.else_)}{{% endif %}}"
        case nodes.For(recursive=False):
            head = f"{_target(node.target)} in {_value(node.iter)}" + (f" if {_value(node.test)}" if node.test else "")
            otherwise = f"{{% else %}}{_block(node.else_)}" if node.else_ else ""
            return f"{{% for {head} %}}{_block(node.body)}{otherwise}{{% endfor %}}"
        case nodes.Assign():
            return f"{{% set {_target(node.target)} = {_value(node.node)} %}}"
        case nodes.AssignBlock(filter=None):
            return f"{{% set {_target(node.target)} %}}{_block(node.body)}{{% endset %}}"
        case nodes.With(targets=[]):
            return f"{{% with %}}{_block(node.body)}{{% endwith %}}"
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={_value(one)}" for one in node.defaults]
            parameters = ", ".join(name.name + default for name, default in zip(node.args, defaults, strict=True))
            return f"{{% macro {node.name}({parameters}) %}}{_block(node.body)}{{% endmacro %}}"
        case nodes.Break() | nodes.Continue():
            return f"{{% {type(node).__name__.lower()} %}}"
    raise NotPortableError(f"{type(node).__name__} on line {node.lineno}")


def _target(node: nodes.Node) -> str:
    match node:
        case nodes.Tuple():
            return f"({', '.join(map(_target, node.items))})"
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
    return _value(node)


def _printed(node: nodes.Node) -> str:
    """An expression as text. Python writes other values than text in its own way."""
    is_text = isinstance(node, nodes.TemplateData | nodes.Concat) or isinstance(getattr(node, "value", None), str)
    return _value(node) if is_text else f"_as_python({_value(node)})"


def _value(node: Any) -> str:
    """An expression's source. It binds as tightly as a name."""
    match node:
        case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
            return json.dumps(text, ensure_ascii=False).replace("(", "\\u0028")  # which those expressions look for
        case nodes.Const():
            return repr(node.value).lower()
        case nodes.Name():
            return node.name
        case nodes.List() | nodes.Tuple():
            return f"[{', '.join(map(_value, node.items))}]"
        case nodes.Dict():
            return f"{{ {', '.join(f'{_value(pair.key)}: {_value(pair.value)}' for pair in node.items)} }}"
        case nodes.Getattr():
            return f"{_value(node.node)}.{node.attr}"
        case nodes.Getitem(arg=nodes.Slice() as part):
            bounds = [_value(one) if one else "" for one in (part.start, part.stop, *filter(None, [part.step]))]
            return f"{_value(node.node)}[{':'.join(bounds)}]"
        case nodes.Getitem():
            return f"{_value(node.node)}[ {_value(node.arg)} ]"  # without the blanks, one of them would match
    return f"({_operation(node)})"


def _operation(node: Any) -> str:
    match node:
        case nodes.BinExpr():
            return f"{_value(node.left)} {node.operator} {_value(node.right)}"
        case nodes.UnaryExpr():
            return f"{node.operator} {_value(node.node)}"
        case nodes.Concat():
            return " ~ ".join(map(_printed, node.nodes))
        case nodes.Compare():
            values = [_value(node.expr), *(_value(one.expr) for one in node.ops)]
            pairs = zip(values, node.ops, values[1:], strict=False)
            return " and ".join(f"({left} {_COMPARISONS[one.op]} {right})" for left, one, right in pairs)
        case nodes.CondExpr():
            return f"{_value(node.expr1)} if {_value(node.test)}" + (
                f" else {_value(node.expr2)}" if node.expr2 else ""
            )
        case nodes.Test() if node.name in _TESTS:
            return _TESTS[node.name].format(_value(node.node))
        case nodes.Test():
            return f"{_value(node.node)} is {node.name}({_arguments(node)})"
        case nodes.Filter(name="string"):
            return f"_as_python({_value(node.node)})"
        case nodes.Filter(name="tojson") if node.args or node.kwargs:
            options = [*(f"ensure_ascii={_value(one)}" for one in node.args), *map(_keyword, node.kwargs)]
            return f"_as_json({_value(node.node)}, {', '.join(options)})"
        case nodes.Filter():
            return f"{_value(node.node)} | {node.name}({_arguments(node)})"
        case nodes.Call(node=nodes.Getattr() as method):
            return _method(_value(method.node), method.attr, node)
        case nodes.Call():
            return f"{_value(node.node)}({_arguments(node)})"
    raise NotPortableError(f"{type(node).__name__} on line {node.lineno}")


def _method(owner: str, name: str, call: nodes.Call) -> str:
    if name == "get" and call.args:
        key, fallback, *_ = *map(_value, call.args), "none"
        return f"{owner}[ {key} ] if {key} in {owner} else {fallback}"
    if name in ("startswith", "endswith") and len(call.args) == 1:
        ends = map(_value, given.items if isinstance(given := call.args[0], nodes.Tuple) else [given])
        part = "[:{0} | length]" if name == "startswith" else "[-({0} | length):]"
        return " or ".join(f"not {end} or {owner}{part.format(end)} == {end}" for end in ends)
    return _METHODS.get(name, f"{{0}}.{name}({{1}})").format(owner, _arguments(call))


def _arguments(node: Any) -> str:
    if node.dyn_args or node.dyn_kwargs:
        raise NotPortableError(f"starred arguments on line {node.lineno}")
    return ", ".join([*map(_value, node.args), *map(_keyword, node.kwargs)])


def _keyword(pair: Any) -> str:
    return f"{pair.key}={_value(pair.value)}"
