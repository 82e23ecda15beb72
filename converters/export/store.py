"""Keeps a model's weights in a file while the model is put together, so that they take no memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from litert_executor.graph.editing import SignatureEditor, empty_model, quantization


class Rows(NamedTuple):
    """Some rows of a weight, or a whole one."""

    values: Tensor  # float32, or int8 if there are scales
    scales: Tensor | None = None  # [rows], or [rows, blocks]
    is_packed: bool = False  # the values have 4 bits, and are stored two to a byte


class Stored(NamedTuple):
    """A constant of the store's model."""

    tensor: Any
    block_scales: Any = None

    def add_to(self, graph: SignatureEditor) -> int:
        if self.block_scales:
            size = self.tensor.shape[1] // self.block_scales.shape[1]
            self.tensor.quantization = schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                details=schema.BlockwiseQuantizationT(graph.add(self.block_scales), zeroPoints=-1, blockSize=size),
            )
        return graph.add(self.tensor)


class Store:
    def __init__(self, path: Path) -> None:
        self.model, self._path, self._places = empty_model(), path, dict[int, slice]()
        path.write_bytes(bytes(64))  # an empty file cannot be mapped

    def add(self, parts: Iterable[Rows]) -> Stored:
        """Stores one weight, from its rows in order."""
        begin, count, scales = self._path.stat().st_size, 0, []
        with self._path.open("ab") as file:
            for part in parts:
                values, count = part.values.contiguous().numpy(), count + len(part.values)
                scales += [] if part.scales is None else [part.scales.numpy()]
                file.write((values[:, ::2] & 15 | values[:, 1::2] << 4 if part.is_packed else values).data)
        shape, types = [count, *values.shape[1:]], schema.TensorType
        if not scales or scales[0].ndim == 1:
            table = quantization(np.concatenate(scales)) if scales else None
            kind = types.INT4 if part.is_packed else types.INT8 if scales else types.FLOAT32
            return Stored(self._tensor(begin, shape, kind, table))
        tensor, begin = self._tensor(begin, shape, types.INT4), self._path.stat().st_size
        with self._path.open("ab") as file:
            file.write(np.concatenate(scales, dtype=np.float16).data)
        return Stored(tensor, self._tensor(begin, [count, scales[0].shape[1]], types.FLOAT16))

    def finish(self) -> Any:
        """The model, with its weights mapped. The file has no name any more, and goes with them."""
        content = np.memmap(self._path, np.uint8, "r")
        self._path.unlink()
        for index, place in self._places.items():
            self.model.buffers[index].data = content[place]
        return self.model

    def _tensor(self, begin: int, shape: list[int], kind: int, table: Any = None) -> Any:
        self._places[index := len(self.model.buffers)] = slice(begin, self._path.stat().st_size)
        self.model.buffers.append(schema.BufferT())
        return schema.TensorT(shape, kind, index, name="constant", quantization=table)
