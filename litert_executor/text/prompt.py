"""Turns each form of prompt into token ids."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from litert_executor.drafters.tree import integers
from litert_executor.errors import ContextFullError, Error, OptionError
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.messages import checked_message, for_template, quoted
from litert_executor.text.options import PromptOptions
from litert_executor.text.tokenizer import Tokenizer

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_MAX_CHARACTERS_A_TOKEN = 256  # far above any real text's
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the second is Granite 3's
_END_MARK = "8231579460213"  # shows where the last message ends. Digits pass unchanged through a template's filters.


def encode_prompt(
    prompt: Prompt, tokenizer: Tokenizer, template: ChatTemplate | None, options: PromptOptions, *, context: int
) -> list[int]:
    items: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _as_list(prompt)
    has_messages = any(isinstance(item, Mapping) for item in items)
    if options.raw or template is None or not has_messages:
        _refuse_what_needs_a_template(options)
    if not has_messages:
        return integers(items, "A prompt that is neither a string nor messages", "prompt")
    if isinstance(prompt, str) and (options.raw or template is None):
        check_size(len(prompt), context)
        return tokenizer.encode(prompt if options.raw else tokenizer.quote(prompt), add_start=True)
    if options.raw:
        raise OptionError(
            "raw skips the chat template, which a list of messages needs. Give a string, or leave raw out.",
            option="raw",
        )
    if template is None:
        raise OptionError(
            "This model has no chat template, so it cannot take messages. Give a string or token ids.", option="prompt"
        )

    messages = [checked_message(index, item) for index, item in enumerate(items)]
    check_size(sum(len(message["content"]) + 1 for message in messages), context)
    text = _rendered(messages, tokenizer, template, options)
    check_size(len(text), context)
    return tokenizer.encode(text, add_start=False)


def _rendered(
    messages: list[dict[str, Any]], tokenizer: Tokenizer, template: ChatTemplate, options: PromptOptions
) -> str:
    try:
        messages = for_template(messages, template, tokenizer, has_tools=bool(options.tools))
        tools, variables = quoted([options.tools or None, _variables(template, options)], tokenizer)
    except (RecursionError, TypeError):
        raise OptionError(
            "A message or a tool is nested too deeply, holds itself or is not JSON. Flatten it.", option="prompt"
        ) from None
    if options.continue_final_message:
        messages[-1]["content"] += f"{_END_MARK} "
    render = functools.partial(
        template.render, messages, opens_reply=not options.continue_final_message, variables=variables
    )
    text = render(tools)
    if tools:
        without = None
        with contextlib.suppress(Error):  # some templates cannot do without
            without = render()
        if text == without:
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


def _variables(template: ChatTemplate, options: PromptOptions) -> dict[str, Any]:
    variables = dict(options.template_options or {})
    for name in variables:
        if not template.reads(name):
            raise OptionError(
                f"This model's chat template has no variable {name}. Leave it out of template_options.",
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


def _refuse_what_needs_a_template(options: PromptOptions) -> None:
    given = {
        "tools": options.tools,
        "thinking": options.thinking is not None,
        "template_options": options.template_options,
        "continue_final_message": options.continue_final_message,
    }
    for name in filter(given.get, given):
        raise OptionError(
            f"{name} {'go' if name.endswith('s') else 'goes'} through the chat template. Give a string or messages, "
            "without raw, to a model with one.",
            option=name,
        )


def encode_sequel(text: str | Sequence[int], tokenizer: Tokenizer, *, raw: bool, context: int) -> list[int]:
    """A text that follows other tokens, so that it gets neither a start token nor a space before it."""
    if not isinstance(text, str):
        return list(text)
    check_size(len(text), context)
    text = text if raw else tokenizer.quote(text)
    lead, whole = (tokenizer.encode(part, add_start=False) for part in ("\n", f"\n{text}"))
    return whole[len(lead) :] if whole[: len(lead)] == lead else tokenizer.encode(text, add_start=False)


def check_size(characters: int, context: int) -> None:
    """Refuses a text that is so far beyond the context that tokenizing it would be slow, and in vain."""
    if characters > context * _MAX_CHARACTERS_A_TOKEN:
        raise ContextFullError(
            f"The prompt has {characters:,} characters, but this bundle's context holds {context:,} tokens. "
            "Shorten it.",
            context=context,
        )


def _as_list(prompt: object) -> list[Any]:
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | bytearray | Mapping | set | frozenset):
        with contextlib.suppress(TypeError):  # an array of no dimensions only claims to be iterable
            return list(prompt)
    raise OptionError(
        f"A prompt is a string, a list of messages or a list of token ids, not {type(prompt).__name__}.",
        option="prompt",
    )
