"""Tells which folders and files may hold the same thing, so that none crosses a split."""

import collections
import posixpath
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePosixPath
from typing import Literal

from distmeta.core.errors import InputError, some
from distmeta.data.files.spelling import plain
from distmeta.data.images.search import Picture

ClassLevel = Literal["last", "parent", "path"]


def family_rule(
    labels: Collection[str], level: ClassLevel | None, ways: int
) -> Callable[[str], str]:
    """Groups folders like 2029/cat and 2030/cat, whatever their words mean.

    They stay two classes, as they may be two alphabets' first letters. But they go into one split
    and never into one episode, which is right in either case.
    """
    if level == "path":
        return plain
    known = set(labels) - {"."}

    def outermost(label: str) -> str:
        """The images in cat/extra are cats, if there are some in cat."""
        return next((str(x) for x in PurePosixPath(label).parents[::-1] if str(x) in known), label)

    labels = set(map(outermost, labels))
    parents, lasts = zip(*(posixpath.split(plain(label)) for label in labels), strict=True)
    fewest = min(len(set(parents)), len(set(lasts)))
    # With so many names, either level could fill three splits.
    if level is None and fewest >= 3 * ways and _mostly_repeat(parents):
        raise InputError(
            f"In folders like {some(sorted(labels))}, either level could be the classes. Add "
            """-p 'image_folder.class_level="path"' if each folder is a class, or else """
            """"last" or "parent" for the part that names it."""
        )
    if level == "parent" or (
        level is None and _mostly_repeat(lasts) and len(set(parents)) > fewest
    ):
        of_parent = family_rule(set(parents), "path" if level else None, ways)
        return lambda label: of_parent(posixpath.dirname(plain(outermost(label))))
    return lambda label: plain(posixpath.basename(outermost(label)))


def _mostly_repeat(names: Sequence[str]) -> bool:
    counts = collections.Counter(names)
    return 2 * sum(counts[name] > 1 for name in names) > len(names)


def copies(pictures: Sequence[Picture], digests: Sequence[str | None]) -> dict[int, str]:
    """The rows that repeat another file's bytes, and the rest of a class that mostly does."""

    def shortest_first(row: int) -> tuple:
        picture = pictures[row]
        return len(picture.label), picture.label, len(picture.name)

    found, first = {}, dict[str, int]()
    borrowed = collections.Counter[tuple[str, str]]()
    for row in sorted(range(len(pictures)), key=shortest_first):
        if (digest := digests[row]) and (original := first.setdefault(digest, row)) != row:
            found[row] = f"a copy of {pictures[original].name}"
            borrowed[pictures[row].label, pictures[original].label] += 1
    sizes = collections.Counter(picture.label for picture in pictures)
    twins = {a: b for (a, b), count in borrowed.items() if a != b and 2 * count > sizes[a]}
    rest = {
        row: f"most of its class is a copy of {twins[picture.label]}"
        for row, picture in enumerate(pictures)
        if picture.label in twins
    }
    return rest | found
