"""Writes a model as a .tflite file in which the signatures share all that they have in common."""

import contextlib
import copy
from collections.abc import Iterator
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
    model.subgraphs = _sharing_scales(model.subgraphs)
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


def _sharing_scales(subgraphs: list[Any]) -> list[Any]:
    """Per-channel scales would otherwise add 2% of the weights' size for each signature."""
    shared: dict[tuple[int, bytes, bytes], _PackedOnce] = {}

    def share(original: Any) -> Any:
        tensor = copy.copy(original)
        if (table := tensor.quantization) is None or (table.scale is None and table.details is None):
            tensor.quantization = None
        elif table.details is None:
            content = (
                table.quantizedDimension,
                np.asarray(table.scale).tobytes(),
                np.asarray(table.zeroPoint).tobytes(),
            )
            tensor.quantization = shared.setdefault(content, _PackedOnce(table))
        return tensor

    copies = [copy.copy(subgraph) for subgraph in subgraphs]
    for subgraph in copies:
        subgraph.tensors = [share(tensor) for tensor in subgraph.tensors]
    return copies
