"""Packs graphs, tokenizer and metadata into one .litertlm file."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import litert_lm_builder as builder
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from converters.checkpoint import Checkpoint
from converters.stock_template import template_for_stock
from litert_executor import storage
from litert_executor.bundle import contract
from litert_executor.bundle.container import CHECKSUM_KEY, NAME_KEY
from litert_executor.bundle.manifest import Manifest
from litert_executor.text.chat_template import ChatTemplate


def text_sections(checkpoint: Checkpoint, manifest: Manifest, context: int) -> dict[str, bytes]:
    """The metadata and the tokenizer."""
    description = checkpoint.tokenizer_json().encode()
    return {
        contract.METADATA: _metadata(checkpoint, manifest, context).SerializeToString(),
        contract.TOKENIZER: len(description).to_bytes(8, "little") + zlib.compress(description),
    }


def pack(texts: Mapping[str, bytes], manifest: Manifest, graphs: Mapping[str, Path], output: Path) -> None:
    """Leaves its working files beside `output`."""
    metadata, tokenizer, ours = (output.with_name(name) for name in ("metadata.pb", "tokenizer.zlib", "manifest.json"))
    metadata.write_bytes(texts[contract.METADATA])
    tokenizer.write_bytes(texts[contract.TOKENIZER])
    ours.write_bytes(dataclasses.replace(manifest, graphs=list(graphs)).to_bytes())

    bundle = builder.LitertLmFileBuilder()
    bundle.add_llm_metadata(str(metadata), additional_metadata=[_checksum(metadata)])
    bundle.add_hf_tokenizer(str(tokenizer), additional_metadata=[_checksum(tokenizer)])
    bundle.add_generic_binary_data(str(ours), [_label(NAME_KEY, contract.MANIFEST), _checksum(ours)])
    for section, path in graphs.items():
        bundle.add_tflite_model(str(path), builder.TfLiteModelType(section), additional_metadata=[_checksum(path)])
    with output.open("wb") as file:
        bundle.build(file)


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


def _checksum(path: Path) -> Any:
    return _label(CHECKSUM_KEY, storage.file_checksum(path))


def _label(key: str, value: str) -> Any:
    return builder.Metadata(key, value, builder.DType.STRING)
