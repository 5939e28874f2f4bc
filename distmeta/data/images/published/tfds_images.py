"""Episodes from any image classification set that TFDS has prepared as ArrayRecord."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distmeta.core.checks import Seed, Side, checked
from distmeta.core.errors import InputError
from distmeta.core.source import Source
from distmeta.data.episodes.classes import ClassExamples, class_episodes
from distmeta.data.episodes.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.episodes.splits import Shares, split_by_seed
from distmeta.data.files.listing import DataPath, existing
from distmeta.data.images.caching import cached_pixels, in_memory
from distmeta.data.images.decoding import Decoding
from distmeta.data.images.format import ImageFormat
from distmeta.storage.cache import build_once, cache_path
from distmeta.storage.files import is_remote


@checked
def tfds_images(
    name: str,
    path: DataPath = None,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    image_size: Side = 32,
    colour: bool = True,
    label: str = "label",
    shares: Shares = (0.6, 0.2, 0.2),
    seed: Seed = 0,
) -> Source:
    """Pools all of the data set's own splits, and holds out whole classes by the seed.

    Args:
      name: As TFDS spells it, with a config or version if need be: "emnist/letters:3.1.0".
      path: TFDS's data directory, or the data set's own folder. By default, where TFDS looks.
      label: The feature that gives the class.
      shares: The proportions of classes for training, validation and test.
    """
    root = path or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    folder = prepared_folder(name, existing(root) if is_remote(root) else Path(root).expanduser())
    files = [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(folder.iterdir())]
    key = f"tfds-{hashlib.sha256(json.dumps([files, label]).encode()).hexdigest()[:16]}"

    def records() -> Iterator[tuple[str, bytes]]:
        from distmeta.data.images import tfds_builder  # Slow to import, and needed only once.

        # Some sets repeat an image in several splits, which could put it in support and query.
        seen = set()
        for record in tfds_builder.labelled_images(folder, label):
            if (digest := hashlib.sha256(record[1]).digest()) not in seen:
                seen.add(digest)
                yield record

    def save_labels(target: Path) -> None:
        np.save(target / "labels.npy", np.array([label for label, _ in records()]))

    labels = np.load(build_once(cache_path("labels", key), save_labels) / "labels.npy")

    def load() -> tuple[np.ndarray, str]:
        encoded = in_memory(enumerate(image for _, image in records()))
        pixels = cached_pixels(name, key, len(labels), encoded, decoding)
        return pixels.whole(lambda row: f"An image of the class {labels[row]} in {folder}")

    decoding, split = Decoding(image_size, colour), split_by_seed(labels, shares, seed)
    examples = ClassExamples(labels, load, ImageFormat(decoding))
    return class_episodes(name, examples, split, sampling, seed=seed)


def prepared_folder(name: str, root: Path) -> Path:
    """The folder of the newest version that is stored as ArrayRecord."""
    own = root if (root / "dataset_info.json").exists() else root / name.replace(":", "/")
    folders = [file.parent for file in own.glob("**/dataset_info.json")]
    usable = [folder for folder in folders if any(folder.glob("*.array_record*"))]
    if not usable:
        found = "is stored in another format" if folders else "is not prepared"
        target = "NEW_FOLDER" if folders else shlex.quote(str(root))
        raise InputError(
            f"{name} {found} in {root}. With TensorFlow installed, prepare it as ArrayRecord, and "
            f"pass that folder as --data:\n  tfds build {shlex.quote(name)} "
            f"--file_format=array_record --data_dir={target}"
        )
    if len(configs := sorted({f"{name}/{folder.parent.name}" for folder in usable})) > 1:
        raise InputError(f"{name} has several configs in {root}. Name one: {', '.join(configs)}.")
    return max(usable, key=lambda folder: [part.zfill(9) for part in folder.name.split(".")])
