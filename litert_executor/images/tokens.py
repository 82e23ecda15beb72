"""The tokens that stand for an image's rows. They know their image, so the KV cache tells images apart by itself."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.images.files import ImageFile
from litert_executor.images.settings import ImageSettings
from litert_executor.images.tiling import Tile, tiles_of

Embeddings = dict[int, NDArray[np.float32]]  # [rows, hidden size], for each tile that has been encoded


@dataclasses.dataclass(eq=False)
class PromptImage:
    """An image in a prompt. A tile is encoded only if a pass has its rows."""

    file: ImageFile
    settings: ImageSettings
    embeddings: Embeddings = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tiles: list[Tile] = tiles_of(self.file.size, self.settings)

    def rows(self, tile: int) -> int:
        return self.tiles[tile].rows + self.settings.end_rows

    def tokens(self, tile: int) -> list["ImageToken"]:
        return [ImageToken(self, tile, row) for row in range(self.rows(tile))]


class ImageToken(int):
    """As a number, it is the model's placeholder token. But it equals only the same row of the same pixels."""

    image: PromptImage
    tile: int
    row: int

    def __new__(cls, image: PromptImage, tile: int, row: int) -> Self:
        token = super().__new__(cls, image.settings.token)
        token.image = image
        token.tile = tile
        token.row = row
        return token

    @property
    def embedding(self) -> NDArray[np.float32]:
        return self.image.embeddings[self.tile][self.row]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[bytes, int, int]:
        return self.image.file.digest, self.tile, self.row


def image_tokens(tokens: Iterable[int]) -> list[ImageToken]:
    return [token for token in tokens if isinstance(token, ImageToken)]


def end_of_images(tokens: Iterable[int]) -> int:
    """How many tokens there are up to the last image's end."""
    return max((count for count, token in enumerate(tokens, 1) if isinstance(token, ImageToken)), default=0)


def plain(tokens: Iterable[int]) -> list[int]:
    """The tokens as ordinary ints, in which each of an image's rows is the placeholder's id."""
    return list(map(int, tokens))


def bidirectional_rows(token: int) -> int:
    """The rows of a token's tile if they see each other, and so must share a pass. It is 0 for any other token."""
    return token.image.rows(token.tile) if isinstance(token, ImageToken) and token.image.settings.bidirectional else 0
