"""Renders messages and tools with a chat template. The model sees all of them, and their text is never a marker."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.images.settings import ImageSettings
from litert_executor.text.calls.detection import format_for_history
from litert_executor.text.chat_template import ChatTemplate, Render, try_render
from litert_executor.text.image_parts import showing_images
from litert_executor.text.markers import any_of
from litert_executor.text.messages import Messages, adapted, plain_messages
from litert_executor.text.options import PromptOptions
from litert_executor.text.thoughts import Phase, ThoughtSplitter
from litert_executor.text.tokenizer import Tokenizer
from litert_executor.text.tools import Tools

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the second is Granite 3's
_END_MARK = "8231579460213"  # shows where the last message ends. Digits pass unchanged through a template's filters.
_QUESTION: Messages = [{"role": "user", "content": "?"}]
_TOOL_VARIABLE = re.compile(r"(\w+_)?(tools|functions)(_json|_list)?|tool_(definitions|list)")


def rendered(
    messages: Messages,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    options: PromptOptions,
    images: ImageSettings | None = None,
) -> str:
    """The prompt's text, in which the messages' own text is quoted. `images` is for messages that have stand-ins."""
    quoter = Quoter(tokenizer, template)
    try:
        messages = [quoter.message(message) for message in plain_messages(messages, template)]
        tools = quoted(options.tools, quoter.text)
        variables = quoted(_variables(template, options), quoter.text)
    except (RecursionError, TypeError):
        raise OptionError(
            "A message or a tool is nested too deeply, holds itself or is not JSON. Flatten it.", option="prompt"
        ) from None

    render: Render = functools.partial(
        template.render, opens_reply=not options.continue_final_message, variables=variables
    )
    if images:
        render = showing_images(render, images)
    render_all = _showing_tools(render, tools, template, variables) if tools else render
    if options.continue_final_message:
        messages[-1]["content"] += f"{_END_MARK} "
    messages = adapted(messages, render_all, quoter.calls)
    text = render_all(messages)
    if tools and text == try_render(render, messages):  # some templates refuse to render without tools
        raise OptionError(
            "This model's chat template does not show it any tools. Use a model that was made to call them.",
            option="tools",
        )
    return _up_to_end_mark(text) if options.continue_final_message else text


def _up_to_end_mark(text: str) -> str:
    """The prompt without whatever the template has written after the last message."""
    before, is_shown, after = text.rpartition(_END_MARK)
    if not is_shown:
        raise OptionError(
            "The chat template leaves out the end of the last message, so that cannot be continued.",
            option="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()  # trimmed if the template trims messages


def _showing_tools(render: Render, tools: Tools, template: ChatTemplate, variables: Mapping[str, Any]) -> Render:
    """A `Render` that puts the tools where the template reads them.

    That is `tools` as a rule, but it may be another variable or, as for Phi-4-mini, a field of the system message.
    """

    def in_system_message(fields: dict[str, Any], messages: Messages) -> str:
        has_system = messages[0]["role"] == "system"
        system, *others = messages if has_system else [{"role": "system", "content": ""}, *messages]
        return render([system | fields, *others])

    usual = functools.partial(render, tools=tools)
    without = try_render(render, _QUESTION)
    if try_render(usual, _QUESTION) not in ("", without):
        return usual
    forms = [tools, json.dumps([tool["function"] for tool in tools], ensure_ascii=False)]
    names = sorted(filter(_TOOL_VARIABLE.fullmatch, template.names - {"tools"}), reverse=True)
    others = [functools.partial(render, variables={**variables, name: form}) for name in names for form in forms]
    others += [functools.partial(in_system_message, {name: form}) for name in ("tools", "functions") for form in forms]
    last_name = tools[-1]["function"]["name"]
    for showing in others:
        text = try_render(showing, _QUESTION)
        if text.count(last_name) > without.count(last_name) and repr(tools) not in text:  # Python's form is not JSON
            return showing
    return usual


def _variables(template: ChatTemplate, options: PromptOptions) -> dict[str, Any]:
    """The template's variables that the options set."""
    variables = dict(options.template_options or {})
    for name in variables:
        if not template.reads(name):
            raise OptionError(
                f"This model's chat template has no variable {name:.100}. Leave it out of template_options.",
                option="template_options",
            )
    if options.thinking is None:
        return variables
    switch = next(filter(template.reads, THINKING_SWITCHES), None)
    if switch:
        return variables | {switch: options.thinking}
    if options.thinking != bool(template.thoughts):
        fix = "Leave thinking out" if options.thinking else "Give thinking_budget=0, which ends a thought at once"
        raise OptionError(f"This model's chat template has no switch for thinking. {fix}.", option="thinking")
    return variables


def quoted(value: Any, quote: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with `quote` applied to each string and key."""
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, Mapping):
        return {quoted(key, quote): quoted(item, quote) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [quoted(item, quote) for item in value]
    return value


class Quoter:
    """Quotes the markers in messages, so that only the template's own become special tokens."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self.calls = format_for_history(template, tokenizer)
        self._markers = template_markers(tokenizer, template)

    def text(self, text: str) -> str:
        return self._tokenizer.quote(text, self._markers)

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """A quoted copy. An assistant's own thought and calls keep their markers."""
        copy = quoted(message, self.text)
        return copy | self._reply(message["content"]) if message["role"] == "assistant" else copy

    def _reply(self, content: str) -> dict[str, str]:
        """The fields of an assistant's message with this content."""
        markers = self._template.thoughts
        if not (markers and self._tokenizer.has_marker(markers.closing)):
            return {"content": self._answer(content)}
        before, is_closed, _ = content.partition(markers.closing)
        was_opened_by_prompt = is_closed and markers.opening not in before and self._prompt_opens_thought
        splitter = ThoughtSplitter(markers, Phase.THOUGHT if was_opened_by_prompt else Phase.START)
        thought, answer = splitter.add(content, is_last=True)
        if not splitter.has_thought:
            return {"content": self._answer(content)}
        if is_closed and "reasoning_content" in self._template.source:
            return {"reasoning_content": self.text(thought).strip(), "content": self._answer(answer).lstrip()}
        closing = markers.closing if is_closed else ""
        return {"content": markers.opening + self.text(thought) + closing + self._answer(answer)}

    def _answer(self, text: str) -> str:
        """Quotes an assistant's answer, but for the markers of its tool calls."""
        if not (self.calls.opening and self.calls.opening in text):
            return self.text(text)
        pattern = any_of(frozenset(self.calls.markup))
        markers = [*pattern.findall(text), ""]
        return "".join(self.text(part) + marker for part, marker in zip(pattern.split(text), markers, strict=True))

    @functools.cached_property
    def _prompt_opens_thought(self) -> bool:
        """Whether the template opens the model's thought for it: by default or, as MiniCPM5's, when it is asked to."""
        assert self._template.thoughts
        opening = self._template.thoughts.opening.rstrip()
        thinking = functools.partial(self._template.render, variables=dict.fromkeys(THINKING_SWITCHES, True))
        prompts = (try_render(render, _QUESTION) for render in (self._template.render, thinking))
        return any(prompt.rstrip().endswith(opening) for prompt in prompts)


def template_markers(tokenizer: Tokenizer, template: ChatTemplate) -> frozenset[str]:
    """The added tokens that are not special, but that the template uses as markers."""
    thought_opening = template.thoughts.opening if template.thoughts else ""
    markup = " ".join([template.source, thought_opening, *format_for_history(template, tokenizer).markup])
    return _used_in(markup, tokenizer.added_markers)


@functools.lru_cache(maxsize=8)
def _used_in(markup: str, added_markers: frozenset[str]) -> frozenset[str]:
    """The markers in `markup`, and any like <|user|>, which a template may put together from a role."""
    return frozenset(marker for marker in added_markers if marker in markup or marker.startswith("<|"))
