"""From the bytes of an image file to the pixels that a model sees."""

import contextlib
import io
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base

from distmeta.core.errors import InputError
from distmeta.data.files.listing import File
from distmeta.data.images import depth

MAX_PIXELS = 300_000_000  # The largest camera sensors have 200 million.

# Pillow knows more, but would start Ghostscript for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
# Those of files that are meant as images, whether or not they can be read.
SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm",
    ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif",
})  # fmt: skip

Image.MAX_IMAGE_PIXELS = MAX_PIXELS


class Unreadable(Exception):
    """Says why."""


class Decoding(NamedTuple):
    size: int
    colour: bool = True
    invert: bool = False
    # Scale the shorter side to this and cut out the centre. None squeezes the whole image in.
    crop_from: int | None = None
    resampling: Literal["lanczos", "bicubic", "bilinear"] = "lanczos"
    round_margins: bool = False  # Of an odd margin, as torchvision does. Others round it down.
    # Black and white in images of more than 8 bits. By default 0, and 65,535 or for floats 1.
    levels: depth.Levels | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 3 if self.colour else 1


def is_image(file: File) -> bool:
    """Tells an image by its suffix, or by its content if it has none."""
    if file.suffix:
        return file.suffix in SUFFIXES
    with contextlib.suppress(OSError, InputError, Image.DecompressionBombError):
        return bool(Image.open(io.BytesIO(file.read()), formats=_FORMATS))
    return False


def decode(encoded: bytes, decoding: Decoding) -> np.ndarray:
    """Uint8 `decoding.shape`, upright, and on white where the image is transparent."""
    with _reading(encoded):
        image = _opened(encoded)
        # Where all 16 bits are in use, Pillow's upper eight are the ones to take.
        is_full = image is not None and decoding.levels in (None, (0, 2**16 - 1))
        if not is_full and (values := depth.deep_colour(image, encoded)) is not None:
            turn = image.getexif().get(Base.Orientation, 1) if image else 1
            image = depth.eight_bit(values, decoding.levels)
            image.getexif()[Base.Orientation] = turn
        assert image is not None
        # A large JPEG decodes many times faster at a fraction of its size.
        image.draft(None, (2 * (decoding.crop_from or decoding.size),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        return prepared(image, decoding)


def prepared(image: Image.Image, decoding: Decoding) -> np.ndarray:
    """The model's pixels for an image that is open and upright."""
    if depth.is_deep_grey(image):
        image = depth.eight_bit(np.asarray(image), decoding.levels)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = _resized(image.convert("RGB" if decoding.colour else "L"), decoding)
    return np.atleast_3d(np.asarray(ImageOps.invert(image) if decoding.invert else image))


def extent(encoded: bytes) -> depth.Extent | None:
    """The range of an image of over 8 bits a channel. Of any other, only the header is read."""
    with _reading(encoded):
        image = _opened(encoded)
        if image is not None and depth.is_deep_grey(image):
            return depth.extent(np.asarray(image))
        values = depth.deep_colour(image, encoded)
        return None if values is None else depth.extent(values)


def _opened(encoded: bytes) -> Image.Image | None:
    """None for a TIFF that Pillow does not know, such as one of float colours."""
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        if encoded.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return None
        raise
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextlib.contextmanager
def _reading(encoded: bytes) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Unreadable("not an image of a known format" if encoded else "empty") from None
    except InputError as error:
        raise Unreadable(error.message) from None
    except Exception as error:  # The decoders raise many types for a broken file.
        raise Unreadable(f"broken: {error}") from None


def _resized(image: Image.Image, decoding: Decoding) -> Image.Image:
    size, resampling = decoding.size, Image.Resampling[decoding.resampling.upper()]
    if decoding.crop_from is None:
        return image.resize((size, size), resampling)
    if max(image.size) > 16 * min(image.size):  # Scaling all of such a strip could fill the memory.
        width, height = np.minimum(image.size, 2 * min(image.size)).tolist()
        image = _centre(image, width, height, rounded=False)
    scaled = np.array(image.size) * decoding.crop_from // min(image.size)
    return _centre(image.resize(tuple(scaled), resampling), size, size, decoding.round_margins)


def _centre(image: Image.Image, width: int, height: int, rounded: bool) -> Image.Image:
    margins = (image.width - width) / 2, (image.height - height) / 2
    left, top = (round(margin) if rounded else int(margin) for margin in margins)
    return image.crop((left, top, left + width, top + height))
