"""Photos as people have them give the pixels of a clean PNG, and what cannot be read is named."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image

import litert_executor as lx
from litert_executor.images.files import MAX_BYTES, ImageFile
from tests.images.models import picture

CLEAN = picture(48, 32)
_ORIENTATION = 0x0112


def saved(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def png(width, height, depth, colours, rows):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colours, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + body + chunk(b"IEND", b"")


def turned_by_exif(kind, **options):
    exif = Image.Exif()
    exif[_ORIENTATION] = 6
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


@pytest.mark.parametrize(
    "given",
    [
        CLEAN,
        Image.open(io.BytesIO(turned_by_exif("PNG"))),
        turned_by_exif("PNG"),
        turned_by_exif("WEBP", lossless=True),
        saved(CLEAN.convert("RGBA"), "PNG"),
        saved(CLEAN.convert("CMYK"), "TIFF"),
        bytearray(saved(CLEAN, "BMP")),
        png(48, 32, 16, 2, [(row * np.uint16(257)).astype(">u2").tobytes() for row in np.asarray(CLEAN)]),
    ],
    ids=["Pillow", "Pillow with EXIF", "EXIF", "WebP", "opaque", "CMYK", "BMP", "16 bits"],
)
def test_lossless_file_has_the_clean_pixels_and_their_digest(given):
    file = ImageFile.of(given)
    assert np.array_equal(file.pixels(), CLEAN)
    assert (file.size, file.digest) == (CLEAN.size, ImageFile.of(saved(CLEAN, "PNG")).digest)


@pytest.mark.parametrize(
    "given", [turned_by_exif("JPEG", quality=100, subsampling=0), saved(CLEAN.convert("CMYK"), "JPEG", quality=100)]
)
def test_jpeg_is_upright_and_in_its_colours(given):
    assert np.abs(np.asarray(ImageFile.of(given).pixels(), int) - CLEAN).max() <= 4


def test_grey_in_16_bits_is_scaled_and_not_clipped():
    grey = np.asarray(CLEAN.convert("L"))
    found = ImageFile.of(saved(Image.fromarray(grey * np.uint16(257)), "PNG")).pixels()
    assert np.array_equal(found, np.dstack([grey] * 3))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_lies_on_white(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    assert np.asarray(ImageFile.of(saved(image.convert(mode), "PNG")).pixels()).tolist() == [[[255] * 3, [0] * 3]]


def test_transparent_grey_in_16_bits_lies_on_white():
    grey = Image.fromarray(np.array([[0, 512]], np.uint16))
    assert np.asarray(ImageFile.of(saved(grey, "PNG", transparency=0)).pixels()).tolist() == [[[255] * 3, [2] * 3]]


def test_one_pixel_makes_another_digest():
    other = CLEAN.copy()
    other.putpixel((47, 31), (1, 2, 3))
    assert ImageFile.of(other).digest != ImageFile.of(CLEAN).digest


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC"),
        (b"%PDF-1.7", "is PDF"),
        (b'<?xml version="1.0"?><svg/>', "is SVG"),
        (saved(CLEAN, "EPS"), "is PostScript"),
        (b"hello", "no format that we know"),
        (b"", "is empty"),
        (saved(CLEAN, "JPEG")[:-200], "is damaged"),
        (b"<html><svg/>", "is a web page"),
        (Image.new("F", (2, 2)), "floats"),
        (Image.new("I", (2, 2), 200), "32 bits"),
        ("no such file.png", "cannot be read: No such file"),
        ("https://example.com/a.png", "never fetched"),
        (np.zeros((2, 2, 3)), "not ndarray"),
    ],
)
def test_what_cannot_be_read_is_named(given, cause):
    with pytest.raises(lx.OptionError, match=cause):
        ImageFile.of(given)


@pytest.mark.parametrize("side", [8_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    """The file has no pixels, so any attempt to decode it would call it damaged."""
    with pytest.raises(lx.OptionError, match="52,000,000"):
        ImageFile.of(png(side, side, 8, 2, []))


def test_too_large_a_file_is_not_read_whole(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(16 * MAX_BYTES)
    tracemalloc.start()
    with pytest.raises(lx.OptionError, match="more than 64 MiB"):
        ImageFile.of(tmp_path / "huge.png")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * MAX_BYTES
