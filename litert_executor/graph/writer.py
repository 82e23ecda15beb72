"""Writes a model as a .tflite file in which the signatures share all that they have in common."""

import contextlib
import copy
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_ALIGNMENT = 64


def write_tflite(model: Any, path: Path) -> None:
    with path.open("wb") as file:
        pack_tflite(model, file)


def pack_tflite(model: Any, file: BinaryIO, inline_bytes: int = 256) -> None:
    """Constants larger than `inline_bytes` follow the flatbuffer, where they are aligned and never copied in memory."""
    model = copy.copy(model)
    model.subgraphs = _sharing_tables(model.subgraphs)
    contents = [None if buffer.data is None else np.frombuffer(buffer.data, np.uint8) for buffer in model.buffers]
    appended = {index: data for index, data in enumerate(contents) if data is not None and data.size > inline_bytes}
    model.buffers = [
        # A field of value 0 is not stored, so 1 keeps the place of the offset.
        schema.BufferT(offset=1, size=appended[index].size) if index in appended else schema.BufferT(data=data)
        for index, data in enumerate(contents)
    ]

    flatbuffer = bytearray(flatbuffer_utils.convert_object_to_bytearray(model))
    packed = schema.Model.GetRootAs(flatbuffer)
    file.seek(len(flatbuffer))
    for index, data in appended.items():
        file.write(bytes(-file.tell() % _ALIGNMENT))
        flatbuffer_utils.update_packed_buffer(packed.Buffers(index), offset=file.tell())
        file.write(data.data)
    file.write(bytes(_ALIGNMENT))  # XNNPACK's kernels read a little past a tensor's end
    file.seek(0)
    file.write(flatbuffer)


@contextlib.contextmanager
def rewrite_tflite(path: Path) -> Iterator[Any]:
    """The file as flatbuffer objects, which replace it when the block ends."""
    yield (model := flatbuffer_utils.read_model(path))
    write_tflite(model, changed := path.with_suffix(".changed"))  # its weights are still mapped from the old file
    changed.replace(path)


class _PackedOnce:
    """Stands in for a flatbuffer table, so that all who refer to it point at one copy."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._offset: int | None = None

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self._offset is None:
            self._offset = self._table.Pack(builder)
        return self._offset


def _sharing_tables(subgraphs: list[Any]) -> list[Any]:
    """Signatures repeat most tensors and operations, and packing is slow. Scales alone would add 2% for each."""
    shared: dict[Hashable, _PackedOnce] = {}

    def once(table: Any) -> _PackedOnce:
        fields = (_hashable(value) for value in vars(table).values())
        return shared.setdefault((type(table), *fields), _PackedOnce(table))

    def tensor_once(original: Any) -> _PackedOnce:
        tensor, table = copy.copy(original), original.quantization
        tensor.quantization = None if table is None or (table.scale is None and table.details is None) else once(table)
        return once(tensor)

    copies = [copy.copy(subgraph) for subgraph in subgraphs]
    for subgraph in copies:
        subgraph.tensors, subgraph.operators = (
            list(map(tensor_once, subgraph.tensors)),
            list(map(once, subgraph.operators)),
        )
    return copies


def _hashable(value: Any) -> Hashable:
    """A nested table counts as equal only to itself."""
    if isinstance(value, np.ndarray | memoryview | bytearray):
        return np.asarray(value).dtype, bytes(np.ascontiguousarray(value).data)
    return tuple(value) if isinstance(value, list) else value
