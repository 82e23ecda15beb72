"""The sections that tell LiteRT-LM of a model's text and caches."""

import zlib
from typing import Any

from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from converters.checkpoint.text import Text
from converters.modeling.families import Family
from converters.modeling.geometry import Geometry
from converters.packing.litert_lm_template import template_for_litert_lm
from litert_executor.bundle import contract

_THOUGHTS = ("<think>", "</think>"), ("<|channel>thought\n", "<channel|>")  # the second are Gemma 4's markers


def text_sections(text: Text, family: Family, geometry: Geometry, context: int) -> dict[str, bytes]:
    """The metadata and the tokenizer."""
    description = text.tokenizer_json().encode()
    sections = {
        contract.METADATA: _metadata(text, family, context).SerializeToString(),
        contract.TOKENIZER: len(description).to_bytes(8, "little") + zlib.compress(description),
    }
    if geometry.window:
        sections[contract.EXECUTOR_METADATA] = _executor_metadata(geometry, context).SerializeToString()
    return sections


def _executor_metadata(geometry: Geometry, context: int) -> Any:
    """The section that describes the caches.

    LiteRT-LM 0.18 makes its masks on the host, and without this takes every sliding window for 512.
    """
    metadata = executor_metadata_pb2.ExecutorMetadata()
    settings = metadata.llm_executor_metadata
    settings.max_history_size = context
    masks = settings.attention_mask_settings
    masks.attention_mask_type = masks.local_attention_mask_type = executor_metadata_pb2.ATTENTION_MASK_TYPE_CAUSAL
    masks.sliding_window_size = geometry.window
    for kind, layer in geometry.cache_parts():
        scope = "LOCAL" if geometry.caches[layer].is_local else "GLOBAL"
        sides = ("prefill_input_name", "prefill_output_name", "decode_input_name", "decode_output_name")
        settings.state_buffers.add(
            **dict.fromkeys(sides, contract.cache_name(kind, layer)),
            type=f"TYPE_{scope}_{'KEY' if kind == 'k' else 'VALUE'}_CACHE",
            sequence_axis=2 if kind == "k" else 3,
            maximum_sequence_length=context,
        )
    return metadata


def _metadata(text: Text, family: Family, context: int) -> Any:
    metadata = llm_metadata_pb2.LlmMetadata(max_num_tokens=context)
    _describe_replies(metadata, family, text.chat_template or "")
    if (start := _start_token(text)) is not None:
        metadata.start_token.token_ids.ids.append(start)
    for token in text.stop_tokens():
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if text.chat_template:
        metadata.jinja_prompt_template = template_for_litert_lm(
            text.chat_template, text.special_tokens(), has_start_token=start is not None
        )
    return metadata


def _describe_replies(metadata: Any, family: Family, template: str) -> None:
    """Sets the model's type and channels.

    By its type, LiteRT-LM finds a model's tool calls, and by its channels, its thoughts.
    """
    kind = family.litert_lm_type
    if not kind or (kind == "gemma3" and "tools" in template):  # that type turns tools into Python source
        kind = (
            "qwen2p5" if "<tool_call>" in template else "generic_model"
        )  # others have taken over Qwen's form of a call
    getattr(metadata.llm_model_type, kind).SetInParent()
    for start, end in _THOUGHTS:
        if end in template:
            metadata.channels.add(channel_name="thought", start=start, end=end)


def _start_token(text: Text) -> int | None:
    """The start token for the metadata, if any.

    LiteRT-LM puts it before each prompt, and tokenizes the rest apart. Where that differs, the template does it.
    """
    start, prompt = text.start_token(), text.rendered([{"role": "user", "content": "Hello"}], opens_reply=True)
    if start is None or prompt is None:
        return start
    whole, rest = text.tokenizer([prompt, prompt.removeprefix(text.tokenizer.bos_token)], add_special_tokens=False)[
        "input_ids"
    ]
    return start if whole == [start, *rest] else None
