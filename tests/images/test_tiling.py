"""Tiles have the sizes and the pixels that transformers' processors give, for images of any proportions."""

import random

import numpy as np
import pytest
import transformers

from litert_executor.executor.image_encoder import encoder_inputs
from litert_executor.images.settings import ImageSettings
from litert_executor.images.tiling import tile_pixels, tiles_of
from tests.images.models import lfm2_layout, picture


def any_sizes(count, longest):
    chance = random.Random(0)
    edges = [round(longest ** chance.random()) + 3 for _ in range(2 * count)]
    return [(64, 64), (longest, 4), *zip(edges[::2], edges[1::2], strict=True)]


def tiles(image, settings):
    return list(map(tile_pixels(image, settings), tiles_of(image.size, settings)))


@pytest.mark.parametrize("splits", [True, False])
def test_grid_has_idefics3_pixels(splits):
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 100}, max_image_size={"longest_edge": 32}, do_image_splitting=splits
    )
    settings = ImageSettings("grid" if splits else "whole", (32, 32), 4, longest_edge=100, resample=1)
    for size in any_sizes(30, 300):
        image = picture(*size)
        expected = processor([[image]], return_tensors="np")["pixel_values"][0].transpose(0, 2, 3, 1)
        np.testing.assert_allclose(2 * np.stack(tiles(image, settings)) - 1, expected, atol=1e-6)


def test_patches_have_gemma_4_pixels_and_positions():
    processor = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    settings = ImageSettings("patches", tile_rows=70, patch_size=4, pooling=3)
    for size in any_sizes(30, 600):
        image = picture(*size)
        expected = processor([image], return_tensors="np")
        (pixels,) = tiles(image, settings)
        patches, positions = encoder_inputs(pixels, settings).values()
        assert tiles_of(size, settings)[0].rows == expected["num_soft_tokens_per_image"][0]
        np.testing.assert_allclose(patches, expected["pixel_values"][0, : len(patches)], atol=1e-6)
        assert np.array_equal(positions, expected["image_position_ids"][0, : len(patches)])


def test_adaptive_tiles_have_lfm2_vl_sizes():
    sizes = {"patch_size": 16, "pooling": 2, "row_range": (64, 256), "tile_range": (2, 10), "tolerance": 2.0}
    settings = ImageSettings("adaptive", (512, 512), 256, **sizes)
    photos = [(4032, 3024), (1024, 1024), (1536, 1536), (800, 1600)]
    for width, height in photos + [size for size in any_sizes(500, 5000) if max(size) < 100 * min(size)]:
        splits, rows, columns, *whole = lfm2_layout()(height, width, 2, 2, 10, 64, 256, 16, 512, 2.0)
        expected = [(512 * columns, 512 * rows)] * (splits * rows * columns) + [tuple(whole[::-1])]
        assert [tile.resizes[-1] for tile in tiles_of((width, height), settings)] == expected
