"""A model's tokenizer, chat template and stop rules, from our manifest or from LiteRT-LM's metadata."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.manifest import Manifest
from litert_executor.errors import DamagedBundleError, Error
from litert_executor.text.chat_template import ChatTemplate, try_render
from litert_executor.text.tokenizer import JsonTokenizer, Tokenizer

_PROBE = "probe0"
# LiteRT-LM hands each message's content over as a list of parts, and a template that was written for it may need that.
_AS_PARTS = """\
{%- set split = namespace(messages=[]) -%}
{%- for message in messages -%}
{%- set split.messages = split.messages + [dict(message, content=[{"type": "text", "text": message.content}])] -%}
{%- endfor -%}
{%- set messages = split.messages -%}{{- '' }}"""
# LiteRT-LM puts the start token before whatever the template writes, and gives the template an empty bos_token.
_AFTER_START = "{{- bos_token -}}{%- set bos_token = '' -%}{{- '' }}"
# A bundle in the NPU layout gets no second start token where its template spells one out.
_WITH_START = """\
{{%- set rendered %}}{{{{ '' }}}}{source}{{%+ endset -%}}
{{{{- ('' if rendered.startswith(bos_token) else bos_token) + rendered -}}}}"""
_FROM_AFFIXES = """\
{{%- set affixes = {affixes} -%}}
{{%- for message in messages -%}}
{{{{- affixes[message.role][0] + message.content + affixes[message.role][1] -}}}}
{{%- endfor -%}}
{{{{- affixes.assistant[0] if add_generation_prompt else '' -}}}}"""


@dataclasses.dataclass(frozen=True)
class Language:
    """All that a model needs to go between text and tokens."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    template_opening: str = ""  # Jinja to put before a template that a LiteRT-LM program passes in
    suppressed_tokens: tuple[int, ...] = ()  # that are never drawn

    @classmethod
    def of(cls, tokenizer_json: bytes, manifest: Manifest, stop_tokens: Iterable[int]) -> "Language":
        template = ChatTemplate(manifest.chat_template, manifest.special_tokens) if manifest.chat_template else None
        return cls(JsonTokenizer(tokenizer_json), template, frozenset(stop_tokens))


def metadata_language(bundle: Bundle) -> Language:
    """The language of a bundle from another exporter, which has no manifest."""
    metadata = bundle.metadata()
    source = metadata.jinja_prompt_template.removesuffix("\n") or _template_of_affixes(metadata)
    listed_tokens = [metadata.start_token, *metadata.stop_tokens]
    tokenizer = _tokenizer(bundle, " ".join([source, *(listed.token_str for listed in listed_tokens)]))
    if any(token < 0 for listed in listed_tokens for token in listed.token_ids.ids):
        raise DamagedBundleError.of(bundle.path, "damaged: its metadata has a negative token id")
    stop_tokens, stop_strings = _stops(metadata, tokenizer)

    variables = {"bos_token": "", "eos_token": ""}  # as LiteRT-LM has them
    start = _tokens(metadata.start_token, tokenizer)
    if start:
        tokenizer.start = start[0]
        variables["bos_token"] = tokenizer.spelling(start[0])
    opening = _AFTER_START if start and bundle.has_cpu_layout else ""
    if source and start:
        source = opening + source if opening else _WITH_START.format(source=source)
    template = _template(source, variables) if source else None
    return Language(tokenizer, template, stop_tokens, stop_strings, opening, tuple(metadata.suppress_tokens.ids))


def _stops(metadata: Any, tokenizer: Tokenizer) -> tuple[frozenset[int], tuple[str, ...]]:
    """The stop tokens, and the stop strings that no one token stands for."""
    stop_tokens = []
    stop_strings = []
    for stop in metadata.stop_tokens:
        tokens = _tokens(stop, tokenizer)
        # The exporter lists the end of a turn with all manner of text around it. Its special token alone is enough.
        endings = [token for token in tokens if len(tokens) == 1 or token in tokenizer.special_tokens]
        if endings:
            stop_tokens.append(endings[0])
        else:
            stop_strings.append(tokenizer.decode(tokens))
    return frozenset(stop_tokens), tuple(filter(None, stop_strings))


def _tokenizer(bundle: Bundle, markup: str) -> Tokenizer:
    from litert_executor.text.sentencepiece_tokenizer import SentencePieceTokenizer  # our own bundles never need it

    try:
        if contract.SENTENCEPIECE in bundle.sections:
            return SentencePieceTokenizer(bundle.read(contract.SENTENCEPIECE), markup)
        return JsonTokenizer(bundle.tokenizer_json())
    except Error:
        raise
    except Exception:  # zlib, protobuf and the two libraries share no exception type
        raise DamagedBundleError.of(bundle.path, "damaged: its tokenizer cannot be read") from None


def _tokens(given: Any, tokenizer: Tokenizer) -> list[int]:
    """The ids of a token in the metadata, which gives either its ids or its text."""
    named = [token for token, text in tokenizer.special_tokens.items() if text == given.token_str]
    return list(given.token_ids.ids) or named or tokenizer.encode(given.token_str, add_start=False)


def _template_of_affixes(metadata: Any) -> str:
    """A chat template from the prefix and suffix that older bundles have for each role."""
    if not metadata.HasField("prompt_templates"):
        return ""
    given = metadata.prompt_templates
    roles = {"system": given.system, "user": given.user, "assistant": given.model}
    affixes = {role: [turn.prefix, turn.suffix] for role, turn in roles.items()}
    return _FROM_AFFIXES.format(affixes=json.dumps(affixes, ensure_ascii=False))


def _template(source: str, variables: dict[str, str]) -> ChatTemplate:
    """The template, which is given each message's content as a list of parts if it cannot show a string."""
    templates = [ChatTemplate(text, variables) for text in (source, _AS_PARTS + source)]
    question = [{"role": "user", "content": _PROBE}]
    return next((template for template in templates if _PROBE in try_render(template.render, question)), templates[0])
