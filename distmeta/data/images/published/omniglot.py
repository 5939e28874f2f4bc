"""Omniglot (Lake, Salakhutdinov and Tenenbaum 2015), split as in Vinyals et al. (2016)."""

from distmeta.core.checks import Seed, Side, checked
from distmeta.core.source import Source
from distmeta.data.episodes.classes import class_episodes
from distmeta.data.episodes.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.episodes.splits import Shares, split_by_seed
from distmeta.data.files.downloads import Remote
from distmeta.data.files.listing import DataPath
from distmeta.data.images.decoding import Decoding
from distmeta.data.images.published.standard_sets import StandardSet

_IMAGES = "https://github.com/brendenlake/omniglot/raw/master/python"
_LISTS = (
    "https://raw.githubusercontent.com/jakesnell/prototypical-networks/"
    "c9bb4d258267c11cb6e23f0a19242d24ca98ad8a/data/omniglot"
)
_DIGESTS = {
    "images_background.zip": "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
    "images_evaluation.zip": "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
    "splits/vinyals/train.txt": "984522c194c30fb678ce53304a160a42faf5403ad4f9a67010f32dd3a35738e0",
    "splits/vinyals/val.txt": "11f99e54faee3e26f53d3231c1cceac5bf7b8730e9be31cb6dab256551dc0c1a",
    "splits/vinyals/test.txt": "845264cc5c156180828ccf17915668b17ee21424d0170df6e7d81676aa5d1204",
}

OMNIGLOT = StandardSet(
    name="omniglot",
    files={
        path: Remote(f"{_IMAGES if path.endswith('.zip') else _LISTS}/{path}", f"sha256:{digest}")
        for path, digest in _DIGESTS.items()
    },
    archive_pattern=r"^images_(background|evaluation)|omniglot",
    image_pattern=r"([^/]+/character\d+)/[^/]+\.png$",
    class_depth=2,
    split_name="vinyals",
    shares=(1028, 172, 423),
)


@checked
def omniglot(
    path: DataPath = None,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    image_size: Side = 28,
    rotate: bool = True,
    colour: bool = False,
    shares: Shares | None = None,
    seed: Seed = 0,
) -> Source:
    """Handwritten characters, white on black. Downloads them unless `path` says where they are.

    Args:
      shares: Deal the characters out by the seed, in these proportions for training, validation and
        test, in place of the standard split. That mixes the alphabets, as the MAML paper does.
    """
    examples, split = OMNIGLOT.read(path, Decoding(image_size, colour, invert=True), seed)
    if shares is not None:
        split = split_by_seed(examples.labels, shares, seed)
    return class_episodes(
        "omniglot", examples, split, sampling, rotate=rotate, published=True, seed=seed
    )
