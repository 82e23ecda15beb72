"""Packs graphs, tokenizer and metadata into one .litertlm file, and unpacks the graphs again. It needs no torch."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import litert_lm_builder as builder

from converters.packing import tied_embeddings
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.container import CHECKSUM_KEY, NAME_KEY
from litert_executor.bundle.manifest import FORMAT_VERSION, Manifest
from litert_executor.store import storage

# For each section: the builder's method, and a file name whose suffix tells it to take the content as it is.
_TEXT_SECTIONS = {
    contract.METADATA: ("add_llm_metadata", "metadata.pb"),
    contract.EXECUTOR_METADATA: ("add_executor_metadata", "executor.pb"),
    contract.TOKENIZER: ("add_hf_tokenizer", "tokenizer.zlib"),
    contract.SENTENCEPIECE: ("add_sentencepiece_tokenizer", "tokenizer.model"),
}


def pack(texts: Mapping[str, bytes], manifest: Manifest, graphs: Mapping[str, Path], output: Path) -> None:
    """Writes a bundle from its sections, each with a checksum. It leaves working files beside `output`."""
    bundle = builder.LitertLmFileBuilder()
    for section, content in texts.items():
        method, file_name = _TEXT_SECTIONS[section]
        path = output.with_name(file_name)
        path.write_bytes(content)
        getattr(bundle, method)(str(path), additional_metadata=[_checksum(path)])

    path = output.with_name("manifest.json")
    path.write_bytes(dataclasses.replace(manifest, graphs=list(graphs), format_version=FORMAT_VERSION).to_bytes())
    name = builder.Metadata(NAME_KEY, contract.MANIFEST, builder.DType.STRING)
    bundle.add_generic_binary_data(str(path), [name, _checksum(path)])

    overlap = None
    if contract.EMBEDDER in graphs and contract.MAIN in graphs and not manifest.from_other_exporter:
        overlap = tied_embeddings.find_overlap(graphs[contract.EMBEDDER], graphs[contract.MAIN])
    if overlap:
        path = output.with_name("embedder.part")
        path.write_bytes(overlap.own_bytes)
        checksum = builder.Metadata(CHECKSUM_KEY, overlap.checksum, builder.DType.STRING)
        bundle.add_tflite_model(str(path), builder.TfLiteModelType(contract.EMBEDDER), additional_metadata=[checksum])
        others = {section: path for section, path in graphs.items() if section != contract.EMBEDDER}
        graphs = {contract.MAIN: graphs[contract.MAIN]} | others  # the main model must come next

    for section, path in graphs.items():
        bundle.add_tflite_model(str(path), builder.TfLiteModelType(section), additional_metadata=[_checksum(path)])
    with output.open("w+b") as file:
        bundle.build(file)
        if overlap:
            embedder_index = len(texts) + 1  # it follows them and the manifest
            tied_embeddings.extend_section(file, embedder_index, overlap.shared_size)


def unpack(bundle: Bundle, sections: Iterable[str], folder: Path) -> dict[str, Path]:
    """Extracts graphs into `folder`, and returns their files by section."""
    graphs = {section: folder / f"{section}.tflite" for section in sections}
    for section, path in graphs.items():
        bundle.extract(section, path)
        if section == contract.EMBEDDER:
            tied_embeddings.remove_main_graph(path, bundle.sections[section], bundle.sections[contract.MAIN])
    return graphs


def _checksum(path: Path) -> Any:
    return builder.Metadata(CHECKSUM_KEY, storage.file_checksum(path), builder.DType.STRING)
