"""Reads a published few-shot data set: PNG files in class folders, and lists of classes."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from distmeta.data.classes import ClassSplit, Examples, split_by_seed
from distmeta.data.downloads import Remote, download
from distmeta.data.files import DataPath, File, existing, list_files
from distmeta.data.image_cache import Decoding, cached_images
from distmeta.data.source import SPLITS
from distmeta.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class StandardSet:
    """Where a data set comes from, and how its files are recognised."""

    name: str
    files: Mapping[str, Remote]
    archive_pattern: str  # The names of the archives to look into.
    image_pattern: str  # The end of an image's path. Its group is the class name.
    class_depth: int  # How many path components make a class name.
    split_name: str  # The standard split, and the folder that holds its lists.
    shares: tuple[int, int, int]  # The proportions of classes when there are no lists.

    def read(self, path: DataPath, decoding: Decoding, seed: int) -> tuple[Examples, ClassSplit]:
        """The examples and split found at `path`, or downloaded if that is None."""
        root = download(self.name, self.files) if path is None else existing(path)

        def wanted(archive: str) -> bool:
            return root.is_file() or bool(re.search(self.archive_pattern, archive, re.IGNORECASE))

        files = list(list_files(root, wanted))
        images = self._images(files)
        if not images:
            raise InputError(
                f"Found no images of {self.name} in {root}. It should hold "
                f"{', '.join(self.files)}; archives may be unpacked."
            )
        labels = np.array([label for label, _ in images])
        examples = Examples(
            labels, lambda: cached_images(self.name, images, decoding, through_tfds=True)
        )
        return examples, self._listed_split(files) or split_by_seed(labels, self.shares, seed)

    def _images(self, files: Sequence[File]) -> list[tuple[str, File]]:
        pattern = re.compile(self.image_pattern)
        # Keyed by class and file name, as an archive often lies beside its unpacked copy.
        found = {
            (match[1], file.parts[-1]): file
            for file in files
            if (match := pattern.search("/".join(file.parts[-self.class_depth - 2 :])))
        }
        return [(key[0], found[key]) for key in sorted(found)]

    def _listed_split(self, files: Sequence[File]) -> ClassSplit | None:
        names = {f"{split}.txt": split for split in SPLITS}
        candidates = [file for file in files if file.parts[-1] in names]
        if not candidates:
            return None
        folders = {file.parts[:-1] for file in candidates}
        standard = {folder for folder in folders if folder[-1] == self.split_name}
        if not standard and len(folders) > 1:
            listing = ", ".join(sorted(str(Path(*folder)) for folder in folders))
            raise InputError(f"There are class lists in several folders: {listing}. Keep one.")
        folder = min(standard or folders, key=lambda folder: (len(folder), folder))
        lists = {names[f.parts[-1]]: f for f in candidates if f.parts[:-1] == folder}
        if missing := [name for name, split in names.items() if split not in lists]:
            raise InputError(f"{Path(*folder)} holds class lists, but not {' or '.join(missing)}.")
        classes = {split: self._classes(lists[split]) for split in SPLITS}
        return ClassSplit(self.split_name if standard else "class lists", classes)

    def _classes(self, file: File) -> list[str]:
        lines = file.text().split()
        # Omniglot's lists name each character four times, with a rotation as a further component.
        return sorted({"/".join(line.split("/")[: self.class_depth]) for line in lines})
