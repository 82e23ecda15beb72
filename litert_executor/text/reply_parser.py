"""One streaming parser of replies: thought, content and tool calls. Where the pieces end changes nothing."""

import dataclasses
from collections.abc import Collection
from typing import Any

from litert_executor.structured.schema import Schema
from litert_executor.text.calls.format import Call, CallFormat, call_id
from litert_executor.text.searching import MarkerFilter
from litert_executor.text.thoughts import FORMATS, Phase, ThoughtFormat, ThoughtSplitter


@dataclasses.dataclass(frozen=True)
class ReplyForm:
    """What a prompt says of the reply that will follow it."""

    thoughts: ThoughtFormat = FORMATS[0]
    phase: Phase = Phase.START
    may_think: bool = False  # whether a grammar must leave room for a thought
    calls: CallFormat | None = None
    open_call: str = ""  # the start of a call with which a continued message ends
    joins_prompt: bool = False  # whether it goes on from the prompt's text, so that a first space counts
    first_call: int = 0  # the number in its first call's id
    # What is left out of its content: markers that are tokens of their own, and those that the model can only spell.
    stray_tokens: frozenset[str] = frozenset()
    stray_markers: frozenset[str] = frozenset()
    schema: Schema | None = None  # `json_schema`, if it has been compiled for the prompt
    # The server has these two from OpenAI's API.
    has_one_call: bool = False  # whether it ends with its first call
    has_calls_beside_format: bool = False  # whether calls may take the place of a structured answer

    @property
    def markers(self) -> list[str]:
        """The texts that must show in the reply, even where they are special tokens."""
        return [self.thoughts.opening, self.thoughts.closing, *(self.calls.markers if self.calls else ())]


class ReplyParser:
    """Drops the blanks around a thought or a call. With neither, the content is the text."""

    def __init__(self, form: ReplyForm, names: Collection[str], *, is_exact: bool = False) -> None:
        """Only the tools of these `names` can be called.

        If the answer `is_exact`, a grammar has allowed all of it: only line breaks precede it, and no marker is stray.
        """
        self._thoughts = ThoughtSplitter(form.thoughts, form.phase)
        self._format = form.calls if names else None
        self._names = names
        self._gap = "\n" if is_exact else None
        self._strays = MarkerFilter(frozenset() if is_exact else form.stray_markers)
        self._stray_tokens = frozenset() if is_exact else form.stray_tokens
        self._stray_token = ""
        self._first_call = form.first_call
        self.calls: list[dict[str, Any]] = []  # each has "id", "name" and "arguments"
        self._held = ""  # of the answer: what may be part of a call
        self._cut_call = ""
        self._is_in_call = self._may_close = self._follows_call = False
        self._has_reasoning = self._has_content = False
        self._thought_blanks = self._blanks = ""  # that count only if more text follows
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
        return self._is_in_call or (self._may_close and bool(self._format and self._format.closing))

    @property
    def has_thought(self) -> bool:
        return self._thoughts.has_thought

    def add(self, text: str, token: str = "", *, is_last: bool = False, is_cut: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the content that have become certain.

        `token` is the text of the newest token. If a limit has cut the reply, a call that is under way stays in the
        content whole, so that it can be continued.
        """
        self._stray_token = token if token in self._stray_tokens else ""
        thought, answer = self._thoughts.add(text, is_last=is_last)
        content = self._split_calls(answer, is_last, is_cut) if self._format else self._prose(answer)
        if is_last:
            content += self._prose("", is_last=True)
        if is_last and not self._follows_call:
            content, self._blanks = content + self._blanks, ""
        return self._reasoning(thought), content

    def _reasoning(self, thought: str) -> str:
        thought = self._thought_blanks + thought if self._has_reasoning else thought.lstrip()
        certain = thought.rstrip()
        self._thought_blanks, self._has_reasoning = thought[len(certain) :], self._has_reasoning or bool(certain)
        return certain

    def _prose(self, text: str, *, is_last: bool = False) -> str:
        """`is_last` says that no marker can go on beyond this text."""
        return self._trimmed(self._strays.add(text.removesuffix(self._stray_token), is_last=is_last))

    def _trimmed(self, text: str) -> str:
        if self._follows_call:
            if not (text := text.lstrip()):
                return ""
            self._follows_call, self._blanks = False, "\n" * self._has_content
        elif self._thoughts.has_thought and not (self._has_content or self._blanks):
            text = text.lstrip(self._gap)
        text = self._blanks + text
        certain = text.rstrip() if self._format else text
        self._blanks, self._has_content = text[len(certain) :], self._has_content or bool(certain)
        return certain

    def _split_calls(self, new: str, is_last: bool, is_cut: bool) -> str:
        assert self._format
        form, text, content = self._format, self._held + new, []
        while text:
            if self._may_close:
                if form.closing.startswith(text.lstrip()) and form.closing != text.lstrip() and not is_last:
                    break
                text, self._may_close = text.lstrip().removeprefix(form.closing), False
            elif not self._is_in_call:
                begin, self._is_in_call = form.find(text, is_first=not (self._has_content or self.calls))
                begin = len(text) if is_last and not self._is_in_call else begin
                content.append(self._prose(text[:begin], is_last=self._is_in_call))
                text = text[begin:]
                if not self._is_in_call:
                    break
            elif found := form.read(text) if is_last or "}" in new or "]" in new else None:
                (calls, end), self._is_in_call = found, False
                if calls and all(call.name in self._names for call in calls):
                    self._add_calls(calls)
                else:
                    content.append(self._prose(text[:end]))
                text = text[end:]
            elif is_cut:
                content.append(self._trimmed(text))
                self._cut_call = text
                text, self._is_in_call = "", False
            elif is_last:  # it is malformed, so it stays text
                content.append(self._prose(text[0]))
                text, self._is_in_call = text[1:], False
            else:
                break
        self._held = text
        return "".join(content)

    def _add_calls(self, calls: list[Call]) -> None:
        for name, arguments in calls:
            self.calls.append({"id": call_id(self._first_call + len(self.calls)), "name": name, "arguments": arguments})
        self._may_close = self._follows_call = True
        self._blanks = ""
