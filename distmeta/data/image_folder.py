"""Episodes from a user's own images."""

import collections
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from distmeta.cache import build_once, cache_path
from distmeta.checks import Count, Seed, checked
from distmeta.data.augmentation import Augmentation
from distmeta.data.classes import Examples, class_episodes, without_small_classes
from distmeta.data.decoding import Decoding
from distmeta.data.files import DataPath, existing, report_left_out
from distmeta.data.image_cache import Decoded, cached, cached_images, decode_all, listing_key
from distmeta.data.image_format import ImageFormat
from distmeta.data.image_search import Found, Picture, labelled_images
from distmeta.data.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.source import SPLITS, Source
from distmeta.data.splits import ClassSplit, Shares, completed, listed_split, split_by_seed
from distmeta.errors import InputError, some

log = logging.getLogger(__name__)

_USUAL_WAYS = 5  # Each split gets so many classes. It must not follow WAYS, which may change.
_SHARD = 256


@runtime_checkable
class Encoder(Protocol):
    """What a source needs to know of a pretrained backbone."""

    @property
    def format(self) -> ImageFormat: ...

    def encode(self, pixels: np.ndarray) -> np.ndarray: ...


@checked
def image_folder(
    path: DataPath = None,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    image_size: Count | None = None,
    colour: bool = True,
    backbone: Encoder | None = None,
    shares: Shares = (0.6, 0.2, 0.2),
    strict: bool = False,
    seed: Seed = 0,
) -> Source:
    """Whatever cannot be used is named in the log and left out.

    Args:
      path: Class folders, in a directory or a zip archive, or a CSV of `filename,label`.
      sampling: The size of episodes.
      image_size: The side to which images are scaled, by default 32.
      colour: False makes them grey.
      backbone: Brings its own preprocessing, in place of those two. If it is wholly frozen, the
        episodes hold its features, which are computed once.
      shares: The proportions of classes for training, validation and test, if the files give none.
      strict: Stop if anything would be left out.
      seed: Fixes such a split, and the evaluation episodes.
    """
    if path is None:
        raise InputError("Pass --data with a folder or zip of class folders, or a CSV of labels.")
    found = labelled_images(existing(path))
    split, pictures = _split(found, shares, seed), found.pictures
    labels = np.array([picture.label for picture in pictures])
    without_small_classes(labels, split, sampling)  # Too few classes show before the slow part.

    format = backbone.format if backbone else ImageFormat(Decoding(image_size or 32, colour))
    if backbone and format.frozen:
        if sampling.augmentation != Augmentation():
            raise InputError(
                "A frozen backbone's features are computed once, so SHIFT, FLIP and JITTER cannot "
                "apply. Set FINE_TUNE_FROM to train the backbone."
            )
        decoded = _features(pictures, backbone)
    else:
        decoded = cached_images("folder", [(p.label, p.file) for p in pictures], format.decoding)

    faults = _copies(pictures, decoded) | decoded.faults
    labels[list(faults)] = ""
    left_out = [f"{pictures[row].name}: {fault}" for row, fault in sorted(faults.items())]
    report_left_out(left_out := found.left_out + left_out)
    usable, small = without_small_classes(labels, split, sampling)
    report_left_out(small)
    if strict and (left_out or small):
        raise InputError(
            f"image_folder.strict is set, and this is unusable: {some(left_out + small)}."
        )
    counts = ", ".join(f"{len(usable.classes[part]):,} {part}" for part in SPLITS)
    log.info("Classes: %s (%s split).", counts, split.name)
    examples = Examples(labels, lambda: (decoded.inputs, decoded.digest), format)
    source = class_episodes("folder", examples, usable, sampling, seed=seed)
    return dataclasses.replace(source, members=split.classes, against_untrained=True)


def _split(found: Found, shares: Shares, seed: int) -> ClassSplit:
    labels = sorted({picture.label for picture in found.pictures})
    given = collections.defaultdict(set)
    for picture in found.pictures:
        given[picture.split].add(picture.label)
    if "train" in given and len(given) > 1:
        if sum(map(len, given.values())) == len(labels):
            classes = {part: sorted(given[part]) for part in SPLITS}
            return completed(ClassSplit("given", classes), seed, _USUAL_WAYS)
        log.warning(
            "The given splits share classes, but a few-shot test needs classes that were never "
            "trained on. Their images are pooled, and the classes are split by DATA_SEED."
        )
    elif listed := listed_split(found.others, optional=True):
        named = set(itertools.chain(*listed.classes.values()))
        if missing := sorted(named.difference(labels)):
            raise InputError(
                f"train.txt, val.txt and test.txt must list class folders, such as {labels[0]}, "
                f"but list {some(missing)}. Mend them, or move them away."
            )
        found.left_out.extend(f"the class {x}: in no class list" for x in labels if x not in named)
        return completed(listed, seed, _USUAL_WAYS)
    return split_by_seed(np.array(labels), shares, seed, _USUAL_WAYS)


def _copies(pictures: Sequence[Picture], decoded: Decoded) -> dict[int, str]:
    """The rows that repeat a file of another folder, as a backup does. They would leak."""
    alike = collections.defaultdict(list)
    for row, picture in enumerate(pictures):
        alike[picture.file.parts[-1], picture.file.version[0]].append(row)
    copies = {}
    for rows in (rows for rows in alike.values() if len(rows) > 1):
        first: dict[bytes, int] = {}
        for row in sorted(rows, key=lambda row: len(pictures[row].name)):
            original = first.setdefault(hashlib.sha256(decoded.inputs[row]).digest(), row)
            if original != row:
                copies[row] = f"a copy of {pictures[original].name}"
    return copies


def _features(pictures: Sequence[Picture], backbone: Encoder) -> Decoded:
    """Each class's are also kept by content, so a stop or a changed file wastes little work."""
    decoding, weights = backbone.format.decoding, backbone.format.backbone_sha256

    def shard(rows: Sequence[int]) -> Decoded:
        pixels, faults, _ = decode_all([pictures[row].file.read for row in rows], decoding)
        digest = hashlib.sha256(f"{weights} {pixels.shape}".encode() + pixels.data).hexdigest()

        def build(folder: Path) -> None:
            np.save(folder / "features.npy", backbone.encode(pixels))

        folder = build_once(cache_path("features", digest[:32]), build)
        return Decoded(np.load(folder / "features.npy"), faults, digest)

    def shards() -> Iterator[tuple[Sequence[int], Decoded]]:
        for _, members in itertools.groupby(range(len(pictures)), lambda row: pictures[row].label):
            while rows := list(itertools.islice(members, _SHARD)):
                yield rows, shard(rows)

    key = listing_key("features", (picture.file for picture in pictures), weights, decoding)
    return cached("folder", key, len(pictures), shards())
