"""What convolutions and recurrences need to know of a pass's T rows. All of it follows from the attention mask.

So a hybrid's signatures have no inputs that LiteRT-LM could not fill. Every number here is small and whole, and so it
is exact in float16 too. Comparisons are written as arithmetic, which every NPU compiler takes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

ANCESTORS = "ancestors"  # [1, 1, T, T]: 1 where the column is the row itself, or one of its ancestors
OTHERS = "others"  # [1, 1, T, T]: 1 - ANCESTORS
ITSELF = "itself"  # [1, 1, T, T]: the identity
IN_CHAIN = "in_chain"  # [1, 1, 1, T]: 1 unless the row is padding. LiteRT-LM passes only chains, and keeps all of one.
# A convolution's taps, the oldest first. Each is 1 in the row of the pass, or in the slot of the window, that it reads.
TAPS_ON_ROWS = "taps_on_rows"  # [1, 1, width * T, T]
TAPS_ON_WINDOW = "taps_on_window"  # [1, 1, width * T, width - 1]
# The same for the slots of the window that follows the chain.
NEXT_ON_ROWS = "next_on_rows"  # [1, 1, width - 1, T]
NEXT_ON_WINDOW = "next_on_window"  # [1, 1, width - 1, width - 1]
CORNERS = "corners_"  # and a level: [1, 1, T, T], as `_corners` describes them

FOR_CONVOLUTION = (TAPS_ON_ROWS, TAPS_ON_WINDOW, NEXT_ON_ROWS, NEXT_ON_WINDOW)
FOR_RECURRENCE = (ANCESTORS, OTHERS, ITSELF, IN_CHAIN)


def of_convolution(mask: Tensor, width: int) -> dict[str, Tensor]:
    """Returns the tensors of `FOR_CONVOLUTION`. `mask` is the rows' own part of the attention mask, [1, 1, T, T]."""
    ancestors, depths = _ancestors_and_depths(mask)
    rows = mask.shape[-1]
    window_depths = torch.arange(1.0 - width, 0)  # the window's slots come just before the root, whose depth is 0
    tap_depths = depths + torch.arange(1.0 - width, 1).reshape(1, -1, 1, 1)  # [1, width, T, 1]
    in_chain = ancestors.amax(dim=2, keepdim=True)
    next_depths = in_chain.sum(dim=-1, keepdim=True) + window_depths.reshape(1, 1, -1, 1)  # [1, 1, width - 1, 1]
    return {
        TAPS_ON_ROWS: (_is_equal(tap_depths, depths.mT) * ancestors).reshape(1, 1, width * rows, rows),
        TAPS_ON_WINDOW: _is_equal(tap_depths, window_depths).reshape(1, 1, width * rows, width - 1),
        NEXT_ON_ROWS: _is_equal(next_depths, depths.mT) * in_chain,
        NEXT_ON_WINDOW: _is_equal(next_depths, window_depths),
    }


def of_recurrence(mask: Tensor, levels: int) -> dict[str, Tensor]:
    """Returns the tensors of `FOR_RECURRENCE`, and the corners for trees of up to 2 ** levels rows."""
    ancestors, depths = _ancestors_and_depths(mask)
    itself = _is_equal(depths, depths.mT) * ancestors
    corners = {f"{CORNERS}{level}": corner for level, corner in _corners(depths, levels)}
    in_chain = ancestors.amax(dim=2, keepdim=True)
    return {ANCESTORS: ancestors, OTHERS: 1 - ancestors, ITSELF: itself, IN_CHAIN: in_chain} | corners


def levels_for(rows: int) -> int:
    """Returns how often blocks of one row must be doubled to hold so many. It is at least once."""
    return max((rows - 1).bit_length(), 1)


def _ancestors_and_depths(mask: Tensor) -> tuple[Tensor, Tensor]:
    ancestors = (mask + 1).clamp(min=0)
    return ancestors, ancestors.sum(dim=-1, keepdim=True) - 1


def _corners(depths: Tensor, levels: int) -> Iterator[tuple[int, Tensor]]:
    """Cuts the depths into blocks of 2 ** level. A level's corners are 1 between the two halves of a block above it."""
    block_starts: Tensor | int = 0
    in_larger_block: Tensor | int = 1
    for level in reversed(range(levels)):
        is_in_second_half = _is_at_least(depths - block_starts, 2**level)
        block_starts = block_starts + is_in_second_half * 2**level
        in_block = _is_equal(block_starts, block_starts.mT)
        yield level, in_larger_block - in_block
        in_larger_block = in_block


def _is_equal(left: Tensor, right: Tensor) -> Tensor:
    return (1 - (left - right).abs()).clamp(min=0)


def _is_at_least(numbers: Tensor, least: int) -> Tensor:
    """LiteRT 2.3's GPU accelerator lacks the one operation to which `clamp(0, 1)` is lowered."""
    return (numbers - (least - 1)).clamp(min=0) - (numbers - least).clamp(min=0)
