"""Finds a user's images and their labels: in class folders, in a zip archive, or through a CSV."""

import collections
import functools
import logging
import os
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from distmeta.core.errors import InputError, some
from distmeta.data.episodes.splits import SPLIT_OF
from distmeta.data.files.listing import File, list_files, on_disk
from distmeta.data.files.spelling import composed
from distmeta.data.images.decoding import SUFFIXES, is_image
from distmeta.data.images.lists import read_list

log = logging.getLogger(__name__)

Folder = tuple[str, ...]

_LISTS = (".csv", ".tsv")


class Picture(NamedTuple):
    file: File
    name: str  # As the user knows it: its path below theirs, or what their list calls it.
    label: str = ""
    split: str | None = None


class Found(NamedTuple):
    pictures: list[Picture]
    others: list[File]  # Files that are not images.
    left_out: list[str]  # A line for each thing that is not used, with the reason.


def labelled_images(path: Path) -> Found:
    """A CSV gives the labels, if `path` is one or holds one. Otherwise the folders do."""
    if path.suffix.lower() in _LISTS:
        found = _by_list(path, labelled=True)
    else:
        found = _search(path, depth=2)
        listed, in_folders = _by_lists_within(found), _by_folders(found)
        if not listed and len({picture.label for picture in in_folders.pictures}) < 2:
            listed = _by_lists_within(found._replace(left_out=[]), answers_too=True)
        found = listed or in_folders
    if not found.pictures:
        raise InputError(
            f"Found no labelled images in {path}. Put each class's images in a folder of its own, "
            "or list them in a CSV with the columns filename,label."
            + "".join(f"\n  {line}" for line in found.left_out[:3])
        )
    return found._replace(pictures=sorted(found.pictures, key=lambda p: (p.label, p.name)))


def all_images(path: Path) -> Found:
    """The images at or below `path`, or those that it lists."""
    found = _by_list(path, labelled=False) if path.suffix.lower() in _LISTS else _search(path)
    if not found.pictures:
        raise InputError(f"Found no images in {path}.")
    return found


def _search(path: Path, depth: int = 1) -> Found:
    """Opens archives unless images lie `depth` down or more, as in an archive's unpacked copy."""
    top = len(path.parts)
    files = list(list_files(path, lambda archive: path.is_file()))
    below = {file.suffix for file in files if len(file.parts) >= top + depth}
    if any(file.suffix == ".zip" for file in files) and not below & SUFFIXES:
        files = list(list_files(path, lambda archive: True))
    pictures, others, by_suffix = [], [], collections.defaultdict(list)
    for file in files:
        name = composed("/".join(file.parts[top:] or [path.name]))
        if is_image(file):
            pictures.append(Picture(file, name))
            continue
        others.append(file)
        if file.suffix not in _LISTS and file.parts[-1].removesuffix(".txt") not in SPLIT_OF:
            by_suffix[file.suffix].append(name)
    reasons = {".zip": "an archive beside unpacked images"}
    lines = [f"{some(x, 10)}: {reasons.get(end, 'not an image')}" for end, x in by_suffix.items()]
    return Found(pictures, others, lines)


def _by_folders(found: Found) -> Found:
    """A class is named by its folder's path, less the split and what all the paths share."""
    # An archive is like a folder of its name, if it does not hold one.
    paths = {posixpath.dirname(picture.name) for picture in found.pictures}
    folders = {
        p: PurePosixPath(re.sub(r"(?i)([^/]+)\.zip(/\1)?(?=/|$)", r"\1", p)).parts for p in paths
    }
    splits: dict[str, str | None] = {}
    while (level := _level_of_splits(folders.values())) is not None:
        marks = {path: _split_in("".join(f[level : level + 1])) for path, f in folders.items()}
        splits = marks | splits
        folders = {p: f[:level] + f[level + 1 :] for p, f in folders.items() if marks[p]}
    distinct = set(folders.values())
    # An image that lies above all the class folders, such as a preview, belongs to none.
    while (shared := _shared(distinct)) in distinct:
        if len(distinct) == 1 and shared:
            shared = shared[:-1]
            break
        distinct.remove(shared)
    labels = {path: "/".join(f[len(shared) :]) for path, f in folders.items() if f in distinct}
    pictures, left_out = [], list(found.left_out)
    for picture in found.pictures:
        if label := labels.get(path := posixpath.dirname(picture.name)):
            pictures.append(picture._replace(label=label, split=splits.get(path)))
        else:
            left_out.append(f"{picture.name}: in no class folder")
    return Found(pictures, found.others, left_out)


def _level_of_splits(folders: Collection[Folder]) -> int | None:
    """Where most paths name a split, as in data/seg_train/cat. A class may be called train, too."""
    for level in range(max(map(len, folders), default=0)):
        marks = [_split_in(folder[level]) for folder in folders if len(folder) > max(level, 1)]
        if "train" in marks and 2 * sum(map(bool, marks)) > len(folders):
            return level
    return None


def _split_in(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_OF[word] for word in words if word in SPLIT_OF), None)


def _shared(folders: set[Folder]) -> Folder:
    return PurePosixPath(posixpath.commonpath(["/".join(f) for f in folders] or [""])).parts


def _by_list(path: Path, labelled: bool) -> Found:
    locate = _locator(lambda: _search(path.parent).pictures)
    return _listed([on_disk(str(path), path.parts)], locate, labelled)


def _by_lists_within(found: Found, answers_too: bool = False) -> Found | None:
    """Earlier answers of `distmeta predict` only count where nothing else gives labels."""
    lists = []
    for file in (file for file in found.others if file.suffix in _LISTS):
        try:
            read_list(file, asked_for=answers_too)
            lists.append(file)
        except InputError as error:
            found.left_out.append(f"a table. {error.message.rstrip('.')}")
    if not lists:
        return None
    if len(lists) > 1 and not all(_split_in(file.parts[-1]) for file in lists):
        raise InputError(f"Several files list labels: {some(lists)}. Name the one to use.")
    log.info("The labels come from %s.", some(lists))
    pictures, _, left_out = _listed(lists, _locator(lambda: found.pictures), labelled=True)
    used = {picture.file.parts for picture in pictures}
    if unlisted := [picture.name for picture in found.pictures if picture.file.parts not in used]:
        left_out.append(f"{some(unlisted, 10)}: no label in {some(lists)}")
    return Found(pictures, [], found.left_out + left_out)


def _locator(search: Callable[[], list[Picture]]) -> Callable[[str, File], File]:
    """Finds the file that a list names. It may leave out the folder, or the suffix."""

    @functools.cache
    def index() -> tuple[dict[str, File], dict[str, list[str]]]:
        files = {composed(str(picture.file)): picture.file for picture in search()}
        by_name = collections.defaultdict(list)
        for path in files:
            for name in {posixpath.basename(path), posixpath.splitext(posixpath.basename(path))[0]}:
                by_name[name].append(path)
        return files, by_name

    def locate(name: str, source: File) -> File:
        path = posixpath.normpath(posixpath.join(str(source), "..", name))
        if not os.path.isfile(path):
            files, by_name = index()
            alike = [other for other in by_name[posixpath.basename(name)] if f"/{name}" in other]
            if len(alike) > 1 and composed(path) not in alike:
                raise InputError(f"{source} lists {name}, which could be {some(alike)}. Say which.")
            if alike:
                return files.get(composed(path)) or files[alike[0]]
        return on_disk(path, PurePosixPath(path).parts)

    return locate


def _listed(lists: Sequence[File], locate: Callable[[str, File], File], labelled: bool) -> Found:
    pictures, left_out, seen = [], [], dict[tuple, str]()
    for source in lists:
        own_split = _split_in(source.parts[-1]) if len(lists) > 1 else None
        for name, label, split in read_list(source, labelled):
            file = locate(name, source)
            if labelled and seen.get(file.parts, label) != label:
                raise InputError(
                    f"{source} labels {name} as both {seen[file.parts]!r} and {label!r}. Keep one."
                )
            if labelled and (file.parts in seen or not label):
                left_out.append(f"{name}: {'listed again' if label else 'has no label'}")
            else:
                pictures.append(Picture(file, name, label, split or own_split))
            seen[file.parts] = label
    return Found(pictures, [], left_out)
