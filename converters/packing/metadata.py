"""The bundle's sections that are not graphs: the tokenizer, and LiteRT-LM's metadata of the model and its caches."""

import zlib
from typing import Any, NamedTuple

from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from converters.checkpoint.text import Text
from converters.modeling.families import Family
from converters.modeling.geometry import Geometry
from converters.packing.litert_lm_template import template_for_litert_lm
from litert_executor.bundle import contract

_THOUGHT_MARKERS = (
    ("<think>", "</think>"),
    ("<|channel>thought\n", "<channel|>"),  # Gemma 4's
)


class _CallForm(NamedTuple):
    model_type: str
    caveat: str | None = None


# The forms of tool call that decide the model's type whatever its family, by their markup in a chat template. With a
# type that expects JSON, LiteRT-LM 0.20 fails on a reply that has one of them.
_CALL_FORMS = {
    "<function=": _CallForm(
        "generic_model", "LiteRT-LM cannot read this model's tool calls, and returns them as text."
    ),
    '<function name="': _CallForm(
        "minicpm5", "LiteRT-LM reads each value in this model's tool calls as a string, and merges several calls."
    ),
    "<|tool_call_start|>": _CallForm("lfm2"),
}


def call_caveats(template: str) -> list[str]:
    """Returns a warning if LiteRT-LM reads the template's tool calls otherwise than we do."""
    form = _call_form(template)
    return [form.caveat] if form and form.caveat else []


def _call_form(template: str) -> _CallForm | None:
    return next((form for markup, form in _CALL_FORMS.items() if markup in template), None)


def text_sections(
    text: Text, family: Family, geometry: Geometry, context: int, *, takes_images: bool = False
) -> dict[str, bytes]:
    """Returns the content of the metadata and tokenizer sections, by their names."""
    tokenizer = text.tokenizer_json()
    sections = {
        contract.METADATA: _llm_metadata(text, family, context, takes_images).SerializeToString(),
        contract.TOKENIZER: len(tokenizer).to_bytes(8, "little") + zlib.compress(tokenizer),
    }
    if geometry.window:
        sections[contract.EXECUTOR_METADATA] = _executor_metadata(geometry, context).SerializeToString()
    return sections


def _llm_metadata(text: Text, family: Family, context: int, takes_images: bool) -> Any:
    metadata = llm_metadata_pb2.LlmMetadata(max_num_tokens=context)
    template = text.chat_template or ""
    getattr(metadata.llm_model_type, _model_type(family, template)).SetInParent()
    for start, end in _THOUGHT_MARKERS:
        if end in template:
            metadata.channels.add(channel_name="thought", start=start, end=end)
    start_token = _start_token(text)
    if start_token is not None:
        metadata.start_token.token_ids.ids.append(start_token)
    for token in text.stop_tokens():
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if template:
        metadata.jinja_prompt_template = template_for_litert_lm(
            template, text.special_tokens(), has_start_token=start_token is not None, takes_images=takes_images
        )
    return metadata


def _model_type(family: Family, template: str) -> str:
    """Returns the field of LlmModelType, by which LiteRT-LM chooses how to pass tools and parse their calls."""
    form = _call_form(template)
    if form:
        return form.model_type
    garbles_tools = family.litert_lm_type == "gemma3" and "tools" in template  # that type turns them into Python source
    if family.litert_lm_type and not garbles_tools:
        return family.litert_lm_type
    return "qwen2p5" if "<tool_call>" in template else "generic_model"  # many models use Qwen's form of a call


def _start_token(text: Text) -> int | None:
    """Returns the metadata's start token, which LiteRT-LM puts before each prompt. It tokenizes the rest separately.

    Where that would give other tokens than transformers does, there is none, and the template writes it.
    """
    start = text.start_token()
    prompt = text.sample_prompt()
    if start is None or prompt is None:
        return start
    whole = text.tokenizer.encode(prompt, add_special_tokens=False)
    rest = text.tokenizer.encode(prompt.removeprefix(text.tokenizer.bos_token), add_special_tokens=False)
    return start if whole == [start, *rest] else None


def _executor_metadata(geometry: Geometry, context: int) -> Any:
    """Describes the KV caches. LiteRT-LM 0.18 makes its masks on the host, and otherwise assumes a window of 512."""
    metadata = executor_metadata_pb2.ExecutorMetadata()
    settings = metadata.llm_executor_metadata
    settings.max_history_size = context
    masks = settings.attention_mask_settings
    masks.attention_mask_type = masks.local_attention_mask_type = executor_metadata_pb2.ATTENTION_MASK_TYPE_CAUSAL
    masks.sliding_window_size = geometry.window
    for kind, layer in geometry.cache_parts():
        port = contract.cache_name(kind, layer)
        is_local = geometry.caches[layer].is_local
        scope = "LOCAL" if is_local else "GLOBAL"
        buffer = settings.state_buffers.add(
            prefill_input_name=port,
            prefill_output_name=port,
            decode_input_name=port,
            decode_output_name=port,
            type=f"TYPE_{scope}_{'KEY' if kind == 'k' else 'VALUE'}_CACHE",
            sequence_axis=2 if kind == "k" else 3,
            maximum_sequence_length=context,
        )
        if is_local and geometry.ring:  # this makes it a ring buffer there
            buffer.minimum_sequence_length = geometry.ring
    return metadata
