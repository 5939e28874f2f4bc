"""Finds a user's images and their labels: in class folders, in a zip archive, or through a CSV."""

import collections
import contextlib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from distmeta.data.decoding import SUFFIXES
from distmeta.data.files import File, list_files, on_disk, some
from distmeta.data.image_lists import NotAList, read_list
from distmeta.data.splits import SPLIT_OF, composed
from distmeta.errors import InputError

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
    found = _search(path.parent if path.suffix.lower() in _LISTS else path)
    lists = [file for file in found.others if file.suffix in _LISTS]
    if path.suffix.lower() in _LISTS:
        found = _by_lists([on_disk(str(path), path.parts)], found)
    elif lists := list(filter(_is_list, lists)):
        if len(lists) > 1 and not all(map(_split_of, lists)):
            raise InputError(f"Several files list labels: {some(lists)}. Name the one to use.")
        found = _by_lists(lists, found)
    else:
        found = _by_folders(found)
    if not found.pictures:
        raise InputError(
            f"Found no labelled images in {path}. Put each class's images in a folder of its own, "
            "or list them in a CSV with the columns filename,label."
            + "".join(f"\n  {line}" for line in found.left_out[:3])
        )
    return found._replace(pictures=sorted(found.pictures, key=lambda p: (p.label, p.name)))


def all_images(path: Path) -> Found:
    """The images at or below `path`, or those that it lists."""
    if path.suffix.lower() in _LISTS:
        found = _by_lists([on_disk(str(path), path.parts)], _search(path.parent), labelled=False)
    else:
        found = _search(path)
    if not found.pictures:
        raise InputError(f"Found no images in {path}.")
    return found


def _search(path: Path) -> Found:
    depth = len(path.parts)
    files = list(list_files(path, lambda archive: path.is_file()))
    # An archive often lies beside its unpacked copy, and then both would count.
    below = {file.suffix for file in files if file.parts[depth + 1 :] and file.suffix}
    if any(file.suffix == ".zip" for file in files) and not below & SUFFIXES:
        files = list(list_files(path, lambda archive: True))
    pictures, others = [], []
    for file in files:
        if file.suffix in SUFFIXES:
            pictures.append(Picture(file, composed("/".join(file.parts[depth:] or [path.name]))))
        else:
            others.append(file)
    by_suffix = collections.defaultdict(list)
    for file in others:
        if file.suffix not in _LISTS and not _split_of(file):
            by_suffix[file.suffix].append(os.path.relpath(str(file), path))
    return Found(pictures, others, [f"{some(x, 10)}: not an image" for x in by_suffix.values()])


def _by_folders(found: Found) -> Found:
    """A class is named by its folder's path, less the split and what all the paths share."""
    # An archive is like a folder of its name, if it does not hold one.
    names = {p.name: re.sub(r"(?i)([^/]+)\.zip/(\1/)?", r"\1/", p.name) for p in found.pictures}
    folders = {name: tuple(path.split("/")[:-1]) for name, path in names.items()}
    distinct = set(folders.values())
    # An image that lies above all the class folders, such as a preview, belongs to none.
    while (shared := _shared(distinct)) in distinct:
        if len(distinct) == 1 and shared:
            shared = shared[:-1]
            break
        distinct.remove(shared)
    below = {folder: folder[len(shared) :] for folder in distinct}
    splits = {folder: SPLIT_OF.get(rest[0].lower()) for folder, rest in below.items()}
    # A class may be called train, too.
    if 2 * sum(len(below[folder]) > 1 for folder in distinct if splits[folder]) > len(distinct):
        below = {folder: rest[1:] for folder, rest in below.items() if splits[folder]}
    else:
        splits = {}
    pictures, left_out = [], list(found.left_out)
    for picture in found.pictures:
        if label := "/".join(below.get(folder := folders[picture.name], ())):
            pictures.append(picture._replace(label=label, split=splits.get(folder)))
        else:
            left_out.append(f"{picture.name}: in no class folder")
    return Found(pictures, found.others, left_out)


def _shared(folders: set[tuple[str, ...]]) -> tuple[str, ...]:
    return PurePosixPath(posixpath.commonpath(["/".join(f) for f in folders] or [""])).parts


def _by_lists(lists: Sequence[File], found: Found, labelled: bool = True) -> Found:
    by_path = {composed(str(picture.file)): picture.file for picture in found.pictures}
    by_name = collections.defaultdict(list)  # A list may leave out the folder, or the suffix.
    for path, file in by_path.items():
        for name in {posixpath.basename(path), posixpath.splitext(posixpath.basename(path))[0]}:
            by_name[name].append((path, file))

    def locate(name: str, source: File) -> File:
        path = posixpath.normpath(posixpath.join(composed(str(source)), "..", name))
        if path in by_path:
            return by_path[path]
        alike = by_name.get(posixpath.basename(name), [])
        matches = [file for path, file in alike if f"/{name}" in path]
        if len(matches) > 1:
            raise InputError(f"{source} lists {name}, which could be {some(matches)}. Say which.")
        return matches[0] if matches else on_disk(path, Path(path).parts)

    pictures, left_out, seen = [], list(found.left_out), dict[tuple, str]()
    for source in lists:
        for name, label, split in read_list(source, labelled):
            file = locate(name, source)
            if labelled and seen.get(file.parts, label) != label:
                raise InputError(
                    f"{source} labels {name} as both {seen[file.parts]!r} and {label!r}. Keep one."
                )
            if labelled and (file.parts in seen or not label):
                left_out.append(f"{name}: {'listed again' if label else 'has no label'}")
            else:
                split = split or (_split_of(source) if len(lists) > 1 else None)
                pictures.append(Picture(file, name, label, split))
            seen[file.parts] = label
    if unlisted := [p.name for p in found.pictures if p.file.parts not in seen and labelled]:
        left_out.append(f"{some(unlisted, 10)}: not in {some([f.parts[-1] for f in lists])}")
    return Found(pictures, [], left_out)


def _is_list(file: File) -> bool:
    with contextlib.suppress(NotAList):
        return bool(read_list(file))
    return False


def _split_of(file: File) -> str | None:
    return SPLIT_OF.get(os.path.splitext(file.parts[-1])[0].lower())
