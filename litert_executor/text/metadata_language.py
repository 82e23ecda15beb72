"""The tokenizer, template and stop rules of a bundle from another exporter, as its LiteRT-LM metadata gives them."""

import json
from typing import Any

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.errors import DamagedBundleError, Error
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language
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


def metadata_language(bundle: Bundle) -> Language:
    metadata = bundle.metadata()
    source = metadata.jinja_prompt_template.removesuffix("\n") or _template_of_affixes(metadata)
    markup = " ".join([source, metadata.start_token.token_str, *(stop.token_str for stop in metadata.stop_tokens)])
    tokenizer = _tokenizer(bundle, markup)
    if any(token < 0 for given in (metadata.start_token, *metadata.stop_tokens) for token in given.token_ids.ids):
        raise DamagedBundleError.of(bundle.path, "damaged: its metadata has a negative token id")

    stop_tokens, stop_strings = [], []
    for tokens in (_tokens(stop, tokenizer) for stop in metadata.stop_tokens):
        # The exporter lists the end of a turn with all manner of text around it. Its special token alone is enough.
        if ending := tokens if len(tokens) == 1 else [token for token in tokens if token in tokenizer.special_tokens]:
            stop_tokens.append(ending[0])
        elif text := tokenizer.decode(tokens):
            stop_strings.append(text)

    variables = {"bos_token": "", "eos_token": ""}  # as LiteRT-LM has them
    if start := _tokens(metadata.start_token, tokenizer):
        tokenizer.start, variables["bos_token"] = start[0], tokenizer.spelling(start[0])
    opening = _AFTER_START if start and bundle.has_cpu_layout else ""
    if source and start:
        source = opening + source if opening else _WITH_START.format(source=source)
    template = _template(source, variables)
    suppressed = tuple(metadata.suppress_tokens.ids)
    return Language(tokenizer, template, frozenset(stop_tokens), tuple(stop_strings), opening, suppressed)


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
    """The metadata gives a token by its ids or by its text."""
    named = [token for token, text in tokenizer.special_tokens.items() if text == given.token_str]
    return list(given.token_ids.ids) or named or tokenizer.encode(given.token_str, add_start=False)


def _template_of_affixes(metadata: Any) -> str:
    """A chat template from the prefix and suffix that older bundles have for each role."""
    if not metadata.HasField("prompt_templates"):
        return ""
    given = metadata.prompt_templates
    roles = {"system": given.system, "user": given.user, "assistant": given.model}
    affixes = {role: [one.prefix, one.suffix] for role, one in roles.items()}
    return _FROM_AFFIXES.format(affixes=json.dumps(affixes, ensure_ascii=False))


def _template(source: str, variables: dict[str, str]) -> ChatTemplate | None:
    if not source:
        return None
    templates = [ChatTemplate(text, variables) for text in (source, _AS_PARTS + source)]
    return next(filter(_shows_content, templates), templates[0])


def _shows_content(template: ChatTemplate) -> bool:
    try:
        return _PROBE in template.render([{"role": "user", "content": _PROBE}])
    except Error:
        return False
