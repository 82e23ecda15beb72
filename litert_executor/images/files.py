"""Reads an image as people have it, and gives its upright pixels in 8-bit RGB. Only this needs Pillow."""

import contextlib
import hashlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from litert_executor.errors import OptionError

MAX_BYTES = 64 << 20
MAX_PIXELS = 52_000_000  # a phone's 50 megapixels
MAX_IMAGES = 32  # in one prompt
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")  # Pillow has more, some of which start other programs
# Other formats, each by something in its first bytes.
_UNREADABLE = {
    b"ftyphe": "HEIC",
    b"ftypmif1": "HEIF",
    b"ftyp": "a video",
    b"%PDF": "PDF",
    b"%!PS": "PostScript",
    b"<html": "a web page",
    b"<svg": "SVG",
    b"JXL ": "JPEG XL",
    b"jP  ": "JPEG 2000",
    b"8BPS": "Photoshop's format",
}
_SNIFFED_BYTES = 512
_BAND_ROWS = 256  # hashed at a time, so that the pixels are not copied whole


class ImageFile(bytes):
    """The bytes of an image file that is known to be readable."""

    size: tuple[int, int]  # its width and height, upright
    digest: bytes  # of its pixels, so the same in every lossless format

    @classmethod
    def of(cls, given: object) -> "ImageFile":
        """Checks a path, a file's bytes or a Pillow image. The result does not change when those do."""
        if isinstance(given, ImageFile):
            return given
        if isinstance(given, str | os.PathLike):
            return cls._checked(_read(Path(given)), f"The image {os.fspath(given)}")
        if isinstance(given, bytes | bytearray | memoryview):
            return cls._checked(given, "The image")
        if "PIL.Image" not in sys.modules or not isinstance(given, pillow().Image):
            raise _refusal(f"An image is a path, a file's bytes or a Pillow image, not {type(given).__name__}.")
        with _explaining_damage("The image"):
            pixels = _upright_rgb(given, "The image")
        content = io.BytesIO()
        pixels.save(content, "PNG", compress_level=1, icc_profile=None, exif=b"")
        return cls._with_pixels(content.getvalue(), pixels)

    @classmethod
    def restored(cls, content: Any) -> Self:
        """For bytes that were an `ImageFile`. Those of a Pillow image may be more than a file may have."""
        return cls._with_pixels(content, _decoded(bytes(content), "The image"))

    @classmethod
    def _checked(cls, content: Any, subject: str) -> Self:
        if len(content) > MAX_BYTES:
            raise _refusal(f"{subject} has more than {MAX_BYTES >> 20} MiB. Save it smaller, such as in JPEG.")
        return cls._with_pixels(content, _decoded(bytes(content), subject))

    @classmethod
    def _with_pixels(cls, content: Any, pixels: Any) -> Self:
        file = cls(content)
        file.size = pixels.size
        digest = hashlib.sha256(repr(pixels.size).encode())
        for top in range(0, pixels.height, _BAND_ROWS):
            digest.update(pixels.crop((0, top, pixels.width, min(top + _BAND_ROWS, pixels.height))).tobytes())
        file.digest = digest.digest()
        return file

    def pixels(self) -> Any:
        """A Pillow image in RGB."""
        return _decoded(self, "The image")

    def __repr__(self) -> str:
        return f"<image of {self.size[0]} by {self.size[1]} pixels, {self.digest.hex()[:32]}>"

    __str__ = __repr__


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise _refusal("Images need Pillow. Install litert-executor's [images] extra.") from None
    return Image


def _read(path: Path) -> bytes:
    if str(path).startswith(("http:", "https:", "data:")):
        raise _refusal(f"The image {path!s:.40} is a URL, which is never fetched. Give a path or the file's bytes.")
    try:
        with path.expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise _refusal(f"The image {path!s:.200} cannot be read: {reason}. Check the path.") from None


def _decoded(content: bytes, subject: str) -> Any:
    library = pillow()
    with _explaining_damage(subject):
        try:
            image = library.open(io.BytesIO(content), formats=_FORMATS)
        except library.UnidentifiedImageError:
            start = content[:_SNIFFED_BYTES]
            named = next((name for mark, name in _UNREADABLE.items() if mark in start), "in no format that we know")
            raise _refusal(f"{subject} is {named if content else 'empty'}. Save it as {_FORMATS[1]} or PNG.") from None
        return _upright_rgb(image, subject)


@contextlib.contextmanager
def _explaining_damage(subject: str) -> Iterator[None]:
    try:
        yield
    except (OptionError, MemoryError):
        raise
    except pillow().DecompressionBombError:
        raise _refusal(f"{subject} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders share no exception type
        raise _refusal(f"{subject} is damaged ({error}). Use another copy.") from None


def _upright_rgb(image: Any, subject: str) -> Any:
    """What a viewer shows of the first frame, on white."""
    from PIL import ImageOps

    library = pillow()
    if not 0 < image.width * image.height <= MAX_PIXELS:  # known from the header, before any pixel is decoded
        raise _refusal(
            f"{subject} has {image.width:,} by {image.height:,} pixels, and from 1 to {MAX_PIXELS:,} are allowed. "
            "Scale it."
        )
    if image.mode in ("F", "I"):
        raise _refusal(
            f"{subject} has floats or 32 bits for pixels, whose range is unknown. Save it with 8 or 16 bits."
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # grey, which Pillow would clip to 255
        grey = np.asarray(image)
        is_clear = grey == image.info.get("transparency", -1)
        image = library.fromarray(np.where(is_clear, np.uint8(255), (grey >> 8).astype(np.uint8)))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        profile = io.BytesIO(image.info["icc_profile"])
        image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    if image.has_transparency_data:
        image = library.alpha_composite(library.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _refusal(message: str) -> OptionError:
    return OptionError(message, option="prompt")
