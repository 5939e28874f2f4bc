"""Writes and reads TFDS data sets of labelled images, without TensorFlow or the network."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from distmeta.core.errors import InputError
from distmeta.data.files.listing import File

# Constructing any builder would otherwise look for it in a public bucket.
gcs_utils._is_gcs_disabled = True
tfds.disable_progress_bar()


class ClassImages(tfds.core.GeneratorBasedBuilder):
    """Images as they were encoded, each with its class name and its position in the input.

    TFDS's own builders for these data sets need TensorFlow, and refuse repacked archives.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, images: Sequence[tuple[str, File]], folder: Path):
        self._images = images
        super().__init__(data_dir=folder, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {"image": tfds.features.Image(), "label": tfds.features.Text(), "row": np.int64}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for row, (label, file) in enumerate(self._images):
            yield row, {"image": io.BytesIO(file.read()), "label": label, "row": row}


def prepare(images: Sequence[tuple[str, File]], folder: Path) -> None:
    """Writes the data set below `folder`."""
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    # TFDS prints its progress, but standard output is kept for results.
    with contextlib.redirect_stdout(io.StringIO()):
        ClassImages(images, folder).download_and_prepare(download_config=config)


def encoded_images(folder: Path) -> Iterator[tuple[int, bytes]]:
    """The row and bytes of each image of a prepared data set, in any order."""
    builder = tfds.builder_from_directory(folder / ClassImages.name / str(ClassImages.VERSION))
    return _records(builder, "row")


def labelled_images(
    folder: Path, label: str, splits: Sequence[str] = ()
) -> Iterator[tuple[str, bytes]]:
    """The class name and bytes of each labelled image in these splits, or else in all."""
    builder = tfds.builder_from_directory(folder)
    features = builder.info.features
    is_image = "image" in features and isinstance(features["image"], tfds.features.Image)
    if not is_image or label not in features or features[label].shape != ():
        raise InputError(
            f"{builder.name} must have an `image` and one `{label}` for each, but its features are "
            f"{', '.join(sorted(features))}. tfds_images.label can name another for the class."
        )
    for value, image in _records(builder, label, splits):
        if not isinstance(features[label], tfds.features.ClassLabel):
            yield value.decode() if isinstance(value, bytes) else str(value), image
        elif value >= 0:  # A test split may withhold its labels. Names need not be distinct.
            yield f"{value} {features[label].int2str(int(value))}", image


def _records(
    builder: tfds.core.DatasetBuilder, feature: str, splits: Sequence[str] = ()
) -> Iterator[tuple[Any, bytes]]:
    # TFDS would decode a 1-bit PNG to 0 and 1 instead of 0 and 255.
    decoders = {"image": tfds.decode.SkipDecoding()}
    for split in splits or sorted(builder.info.splits):
        for record in builder.as_data_source(split, decoders=decoders):
            yield record[feature], record["image"]
