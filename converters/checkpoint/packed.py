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
    is_quantized = True  # a GGUF file has float matrices too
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
        return Selection(self, columns=torch.arange(self.shape[1])[which])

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


Stored = Tensor | PackedMatrix


class Selection(PackedMatrix):
    """Some rows or columns of another matrix, in any order. Both are given by their indices."""

    def __init__(self, whole: PackedMatrix, *, rows: Tensor | None = None, columns: Tensor | None = None) -> None:
        self._whole = whole
        self._rows = torch.arange(len(whole)) if rows is None else rows
        self._columns = columns
        self.is_quantized = whole.is_quantized
        super().__init__(len(self._rows), whole.shape[1] if columns is None else len(columns))
        if whole.integer_format and (columns is None or _are_whole_groups(columns, whole.integer_format.group_size)):
            self.integer_format = whole.integer_format

    def dequantize(self, rows: Tensor) -> Tensor:
        if self._columns is None:
            return self._whole.dequantize(self._rows[rows])
        # Whole rows are unpacked, so a narrow selection takes few of them at a time.
        rows_at_once = max(len(rows) * self.shape[1] // self._whole.shape[1], 1)
        chunks = self._rows[rows].split(rows_at_once)
        return torch.cat([self._whole.dequantize(chunk)[:, self._columns] for chunk in chunks])

    def integers(self, rows: Tensor) -> Integers:
        assert self.integer_format
        whole = self._whole.integers(self._rows[rows])
        if self._columns is None:
            return whole
        groups = self._columns[:: self.integer_format.group_size] // self.integer_format.group_size
        return Integers(whole.values[:, self._columns], whole.scales[:, groups], whole.bits)


def _are_whole_groups(columns: Tensor, group_size: int) -> bool:
    groups = columns // group_size
    return groups.equal(groups[::group_size].repeat_interleave(group_size))
