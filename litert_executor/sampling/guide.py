"""Constrains each part of a reply: a thought to its budget, and an answer and each tool call to their grammars."""

import codecs
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from litert_executor.errors import Error, OptionError
from litert_executor.sampling.grammar import Grammar, Logits, Pick, Vocabulary
from litert_executor.structured.grammar import BLANKS, Match, States, blanks, end, literal
from litert_executor.structured.schema import Schema, read_answer_schema
from litert_executor.structured.strings import Pattern, PatternError, Strings
from litert_executor.structured.syntax import JsonSyntax, whole_text
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.options import PromptOptions
from litert_executor.text.reply_parser import ReplyForm, ReplyParser
from litert_executor.text.thoughts import Phase, ThoughtSplitter
from litert_executor.text.tools import tool_names

_LONGEST_OPENING = 256  # characters at the answer's end, in which a call's opening is looked for
_FREE_TEXT = end(None)  # the rest of the token that ends a call or opens a thought


class Guide:
    """Reads the reply as it is drawn, and switches grammars on and off.

    The model draws as it would without a grammar, and is overruled only where one forbids that token. So a reply that
    fits is never changed.
    """

    def __init__(self, options: PromptOptions, form: ReplyForm, vocabulary: Vocabulary) -> None:
        self.grammar: Grammar | None = None  # the one in force
        self.is_complete = False  # whether nothing more may follow
        self._options = options
        self._form = form
        self._vocabulary = vocabulary
        markers = vocabulary.tokenizer.special_tokens_in(form.markers)
        self._markers = {token: text.encode() for token, text in markers.items()}
        self._open_bytes = b""  # of a character that is not whole yet
        self._answer = ""  # the text since the thought or the last call

        self._thoughts = ThoughtSplitter(form.thoughts, form.phase)
        self._thought_tokens = 0
        self._thought_ending: list[int] = []  # the tokens that are still to be forced, once the budget is spent

        self._names = tool_names(options.tools)  # with those that may not be called, whose calls are forbidden
        self._is_one_call = form.has_one_call or options.tool_choice in self._names
        self._is_in_call = False
        self._has_called = False

        self._tools = _callable_schemas(options, form)
        if (self._tools or options.is_structured) and not vocabulary.stop_tokens:
            raise Error("This model has no stop token, so it could not end structured output. Set its eos_token_id.")
        self.answer_grammar = _structured_answer(options, form.schema)  # it has no states if the answer is free
        self._call: Grammar | None = None  # of what follows a call's opening
        if form.calls and self._tools:
            states = form.calls.grammar(list(self._tools.values()), _FREE_TEXT, is_single=self._is_one_call)
            self._call = self._grammar_of(states, "tools")
        self._after_thought: Grammar | None = None
        self._start()

    @staticmethod
    def is_needed(options: PromptOptions) -> bool:
        return options.is_structured or bool(options.tools) or options.thinking_budget is not None

    def apply(self, logits: Logits) -> None:
        """Forces the thought's ending once its budget is spent."""
        if self._is_thinking and self._thought_tokens == self._options.thinking_budget:
            self._thought_ending = self._vocabulary.tokens_of(self._form.thoughts.ending, raw=True)
        if self._thought_ending:
            logits[:] = -np.inf
            logits[self._thought_ending[0]] = 0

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
        """Takes note of the token that was drawn."""
        was_thinking = self._is_thinking
        text, self._open_bytes = self._decoded(token)
        _, new = self._thoughts.add(text)
        self._answer += new
        self._thought_tokens += int(was_thinking)
        self._thought_ending = self._thought_ending[1:]
        if self.grammar:
            self.grammar = self.grammar.after(token)
        elif was_thinking and not self._is_thinking and self._after_thought:
            self.grammar = self._after_thought.after_bytes(new.encode() + self._open_bytes)
        else:
            self._enter_call_if_opened()
        while self.grammar and self.grammar.match.rest is not None:
            self._end_grammar(self.grammar.match.rest)

    def checked_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """A finished call, with its schema's types. Raises if it breaks a rule that no grammar has enforced."""
        assert self._form.calls
        tool = self._tools[call["name"]]
        return {**call, "arguments": tool.checked(self._form.calls.typed(call["arguments"], tool.schema))}

    @property
    def _is_thinking(self) -> bool:
        return self._thoughts.phase is Phase.THOUGHT

    def _start(self) -> None:
        """Switches on the grammar with which the reply begins, if there is one."""
        form = self._form
        written = form.calls.opened(form.open_call, self._names, is_first=True) if form.calls else None
        if self._call and written is not None:
            self._enter_call(written)
            if not self.grammar:
                raise OptionError(
                    "The last message ends in a tool call that does not fit the tools. Correct it, or leave it out.",
                    option="continue_final_message",
                )
        elif self._options.is_structured or self._options.must_call:
            if form.may_think:
                self._after_thought = self._reply_grammar(follows_thought=True)
            if form.phase is not Phase.THOUGHT:
                self.grammar = self._reply_grammar(may_think=form.may_think)

    def _reply_grammar(self, *, follows_thought: bool = False, may_think: bool = False) -> Grammar:
        """The grammar of the structured answer, of a call or of a thought's opening, as far as each is allowed."""
        states = list(self.answer_grammar)
        if follows_thought and self._options.json_schema is None:  # JSON may begin with blanks anyway
            states = list(blanks(states, "\n\n", allowed="\n"))
        if self._call and self._form.calls:
            call_states = self._call.match.states
            states += blanks(literal(self._form.calls.opening, lambda: call_states))
        if may_think:
            states += blanks(literal(self._form.thoughts.opening, _FREE_TEXT))
        return self._grammar_of(states, self._options.structure or "tools")

    def _grammar_of(self, states: States, option: str) -> Grammar:
        return Grammar(Match(states), option, self._vocabulary, self._markers)

    def _rejects(self, token: int) -> bool:
        """Whether a token is forbidden in free text: it may open a grammar, and go on in a way that breaks it."""
        owed_answer = self._after_thought if self._is_thinking else None
        if token in self._vocabulary.stop_tokens:
            return owed_answer is not None
        text, open_bytes = self._decoded(token)
        _, new = copy.copy(self._thoughts).add(text)
        if owed_answer:
            return bool(new) and owed_answer.after_bytes(new.encode() + open_bytes) is None
        written = self._opened(self._answer[-_LONGEST_OPENING:] + new)
        return written is not None and self._call_after(written, open_bytes) is None

    def _enter_call_if_opened(self) -> None:
        written = self._opened(self._answer)
        if written is not None:
            self._enter_call(written)

    def _enter_call(self, written: str) -> None:
        self.grammar = self._call_after(written, self._open_bytes)
        self._is_in_call = True

    def _call_after(self, written: str, open_bytes: bytes) -> Grammar | None:
        """The grammar of a call that has begun with this text. None if no call may begin so."""
        return self._call.after_bytes(written.encode() + open_bytes) if self._call else None

    def _end_grammar(self, rest: str) -> None:
        """`rest` is the text with which the last token went on beyond the grammar."""
        self.grammar = None
        if self._is_thinking:  # the grammar has only opened the thought
            return
        was_call = self._is_in_call or self._is_answer_a_call()
        self.is_complete = self._is_one_call or not was_call
        self._is_in_call = False
        self._has_called = True
        self._answer = rest
        if not self.is_complete:
            self._enter_call_if_opened()

    def _opened(self, answer: str) -> str | None:
        """The text of a call that has opened at the end of `answer`, or None."""
        if not (self._form.calls and self._names):
            return None
        is_first = len(self._answer) <= _LONGEST_OPENING and not self._has_called
        return self._form.calls.opened(answer[-2 * _LONGEST_OPENING :], self._names, is_first=is_first)

    def _is_answer_a_call(self) -> bool:
        """Whether the model has chosen a call, where the grammar allowed a structured answer too."""
        parser = ReplyParser(ReplyForm(phase=Phase.ANSWER, calls=self._form.calls), self._tools)
        parser.add(self._answer, is_last=True)
        return bool(parser.calls)

    def _decoded(self, token: int) -> tuple[str, bytes]:
        """The characters that a token completes, and the bytes that it leaves open."""
        data = self._open_bytes + (self._markers.get(token) or self._vocabulary.text_of(token))
        text, used = codecs.utf_8_decode(data, "replace", False)
        return text, data[used:]


def _callable_schemas(options: PromptOptions, form: ReplyForm) -> dict[str, ToolSchema]:
    """The schema of each tool that the reply may call, by name."""
    may_call = form.has_calls_beside_format or not options.is_structured
    names = set(options.callable_tools if may_call else ())
    functions = (tool["function"] for tool in options.tools or ())
    return {function["name"]: ToolSchema(function) for function in functions if function["name"] in names}


def _structured_answer(options: PromptOptions, schema: Schema | None) -> States:
    """The grammar of `json_schema`, `choices` or `regex`. `schema` is the first, if it has been compiled already."""
    if options.json_schema is not None:
        schema = schema or read_answer_schema(str(options.json_schema))
        return blanks(JsonSyntax().value(schema.root_shapes, end(BLANKS)))
    if options.choices is not None:
        return whole_text(Strings(options.choices), end())
    if options.regex is None:
        return []
    try:
        states = whole_text(Strings(pattern=Pattern.of_regex(options.regex)), end())
        if not states:
            raise PatternError("no text matches it")
    except PatternError as error:
        raise OptionError(f"The regex cannot be used: {error}. Correct or simplify it.", option="regex") from None
    return states
