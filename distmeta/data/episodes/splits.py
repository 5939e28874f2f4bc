"""Divides classes, or whole tasks, among training, validation and test."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distmeta.core.addresses import Addresses
from distmeta.core.checks import Positive
from distmeta.core.errors import InputError
from distmeta.core.source import SPLITS
from distmeta.data.files.listing import File
from distmeta.data.files.spelling import composed, families, plain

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
    # Classes of one family may be the same thing, so no episode holds two of them.
    family_of: Callable[[str], str] = plain


def split_by_seed(
    labels: np.ndarray,
    shares: Shares,
    seed: int,
    at_least: int = 0,
    family_of: Callable[[str], str] = plain,
) -> ClassSplit:
    """Deals whole families out in the given proportions, `at_least` each if there are enough."""
    kin = families(np.unique(labels).tolist(), family_of)
    name, parts = dealt(len(kin), shares, seed, at_least)
    classes = {part: [name for i in numbers for name in kin[i]] for part, numbers in parts.items()}
    return ClassSplit(name, classes, family_of)


def dealt(
    count: int, shares: Shares, seed: int, at_least: int
) -> tuple[str, dict[str, np.ndarray]]:
    """A name for this division of the numbers below `count`, and those of each split."""
    if len(shares) != 3:
        raise InputError(f"shares must be three positive numbers, but is {shares}.")
    fewest = min(at_least, count // 3)
    first, second = np.round(np.cumsum(shares)[:-1] / sum(shares) * count).astype(int)
    second = np.clip(second, 2 * fewest, count - fewest)
    first = np.clip(first, fewest, second - fewest)
    parts = np.split(_shuffled(np.arange(count), seed), [first, second])
    # The name holds all that decides the split, so that evaluation can tell if it has changed.
    name = f"seed {seed}, " + ":".join(f"{share:g}" for share in shares)
    return name, dict(zip(SPLITS, parts, strict=True))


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


def _shuffled(names: np.ndarray, seed: int) -> np.ndarray:
    order = Addresses(seed, "classes", np.zeros(len(names), int), np.arange(len(names)))
    return names[np.argsort(order.uniform("order"))]
