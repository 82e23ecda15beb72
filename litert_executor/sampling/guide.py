"""Holds each part of a reply to its rules: a thought to its budget, an answer and each tool call to their grammars."""

import copy
import json
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import OptionError
from litert_executor.sampling.grammar import Grammar, Vocabulary
from litert_executor.sampling.options import SamplingOptions
from litert_executor.sampling.reply_grammars import ReplyGrammars
from litert_executor.sampling.unique_items import UniqueItems
from litert_executor.text.detokenizer import Detokenizer
from litert_executor.text.language import Language
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_sequel
from litert_executor.text.reply_parser import ReplyForm
from litert_executor.text.thoughts import Phase, ThoughtSplitter

_LONGEST_OPENING = 256  # characters of the answer's end, in which a call's opening is looked for


class Guide:
    """A logits processor that reads the reply as it is drawn, and switches grammars on and off.

    Text between them is left alone, so a model that calls no tool writes what it would have written anyway.
    """

    def __init__(
        self,
        options: SamplingOptions,
        asked: PromptOptions,
        form: ReplyForm,
        language: Language,
        vocabulary: Callable[[], Vocabulary],
    ) -> None:
        self._form, self._stop_tokens, self._budget = form, language.stop_tokens, asked.thinking_budget
        self._text = Detokenizer(language.tokenizer, form.markers, keeps_first_space=True)
        self._thoughts = ThoughtSplitter(form.thoughts, form.phase)
        self._ending = encode_sequel(form.thoughts.ending, language.tokenizer, raw=True, context=_LONGEST_OPENING)
        self._dictated: list[int] = []  # what is left of that, once the budget is spent
        self._thought_tokens, self._answer = 0, ""  # the second since the thought or the last call
        self._names = [tool["function"]["name"] for tool in asked.tools or ()]
        self._is_one_call = form.has_one_call or asked.tool_choice in self._names
        self._is_call = self._has_called = self.is_complete = False
        has_sets = "uniqueItems" in (schema := str(options.json_schema))
        self._unique = self._first_unique = UniqueItems(json.loads(schema)) if has_sets else None

        self.grammar: Grammar | None = None  # the one in force
        self._call = self._after_thought = None
        self._may_call = bool(asked.callable_tools) and (form.has_calls_beside_format or not options.is_structured)
        if self._may_call or options.is_structured:
            tools = [tool for tool in asked.tools or () if tool["function"]["name"] in asked.callable_tools]
            grammars = ReplyGrammars(
                vocabulary(), options, form.calls, tools if self._may_call else (), is_single=self._is_one_call
            )
            self._call = grammars.call
        if (
            self._call
            and form.calls
            and (written := form.calls.opened(form.open_call, self._names, is_first=True)) is not None
        ):
            if not self._call.accepts(written):
                raise OptionError(
                    "The last message ends in a tool call that does not fit the tools. Correct it, or leave it out.",
                    option="continue_final_message",
                )
            self.grammar, self._is_call = self._call.after_text(written), True
        elif options.is_structured or asked.must_call:
            if form.may_think:
                self._after_thought = grammars.answer(may_call=self._may_call, gap=True)
            if form.phase is not Phase.THOUGHT:
                thought = form.thoughts.opening if form.may_think else ""
                self.grammar = grammars.answer(may_call=self._may_call, thought=thought)

    @staticmethod
    def is_needed(options: SamplingOptions, asked: PromptOptions) -> bool:
        return options.is_structured or bool(asked.tools) or asked.thinking_budget is not None

    def apply(self, logits: NDArray[np.float32]) -> None:
        is_thinking = self._thoughts.phase is Phase.THOUGHT
        if is_thinking and self._thought_tokens == self._budget:
            self._dictated = list(self._ending)
        if self._dictated:
            logits[:] = -np.inf
            logits[self._dictated[0]] = 0
        elif self.grammar:
            self.grammar.apply(logits)
        elif is_thinking and self._after_thought:  # an answer is still owed
            logits[[token for token in self._stop_tokens if token < len(logits)]] = -np.inf

    def rejects(self, token: int) -> bool:
        """Whether a token that `apply` has allowed must not be drawn after all.

        It may repeat an item of a set, or end a marker and go on with text that the next grammar forbids. Such tokens
        are too rare to mask.
        """
        if self.grammar:
            return bool((unique := self._unique_for(token)) and not unique.allows(token, self.grammar))
        was_thinking, thoughts = self._thoughts.phase is Phase.THOUGHT, copy.copy(self._thoughts)
        _, new = thoughts.add(copy.copy(self._text).add(token))
        if was_thinking and self._after_thought:
            return not self._after_thought.accepts(new)
        written = self._opened(self._answer + new)
        return written is not None and not (self._call and self._call.restarted().accepts(written))

    def advance(self, token: int) -> None:
        was_thinking = self._thoughts.phase is Phase.THOUGHT
        _, new = self._thoughts.add(self._text.add(token))
        self._answer += new
        self._thought_tokens += was_thinking
        del self._dictated[:1]
        if self.grammar:
            self._unique = (unique := self._unique_for(token)) and unique.after(self.grammar.bytes_of(token))
            self.grammar.advance(token)
        elif was_thinking and self._thoughts.phase is Phase.ANSWER and self._after_thought:
            self.grammar = self._after_thought.after_text(new)
            self._unique = self._first_unique and self._first_unique.after(new.encode())
        elif self._call and (written := self._opened(self._answer)) is not None:
            self.grammar, self._is_call = self._call.restarted().after_text(written), True
        if self.grammar and self.grammar.is_complete:
            self._end_grammar()

    def _end_grammar(self) -> None:
        self.grammar = None
        if self._thoughts.phase is not Phase.THOUGHT:
            is_call = self._is_call or self._is_answer_a_call(self._answer)
            self.is_complete = self._is_one_call or not is_call
            self._is_call, self._has_called, self._answer, self._unique = False, True, "", None

    def _opened(self, answer: str) -> str | None:
        if not (self._form.calls and self._names):
            return None
        is_first = len(answer) <= _LONGEST_OPENING and not self._has_called
        return self._form.calls.opened(answer[-_LONGEST_OPENING:], self._names, is_first=is_first)

    def _is_answer_a_call(self, answer: str) -> bool:
        """Whether a grammar that offered both has taken the way of a call."""
        if not (self._may_call and self._form.calls):
            return False
        opening = self._form.calls.opening
        return answer.lstrip().startswith(opening) if opening else self._opened(answer[:_LONGEST_OPENING]) is not None

    def _unique_for(self, token: int) -> UniqueItems | None:
        """The state of the answer's sets, unless the text turns out to be a marker's, or the token ends it."""
        if not (self._unique and self.grammar) or token in self._stop_tokens:
            return None
        start = (self._unique.text[:8] + self.grammar.bytes_of(token)).lstrip()
        openings = [self._form.thoughts.opening, *([self._form.calls.opening] if self._form.calls else [])]
        return None if any(start.startswith(one[:2].encode()) for one in openings if one) else self._unique
