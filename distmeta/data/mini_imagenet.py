"""miniImageNet (Vinyals et al. 2016), in the split of Ravi and Larochelle (2017)."""

import csv
from collections.abc import Mapping

import numpy as np

from distmeta.checks import Count, Seed, checked
from distmeta.data.classes import ClassSplit, Examples, class_episodes, some
from distmeta.data.files import DataPath, File, existing, list_files
from distmeta.data.image_cache import Decoding, cached_images
from distmeta.data.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.source import SPLITS, Source
from distmeta.errors import InputError

_LAYOUT = "train.csv, val.csv and test.csv of Ravi and Larochelle, and the images that they name"


@checked
def mini_imagenet(
    path: DataPath = None,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    image_size: Count = 84,
    seed: Seed = 0,
) -> Source:
    """Photographs from ImageNet. `path` holds the three lists and the images, at any depth."""
    if path is None:
        raise InputError(
            f"ImageNet's terms forbid a download. Pass --data with a folder that holds {_LAYOUT}."
        )
    files = {file.parts[-1]: file for file in list_files(existing(path), lambda archive: True)}
    if missing := [f"{split}.csv" for split in SPLITS if f"{split}.csv" not in files]:
        raise InputError(f"{path} holds no {' or '.join(missing)}. It should hold {_LAYOUT}.")
    lists = {split: _labels(files[f"{split}.csv"]) for split in SPLITS}
    labels = dict(sorted(pair for listed in lists.values() for pair in listed.items()))
    if missing := [name for name in labels if name not in files]:
        raise InputError(
            f"{len(missing):,} of the {len(labels):,} listed images are not in {path}: "
            f"{some(missing)}. The files must be named as in the lists."
        )
    images = [(label, files[name]) for name, label in labels.items()]
    examples = Examples(
        np.array(list(labels.values())),
        lambda: cached_images("mini_imagenet", images, Decoding(image_size, colour=True)),
    )
    split = ClassSplit("ravi", {part: sorted(set(lists[part].values())) for part in SPLITS})
    return class_episodes("mini_imagenet", examples, split, sampling, seed=seed)


def _labels(file: File) -> Mapping[str, str]:
    lines = file.text().strip().splitlines() or [""]
    reader = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    header, *rows = ([cell.strip() for cell in row] for row in reader)
    header = [name.lower() for name in header]
    if not {"filename", "label"} <= set(header):
        raise InputError(
            f"{file} must begin with the line filename,label, but begins with {lines[0]!r:.80}."
        )
    named = [dict(zip(header, row, strict=False)) for row in rows if any(row)]
    if wrong := [row for row in named if not (row.get("filename") and row.get("label"))]:
        raise InputError(f"{file} has a line that is not a file name and a label: {wrong[0]}.")
    return {row["filename"]: row["label"] for row in named}
