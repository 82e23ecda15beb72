"""Constrains each part of a reply: a thought to its budget, and an answer and each tool call to their grammars."""

import codecs
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from litert_executor.errors import OptionError
from litert_executor.sampling.grammar import Grammar, Logits, Pick
from litert_executor.sampling.options import SamplingOptions
from litert_executor.sampling.reply_grammars import ReplyGrammars
from litert_executor.sampling.vocabulary import Vocabulary
from litert_executor.structured.grammar import States
from litert_executor.text.options import PromptOptions
from litert_executor.text.reply_parser import ReplyForm, ReplyParser
from litert_executor.text.thoughts import Phase, ThoughtSplitter
from litert_executor.text.tools import tool_names

_LONGEST_OPENING = 256  # characters of the answer's end, in which a call's opening is looked for


class Guide:
    """Reads the reply as it is drawn, and switches grammars on and off.

    The model draws as it would without one, and is overruled only where a grammar forbids that token. So a reply that
    fits is never changed.
    """

    def __init__(self, options: SamplingOptions, asked: PromptOptions, form: ReplyForm, vocabulary: Vocabulary) -> None:
        self.grammar: Grammar | None = None  # the one in force
        self.is_complete = False
        self._form = form
        self._vocabulary = vocabulary
        self._markers = vocabulary.tokenizer.special_tokens_in(form.markers)
        self._open_bytes = b""  # of a character that is not whole yet
        self._answer = ""  # since the thought or the last call

        self._thoughts = ThoughtSplitter(form.thoughts, form.phase)
        self._budget = asked.thinking_budget
        self._thought_tokens = 0
        self._dictated: list[int] = []  # what is left of the thought's ending, once the budget is spent
        self._after_thought: Grammar | None = None

        self._names = tool_names(asked.tools or ())
        self._is_one_call = form.has_one_call or asked.tool_choice in self._names
        self._is_in_call = self._has_called = False
        may_call = form.has_calls_beside_format or not asked.is_structured
        callable_names = set(asked.callable_tools if may_call else ())
        tools = [tool for tool in asked.tools or () if tool["function"]["name"] in callable_names]
        self._grammars = None
        if tools or asked.is_structured:
            self._grammars = ReplyGrammars(vocabulary, asked, form, tools, is_single=self._is_one_call)
            self._start(self._grammars, is_constrained=asked.is_structured or asked.must_call)

    @staticmethod
    def is_needed(options: SamplingOptions, asked: PromptOptions) -> bool:
        return asked.is_structured or bool(asked.tools) or asked.thinking_budget is not None

    def apply(self, logits: Logits) -> None:
        if self._is_thinking and self._thought_tokens == self._budget:
            self._dictated = self._vocabulary.tokens_of(self._form.thoughts.ending, raw=True)
        if self._dictated:
            logits[:] = -np.inf
            logits[self._dictated[0]] = 0

    def choose(self, logits: Logits, pick: Pick) -> int | None:
        """The token that `pick` draws or, if that is forbidden, another. None if all are. It may change the logits."""
        token = pick(logits)
        if self.grammar:
            return token if token is None or self.grammar.allows(token) else self.grammar.redraw(logits, pick)
        while token is not None and self._rejects(token):
            logits[token] = -np.inf
            token = pick(logits)
        return token

    def advance(self, token: int) -> None:
        was_thinking = self._is_thinking
        text, self._open_bytes = self._decoded(token)
        _, new = self._thoughts.add(text)
        self._answer += new
        self._thought_tokens += was_thinking
        del self._dictated[:1]
        if self.grammar:
            self.grammar = self.grammar.after(token)
        elif was_thinking and not self._is_thinking and self._after_thought:
            self.grammar = self._after_thought.after_bytes(new.encode() + self._open_bytes)
        else:
            self._open_call()
        while self.grammar and self.grammar.match.rest is not None:
            self._end_grammar(self.grammar.match.rest)

    @property
    def answer_grammar(self) -> States:
        """That of a structured answer. It has no states if there is none."""
        return self._grammars.structured if self._grammars else ()

    def checked_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """Raises if a finished call breaks a part of its tool's schema that no grammar has enforced."""
        assert self._grammars
        return {**call, "arguments": self._grammars.tools[call["name"]].checked(call["arguments"])}

    @property
    def _is_thinking(self) -> bool:
        return self._thoughts.phase is Phase.THOUGHT

    def _start(self, grammars: ReplyGrammars, *, is_constrained: bool) -> None:
        form = self._form
        written = form.calls.opened(form.open_call, self._names, is_first=True) if form.calls else None
        if grammars.call and written is not None:
            self.grammar, self._is_in_call = grammars.call.after_bytes(written.encode()), True
            if not self.grammar:
                raise OptionError(
                    "The last message ends in a tool call that does not fit the tools. Correct it, or leave it out.",
                    option="continue_final_message",
                )
        elif is_constrained:
            self._after_thought = grammars.answer(follows_thought=True) if form.may_think else None
            if form.phase is not Phase.THOUGHT:
                self.grammar = grammars.answer(may_think=form.may_think)

    def _rejects(self, token: int) -> bool:
        """Whether a token must not be drawn in free text. It may open a grammar, and go on as that forbids."""
        owes_answer = self._is_thinking and self._after_thought
        if token in self._vocabulary.stop_tokens:
            return bool(owes_answer)
        text, open_bytes = self._decoded(token)
        _, new = copy.copy(self._thoughts).add(text)
        if self._after_thought and owes_answer:
            return bool(new) and self._after_thought.after_bytes(new.encode() + open_bytes) is None
        written = self._opened(self._answer[-_LONGEST_OPENING:] + new)
        return written is not None and self._call_after(written, open_bytes) is None

    def _open_call(self) -> None:
        written = self._opened(self._answer)
        if written is not None:
            self.grammar, self._is_in_call = self._call_after(written, self._open_bytes), True

    def _call_after(self, written: str, open_bytes: bytes) -> Grammar | None:
        call = self._grammars and self._grammars.call
        return call.after_bytes(written.encode() + open_bytes) if call else None

    def _end_grammar(self, rest: str) -> None:
        """`rest` is the text with which the last token went on beyond the grammar."""
        self.grammar = None
        if self._is_thinking:  # the grammar has only opened the thought
            return
        is_call = self._is_in_call or self._is_answer_a_call()
        self.is_complete = self._is_one_call or not is_call
        self._is_in_call, self._has_called, self._answer = False, True, rest
        if not self.is_complete:
            self._open_call()

    def _opened(self, answer: str) -> str | None:
        if not (self._form.calls and self._names):
            return None
        is_first = len(self._answer) <= _LONGEST_OPENING and not self._has_called
        return self._form.calls.opened(answer[-2 * _LONGEST_OPENING :], self._names, is_first=is_first)

    def _is_answer_a_call(self) -> bool:
        """Whether a grammar that offered both has taken the way of a call."""
        if not (self._grammars and self._grammars.call and self._form.calls):
            return False
        parser = ReplyParser(ReplyForm(phase=Phase.ANSWER, calls=self._form.calls), self._grammars.tools)
        parser.add(self._answer, is_last=True)
        return bool(parser.calls)

    def _decoded(self, token: int) -> tuple[str, bytes]:
        """The characters that a token completes, and the bytes that it leaves open."""
        own = self._markers[token].encode() if token in self._markers else self._vocabulary.text_of(token)
        data = self._open_bytes + own
        text, used = codecs.utf_8_decode(data, "replace", False)
        return text, data[used:]
