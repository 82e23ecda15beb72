"""All that a model needs to go between text and tokens."""

import dataclasses
from collections.abc import Iterable

from litert_executor.bundle.manifest import Manifest
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tokenizer import JsonTokenizer, Tokenizer


@dataclasses.dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    template_opening: str = ""  # Jinja that goes before a template that a program for LiteRT-LM gives
    suppressed_tokens: tuple[int, ...] = ()  # that are never drawn

    @classmethod
    def of(cls, tokenizer_json: bytes, manifest: Manifest, stop_tokens: Iterable[int]) -> "Language":
        template = ChatTemplate(manifest.chat_template, manifest.special_tokens) if manifest.chat_template else None
        return cls(JsonTokenizer(tokenizer_json), template, frozenset(stop_tokens))
