"""Prepares labelled image files as a TFDS data set, without TensorFlow or the network."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from distmeta.data.files import File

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
    # TFDS would decode a 1-bit PNG to 0 and 1 instead of 0 and 255.
    records = builder.as_data_source("train", decoders={"image": tfds.decode.SkipDecoding()})
    for record in records:
        yield record["row"], record["image"]
