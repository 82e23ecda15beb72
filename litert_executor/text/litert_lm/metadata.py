"""The language of a bundle from another exporter, from its LlmMetadata. docs/litert-lm-bundles.md lists the fields."""

import dataclasses
import logging
import re
from typing import Any

from google.protobuf.message import DecodeError

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import REMEDY, Bundle
from litert_executor.errors import BundleError, DamagedBundleError, Error
from litert_executor.images.settings import ImageSettings
from litert_executor.text.language import Language
from litert_executor.text.litert_lm import built_in
from litert_executor.text.litert_lm.images import NoImagesError, image_settings
from litert_executor.text.litert_lm.model_types import MODEL_TYPES, declared_calls, type_name, type_settings
from litert_executor.text.litert_lm.template import THOUGHT_CHANNEL, Conventions, LiteRtLmTemplate
from litert_executor.text.thoughts import FORMATS, ThoughtFormat
from litert_executor.text.tokenizer import JsonTokenizer, Tokenizer

_LOGGER = logging.getLogger(__name__)
_FOLLOWED_RELEASE = (0, 20)  # of LiteRT-LM
_GEMMA_TURN = (105, "<start_of_turn>")  # by this token LiteRT-LM knows Gemma 3 in a bundle that names no type


def metadata_language(bundle: Bundle) -> Language:
    metadata = bundle.metadata()
    name = type_name(metadata)
    if name and name not in MODEL_TYPES:
        raise BundleError(
            f"The bundle {bundle.path} has the llm_model_type {name}, which we cannot run. {REMEDY}", path=bundle.path
        )
    listed_tokens = [metadata.start_token, *metadata.stop_tokens]
    if any(token < 0 for listed in listed_tokens for token in listed.token_ids.ids):
        raise DamagedBundleError.of(bundle.path, "damaged: its metadata has a negative token id")
    _warn_of_what_is_not_followed(bundle, metadata)

    source, conventions = _chat(bundle, metadata, name or "generic_model")
    tokenizer = _tokenizer(bundle, _markup(metadata, source, conventions))
    token, text = _GEMMA_TURN
    if not name and (tokenizer.has_text(token) or tokenizer.marker_of(token)) and tokenizer.spelling(token) == text:
        name = "gemma3"
        source, conventions = _chat(bundle, metadata, name)
        tokenizer = _tokenizer(bundle, _markup(metadata, source, conventions))

    start = _tokens(metadata.start_token, tokenizer)
    if start:
        tokenizer.start = start[0]
        conventions = dataclasses.replace(conventions, start=tokenizer.spelling(start[0]))
    variables = {"bos_token": "", "eos_token": ""}  # as LiteRT-LM has them, since it adds the start token itself
    template = LiteRtLmTemplate(source or built_in.from_affixes(metadata.prompt_templates), variables, conventions)
    has_turns = bool(source) or metadata.HasField("prompt_templates")
    return Language(
        tokenizer,
        template if has_turns else None,
        *_stops(metadata, tokenizer),
        suppressed_tokens=tuple(metadata.suppress_tokens.ids),
        plugin_template=template,
        images=_images(bundle, metadata, name or "generic_model"),
    )


def _images(bundle: Bundle, metadata: Any, name: str) -> ImageSettings | None:
    if contract.VISION_ENCODER not in bundle.sections:
        return None
    try:
        return image_settings(bundle, name, type_settings(metadata))
    except NoImagesError as reason:
        _LOGGER.warning("The bundle %s runs as a text model: %s.", bundle.path, reason)
        return None


def _chat(bundle: Bundle, metadata: Any, name: str) -> tuple[str, Conventions]:
    """The template's source, if the bundle or its model type has one, and the conventions but for the start token."""
    model_type = MODEL_TYPES[name]
    notation = None if type_settings(metadata).get("use_template_for_fc_format") else model_type.notation
    try:
        conventions = Conventions(notation=notation, calls=declared_calls(metadata, model_type.calls))
    except (DecodeError, ValueError, TypeError, AttributeError):
        raise DamagedBundleError.of(bundle.path, "damaged: its tool_call_config cannot be read") from None
    channel = reasoning_channel(metadata)
    if channel:
        conventions = dataclasses.replace(conventions, thoughts=_thoughts(channel), channel=channel.channel_name)
    return metadata.jinja_prompt_template or model_type.template, conventions


def reasoning_channel(metadata: Any) -> Any:
    """The channel of the model's thoughts, or None. Bundles from before `is_reasoning_channel` have only that one."""
    usable = [channel for channel in metadata.channels if channel.start.strip() and channel.end.strip()]
    marked = [channel for channel in usable if channel.is_reasoning_channel]
    unmarked = [channel for channel in usable if not channel.HasField("is_reasoning_channel")]
    unmarked.sort(key=lambda channel: channel.channel_name != THOUGHT_CHANNEL)
    return next(iter(marked + unmarked), None)


def _thoughts(channel: Any) -> ThoughtFormat:
    markers = (channel.start.strip(), channel.end.strip())
    known = (thoughts for thoughts in FORMATS if (thoughts.opening.strip(), thoughts.closing) == markers)
    return next(known, ThoughtFormat(*markers, ending=channel.end))


def _warn_of_what_is_not_followed(bundle: Bundle, metadata: Any) -> None:
    release = tuple(map(int, re.findall(r"\d{1,9}", metadata.min_runtime_version)[:2]))
    if release > _FOLLOWED_RELEASE:
        _LOGGER.warning(
            "The bundle %s has the min_runtime_version %.20s, and we follow LiteRT-LM %s. Upgrade if it misbehaves.",
            bundle.path,
            metadata.min_runtime_version,
            ".".join(map(str, _FOLLOWED_RELEASE)),
        )
    for channel in metadata.channels:
        if channel != reasoning_channel(metadata):
            _LOGGER.warning(
                "The bundle %s has the channel %.40r, which stays in a reply's content: we split off only thoughts.",
                bundle.path,
                channel.channel_name,
            )


def _markup(metadata: Any, source: str, conventions: Conventions) -> str:
    """All the text in which the bundle names a marker."""
    texts = [source or built_in.from_affixes(metadata.prompt_templates)]
    texts += [listed.token_str for listed in (metadata.start_token, *metadata.stop_tokens)]
    if conventions.calls.form:
        texts += [*conventions.calls.form.markup, conventions.calls.form.stop]
    if conventions.thoughts:
        texts += [conventions.thoughts.opening, conventions.thoughts.closing]
    return " ".join(texts)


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
