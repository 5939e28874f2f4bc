"""Decodes image files once, into an array that later runs map into memory."""

import hashlib
import io
import json
import logging
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from distmeta.cache import build_once, cache_path
from distmeta.data.files import File
from distmeta.errors import InputError

log = logging.getLogger(__name__)


class Decoding(NamedTuple):
    size: int
    colour: bool
    invert: bool = False


def cached_images(
    name: str, images: Sequence[tuple[str, File]], decoding: Decoding
) -> tuple[np.ndarray, str]:
    """The (class name, file) pairs as uint8 `[images, size, size, channels]`, and its digest."""
    listing = [(label, file.parts[-1], file.version) for label, file in images]
    key = f"{name}-{hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]}"

    def build(folder: Path) -> None:
        from distmeta.data import tfds_builder  # Slow to import, and needed only this once.

        log.info("Preparing %s images of %s. Later runs reuse them.", f"{len(images):,}", name)
        shape = (len(images), decoding.size, decoding.size, 3 if decoding.colour else 1)
        pixels = np.lib.format.open_memmap(folder / "pixels.npy", "w+", np.uint8, shape)
        try:
            prepared = build_once(
                cache_path("tfds", key), lambda f: tfds_builder.prepare(images, f)
            )
        except (zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"An archive of {name} is damaged: {error}. Get it again.") from None
        for row, encoded in tfds_builder.encoded_images(prepared):
            try:
                pixels[row] = decode(encoded, decoding)
            except (OSError, SyntaxError):
                raise InputError(f"{images[row][1]} is not a readable image.") from None
        pixels.flush()
        (folder / "sha256").write_text(hashlib.sha256(pixels.data).hexdigest())

    folder = build_once(cache_path("images", "-".join(map(str, (key, *decoding)))), build)
    pixels = np.load(folder / "pixels.npy", mmap_mode="r")
    return np.asarray(pixels), (folder / "sha256").read_text()


def decode(encoded: bytes, decoding: Decoding) -> np.ndarray:
    image = Image.open(io.BytesIO(encoded)).convert("RGB" if decoding.colour else "L")
    image = image.resize((decoding.size, decoding.size), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(ImageOps.invert(image) if decoding.invert else image))
