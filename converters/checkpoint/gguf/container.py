"""The GGUF container: metadata, and tensors that are mapped from one file or from its parts. It needs no torch.

The `gguf` library defines the types and their sizes. Its `GGUFReader` (0.19) is not used, because it makes two arrays
for each token and merge: Gemma 4's vocabulary takes it 1.4 GB.
"""

import dataclasses
import functools
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, Self

import gguf
import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import Error
from litert_executor.store import gguf_names

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_LENGTH = struct.Struct("<Q")
DOWNLOAD_AGAIN = "Download or copy it again."


class GgmlTensor(NamedTuple):
    type: Any  # a gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of ggml's
    blocks: NDArray[np.uint8]  # [rows, the bytes of a row], mapped


@dataclasses.dataclass(frozen=True, eq=False)
class GgufFile:
    path: Path  # of the first part
    metadata: dict[str, Any] = dataclasses.field(repr=False)
    tensors: dict[str, GgmlTensor] = dataclasses.field(repr=False)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Maps a file, and all other parts if it is split. Raises if any is missing, damaged or cut short."""
        paths = [path.with_name(name) for name in gguf_names.parts_of(path.name)]
        missing = [part.name for part in paths if not part.is_file()]
        if missing:
            raise Error(f"{path} is one of {len(paths)} parts, and {missing[0]} is not beside it. Download them all.")
        parts = [_read_part(part) for part in paths]
        metadata = parts[0][0]
        tensors = {name: tensor for _, own in parts for name, tensor in own.items()}

        count = metadata.get("split.count") or 1
        if count != len(paths):
            raise Error(
                f"{path} says that it is one of {count} parts, and its name says {len(paths)}. Give the parts their "
                "own names again, such as NAME-00001-of-00002.gguf."
            )
        if count > 1 and metadata.get("split.tensors.count") != len(tensors):
            raise Error(f"The parts of {paths[0]} do not belong together. Download them all again.")
        return cls(paths[0], metadata, tensors)

    def floats(self, name: str) -> NDArray[np.float32]:
        """Returns a copy of a small tensor."""
        tensor = self.tensors[name]
        return gguf.dequantize(np.array(tensor.blocks), tensor.type).reshape(tensor.shape)


class _Cursor:
    """Reads a header's values in turn. It raises EOFError at the end of the file, and ValueError on nonsense."""

    def __init__(self, content: mmap.mmap) -> None:
        self._content = content
        self.position = 0

    def take(self, size: int) -> bytes:
        begin = self.position
        self.position += size
        if self.position > len(self._content):
            raise EOFError
        return self._content[begin : self.position]

    def numbers(self, dtype: Any, count: int) -> NDArray[Any]:
        little_endian = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self.take(count * little_endian.itemsize), little_endian)

    def uint32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def uint64(self) -> int:
        return _LENGTH.unpack(self.take(8))[0]

    def string(self) -> str:
        return self.take(self.uint64()).decode(errors="backslashreplace")

    def value(self) -> Any:
        kind = gguf.GGUFValueType(self.uint32())
        if kind == gguf.GGUFValueType.STRING:
            return self.string()
        if kind == gguf.GGUFValueType.ARRAY:
            return self._array()
        number = self.numbers(gguf.GGUFReader.gguf_scalar_to_np[kind], 1)[0]
        # A float32's shortest decimal is what config.json had: 1e-05, and not 9.999999747e-06.
        return float(str(number)) if kind == gguf.GGUFValueType.FLOAT32 else number.item()

    def _array(self) -> list[Any]:
        kind = gguf.GGUFValueType(self.uint32())
        count = self.uint64()
        if kind == gguf.GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind == gguf.GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        return self.numbers(gguf.GGUFReader.gguf_scalar_to_np[kind], count).tolist()


class _TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int  # from the end of the header


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, GgmlTensor]]:
    content = _map(path)
    cursor = _Cursor(content)
    try:
        cursor.take(len(gguf_names.MAGIC))
        _check_version(cursor.uint32(), path)
        tensor_count = cursor.uint64()
        metadata = {cursor.string(): cursor.value() for _ in range(cursor.uint64())}
        entries = [_read_entry(cursor) for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0:
            raise ValueError(f"its alignment is {alignment!r}")
        data = np.frombuffer(content, np.uint8)[cursor.position + -cursor.position % alignment :]
        return metadata, _map_tensors(entries, data, alignment, path)
    except EOFError:
        raise Error(f"{path} is truncated or damaged: it ends within its header. {DOWNLOAD_AGAIN}") from None
    except ValueError as error:
        raise Error(f"{path} is damaged: {error}. {DOWNLOAD_AGAIN}") from None


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            start = file.read(64)
            if start.startswith(gguf_names.MAGIC):
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}. Check its rights.") from None
    if b"git-lfs" in start:
        raise Error(f"{path} is only a Git LFS pointer to a GGUF file. Run `git lfs pull`.")
    raise Error(f"{path} is not a GGUF file: it starts with {start[:8]!r}. {DOWNLOAD_AGAIN}")


def _check_version(version: int, path: Path) -> None:
    if version and version % (1 << 16) == 0:
        raise Error(f"{path} is a big-endian GGUF file. Use the usual, little-endian one.")
    if version not in _VERSIONS:
        raise Error(f"{path} has GGUF version {version}, and only 2 and 3 are read. Use a file of those versions.")


def _read_entry(cursor: _Cursor) -> _TensorEntry:
    name = cursor.string()
    dimensions = cursor.uint32()
    if not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise ValueError(f"a tensor has {dimensions:,} dimensions")
    shape = tuple(reversed(cursor.numbers(np.uint64, dimensions).tolist()))
    return _TensorEntry(name, shape, cursor.uint32(), cursor.uint64())


def _map_tensors(
    entries: list[_TensorEntry], data: NDArray[np.uint8], alignment: int, path: Path
) -> dict[str, GgmlTensor]:
    tensors: dict[str, GgmlTensor] = {}
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if not _can_dequantize(entry.type_number):
            names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
            raise Error(
                f"{path} stores {entry.name} in the ggml type {names.get(entry.type_number, entry.type_number)}, "
                "which the gguf library cannot dequantize. Upgrade that library, or use another type, such as Q8_0."
            )
        kind = gguf.GGMLQuantizationType(entry.type_number)
        byte_shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
        # As llama.cpp does, this refuses gaps and overlaps, which a damaged type, shape or offset would leave.
        if entry.name in tensors or entry.offset != end + -end % alignment or 0 in entry.shape:
            raise ValueError(f"its table of tensors is wrong at {entry.name}")
        end = entry.offset + math.prod(byte_shape)
        if end > len(data):
            raise Error(f"{path} is truncated: it ends before its tensor {entry.name} does. {DOWNLOAD_AGAIN}")
        tensors[entry.name] = GgmlTensor(kind, entry.shape, data[entry.offset : end].reshape(-1, byte_shape[-1]))
    return tensors


@functools.cache
def _can_dequantize(type_number: int) -> bool:
    try:
        kind = gguf.GGMLQuantizationType(type_number)
        _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return False
    return True
