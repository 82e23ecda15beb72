"""The sections that tell stock LiteRT-LM of a model's text and caches."""

import zlib
from typing import Any

from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from converters.checkpoint import Checkpoint
from converters.geometry import Geometry
from converters.stock_template import template_for_stock
from litert_executor.bundle import contract
from litert_executor.bundle.manifest import Manifest
from litert_executor.text.chat_template import ChatTemplate


def text_sections(checkpoint: Checkpoint, manifest: Manifest, geometry: Geometry, context: int) -> dict[str, bytes]:
    """The metadata and the tokenizer."""
    description = checkpoint.tokenizer_json().encode()
    sections = {
        contract.METADATA: _metadata(checkpoint, manifest, context).SerializeToString(),
        contract.TOKENIZER: len(description).to_bytes(8, "little") + zlib.compress(description),
    }
    if geometry.window:
        sections[contract.EXECUTOR_METADATA] = _executor_metadata(geometry, context).SerializeToString()
    return sections


def _executor_metadata(geometry: Geometry, context: int) -> Any:
    """Stock 0.18 makes its masks on the host, and without this takes every sliding window for 512."""
    metadata = executor_metadata_pb2.ExecutorMetadata()
    settings = metadata.llm_executor_metadata
    settings.max_history_size = context
    masks = settings.attention_mask_settings
    masks.attention_mask_type = masks.local_attention_mask_type = executor_metadata_pb2.ATTENTION_MASK_TYPE_CAUSAL
    masks.sliding_window_size = geometry.window
    for kind, layer in geometry.cache_parts():
        reach = "LOCAL" if geometry.caches[layer].is_local else "GLOBAL"
        sides = ("prefill_input_name", "prefill_output_name", "decode_input_name", "decode_output_name")
        settings.state_buffers.add(
            **dict.fromkeys(sides, contract.cache_name(kind, layer)),
            type=f"TYPE_{reach}_{'KEY' if kind == 'k' else 'VALUE'}_CACHE",
            sequence_axis=2 if kind == "k" else 3,
            maximum_sequence_length=context,
        )
    return metadata


def _metadata(checkpoint: Checkpoint, manifest: Manifest, context: int) -> Any:
    metadata = llm_metadata_pb2.LlmMetadata(max_num_tokens=context)
    metadata.llm_model_type.generic_model.SetInParent()
    if (start := _start_token(checkpoint, manifest)) is not None:
        metadata.start_token.token_ids.ids.append(start)
    for token in checkpoint.stop_tokens():
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if manifest.chat_template:
        metadata.jinja_prompt_template = template_for_stock(
            manifest.chat_template, manifest.special_tokens, has_start_token=start is not None
        )
    return metadata


def _start_token(checkpoint: Checkpoint, manifest: Manifest) -> int | None:
    """Stock puts it before every prompt, and tokenizes the rest apart. Where that differs, the template must do it."""
    start = checkpoint.start_token()
    if start is None or not manifest.chat_template:
        return start
    text = ChatTemplate(manifest.chat_template, manifest.special_tokens).render([{"role": "user", "content": "Hello"}])
    parts = [text, text.removeprefix(checkpoint.tokenizer.bos_token)]
    whole, rest = checkpoint.tokenizer(parts, add_special_tokens=False)["input_ids"]
    return start if whole == [start, *rest] else None
