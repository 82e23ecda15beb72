"""Packs graphs, tokenizer and metadata into one .litertlm file."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import litert_lm_builder as builder

from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.container import CHECKSUM_KEY, NAME_KEY
from litert_executor.bundle.manifest import FORMAT_VERSION, Manifest
from litert_executor.store import storage

# The builder's method for each section, and the file name by which it knows that the content is ready.
_TEXTS = {
    contract.METADATA: ("add_llm_metadata", "metadata.pb"),
    contract.EXECUTOR_METADATA: ("add_executor_metadata", "executor.pb"),
    contract.TOKENIZER: ("add_hf_tokenizer", "tokenizer.zlib"),
    contract.SENTENCEPIECE: ("add_sentencepiece_tokenizer", "tokenizer.model"),
}


def pack(texts: Mapping[str, bytes], manifest: Manifest, graphs: Mapping[str, Path], output: Path) -> None:
    """Leaves its working files beside `output`."""
    bundle = builder.LitertLmFileBuilder()
    for section, content in texts.items():
        method, name = _TEXTS[section]
        (path := output.with_name(name)).write_bytes(content)
        getattr(bundle, method)(str(path), additional_metadata=[_checksum(path)])
    ours = output.with_name("manifest.json")
    ours.write_bytes(dataclasses.replace(manifest, graphs=list(graphs), format_version=FORMAT_VERSION).to_bytes())
    bundle.add_generic_binary_data(str(ours), [_label(NAME_KEY, contract.MANIFEST), _checksum(ours)])
    for section, path in graphs.items():
        bundle.add_tflite_model(str(path), builder.TfLiteModelType(section), additional_metadata=[_checksum(path)])
    with output.open("wb") as file:
        bundle.build(file)


def unpack(bundle: Bundle, sections: Iterable[str], folder: Path) -> dict[str, Path]:
    graphs = {section: folder / f"{section}.tflite" for section in sections}
    for section, path in graphs.items():
        bundle.extract(section, path)
    return graphs


def _checksum(path: Path) -> Any:
    return _label(CHECKSUM_KEY, storage.file_checksum(path))


def _label(key: str, value: str) -> Any:
    return builder.Metadata(key, value, builder.DType.STRING)
