"""What all quantized tensors of a checkpoint share: they stay packed in their files, and unpack some rows at a time."""

import abc
from typing import Any, NamedTuple

import torch
from torch import Tensor


class IntegerFormat(NamedTuple):
    """Symmetric quantization: signed integers, and a scale for each group of consecutive columns in a row."""

    bits: int  # the values lie in [-2 ** (bits - 1), 2 ** (bits - 1) - 1]
    group_size: int  # it divides the number of columns


class Integers(NamedTuple):
    """Rows as their checkpoint stores them. A weight is exactly its value times its group's scale, in float32."""

    values: Tensor  # int8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]; a scale may be negative or zero
    bits: int


class PackedMatrix(abc.ABC):
    """A matrix that is indexed like a mapped tensor, by rows, and returns them in float32."""

    ndim = 2
    dtype = torch.float32
    integer_format: IntegerFormat | None = None  # set if `integers` works

    def __init__(self, rows: int, columns: int) -> None:
        self.shape = torch.Size([rows, columns])

    @abc.abstractmethod
    def dequantize(self, rows: Tensor) -> Tensor:
        """Returns the rows with these indices [N], as a new float32 tensor [N, columns]."""

    def integers(self, rows: Tensor) -> Integers:
        """Returns the integers and scales of the rows with these indices [N]."""
        raise NotImplementedError

    def columns(self, which: slice) -> "PackedMatrix":
        return _Columns(self, which)

    def indices(self, which: Any) -> Tensor:
        """Returns the indices of the rows that `which` selects, as it would from a tensor."""
        return torch.arange(len(self))[which]

    def __getitem__(self, which: Any) -> Tensor:
        indices = self.indices(which)
        return self.dequantize(indices.flatten()).reshape(*indices.shape, self.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return self.shape.numel()


class _Columns(PackedMatrix):
    """Some columns of a matrix that can only unpack whole rows."""

    def __init__(self, whole: PackedMatrix, which: slice) -> None:
        super().__init__(len(whole), len(range(whole.shape[1])[which]))
        self._whole = whole
        self._which = which

    def dequantize(self, rows: Tensor) -> Tensor:
        rows_at_once = max(len(rows) * self.shape[1] // self._whole.shape[1], 1)
        return torch.cat([self._whole.dequantize(some)[:, self._which].clone() for some in rows.split(rows_at_once)])
