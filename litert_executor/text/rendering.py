"""Puts messages and tools through a chat template, so that the model sees all of them."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.adapting import adapted
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.messages import Messages, plain_messages
from litert_executor.text.options import PromptOptions
from litert_executor.text.quoting import Quoter, quoted
from litert_executor.text.tokenizer import Tokenizer
from litert_executor.text.tools import Tools

Render = Callable[..., str]  # of messages
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the second is Granite 3's
_END_MARK = "8231579460213"  # shows where the last message ends. Digits pass unchanged through a template's filters.
_QUESTION: Messages = [{"role": "user", "content": "?"}]
_TOOL_VARIABLE = re.compile(r"(\w+_)?(tools|functions)(_json|_list)?|tool_(definitions|list)")


def rendered(messages: Messages, tokenizer: Tokenizer, template: ChatTemplate, options: PromptOptions) -> str:
    """The prompt's text, in which the messages' own text is quoted."""
    quoter = Quoter(tokenizer, template)
    try:
        messages = [quoter.message(message) for message in plain_messages(messages, template)]
        tools, variables = quoted([options.tools or None, _variables(template, options)], quoter.text)
    except (RecursionError, TypeError):
        raise OptionError(
            "A message or a tool is nested too deeply, holds itself or is not JSON. Flatten it.", option="prompt"
        ) from None

    render = functools.partial(template.render, opens_reply=not options.continue_final_message, variables=variables)
    render_all = _showing_tools(render, tools, template, variables) if tools else render
    if options.continue_final_message:
        messages[-1]["content"] += f"{_END_MARK} "
    messages = adapted(messages, render_all, quoter.calls)
    text = render_all(messages)
    if tools and text == _attempt(render, messages):  # some templates cannot do without
        raise OptionError(
            "This model's chat template does not show it any tools. Use a model that was made to call them.",
            option="tools",
        )
    if not options.continue_final_message:
        return text
    before, is_shown, after = text.rpartition(_END_MARK)
    if not is_shown:
        raise OptionError(
            "The chat template leaves out the end of the last message, so that cannot be continued.",
            option="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()  # as far as the template trims it


def _showing_tools(render: Render, tools: Tools, template: ChatTemplate, variables: Mapping[str, Any]) -> Render:
    """Renders with the tools where the template reads them.

    That is `tools` as a rule, but it may be another variable or, as for Phi-4-mini, a field of the system message.
    """

    def in_variable(name: str, form: object) -> Render:
        return functools.partial(render, variables={**variables, name: form})

    def in_system_message(name: str, form: object) -> Render:
        def showing(messages: Messages) -> str:
            has_system = messages[0]["role"] == "system"
            system, *others = messages if has_system else [{"role": "system", "content": ""}, *messages]
            return render([system | {name: form}, *others])

        return showing

    usual = functools.partial(render, tools=tools)
    without = _attempt(render, _QUESTION)
    if _attempt(usual, _QUESTION) not in ("", without):
        return usual
    forms = [tools, json.dumps([tool["function"] for tool in tools], ensure_ascii=False)]
    names = sorted(filter(_TOOL_VARIABLE.fullmatch, template.names - {"tools"}), reverse=True)
    others = [in_variable(name, form) for name in names for form in forms]
    others += [in_system_message(name, form) for name in ("tools", "functions") for form in forms]
    last_name = tools[-1]["function"]["name"]
    for showing in others:
        text = _attempt(showing, _QUESTION)
        if text.count(last_name) > without.count(last_name) and repr(tools) not in text:  # Python's form is not JSON
            return showing
    return usual


def _attempt(render: Render, messages: Messages) -> str:
    """Empty if the template refuses."""
    try:
        return render(messages)
    except OptionError:
        return ""


def _variables(template: ChatTemplate, options: PromptOptions) -> dict[str, Any]:
    variables = dict(options.template_options or {})
    for name in variables:
        if not template.reads(name):
            raise OptionError(
                f"This model's chat template has no variable {name:.100}. Leave it out of template_options.",
                option="template_options",
            )
    if options.thinking is None:
        return variables
    if switch := next(filter(template.reads, THINKING_SWITCHES), None):
        return variables | {switch: options.thinking}
    if options.thinking != bool(template.thoughts):
        fix = "Leave thinking out" if options.thinking else "Give thinking_budget=0, which ends a thought at once"
        raise OptionError(f"This model's chat template has no switch for thinking. {fix}.", option="thinking")
    return variables
