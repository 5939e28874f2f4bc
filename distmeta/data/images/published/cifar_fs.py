"""CIFAR-FS: the images of CIFAR-100 (Krizhevsky 2009), split as in Bertinetto et al. (2019)."""

from distmeta.core.checks import Seed, Side, checked
from distmeta.core.source import Source
from distmeta.data.episodes.classes import class_episodes
from distmeta.data.episodes.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.files.downloads import Remote
from distmeta.data.files.listing import DataPath
from distmeta.data.images.decoding import Decoding
from distmeta.data.images.published.standard_sets import StandardSet

CIFAR_FS = StandardSet(
    name="cifar_fs",
    files={
        # The authors' archive of images and class lists, as learn2learn keeps it.
        "cifar100.zip": Remote(
            "https://zenodo.org/records/7978538/files/cifar100.zip",
            "md5:fdb4405027b809aa4c059047f21ca3d1",
        )
    },
    archive_pattern="cifar",
    image_pattern=r"(?:^|/)data/([^/]+)/[^/]+\.png$",
    class_depth=1,
    split_name="bertinetto",
    shares=(64, 16, 20),
)


@checked
def cifar_fs(
    path: DataPath = None,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    image_size: Side = 32,
    seed: Seed = 0,
) -> Source:
    """Small colour photographs. Downloads them unless `path` says where they are."""
    examples, split = CIFAR_FS.read(path, Decoding(image_size, colour=True), seed)
    return class_episodes("cifar_fs", examples, split, sampling, published=True, seed=seed)
