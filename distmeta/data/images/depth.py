"""Brings images of more than 8 bits a channel down to 8, by one scale for a whole data set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from distmeta.core.errors import InputError

Levels = tuple[float, float]  # The values that become black and white.

_USUAL_BITS = 8, 12, 16, 32
_HOT = 0.001  # The share of an image's values at either end that has no say in the scale.
_PNG_BITS = 24  # The place in a PNG of its bits a channel.
_CLIPPED = 0.01  # The share of an image that may lie outside the scale, as hot pixels do.


class Extent(NamedTuple):
    low: float
    high: float
    peak: float
    is_float: bool


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def deep_colour(image: Image.Image | None, encoded: bytes) -> np.ndarray | None:
    """The values of a PNG or TIFF of which Pillow reads only the upper bits, or nothing."""
    if image is not None and image.mode not in ("RGB", "RGBA"):
        return None
    is_png = image is not None and image.format == "PNG"
    tags = getattr(image, "tag_v2", {})
    bits = encoded[_PNG_BITS] if is_png else max(tags.get(Base.BitsPerSample, [8]))
    if image is not None and bits <= 8:
        return None
    import imagecodecs  # Slow to import, and few data sets need it.

    values = imagecodecs.png_decode(encoded) if is_png else imagecodecs.tiff_decode(encoded)
    if values.ndim == 3 and len(values) <= 4 < values.shape[2]:  # It is stored plane by plane.
        values = np.moveaxis(values, 0, 2)
    if values.shape[2:] not in ((), (2,), (3,), (4,)):
        raise InputError(f"its shape {list(values.shape)} is neither grey nor colour")
    return values


def extent(values: np.ndarray) -> Extent:
    colours = _colours_and_opacity(values)[0]
    low, high = np.quantile(colours, [_HOT, 1 - _HOT], method="nearest").tolist()
    return Extent(low, high, float(colours.max()), values.dtype.kind == "f")


def levels_for(extents: Sequence[Extent], coarse: bool = False) -> Levels | None:
    """White is the top of the fewest bits that hold the values, as cameras fill only some.

    Args:
      coarse: Choose among the usual scales alone, as a few images may be dimmer than the rest.
    """
    if not extents:
        return None
    lows, highs, peaks, are_floats = zip(*extents, strict=True)
    low, high = min(lows), max(peaks) if coarse else max(highs) or max(peaks)
    if not coarse and 0 < (width := high - low) < high / 16:  # A narrow band, as of temperatures.
        return low - width / 2, high + width / 2
    if any(are_floats) or low < 0:
        is_unit = low >= 0 and (coarse or not 0 < high < 0.5)
        return min(low, 0.0), max(high, float(is_unit))
    bits = _USUAL_BITS if coarse else range(8, 33)
    return 0.0, next(2.0**count - 1 for count in bits if high < 2**count)


def eight_bit(values: np.ndarray, levels: Levels | None) -> Image.Image:
    """Pillow's own conversion would turn every value above 255 white."""
    full = 1 if values.dtype.kind == "f" else 2**16 - 1
    black, white = levels or (0, full)
    colours, opacity = _colours_and_opacity(values)
    if np.mean((colours < black) | (colours > white)) > _CLIPPED:
        raise InputError(f"its values are not on the model's scale, {black:,g} to {white:,g}")
    scaled = (colours - np.float32(black)) * np.float32(255 / (white - black))
    if opacity is not None:
        scaled = np.dstack([scaled, opacity * (255 / full)])
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _colours_and_opacity(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    if not np.isfinite(values).all():
        raise InputError("it holds NaN or infinity")
    if values.shape[2:] in ((2,), (4,)):
        return values[..., :-1], values[..., -1]
    return values, None
