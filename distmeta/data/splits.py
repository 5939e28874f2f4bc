"""Divides classes, or whole tasks, among training, validation and test."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distmeta.checks import Positive
from distmeta.data.addresses import Addresses
from distmeta.data.files import File
from distmeta.data.source import SPLITS
from distmeta.errors import InputError

Shares = Sequence[Positive]  # In proportion to the classes of training, validation and test.

# What people call each split.
SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class ClassSplit(NamedTuple):
    name: str
    classes: Mapping[str, Sequence[str]]  # The class names of "train", "val" and "test".


def split_by_seed(labels: np.ndarray, shares: Shares, seed: int, at_least: int = 0) -> ClassSplit:
    """Deals the classes out in the given proportions, `at_least` each if there are enough."""
    if len(shares) != 3:
        raise InputError(f"shares must be three positive numbers, but is {shares}.")
    shuffled = _shuffled(np.unique(labels), seed)
    count, fewest = len(shuffled), min(at_least, len(shuffled) // 3)
    first, second = np.round(np.cumsum(shares)[:-1] / sum(shares) * count).astype(int)
    second = np.clip(second, 2 * fewest, count - fewest)
    first = np.clip(first, fewest, second - fewest)
    parts = [part.tolist() for part in np.split(shuffled, [first, second])]
    # The name holds all that decides the split, so that evaluation can tell if it has changed.
    name = f"seed {seed}, " + ":".join(f"{share:g}" for share in shares)
    return ClassSplit(name, dict(zip(SPLITS, parts, strict=True)))


def completed(split: ClassSplit, seed: int, at_least: int) -> ClassSplit:
    """A user's split, with a fifth of the training classes moved to a part that it lacks."""
    name, classes = split.name, dict(split.classes)
    for part in [part for part in SPLITS[1:] if not classes.get(part)]:
        shuffled = _shuffled(np.unique(classes["train"]), seed).tolist()
        count = max(round(len(shuffled) / 5), min(at_least, len(shuffled) // 2))
        classes |= {"train": shuffled[count:], part: shuffled[:count]}
        name += f", {part} by seed {seed}"
    return ClassSplit(name, {part: classes[part] for part in SPLITS})


def listed_split(
    files: Sequence[File],
    standard_name: str | None = None,
    class_of: Callable[[str], str] = str,
    optional: bool = False,
) -> ClassSplit | None:
    """The split that train.txt, val.txt and test.txt give, with a class on each line.

    With `optional`, the second or the third may be missing.
    """
    names = {f"{split}.txt": split for split in SPLITS}
    candidates = [file for file in files if file.parts[-1] in names]
    if not candidates:
        return None
    folders = {file.parts[:-1] for file in candidates}
    standard = {folder for folder in folders if folder[-1] == standard_name}

    def lists_in(folder: tuple[str, ...]) -> dict[str, list[str]]:
        lists = {names[f.parts[-1]]: f for f in candidates if f.parts[:-1] == folder}
        missing = [name for name, split in names.items() if split not in lists]
        if missing and not (optional and missing in (["val.txt"], ["test.txt"])):
            raise InputError(f"{Path(*folder)} holds class lists, but not {' or '.join(missing)}.")
        lines = {split: composed(file.text()).splitlines() for split, file in lists.items()}
        return {
            split: sorted({class_of(line.strip()) for line in lines.get(split, ()) if line.strip()})
            for split in SPLITS
        }

    first, *others = sorted(standard or folders, key=lambda folder: (len(folder), folder))
    if not standard and any(lists_in(other) != lists_in(first) for other in others):
        listing = ", ".join(sorted(str(Path(*folder)) for folder in folders))
        raise InputError(f"There are class lists in several folders: {listing}. Keep one.")
    return ClassSplit(first[-1] if standard else "class lists", lists_in(first))


def composed(name: str) -> str:
    """One spelling of a name. macOS stores an accent apart from its letter, and editors do not."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def _shuffled(names: np.ndarray, seed: int) -> np.ndarray:
    order = Addresses(seed, "classes", np.zeros(len(names), int), np.arange(len(names)))
    return names[np.argsort(order.uniform("order"))]
