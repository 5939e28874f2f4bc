"""miniImageNet (Vinyals et al. 2016), in the split of Ravi and Larochelle (2017)."""

from distmeta.core.checks import Seed, Side, checked
from distmeta.core.errors import InputError, some
from distmeta.core.source import SPLITS, Source
from distmeta.data.episodes.classes import class_episodes
from distmeta.data.episodes.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.episodes.splits import ClassSplit
from distmeta.data.files.listing import DataPath, existing, list_files
from distmeta.data.images.decoding import Decoding
from distmeta.data.images.format import published
from distmeta.data.images.lists import read_list

_LAYOUT = "train.csv, val.csv and test.csv of Ravi and Larochelle, and the images that they name"


@checked
def mini_imagenet(
    path: DataPath = None,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    image_size: Side = 84,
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
    lists = {
        split: {entry.file: entry.label for entry in read_list(files[f"{split}.csv"])}
        for split in SPLITS
    }
    labels = dict(sorted(pair for listed in lists.values() for pair in listed.items()))
    if unlabelled := [name for name, label in labels.items() if not label]:
        raise InputError(f"The lists in {path} give no label for {some(unlabelled)}.")
    if missing := [name for name in labels if name not in files]:
        raise InputError(
            f"{len(missing):,} of the {len(labels):,} listed images are not in {path}: "
            f"{some(missing)}. The files must be named as in the lists."
        )
    images = [(label, files[name]) for name, label in labels.items()]
    examples = published("mini_imagenet", images, Decoding(image_size, colour=True))
    split = ClassSplit("ravi", {part: sorted(set(lists[part].values())) for part in SPLITS})
    return class_episodes("mini_imagenet", examples, split, sampling, published=True, seed=seed)
