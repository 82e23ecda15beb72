"""Cuts an image into the tiles that an encoder takes, with the arithmetic of transformers' image processors."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.images.settings import ImageSettings

Size = tuple[int, int]  # width and height
_LONGEST_GRID_EDGE = 4096


class Tile(NamedTuple):
    """One run of the encoder."""

    label: str  # the text before its rows
    rows: int
    resizes: tuple[Size, ...]  # of the whole image, one after another
    box: tuple[int, int, int, int] | None = None  # the part that is then cut out


def tiles_of(size: Size, settings: ImageSettings) -> list[Tile]:
    return _TILINGS[settings.tiling](size, settings)


def tile_pixels(image: Any, settings: ImageSettings) -> Callable[[Tile], NDArray[np.float32]]:
    """A function that gives a Pillow image's tiles as [height, width, 3]. They share the resizing."""

    @functools.cache
    def resized(sizes: tuple[Size, ...]) -> Any:
        return resized(sizes[:-1]).resize(sizes[-1], settings.resample) if sizes else image

    def pixels(tile: Tile) -> NDArray[np.float32]:
        whole = resized(tile.resizes)
        scaled = np.asarray(whole.crop(tile.box) if tile.box else whole) * settings.rescale
        return ((scaled - settings.mean) / settings.deviation).astype(np.float32)

    return pixels


def _whole(size: Size, settings: ImageSettings) -> list[Tile]:
    """The image is stretched to one tile, as for Gemma 3."""
    width, height = settings.tile_size
    first = (_with_longest_edge(size, settings.longest_edge),) if settings.longest_edge else ()
    return [Tile(settings.whole_label, settings.tile_rows, (*first, (width, height)))]


def _grid(size: Size, settings: ImageSettings) -> list[Tile]:
    """The image is scaled to its longest edge, and then stretched to whole square tiles, as for SmolVLM."""
    edge, _ = settings.tile_size
    scaled = _with_longest_edge(size, settings.longest_edge) if settings.longest_edge else size
    longer = math.ceil(max(scaled) / edge) * edge
    shorter = math.ceil(max(_shorter_edge(scaled, longer), 1) / edge) * edge
    stretched = (longer, shorter) if scaled[0] >= scaled[1] else (shorter, longer)
    if longer == edge:
        return [Tile(settings.whole_label, settings.tile_rows, (scaled, stretched))]
    overview = Tile(settings.overview_label, settings.tile_rows, (scaled, stretched, (edge, edge)))
    return _cut((scaled, stretched), overview, settings)


def _patches(size: Size, settings: ImageSettings) -> list[Tile]:
    """The image keeps its proportions, in as many rows as are allowed, as for Gemma 4."""
    width, height = size
    unit = settings.pooling * settings.patch_size
    factor = math.sqrt(settings.tile_rows * unit**2 / (width * height))
    across, down = (math.floor(factor * edge / unit) for edge in size)
    if not (across and down):
        along = min(max(size) // min(size), settings.tile_rows)
        across, down = (along, 1) if across else (1, along)
    return [Tile(settings.whole_label, across * down, ((across * unit, down * unit),))]


def _adaptive(size: Size, settings: ImageSettings) -> list[Tile]:
    """A small image keeps about its size. A large one gets the grid that is most like it, as for LFM2-VL."""
    width, height = size
    unit = settings.pooling * settings.patch_size
    least, most = settings.row_range
    across, down = (max(round(edge / unit), 1) for edge in size)
    rounded_area = math.prod(max(round(edge / unit) * unit, settings.patch_size) for edge in size)
    if across * down > most:
        factor = math.sqrt(width * height / (most * unit**2))
        across, down = (min(max(math.floor(edge / factor / unit), 1), most) for edge in size)
    elif across * down < least:
        factor = math.sqrt(least * unit**2 / (width * height))
        across, down = (min(math.ceil(edge * factor / unit), most) for edge in size)
    whole = Tile(settings.whole_label, across * down, ((across * unit, down * unit),))
    if settings.tile_range[1] == 1 or rounded_area <= most * unit**2 * settings.tolerance:
        return [whole]

    columns, rows = _likest_grid(size, settings)
    edge, _ = settings.tile_size
    return _cut(((columns * edge, rows * edge),), whole._replace(label=settings.overview_label), settings)


def _likest_grid(size: Size, settings: ImageSettings) -> Size:
    """Of grids with the image's proportions, the largest that has under twice its pixels, or else the smallest."""
    least, most = settings.tile_range
    counts = range(1, most + 1)
    grids = sorted(
        ((across, down) for across in counts for down in counts if least <= across * down <= most), key=math.prod
    )

    def distance(grid: Size) -> float:
        return abs(size[0] / size[1] - grid[0] / grid[1])

    nearest = min(grids, key=distance)
    alike = [grid for grid in grids if distance(grid) == distance(nearest)]
    small = [grid for grid in alike if math.prod(grid) * math.prod(settings.tile_size) < 2 * math.prod(size)]
    return (small or [nearest])[-1]


def _cut(resizes: tuple[Size, ...], overview: Tile, settings: ImageSettings) -> list[Tile]:
    edge, _ = settings.tile_size
    width, height = resizes[-1]
    tiles = []
    for row, top in enumerate(range(0, height, edge), start=1):
        for column, left in enumerate(range(0, width, edge), start=1):
            label = settings.tile_label.replace("{row}", str(row)).replace("{column}", str(column))
            before = settings.row_end if row > 1 and column == 1 else ""
            tiles.append(Tile(before + label, settings.tile_rows, resizes, (left, top, left + edge, top + edge)))
    return [*tiles, overview._replace(label=settings.row_end + overview.label)] if settings.has_overview else tiles


def _with_longest_edge(size: Size, longest: int) -> Size:
    longest = min(longest, _LONGEST_GRID_EDGE)
    shorter = _shorter_edge(size, longest)
    shorter = max(shorter + shorter % 2, 1)
    return (longest, shorter) if size[0] >= size[1] else (shorter, longest)


def _shorter_edge(size: Size, longer: int) -> int:
    """It divides in transformers' order, since the last bit decides where a whole number is rounded down."""
    ratio = size[0] / size[1]
    return int(longer / ratio if size[0] >= size[1] else longer * ratio)


_TILINGS = {"whole": _whole, "grid": _grid, "patches": _patches, "adaptive": _adaptive}
