"""Runs a bundle's vision encoder and its adapter. Their graphs are loaded when the first image comes."""

import functools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Bindable, Graphs, Signature
from litert_executor.bundle import contract
from litert_executor.errors import AcceleratorError
from litert_executor.images.settings import ImageSettings
from litert_executor.images.tiling import tile_pixels
from litert_executor.images.tokens import ImageToken, PromptImage

_Floats = NDArray[np.float32]


class ImageEncoder:
    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        self.tiles_encoded = 0

    def encode_missing(self, tokens: Iterable[ImageToken]) -> None:
        """Gives these tokens their embeddings."""
        missing: dict[PromptImage, set[int]] = {}
        for token in tokens:
            if token.tile not in token.image.embeddings:
                missing.setdefault(token.image, set()).add(token.tile)
        for image, tiles in missing.items():
            pixels_of = tile_pixels(image.file.pixels(), image.settings)
            for tile in sorted(tiles - image.embeddings.keys()):
                embeddings = self.encode(pixels_of(image.tiles[tile]), image.settings)[: image.tiles[tile].rows]
                image.embeddings[tile] = np.concatenate([embeddings, *self._end_rows(image.settings)])

    def encode(self, pixels: _Floats, settings: ImageSettings) -> _Floats:
        """The embeddings [rows, hidden size] of a tile's pixels [height, width, 3]. Rows of padding may follow."""
        encoder = self._encoder
        for port, values in encoder_inputs(pixels, settings).items():
            if port in encoder.inputs:
                with encoder.inputs[port].editing() as buffer:
                    buffer[...] = -1 if port == contract.PATCH_POSITIONS else 0
                    buffer[0, : len(values)] = values
        encoder.run()
        self.tiles_encoded += 1
        features = encoder.outputs.get(contract.FEATURES) or next(iter(encoder.outputs.values()))
        (given,) = self._adapter.inputs.values()
        (result,) = self._adapter.outputs.values()
        given.write(features.fetch().reshape(given.shape))
        self._adapter.run()
        embeddings = result.fetch().reshape(-1, result.shape[-1]).astype(np.float32)
        if not np.isfinite(embeddings).all():
            raise AcceleratorError(
                "The vision encoder gives values that are not numbers, as where float16 overflows. Use the CPU.",
                accelerator="npu",
            )
        return embeddings

    @functools.cached_property
    def _encoder(self) -> Signature:
        return _largest(self._graphs[contract.VISION_ENCODER])

    @functools.cached_property
    def _adapter(self) -> Signature:
        return _largest(self._graphs[contract.VISION_ADAPTER])

    def _end_rows(self, settings: ImageSettings) -> list[_Floats]:
        return [self._end] if settings.end_rows else []

    @functools.cached_property
    def _end(self) -> _Floats:
        signature = _largest(self._graphs[contract.END_OF_VISION])
        signature.run()
        (result,) = signature.outputs.values()
        return result.fetch().reshape(-1, result.shape[-1]).copy()


def encoder_inputs(pixels: _Floats, settings: ImageSettings) -> dict[str, NDArray[np.generic]]:
    """By port, without the batch's axis and without padding. Patches go row by row."""
    size = settings.patch_size
    if not size:
        return {contract.IMAGES: pixels}
    down, across = pixels.shape[0] // size, pixels.shape[1] // size
    patches = pixels.reshape(down, size, across, size, 3).swapaxes(1, 2).reshape(down * across, -1)
    rows, columns = np.divmod(np.arange(down * across), across)
    return {contract.IMAGES: patches, contract.PATCH_POSITIONS: np.stack([columns, rows], axis=1)}


def probe_pixels(settings: ImageSettings) -> _Floats:
    """A test pattern of waves, in the size of a tile. It is the same on every machine, and needs no Pillow."""
    width, height = settings.tile_size
    if settings.patch_size:
        unit = settings.pooling * settings.patch_size
        width, height = 3 * unit, 2 * unit
    y, x, channel = np.ogrid[:height, :width, :3]
    return (0.5 + 0.25 * np.sin(x * (channel + 1) / 9) + 0.25 * np.cos(y * x / 500 + channel)).astype(np.float32)


def sketch(embeddings: _Floats) -> _Floats:
    """A few hundred values from the first rows of the test pattern's embeddings."""
    first_rows = embeddings[:4].ravel()
    return first_rows[:: max(len(first_rows) // 256, 1)]


def _largest(graph: Bindable) -> Signature:
    """Binds the signature that takes the most, since that takes any image."""
    name = max(graph.output_names(), key=lambda name: sum(map(np.prod, graph.input_shapes(name).values())))
    graph.prepare([name])
    return graph.bind(name)
