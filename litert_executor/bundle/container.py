"""The .litertlm container: the table of sections in its header."""

import dataclasses
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from litert_lm_builder import litertlm_core as core
from litert_lm_builder import litertlm_header_schema_py_generated as schema

from litert_executor.bundle import contract
from litert_executor.errors import BundleError, DamagedBundleError

NAME_KEY = "name"
CHECKSUM_KEY = "checksum"
WEIGHTS_SUFFIX = "_weights"  # after the name of the graph that they belong to
_PREAMBLE = struct.Struct("<8sIII4xQ")  # magic, version in three parts, end of the header
_MAX_HEADER_BYTES = 1 << 20
_NAMES_BY_TYPE = {
    schema.AnySectionDataType.LlmMetadataProto: contract.METADATA,
    schema.AnySectionDataType.ExecutorMetadataProto: contract.EXECUTOR_METADATA,
    schema.AnySectionDataType.HF_Tokenizer_Zlib: contract.TOKENIZER,
    schema.AnySectionDataType.SP_Tokenizer: contract.SENTENCEPIECE,
}


@dataclasses.dataclass(frozen=True)
class Section:
    begin: int
    size: int
    checksum: str | None  # every section that our converter writes has one

    def shared_size(self, other: "Section") -> int:
        """The bytes that belong to both sections, as tied embeddings do to the embedder and the main model."""
        end = min(self.begin + self.size, other.begin + other.size)
        return max(end - max(self.begin, other.begin), 0)


def read_sections(file: BinaryIO, path: Path) -> dict[str, Section]:
    """The sections by name. Raises unless the header is intact and the file is long enough for all of them."""
    size = os.fstat(file.fileno()).st_size
    preamble = file.read(_PREAMBLE.size)
    if not preamble:
        raise DamagedBundleError.of(path, "empty")
    if not core.HEADER_MAGIC_BYTES.startswith(preamble[:8]):
        raise BundleError(
            f"{path} is not a .litertlm bundle: it starts with {preamble[:8]!r}. "
            "Give a bundle from `litert-executor convert`, a checkpoint folder or a hub name.",
            path=path,
        )
    if len(preamble) < _PREAMBLE.size:
        raise DamagedBundleError.of(path, f"truncated: it has only {size} bytes")
    _, major, _, _, header_end = _PREAMBLE.unpack(preamble)
    if major != core.LITERTLM_MAJOR_VERSION:
        raise BundleError(
            f"{path} is version {major} of the .litertlm format, which this release cannot read. Upgrade it.", path=path
        )
    if not _PREAMBLE.size < header_end <= _MAX_HEADER_BYTES:
        raise DamagedBundleError.of(path, "damaged: its header has an impossible size")
    if header_end > size:
        raise DamagedBundleError.of(path, f"truncated: it ends inside its header, after {size:,} bytes")

    try:
        table = schema.LiteRTLMMetaData.GetRootAs(file.read(header_end - _PREAMBLE.size)).SectionMetadata()
        sections = dict(_read_entry(table.Objects(index)) for index in range(table.ObjectsLength()))
    except (struct.error, AttributeError, TypeError, ValueError, IndexError):
        raise DamagedBundleError.of(path, "damaged: its header cannot be read") from None
    if any(section.size < 0 for section in sections.values()):
        raise DamagedBundleError.of(path, "damaged: a section ends before it begins")
    needed = max((section.begin + section.size for section in sections.values()), default=0)
    if needed > size:
        raise DamagedBundleError.of(path, f"truncated: it has {size:,} of its {needed:,} bytes")
    return sections


def _read_entry(entry: Any) -> tuple[str, Section]:
    labels = {}
    for index in range(entry.ItemsLength()):
        item = entry.Items(index)
        if item.ValueType() == schema.VData.StringValue:
            text = schema.StringValue()
            text.Init(item.Value().Bytes, item.Value().Pos)
            labels[item.Key().decode()] = text.Value().decode()
    kind = entry.DataType()
    name = (
        _NAMES_BY_TYPE.get(kind)
        or labels.get("model_type", "").lower()
        or labels.get(NAME_KEY)
        or core.any_section_data_type_to_string(kind)
    )
    if kind == schema.AnySectionDataType.TFLiteWeights:
        name += WEIGHTS_SUFFIX
    return name, Section(entry.BeginOffset(), entry.EndOffset() - entry.BeginOffset(), labels.get(CHECKSUM_KEY))
