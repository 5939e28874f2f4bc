"""Episodes from a user's own images."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from distmeta.core.checks import Seed, Side, checked
from distmeta.core.errors import InputError, some
from distmeta.core.source import SPLITS, Source
from distmeta.data.episodes.augmentation import Augmentation
from distmeta.data.episodes.classes import ClassExamples, class_episodes, without_small_classes
from distmeta.data.episodes.rows import group_contents
from distmeta.data.episodes.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.episodes.splits import ClassSplit, Shares, completed, listed_split, split_by_seed
from distmeta.data.files.listing import DataPath, existing, report_left_out
from distmeta.data.files.spelling import plain
from distmeta.data.images.caching import (
    Decoded,
    batch_size,
    cached,
    cached_images,
    cached_survey,
    decode_all,
    listing_key,
)
from distmeta.data.images.decoding import Decoding
from distmeta.data.images.format import ImageFormat
from distmeta.data.images.namesakes import ClassLevel, copies, family_rule
from distmeta.data.images.search import Found, Picture, labelled_images
from distmeta.storage.cache import build_once, cache_path

log = logging.getLogger(__name__)

_USUAL_WAYS = 5  # Each split gets so many classes. It must not follow WAYS, which may change.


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
    image_size: Side | None = None,
    colour: bool = True,
    backbone: Encoder | None = None,
    shares: Shares = (0.6, 0.2, 0.2),
    strict: bool = False,
    seed: Seed = 0,
    class_level: ClassLevel | None = None,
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
      class_level: The part of a path like a/b that names its class, if last names repeat. By
        default it is the one with more names.
    """
    if path is None:
        raise InputError("Pass --data with a folder or zip of class folders, or a CSV of labels.")
    found = labelled_images(existing(path))
    pictures = found.pictures
    digests, extents = cached_survey([picture.file for picture in pictures])
    repeats = copies(pictures, digests)
    originals = [picture for row, picture in enumerate(pictures) if row not in repeats]
    split = _split(
        found._replace(pictures=originals), pictures, shares, seed, class_level, sampling.ways
    )
    labels = np.array([picture.label for picture in pictures])
    hashes = np.array([int((digest or "0")[:16], 16) for digest in digests], np.uint64)
    contents = group_contents(hashes, *np.unique(labels, return_inverse=True))
    without_small_classes(labels, split, sampling)  # Too few classes show before the slow part.

    unscaled = backbone.format if backbone else ImageFormat(Decoding(image_size or 32, colour))
    if unscaled.frozen and sampling.augmentation != Augmentation():
        raise InputError(
            "A frozen backbone's features are computed once, so SHIFT, FLIP and JITTER cannot "
            "apply. Set FINE_TUNE_FROM to train the backbone."
        )

    @functools.cache
    def source_of(format: ImageFormat) -> Source:
        if format.decoding.levels:
            log.info("Images of over 8 bits run from %g, black, to %g.", *format.decoding.levels)
        if backbone and format.frozen:
            decoded = _features(pictures, backbone, format.decoding)
        else:
            files = [(picture.label, picture.file) for picture in pictures]
            decoded = cached_images("folder", files, format.decoding)
        faults, kept = repeats | decoded.faults, labels.copy()
        kept[list(faults)] = ""
        left_out = [f"{pictures[row].name}: {fault}" for row, fault in sorted(faults.items())]
        report_left_out(left_out := found.left_out + left_out)
        usable, small = without_small_classes(kept, split, sampling)
        report_left_out(small)
        if strict and (left_out or small):
            raise InputError(
                f"image_folder.strict is set, and this is unusable: {some(left_out + small)}."
            )
        counts = ", ".join(f"{len(usable.classes[part]):,} {part}" for part in SPLITS)
        log.info("Classes: %s (%s split).", counts, split.name)
        examples = ClassExamples(kept, lambda: (decoded.inputs, decoded.digest), format)
        source = class_episodes("folder", examples, usable, sampling, seed=seed)
        return dataclasses.replace(
            source,
            members=split.classes,
            contents=contents,
            read_as=read_as,
        )

    def read_as(record: Mapping[str, Any]) -> Source:
        if levels := record["preprocessing"]["decoding"].get("levels"):
            decoding = unscaled.decoding._replace(levels=tuple(levels))
            return source_of(dataclasses.replace(unscaled, decoding=decoding))
        return source_of(unscaled.scaled_for(extents, coarse=True))

    return source_of(unscaled.scaled_for(extents))


def _split(
    found: Found,
    with_copies: Sequence[Picture],
    shares: Shares,
    seed: int,
    level: ClassLevel | None,
    ways: int,
) -> ClassSplit:
    labels = sorted({picture.label for picture in found.pictures})
    given = collections.defaultdict(set)
    for picture in found.pictures:
        given[picture.split].add(picture.label)
    if "train" in given and len(given) > 1:
        if sum(len(set(map(plain, own))) for own in given.values()) == len(set(map(plain, labels))):
            classes = {part: sorted(given[part]) for part in SPLITS}
            return completed(ClassSplit("given", classes), seed, _USUAL_WAYS)
        log.warning(
            "The given splits share classes, but a few-shot test needs classes that were never "
            "trained on. Their images are pooled, and the classes are split by DATA_SEED."
        )
    elif listed := listed_split(found.others, optional=True):
        named = set(itertools.chain(*listed.classes.values()))
        if missing := sorted(named.difference(picture.label for picture in with_copies)):
            raise InputError(
                f"train.txt, val.txt and test.txt must list class folders, such as {labels[0]}, "
                f"but list {some(missing)}. Mend them, or move them away."
            )
        found.left_out.extend(f"the class {x}: in no class list" for x in labels if x not in named)
        return completed(listed, seed, _USUAL_WAYS)
    return split_by_seed(
        np.array(labels), shares, seed, _USUAL_WAYS, family_rule(labels, level, ways)
    )


def _features(pictures: Sequence[Picture], backbone: Encoder, decoding: Decoding) -> Decoded:
    """Each class's are also kept by content, so a stop or a changed file wastes little work."""
    weights = backbone.format.backbone_sha256

    def shard(rows: Sequence[int]) -> Decoded:
        pixels, faults, _ = decode_all([pictures[row].file.read for row in rows], decoding)
        digest = hashlib.sha256(f"{weights} {pixels.shape}".encode() + pixels.data).hexdigest()

        def build(folder: Path) -> None:
            np.save(folder / "features.npy", backbone.encode(pixels))

        folder = build_once(cache_path("features", digest[:32]), build)
        return Decoded(np.load(folder / "features.npy"), faults, digest)

    def shards() -> Iterator[tuple[Sequence[int], Decoded]]:
        for _, members in itertools.groupby(range(len(pictures)), lambda row: pictures[row].label):
            while rows := list(itertools.islice(members, batch_size(decoding))):
                yield rows, shard(rows)

    key = listing_key("features", (picture.file for picture in pictures), weights, decoding)
    return cached("folder", key, len(pictures), shards())
