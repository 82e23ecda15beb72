"""The options that decide what the model is shown."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from litert_executor import checks
from litert_executor.checks import option
from litert_executor.errors import OptionError
from litert_executor.structured.source import checked_source, schema_text
from litert_executor.text.tools import Tools, checked_tools, tool_names

_OURS = {"messages", "tools", "add_generation_prompt"}  # variables of a template
_STRUCTURES = ("json_schema", "regex", "choices")
_TOOL_CHOICES = ("auto", "none", "required")


@dataclasses.dataclass(frozen=True)
class PromptOptions:
    raw: bool = option(False, "skip the chat template")
    thinking: bool | None = option(None, "switch the model's thinking on or off (default: as its template has it)")
    thinking_budget: int | None = option(None, "close the thought after this many tokens")
    template_options: Mapping[str, Any] | None = option(None, "further variables of the chat template, as JSON")
    continue_final_message: bool = option(False, "go on with the last message, and open no new turn")
    tools: Tools | None = option(None, "show the model the tools in this JSON file")
    tool_choice: str = option("auto", "auto, none, required or the name of a tool (default: auto)")
    hide_format: bool = option(False, "do not show the model the schema, regex or choices that its answer must fit")
    json_schema: Mapping[str, Any] | str | type | None = option(
        None, "constrain the text to the JSON schema in this file"
    )
    regex: str | None = option(None, "constrain the whole text to this regular expression")
    choices: Sequence[str] | None = option(None, "the text is one of these strings; may be repeated")
    schema_class: Any = dataclasses.field(default=None, init=False)  # the pydantic class that `json_schema` was

    @property
    def structure(self) -> str:
        """The name of the option that holds the answer to a grammar, or ""."""
        return next((name for name in _STRUCTURES if getattr(self, name) is not None), "")

    @property
    def is_structured(self) -> bool:
        return bool(self.structure)

    @property
    def is_normalized(self) -> bool:
        """Whether the answer is JSON that is to be given one form, on one line."""
        if self.json_schema is None:
            return False
        guidance = json.loads(str(self.json_schema)).get("x-guidance")
        return not (isinstance(guidance, dict) and guidance.get("whitespace_flexible"))

    @property
    def callable_tools(self) -> list[str]:
        names = tool_names(self.tools or ())
        return {"auto": names, "required": names, "none": []}.get(self.tool_choice, [self.tool_choice])

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def __post_init__(self) -> None:
        checks.switch("raw", self.raw)
        checks.switch("hide_format", self.hide_format)
        checks.switch("continue_final_message", self.continue_final_message)
        if self.thinking is not None:
            checks.switch("thinking", self.thinking)
        budget = self.thinking_budget
        checks.store(
            self,
            thinking_budget=None if budget is None else checks.whole_number("thinking_budget", budget, 0),
            tools=None if self.tools is None else checked_tools(self.tools),
            schema_class=self.json_schema if isinstance(self.json_schema, type) else None,
            choices=None if self.choices is None else _checked_choices(self.choices),
            json_schema=None if self.json_schema is None else schema_text(self.json_schema),
            regex=None if self.regex is None else checked_source("regex", self.regex),
        )
        if len(given := [name for name in _STRUCTURES if getattr(self, name) is not None]) > 1:
            raise OptionError(
                f"{given[0]} and {given[1]} cannot both hold. Give one; a schema's strings can have a pattern.",
                option=given[1],
            )
        if self.template_options is not None:
            self._check_template_options(self.template_options)
        names = tool_names(self.tools or ())
        if self.tool_choice not in (choices := [*_TOOL_CHOICES[: 3 if names else 2], *names]):
            raise OptionError(
                f"With these tools, tool_choice must be one of {', '.join(choices)}, not {self.tool_choice!r:.100}.",
                option="tool_choice",
            )

    def _check_template_options(self, given: object) -> None:
        if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
            raise OptionError(
                f"template_options must map names to values, not be {given!r}.", option="template_options"
            )
        if taken := given.keys() & _OURS:
            raise OptionError(
                f"template_options cannot set {min(taken)}, which comes from the call itself.",
                option="template_options",
            )
        variables = dict(given)
        if (thinking := variables.pop("enable_thinking", None)) is not None:  # it is `thinking` by its template's name
            checks.switch("enable_thinking in template_options", thinking)
            if self.thinking not in (None, thinking):
                raise OptionError("thinking and enable_thinking disagree. Give one of them.", option="thinking")
            checks.store(self, thinking=thinking)
        checks.store(self, template_options=variables)


def _checked_choices(choices: object) -> tuple[str, ...]:
    listed = tuple(choices) if isinstance(choices, Iterable) and not isinstance(choices, str | bytes) else ()
    if not (listed and all(isinstance(one, str) and one for one in listed)):
        raise OptionError(
            f"choices must be a list of strings, none of them empty, not {choices!r:.200}.", option="choices"
        )
    checked_source("choices", "".join(listed))
    return listed
