"""A model's tokenizer, chat template and stop rules."""

import dataclasses
from collections.abc import Iterable

from litert_executor.bundle.manifest import Manifest
from litert_executor.images.settings import ImageSettings
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tokenizer import JsonTokenizer, Tokenizer


@dataclasses.dataclass(frozen=True)
class Language:
    """All that a model needs to go between text and tokens."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    suppressed_tokens: tuple[int, ...] = ()  # that are never drawn
    plugin_template: ChatTemplate | None = None  # of another exporter's bundle: LiteRT-LM chats even without turns
    images: ImageSettings | None = None  # if it takes any

    @classmethod
    def of(cls, tokenizer_json: bytes, manifest: Manifest, stop_tokens: Iterable[int]) -> "Language":
        template = ChatTemplate(manifest.chat_template, manifest.special_tokens) if manifest.chat_template else None
        images = ImageSettings(**manifest.images) if manifest.images else None
        return cls(JsonTokenizer(tokenizer_json), template, frozenset(stop_tokens), images=images)
