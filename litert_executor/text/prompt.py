"""Turns each form of prompt into token ids."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from litert_executor.errors import ContextFullError, OptionError
from litert_executor.executor.tree import integers
from litert_executor.images.settings import ImageSettings
from litert_executor.images.tokens import PromptImage
from litert_executor.structured import outline
from litert_executor.structured.schema import Schema
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.image_parts import check_takes_images, encode_with_images, image_parts, with_stand_ins
from litert_executor.text.messages import Messages, checked_message
from litert_executor.text.options import PromptOptions
from litert_executor.text.rendering import rendered
from litert_executor.text.tokenizer import Tokenizer

_LOGGER = logging.getLogger(__name__)
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_MOST_CHARACTERS_PER_TOKEN = 256  # far above any real text's


def encode_prompt(
    prompt: Prompt,
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    options: PromptOptions,
    *,
    context: int,
    schema: Schema | None = None,
    images: ImageSettings | None = None,
) -> list[int]:
    """The tokens of a string, of messages or of token ids. `schema` saves compiling `options.json_schema` again."""
    items: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt_items(prompt)
    is_chat = has_messages(items)
    if options.raw or template is None or not is_chat:
        _refuse_what_needs_a_template(options)
    if not is_chat:
        return _checked_ids(items, images)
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

    check_takes_images(items, images, context)
    messages = [checked_message(index, item) for index, item in enumerate(items)]
    shown = [PromptImage(part["image"], images) for part in image_parts(messages)] if images else []
    messages = list(map(with_stand_ins, messages))
    check_size(sum(len(message["content"]) + 1 for message in messages), context)

    def encoded(some: Messages) -> list[int]:
        text = rendered(some, tokenizer, template, options, images if shown else None)
        check_size(len(text), context)
        return encode_with_images(text, shown, tokenizer) if shown else tokenizer.encode(text, add_start=False)

    return _with_note_if_room(messages, _format_note(options, schema), encoded, tokenizer, options, context)


def _checked_ids(items: list[Any], images: ImageSettings | None) -> list[int]:
    tokens = integers(items, "A prompt that is neither a string nor messages", "prompt")
    if images and images.token and images.token in tokens:
        raise OptionError(
            f"The token {images.token} stands for an image's row, but ids hold no image. Give the messages instead.",
            option="prompt",
        )
    return tokens


def _with_note_if_room(
    messages: Messages,
    note: str,
    encoded: Callable[[Messages], list[int]],
    tokenizer: Tokenizer,
    options: PromptOptions,
    context: int,
) -> list[int]:
    """The tokens of the messages, with the format note if there is one and there is room for it."""
    if not note:
        return encoded(messages)

    # The note may take up to a third of the context that the messages leave. Only near that limit does it take a
    # second rendering to tell.
    longest_prompt = context - 3 * len(encode_continuation(note, tokenizer, raw=False, context=len(note)))
    with_note = encoded(_with_note(messages, note)) if longest_prompt >= 0 else None
    if with_note and len(with_note) <= longest_prompt:
        return with_note
    without_note = encoded(messages)
    if with_note and len(without_note) <= longest_prompt:
        return with_note
    _LOGGER.log(  # a long list of labels is routine, but a schema's descriptions are meant for the model
        logging.INFO if options.json_schema is None else logging.WARNING,
        "The model is not shown the format of its answer, which would take over a third of the context that is "
        "left. The answer will fit it all the same.",
    )
    return without_note


def _format_note(options: PromptOptions, schema: Schema | None) -> str:
    """The sentence that tells the model what form its answer must have, or ""."""
    if options.hide_format:
        return ""
    if options.json_schema is not None:
        return outline.schema_note(str(options.json_schema), schema)
    if options.choices is not None:
        return outline.choices_note(options.choices)
    return "" if options.regex is None else outline.regex_note(options.regex)


def _with_note(messages: Messages, note: str) -> Messages:
    """Puts the note at the end of the user's last message, so that the cached tokens before it stay of use."""
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            noted = message | {"content": f"{message['content']}\n\n{note}"}
            return [*messages[:index], noted, *messages[index + 1 :]]
    return [{"role": "system", "content": note}, *messages]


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


def encode_continuation(text: str | Sequence[int], tokenizer: Tokenizer, *, raw: bool, context: int) -> list[int]:
    """The tokens of a text that follows other tokens: it gets no start token, and no space before it."""
    if not isinstance(text, str):
        return list(text)
    check_size(len(text), context)
    text = text if raw else tokenizer.quote(text)
    lead = tokenizer.encode("\n", add_start=False)
    whole = tokenizer.encode(f"\n{text}", add_start=False)
    return whole[len(lead) :] if whole[: len(lead)] == lead else tokenizer.encode(text, add_start=False)


def check_size(characters: int, context: int) -> None:
    """Refuses a text that is so far beyond the context that tokenizing it would be slow, and in vain."""
    if characters > context * _MOST_CHARACTERS_PER_TOKEN:
        raise ContextFullError(
            f"The prompt has {characters:,} characters, but the context holds {context:,} tokens. Shorten it.",
            context=context,
        )


def has_messages(items: Iterable[object]) -> bool:
    return any(isinstance(item, Mapping) for item in items)


def prompt_items(prompt: object) -> list[Any]:
    """The messages or token ids of a prompt that is not a string."""
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | bytearray | Mapping | set | frozenset):
        with contextlib.suppress(TypeError):  # an array of no dimensions only claims to be iterable
            return list(prompt)
    raise OptionError(
        f"A prompt is a string, a list of messages or a list of token ids, not {type(prompt).__name__}.",
        option="prompt",
    )
