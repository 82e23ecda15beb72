"""Renders a checkpoint's chat template as transformers does, in Jinja's sandbox."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from jinja2 import Environment, Template, TemplateError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from litert_executor.errors import Error, OptionError
from litert_executor.text.calls.format import CallFormat
from litert_executor.text.thoughts import FORMATS

Render = Callable[..., str]  # renders messages, and may take the keywords of `ChatTemplate.render`
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def standard_jinja(source: str) -> str:
    """Replaces transformers' own `generation` block, which only marks text for training, with a standard one."""
    return _GENERATION_TAG.sub(r"\1with\2", source)


def configured(kind: type[ImmutableSandboxedEnvironment], **options: Any) -> Environment:
    """A sandbox with the settings and the functions that chat templates expect."""
    sandbox = kind(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], **options)
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
    return sandbox


@contextlib.contextmanager
def explaining_syntax_errors() -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        raise Error(f"The model's chat template is not valid Jinja ({error}). Mend it in the checkpoint.") from None


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    with explaining_syntax_errors():
        return configured(ImmutableSandboxedEnvironment).from_string(standard_jinja(source))


class DeclaredCalls(NamedTuple):
    """What a bundle says about its model's tool calls, apart from the template."""

    form: CallFormat | None = None
    is_binding: bool = False  # whether that form holds even if the template writes another
    unsupported: str = ""  # the name of a setting that we cannot follow


class ChatTemplate:
    _compile = staticmethod(_compiled)

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables`, such as `bos_token`, are given to every rendering."""
        self.source = source
        self.variables = dict(variables)
        self.thoughts = next((thoughts for thoughts in FORMATS if thoughts.closing in source), None)
        self.declared_calls = DeclaredCalls()
        self._template = self._compile(source)

    def replaced(self, source: str, variables: Mapping[str, Any]) -> Self:
        """Another template for the same model."""
        return type(self)(source, variables)

    def prepared(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages with whatever must be read from their text before that is quoted."""
        return messages

    @property
    def names(self) -> frozenset[str]:
        """The variables that it reads."""
        return _names(self._template.environment, self.source)

    def reads(self, variable: str) -> bool:
        return variable in self.names

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        opens_reply: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The messages as text. `opens_reply` is transformers' `add_generation_prompt`."""
        try:
            given = {**self.variables, **(variables or {}), "add_generation_prompt": opens_reply}
            return self._text(messages, tools, given)
        except Exception as error:  # a template is a program, and may fail in any way
            raise OptionError(f"The model's chat template refuses these messages: {error}", option="prompt") from None

    def _text(self, messages: Sequence[Mapping[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
        return self._template.render({"documents": None, **variables}, messages=messages, tools=tools)


def try_render(render: Render, messages: Sequence[Mapping[str, Any]]) -> str:
    """The rendered messages, or "" if the template refuses them."""
    try:
        return render(messages)
    except OptionError:
        return ""


@functools.lru_cache(maxsize=8)
def _names(environment: Environment, source: str) -> frozenset[str]:
    tree = environment.parse(standard_jinja(source))
    return frozenset(meta.find_undeclared_variables(tree)).intersection(_read_before_set(tree, frozenset()))


def _read_before_set(node: nodes.Node, already_set: frozenset[str]) -> Iterator[str]:
    """The names that are read where no `set` is sure to have run.

    Jinja 3.1 takes any name that is set inside an `if` for undeclared, such as the `thinking` of LFM2.5's template.
    """
    if isinstance(node, nodes.Name) and node.ctx == "load" and node.name not in already_set:
        yield node.name
    for _, field in node.iter_fields():
        known = already_set  # each branch of an `if` is a field of its own
        for child in field if isinstance(field, list) else [field]:
            if isinstance(child, nodes.Node):
                yield from _read_before_set(child, known)
            if isinstance(child, nodes.Assign) and isinstance(child.target, nodes.Name):
                known |= {child.target.name}


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Jinja's own would escape characters for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
