"""Decodes image files once, into an array that later runs map into memory."""

import hashlib
import io
import json
import logging
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from distmeta.cache import build_once, cache_path
from distmeta.data.files import File
from distmeta.errors import InputError

log = logging.getLogger(__name__)

# Each image's row, its bytes, and what to call it in an error, in any order.
Encoded = Callable[[], Iterator[tuple[int, bytes, object]]]


class Decoding(NamedTuple):
    size: int
    colour: bool
    invert: bool = False


def cached_images(
    name: str, images: Sequence[tuple[str, File]], decoding: Decoding, through_tfds: bool = False
) -> tuple[np.ndarray, str]:
    """The (class name, file) pairs as `cached_pixels` gives them, and as a TFDS set if asked."""
    listing = [(label, file.parts[-1], file.version) for label, file in images]
    key = f"{name}-{hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]}"

    def from_files() -> Iterator[tuple[int, bytes, File]]:
        return ((row, file.read(), file) for row, (_, file) in enumerate(images))

    def from_tfds() -> Iterator[tuple[int, bytes, File]]:
        from distmeta.data import tfds_builder  # Slow to import, and needed only this once.

        prepared = build_once(cache_path("tfds", key), lambda f: tfds_builder.prepare(images, f))
        return ((row, x, images[row][1]) for row, x in tfds_builder.encoded_images(prepared))

    try:
        encoded = from_tfds if through_tfds else from_files
        return cached_pixels(name, key, len(images), encoded, decoding)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"An archive of {name} is damaged: {error}. Get it again.") from None


def cached_pixels(
    name: str, key: str, count: int, encoded: Encoded, decoding: Decoding
) -> tuple[np.ndarray, str]:
    """Uint8 `[count, size, size, channels]`, and its digest. `key` must change with the images."""

    def build(folder: Path) -> None:
        log.info("Preparing %s images of %s. Later runs reuse them.", f"{count:,}", name)
        shape = (count, decoding.size, decoding.size, 3 if decoding.colour else 1)
        pixels = np.lib.format.open_memmap(folder / "pixels.npy", "w+", np.uint8, shape)
        for row, image, origin in encoded():
            try:
                pixels[row] = decode(image, decoding)
            except (OSError, SyntaxError):
                raise InputError(f"{origin} is not a readable image.") from None
        pixels.flush()
        (folder / "sha256").write_text(hashlib.sha256(pixels.data).hexdigest())

    folder = build_once(cache_path("images", "-".join(map(str, (key, *decoding)))), build)
    pixels = np.load(folder / "pixels.npy", mmap_mode="r")
    return np.asarray(pixels), (folder / "sha256").read_text()


def decode(encoded: bytes, decoding: Decoding) -> np.ndarray:
    image = Image.open(io.BytesIO(encoded)).convert("RGB" if decoding.colour else "L")
    image = image.resize((decoding.size, decoding.size), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(ImageOps.invert(image) if decoding.invert else image))
