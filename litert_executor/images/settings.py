"""How a model takes images. A bundle stores this as data, so no code here knows a model's name."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

BICUBIC = 3  # as Pillow and transformers number their filters


@dataclasses.dataclass(frozen=True)
class ImageSettings:
    # The pixels. tiling.py describes each way to cut an image.
    tiling: Literal["whole", "grid", "patches", "adaptive"]
    tile_size: Sequence[int] = (0, 0)  # a tile's width and height, where they are fixed
    tile_rows: int = 0  # that such a tile has in the prompt; for "patches", the most that an image has
    longest_edge: int = 0  # for "grid"
    patch_size: int = 0  # for an encoder that takes patches, and not a picture
    pooling: int = 1  # a square of so many patches a side makes one row
    row_range: Sequence[int] = (0, 0)  # for "adaptive": the least and most rows of an image that is not cut
    tile_range: Sequence[int] = (1, 1)  # and the least and most tiles of one that is
    tolerance: float = 1.0  # an image is cut once it is so many times too large
    has_overview: bool = True  # whether the whole image follows its tiles
    resample: int = BICUBIC
    rescale: float = 1 / 255
    mean: Sequence[float] = (0.0, 0.0, 0.0)  # our own graphs normalize by themselves, as LiteRT-LM needs
    deviation: Sequence[float] = (1.0, 1.0, 1.0)

    # The text around an image's rows.
    markers: Sequence[str] = ()  # what a chat template may write for an image
    opening: str = ""
    closing: str = ""
    tile_label: str = ""  # before each tile, with {row} and {column}, which count from 1
    row_end: str = ""  # after each row of tiles
    overview_label: str = ""
    whole_label: str = ""  # before an image that is not cut

    # The rows.
    token: int = 0  # the id that a prompt's tokens show for each row
    filler_token: int = 0  # whose per-layer embeddings each row gets
    end_rows: int = 0  # that a graph of their own adds after an image
    bidirectional: Literal["", "sliding", "all"] = ""  # the layers in which a tile's rows all see each other
    expected: Sequence[float] = ()  # some of transformers' embeddings of a test pattern, for `check`
