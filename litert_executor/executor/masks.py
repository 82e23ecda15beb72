"""Who may attend to whom in a pass."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.bundle.contract import MASKED


def fill_mask(mask: NDArray[np.float32], parents: Sequence[int], length: int) -> None:
    """Lets each row see the first `length` slots, its ancestors and itself. `mask` is [width, slots + width].

    Rows past `parents` are padding. They see no row but their own, and no other row sees them.
    """
    width = mask.shape[0]
    slots = mask.shape[1] - width
    mask[:, :length] = 0.0
    mask[:, length:] = MASKED
    among_rows = mask[:, slots:]
    for row in range(width):
        if 0 < row < len(parents):
            among_rows[row] = among_rows[parents[row]]
        among_rows[row, row] = 0.0


def narrow_mask(mask: NDArray[np.float32], positions: Sequence[int], window: int) -> None:
    """For sliding layers: hides, in a filled mask, whatever lies more than `window` positions before a row."""
    slots, places = mask.shape[1] - mask.shape[0], np.asarray(positions)
    for row, position in enumerate(positions):
        mask[row, : min(max(position - window, 0), slots)] = MASKED
    mask[: len(places), slots : slots + len(places)][places[:, None] - places > window] = MASKED
