"""Reads a published few-shot data set: PNG files in class folders, and lists of classes."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from distmeta.core.errors import InputError
from distmeta.data.episodes.classes import ClassExamples
from distmeta.data.episodes.splits import ClassSplit, listed_split, split_by_seed
from distmeta.data.files.downloads import Remote, download
from distmeta.data.files.listing import DataPath, File, existing, list_files
from distmeta.data.images.decoding import Decoding
from distmeta.data.images.format import published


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

    def read(
        self, path: DataPath, decoding: Decoding, seed: int
    ) -> tuple[ClassExamples, ClassSplit]:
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
        examples = published(self.name, images, decoding, through_tfds=True)
        listed = listed_split(files, self.split_name, self._class_of)
        return examples, listed or split_by_seed(examples.labels, self.shares, seed)

    def _images(self, files: Sequence[File]) -> list[tuple[str, File]]:
        pattern = re.compile(self.image_pattern)
        # Keyed by class and file name, as an archive often lies beside its unpacked copy.
        found = {
            (match[1], file.parts[-1]): file
            for file in files
            if (match := pattern.search("/".join(file.parts[-self.class_depth - 2 :])))
        }
        return [(key[0], found[key]) for key in sorted(found)]

    def _class_of(self, line: str) -> str:
        # Omniglot's lists name each character four times, with a rotation as a further component.
        return "/".join(line.split("/")[: self.class_depth])
