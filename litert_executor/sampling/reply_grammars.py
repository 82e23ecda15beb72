"""The grammars of one reply: for its answer, for a tool call, and for the choice between those and a thought."""

from collections.abc import Callable

from litert_executor.errors import Error, OptionError
from litert_executor.sampling.grammar import Grammar
from litert_executor.sampling.vocabulary import Vocabulary
from litert_executor.structured.characters import whole_text
from litert_executor.structured.grammar import BLANKS, Match, State, States, blanks, end, literal
from litert_executor.structured.patterns import Pattern, PatternError
from litert_executor.structured.schema import Schema, read_answer_schema
from litert_executor.structured.strings import Strings
from litert_executor.structured.syntax import JsonSyntax
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.options import PromptOptions
from litert_executor.text.reply_parser import ReplyForm
from litert_executor.text.tools import Tools

_FREE_TEXT = end(None)  # the rest of the token that ends a call or opens a thought


class ReplyGrammars:
    def __init__(
        self, vocabulary: Vocabulary, options: PromptOptions, form: ReplyForm, tools: Tools, *, is_single: bool
    ) -> None:
        """`tools` are those that may be called. `is_single` allows only one call in a list."""
        if not vocabulary.stop_tokens:
            raise Error("This model has no stop token, so it could not end structured output. Set its eos_token_id.")
        self._vocabulary = vocabulary
        self._options = options
        self._form = form
        spelled = vocabulary.tokenizer.special_tokens_in(form.markers)
        self._markers = {token: text.encode() for token, text in spelled.items()}
        self.tools = {tool["function"]["name"]: ToolSchema(tool["function"]) for tool in tools}
        self.structured = _structured_answer(options, form.schema)
        self._call: Callable[[], States] | None = None
        self.call: Grammar | None = None  # of what follows a call's opening
        if form.calls and tools:
            call = form.calls.grammar(list(self.tools.values()), is_single=is_single)
            self._call = lambda: call(_FREE_TEXT)
            self.call = self._grammar(self._call(), "tools")

    def answer(self, *, follows_thought: bool = False, may_think: bool = False) -> Grammar:
        """The structured answer or a call, as the options allow, or else the opening of a thought."""
        states: list[State] = list(self.structured)
        if follows_thought and self._options.json_schema is None:
            states = list(blanks(states, "\n\n", allowed="\n"))
        if self._call and self._form.calls:
            states += blanks(literal(self._form.calls.opening, self._call))
        if may_think:
            states += blanks(literal(self._form.thoughts.opening, _FREE_TEXT))
        return self._grammar(states, self._options.structure or "tools")

    def _grammar(self, states: States, option: str) -> Grammar:
        # A number that is a whole answer is often followed by a sentence's period. Another digit would change it.
        ends_when_overruled = option == "json_schema"
        return Grammar(Match(states), option, self._vocabulary, self._markers, ends_when_overruled)


def _structured_answer(options: PromptOptions, schema: Schema | None) -> States:
    if options.json_schema is not None:
        schema = schema or read_answer_schema(str(options.json_schema))
        return blanks(JsonSyntax().value(schema.root_shapes, end(BLANKS)))
    if options.choices is not None:
        return whole_text(Strings(options.choices), end())
    if options.regex is None:
        return []
    try:
        states = whole_text(Strings(pattern=Pattern.of_regex(options.regex)), end())
        fault = "" if states else "no text matches it"
    except PatternError as error:
        fault = str(error)
    if fault:
        raise OptionError(f"The regex cannot be used: {fault}. Correct or simplify it.", option="regex")
    return states
