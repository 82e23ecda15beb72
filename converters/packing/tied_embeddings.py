"""Stores a table that is both the embeddings and the LM head once, by letting their two sections overlap.

A section is only a range of the file, and a graph finds its constants by their offsets from its own start:

    | embedder's graph | main graph | table | other weights |
    |-------------- embedder ---------------|
                       |------------- main -----------------|

So each section is still a whole .tflite file to any reader. Outside a bundle, each graph has its own copy of the table.
"""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from litert_lm_builder import litertlm_core as core
from litert_lm_builder import litertlm_header_schema_py_generated as header_schema
from numpy.typing import NDArray

from litert_executor.bundle.container import Section
from litert_executor.graph.outline import each

_Bytes = NDArray[np.uint8]
_END_OFFSET_SLOT = 8  # in the vtable of the header's SectionObject


class Overlap(NamedTuple):
    """An embedder's section that runs on into the main model's."""

    own_bytes: bytes  # padded to a section's alignment, so that the main section follows with no gap
    shared_size: int  # the bytes at the start of the main section that belong to both
    checksum: str  # of the two together


def find_overlap(embedder_path: Path, main_path: Path) -> Overlap | None:
    """Returns how the sections can overlap, if the embedder's last constant is the main model's first."""
    embedder, main = (np.memmap(path, np.uint8, "r") for path in (embedder_path, main_path))
    embedder_constants, main_constants = _appended_constants(embedder), _appended_constants(main)
    if not embedder_constants or not main_constants:
        return None
    table, twin = embedder_constants[-1], main_constants[0]
    if xxhash.xxh3_128_digest(_content(embedder, table)) != xxhash.xxh3_128_digest(_content(main, twin)):
        return None

    own_size = table.Offset() + -table.Offset() % core.BLOCK_SIZE
    own_bytes = _pointing_at(embedder[: table.Offset()], own_size + twin.Offset()).ljust(own_size, b"\0")
    shared_size = twin.Offset() + len(embedder) - table.Offset()  # with the padding that a graph's file ends in
    if shared_size > len(main):
        return None
    digest = xxhash.xxh3_128(own_bytes)
    digest.update(main[:shared_size].data)
    return Overlap(own_bytes, shared_size, digest.hexdigest())


def extend_section(bundle: BinaryIO, index: int, size: int) -> None:
    """Makes a section of a finished bundle `size` bytes longer, which litert-lm-builder cannot be asked to do."""
    bundle.seek(core.HEADER_END_LOCATION_BYTE_OFFSET)
    header_size = int.from_bytes(bundle.read(8), "little") - core.HEADER_BEGIN_BYTE_OFFSET
    header = bytearray(bundle.read(header_size))
    # Its classes for editing a header fail with a NameError, so the field is overwritten in place.
    entry = header_schema.LiteRTLMMetaData.GetRootAs(header).SectionMetadata().Objects(index)
    field = entry._tab.Pos + entry._tab.Offset(_END_OFFSET_SLOT)
    bundle.seek(core.HEADER_BEGIN_BYTE_OFFSET + field)
    bundle.write((entry.EndOffset() + size).to_bytes(8, "little"))


def remove_main_graph(embedder_path: Path, embedder: Section, main: Section) -> None:
    """Cuts the main model's graph out of an extracted embedder, if their sections overlapped."""
    if not embedder.shared_size(main):
        return
    content = np.memmap(embedder_path, np.uint8, "r")
    own_size = main.begin - embedder.begin
    shorter = embedder_path.with_suffix(".shorter")
    with shorter.open("wb") as file:
        file.write(_pointing_at(content[:own_size], own_size))
        file.write(content[_appended_constants(content)[-1].Offset() :].data)
    del content  # Windows cannot replace a mapped file
    shorter.replace(embedder_path)


def _appended_constants(graph: Any) -> list[Any]:
    """Returns the buffers whose bytes follow the flatbuffer, in the order of the file."""
    buffers = each(schema.Model.GetRootAs(graph), "Buffers")
    return sorted((buffer for buffer in buffers if buffer.Size()), key=lambda buffer: buffer.Offset())


def _content(graph: _Bytes, buffer: Any) -> memoryview:
    return graph[buffer.Offset() : buffer.Offset() + buffer.Size()].data


def _pointing_at(embedder: _Bytes, offset: int) -> bytes:
    """Returns the part of an embedder before its table, changed so that it looks for the table at `offset`."""
    changed = bytearray(embedder.data)
    flatbuffer_utils.update_packed_buffer(_appended_constants(changed)[-1], offset=offset)
    return bytes(changed)
