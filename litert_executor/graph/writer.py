"""Writes a model as a .tflite file in which the signatures share all that they have in common."""

import contextlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from litert_executor.graph.editing import copy_with

_ALIGNMENT = 64


def write_tflite(model: Any, path: Path) -> None:
    with path.open("wb") as file:
        pack_tflite(model, file)


def pack_tflite(model: Any, file: BinaryIO, inline_bytes: int = 256) -> None:
    """Writes a model. Constants above `inline_bytes` are appended to the flatbuffer: aligned, and without a copy."""
    contents = [None if buffer.data is None else np.frombuffer(buffer.data, np.uint8) for buffer in model.buffers]
    appended = {index: data for index, data in enumerate(contents) if data is not None and data.size > inline_bytes}
    buffers = [
        # A field of value 0 is not stored, so 1 reserves room for the real offset.
        schema.BufferT(offset=1, size=appended[index].size) if index in appended else schema.BufferT(data=data)
        for index, data in enumerate(contents)
    ]
    model = copy_with(model, subgraphs=_sharing_tables(model.subgraphs), buffers=buffers)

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
    """Yields a file's model to edit, and writes it back when the block ends."""
    model = flatbuffer_utils.read_model(path)
    yield model
    changed = path.with_suffix(".changed")  # the weights are still mapped from the old file
    write_tflite(model, changed)
    changed.replace(path)


class _PackedOnce:
    """Stands in for a flatbuffer table, so that every reference to it points at one copy."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._offset: int | None = None

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self._offset is None:
            self._offset = self._table.Pack(builder)
        return self._offset


def _sharing_tables(subgraphs: list[Any]) -> list[Any]:
    """Copies of the subgraphs in which equal tensors, operators and scales are stored once.

    Signatures repeat most of them, and packing is slow. The scales alone would add 2% to the file for each signature.
    """
    shared: dict[Hashable, _PackedOnce] = {}

    def once(table: Any) -> _PackedOnce:
        fields = (_hashable(value) for value in vars(table).values())
        return shared.setdefault((type(table), *fields), _PackedOnce(table))

    def tensor_once(tensor: Any) -> _PackedOnce:
        table = tensor.quantization
        is_quantized = table is not None and (table.scale is not None or table.details is not None)
        return once(copy_with(tensor, quantization=once(table) if is_quantized else None))

    return [
        copy_with(
            subgraph,
            tensors=[tensor_once(tensor) for tensor in subgraph.tensors],
            operators=[once(operator) for operator in subgraph.operators],
        )
        for subgraph in subgraphs
    ]


def _hashable(value: Any) -> Hashable:
    """A table's field as a dictionary key. A nested table is equal only to itself."""
    if isinstance(value, np.ndarray | memoryview | bytearray):
        return np.asarray(value).dtype, bytes(np.ascontiguousarray(value).data)
    return tuple(value) if isinstance(value, list) else value
