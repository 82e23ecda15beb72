"""Calls as tags that look like XML, as Qwen3.5, LFM3 and MiniCPM5 write them.

They are not XML: a value is bare text, in which nothing is escaped. So a closing tag ends a value only where the call
can go on from it, and is part of the value elsewhere.
"""

import abc
import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from litert_executor.structured.containers import Frame, Goal, distinct
from litert_executor.structured.grammar import BLANKS, Match, State, States, Then, blanks, end, literal, unless, unusual
from litert_executor.structured.nodes import Value
from litert_executor.structured.python_syntax import LiteralSyntax
from litert_executor.structured.schema import Schema
from litert_executor.structured.strings import Strings
from litert_executor.structured.syntax import StringSyntax, bare_key, characters
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls import untyped
from litert_executor.text.calls.format import Call, CallFormat, check_names, keyword_arguments
from litert_executor.text.calls.untyped import BareText
from litert_executor.text.markers import partial_start

_UNLISTED_KEY = re.compile(r"[^\s<>][^\n<>]*")


class _Element(NamedTuple):
    """The markup of a function or of a parameter: `before` NAME `after` CONTENT `closing`."""

    before: str
    after: str
    closing: str

    def opening(self, name: str) -> str:
        return self.before + name + self.after

    def name_at(self, text: str, position: int) -> re.Match[str] | None:
        """The opening tag that comes next, after any blanks. Its group is the name."""
        return re.compile(rf"\s*{re.escape(self.before)}([^\n]+?){re.escape(self.after)}").match(text, position)


@dataclasses.dataclass(frozen=True)
class XmlCalls(CallFormat):
    """A function's element, with an element for each argument. A subclass says how a value is set in that."""

    LAST_CHARACTERS = ">"
    NEEDS_SCHEMAS = True
    FUNCTION: ClassVar[_Element]
    PARAMETER: ClassVar[_Element]
    GAP: ClassVar[str]  # what is usual between two tags

    @abc.abstractmethod
    def value_end(self, content: str) -> int | None:
        """Where the tag that closes a parameter begins, in the text after its opening tag. None if it has not come."""

    @abc.abstractmethod
    def unwrapped(self, content: str) -> BareText:
        """The value in a parameter's content."""

    @abc.abstractmethod
    def _wrapped(self, value: Any) -> str:
        """The content of a parameter with this value."""

    @abc.abstractmethod
    def _content(self, goals: Sequence[Goal]) -> States:
        """The grammar of a parameter's content and its closing tag."""

    def _certain_content(self, content: str) -> str:
        """An unfinished content, less the end that may prove to be markup."""
        tags = [self.PARAMETER.closing, self.PARAMETER.before, self.FUNCTION.closing]
        return content[: partial_start(content, tags)].rstrip().removesuffix(self.PARAMETER.closing).rstrip()

    @property
    def markup(self) -> list[str]:
        inner = [self.FUNCTION.before, self.FUNCTION.closing, self.PARAMETER.before, self.PARAMETER.closing]
        return [*self.markers, *inner]

    def read(self, text: str) -> tuple[list[Call], int] | None:
        calls, length = self._read(text)
        return None if length is None else (calls, length)

    def read_unfinished(self, text: str) -> list[Call]:
        return self._read(text)[0]

    def _read(self, text: str) -> tuple[list[Call], int | None]:
        """The call as far as it goes, if it has a name yet, and its length if it is whole."""
        head = self.FUNCTION.name_at(text, len(self._wrapper))
        if not head:
            return [], None
        call = Call(head[1], {})
        position = head.end()
        while tag := self.PARAMETER.name_at(text, position):
            rest = text[tag.end() :]
            length = self.value_end(rest)
            value = self.unwrapped(self._certain_content(rest) if length is None else rest[:length])
            call.arguments[tag[1]] = value
            if length is None:
                value.is_unfinished = True
                return [call], None
            position = tag.end() + length + len(self.PARAMETER.closing)
        closing = re.compile(rf"\s*{re.escape(self.FUNCTION.closing)}").match(text, position)
        return [call], closing.end() if closing else None

    @property
    def _wrapper(self) -> str:
        """The marker before the function's tag. Without one, that tag itself opens the call."""
        return self.opening.removesuffix(self.FUNCTION.before)

    def typed(self, arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
        return untyped.typed(arguments, schema)

    def typed_unfinished(self, arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
        return untyped.typed_unfinished(arguments, schema)

    def written(self, calls: Sequence[Call]) -> str:
        texts = []
        for call in calls:
            parameters = [
                self.PARAMETER.opening(key) + self._wrapped(value) + self.PARAMETER.closing
                for key, value in keyword_arguments(call).items()
            ]
            parts = [self._wrapper, self.FUNCTION.opening(call.name), *parameters, self.FUNCTION.closing, self.closing]
            texts.append(self.GAP.join(parts))
        return "\n".join(texts)

    def grammar(self, tools: Sequence[ToolSchema], then: Then, *, is_single: bool) -> States:
        check_names(self, tools)

        def after_function() -> States:
            return blanks(literal(self.closing, then), self.GAP) if self.closing else then()

        def call(tool: ToolSchema) -> States:
            frame = Frame.opened([Goal(shape) for shape in tool.schema.root_shapes], depth=1)
            return literal(tool.name + self.FUNCTION.after, lambda: self._parameters(frame, after_function))

        names = [state for tool in tools for state in call(tool)]
        return blanks(literal(self.FUNCTION.before, lambda: names), self.GAP) if self._wrapper else names

    def _parameters(self, frame: Frame, then: Then) -> States:
        """The grammar of the parameters that are still to come, and of the function's closing tag."""

        def after_key(key: Value, met: Sequence[Goal]) -> States:
            assert isinstance(key, str)
            value = self._value(frame, key, then)
            return literal(self.PARAMETER.after, lambda: value) if value else []

        states: list[State] = []
        if frame.key_goals:
            states += literal(self.PARAMETER.before, lambda: bare_key(frame, _UNLISTED_KEY, after_key))
        if frame.closing_goals():
            states += literal(self.FUNCTION.closing, then)
        return blanks(states, self.GAP)

    def _value(self, frame: Frame, key: str, then: Then) -> States:
        """The grammar of all that follows a parameter's opening tag."""
        by_outer = frame.member_goals(key)

        def after_content(content: str) -> States:
            text = self.unwrapped(content)
            still_open = [outer for outer, goals in by_outer.items() if text.fitting(goals)]
            return self._parameters(frame.with_member(key, text, still_open), then)

        goals = distinct(by_outer.values())
        return [_Content(self, Match(self._content(goals)), after_content)] if goals else []


@dataclasses.dataclass(slots=True)
class _Content(State):
    """A parameter's content that has begun with `text`.

    A text such as `None` may be both a string and a literal. They share this one state, or else each such parameter
    would double the number of states.
    """

    form: XmlCalls
    match: Match  # of all the readings
    then: Callable[[str], States]  # the states after the closing tag, given the content
    text: str = ""

    def step(self, character: str) -> States:
        closing = self.form.PARAMETER.closing
        text = self.text + character
        match = self.match.after(character.encode())
        may_have_ended = character in "<=>" and closing in text
        if not match or (may_have_ended and self.form.value_end(text) is not None):
            return []
        going_on: States = [_Content(self.form, match, self.then, text)] if match.rest is None else []
        if text.rstrip().endswith(closing):
            going_on = unusual(going_on)
        return [*going_on, *self.then(text.removesuffix(closing))] if match.can_end else going_on

    def allows_range(self, low: int, high: int) -> bool:
        return any(state.allows_range(low, high) for state in self.match.states)

    def likely_text(self) -> str:
        return self.match.forced_text()

    @property
    def is_plain(self) -> bool:
        return self.match.is_plain and self.form.PARAMETER.closing not in self.text


def _string(goals: Sequence[Goal], ending: Callable[[str], States]) -> States:
    """The grammar of the strings among the goals, with no quotes and no escapes."""
    syntax = StringSyntax(lambda text, met: ending(text))
    return characters(syntax, [goal for goal in goals if isinstance(goal.shape, Strings)])


def _literal(goals: Sequence[Goal], following: States, gap: str = "") -> States:
    """The grammar of the other values among the goals, with any blanks around them."""
    shapes = [goal.shape for goal in goals if not isinstance(goal.shape, Strings)]
    return blanks(LiteralSyntax().value(shapes, lambda: blanks(following, gap)), gap)


class QwenCalls(XmlCalls):
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>, each on a line of its own.

    The line breaks around a value are not part of it, and may be missing.
    """

    FUNCTION = _Element("<function=", ">", "</function>")
    PARAMETER = _Element("<parameter=", ">", "</parameter>")
    GAP = "\n"
    # Where a closing tag is expected, any tag after it ends the value. So the grammar can overrule that next tag, if a
    # required parameter is missing. In the midst of a value's line, only a tag of the call itself ends it.
    _END = re.compile(r"(?:\A[^\n]*?|\n)(?=</parameter>\s*<)|(?=</parameter>\s*(?:<parameter=|</function>))")

    @classmethod
    def like(cls, example: str) -> "QwenCalls":
        """The form with the markers that an example has around its function. It has no opening if there is none."""
        before, is_found, _ = example.partition(cls.FUNCTION.before)
        return cls(before.strip() if is_found else "", example.rpartition(cls.FUNCTION.closing)[2].strip())

    def value_end(self, content: str) -> int | None:
        found = self._END.search(content)
        return found.end() if found else None

    def unwrapped(self, content: str) -> BareText:
        return BareText(content.removeprefix("\n").removesuffix("\n"))

    def _wrapped(self, value: Any) -> str:
        return f"\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}\n"

    def _content(self, goals: Sequence[Goal]) -> States:
        closing = literal(self.PARAMETER.closing, end())

        def ending(text: str) -> States:
            on_same_line = [] if text.endswith("\n") else unusual(closing)
            return [*literal("\n" + self.PARAMETER.closing, end()), *on_same_line]

        string = _string(goals, ending)
        on_next_line = literal("\n", lambda: string) if string else []
        on_same_line = unusual(unless(string, literal("\n", end())))
        return [*on_next_line, *on_same_line, *_literal(goals, closing, self.GAP)]


class MiniCpmCalls(XmlCalls):
    """<function name="NAME"><param name="KEY">VALUE</param></function>, where a value may be in CDATA.

    The template writes a list or a dict as Python does, and puts only strings in CDATA.
    """

    FUNCTION = _Element('<function name="', '">', "</function>")
    PARAMETER = _Element('<param name="', '">', "</param>")
    GAP = ""
    _CDATA_OPENING = "<![CDATA["
    _CDATA_CLOSING = "]]>"
    _END = re.compile(r"(?=</param>\s*<)")
    _CDATA_END = re.compile(rf"\]\]>[{BLANKS}]*(?=</param>\s*<)")

    def value_end(self, content: str) -> int | None:
        found = (self._CDATA_END if self._is_cdata(content) else self._END).search(content)
        return found.end() if found else None

    def unwrapped(self, content: str) -> BareText:
        if not self._is_cdata(content):
            return BareText(content)
        text = BareText(content.strip(BLANKS).removeprefix(self._CDATA_OPENING).removesuffix(self._CDATA_CLOSING))
        text.prefers_string = True
        return text

    def _is_cdata(self, content: str) -> bool:
        return content.lstrip(BLANKS).startswith(self._CDATA_OPENING)

    def _certain_content(self, content: str) -> str:
        if self._CDATA_OPENING.startswith(content.lstrip(BLANKS)):
            return ""
        certain = super()._certain_content(content)
        return certain.rstrip("]>" + BLANKS) if self._is_cdata(content) else certain

    def _wrapped(self, value: Any) -> str:
        if isinstance(value, str) and any(character in value for character in "<&\n"):
            return self._CDATA_OPENING + value + self._CDATA_CLOSING
        return str(value)

    def _content(self, goals: Sequence[Goal]) -> States:
        closing = literal(self.PARAMETER.closing, end())
        cdata_closing = literal(self._CDATA_CLOSING, lambda: blanks(closing))

        def in_cdata() -> States:
            return [*_string(goals, lambda text: cdata_closing), *_literal(goals, cdata_closing)]

        string = unless(_string(goals, lambda text: closing), blanks(literal(self._CDATA_OPENING, end())))
        return [*string, *_literal(goals, closing), *unusual(blanks(literal(self._CDATA_OPENING, in_cdata)))]


# The opening is more than the special token `<function`, which also begins text such as C++'s `<functional>`.
MINICPM = MiniCpmCalls(MiniCpmCalls.FUNCTION.before)
