"""Carries a message's images through the code that knows only text, and turns them into tokens at the end.

On the way, each image is a *stand-in* in its message's text. The chat template gets it as a part, and writes a marker.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from litert_executor.errors import ContextFullError, OptionError
from litert_executor.images.files import MAX_IMAGES, ImageFile
from litert_executor.images.settings import ImageSettings
from litert_executor.images.tokens import PromptImage
from litert_executor.text.chat_template import Render, try_render
from litert_executor.text.markers import any_of
from litert_executor.text.tokenizer import Tokenizer

_STAND_IN = str(secrets.randbits(128))  # no user's text has it
_IMAGE_FIELDS = ("image", "path")  # transformers takes either
Parts = list[dict[str, Any]]


def user_message(images: Iterable[object], text: str) -> dict[str, Any]:
    """A message with these images before its text."""
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def checked_image_part(part: Mapping[str, Any], index: int) -> dict[str, Any]:
    given = next((part[field] for field in _IMAGE_FIELDS if part.get(field) is not None), None)
    if given is None:
        raise OptionError(
            f"An image in message {index} has no field image. Give a path, a file's bytes or a Pillow image there.",
            option="prompt",
        )
    return {"type": "image", "image": ImageFile.of(given)}


def image_parts(messages: Iterable[Any]) -> Parts:
    """The parts that are images, even in messages that have not been checked."""
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return [part for content in contents if isinstance(content, list) for part in content if is_image_part(part)]


def check_takes_images(messages: Sequence[Any], settings: ImageSettings | None, context: int) -> None:
    if image_parts(messages) and not settings:
        raise OptionError(
            "This model takes no images. Send only text, or use a model with a vision encoder, such as SmolVLM.",
            option="prompt",
        )
    check_image_count(messages, context)


def check_image_count(messages: Iterable[Any], context: int = 0) -> None:
    """Call it before the images are read."""
    count = len(image_parts(messages))
    if count > MAX_IMAGES:
        raise ContextFullError(
            f"The prompt has {count} images, and {MAX_IMAGES} are allowed. Send fewer.", context=context
        )


def text_of(content: str | Parts, image: str = "") -> str:
    """A checked message's content as one text, with `image` in place of each image."""
    return content if isinstance(content, str) else "".join(part.get("text", image) for part in content)


def with_stand_ins(message: Mapping[str, Any]) -> dict[str, Any]:
    return {**message, "content": text_of(message["content"], _STAND_IN)}


def showing_images(render: Render, settings: ImageSettings) -> Render:
    """A `Render` for messages with stand-ins. A template that knows no images gets their markers in its text."""
    probe = try_render(render, [{"role": "user", "content": [{"type": "image"}]}])
    shown = _as_parts if any_of(frozenset(settings.markers)).search(probe) else _with_marker(settings.markers[0])

    def rendering(messages: Sequence[Mapping[str, Any]], **keywords: Any) -> str:
        texts = [text_of(message["content"]) for message in messages]
        pairs = zip(messages, texts, strict=True)
        return render(
            [{**one, "content": shown(text)} if _STAND_IN in text else one for one, text in pairs], **keywords
        )

    return rendering


def _as_parts(text: str) -> str | Parts:
    pieces = filter(None, re.split(f"({_STAND_IN})", text))
    return [{"type": "image"} if piece == _STAND_IN else {"type": "text", "text": piece} for piece in pieces]


def _with_marker(marker: str) -> Callable[[str], str | Parts]:
    return lambda text: text.replace(_STAND_IN, marker)


def encode_with_images(text: str, images: Sequence[PromptImage], tokenizer: Tokenizer) -> list[int]:
    """The tokens of a rendered prompt, with the images' rows and labels in place of their markers."""
    settings = images[0].settings
    pending, *after_images = any_of(frozenset(settings.markers)).split(text)
    if len(after_images) != len(images):
        raise OptionError(
            f"The prompt has {len(images)} image(s), but the chat template writes {settings.markers[0]} "
            f"{len(after_images)} time(s). Use a template that shows each image once.",
            option="prompt",
        )
    tokens: list[int] = []
    for image, after in zip(images, after_images, strict=True):
        pending += settings.opening
        for number, tile in enumerate(image.tiles):
            tokens += tokenizer.encode(pending + tile.label, add_start=False)
            tokens += image.tokens(number)
            pending = ""
        pending = settings.closing + after
    return tokens + tokenizer.encode(pending, add_start=False)
