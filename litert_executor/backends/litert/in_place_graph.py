"""A graph in the CPU/GPU layout. Each cache is one buffer, which is both an input and an output."""

from collections.abc import Mapping

import numpy as np

from litert_executor.backends.litert.buffer import Buffer
from litert_executor.backends.litert.c_api import TensorType
from litert_executor.backends.litert.graph import Graph
from litert_executor.bundle import contract, cpu_layout

_MASKED_SHARE = 0.7  # of the type's least number, as in LiteRT-LM. A graph may add a mask of its own to it.


class InPlaceGraph(Graph):
    """Its ports have the contract's names."""

    def _side(self, name: str, side: str) -> dict[str, TensorType]:
        return {cpu_layout.own_name(port): tensor for port, tensor in super()._side(name, side).items()}


def place_chain(inputs: Mapping[str, Buffer], start: int, rows: int, window: int | None) -> None:
    """Writes the positions, masks and parameters that a signature has, for a chain in the slots from `start` on.

    In a local mask, a row sees `window` positions before its own.
    """
    positions = np.arange(start, start + rows)[:, None]
    if buffer := inputs.get(contract.INPUT_POS):
        buffer.write(positions.reshape(buffer.shape))
    if buffer := inputs.get(cpu_layout.PARAMETERS):
        with buffer.editing() as parameters:
            parameters.flat[:3] = start, start + rows, start + rows
    for name in inputs.keys() & contract.MASKS:
        buffer = inputs[name]
        distances = positions - np.arange(buffer.shape[-1])
        seen = distances >= 0
        if name == contract.LOCAL_MASK and window is not None:
            seen &= distances <= window
        mask = seen if buffer.dtype == bool else np.where(seen, 0, _MASKED_SHARE * np.finfo(buffer.dtype).min)
        buffer.write(mask.reshape(buffer.shape))
