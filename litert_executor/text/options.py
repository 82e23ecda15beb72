"""The options that decide what the model is shown, and what form its reply must have."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from litert_executor import checks
from litert_executor.checks import option
from litert_executor.errors import OptionError
from litert_executor.structured.schema import MOST_CHARACTERS, checked_source, schema_text
from litert_executor.text.tools import Tools, checked_tools, tool_names

_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt"}
_STRUCTURES = ("json_schema", "regex", "choices")


def _parse_template_options(variables: object) -> dict[str, Any]:
    if not (isinstance(variables, Mapping) and all(isinstance(name, str) for name in variables)):
        raise OptionError(
            f"template_options must map names to values, not be {checks.shown(variables)}.", option="template_options"
        )
    reserved = variables.keys() & _RESERVED_VARIABLES
    if reserved:
        raise OptionError(
            f"template_options cannot set {min(reserved)}, which comes from the call itself.", option="template_options"
        )
    return dict(variables)


def _parse_choices(given: object) -> tuple[str, ...]:
    expected = f"a list of strings, none of them empty, with up to {MOST_CHARACTERS:,} characters in all"
    choices = checks.strings("choices", given, expected, MOST_CHARACTERS)
    if not choices:
        raise checks.invalid("choices", given, expected)
    checked_source("choices", "".join(choices))
    return choices


@dataclasses.dataclass(frozen=True)
class PromptOptions(checks.Options):
    raw: bool = option(False, "skip the chat template")
    thinking: bool | None = option(None, "switch the model's thinking on or off (default: as its template has it)")
    thinking_budget: int | None = option(None, "close the thought after this many tokens", ge=0)
    template_options: Mapping[str, Any] | None = option(
        None, "further variables of the chat template, as JSON", parse=_parse_template_options
    )
    continue_final_message: bool = option(False, "go on with the last message, and open no new turn")
    tools: Tools | None = option(None, "show the model the tools in this JSON file", parse=checked_tools)
    tool_choice: str = option("auto", "auto, none, required or the name of a tool (default: auto)")
    hide_format: bool = option(False, "do not show the model the schema, regex or choices that its answer must fit")
    json_schema: Mapping[str, Any] | str | type | None = option(  # once validated, it is JSON text
        None, "constrain the text to the JSON schema in this file", parse=schema_text
    )
    regex: str | None = option(
        None, "constrain the whole text to this regular expression", parse=functools.partial(checked_source, "regex")
    )
    choices: Sequence[str] | None = option(
        None, "the text is one of these strings; may be repeated", parse=_parse_choices
    )
    schema_class: Any = dataclasses.field(default=None, init=False)  # the pydantic class that `json_schema` was

    def __post_init__(self) -> None:
        if isinstance(self.json_schema, type):
            checks.store(self, schema_class=self.json_schema)
        super().__post_init__()
        self._take_thinking_from_template_options()
        self._check_tool_choice()
        structures = [name for name in _STRUCTURES if getattr(self, name) is not None]
        if len(structures) > 1:
            raise OptionError(
                f"{structures[0]} and {structures[1]} cannot both hold. Give one; a schema's strings can have a "
                "pattern.",
                option=structures[1],
            )

    @property
    def structure(self) -> str:
        """The name of the option that constrains the answer to a grammar, or ""."""
        return next((name for name in _STRUCTURES if getattr(self, name) is not None), "")

    @property
    def is_structured(self) -> bool:
        return bool(self.structure)

    @property
    def is_normalized(self) -> bool:
        """Whether the answer is JSON that is rewritten in one spelling, on one line."""
        if self.json_schema is None:
            return False
        guidance = json.loads(str(self.json_schema)).get("x-guidance")
        return not (isinstance(guidance, dict) and guidance.get("whitespace_flexible"))

    @property
    def callable_tools(self) -> list[str]:
        """The names of the tools that `tool_choice` allows."""
        if self.tool_choice in ("auto", "required"):
            return tool_names(self.tools)
        return [] if self.tool_choice == "none" else [self.tool_choice]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def _take_thinking_from_template_options(self) -> None:
        """`enable_thinking` is the templates' name for the `thinking` option."""
        if not self.template_options:
            return
        variables = dict(self.template_options)
        thinking = variables.pop("enable_thinking", None)
        checks.store(self, template_options=variables)
        if thinking is not None:
            checks.switch("enable_thinking in template_options", thinking)
            if self.thinking not in (None, thinking):
                raise OptionError("thinking and enable_thinking disagree. Give one of them.", option="thinking")
            checks.store(self, thinking=thinking)

    def _check_tool_choice(self) -> None:
        names = tool_names(self.tools)
        allowed = ["auto", "none", "required", *names] if names else ["auto", "none"]
        if self.tool_choice not in allowed:
            raise OptionError(
                f"With these tools, tool_choice must be one of {', '.join(allowed)}, "
                f"not {checks.shown(self.tool_choice)}.",
                option="tool_choice",
            )
        if self.is_structured and self.must_call:
            raise OptionError(
                f"With tool_choice {self.tool_choice!r} the reply is a call, so {self.structure} cannot hold. "
                "Leave one of them out.",
                option="tool_choice",
            )
