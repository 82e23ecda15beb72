"""Adapts a checkpoint's chat template, so that LiteRT-LM 0.18 renders the same prompt as transformers.

Two things differ there. LiteRT-LM passes other variables, which a preamble converts. And it renders with minijinja,
where `is none` asks whether a name is undefined, `tojson` takes no arguments, and values have none of Python's methods.
It turns a few of those methods into filters, by regular expressions over the whole source. So the template is parsed,
and printed again in the subset of Jinja on which both engines agree.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import nodes

from litert_executor.errors import Error
from litert_executor.text.chat_template import ChatTemplate, standard_jinja, try_render

# LiteRT-LM passes each message's content as a list of parts, where templates expect a string, and a message for
# each tool's result. It leaves undefined what transformers sets to none.
_PREAMBLE = """\
{%- set plain = namespace(messages=[], text="") -%}
{%- for message in messages -%}
{%- set given = message.content or [] -%}
{%- set parts = [given] if given is string or given is mapping else given -%}
{%- set results = parts | selectattr("type", "equalto", "tool_response") | list -%}
{%- for result in results -%}
{%- set text = result.response if result.response is string else result.response | default("") | tojson -%}
{%- set plain.messages = plain.messages + [dict(message, name=result.name | default(""), content=text)] -%}
{%- endfor -%}
{%- set plain.text = "" -%}
{%- for part in parts if part not in results -%}
{%- set plain.text = plain.text + (part if part is string else part.text if "text" in part else part | tojson) -%}
{%- endfor -%}
{%- if plain.text or not results -%}
{%- set plain.messages = plain.messages + [dict(message, content=plain.text)] -%}
{%- endif -%}
{%- endfor -%}
{%- set messages, tools, documents = plain.messages, tools or none, documents or none -%}
"""
_PARTS_IF_IMAGES = 'content=(parts if parts | selectattr("type", "equalto", "image") | list else plain.text)'
_WITHOUT_THOUGHTS = """\
{%- set bare = namespace(messages=[]) -%}
{%- for message in messages -%}
{%- set copy = dict(message, reasoning_content="") if message.reasoning_content else message -%}
{%- set bare.messages = bare.messages + [copy] -%}
{%- endfor -%}
{%- set messages = bare.messages -%}{{- '' }}"""
# Renders a history as if the user had spoken again, and cuts that turn out. That is for one that ends in an answer, and
# for one with a thought, which LiteRT-LM takes out of its cache by rendering the history again. A call is no answer,
# though LiteRT-LM leaves it in the reply's text if it cannot parse its form.
_WITH_STABLE_REPLIES = """\
{{%- set is_followed = messages | selectattr("reasoning_content") | list or (
    not add_generation_prompt and messages and messages[-1].role == "assistant"
    and not messages[-1].tool_calls and "<tool_call>" not in messages[-1].content) -%}}
{{%- set messages = messages + ([{turn}] if is_followed else []) -%}}
{{%- set rendered %}}{{{{ '' }}}}{source}{{%+ endset -%}}
{{{{- rendered | replace({text}, "") -}}}}"""
_WITHOUT_ENDING = """\
{{%- set rendered %}}{{{{ '' }}}}{source}{{%+ endset -%}}
{{{{- rendered if add_generation_prompt else rendered[:-{length}] -}}}}"""
_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": "b"}
_THOUGHT = "4179302586"
_THINKING_REPLY = _REPLY | {"reasoning_content": _THOUGHT}
_RESULT = {"role": "tool", "content": "c"}
_FURTHER_TURN = {"role": "user", "content": "6824015937"}

_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}
# Portable forms of Python's methods and of Jinja's tests. {0} is the value, and {1} the arguments.
_METHODS = {
    "items": "{0} | items",
    "lower": "{0} | lower",
    "upper": "{0} | upper",
    "title": "{0} | title",
    "capitalize": "{0} | capitalize",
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
# Python's `json.dumps` with its options, and Python's `str`, as Jinja macros.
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
    """Names a Jinja construct that has no portable form here."""


def template_for_litert_lm(
    source: str, special_tokens: Mapping[str, str], *, has_start_token: bool, takes_images: bool = False
) -> str:
    """Returns the chat template as LiteRT-LM needs it.

    With `has_start_token`, LiteRT-LM puts the metadata's start token before every prompt, so the template must not.
    """
    variables = {**special_tokens, "bos_token": ""} if has_start_token else special_tokens
    assignments = [
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in variables.items()
    ]
    preamble = _PREAMBLE.replace("content=plain.text", _PARTS_IF_IMAGES) if takes_images else _PREAMBLE
    adapted = "".join([*assignments, preamble, "{{- '' }}", _make_append_only(standard_jinja(source), variables)])
    with contextlib.suppress(NotPortableError):  # `template_caveats` warns of it
        return portable(adapted)
    return adapted


def template_caveats(source: str, special_tokens: Mapping[str, str]) -> Iterator[str]:
    """Yields a warning for each way in which LiteRT-LM will still treat the template differently."""
    try:
        portable(source)
    except NotPortableError as error:
        yield f"The chat template cannot be adapted to LiteRT-LM, for its {error}. The prompt may differ there."
    adapted = template_for_litert_lm(source, special_tokens, has_start_token=False)
    if not _is_append_only(adapted, {}):
        yield "The chat template rewrites earlier turns, so LiteRT-LM will refuse a second one. Here it works."
    elif _shows_thought_to_a_tool(source, special_tokens) and not _shows_thought_to_a_tool(adapted, {}):
        yield (
            "LiteRT-LM needs each turn to be written in one way, so there the model does not see its thought again "
            "after a tool's result. Here it does."
        )


def _is_append_only(source: str, variables: Mapping[str, str]) -> bool:
    """Whether each new message only adds text to the history's. If not, LiteRT-LM refuses a second turn."""
    for reply in (_REPLY, _THINKING_REPLY):
        history = [_QUESTION, reply, _QUESTION, reply]
        try:
            texts = _render_each(source, variables, [history[:2], history[:3], history])
        except Error:  # it refuses these messages in any runtime
            return True
        if not all(after.startswith(before) for before, after in itertools.pairwise(texts)):
            return False
    return True


def _shows_thought_to_a_tool(source: str, variables: Mapping[str, str]) -> bool:
    """Whether a reply keeps its thought when a tool's result follows it."""
    return _THOUGHT in try_render(ChatTemplate(source, variables).render, [_QUESTION, _THINKING_REPLY, _RESULT])


def _make_append_only(source: str, variables: Mapping[str, str]) -> str:
    """Wraps a template that renders the latest replies differently from earlier ones.

    LFM2.5's keeps their thoughts. Qwen3's also marks them where they have none. Phi's ends the text after them.
    """
    for candidate in (source, _WITHOUT_THOUGHTS + source, _without_ending(source, variables)):
        if _is_append_only(candidate, variables):
            return candidate
    try:
        alone, followed = _render_each(source, variables, [[_QUESTION], [_QUESTION, _FURTHER_TURN]])
    except Error:  # it wants the roles to alternate
        return source
    text = json.dumps(followed.removeprefix(alone), ensure_ascii=False)
    wrapped = _WITH_STABLE_REPLIES.format(source=source.removesuffix("\n"), turn=json.dumps(_FURTHER_TURN), text=text)
    return wrapped if _is_append_only(wrapped, variables) else source


def _without_ending(source: str, variables: Mapping[str, str]) -> str:
    """Cuts off what a template writes at the very end in place of the opening of a reply."""
    render = ChatTemplate(source, variables).render
    closed, opened = (try_render(functools.partial(render, opens_reply=opens), [_QUESTION]) for opens in (False, True))
    ending = variables.get("eos_token", "")
    if ending and closed.endswith(ending) and not opened.startswith(closed):
        return _WITHOUT_ENDING.format(source=source.removesuffix("\n"), length=len(ending))
    return source


def _render_each(source: str, variables: Mapping[str, str], histories: list[list[dict[str, str]]]) -> list[str]:
    return [ChatTemplate(source, variables).render(messages, opens_reply=False) for messages in histories]


def portable(source: str) -> str:
    """Prints a template again, in the subset of Jinja that LiteRT-LM renders as transformers does.

    All literal text becomes string constants, so the result does not depend on how whitespace around tags is treated.
    """
    parser = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    body = _block(parser.parse(standard_jinja(source)).body)
    used_macros = [macro.lstrip() for name, macro in _MACROS.items() if f"{name}(" in body]
    return "".join(used_macros) + body


def _tag(content: str) -> str:
    return "{% " + content + " %}"


def _block(statements: Iterable[nodes.Node]) -> str:
    return "".join(map(_statement, statements))


def _statement(node: nodes.Node) -> str:
    match node:
        case nodes.Output():
            return "".join("{{ " + _as_text(part) + " }}" for part in node.nodes)
        case nodes.If():
            first = _tag(f"if {_expression(node.test)}") + _block(node.body)
            others = "".join(_tag(f"elif {_expression(branch.test)}") + _block(branch.body) for branch in node.elif_)
            return first + others + _tag("else") + _block(node.else_) + _tag("endif")
        case nodes.For(recursive=False):
            condition = f" if {_expression(node.test)}" if node.test else ""
            otherwise = _tag("else") + _block(node.else_) if node.else_ else ""
            start = _tag(f"for {_target(node.target)} in {_expression(node.iter)}{condition}")
            return start + _block(node.body) + otherwise + _tag("endfor")
        case nodes.Assign():
            return _tag(f"set {_target(node.target)} = {_expression(node.node)}")
        case nodes.AssignBlock(filter=None):
            return _tag(f"set {_target(node.target)}") + _block(node.body) + _tag("endset")
        case nodes.With(targets=[]):
            return _tag("with") + _block(node.body) + _tag("endwith")
        case nodes.Macro():
            required = len(node.args) - len(node.defaults)
            defaults = [""] * required + [f"={_expression(default)}" for default in node.defaults]
            parameters = ", ".join(name.name + default for name, default in zip(node.args, defaults, strict=True))
            return _tag(f"macro {node.name}({parameters})") + _block(node.body) + _tag("endmacro")
        case nodes.Break() | nodes.Continue():
            return _tag(type(node).__name__.lower())
    raise NotPortableError(f"{type(node).__name__} on line {node.lineno}")


def _target(node: nodes.Node) -> str:
    """Prints the left side of an assignment, or a loop's variables."""
    match node:
        case nodes.Tuple():
            return f"({', '.join(map(_target, node.items))})"
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
    return _expression(node)


def _as_text(node: nodes.Node) -> str:
    """Prints an expression whose value is written out. A value that is not a string must look as it does in Python."""
    is_string = isinstance(node, nodes.TemplateData | nodes.Concat) or isinstance(getattr(node, "value", None), str)
    return _expression(node) if is_string else f"_as_python({_expression(node)})"


def _expression(node: Any) -> str:
    """Prints an expression so that it binds as tightly as a name: any operation is put in parentheses."""
    match node:
        case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
            return json.dumps(text, ensure_ascii=False).replace("(", "\\u0028")  # LiteRT-LM's patterns look for "("
        case nodes.Const():
            return repr(node.value).lower()
        case nodes.Name():
            return node.name
        case nodes.List() | nodes.Tuple():
            return f"[{', '.join(map(_expression, node.items))}]"
        case nodes.Dict():
            return "{ " + ", ".join(f"{_expression(pair.key)}: {_expression(pair.value)}" for pair in node.items) + " }"
        case nodes.Getattr():
            return f"{_expression(node.node)}.{node.attr}"
        case nodes.Getitem(arg=nodes.Slice(start=start, stop=stop, step=step)):
            bounds = (start, stop, step) if step else (start, stop)
            return f"{_expression(node.node)}[{':'.join(_expression(bound) if bound else '' for bound in bounds)}]"
        case nodes.Getitem():
            return f"{_expression(node.node)}[ {_expression(node.arg)} ]"  # the spaces avoid one of those patterns
    return f"({_operation(node)})"


def _operation(node: Any) -> str:
    match node:
        case nodes.BinExpr():
            return f"{_expression(node.left)} {node.operator} {_expression(node.right)}"
        case nodes.UnaryExpr():
            return f"{node.operator} {_expression(node.node)}"
        case nodes.Concat():
            return " ~ ".join(map(_as_text, node.nodes))
        case nodes.Compare():  # a chain, such as a < b < c
            values = [_expression(node.expr), *(_expression(operand.expr) for operand in node.ops)]
            links = zip(values, node.ops, values[1:], strict=False)
            return " and ".join(f"({left} {_COMPARISONS[operand.op]} {right})" for left, operand, right in links)
        case nodes.CondExpr():
            otherwise = f" else {_expression(node.expr2)}" if node.expr2 else ""
            return f"{_expression(node.expr1)} if {_expression(node.test)}{otherwise}"
        case nodes.Test() if node.name in _TESTS:
            return _TESTS[node.name].format(_expression(node.node))
        case nodes.Test():
            return f"{_expression(node.node)} is {node.name}({_arguments(node)})"
        case nodes.Filter(name="string"):
            return f"_as_python({_expression(node.node)})"
        case nodes.Filter(name="tojson") if node.args or node.kwargs:
            positional = [f"ensure_ascii={_expression(argument)}" for argument in node.args]
            return f"_as_json({_expression(node.node)}, {', '.join([*positional, *map(_keyword, node.kwargs)])})"
        case nodes.Filter():
            return f"{_expression(node.node)} | {node.name}({_arguments(node)})"
        case nodes.Call(node=nodes.Getattr() as method):
            return _method_call(_expression(method.node), method.attr, node)
        case nodes.Call():
            return f"{_expression(node.node)}({_arguments(node)})"
    raise NotPortableError(f"{type(node).__name__} on line {node.lineno}")


def _method_call(owner: str, name: str, call: nodes.Call) -> str:
    if name == "get" and call.args:
        key = _expression(call.args[0])
        default = _expression(call.args[1]) if len(call.args) > 1 else "none"
        return f"{owner}[ {key} ] if {key} in {owner} else {default}"
    if name in ("startswith", "endswith") and len(call.args) == 1:
        affixes = call.args[0].items if isinstance(call.args[0], nodes.Tuple) else call.args
        part = "[:{0} | length]" if name == "startswith" else "[-({0} | length):]"
        tests = (f"not {affix} or {owner}{part.format(affix)} == {affix}" for affix in map(_expression, affixes))
        return " or ".join(tests)
    return _METHODS.get(name, "{0}." + name + "({1})").format(owner, _arguments(call))


def _arguments(node: Any) -> str:
    if node.dyn_args or node.dyn_kwargs:
        raise NotPortableError(f"starred arguments on line {node.lineno}")
    return ", ".join([*map(_expression, node.args), *map(_keyword, node.kwargs)])


def _keyword(pair: Any) -> str:
    return f"{pair.key}={_expression(pair.value)}"
