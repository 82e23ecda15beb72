"""Parses a streamed reply into its thought, its content and its tool calls. Where the pieces end changes nothing."""

import dataclasses
import json
import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from litert_executor.structured.schema import Schema
from litert_executor.structured.tool_schemas import read_arguments_schema
from litert_executor.text.calls.format import Call, CallFormat, call_id
from litert_executor.text.markers import MarkerFilter
from litert_executor.text.thoughts import FORMATS, Phase, ThoughtFormat, ThoughtSplitter
from litert_executor.text.tools import Tools, tool_names

_WORD_CHARACTERS = string.ascii_letters + string.digits + ".+-"  # of a number, true, false or null, which may yet go on
_GROWTH = 1 / 64  # an open call is parsed again once it is this much longer, which keeps the total time linear


@dataclasses.dataclass(frozen=True)
class ReplyForm:
    """What a prompt says about the reply that will follow it."""

    thoughts: ThoughtFormat = FORMATS[0]
    phase: Phase = Phase.START  # in which it starts
    may_think: bool = False  # whether a grammar must leave room for a thought
    calls: CallFormat | None = None
    open_call: str = ""  # the start of a call with which a continued message ends
    joins_prompt: bool = False  # whether it goes on from the prompt's text, so that a first space counts
    first_call: int = 0  # the number in its first call's id
    # Markers out of place are left out of the content: those that are one token, and those that take several.
    stray_tokens: frozenset[str] = frozenset()
    stray_markers: frozenset[str] = frozenset()
    schema: Schema | None = None  # `json_schema`, if it has been compiled for the prompt
    # The server has these two from OpenAI's API.
    has_one_call: bool = False  # whether it ends with its first call
    has_calls_beside_format: bool = False  # whether calls may take the place of a structured answer

    @property
    def markers(self) -> list[str]:
        """The texts that must show in the reply, even where they are special tokens."""
        return [self.thoughts.opening, self.thoughts.closing, *(self.calls.markup if self.calls else ())]


class ReplyParser:
    """Splits a reply into reasoning, content and calls. The blanks around a thought or a call are in none of them."""

    def __init__(self, form: ReplyForm, names: Collection[str], *, is_exact: bool = False) -> None:
        """Only the tools of these `names` can be called.

        If the answer `is_exact`, a grammar has allowed all of it: only line breaks precede it, and no marker is stray.
        """
        self.calls: list[dict[str, Any]] = []  # each has "id", "name" and "arguments", before `CallFormat.typed`
        self._form = form
        self._names = names
        self._call_format = form.calls if names else None
        self._is_exact = is_exact

        self._thoughts = ThoughtSplitter(form.thoughts, form.phase)
        self._has_reasoning = False
        self._thought_blanks = ""  # held back: they count only if more of the thought follows

        self._strays = MarkerFilter(frozenset() if is_exact else form.stray_markers)
        self._stray_token = ""  # the newest token's text, if that is a marker out of place
        self._has_content = False
        self._blanks = ""  # held back: they count only if more content follows

        self._held = ""  # the end of the answer that is, or may become, part of a call
        self._is_in_call = False
        self._awaits_closing = False  # whether a call has been read, and its closing marker may follow
        self._follows_call = False  # whether no content has come since the last call
        self._cut_call = ""
        self.add(form.open_call)

    @property
    def is_thinking(self) -> bool:
        return self._thoughts.phase is Phase.THOUGHT

    @property
    def open_call(self) -> str:
        """The text so far of a call that is under way, or that a limit has cut short."""
        return self._held if self._is_in_call else self._cut_call

    @property
    def is_calling(self) -> bool:
        """Whether the text is inside a call, up to its closing marker."""
        return self._is_in_call or bool(self._awaits_closing and self._call_format and self._call_format.closing)

    @property
    def has_thought(self) -> bool:
        return self._thoughts.has_thought

    def add(self, text: str, token: str = "", *, is_last: bool = False, is_cut: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the content that have become certain.

        `token` is the newest token's text, if that is a marker. If a limit has cut the reply short, a call that is
        under way stays in the content whole, so that it can be continued.
        """
        self._stray_token = token if token in self._form.stray_tokens and not self._is_exact else ""
        thought, answer = self._thoughts.add(text, is_last=is_last)
        if self._call_format:
            content = self._split_calls(self._call_format, answer, is_last, is_cut)
        else:
            content = self._content(answer)
        if is_last:
            content += self._content("", is_last=True)
            content += self._blanks
            self._blanks = ""
        return self._reasoning(thought), content

    def _reasoning(self, thought: str) -> str:
        thought = self._thought_blanks + thought if self._has_reasoning else thought.lstrip()
        certain = thought.rstrip()
        self._thought_blanks = thought[len(certain) :]
        self._has_reasoning |= bool(certain)
        return certain

    def _content(self, text: str, *, is_last: bool = False) -> str:
        """Text outside any call, without stray markers. `is_last` says that no marker can go on beyond this text."""
        return self._trimmed(self._strays.add(text.removesuffix(self._stray_token), is_last=is_last))

    def _trimmed(self, text: str) -> str:
        """Drops the blanks after a thought or a call, and holds back those that a call may follow."""
        if self._follows_call:
            text = text.lstrip()
            if not text:
                return ""
            self._follows_call = False
            self._blanks = "\n" if self._has_content else ""
        elif self._thoughts.has_thought and not (self._has_content or self._blanks):
            text = text.lstrip("\n" if self._is_exact else None)
        text = self._blanks + text
        certain = text.rstrip() if self._call_format else text
        self._blanks = text[len(certain) :]
        self._has_content |= bool(certain)
        return certain

    def _split_calls(self, form: CallFormat, new: str, is_last: bool, is_cut: bool) -> str:
        """Takes the calls out of the answer's next piece, and returns its content."""
        self._held += new
        may_end_call = is_last or any(character in new for character in form.LAST_CHARACTERS)
        content = ""
        while self._held:
            if self._awaits_closing:
                rest = self._held.lstrip()
                if form.closing.startswith(rest) and form.closing != rest and not is_last:
                    break
                self._held = rest.removeprefix(form.closing)
                self._awaits_closing = False
            elif not self._is_in_call:
                begin, self._is_in_call = form.find(self._held, is_first=not (self._has_content or self.calls))
                end = len(self._held) if is_last and not self._is_in_call else begin
                content += self._content(self._take(end), is_last=self._is_in_call)
                if not self._is_in_call:
                    break
            else:
                parsed = form.read(self._held) if may_end_call else None
                if not (parsed or is_last or is_cut):
                    break
                self._is_in_call = False
                content += self._take_calls(*parsed) if parsed else self._take_unfinished(is_cut)
        return content

    def _take_calls(self, calls: Sequence[Call], length: int) -> str:
        """Records the calls in the next `length` characters. Those are content, unless each call names a tool."""
        text = self._take(length)
        if not calls or any(call.name not in self._names for call in calls):
            return self._content(text)
        for name, arguments in calls:
            number = self._form.first_call + len(self.calls)
            self.calls.append({"id": call_id(number), "name": name, "arguments": arguments})
        self._awaits_closing = self._follows_call = True
        self._blanks = ""
        return ""

    def _take_unfinished(self, is_cut: bool) -> str:
        """The content of a call that the reply has ended in."""
        if not is_cut:  # it is malformed, but another call may begin inside it
            return self._content(self._take(1))
        self._cut_call = self._take(len(self._held))
        return self._trimmed(self._cut_call)

    def _take(self, length: int) -> str:
        text = self._held[:length]
        self._held = self._held[length:]
        return text


class CallDelta(NamedTuple):
    """The next part of a tool call, as OpenAI's streams have it."""

    number: int  # of the call in the reply
    name: str
    is_first: bool  # whether it begins the call
    arguments: str  # the next part of their JSON


class CallStream:
    """Gives out the calls that a `ReplyParser` finds while they are still being written.

    Whatever form the model writes its calls in, a call's deltas join to `json.dumps` of its arguments.
    """

    def __init__(self, form: CallFormat, tools: Tools) -> None:
        """JSON that names none of these tools is no call."""
        self._form = form
        self._names = tool_names(tools)
        # A schema is not thread-safe, so the sampler's cannot be used here.
        functions = [tool["function"] for tool in tools] if form.NEEDS_SCHEMAS else []
        self._schemas = {function["name"]: read_arguments_schema(function) for function in functions}
        self._sent: list[str] = []  # of each call's arguments
        self._whole_calls = 0  # that have gone out to their end
        self._parsed_length = 0  # of the open call, when it was last parsed

    @property
    def has_open_call(self) -> bool:
        """Whether a call has begun to go out, and has not ended."""
        return len(self._sent) > self._whole_calls

    def add(self, calls: Sequence[Mapping[str, Any]], open_call: str, *, is_last: bool = False) -> list[CallDelta]:
        """`calls` are all that are whole so far, and `open_call` is the text of any that follow."""
        known = [self._whole(Call(call["name"], call["arguments"])) for call in calls[self._whole_calls :]]
        if known:
            self._parsed_length = 0
        if len(open_call) > self._parsed_length * (1 if is_last else 1 + _GROWTH):
            self._parsed_length = len(open_call)
            unfinished = self._form.read_unfinished(open_call)
            # What has gone out cannot be taken back, so it must be a call that a grammar will see to its end.
            is_constrained = self._form.opened(open_call, self._names, is_first=True) is not None
            if unfinished and is_constrained and all(call.name in self._names for call in unfinished):
                known += [*map(self._whole, unfinished[:-1]), self._certain(unfinished[-1])]
        deltas = []
        for number, (name, text) in enumerate(known, start=self._whole_calls):
            is_first = number == len(self._sent)
            if is_first:
                self._sent.append("")
            if is_first or len(text) > len(self._sent[number]):
                deltas.append(CallDelta(number, name, is_first, text[len(self._sent[number]) :]))
                self._sent[number] = text
        self._whole_calls = len(calls)
        return deltas

    def _whole(self, call: Call) -> tuple[str, str]:
        """A finished call's name and JSON."""
        schema = self._schemas.get(call.name)
        return call.name, _json(self._form.typed(call.arguments, schema) if schema else call.arguments)

    def _certain(self, call: Call) -> tuple[str, str]:
        """An unfinished call's name, and as much of its JSON as will stay."""
        schema = self._schemas.get(call.name)
        arguments = self._form.typed_unfinished(call.arguments, schema) if schema else call.arguments
        opened = _json(arguments).rstrip("]}")
        return call.name, opened[:-1] if opened.endswith('"') else opened.rstrip(_WORD_CHARACTERS)


def _json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False)
