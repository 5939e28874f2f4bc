"""MNIST (LeCun, Cortes and Burges), for classifiers that a learned optimizer trains."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from distmeta.core.checks import Seed, Side, checked
from distmeta.core.errors import InputError
from distmeta.core.source import Source
from distmeta.data.files.downloads import Remote, download
from distmeta.data.files.listing import DataPath, File, existing, list_files
from distmeta.data.images.decoding import Decoding, decode, prepared
from distmeta.data.images.published.tfds_images import prepared_folder
from distmeta.data.problem_data import Labelled, problem_data

_DIGESTS = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
_FILES = {
    name: Remote(f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}", f"md5:{digest}")
    for name, digest in _DIGESTS.items()
}


@checked
def mnist(path: DataPath = None, image_size: Side = 28, seed: Seed = 0) -> Source:
    """The last sixth of the training images is for validation. It downloads them if need be.

    Args:
      path: A folder or zip with the four IDX files, or a TFDS data directory.
    """
    root = download("mnist", _FILES) if path is None else existing(path)
    train, test = (_resized(part, image_size) for part in _read(root))
    cut = len(train.y) * 5 // 6
    val = Labelled(train.x[cut:], train.y[cut:])
    return problem_data(Labelled(train.x[:cut], train.y[:cut]), val, test, name="mnist", seed=seed)


def _read(root: Path) -> list[Labelled]:
    files = list(list_files(root, lambda name: root.is_file() or "mnist" in name.lower()))
    names = {file.parts[-1].lower() for file in files}
    if "dataset_info.json" in names and not any("-ubyte" in name for name in names):
        return [_from_tfds(prepared_folder("mnist", root), split) for split in ("train", "test")]
    x, y, test_x, test_y = (_idx(root, files, name) for name in _FILES)
    for name, images, labels in (("train", x, y), ("t10k", test_x, test_y)):
        if len(images) != len(labels):
            raise InputError(
                f"{root} has {len(images):,} {name} images, but {len(labels):,} labels for them."
            )
    return [Labelled(x[..., None], y), Labelled(test_x[..., None], test_y)]


def _idx(root: Path, files: Sequence[File], name: str) -> np.ndarray:
    """Unpacking tools drop the .gz, and some write a dot before idx."""
    pattern = name.removesuffix(".gz").replace("-idx", "[-.]idx") + r"(\.gz)?"
    found = [file for file in files if re.fullmatch(pattern, file.parts[-1], re.IGNORECASE)]
    if not found:
        raise InputError(f"Found no {name} in {root}. It should hold {', '.join(_FILES)}.")
    dimensions = 3 if "images" in name else 1
    contents = {_unpacked(file) for file in found}
    if len(contents) > 1:
        raise InputError(f"{' and '.join(map(str, found))} differ. Pass the folder of one.")
    (content,) = contents
    start = 4 + 4 * dimensions
    magic, *shape = struct.unpack(f">{1 + dimensions}I", content[:start].ljust(start, b"\0"))
    if magic != 0x800 + dimensions or len(content) != start + math.prod(shape):
        raise InputError(f"{found[0]} is not a whole IDX file. Get it again.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _unpacked(file: File) -> bytes:
    try:
        return gzip.decompress(file.read()) if file.suffix == ".gz" else file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {file}: {error}. Get it again.") from None


def _from_tfds(folder: Path, split: str) -> Labelled:
    from distmeta.data.images import tfds_builder  # Slow to import.

    labels, images = zip(*tfds_builder.labelled_images(folder, "label", [split]), strict=True)
    pixels = np.stack([decode(image, Decoding(28, colour=False)) for image in images])
    return Labelled(pixels, np.array([label.split()[0] for label in labels], np.uint8))


def _resized(part: Labelled, size: int) -> Labelled:
    if part.x.shape[1:3] == (size, size):
        return part
    decoding = Decoding(size, colour=False)
    return part._replace(
        x=np.stack([prepared(Image.fromarray(x[..., 0]), decoding) for x in part.x])
    )
