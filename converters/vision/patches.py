"""The patches of an image whose proportions vary. They come row by row, and then padding follows."""

from typing import NamedTuple, Self

import numpy as np
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

from converters.vision.operators import Operators, Value
from litert_executor.bundle import contract


class Patches(NamedTuple):
    pixels: Value  # [patches, values of a patch]
    columns: Value  # [patches, 1], with 0 for padding
    rows: Value
    mask: Value  # [patches], to add to attention's scores

    @classmethod
    def inputs(cls, ops: Operators, count: int, patch_size: int) -> Self:
        pixels = ops.input(contract.IMAGES, [1, count, 3 * patch_size**2]).reshape(count, -1)
        positions = ops.input(contract.PATCH_POSITIONS, [1, count, 2]).reshape(count, 2)
        mask = positions.narrow(1, 0, 1).at_most(0).reshape(count) * -contract.MASKED
        columns, rows = (positions.narrow(1, axis, 1).at_least(0) for axis in (0, 1))
        return cls(pixels, columns, rows, mask)

    def sizes(self) -> tuple[Value, Value]:
        """How many patches lie across the image, and how many down it, both [1, 1]."""
        return self.columns.reduce(Kind.REDUCE_MAX, 0) + 1, self.rows.reduce(Kind.REDUCE_MAX, 0) + 1

    def in_squares(self, x: Value, side: int) -> Value:
        """Regroups x [patches, size] as [squares, side * side, size]. The squares go row by row too."""
        count, size = x.shape
        across, _ = self.sizes()
        squares = x.ops.constant(np.arange(count // side**2)[:, None])
        row = ((squares + 0.5) * side / across).each(Kind.FLOOR)
        column = squares - row * across / side
        corners = (row * across + column) * side
        down, right = np.divmod(np.arange(side**2), side)
        indices = (corners + across * down[None] + (right[None] + 0.5)).at_most(count - 1)  # which is rounded down
        return x.rows_at(indices.reshape(-1)).reshape(-1, side**2, size)
