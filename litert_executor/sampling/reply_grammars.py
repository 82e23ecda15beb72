"""The grammars of one reply: for its answer, for a tool call, and for the choice between those and a thought."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.sampling import schema_depth, schemas
from litert_executor.sampling.grammar import Grammar, Vocabulary
from litert_executor.sampling.options import SamplingOptions
from litert_executor.text.calls.format import CallFormat
from litert_executor.text.lark import SPACING, Lark, literal
from litert_executor.text.tools import Tools

_LOGGER = logging.getLogger(__name__)
_ANY_ARGUMENTS = {"type": "object"}
_ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]


class ReplyGrammars:
    def __init__(
        self,
        vocabulary: Vocabulary,
        options: SamplingOptions,
        calls: CallFormat | None,
        tools: Tools,
        *,
        is_single: bool,
    ) -> None:
        """`tools` are those that may be called. `is_single` allows only one call in a list."""
        self._is_single = is_single
        self._vocabulary, self._options, self._calls = vocabulary, options, calls
        self._schemas = {tool["function"]["name"]: _arguments(tool) for tool in tools}
        self.call: Grammar | None = None  # of what follows a call's opening
        if calls and tools:
            try:
                self.call = self._of_calls(self._schemas)
            except OptionError:  # the model can still call a tool whose schema does not compile
                self._schemas = {name: self._enforceable(name, schema) for name, schema in self._schemas.items()}
                self.call = self._of_calls(self._schemas)

    def answer(self, *, may_call: bool, gap: bool = False, thought: str = "") -> Grammar:
        """The structured answer, or else a call or the opening of a `thought`. A `gap` of line breaks may go first."""
        options, lark, branches = self._options, Lark(self._vocabulary.markers), []
        own = self._own_answer() if options.is_structured else None
        if own and not (may_call or gap or thought):
            return Grammar(own, options.structure, self._vocabulary)
        branches += ["@answer"] if own else []
        if may_call and self._calls:
            branches.append(
                f"{lark.marker(self._calls.opening)} {self._calls.rule(lark, self._schemas, is_single=self._is_single)}"
            )
        start = "/\\n{1,2}/? " * gap + f"({' | '.join(branches)})"
        start += f" | {lark.marker(thought)}" if thought else ""
        parts = [{"lark_grammar": lark.source(start)}, *([{"name": "answer", **own}] if own else [])]
        return Grammar(parts, options.structure if own else "tools", self._vocabulary)

    def _own_answer(self) -> dict[str, Any]:
        from llguidance import LLMatcher

        if self._options.choices:
            return {"lark_grammar": f"start: {' | '.join(map(literal, self._options.choices))}"}
        if self._options.regex is not None:
            return json.loads(LLMatcher.grammar_from_regex(self._options.regex))["grammars"][0]
        schema = schemas.compilable(json.loads(str(self._options.json_schema)), keeps_unique_items=False)
        own = schema.get("x-guidance", {})
        return {"json_schema": schema | {"x-guidance": SPACING | own if isinstance(own, dict) else own}}

    def _of_calls(self, arguments: Mapping[str, Any]) -> Grammar:
        assert self._calls
        lark = Lark(self._vocabulary.markers)
        try:
            source = lark.source(self._calls.rule(lark, arguments, is_single=self._is_single))
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise OptionError(f"The tools cannot be used: a schema is malformed ({error}).", option="tools") from None
        grammar = Grammar({"lark_grammar": source}, "tools", self._vocabulary)
        if lark.unenforced:
            _LOGGER.warning("In this model's tool calls, %s cannot be enforced.", ", ".join(sorted(lark.unenforced)))
        return grammar

    def _enforceable(self, name: str, schema: dict[str, Any]) -> dict[str, Any]:
        """The schema, or else as much of it as compiles."""
        if not (fault := self._fault(name, schema)):
            return schema
        lenient = schema | {"x-guidance": {"lenient": True, "coerce_one_of": True}}
        if isinstance(listed := schema.get("properties"), dict):  # one that does not compile keeps only its type
            lenient["properties"] = {
                key: {"type": one.get("type", _ANY_TYPE) if isinstance(one, dict) else _ANY_TYPE}
                if self._fault(name, lenient | {"properties": {key: one}, "required": []})
                else one
                for key, one in listed.items()
            }
        is_hopeless = bool(self._fault(name, lenient))
        extent = "not held to" if is_hopeless else "held to only part of"
        _LOGGER.warning("Calls of %s are %s its schema. %s", name, extent, fault)
        return _ANY_ARGUMENTS if is_hopeless else lenient

    def _fault(self, name: str, schema: dict[str, Any]) -> OptionError | None:
        try:
            self._of_calls({name: schema})
        except OptionError as error:
            return error
        return None


def _arguments(tool: Mapping[str, Any]) -> dict[str, Any]:
    try:
        schema = schemas.arguments_schema(tool)
        if schema_depth.depth(schema) <= schema_depth.MOST_LEVELS:
            return schema
    except (OptionError, RecursionError):
        pass
    _LOGGER.warning("Calls of %s are not held to its schema, which is too large or too deep.", tool["function"]["name"])
    return _ANY_ARGUMENTS
