"""Decodes image files once, into an array that later runs map into memory."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distmeta.core.errors import InputError
from distmeta.data.files.listing import File
from distmeta.data.images.decoding import Decoding, Unreadable, decode, extent
from distmeta.data.images.depth import Extent
from distmeta.storage.cache import build_once, cache_path, check_room

log = logging.getLogger(__name__)

Read = Callable[[], bytes]
Encoded = Iterator[tuple[int, Read]]  # Each image's row, and how to get its bytes, in any order.

_BATCH, _BATCH_BYTES = 256, 2**27
# Below this many bytes an image is mostly Python's work, and threads only get in each other's way.
_WORTH_A_THREAD = 20_000
_FAULTS = Unreadable, InputError, OSError


class Decoded(NamedTuple):
    inputs: np.ndarray  # [images, ...]
    faults: dict[int, str]  # By row, why an image could not be read. Such a row is zero.
    digest: str = ""  # The same on every machine.

    def whole(self, name_of: Callable[[int], object]) -> tuple[np.ndarray, str]:
        """The images of a published set, which must not lose one."""
        for row, fault in self.faults.items():
            raise InputError(f"{name_of(row)} is not a readable image ({fault}). Get it again.")
        return self.inputs, self.digest


class Survey(NamedTuple):
    """What must be known of all the files before any is decoded."""

    digests: list[str | None]  # Of each one's bytes, if it is an image.
    extents: list[Extent]  # Of those with more than 8 bits a channel.


def survey(reads: Sequence[Read]) -> Survey:
    found = Survey([None] * len(reads), [])

    def look(row: int) -> int:
        with contextlib.suppress(*_FAULTS):  # Decoding will name it.
            if own := extent(encoded := reads[row]()):
                found.extents.append(own)
            found.digests[row] = hashlib.sha256(encoded).hexdigest()[:24]
            return len(encoded)
        return 0

    _for_each(look, len(reads))
    return found


def cached_survey(files: Sequence[File]) -> Survey:
    def build(folder: Path) -> None:
        (folder / "survey.json").write_text(json.dumps(survey([file.read for file in files])))

    folder = build_once(cache_path("images", listing_key("survey", files, Extent._fields)), build)
    digests, extents = json.loads((folder / "survey.json").read_text())
    return Survey(digests, list(map(Extent._make, extents)))


def listing_key(name: str, files: Iterable[File], *more: object) -> str:
    """A folder name that changes with the files."""
    listing = json.dumps([[(file.parts, file.version) for file in files], more])
    return f"{name}-{hashlib.sha256(listing.encode()).hexdigest()[:16]}"


def cached_images(
    name: str, images: Sequence[tuple[str, File]], decoding: Decoding, through_tfds: bool = False
) -> Decoded:
    """The (class name, file) pairs as `cached_pixels` gives them, and as a TFDS set if asked."""
    key = listing_key(name, (file for _, file in images))

    def from_tfds() -> Encoded:
        from distmeta.data.images import tfds_builder  # Slow to import, and needed only this once.

        prepared = build_once(cache_path("tfds", key), lambda f: tfds_builder.prepare(images, f))
        yield from in_memory(tfds_builder.encoded_images(prepared))

    encoded = from_tfds() if through_tfds else enumerate(file.read for _, file in images)
    return cached_pixels(name, key, len(images), encoded, decoding)


def batch_size(decoding: Decoding) -> int:
    return min(_BATCH, _BATCH_BYTES // math.prod(decoding.shape))


def in_memory(images: Iterable[tuple[int, bytes]]) -> Encoded:
    return ((row, functools.partial(bytes, image)) for row, image in images)


def cached_pixels(name: str, key: str, count: int, encoded: Encoded, decoding: Decoding) -> Decoded:
    """Uint8 `[count, *decoding.shape]`. `key` must change with the images."""

    def batches() -> Iterator[tuple[Sequence[int], Decoded]]:
        while batch := list(itertools.islice(encoded, batch_size(decoding))):
            rows, reads = zip(*batch, strict=True)
            yield rows, decode_all(reads, decoding)

    return cached(name, "-".join(map(str, (key, *decoding))), count, batches())


def cached(
    name: str, key: str, count: int, batches: Iterator[tuple[Sequence[int], Decoded]]
) -> Decoded:
    """The batches, each at its rows, in one array on disk. They are drawn only if it is missing."""

    def build(folder: Path) -> None:
        log.info("Preparing %s images of %s. Later runs reuse them.", f"{count:,}", name)
        faults: dict[int, str] = {}
        inputs, digests, done, logged = None, "", 0, time.monotonic()
        for rows, batch in batches:
            if inputs is None:
                shape, dtype = (count, *batch.inputs.shape[1:]), batch.inputs.dtype
                check_room(folder, count * batch.inputs[0].nbytes)
                inputs = np.lib.format.open_memmap(folder / "inputs.npy", "w+", dtype, shape)
                # On a disk that fills up later, a write through the map would kill the process.
                with (folder / "inputs.npy").open("r+b") as file:
                    os.posix_fallocate(file.fileno(), inputs.offset, inputs.nbytes)
            inputs[list(rows)] = batch.inputs
            faults |= {int(rows[i]): fault for i, fault in batch.faults.items()}
            digests, done = digests + batch.digest, done + len(rows)
            if time.monotonic() - logged > 30:
                log.info("%s of %s images", f"{done:,}", f"{count:,}")
                logged = time.monotonic()
        assert inputs is not None
        inputs.flush()
        digest = hashlib.sha256(digests.encode() or inputs.data).hexdigest()
        (folder / "record.json").write_text(json.dumps([sorted(faults.items()), digest]))

    folder = build_once(cache_path("images", key), build)
    faults, digest = json.loads((folder / "record.json").read_text())
    return Decoded(np.asarray(np.load(folder / "inputs.npy", mmap_mode="r")), dict(faults), digest)


def decode_all(reads: Sequence[Read], decoding: Decoding) -> Decoded:
    pixels, faults = np.zeros((len(reads), *decoding.shape), np.uint8), {}

    def fill(row: int) -> int:
        try:
            pixels[row] = decode(encoded := reads[row](), decoding)
            return len(encoded)
        except _FAULTS as error:
            faults[row] = getattr(error, "strerror", None) or str(error)
            return 0

    _for_each(fill, len(reads))
    return Decoded(pixels, dict(sorted(faults.items())))


def _for_each(work: Callable[[int], int], count: int) -> None:
    """`work` takes a row, and returns the size of its file."""
    rows = iter(range(count))
    for row in rows:
        if work(row) > _WORTH_A_THREAD:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
                list(threads.map(work, rows))
