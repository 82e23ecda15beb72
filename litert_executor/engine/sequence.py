"""The prompt and the tokens emitted after it, under the rules that end them."""

import itertools
from collections.abc import Sequence
from typing import Any

from litert_executor.engine.options import GenerateOptions
from litert_executor.engine.results import Piece
from litert_executor.images.tokens import plain
from litert_executor.structured.grammar import States
from litert_executor.text.detokenizer import ReplyText
from litert_executor.text.language import Language
from litert_executor.text.reply_parser import ReplyForm, ReplyParser


class TokenSequence:
    """A prompt and its answer so far. It turns tokens into text, and applies the rules that end the answer."""

    def __init__(
        self,
        prompt: list[int],
        options: GenerateOptions,
        form: ReplyForm,
        language: Language,
        context: int,
        answer_grammar: States = (),
    ) -> None:
        self.tokens = list(prompt)
        self.plain_tokens = plain(prompt)  # the same, with mere placeholders for images
        self.finish_reason: str | None = None
        self.ending: list[int] = []  # the stop token, once one is drawn
        call_stops = language.tokenizer.special_tokens_in([form.calls.stop] if form.calls else [])
        self.stop_tokens = () if options.ignore_eos else language.stop_tokens | call_stops.keys()
        # The last token is never cached, so a full cache has given one more than it holds.
        self._limit = context + 1
        self._reason_at_limit = "context"
        if options.max_tokens and len(prompt) + options.max_tokens <= self._limit:
            self._limit = len(prompt) + options.max_tokens
            self._reason_at_limit = "length"
        self._form = form
        self._marker_of = language.tokenizer.marker_of
        self._names = options.callable_tools
        # A structured answer is all content, even where it has the form of a call.
        self._is_all_answer = options.is_structured and not (form.has_calls_beside_format and self._names)
        self.parser = ReplyParser(form, () if self._is_all_answer else self._names, is_exact=options.is_structured)
        self._text = ReplyText(
            language.tokenizer,
            form,
            stops=[*options.stop, *(() if options.ignore_eos or options.is_structured else language.stop_strings)],
            keeps_first_space=options.is_structured or form.joins_prompt,
            json_grammar=answer_grammar if self._is_all_answer and options.is_normalized else (),
        )
        self.reasoning_tokens = 0
        self._event = options.cancel
        self._is_cancelled = False
        self._new_text = ""
        self._new_reasoning = ""
        self._new_content = ""
        self._drafted_by: list[str | None] = []  # for each character of the new text, and of what is held back

    @property
    def room(self) -> int:
        """How many more tokens may be emitted."""
        return self._limit - len(self.tokens)

    @property
    def has_cancel_event(self) -> bool:
        return self._event is not None

    def cancel(self) -> None:
        """Any thread may call it."""
        self._is_cancelled = True

    def is_cancelled(self) -> bool:
        """It stays true even if the event is cleared."""
        if self._event is not None and self._event.is_set():
            self.cancel()
        return self._is_cancelled

    def finish_if_cancelled(self) -> None:
        if not self.finish_reason and self.is_cancelled():
            self._finish("cancelled")

    def extend(self, drawn: Sequence[int], drafters: Sequence[str] = (), *, is_complete: bool = False) -> int:
        """Emits tokens until a rule ends the text. Returns how many it used, counting a stop token.

        `drafters` proposed the first of them. `is_complete` says that a grammar ends with the last.
        """
        used = 0
        for token, drafter in itertools.zip_longest(drawn, drafters):
            used += 1
            if token in self.stop_tokens:
                self.ending = [token]
                self._finish("stop")
            else:
                self._emit(token, drafter)
            if self.finish_reason:
                break
        if is_complete:
            if not self.finish_reason:
                self._finish("stop")
            self.finish_reason = "stop"  # even with the last token that there was room for
        return used

    def take_piece(self) -> Piece:
        """The text that has become final since the last call."""
        piece = Piece(
            self._new_text,
            None,
            self._drafted_by[: len(self._new_text)],
            reasoning=self._new_reasoning,
            content=self._new_content,
            end=len(self.tokens),
            calls=tuple(self.parser.calls),
            open_call=self.parser.open_call,
        )
        del self._drafted_by[: len(self._new_text)]
        self._new_text = self._new_reasoning = self._new_content = ""
        return piece

    def answer_as_calls(self, text: str) -> list[dict[str, Any]]:
        """The calls that a structured answer has the form of, once it has ended."""
        if not (self._is_all_answer and self._names):
            return []
        parser = ReplyParser(self._form, self._names)
        parser.add(text, is_last=True)
        return parser.calls

    def _emit(self, token: int, drafter: str | None) -> None:
        self.plain_tokens.append(token)
        self.tokens.append(token)
        self.reasoning_tokens += self.parser.is_thinking
        text = self._text.add(token, is_in_call=self.parser.is_calling)
        self._release(text, drafter, self._marker_of(token), is_last=self._text.has_stopped)
        if self._text.has_stopped:
            self.finish_reason = "stop"
        elif not self.room:
            self._finish(self._reason_at_limit)

    def _release(self, text: str, drafter: str | None, token: str = "", *, is_last: bool, is_cut: bool = False) -> None:
        reasoning, content = self.parser.add(text, token, is_last=is_last, is_cut=is_cut)
        self._new_text += text
        self._new_reasoning += reasoning
        self._new_content += content
        waiting = len(self._new_text) + self._text.held
        self._drafted_by += [drafter] * (waiting - len(self._drafted_by))

    def _finish(self, reason: str) -> None:
        # After a cancel, what the next token would have made a character is no text.
        text = self._text.finish(drops_open_bytes=reason == "cancelled", is_in_call=self.parser.is_calling)
        self.finish_reason = "stop" if self._text.has_stopped else reason
        self._release(text, None, is_last=True, is_cut=self.finish_reason != "stop")
