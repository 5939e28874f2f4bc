"""How a model that was trained on images reads new ones."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from distmeta.core.errors import InputError
from distmeta.core.source import Rows, saved_fields
from distmeta.data.episodes.classes import ClassExamples
from distmeta.data.files.listing import File, existing, on_disk, report_left_out
from distmeta.data.images import depth
from distmeta.data.images.caching import cached_images, decode_all, survey
from distmeta.data.images.decoding import Decoding, prepared
from distmeta.data.images.search import Picture, all_images, labelled_images

_BATCH = 1024


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """Takes the path of a folder, archive or CSV, or a list of paths, PIL images or arrays."""

    decoding: Decoding
    backbone: str | None = None  # The pretrained one that the model begins with.
    backbone_sha256: str | None = None
    frozen: bool = False  # The learner sees that backbone's features, and not the pixels.

    @classmethod
    def saved(cls, record: Mapping[str, Any]) -> "ImageFormat":
        fields = saved_fields(record)
        decoding = Decoding(**fields.pop("decoding"))
        levels = decoding.levels and (decoding.levels[0], decoding.levels[1])  # JSON has lists.
        return cls(decoding._replace(levels=levels), **fields)

    def scaled_for(self, extents: Sequence[depth.Extent], coarse: bool = False) -> "ImageFormat":
        decoding = self.decoding._replace(levels=depth.levels_for(extents, coarse))
        return dataclasses.replace(self, decoding=decoding)

    def support(self, data: Any, targets: Any = None) -> Rows:
        if targets is None:
            found = labelled_images(existing(_path(data)))
            report_left_out(found.left_out)
            data, targets = found.pictures, [picture.label for picture in found.pictures]
        # A model without a scale of its own takes the support's, for the queries too.
        own = self if self.decoding.levels else self.scaled_for(_extents(data), coarse=True)
        rows, targets = own._read(data), np.asarray(targets).astype(str)
        if targets.shape != (len(rows.inputs),):
            raise InputError(f"There are {len(rows.inputs)} images, but {targets.size} labels.")
        inputs, kept = (np.delete(x, list(rows.faults), 0) for x in (rows.inputs, targets))
        if lost := sorted(set(targets) - set(kept)):
            raise InputError(f"No support image of the class {lost[0]} can be read.")
        return Rows(inputs, None, kept, format=own)

    def queries(self, data: Any) -> Iterator[Rows]:
        if isinstance(data, str | os.PathLike):
            data, _, left_out = all_images(existing(data))
            report_left_out(left_out)
        for first in range(0, len(data), _BATCH):
            yield self._read(data[first : first + _BATCH], first)

    def _read(self, images: Sequence[Any], first: int = 0) -> Rows:
        import polars as pl  # Training on images need not import it.

        if not _are_files(images):
            pixels = np.stack([prepared(_opened(image), self.decoding) for image in images])
            return Rows(pixels, pl.DataFrame({"image": first + np.arange(len(pixels))}))
        pictures = list(map(_picture, images))
        pixels, faults, _ = decode_all([picture.file.read for picture in pictures], self.decoding)
        report_left_out([f"{pictures[row].name}: {fault}" for row, fault in faults.items()])
        names = pl.DataFrame({"file": [picture.name for picture in pictures]})
        return Rows(pixels, names, faults=list(faults))


def published(
    name: str, images: Sequence[tuple[str, File]], decoding: Decoding, through_tfds: bool = False
) -> ClassExamples:
    """The (class name, file) pairs of a data set that must be whole."""
    load = functools.partial(cached_images, name, images, decoding, through_tfds)
    labels = np.array([label for label, _ in images])
    return ClassExamples(
        labels, lambda: load().whole(lambda row: images[row][1]), ImageFormat(decoding)
    )


def _path(data: Any) -> str | os.PathLike:
    if not isinstance(data, str | os.PathLike):
        raise InputError("Give the images' labels too, or the path of their class folders.")
    return data


def _are_files(images: Sequence[Any]) -> bool:
    return all(isinstance(image, Picture | str | os.PathLike) for image in images)


def _picture(path: Picture | str | os.PathLike) -> Picture:
    if isinstance(path, Picture):
        return path
    return Picture(on_disk(os.fspath(path), Path(path).parts), os.fspath(path))


def _extents(images: Sequence[Any]) -> list[depth.Extent]:
    if _are_files(images):
        return survey([_picture(image).file.read for image in images]).extents
    opened = (image for image in images if isinstance(image, Image.Image))
    return [depth.extent(np.asarray(image)) for image in opened if depth.is_deep_grey(image)]


def _opened(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image)
    pixels = np.asarray(image)
    if (
        pixels.dtype != np.uint8
        or pixels.ndim < 2
        or pixels.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise InputError(
            "An image must be a path, a PIL image or uint8 [height, width, channels], but one is "
            f"{pixels.dtype}{list(pixels.shape)}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
